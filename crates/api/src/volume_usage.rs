//! How full a local volume's filesystem is, and when that is worth a warning.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Bytes, Problem};

/// The type of a LocalVolume's condition, and of its claim's. It is there only while it is true.
pub const NEARLY_FULL: &str = "VolumeNearlyFull";
/// The chart's alerts have the same figure.
const WARN_AT_PERCENT: u64 = 90;
/// Lower, so that a volume that hovers at the mark does not warn again and again.
const CLEAR_BELOW_PERCENT: u64 = 85;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VolumeUsage {
    /// The space that files take.
    pub used: Bytes,
    /// The space that is left for files.
    pub free: Bytes,
    /// How many files and directories there are.
    #[schemars(with = "i64")]
    pub used_inodes: u64,
    /// How many more there can be.
    #[schemars(with = "i64")]
    pub free_inodes: u64,
}

/// Rounded up, as `df` does.
fn percent(used: u64, free: u64) -> u64 {
    (u128::from(used) * 100).div_ceil((u128::from(used) + u128::from(free)).max(1)) as u64
}

impl VolumeUsage {
    pub fn percent_of_bytes(&self) -> u64 {
        percent(self.used.0, self.free.0)
    }

    pub fn percent_of_inodes(&self) -> u64 {
        percent(self.used_inodes, self.free_inodes)
    }

    /// Whether a status that has `stored` is worth writing again.
    pub fn differs_from(&self, stored: &Self) -> bool {
        let has_moved = |used: u64, free: u64, old_used: u64, old_free: u64| {
            used.abs_diff(old_used).max(free.abs_diff(old_free)) > used.saturating_add(free) / 100
        };
        let reason = |usage: &Self, was_nearly_full| usage.problem(was_nearly_full).map(|problem| problem.reason);
        has_moved(self.used.0, self.free.0, stored.used.0, stored.free.0)
            || has_moved(self.used_inodes, self.free_inodes, stored.used_inodes, stored.free_inodes)
            || [false, true].into_iter().any(|was| reason(self, was) != reason(stored, was))
    }

    pub fn problem(&self, was_nearly_full: bool) -> Option<Problem> {
        let mark = if was_nearly_full { CLEAR_BELOW_PERCENT } else { WARN_AT_PERCENT };
        let bytes = self.percent_of_bytes();
        let inodes = self.percent_of_inodes();
        let (reason, cause) = match (bytes, inodes) {
            (100, _) => ("Full", "the volume is full".into()),
            (_, 100) => ("OutOfInodes", "the volume has run out of inodes, so it takes no more files".into()),
            _ if bytes >= mark => ("LowOnSpace", format!("the volume is {bytes}% full")),
            _ if inodes >= mark => ("LowOnInodes", format!("the volume has used {inodes}% of its inodes")),
            _ => return None,
        };
        Some(
            Problem::new(reason, cause).with_cure("delete files, or raise the claim's spec.resources.requests.storage"),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn usage(bytes: u64, inodes: u64) -> VolumeUsage {
        VolumeUsage { used: Bytes(bytes), free: Bytes(1000 - bytes), used_inodes: inodes, free_inodes: 1000 - inodes }
    }

    #[test]
    fn a_volume_warns_before_it_is_full_and_stops_well_below_that() {
        for (bytes, inodes, was_nearly_full, expected) in [
            (890, 890, false, None),
            (891, 0, false, Some("LowOnSpace")),
            (0, 900, false, Some("LowOnInodes")),
            (850, 0, true, Some("LowOnSpace")),
            (840, 840, true, None),
            (995, 0, false, Some("Full")),
            (900, 1000, true, Some("OutOfInodes")),
        ] {
            let problem = usage(bytes, inodes).problem(was_nearly_full);
            assert_eq!(problem.as_ref().map(|found| &*found.reason), expected, "{bytes} {inodes}");
        }
        assert_eq!(VolumeUsage::default().problem(false), None);
    }

    #[test]
    fn a_small_change_is_written_only_if_it_crosses_a_mark() {
        assert!(!usage(510, 10).differs_from(&usage(500, 0)));
        assert!(usage(511, 0).differs_from(&usage(500, 0)));
        assert!(usage(500, 11).differs_from(&usage(500, 0)));
        assert!(usage(891, 0).differs_from(&usage(890, 0)));
        assert!(VolumeUsage { free: Bytes(1500), ..usage(500, 0) }.differs_from(&usage(500, 0)));
    }
}
