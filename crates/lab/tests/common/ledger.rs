//! A scene's ledgers. The test program's `start` must have called `import_ledger`.

use std::time::Duration;

use lab::ledger::{Ledger, Mode};
use serde_json::{Value, json};

use super::Scene;

pub const PAUSE: Duration = Duration::from_millis(100);

impl Scene {
    /// The ledger of a claim, written from the node.
    pub fn ledger(&self, claim: &str, node: &str) -> Ledger {
        Ledger { name: format!("{}-{claim}", self.name), node: self.node(node) }
    }

    /// A pod of the claim's name.
    pub fn ledger_pod(&self, claim: &str, spec: Value) -> Value {
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": self.name, "name": claim}, "spec": spec})
    }

    /// Starts a pod of the claim's name that writes its ledger, and waits for its first round.
    #[track_caller]
    pub fn start_ledger(&self, claim: &str, node: &str) -> Ledger {
        let ledger = self.ledger(claim, node);
        self.start(&self.ledger_pod(claim, ledger.pod_spec(claim, PAUSE)));
        ledger.await_round().unwrap();
        ledger
    }

    /// Pauses the writer, and judges the image of the claim's volume, in the scene's pool on the node.
    #[track_caller]
    pub fn assert_whole_on_disk(&self, ledger: &Ledger, claim: &str, node: &str) {
        let image = format!("{}/volumes/{}.img", self.directory(), self.volume_of(claim));
        ledger.set(Mode::Rest).unwrap();
        let steps = ledger.judge_disk(&self.node(node), &image).unwrap().unwrap();
        println!("{steps} steps of {} are whole", ledger.name);
        ledger.set(Mode::Write).unwrap();
    }
}
