//! A keeper is the first process of a helper pod, and supervises its daemon: `fuse` a FUSE client, and
//! `server` an NFS server. In both, threads send events to one loop, and a state machine with no I/O decides.
//! The helpers of a copy between nodes have no daemon, and are a `tunnel`.

pub mod credentials;
mod daemon;
pub mod fuse;
mod link;
mod process;
pub mod protocol;
pub mod rclone;
pub mod server;
pub mod tunnel;

use std::time::{Duration, Instant};

use host::fuse::Connection;

use crate::{
    fuse::leftovers::Leftovers,
    process::Exit,
    protocol::{Order, Uploads},
};

const LAST_BACKOFF: Duration = Duration::from_secs(30);
const PROBE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the keeper must be the first process of a container of its own")]
    NotFirst,
    #[error("the filesystem's Secret lacks the key {0}")]
    NoKey(&'static str),
    #[error(transparent)]
    Host(#[from] host::Error),
}

/// What another thread tells the keeper's loop.
enum Event {
    Order(Order),
    /// No agent has been there for so long that none may ever come.
    Abandoned,
    Terminate,
    Exited {
        process: u32,
        exit: Exit,
    },

    // These are about one generation of a FUSE client.
    Mounted {
        generation: u64,
        connection: host::Result<Connection>,
    },
    Died {
        generation: u64,
    },
    ProbeAnswered {
        generation: u64,
        is_mounted: bool,
    },
    Checked {
        generation: u64,
        fault: Option<api::Problem>,
    },
    Uploads {
        generation: u64,
        measured: Instant,
        uploads: Uploads,
    },
    /// `None` while no front passes calls to it.
    Front {
        generation: u64,
        status: Option<front::protocol::Status>,
    },
    Flushed {
        generation: u64,
        uploads: Option<Uploads>,
    },
    TakenOver {
        generation: u64,
        outcome: host::Result<()>,
        leftovers: Leftovers,
    },
}
