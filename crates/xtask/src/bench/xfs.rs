//! A pool on XFS, which has reflinks, on both plain nodes.

use anyhow::Result;
use lab::wait_for;
use serde_json::json;

use super::{NODE, claims::Bench};

const OURS: &str = "mountwright.dev/v1alpha1";
/// The pool's name too.
pub const CLASS: &str = "bench-xfs";

pub fn with_pool(bench: &Bench, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let nodes = [NODE, "node2"].map(|name| bench.cluster.node(name));
    let on_each = |script: &str| nodes.iter().try_for_each(|node| node.run(&["sh", "-ec", script]).map(drop));
    on_each(
        "cd /srv; truncate -s 12G xfs.img; mkfs.xfs -qf xfs.img; mount --mkdir $(losetup --find --show --direct-io=on xfs.img) xfs",
    )?;
    let storage = json!({"nodeNames": [NODE, "node2"], "file": {"path": "/srv/xfs/pool", "reserve": 0}});
    bench.api.apply(
        &json!({"apiVersion": OURS, "kind": "StoragePool", "metadata": {"name": CLASS}, "spec": {"nodes": [storage]}}),
    )?;
    bench.api.apply(&json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": CLASS},
        "provisioner": "csi.mountwright.dev", "parameters": {"pool": CLASS}}))?;
    bench.cluster.kubectl(&["wait", "--for=condition=Ready", &format!("storagepool/{CLASS}")])?;
    work()?;
    bench.cluster.kubectl(&["delete", "storagepool,storageclass", CLASS])?;
    wait_for("the pool to be free", || {
        on_each("! mountpoint -q /srv/xfs || umount -d /srv/xfs; rm -f /srv/xfs.img").map(Some)
    })
}
