//! The values that the tables of this folder's tests are made from.

use std::{path::Path, time::Instant};

use api::{
    fuse_client::Writes,
    node_remotes::{HealedPod, RemoteClient, RemoteUser, Repair},
};
use host::{DeviceNumber, mountinfo::Mount};
use keeper::protocol::{Report, Role, Uploads, VERSION};

use super::view::{Observed, View};
use crate::keepers::Keeper;

/// A keeper whose client serves, and uploads each file when it is closed.
pub(super) fn writer(id: &str) -> Keeper {
    let report = Report {
        version: VERSION,
        keeper: id.into(),
        generation: 1,
        serving: true,
        writes: Writes::AtClose,
        ..Report::default()
    };
    let now = Instant::now();
    Keeper {
        report,
        connected_since: now,
        serving_since: now,
        role: Role::Writer,
        was_sent_dismiss: false,
        last_set_aside: None,
    }
}

pub(super) fn standby(id: &str) -> Keeper {
    let keeper = Keeper { role: Role::Standby, ..writer(id) };
    keeper.with(|report| report.prepared = true).with(|report| report.serving = false)
}

pub(super) fn relieved(id: &str) -> Keeper {
    Keeper { role: Role::Relieved, ..writer(id) }
}

impl Keeper {
    pub(super) fn with(mut self, change: impl FnOnce(&mut Report)) -> Self {
        change(&mut self.report);
        self
    }

    pub(super) fn behind(self, front: &str) -> Self {
        self.with(|report| {
            report.behind_front = Some(api::fuse_client::Traits::of(&["s3fs".into()]));
            report.front = Some(front::protocol::Status { front: front.into(), ..Default::default() });
        })
    }

    pub(super) fn retiring(self) -> Self {
        self.with(|report| report.retiring = true)
    }

    pub(super) fn uploading(self, bytes: u64, stalled: bool) -> Self {
        self.with(|report| report.uploads = Uploads { files: 1, bytes, stalled })
    }
}

pub(super) struct Scene {
    pub(super) grant: Option<RemoteClient>,
    pub(super) keepers: Vec<Keeper>,
    pub(super) fronts: Vec<Keeper>,
    pub(super) pods: Vec<HealedPod>,
    pub(super) mounts: Vec<Mount>,
}

impl Scene {
    /// A client that is granted to no pod. Each keeper has its present generation mounted.
    pub(super) fn new(keepers: Vec<Keeper>) -> Self {
        let names: Vec<String> = keepers.iter().map(|keeper| keeper.report.mount_name()).collect();
        let scene = Self {
            grant: Some(RemoteClient::default()),
            keepers,
            fronts: Vec::new(),
            pods: Vec::new(),
            mounts: Vec::new(),
        };
        names.iter().fold(scene, |scene, name| scene.with_generation(name))
    }

    pub(super) fn with_generation(mut self, name: &str) -> Self {
        self.add_mount(&format!("/client/{name}"), DeviceNumber { major: 0, minor: self.mounts.len() as u32 });
        self
    }

    pub(super) fn with_fronts(self, fronts: Vec<Keeper>) -> Self {
        let scene = fronts.iter().fold(self, |scene, front| scene.with_generation(&front.report.mount_name()));
        Self { fronts, ..scene }
    }

    pub(super) fn granted_to(mut self, pod: &str) -> Self {
        let user = RemoteUser { pod: pod.into(), volume: "volume".into(), ..Default::default() };
        self.grant.as_mut().unwrap().users.push(user);
        self.pods.push(HealedPod {
            uid: pod.into(),
            namespace: "team".into(),
            name: pod.into(),
            repair: Repair::Remount,
            terminating: false,
        });
        self
    }

    pub(super) fn mounted_by(mut self, pod: &str, generation: &str) -> Self {
        self.add_mount(&format!("/pods/{pod}/volumes/kubernetes.io~csi/volume/mount"), self.device(generation));
        self.granted_to(pod)
    }

    pub(super) fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub(super) fn add_mount(&mut self, point: &str, device: DeviceNumber) {
        let line = format!("{} 0 0:{} / {point} rw - fuse x rw", self.mounts.len() + 1, device.minor);
        self.mounts.extend(host::mountinfo::parse(line.as_bytes()).unwrap());
    }

    pub(super) fn device(&self, generation: &str) -> DeviceNumber {
        self.mounts.iter().find(|mount| mount.point.ends_with(generation)).unwrap().device
    }

    pub(super) fn view(&self) -> View<'_> {
        View::new(Observed {
            grant: self.grant.as_ref(),
            keepers: &self.keepers,
            fronts: &self.fronts,
            pods: Some(&self.pods),
            mounts: &self.mounts,
            directory: Path::new("/client"),
            pods_dir: Path::new("/pods"),
            kernel_mount: None,
        })
    }
}
