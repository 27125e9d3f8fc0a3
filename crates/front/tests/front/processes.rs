//! The processes that a test starts. Each is this program again, which enters the same test and takes a role there.
//! Its stdin is a socket to whoever asked for it, and it is killed when its parent ends.

use std::{
    env, fs,
    io::{self, BufReader},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::{UnixListener, UnixStream},
    },
    path::{Path, PathBuf},
    process::{self, Command, Stdio},
    sync::OnceLock,
    thread,
};

use mountwright_front::protocol;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::retry_on_intr,
    process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal, set_parent_process_death_signal},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{client, locker};

const ROLE: &str = "MOUNTWRIGHT_TEST_ROLE";

static TEST_NAME: OnceLock<String> = OnceLock::new();

#[derive(Serialize, Deserialize)]
pub enum Role {
    Front {
        socket: PathBuf,
        point: PathBuf,
    },
    /// Starts a client for each connection to the listener on its stdin. The test cannot do that itself: the child
    /// would inherit its open files, and closing them would wait for a client.
    Starter,
    Client,
    Locker,
}

/// Runs `test` in a mount namespace of its own, with an empty directory. Every test begins with this.
pub fn isolated(test: impl FnOnce(&Path)) {
    TEST_NAME.get_or_init(|| thread::current().name().unwrap().to_owned());
    let Ok(role) = env::var(ROLE) else {
        return lab::isolated(test);
    };
    set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
    let stdin = io::stdin().as_fd().try_clone_to_owned().unwrap();
    match serde_json::from_str(&role).unwrap() {
        Role::Front { socket, point } => mountwright_front::run(&socket, &point).unwrap(),
        Role::Starter => start_clients(&stdin.into()),
        Role::Client => client::serve(Line::new(stdin.into())),
        Role::Locker => locker::serve(Line::new(stdin.into())),
    }
    process::exit(0);
}

fn start_clients(listener: &UnixListener) {
    for connection in listener.incoming() {
        start(&Role::Client, OwnedFd::from(connection.unwrap()));
    }
}

pub fn start(role: &Role, stdin: impl Into<Stdio>) -> Process {
    #[expect(clippy::disallowed_methods, reason = "this is the gateway; lab's cannot pass a socket")]
    let mut command = Command::new("/proc/self/exe");
    command.args(["--exact", TEST_NAME.get().unwrap(), "--nocapture"]);
    command.env(ROLE, serde_json::to_string(role).unwrap());
    let mut child = command.stdin(stdin).stdout(Stdio::null()).spawn().unwrap();
    let process = Process::with_id(child.id());
    thread::spawn(move || child.wait());
    process
}

/// Holds a process by descriptor, so that a signal cannot reach a later one with the same id.
pub struct Process(OwnedFd);

impl Process {
    pub fn with_id(id: u32) -> Self {
        Self(pidfd_open(Pid::from_raw(id as i32).unwrap(), PidfdFlags::empty()).unwrap())
    }

    /// Does nothing if the process has ended.
    pub fn signal(&self, signal: Signal) {
        let _ = pidfd_send_signal(&self.0, signal);
    }

    pub fn has_ended(&self) -> bool {
        self.ends_within(Some(&Timespec::default()))
    }

    pub fn await_end(&self) {
        self.ends_within(None);
    }

    fn ends_within(&self, limit: Option<&Timespec>) -> bool {
        retry_on_intr(|| poll(&mut [PollFd::new(&self.0, PollFlags::IN)], limit)).unwrap() > 0
    }
}

pub fn thread_id() -> u32 {
    rustix::thread::gettid().as_raw_pid() as u32
}

/// Whether a signal has stopped each thread of the process.
pub fn has_stopped(id: u32) -> bool {
    let mut threads = fs::read_dir(format!("/proc/{id}/task")).unwrap().map(|entry| entry.unwrap().path());
    threads.all(|thread| fs::read_to_string(thread.join("status")).unwrap().contains("T (stopped)"))
}

/// Whether the thread or process sleeps in one of these system calls.
pub fn waits_in(id: u32, calls: &[libc::c_long]) -> bool {
    let state = fs::read_to_string(format!("/proc/{id}/syscall")).unwrap_or_default();
    calls.iter().any(|call| state.starts_with(&format!("{call} ")))
}

/// A connection to another process, with one JSON value on each line.
pub struct Line(BufReader<UnixStream>);

impl Line {
    pub fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream))
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        protocol::send(self.0.get_ref(), message)
    }

    /// `None` when the other process has ended.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        protocol::messages(&mut self.0).next()
    }
}
