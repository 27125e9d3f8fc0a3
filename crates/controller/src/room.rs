//! The answer to whether some volumes fit on one node.

use api::{Bytes, Problem, local_volume::Location};

pub struct Room {
    /// For each volume in turn: where it goes, and its real size there.
    pub slots: Vec<(Location, Bytes)>,
    /// The most that is free in one of their pools.
    pub free: Bytes,
}

pub struct NoRoom {
    /// Its cause follows the node's name.
    pub problem: Problem,
    /// The node is likely to have room in a moment.
    pub is_passing: bool,
}
