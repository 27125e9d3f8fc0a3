//! The metrics of moves and restores.

use api::{
    condition,
    volume_move::{Phase, reason::HELD_UP},
    volume_replacement::Stage,
};

use super::Moves;
use crate::metrics::{Metric, Samples};

pub(super) const METRICS: &[Metric<Moves>] = &[
    Metric::new("mountwright_moves", &["kind", "phase"], "VolumeMoves and VolumeRestores, by phase", |moves| {
        let sample = |request: &api::volume_move::Request| {
            (vec![request.kind().name().into(), request.status.phase.name().into()], 1.0)
        };
        moves.requests().iter().map(sample).collect()
    }),
    Metric::new("mountwright_moves_held_up", &[], "Those of them that something keeps from going on", |moves| {
        let requests = moves.requests();
        let conditions = requests.iter().filter_map(|request| condition::ready(&request.status.conditions));
        vec![(Vec::new(), conditions.filter(|ready| ready.reason == HELD_UP).count() as f64)]
    }),
    Metric::new(
        "mountwright_move_stopped_seconds",
        &[],
        "The longest that one of those that have succeeded kept its pods from starting",
        |moves| {
            let requests = moves.requests().into_iter().filter(|request| request.status.phase == Phase::Succeeded);
            let longest = requests.filter_map(|request| request.status.stopped_milliseconds).max();
            Samples::from_iter(longest.map(|milliseconds| (Vec::new(), milliseconds as f64 / 1000.0)))
        },
    ),
    Metric::new(
        "mountwright_pool_original_bytes",
        &["node", "pool"],
        "How much of a pool the volumes take that moves and restores have replaced, and still keep",
        |moves| {
            let replacements = moves.cluster.replacements.all.all();
            let done = replacements.iter().filter(|replacement| replacement.spec.stage == Stage::Done);
            let originals = done.flat_map(|done| done.held_volumes()).filter_map(|id| moves.volumes.local(&id));
            originals
                .map(|local| (vec![local.spec.node.to_string(), local.spec.pool.clone()], local.spec.size.0 as f64))
                .collect()
        },
    ),
];
