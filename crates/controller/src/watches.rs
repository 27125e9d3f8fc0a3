//! Which jobs each change in the cluster calls for.

use std::time::Duration;

use api::{CredentialRotation, NodeName, StorageClassProfile, local_volume::State, names::DRIVER};
use kube::{ResourceExt, runtime::watcher::Config};
use runtime::watch;

use crate::{
    Controller, Job,
    credentials::{ROTATION_LABEL, secrets_of},
    observed::{CLIENT, GrowingClaim, Local, POD_LABEL},
    profiles::Group,
    volumes::capacity::DRIVER_LABEL,
};

/// Lets a burst of changes share one run. The scheduler takes a second to try a pod again.
const SOON: Duration = Duration::from_millis(100);
/// The same, where a pod waits for several such runs in a row.
const AT_ONCE: Duration = Duration::from_millis(20);
/// For statuses that only people read.
const UNHURRIED: Duration = Duration::from_secs(1);

/// The chart's labels on an agent's pod.
const AGENTS: &str = "app.kubernetes.io/name=mountwright,app.kubernetes.io/component=agent";

pub(crate) async fn follow(controller: &Controller) {
    tokio::join!(
        surroundings(controller),
        volumes(controller),
        remotes_and_shares(controller),
        credentials(controller),
        directories(controller),
        profiles(controller)
    );
}

fn every() -> Config {
    Config::default()
}

async fn surroundings(controller: &Controller) {
    let Controller { observed, client, config, .. } = controller;
    tokio::join!(
        observed.namespaces.follow(client.all(), every(), |_| controller.rules_changed()),
        observed.nodes.follow(client.all(), every(), |node| controller.node_changed(&node.name)),
        observed
            .agents
            .follow(client.within(&config.namespace), every().labels(AGENTS), |pod| controller.node_changed(&pod.node)),
        observed
            .storage_nodes
            .follow(client.all(), every(), |node| controller.node_changed(&NodeName(node.name_any()))),
    );
}

async fn volumes(controller: &Controller) {
    let Controller { observed, client, queue, config, .. } = controller;
    tokio::join!(
        watch::follow(
            client.all(),
            every(),
            vec![
                observed.claims.feed(|claim| {
                    queue.add(Job::Volume(claim.volume.clone()));
                    controller.wake_siblings(&claim.key());
                    controller.wake_profiles(|profile| profile.metadata.deletion_timestamp.is_some());
                    controller.shares_changed();
                }),
                observed.growing_claims.feed(|claim| controller.wake_growing(claim)),
                observed.claims_with_class.feed(|claim| queue.add(Job::Unobeyed(claim.volume.clone()))),
            ]
        ),
        watch::follow(
            client.all(),
            every(),
            vec![
                observed.persistents.feed(|volume| {
                    let affected =
                        observed.rivals(volume).into_iter().map(|rival| rival.id.clone()).chain([volume.id.clone()]);
                    let held = volume.recovered_for.iter().filter_map(|key| observed.claims.get(key));
                    affected.chain(held.map(|claim| claim.volume.clone())).for_each(|id| queue.add(Job::Volume(id)));
                }),
                observed.unobeyed_volumes.feed(|volume| queue.add(Job::Unobeyed(volume.name.clone()))),
                observed.shareable.feed(|_| {
                    controller.shares_changed();
                    controller.wake_profiles(|profile| profile.metadata.deletion_timestamp.is_some());
                }),
                observed.remote_volumes.feed(|volume| {
                    queue.add(Job::RemoteVolume(volume.revision.name.clone()));
                    let users = volume.claim.iter().flat_map(|claim| observed.placed_pods.find(claim));
                    users.for_each(|pod| controller.remotes_changed(&pod.node));
                }),
            ]
        ),
        watch::follow(
            client.all(),
            every(),
            vec![
                observed.classes.feed(|_| {
                    queue.add_within(Job::Claims, SOON);
                    observed.nodes.all().iter().for_each(|node| controller.room_changed(&node.name));
                }),
                observed.all_classes.feed(|_| controller.wake_profiles(|_| true)),
            ]
        ),
        observed.waiting_pods.follow(client.all(), every().fields("spec.nodeName="), |pod| {
            let claims = pod.claims.iter().filter_map(|key| observed.claims.get(key));
            claims.for_each(|claim| queue.add(Job::Volume(claim.volume.clone())));
        }),
        observed.locals.follow(client.all(), every(), |local| controller.local_changed(local)),
        async {
            let Some(old) = &config.local_lvm else { return };
            let by_name = every().fields(&format!("metadata.name={}", old.config_map));
            observed
                .local_lvm_config
                .follow(client.within(&old.namespace), by_name, |_| queue.add(Job::LocalLvm))
                .await;
        },
        observed.pools.follow(client.all(), every(), |pool| {
            controller.wake_profiles(|profile| {
                profile.spec.driver.as_ref().is_some_and(|driver| !config.bundles.installs(&driver.bundle))
            });
            queue.add(Job::LocalLvm);
            queue.add_within(Job::Claims, SOON);
            queue.add_within(Job::Pool(pool.name_any()), UNHURRIED);
            observed.nodes.all().iter().for_each(|node| queue.add(Job::Node(node.name.clone())));
        }),
        observed.capacities.follow(
            client.within(&config.namespace),
            every().labels(&format!("{DRIVER_LABEL}={DRIVER}")),
            |capacity| {
                controller.room_changed(&capacity.node);
            }
        ),
    );
}

