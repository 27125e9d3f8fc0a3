//! What a client's keeper and the front say to each other: one JSON value on each line. Either helper can outlive
//! an upgrade, so a field or a variant may be added, but none may change or go.
//!
//! The keeper connects twice for each start of its client. First it sends [`Request::List`], to learn which files it
//! need not take over. Then it sends [`Request::Attach`], and the end of that connection is the end of the client.

use std::{
    ffi::OsString,
    io::{self, BufRead, Write},
    path::PathBuf,
};

use api::{fuse_client::Traits, node_remotes::LostFile};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// From the keeper. Paths of files are from the root of the mount.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// The last client has ended, and the one at `mount` is next. Answer: [`Notice::Listed`].
    List {
        mount: PathBuf,
        traits: Traits,
    },
    /// Pass calls to the client at `mount`. Of the files that were [`Listing::forgotten`], those in `kept` could not
    /// be taken over. Answers: [`Notice::Status`] once calls pass, and later [`Notice::Recovered`].
    Attach {
        mount: PathBuf,
        traits: Traits,
        settings: Settings,
        kept: Vec<OsString>,
    },
    Configure(Settings),
    /// From the front's own keeper, on a connection of its own, because this must reach a front that has no client.
    PauseTimeout(u64),
    /// Whether the client runs, but has stopped answering.
    Hung(bool),
    /// The answer to [`Notice::Ask`]: for each file, whether the backend has it.
    Stored(Vec<bool>),
    /// The client is about to be replaced. Hold all calls, and have it store what it can. Answer: [`Notice::Flushed`].
    Hold,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// How long a call waits for a client, in seconds.
    pub pause_timeout: u64,
    /// How many bytes of writes are remembered.
    pub most_remembered: u64,
    /// How long an unknown client may hold a closed file back, in seconds.
    pub flush_period: u64,
}

/// From the front.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Notice {
    Listed(Listing),
    Status(Status),
    /// Each file that was [`Listing::remembered`] has been written to this client again, or is in `failed`.
    Recovered {
        front: String,
        failed: Vec<OsString>,
    },
    /// These files have been written and closed. Answer: [`Request::Stored`].
    Ask(Vec<OsString>),
    Flushed,
}

/// The files that have writes which the backend may lack.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    /// The name of the front's mount.
    pub front: String,
    /// The front will write these again.
    pub remembered: Vec<OsString>,
    /// The front cannot write these again.
    pub forgotten: Vec<OsString>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// The name of the front's mount.
    pub front: String,
    /// How often a new client has taken over behind it.
    pub pauses: u32,
    /// How long the last of those pauses was.
    pub pause_milliseconds: u64,
    /// It has yet to write files to this client again. Neither may be stopped before that.
    pub is_recovering: bool,
    /// How many files it has failed.
    pub lost_count: u32,
    /// The latest of them.
    pub lost: Vec<LostFile>,
}

pub fn send(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

/// Skips the messages that only a later release knows.
pub fn messages<T: DeserializeOwned>(stream: impl BufRead) -> impl Iterator<Item = T> {
    stream.split(b'\n').map_while(Result::ok).filter_map(|line| serde_json::from_slice(&line).ok())
}
