//! What must be gone once every claim is.

use anyhow::{Result, ensure};

use super::{BUCKET, POOL, Soak};
use crate::files;

const AGENT_HOME: &str = "/var/lib/kubelet/plugins/csi.mountwright.dev";

impl Soak {
    pub fn ensure_no_leak(&self) -> Result<()> {
        let mut left = vec![
            self.kubectl("get pods,pvc,pv,localvolumes,nfsshares,volumemoves,volumereplacements -o name")?,
            self.kubectl("-n mountwright get secrets -l mountwright.dev/transfer-keys -o name")?,
            self.kubectl("get volumesnapshots,volumesnapshotcontents,localsnapshots,volumebackups,backupjobs -o name")?,
            self.kubectl("-n mountwright get pods,services -l mountwright.dev/client -o name")?,
            self.kubectl("-n mountwright get pods -l mountwright.dev/backup-job -o name")?,
            self.kubectl("get storagenodes -o jsonpath={..remotes[*]}{..exports[*]}{..orphans[*]}")?,
            self.minio.mc(&format!("ls --recursive lab/{BUCKET}"))?,
        ];
        left.extend(files::list(self.backend().as_ref()).iter().map(|path| path.display().to_string()));
        for node in self.cluster.nodes() {
            let notes = format!(
                "cd {AGENT_HOME}; mkdir -p exports transfers backup-jobs; find copies frozen received trackers exports transfers backup-views backup-jobs -mindepth 1"
            );
            left.push(node.run(&["sh", "-ec", &format!("ls -A {POOL}; {notes}")])?);
            left.extend(node.loop_devices()?.iter().map(|device| format!("{device:?}")));
            let mounts = node.mounts()?.into_iter().map(|mount| mount.target.display().to_string());
            left.extend(mounts.filter(|target| target.contains("csi")));
            if node.own.guest {
                left.push(node.run(&["lvs", "--noheadings", "-o", "lv_name", "-S", "lv_name!=pool"])?);
            }
        }
        left.retain(|text| !text.trim().is_empty());
        ensure!(left.is_empty(), "these have leaked: {left:#?}");
        Ok(())
    }
}