async fn remotes_and_shares(controller: &Controller) {
    let Controller { observed, client, queue, config, .. } = controller;
    tokio::join!(
        observed.filesystems.follow(client.all(), every(), |filesystem| {
            queue.add_within(Job::Filesystem(filesystem.name_any()), UNHURRIED);
            controller.rules_changed();
        }),
        observed.placed_pods.follow(client.all(), every().fields("spec.nodeName!="), |pod| {
            controller.shares_changed();
            controller.remotes_changed(&pod.node);
        }),
        observed.helpers.follow(client.within(&config.namespace), every().labels(CLIENT), |helper| {
            controller.shares_changed();
            controller.remotes_changed(&helper.node);
        }),
        observed.shares.follow(client.all(), every(), |share| {
            controller.shares_changed();
            share.pod_key().into_iter().for_each(|pod| queue.add(Job::LabelledPod(pod)));
        }),
        observed.services.follow(client.within(&config.namespace), every().labels(CLIENT), |service| {
            controller.shares_changed();
            queue.add(Job::Service(service.revision.name.clone()));
        }),
        async {
            if !config.shares.pod_label_clients.is_empty() {
                let labelled = every().labels(POD_LABEL);
                observed
                    .labelled_pods
                    .follow(client.all(), labelled, |pod| queue.add(Job::LabelledPod(pod.key.clone())))
                    .await;
            }
        },
    );
}

async fn credentials(controller: &Controller) {
    let Controller { observed, client, queue, config, .. } = controller;
    tokio::join!(
        observed.rotations.follow(client.all(), every(), |_| controller.wake_rotations(|_| true)),
        observed.secrets.follow(
            client.within(&config.namespace),
            every().fields("type!=helm.sh/release.v1"),
            |secret| {
                controller.wake_rotations(|rotation| secrets_of(rotation).any(|name| *name == secret.name));
                controller.wake_profiles(|profile| {
                    profile.spec.driver.as_ref().is_some_and(|driver| driver.secret_name.as_ref() == Some(&secret.name))
                });
                // Kubelet should have heard of the change before a helper asks it for the Secret.
                observed
                    .helpers
                    .all()
                    .iter()
                    .for_each(|helper| queue.add_within(Job::Helpers(helper.node.clone()), UNHURRIED));
            }
        ),
        observed.jobs.follow(client.within(&config.namespace), every().labels(ROTATION_LABEL), |_| {
            controller.wake_rotations(|rotation| !rotation.spec.after.is_empty());
        }),
    );
}

async fn directories(controller: &Controller) {
    let Controller { observed, client, .. } = controller;
    tokio::join!(
        observed.directories.follow(client.all(), every(), |_| controller.directories_changed()),
        observed.stateful_sets.follow(client.all(), every(), |set| {
            let wanted = observed.directories.all();
            if wanted
                .iter()
                .flat_map(|directory| &directory.spec.for_each)
                .any(|each| set.is_among(&each.stateful_sets))
            {
                controller.directories_changed();
            }
        }),
    );
}

