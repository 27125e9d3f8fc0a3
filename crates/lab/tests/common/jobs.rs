//! tar, sqlite, a logger and a ledger on one claim behind a front, while its client is replaced again and again.
//! The test program's `start` must have called `import_ledger` and `import_open_files`.

use std::time::Duration;

use fastrand::Rng;
use lab::{
    ledger::{Ledger, Mode},
    open_files::Jobs,
};

use super::{front::Fronted, until};

/// The ledger's, and the other jobs'.
const PODS: [&str; 2] = ["data", "jobs"];
/// Before a kill. The ledger takes a step of each kind in this time.
const LONGEST_PAUSE_MS: u64 = 700;
const SEED: u64 = 1;

pub struct Work<'a> {
    fronted: &'a Fronted<'a>,
    ledger: Ledger,
    jobs: Jobs,
    /// Each pod's mount at the start.
    mounts: [String; 2],
    rng: Rng,
    key_changes: u64,
    kills: u64,
}

impl<'a> Work<'a> {
    /// Returns when all of them are at work, with their files open.
    pub fn start(fronted: &'a Fronted<'a>) -> Self {
        let scene = fronted.scene;
        let jobs = Jobs { name: scene.name.into(), node: scene.host() };
        scene.put(scene.ledger_pod("jobs", jobs.pod_spec("data")));
        let ledger = scene.start_ledger("data", "node2");
        ledger.set(Mode::Hold).unwrap();
        scene.await_pod("jobs");
        jobs.await_progress().unwrap();
        assert_eq!(scene.fronts().len(), 1);
        let mounts = PODS.map(|pod| scene.data_mount(pod));
        Self { fronted, ledger, jobs, mounts, rng: Rng::with_seed(SEED), key_changes: 0, kills: 0 }
    }

    /// Kills the client that often. Each kill comes at a random time after the client has begun to serve.
    pub fn kill_client(&mut self, times: u64) {
        for _ in 0..times {
            std::thread::sleep(Duration::from_millis(self.rng.u64(..LONGEST_PAUSE_MS)));
            self.fronted.signal_client("KILL");
            self.kills += 1;
            self.await_service();
        }
    }

    /// Gives the client new keys that often, and revokes the old ones as soon as their helper has gone.
    /// Since bindfs has no keys, its helper is deleted.
    pub fn change_keys(&mut self, times: u64) {
        let scene = self.fronted.scene;
        for _ in 0..times {
            if self.fronted.has_bucket() {
                let bucket = self.fronted.bucket();
                let old = scene.helpers().remove(0);
                bucket.give_keys_of(&format!("user{}", self.key_changes + 1));
                scene.await_only_other_helper(&old);
                bucket.user("remove", &format!("user{}", self.key_changes));
            } else {
                scene.renew_helper();
            }
            self.key_changes += 1;
            self.await_service();
        }
    }

    /// Waits for two steps of the ledger, since the old client may have served the first.
    fn await_service(&self) {
        let before = self.ledger.acknowledged().unwrap();
        until("the ledger to go on", || {
            Ok(self.ledger.acknowledged()? >= before + 2 || !self.ledger.errors()?.is_empty())
        });
        self.assert_no_call_has_failed();
    }

    fn assert_no_call_has_failed(&self) {
        let errors = self.ledger.errors().unwrap() + &self.jobs.errors().unwrap();
        assert!(errors.is_empty(), "after {} kills and {} changes of keys:\n{errors}", self.kills, self.key_changes);
    }

    /// Lets them all finish, and judges what the backend has once the client has gone.
    pub fn finish(self) {
        let scene = self.fronted.scene;
        self.jobs.await_progress().unwrap();
        let steps = self.jobs.stop().unwrap();
        self.ledger.set(Mode::Rest).unwrap();
        self.assert_no_call_has_failed();

        self.fronted.await_pauses(self.kills + self.key_changes);
        let report = self.fronted.report().unwrap();
        assert_eq!(report["lostCount"], 0, "{report}");
        assert_eq!(PODS.map(|pod| scene.data_mount(pod)), self.mounts);
        for pod in PODS {
            scene.await_events(pod, "ClientReplaced", 1);
            assert_eq!(scene.replacements(pod), 0, "{:#?}", scene.events());
        }
        scene.assert_events_are_paced();

        self.fronted.stop_pods();
        self.fronted.await_nothing_on_the_node();
        let (node, stored) = self.fronted.all_stored();
        let whole = self.ledger.judge_directory(&node, &stored).unwrap().unwrap();
        let keeps_empty_directories = !self.fronted.has_bucket();
        Jobs::judge(&node, &format!("{stored}/{}", Jobs::DIRECTORY), steps, keeps_empty_directories).unwrap();
        assert_eq!(node.run(&["find", &stored, "-name", ".mountwright-open-*"]).unwrap(), "");
        println!("{whole} steps of the ledger are whole, and so are {steps:?} trees, archives, rows and lines");
        self.fronted.clear();
    }
}
