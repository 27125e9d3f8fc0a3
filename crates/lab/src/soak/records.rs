//! The writer's records, and their check. A record is a line `SUM NAME NUMBER NOISE`. Its number is
//! acknowledged, outside the volume, only after an fsync has succeeded.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

/// It counts on from the acknowledgements, so it would not notice an empty volume by itself. A record
/// begins with a line break, so that one cut short spoils no other.
pub(super) const WRITER: &str = r#"
trap exit TERM
n=$(tail -n 1 /acks/$NAME 2>/dev/null)
while :; do
    n=$((n + 1)); body="$NAME $n $RANDOM$RANDOM$RANDOM"; set -- $(printf %s "$body" | sha256sum)
    printf '\n%s %s' $1 "$body" >> /data/log && sync /data/log /data && echo $n >> /acks/$NAME
    sleep 0.5
done"#;

fn checksum(body: &str) -> String {
    Sha256::digest(body).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Returns how many records were acknowledged.
pub(super) fn verify(name: &str, acknowledgements: &str, log: &str) -> Result<usize> {
    let bodies = log.lines().filter_map(|line| line.split_once(' ').filter(|(sum, body)| *sum == checksum(body)));
    let whole = BTreeSet::from_iter(
        bodies.filter_map(|(_, body)| body.strip_prefix(name)?.strip_prefix(' ')?.split(' ').next()),
    );
    let missing = Vec::from_iter(acknowledgements.lines().filter(|number| !whole.contains(number)));
    ensure!(
        missing.is_empty(),
        "{name} has lost {} acknowledged records, the first being {}",
        missing.len(),
        missing[0]
    );
    Ok(acknowledgements.lines().count())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_that_is_missing_changed_or_anothers_is_a_loss() {
        let record = |body: &str| format!("\n{} {body}", checksum(body));
        let (first, second) = (record("a 1 55"), record("a 2 66"));
        assert_eq!(verify("a", "1\n2\n", &format!("{first}\ntorn{second}{}", record("a 3 7"))).unwrap(), 2);
        for damaged in [String::new(), second.replace(" 66", " 67"), record("b 2 66")] {
            assert!(verify("a", "1\n2\n", &format!("{first}{damaged}")).unwrap_err().to_string().ends_with("being 2"));
        }
    }
}
