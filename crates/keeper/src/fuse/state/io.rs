//! What the state machine is told, and what it asks for.

use std::time::Instant;

use api::Problem;

use crate::{
    process::Exit,
    protocol::{CachePlace, Order, Uploads},
};

/// What was observed. An input that names a generation is ignored once a later client has started.
#[derive(Debug)]
pub(in super::super) enum Input {
    /// Time has passed. One follows every other input from outside.
    Tick,
    Order(Order),
    /// The helper pod is being deleted.
    Terminate,
    /// No agent has been there for so long that none may ever come.
    Abandoned,
    /// `can_park` says whether the kernel can make this mount's callers wait once its client is dead.
    Mounted {
        generation: u64,
        can_park: bool,
    },
    MountUnusable {
        generation: u64,
        error: host::Error,
    },
    /// Every process that served the mount has ended.
    Died {
        generation: u64,
    },
    /// One of the container's processes has ended.
    Exited {
        process: u32,
        exit: Exit,
        others_remain: bool,
    },
    ProbeAnswered {
        generation: u64,
        is_mounted: bool,
    },
    /// What a call through the mount has found.
    Checked {
        generation: u64,
        fault: Option<Problem>,
    },
    /// What was unsent at a measurement that began at `measured`.
    Uploads {
        generation: u64,
        measured: Instant,
        uploads: Uploads,
    },
    TakenOver {
        generation: u64,
        outcome: host::Result<()>,
    },
    /// `None` while no front passes calls to the client.
    Front {
        generation: u64,
        status: Option<front::protocol::Status>,
    },
    /// The front holds all calls, and has closed the files that have unstored writes.
    Flushed {
        generation: u64,
        uploads: Option<Uploads>,
    },

    // The results of actions.
    CacheChosen(Option<CachePlace>),
    /// With the id of the client's first process.
    Started(host::Result<u32>),
    /// The fault that the client's output shows.
    Explained(Option<Problem>),
    Output(String),
    Searched(host::Result<Search>),
    SecretCompared {
        has_changed: bool,
    },
    Paused,
    CallsCounted {
        is_idle: bool,
        then: AfterPause,
    },
    FilesSetAside,
    NoProcessLeft,
}

#[derive(Clone, Debug, PartialEq)]
pub(in super::super) enum Action {
    /// Start a client of the report's generation. Results: `CacheChosen` if it has a cache, then `Started`.
    Start,
    /// Hold the connection of the client that has just mounted, and send `Died` when its processes end.
    HoldConnection,
    DropConnection,
    /// Have the front pass calls to the client, until that ends. Later, `Front`.
    OfferToFront,
    /// Keep holding the connection although its client ends, so that its callers wait.
    Park {
        generation: u64,
    },
    /// Have a parked connection's callers look their paths up again.
    Release {
        generation: u64,
    },
    /// Drop a parked connection, which fails its callers.
    Unpark {
        generation: u64,
    },
    /// SIGKILL to every process.
    Kill,
    /// The same, and wait until the client's processes have gone.
    KillAndWait,
    /// SIGTERM to every process. Result: `NoProcessLeft`, if there was none.
    Terminate,
    /// Results: `Explained`, then `Output`.
    CollectOutput,
    /// End the threads that watch the client.
    ForgetClient,
    /// Look for the files that earlier clients left unsent, and begin to take them over. Result: `Searched`.
    SearchLeftovers {
        is_alone: bool,
    },
    /// Note that the leftovers have been taken over.
    ConfirmCache,
    /// Leave the client's cache to a successor.
    ReleaseCache,
    /// Result: `SecretCompared`. Later, `ProbeAnswered`.
    Probe,
    /// Stop the client's processes, unless a call is under way. Result: `Paused`, if they were stopped.
    Pause,
    Resume,
    /// Result: `CallsCounted`.
    CountCalls {
        then: AfterPause,
    },
    /// Take the stalled uploads outside these directories from the client. Result: `FilesSetAside`, if there were any.
    SetAside {
        in_use: Vec<String>,
    },
}

/// What a search for leftovers led to.
#[derive(Debug)]
pub(in super::super) enum Search {
    NothingFound,
    /// The next client gets an earlier cache, which holds what was read.
    CacheSwapped,
    /// `TakenOver` follows.
    TakingOver,
}

/// What a paused client is to be ended for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in super::super) enum AfterPause {
    GiveWay,
    Retry,
}

impl Input {
    pub(super) fn generation(&self) -> Option<u64> {
        match self {
            Self::Mounted { generation, .. }
            | Self::MountUnusable { generation, .. }
            | Self::Died { generation }
            | Self::ProbeAnswered { generation, .. }
            | Self::Checked { generation, .. }
            | Self::Uploads { generation, .. }
            | Self::Front { generation, .. }
            | Self::Flushed { generation, .. }
            | Self::TakenOver { generation, .. } => Some(*generation),
            _ => None,
        }
    }
}
