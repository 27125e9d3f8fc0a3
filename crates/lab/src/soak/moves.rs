//! The soak's moves. One is asked for in every other round, so its work meets the round's fault. It may be given up
//! for that fault, but either way its app's ledger must be whole afterwards.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::{NAMESPACE, PATIENCE, Soak};
use crate::wait_within;

impl Soak {
    /// Takes the apps in turn: one of a file pool to the other node, and one of LVM to the other pool.
    pub(super) fn ask_for_move(&mut self) -> Result<()> {
        let movable = self.apps.iter().filter(|app| app.roaming.is_some() || ["thick", "thin"].contains(&app.class));
        let written = movable.filter(|app| app.ledger.acknowledged().is_ok_and(|steps| steps > 0));
        let Some(app) = written.cycle().nth(self.moves_made) else { return Ok(()) };
        let mut spec = json!({"claimName": app.name, "pods": "Evict", "keepOriginal": "0s"});
        if app.roaming.is_none() {
            let Ok(volume) = self.volume_of(app) else { return Ok(()) };
            spec["storageClassName"] =
                json!(if volume["volumeAttributes"]["pool"] == "thin" { "thick" } else { "thin" });
        }
        let name = format!("move{}", self.moves_made);
        let metadata = json!({"namespace": NAMESPACE, "name": name, "labels": {"app": app.name}});
        self.put(&json!({"apiVersion": "mountwright.dev/v1alpha1", "kind": "VolumeMove", "metadata": metadata, "spec": spec}))?;
        self.note("move", &format!("{name} of {}", app.name));
        self.moves_made += 1;
        Ok(())
    }

    /// Waits until each has ended, and deletes it.
    pub(super) fn await_moves(&mut self) -> Result<()> {
        let ended = wait_within(PATIENCE, "the moves to end", || {
            self.revive()?;
            let moves: Vec<serde_json::Value> = serde_json::from_value(self.get("volumemoves")?["items"].take())?;
            for status in moves.iter().map(|found| &found["status"]) {
                ensure!(status["phase"] == "Succeeded" || status["phase"] == "Failed", "{status}");
            }
            Ok(Some(moves))
        });
        for found in ended.with_context(|| self.diagnosis())? {
            let name = found["metadata"]["name"].as_str().unwrap_or_default();
            let what = if found["status"]["phase"] == "Succeeded" { "moved" } else { "move given up" };
            self.note(what, &format!("{name}: {}", found["status"]["conditions"][0]["message"]));
            self.remove(&format!("volumemove/{name}"))?;
        }
        Ok(())
    }
}
