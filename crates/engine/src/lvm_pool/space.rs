//! What a volume group or a thin pool can hold, as a pure function of LVM's reports.
//! Capacity includes the volumes that exist, so making or erasing one does not change it.

use std::collections::{BTreeMap, BTreeSet};

use host::lvm::{LogicalVolume, VolumeGroup};
use values::{Bytes, Problem, ThinUse, volume::reason};

use super::{tags, wipe};
use crate::{Error, Refusal, pool::Inventory};

/// A full thin pool holds up writes for 60 s and then fails them, and the volumes that exist go on writing. So
/// stop adding to it while there is time to extend it. LVM's own warnings begin at the same mark.
const THIN_LIMIT_PERCENT: f64 = 80.0;

/// Enough for a burst of new volumes, and for the tags that erasing one adds first.
const SPARE_METADATA: u64 = 16 << 10;

pub(super) fn thick(name: &str, group: &VolumeGroup, volumes: &[LogicalVolume]) -> Inventory {
    let mut inventory = count_ours(name, group, volumes.iter().filter(|volume| volume.thin_pool.is_empty()));
    // Take the free space from the same report as the volumes, so that no allocation falls between the two.
    let free = volumes.first().map_or(group.free, |volume| volume.group_free);
    inventory.capacity = Bytes(free) + inventory.volumes.values().copied().sum();
    inventory
}

pub(super) fn thin(
    name: &str,
    group: &VolumeGroup,
    volumes: &[LogicalVolume],
    thin: &str,
    overcommit_percent: u32,
) -> Result<Inventory, Error> {
    let pool = volumes.iter().find(|volume| volume.name == thin && volume.is_thin_pool());
    let pool = pool.ok_or_else(|| Refusal::NoThinPool { group: name.into(), thin: thin.into() })?;
    let inside = volumes.iter().filter(|volume| volume.thin_pool == thin);
    let others: Bytes =
        inside.clone().filter(|volume| tags::owner(volume).is_none()).map(|volume| Bytes(volume.size)).sum();
    let mut inventory = count_ours(name, group, inside);
    let allowed = u128::from(pool.size) * u128::from(overcommit_percent) / 100;
    inventory.capacity = (Bytes(allowed.try_into().unwrap_or(u64::MAX)) - others).round_down(inventory.unit);
    inventory.problem = inventory.problem.or_else(|| thin_pool_problem(pool));
    let used = pool.data_percent.zip(pool.metadata_percent);
    inventory.thin =
        used.map(|(data, metadata)| ThinUse { data_percent: data as u32, metadata_percent: metadata as u32 });
    Ok(inventory)
}

fn thin_pool_problem(pool: &LogicalVolume) -> Option<Problem> {
    let name = pool.full_name();
    for (part, used, command) in
        [("data", pool.data_percent, "lvextend"), ("metadata", pool.metadata_percent, "lvextend --poolmetadatasize")]
    {
        if let Some(percent) = used
            && percent >= THIN_LIMIT_PERCENT
        {
            let cause = format!(
                "thin pool {name} has used {percent:.0}% of its {part} space, and takes nothing new from {THIN_LIMIT_PERCENT}%"
            );
            return Some(unavailable(cause).with_cure(format!("enlarge it with {command}, or delete data")));
        }
    }
    if !pool.health.is_empty() {
        let cause = format!("thin pool {name} reports {}", pool.health);
        return Some(unavailable(cause).with_cure("see lvmthin(7) for its repair"));
    }
    if !pool.zeroes_new_blocks() {
        let cause = format!("thin pool {name} does not zero new blocks, so a volume could read another's old data");
        return Some(unavailable(cause).with_cure(format!("run lvchange --zero y {name}")));
    }
    None
}

fn unavailable(cause: String) -> Problem {
    Problem::new(reason::POOL_UNAVAILABLE, cause)
}

