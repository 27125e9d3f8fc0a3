//! Makes a pool's volume group and thin pool from blank disks. A group that we did not make is
//! never extended or given a thin pool.

use std::path::Path;

use api::storage_node::NodePool;
use host::block;

use super::{LvmPool, wipe};
use crate::Error;

/// On a volume group or a thin pool that was made from a pool's `devices`.
const MADE_HERE: &str = "mountwright/made";
/// The rest stays free, so that the thin pool's metadata can be enlarged.
const THIN_POOL_SHARE: &str = "--extents=95%FREE";

impl LvmPool<'_> {
    pub(crate) fn set_up(&self, pool: &NodePool) -> Result<(), Error> {
        if pool.devices.is_empty() {
            return Ok(());
        }
        // Two pools may share the group. Every survey comes here, so this key is not the one that claims queue for.
        let _set_up = self.groups.lock(&format!("{}/", self.group))?;
        let (lvm, group) = (self.lvm, self.group.as_str());
        let found = lvm.group(group)?;
        let members = if found.is_some() { lvm.disks_of(group)? } else { Vec::new() };
        let ours = found.as_ref().is_none_or(|found| found.tags.iter().any(|tag| tag == MADE_HERE));

        // Every disk is examined before any is written.
        let mut new_disks = Vec::new();
        for path in &pool.devices {
            let refuse = |why: &str| Error::Unusable(format!("{path} {why}"));
            let number = block::at(Path::new(path))?
                .ok_or_else(|| refuse("is not a block device; correct the pool's devices"))?;
            if members.contains(&number) {
                continue;
            }
            if !ours {
                return Err(refuse(&format!(
                    "is not in volume group {group}, which Mountwright did not make; run vgextend, or drop the pool's devices"
                )));
            }
            let signatures = block::signatures(Path::new(path))?;
            if !signatures.is_empty() {
                return Err(refuse(&format!(
                    "is not blank: it bears {}. Name another disk or, if nothing on it is needed, clear it with wipefs",
                    signatures.join(", ")
                )));
            }
            new_disks.push(path.as_str());
        }
        if !new_disks.is_empty() {
            let mark = format!("--addtag={MADE_HERE}");
            let command: &[&str] = if found.is_some() { &["vgextend", group] } else { &["vgcreate", &mark, group] };
            lvm.claim_disks(&[command, &new_disks].concat())?;
            tracing::info!(group, disks = ?new_disks, "put blank disks into a volume group");
        }

        self.thin.as_deref().filter(|_| ours).map_or(Ok(()), |thin| self.make_thin_pool(thin))
    }

    fn make_thin_pool(&self, thin: &str) -> Result<(), Error> {
        let (lvm, group) = (self.lvm, self.group.as_str());
        match lvm.volumes_in(group)?.iter().find(|volume| volume.name == thin) {
            // LVM makes a plain volume first, and a crash can leave it at that.
            Some(half) if !half.is_thin_pool() && half.tags.iter().any(|tag| tag == MADE_HERE) => {
                wipe::remove(lvm, half)?
            }
            Some(_) => return Ok(()),
            None => {}
        }
        // Another pool's volume may be about to take the extents that are free.
        let _group = self.groups.lock(&self.group)?;
        let mark = format!("--addtag={MADE_HERE}");
        lvm.run(&["lvcreate", "--yes", "--type=thin-pool", "--zero=y", THIN_POOL_SHARE, &mark, "--name", thin, group])?;
        tracing::info!(group, thin, "made a thin pool");
        Ok(())
    }
}
