//! Applying what `mountwright convert` prints.

use serde_json::{Value, json};

use super::Scene;

impl Scene {
    /// Converts a RainbondVolume with this spec, and applies the result.
    pub fn apply_converted(&self, name: &str, spec: Value) {
        let volume = json!({"apiVersion": "rainbond.io/v1alpha1", "kind": "RainbondVolume", "metadata": {"name": name}, "spec": spec});
        let convert = lab::Cmd::new(lab::image::binary().unwrap()).args(["convert", "-"]);
        self.apply(&convert.stdin(volume.to_string()).run().unwrap()).unwrap();
    }
}
