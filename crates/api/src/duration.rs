//! A length of time in a spec, such as `24h` or `90m`.

use std::time::Duration;

use kube::core::Rule;

/// No quota counts an original or a run of restic, so none stays for ever.
pub const LONGEST: Duration = Duration::from_secs(720 * 3600);

pub(crate) fn rule() -> Rule {
    Rule::new("self.matches('^([0-9]{1,4}h)?([0-9]{1,4}m)?([0-9]{1,4}s)?$') && self != '' && duration(self) <= duration('720h')")
        .message("must be hours, minutes and seconds from 0s to 720h, such as 24h or 90m")
}

pub fn parse(text: &str) -> Option<Duration> {
    let parsed: Duration = text.parse::<jiff::SignedDuration>().ok()?.try_into().ok()?;
    (parsed <= LONGEST).then_some(parsed)
}

/// For a field that the API server has checked by the rule.
pub(crate) fn of_field(text: &str) -> Duration {
    parse(text).unwrap_or(LONGEST)
}
