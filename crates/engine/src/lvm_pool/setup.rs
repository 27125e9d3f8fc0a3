//! Makes a pool's volume group and thin pool from blank disks. A group that we did not make is
//! never extended or given a thin pool.

use std::path::Path;

use host::block;
use values::NodePool;

use super::{LvmPool, tags};
use crate::{Error, Refusal};

/// On a volume group or a thin pool that was made from a pool's `devices`.
const MADE_HERE: &str = "mountwright/made";
/// The rest stays free, so that the thin pool's metadata can be enlarged.
const THIN_POOL_SHARE: &str = "--extents=95%FREE";

/// LVM's default, which holds some 700 of our volumes.
const LEAST_METADATA: u64 = 1020 << 10;
/// Some 10,000 volumes. The node's own LVM reads no more than half of this by default.
const MOST_METADATA: u64 = 16 << 20;
const DISK_BYTES_PER_METADATA_BYTE: u64 = 1024;

fn was_made_here(tags: &[String]) -> bool {
    tags.iter().any(|tag| tag == MADE_HERE)
}

impl LvmPool<'_> {
    pub(crate) fn set_up(&self, settings: &NodePool, has_volumes: bool) -> Result<(), Error> {
        if !has_volumes && self.find_group()?.is_some_and(|group| group.is_stranger) {
            self.lvm.forget_group(&self.group)?;
        }
        if settings.devices.is_empty() {
            return Ok(());
        }
        // Two pools may share the group. Every scan takes this lock, so its key is not the one that claims queue for.
        let _set_up = self.group_locks.lock(&format!("{}/", self.group))?;
        let group = self.group.as_str();
        let existing = self.find_group()?;
        let members = if existing.is_some() { self.lvm.disks_of(group)? } else { Vec::new() };
        let is_ours = existing.as_ref().is_none_or(|existing| was_made_here(&existing.tags));

        // Every disk is examined before any is written.
        let mut new_disks = Vec::new();
        let mut largest = 0;
        for path in &settings.devices {
            let Some(number) = block::at(Path::new(path))? else {
                return Err(Refusal::NotABlockDevice { path: path.clone() }.into());
            };
            if members.contains(&number) {
                continue;
            }
            if !is_ours {
                return Err(Refusal::ForeignGroup { path: path.clone(), group: group.into() }.into());
            }
            let signatures = block::signatures(Path::new(path))?;
            if !signatures.is_empty() {
                return Err(Refusal::NotBlank { path: path.clone(), signatures }.into());
            }
            new_disks.push(path.as_str());
            largest = largest.max(block::size(number)?);
        }
        if !new_disks.is_empty() {
            let mark = tags::add(MADE_HERE);
            // The smallest area of a group's disks is its limit, and no area can be enlarged later.
            let for_size = (largest / DISK_BYTES_PER_METADATA_BYTE).clamp(LEAST_METADATA, MOST_METADATA);
            let bytes = existing.as_ref().map_or(for_size, |existing| existing.metadata_size.max(LEAST_METADATA));
            let metadata = format!("--metadatasize={}k", bytes >> 10);
            let command: &[&str] = if existing.is_some() {
                &["vgextend", &metadata, group]
            } else {
                self.lvm.forget_group(group)?;
                &["vgcreate", &metadata, &mark, group]
            };
            self.lvm.claim_disks(&[command, &new_disks].concat())?;
            tracing::info!(group, disks = ?new_disks, "put blank disks into a volume group");
        }

        if is_ours && let Some(thin) = &self.thin {
            self.ensure_thin_pool(thin)?;
        }
        Ok(())
    }

    fn ensure_thin_pool(&self, thin: &str) -> Result<(), Error> {
        let group = self.group.as_str();
        if let Some(existing) = self.lvm.volumes_in(group)?.iter().find(|volume| volume.name == thin) {
            // LVM makes a plain volume first, and a crash can stop it before that becomes a thin pool.
            let is_half_made = !existing.is_thin_pool() && was_made_here(&existing.tags);
            if !is_half_made {
                return Ok(());
            }
            self.lvm.remove(existing)?;
        }
        // Another pool's volume may be about to take the extents that are free.
        let _group = self.group_locks.lock(&self.group)?;
        let mark = tags::add(MADE_HERE);
        self.lvm.run(&[
            "lvcreate",
            "--yes",
            "--type=thin-pool",
            "--zero=y",
            THIN_POOL_SHARE,
            &mark,
            "--name",
            thin,
            group,
        ])?;
        tracing::info!(group, thin, "made a thin pool");
        Ok(())
    }
}
