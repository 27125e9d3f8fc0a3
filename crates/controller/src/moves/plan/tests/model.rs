//! The plan among the parties that it waits for: Kubernetes' PersistentVolume controller, the agents, and a
//! StatefulSet's pod that writes. Any of them may sit a round out, and the controller may die after any action.

use proptest::{prelude::*, test_runner::Config};

use super::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Move,
    Restore,
    Import,
}

struct World {
    kind: Kind,
    scene: Value,
    /// The version of the claim that Kubernetes has last looked at.
    synced: Value,
    last_version: u64,
    /// The old volume's record lets no further pod mount it.
    is_closed: bool,
    /// The handle of the volume that the pod has mounted.
    mounted: Value,
    /// How often the old volume was written, and how many of those writes the finished copy has.
    written: u32,
    copied: Option<u32>,
    done_at: Option<u64>,
    has_ended: bool,
}

impl World {
    fn get(&self, path: &str) -> Value {
        self.scene.pointer(path).cloned().unwrap_or_default()
    }

    /// As in the API server, only a real change makes a new version.
    fn patch(&mut self, patch: Value) {
        for (key, patch) in one::<serde_json::Map<_, _>>(&patch) {
            let new = merged(self.scene[&key].clone(), patch);
            if new != self.scene[&key] {
                self.last_version += 1;
                let is_versioned = new.get("metadata").is_some();
                self.scene[&key] = new;
                if is_versioned {
                    self.scene[&key]["metadata"]["resourceVersion"] = self.last_version.to_string().into();
                }
            }
        }
    }

    fn handle(&self) -> Value {
        self.get("/volume/spec/csi/volumeHandle")
    }

    fn has_its_volume(&self) -> bool {
        self.get("/volume/spec/claimRef/uid") == "c"
    }

    fn is_bound(&self) -> bool {
        self.get("/claim/status/phase") == "Bound"
    }

    fn has_started(&self) -> bool {
        self.get("/pod/status/containerStatuses").is_array()
    }

    fn sync_volume(&mut self) {
        if self.get("/volume/metadata/deletionTimestamp").is_string() {
            if self.get("/volume/metadata/finalizers") == json!([]) {
                self.patch(gone("volume"));
            }
        } else if self.scene["volume"].is_object() {
            self.patch(phase("volume", if self.has_its_volume() { "Bound" } else { "Available" }));
        }
    }

    /// A change of its PersistentVolume does not wake a claim.
    fn sync_claim(&mut self, is_resync: bool) {
        if is_resync || self.synced != self.get("/claim/metadata/resourceVersion") {
            self.patch(phase("claim", if self.has_its_volume() { "Bound" } else { "Lost" }));
            self.synced = self.get("/claim/metadata/resourceVersion");
        }
    }

    fn run_old_agent(&mut self) {
        if self.get("/original/spec/state") == "Erase" {
            self.patch(gone("original"));
        } else if let Some(step) = one::<Option<Step>>(&self.get("/original/spec/succession/step")) {
            self.is_closed = step.closes();
            let unused_for = (self.is_closed && self.mounted != "pvc-c").then_some("new");
            self.patch(json!({"original": {"status": {"unusedFor": unused_for}}}));
        }
    }

    fn run_new_agent(&mut self, is_healthy: bool) {
        if self.handle() == "new" {
            let ready = conditions(if is_healthy { "Available" } else { "Missing" }, "");
            self.patch(json!({"target": {"spec": {"state": "Committed"}, "status": {"conditions": ready}}}));
        } else if self.scene["target"].is_object() && self.copied.is_none() {
            let (is_last, source) = match self.kind {
                Kind::Move => (self.is_closed && self.mounted != "pvc-c", "pvc-c"),
                Kind::Restore => (true, "snapshot"),
                Kind::Import => (self.get("/target/spec/transfer/last") == true, "pvc-c"),
            };
            self.copied = is_last.then_some(self.written);
            let status = json!({"conditions": conditions(if is_last { "Available" } else { "Working" }, ""),
                "progress": {"caughtUp": true}, "copiedFrom": is_last.then_some(source)});
            self.patch(json!({"target": {"metadata": {"generation": 1}, "status": status}}));
        }
    }