/// Counts those of `volumes` that are ours. The caller works out the capacity.
fn count_ours<'a>(name: &str, group: &VolumeGroup, volumes: impl Iterator<Item = &'a LogicalVolume>) -> Inventory {
    let mut inventory = Inventory {
        capacity: Bytes::ZERO,
        unit: Bytes(group.extent).max(Bytes::MIB),
        volumes: BTreeMap::new(),
        erasing: BTreeSet::new(),
        problem: None,
        thin: None,
    };
    for volume in volumes {
        let Some(id) = tags::owner(volume) else { continue };
        if wipe::is_erasing(volume) {
            inventory.erasing.insert(id.clone());
        }
        // A raw volume that is growing has a second logical volume.
        let size = inventory.volumes.entry(id).or_default();
        *size = *size + Bytes(volume.size);
    }
    if group.missing_disks > 0 {
        let cause = format!("volume group {name} lacks {} of its disks", group.missing_disks);
        inventory.problem = Some(unavailable(cause).with_cure("bring them back"));
    } else if group.metadata_free < SPARE_METADATA {
        let cause = format!("volume group {name} has no room in its metadata for another volume");
        let cure =
            "delete claims, or add another group to the pool's volumeGroups, made with `vgcreate --metadatasize 16m`";
        inventory.problem = Some(unavailable(cause).with_cure(cure));
    }
    inventory
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn volume(name: &str, mib: u64, id: Option<&str>, pool: &str, attributes: &str, used: [&str; 2]) -> LogicalVolume {
        let tags = id.map(|id| tags::identity(&id.parse().unwrap()).join(",")).unwrap_or_default();
        from_value(json!({"vg_name": "vg", "vg_free": (100 << 20).to_string(), "lv_name": name, "lv_size": (mib << 20).to_string(), "lv_tags": tags, "pool_lv": pool,
            "data_percent": used[0], "metadata_percent": used[1], "lv_health_status": "", "lv_attr": attributes,
            "vg_uuid": "", "lv_uuid": "", "lv_kernel_major": "-1", "lv_kernel_minor": "-1"}))
        .unwrap()
    }

    fn group() -> VolumeGroup {
        VolumeGroup { free: 100 << 20, extent: 4 << 20, metadata_free: SPARE_METADATA, ..Default::default() }
    }

    #[test]
    fn a_volume_that_waits_to_be_wiped_still_takes_its_space() {
        let plain = |name, mib, id| volume(name, mib, id, "", "-wi-a-----", ["", ""]);
        let inventory = thick(
            "vg",
            &group(),
            &[plain("root", 500, None), plain("a", 20, Some("a")), plain("mountwright-erasing-x", 40, Some("b"))],
        );
        assert_eq!((inventory.capacity, inventory.free_space()), (Bytes::mib(160), Bytes::mib(100)));
        assert_eq!(inventory.erasing, ["b".parse().unwrap()].into());
    }

    #[test]
    fn a_volume_that_is_made_during_the_count_does_not_change_the_capacity() {
        let before = VolumeGroup { free: 120 << 20, ..group() };
        let made = volume("a", 20, Some("a"), "", "-wi-a-----", ["", ""]);
        assert_eq!([thick("vg", &before, &[]).capacity, thick("vg", &before, &[made]).capacity], [Bytes::mib(120); 2]);
    }

    #[test]
    fn a_thin_pool_is_limited_by_its_ratio_and_by_its_real_use() {
        let with = |attributes, used| {
            let inside = |name, mib, id| volume(name, mib, id, "t", "Vwi-a-tz--", ["", ""]);
            thin(
                "vg",
                &group(),
                &[volume("t", 100, None, "", attributes, used), inside("theirs", 40, None), inside("a", 60, Some("a"))],
                "t",
                200,
            )
            .unwrap()
        };
        let sound = with("twi-aotz--", ["79.9", "10"]);
        assert_eq!((sound.free_space(), sound.problem), (Bytes::mib(100), None));
        assert!(with("twi-aotz--", ["80.00", "10"]).problem.unwrap().cause.contains("80% of its data"));
        assert!(with("twi-aotz--", ["1", "91.2"]).problem.unwrap().cause.contains("91% of its metadata"));
        assert!(with("twi-aot---", ["1", "1"]).problem.unwrap().cause.contains("does not zero"));
    }
}
