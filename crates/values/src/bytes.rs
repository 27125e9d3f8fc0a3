//! A size in bytes, written as a Kubernetes quantity. Arithmetic saturates, so an absurd request
//! stays absurd and is refused; it never wraps into a small one.

use std::{borrow::Cow, fmt, iter::Sum, ops, str::FromStr};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// The quantities that our own fields accept: no sign, exponent or milli-bytes.
pub(crate) const PATTERN: &str = r"[0-9]{1,20}(\.[0-9]{1,9})?([KMGTPE]i|[kMGTPE])?";
/// The largest size has 20 digits.
const LONGEST: usize = 128;
const BINARY_SUFFIXES: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
const DECIMAL_SUFFIXES: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "Written", into = "String")]
pub struct Bytes(pub u64);

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{0:?} is not a size; write it like 512Mi or 20Gi")]
pub struct InvalidSize(pub String);

impl Bytes {
    pub const ZERO: Self = Self(0);
    pub const MIB: Self = Self::mib(1);

    pub const fn mib(count: u64) -> Self {
        Self(count << 20)
    }

    pub fn round_up(self, unit: Self) -> Self {
        Self(self.0.div_ceil(unit.0).saturating_mul(unit.0))
    }

    pub fn round_down(self, unit: Self) -> Self {
        Self(self.0 / unit.0 * unit.0)
    }

    /// Rounded down to a unit in which a person can read it: at most four digits.
    pub fn coarse(self) -> Self {
        let mut unit = 1;
        while self.0 / unit >= 10_000 {
            unit <<= 10;
        }
        self.round_down(Self(unit))
    }
}

impl FromStr for Bytes {
    type Err = InvalidSize;

    /// Follows the grammar of `resource.Quantity`, and like it rounds a part of a byte up.
    fn from_str(text: &str) -> Result<Self, InvalidSize> {
        parse(text).ok_or_else(|| InvalidSize(text.to_owned()))
    }
}

fn parse(text: &str) -> Option<Bytes> {
    if text.len() > LONGEST {
        return None;
    }
    let text = text.strip_prefix('+').unwrap_or(text);
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.');
    let (number, suffix) = text.split_at(end.unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;

    let position = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix);
    let (twos, tens) = match (position(&BINARY_SUFFIXES), position(&DECIMAL_SUFFIXES)) {
        (Some(index), _) => (10 * (index + 1), 0),
        (_, Some(index)) => (0, 3 * (index as i64 - 3)),
        _ => (0, suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?.into()),
    };
    let tens = tens - fraction.len() as i64;
    let power = 10u128.saturating_pow(tens.unsigned_abs().min(64) as u32);
    let scaled = digits.saturating_mul(1 << twos);
    let bytes = if tens < 0 { scaled.div_ceil(power) } else { scaled.saturating_mul(power) };
    Some(Bytes(bytes.try_into().unwrap_or(u64::MAX)))
}

impl fmt::Display for Bytes {
    /// Exact, in the largest binary unit that divides it: the API server's canonical form.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.trailing_zeros() as usize / 10 {
            steps @ 1.. if self.0 != 0 => {
                write!(f, "{}{}", self.0 >> (10 * steps), BINARY_SUFFIXES[steps - 1])
            }
            _ => write!(f, "{}", self.0),
        }
    }
}

/// A quantity as JSON holds it. `IntOrString` would do, were it not limited to 32 bits.
#[derive(Deserialize)]
#[serde(untagged)]
pub(crate) enum Written {
    Number(u64),
    Text(String),
}

impl TryFrom<Written> for Bytes {
    type Error = InvalidSize;

    fn try_from(written: Written) -> Result<Self, InvalidSize> {
        match written {
            Written::Number(bytes) => Ok(Self(bytes)),
            Written::Text(text) => text.parse(),
        }
    }
}

impl From<Bytes> for String {
    fn from(bytes: Bytes) -> Self {
        bytes.to_string()
    }
}

impl JsonSchema for Bytes {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Bytes".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"x-kubernetes-int-or-string": true, "minimum": 0, "pattern": format!("^{PATTERN}$")})
    }
}

impl ops::Add for Bytes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl ops::Sub for Bytes {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::ZERO, |total, size| total + size)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_form_of_a_quantity_is_read() {
        for (text, bytes) in [
            ("0", 0),
            ("1", 1),
            ("+1Ki", 1024),
            ("1.5Gi", 3 << 29),
            (".5Mi", 1 << 19),
            ("5.", 5),
            ("1G", 1_000_000_000),
            ("1E", 1_000_000_000_000_000_000),
            ("12e6", 12_000_000),
            ("1E3", 1000),
            ("1500m", 2),
            ("107374182400m", 107_374_183),
            ("1e-400", 1),
            ("1e400", u64::MAX),
            ("99Ei", u64::MAX),
        ] {
            assert_eq!(text.parse(), Ok(Bytes(bytes)), "{text}");
        }
    }

    #[test]
    fn other_text_is_refused() {
        for text in ["", ".", "Gi", "-1", "1 Gi", "1GB", "1gi", "1K", "1.2.3", "1e", "15%"] {
            assert_eq!(text.parse::<Bytes>(), Err(InvalidSize(text.into())));
        }
    }

    #[test]
    fn sizes_print_in_their_largest_exact_unit() {
        assert_eq!(Bytes::mib(1536).to_string(), "1536Mi");
        assert_eq!(Bytes::mib(2048).to_string(), "2Gi");
        assert_eq!(Bytes(1025).to_string(), "1025");
        assert_eq!(Bytes::ZERO.to_string(), "0");
        assert_eq!(Bytes::mib(50_000).coarse().to_string(), "48Gi");
    }

    #[test]
    fn fuzz_quantities() {
        assert!(format!("{}1", "0".repeat(LONGEST)).parse::<Bytes>().is_err());
        testkit::fuzz(&["64Mi", "+1.5e3", "18446744073709551615", "0.001E", "100m"], |input| {
            let size: Bytes = str::from_utf8(input).ok()?.parse().ok()?;
            assert_eq!(size.to_string().parse(), Ok(size));
            assert!(size.coarse() <= size && size.round_up(Bytes::MIB) >= size);
            Some(())
        });
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn a_printed_size_reads_back(bytes: u64, shift in 0..64) {
            let size = Bytes(bytes << shift);
            prop_assert_eq!(size.to_string().parse(), Ok(size));
        }

        #[test]
        fn rounding_up_never_shrinks(text in "[0-9]{1,25}(\\.[0-9]{1,9})?([KMGTPE]i|[mkMGTPE]|e-?[0-9]{1,3})?") {
            let size: Bytes = text.parse().unwrap();
            prop_assert!(size.round_up(Bytes::MIB) >= size);
        }
    }
}