    /// The pod is scheduled, gets its mount, starts, writes, and is made again once it is deleted.
    fn run_pod(&mut self) {
        let node = self.get("/volume/spec/csi/volumeAttributes/node");
        let is_usable = self.is_bound() && self.has_its_volume();
        self.written += u32::from(self.has_started() && self.mounted == "pvc-c");
        if self.get("/pod/metadata/deletionTimestamp").is_string() {
            self.mounted = Value::Null;
            self.patch(gone("pod"));
        } else if self.scene["pod"].is_null() {
            if let Some(node) = node.as_str().filter(|_| self.is_bound()) {
                self.patch(scheduled(node, one(&self.scene["now"])));
            }
        } else if self.mounted.is_string() {
            self.patch(started());
        } else if is_usable && node == self.get("/pod/spec/nodeName") && (self.handle() == "new" || !self.is_closed) {
            self.mounted = self.handle();
        }
    }

    /// Returns false if the API server refuses it, because the object has changed.
    fn apply(&mut self, action: Action, was_ready: bool) -> bool {
        let precondition = match &action {
            Action::UpdateVolume(seen, _) => Some(("volume", seen)),
            Action::DeleteVolume(seen) if seen.name == "pvc-c" => Some(("volume", seen)),
            Action::AnnotateClaim(seen, _) | Action::MarkLost(seen) => Some(("claim", seen)),
            Action::EraseOriginal(seen) => Some(("original", seen)),
            _ => None,
        };
        if precondition.is_some_and(|(key, seen)| self.scene[key]["metadata"]["resourceVersion"] != seen.version) {
            return false;
        }
        let now: u64 = one(&self.scene["now"]);
        let patch = match action {
            Action::Update(spec) => {
                self.done_at = self.done_at.or((spec["stage"] == "Done").then_some(now));
                json!({"replacement": spec})
            }
            Action::Delete => {
                self.has_ended = true;
                json!({})
            }
            Action::BeginStopping => json!({"replacement": {"stage": "Stopping", "stoppedAt": at(now)},
                "member": {"saved": self.scene["volume"].to_string()}}),
            Action::CreateLocal(local) => json!({"target": local}),
            Action::UpdateLocal(id, spec) => json!({if id == "new" { "target" } else { "original" }: {"spec": spec}}),
            Action::EndImport(_) => json!({"target": {"spec": {"transfer": {"last": true}}}}),
            Action::EraseOriginal(_) => {
                assert!(self.done_at.is_some_and(|done| now >= done + 60) && was_ready, "erased too early");
                json!({"original": {"spec": {"state": "Erase"}}})
            }
            Action::CreateVolume(volume) if volume.name_any() == "pvc-c" => json!({"volume": volume}),
            Action::CreateVolume(volume) => {
                assert!(!Volume::parse(&volume).deletes_data, "deleting the stand-in would erase the original");
                json!({"standInVolume": true})
            }
            Action::UpdateVolume(_, patch) => json!({"volume": patch}),
            Action::DeleteVolume(seen) if seen.name == "pvc-c" => {
                assert_eq!(self.get("/volume/spec/persistentVolumeReclaimPolicy"), "Retain");
                deleted("volume")
            }
            Action::ForgetLocal(_) => panic!("no node is away"),
            Action::DeleteVolume(_) => gone("standInVolume"),
            Action::CreateClaim(_) => json!({"standInClaim": true}),
            Action::DeleteStandInClaim(_) => gone("standInClaim"),
            Action::AnnotateClaim(_, annotations) => json!({"claim": {"metadata": {"annotations": annotations}}}),
            Action::MarkLost(_) => phase("claim", "Lost"),
            Action::Evict(_) => {
                assert_eq!(self.get("/claim/status/phase"), "Lost");
                assert!(self.get("/request/spec/pods") == "Evict" || !self.has_started(), "evicted under Wait");
                deleted("pod")
            }
        };
        self.patch(patch);
        true
    }