async fn profiles(controller: &Controller) {
    let Controller { observed, client, queue, config, .. } = controller;
    tokio::join!(
        observed.profiles.follow(client.all(), every(), |profile| queue.add(Job::Profiles(Group::of(profile)))),
        observed.registrations.follow(client.all(), every(), |_| controller.wake_profiles(|_| true)),
        async {
            if config.bundles.has_more_than_nfs() {
                let wake = || controller.wake_profiles(|_| true);
                tokio::join!(
                    observed.csi_drivers.follow(client.all(), every(), |_| wake()),
                    observed.daemon_sets.follow(client.within(&config.namespace), every(), |_| wake()),
                    observed.deployments.follow(client.within(&config.namespace), every(), |_| wake()),
                );
            }
        },
    );
}

impl Controller {
    pub(crate) fn room_changed(&self, node: &NodeName) {
        self.queue.add_within(Job::Capacity(node.clone()), SOON);
    }

    pub(crate) fn remotes_changed(&self, node: &NodeName) {
        self.queue.add(Job::Node(node.clone()));
        self.queue.add(Job::Helpers(node.clone()));
        for filesystem in self.observed.filesystems.all() {
            self.queue.add_within(Job::Filesystem(filesystem.name_any()), UNHURRIED);
        }
    }

    fn wake_rotations(&self, concerned: impl Fn(&CredentialRotation) -> bool) {
        for rotation in self.observed.rotations.all().iter().filter(|rotation| concerned(rotation)) {
            self.queue.add(Job::Rotation(format!(
                "{}/{}",
                rotation.namespace().unwrap_or_default(),
                rotation.name_any()
            )));
        }
    }

    fn wake_profiles(&self, concerned: impl Fn(&StorageClassProfile) -> bool) {
        for profile in self.observed.profiles.all().iter().filter(|profile| concerned(profile)) {
            self.queue.add_within(Job::Profiles(Group::of(profile)), SOON);
        }
    }

    fn directories_changed(&self) {
        self.observed.nodes.all().iter().for_each(|node| self.queue.add_within(Job::Node(node.name.clone()), SOON));
        self.wake_directories();
    }

    fn wake_directories(&self) {
        for directory in self.observed.directories.all() {
            self.queue.add_within(Job::Directory(directory.name_any()), UNHURRIED);
        }
    }

    fn shares_changed(&self) {
        self.queue.add_within(Job::Shares, AT_ONCE);
    }

    /// Who may use what, or how, has changed.
    fn rules_changed(&self) {
        self.shares_changed();
        self.queue.add_within(Job::Claims, SOON);
        self.observed.nodes.all().iter().for_each(|node| self.remotes_changed(&node.name));
    }

    pub(crate) fn wake_claims(&self) {
        self.observed.claims.all().iter().for_each(|claim| self.queue.add(Job::Volume(claim.volume.clone())));
        self.observed.growing_claims.all().iter().for_each(|claim| self.wake_growing(claim));
        let doomed = self.observed.remote_volumes.all().into_iter().filter(|volume| volume.doomed);
        doomed.for_each(|volume| self.queue.add(Job::RemoteVolume(volume.revision.name.clone())));
    }

    fn wake_growing(&self, claim: &GrowingClaim) {
        if let Some(holder) = self.observed.persistents.get(&claim.persistent_volume) {
            self.queue.add(Job::Volume(holder.id.clone()));
        }
    }

    fn wake_siblings(&self, claim: &str) {
        self.observed.siblings(claim).iter().for_each(|sibling| self.queue.add(Job::Volume(sibling.volume.clone())));
    }

    fn local_changed(&self, local: &Local) {
        self.queue.add(Job::Volume(local.id.clone()));
        self.queue.add_within(Job::Pool(local.spec.pool.clone()), UNHURRIED);
        self.room_changed(&local.spec.node);
        if let Some(claim) = &local.spec.claim {
            self.wake_siblings(&claim.key());
        }
        match self.observed.locals.get(local.id.as_str()) {
            // From here on the volume counts for itself.
            Some(current) if current.spec.state != State::Erase => self.memory.lock().release(&local.id),
            Some(_) => None,
            None => {
                self.queue.add_within(Job::Claims, SOON);
                None
            }
        };
    }

    fn node_changed(&self, node: &NodeName) {
        self.wake_directories();
        self.shares_changed();
        self.remotes_changed(node);
        self.queue.add_within(Job::Claims, SOON);
        self.room_changed(node);
        for pool in self.observed.pools.all() {
            self.queue.add_within(Job::Pool(pool.name_any()), UNHURRIED);
        }
        for local in
            self.observed.locals.find(node.as_str()).iter().filter(|local| local.spec.state != State::Committed)
        {
            self.queue.add(Job::Volume(local.id.clone()));
        }
    }
}
