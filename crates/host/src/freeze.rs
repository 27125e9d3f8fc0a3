//! Freezing a filesystem. The kernel does not thaw one when its freezer dies, so a *guard* is started first: a
//! process of its own, outside our container, which thaws when we are gone or the time is up.

use std::{
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
    path::Path,
    time::{Duration, Instant},
};

use rustix::io::Errno;

use crate::{Context, Error, Result, cgroup, command, sys};

/// The first argument of the guard's program. The second is the limit, in milliseconds.
pub const GUARD_COMMAND: &str = "thaw-guard";
/// The guard is this program, so it is in memory. Only a node that is swamped takes this long to start or end it.
const DEADLINE: Duration = Duration::from_secs(30);
/// How often the guard tries again while the freeze that it is to end is still being made.
const RETRY: Duration = Duration::from_millis(20);

/// A guard that waits for its filesystem to be frozen. Dropping it ends the guard.
pub struct Guard {
    root: File,
    process: command::Process,
    /// It closes when we die.
    socket: UnixStream,
}

/// A frozen filesystem. Dropping it thaws the filesystem.
pub struct Frozen {
    /// `None` once it is thawed.
    guard: Option<Guard>,
    since: Instant,
}

impl Guard {
    /// `program` must call [`guard`] when it gets [`GUARD_COMMAND`]. `root` is any directory of the filesystem.
    pub fn start(program: &Path, root: &File, limit: Duration) -> Result<Self> {
        let start = || {
            let args = [GUARD_COMMAND, &limit.as_millis().to_string()];
            let (process, mut socket) = command::start_companion(program, &args, root)?;
            socket.set_read_timeout(Some(DEADLINE))?;
            let mut greeting = [0; GUARD_COMMAND.len()];
            socket.read_exact(&mut greeting)?;
            if greeting != GUARD_COMMAND.as_bytes() {
                return Err(io::Error::other("the program is not a guard"));
            }
            Ok(Self { root: root.try_clone()?, process, socket })
        };
        start().context(|| "start the guard that thaws the filesystem")
    }

    pub fn leave_container(&mut self, host_root: &Path) -> Result<()> {
        cgroup::leave_container(host_root, self.process.id())
    }

    /// Fails with `ResourceBusy` if someone else has frozen the filesystem, and then leaves it so.
    pub fn freeze(mut self) -> Result<Frozen> {
        let step = || "freeze the filesystem";
        let since = Instant::now();
        // The guard's time starts with this byte.
        let frozen = self.socket.write_all(&[1]).and_then(|()| sys::freeze(self.root.as_fd()));
        frozen.map(|()| Frozen { guard: Some(self), since }).context(step)
    }
}

impl Drop for Guard {
    /// The guard has the filesystem open, so an unmount fails until it has gone.
    fn drop(&mut self) {
        let _ = self.process.end_within(DEADLINE);
    }
}

impl Frozen {
    pub fn elapsed(&self) -> Duration {
        self.since.elapsed()
    }

    /// Returns how long writers may have waited, or `None` if someone has thawed the filesystem already.
    pub fn thaw(&mut self) -> Result<Option<Duration>> {
        let Some(guard) = self.guard.take() else { return Ok(None) };
        Ok(thaw(&guard.root)?.then(|| self.elapsed()))
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        if let Some(guard) = &self.guard {
            let _ = sys::thaw(guard.root.as_fd());
        }
    }
}

/// Returns whether the filesystem was frozen.
pub fn thaw(root: &File) -> Result<bool> {
    try_thaw(root.as_fd()).context(|| "thaw the filesystem")
}

fn try_thaw(root: BorrowedFd<'_>) -> io::Result<bool> {
    match sys::thaw(root) {
        Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

/// The guard's whole life. Its standard input is the filesystem, and its standard output the socket to the freezer.
pub fn guard(limit: Duration) -> Result<()> {
    let watch = || {
        // A service manager asks all of a unit's processes to end at once.
        sys::ignore_termination()?;
        let root = io::stdin();
        let mut socket = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
        socket.write_all(GUARD_COMMAND.as_bytes())?;
        if socket.read(&mut [0])? == 0 {
            return Ok(());
        }
        socket.set_read_timeout(Some(limit))?;
        loop {
            // The freezer cannot die within its call, so its end comes after the freeze.
            let is_gone = !matches!(socket.read(&mut [0]), Err(error) if error.kind() == io::ErrorKind::WouldBlock);
            if try_thaw(root.as_fd())? || is_gone {
                return io::Result::Ok(());
            }
            socket.set_read_timeout(Some(RETRY))?;
        }
    };
    watch().map_err(|cause| Error::new("guard a frozen filesystem", cause))
}
