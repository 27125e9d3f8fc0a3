//! A claim's name as the user types it, and the names of the objects that commands make for a claim.

use jiff::Timestamp;

use super::Target;

/// The API server keeps 58 characters of a `generateName`, and the time takes 17.
const CLAIM_IN_NAME: usize = 41;

#[derive(Debug, thiserror::Error)]
#[error("write it like data or pvc/data, with only lower-case letters, digits, - and .")]
pub struct NotAClaim;

pub fn claim_name(text: &str) -> Result<String, NotAClaim> {
    let name = match text.parse() {
        Ok(Target::Claim(name)) => name,
        _ => text.to_owned(),
    };
    let is_name = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c));
    if is_name { Ok(name) } else { Err(NotAClaim) }
}

pub fn name_prefix(claim: &str, now: Timestamp) -> String {
    let start: String = claim.chars().take(CLAIM_IN_NAME).collect();
    format!("{}-{}-", start.trim_end_matches(['.', '-']), now.strftime("%Y%m%d-%H%M%S"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_claim_is_named_with_or_without_its_kind() {
        for text in ["data", "pvc/data", "PersistentVolumeClaim/data"] {
            assert_eq!(claim_name(text).unwrap(), "data");
        }
        for text in ["", "pvc/", "pod/data", "pvc/a/b", "..", "a?b"] {
            assert!(claim_name(text).is_err(), "{text}");
        }
    }

    #[test]
    fn the_name_keeps_its_time_however_long_the_claims_is() {
        assert_eq!(name_prefix("data", Timestamp::UNIX_EPOCH), "data-19700101-000000-");
        assert_eq!(name_prefix(&"a".repeat(253), Timestamp::UNIX_EPOCH).len(), 58);
        assert!(name_prefix(&format!("{}.b", "a".repeat(40)), Timestamp::UNIX_EPOCH).contains("a-1970"));
    }
}
