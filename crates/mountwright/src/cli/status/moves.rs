//! The VolumeMoves and VolumeRestores in `status`.

use api::{
    Bytes,
    volume_move::{Phase, Request, reason::HELD_UP},
};
use serde::Serialize;

use super::or_dash;
use crate::cli::{
    cluster::Cluster,
    output::{GREEN, YELLOW, paint, size},
};

pub const HEADER: [&str; 7] = ["MOVE OR RESTORE", "CLAIM", "FROM", "TO", "COPIED", "STOPPED FOR", "STATE"];

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Move {
    kind: &'static str,
    name: String,
    claim: String,
    from_node: Option<String>,
    to_node: Option<String>,
    /// These three are of the present pass.
    pass: Option<u32>,
    done_bytes: Option<u64>,
    total_bytes: Option<u64>,
    stopped_milliseconds: Option<u64>,
    /// Its phase, or `HeldUp`.
    state: &'static str,
}

/// Those that have not ended come first, and then the newest.
pub fn gather(cluster: &Cluster, namespace: Option<&str>) -> Vec<Move> {
    let mut requests = cluster.requests();
    requests.retain(|request| namespace.is_none_or(|namespace| namespace == request.namespace()));
    requests.reverse();
    requests.sort_by_key(|request| request.status.phase.has_ended());
    requests.iter().map(Move::of).collect()
}

impl Move {
    fn of(request: &Request) -> Self {
        let status = &request.status;
        let progress = status.progress.filter(|_| !status.phase.has_ended());
        let is_held_up = request.ready().is_some_and(|ready| ready.reason == HELD_UP);
        Self {
            kind: request.kind().name(),
            name: format!("{}/{}", request.namespace(), request.name()),
            claim: request.claim_name.clone(),
            from_node: status.source_node_name.as_ref().map(ToString::to_string),
            to_node: status.node_name.as_ref().map(ToString::to_string),
            pass: progress.map(|progress| progress.pass),
            done_bytes: progress.map(|progress| progress.done.0),
            total_bytes: progress.map(|progress| progress.total.0),
            stopped_milliseconds: status.stopped_milliseconds,
            state: if is_held_up { HELD_UP } else { status.phase.name() },
        }
    }

    pub fn row(&self) -> [String; 7] {
        let copied = || {
            let [done, total] = [self.done_bytes?, self.total_bytes?].map(|bytes| size(Bytes(bytes)));
            Some(format!("{done} of {total} in pass {}", self.pass?))
        };
        [
            self.name.clone(),
            self.claim.clone(),
            or_dash(self.from_node.clone()),
            or_dash(self.to_node.clone()),
            or_dash(copied()),
            or_dash(self.stopped_milliseconds.map(|time| format!("{time} ms"))),
            paint(if self.state == Phase::Succeeded.name() { GREEN } else { YELLOW }, self.state),
        ]
    }
}