    /// Some parties act between the controller's look and its actions, of which only `most_actions` are applied.
    fn round(&mut self, acts: [bool; 7], most_actions: usize, is_resync: bool) {
        let [pod, user, volume, claim, old_agent, new_agent, is_healthy] = acts;
        let stage = self.get("/replacement/stage");
        self.patch(json!({"now": one::<u64>(&self.scene["now"]) + 20}));
        if pod {
            self.run_pod();
        }
        let is_awaited = self.get("/request/status/phase") == "Waiting" || stage == "Stopping";
        if user && is_awaited && self.has_started() && self.get("/request/spec/pods") == "Wait" {
            self.patch(deleted("pod"));
        }
        let was_ready = self.get("/target/status/conditions/0/status") == "True";
        let plan = (!self.has_ended).then(|| plan(&observe(&self.scene)));
        if volume {
            self.sync_volume();
        }
        if claim {
            self.sync_claim(is_resync);
        }
        if old_agent {
            self.run_old_agent();
        }
        if new_agent {
            self.run_new_agent(is_healthy);
        }
        if let Some(Plan { actions, phase: reached, .. }) = plan {
            let survives = actions.len() < most_actions;
            let is_applied = actions.into_iter().take(most_actions).all(|action| self.apply(action, was_ready));
            if survives && is_applied && self.scene["request"].is_object() {
                self.patch(phase("request", reached.name()));
            }
        }
        if self.handle() == "new" {
            assert!(self.mounted != "pvc-c" && (self.is_closed || self.kind == Kind::Import), "both can be written");
            assert!(self.copied.is_some_and(|copied| copied == self.written || self.kind == Kind::Restore));
        }
    }
}

proptest! {
    // A case plans about 30 times.
    #![proptest_config(Config { cases: 200, ..testkit::seeded() })]

    #[test]
    fn the_claim_ends_bound_to_whole_data_whatever_crashes_and_whenever_it_is_cancelled(
        kind in prop::sample::select(&[Kind::Move, Kind::Restore, Kind::Import][..]),
        policy in "Delete|Retain",
        pods in "Wait|Evict",
        rounds in prop::collection::vec((prop::array::uniform7(prop::bool::weighted(0.7)), 0..5usize, any::<bool>()), 0..40),
        cancelled_in in prop::option::of(0..20usize),
    ) {
        let mut world = World { kind, scene: scene(), synced: Value::Null, last_version: 0, is_closed: false,
            mounted: "pvc-c".into(), written: 0, copied: None, done_at: None, has_ended: false };
        let versioned = json!({"metadata": {"resourceVersion": "0"}});
        world.patch(merged(running(), json!({"claim": versioned, "request": {"spec": {"pods": pods}},
            "volume": merged(versioned.clone(), json!({"spec": {"persistentVolumeReclaimPolicy": policy}}))})));
        world.patch(match kind { Kind::Move => json!({}), Kind::Restore => restore(), Kind::Import => import() });
        let old_spec = world.get("/volume/spec");

        let mut must_switch = true;
        let calm = std::iter::repeat_n(([true; 7], usize::MAX, false), 40);
        for (number, (acts, most_actions, is_resync)) in rounds.into_iter().chain(calm).enumerate() {
            if cancelled_in == Some(number) {
                must_switch = world.get("/replacement/stage") == "Switching" || world.done_at.is_some();
                world.patch(gone("request"));
            }
            world.round(acts, most_actions, is_resync);
        }

        prop_assert!(world.has_ended && world.is_bound() && world.has_its_volume(), "{}", world.scene);
        prop_assert!(world.has_started() && world.mounted == world.handle(), "the pod is stuck: {}", world.scene);
        prop_assert_eq!(world.get("/volume/spec/persistentVolumeReclaimPolicy"), policy);
        prop_assert_eq!(world.handle() == "new", must_switch);
        prop_assert_eq!(world.get("/standInVolume") == true, must_switch && kind == Kind::Import);
        prop_assert_eq!(world.scene["original"].is_object(), !must_switch && kind != Kind::Import);
        if !must_switch {
            let typed = json!({"claimRef": {"apiVersion": "v1", "kind": "PersistentVolumeClaim"}});
            prop_assert_eq!(merged(world.get("/volume/spec"), typed.clone()), merged(old_spec, typed));
            prop_assert!(!world.is_closed);
        }
    }
}
