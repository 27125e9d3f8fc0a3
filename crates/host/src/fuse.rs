//! A FUSE connection, as the first process of its daemon's container sees it. While we hold a copy
//! of the daemon's descriptor, its death makes callers wait instead of fail. The copy is never given
//! to another daemon, which would not know the old one's inodes.
//! We speak FUSE only to fail another daemon's requests. A FUSE library serves a filesystem of its own instead.

use std::{
    fs, io,
    os::fd::{AsFd, OwnedFd, RawFd},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{Mode, OFlags, fcntl_setfl, openat},
    io::{Errno, read, write},
    process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open},
};

use crate::{
    Context, DeviceNumber, Error, Result, mount::Detached, mount_options::MountOptions, open_files, processes,
};

// From linux/fuse.h.
const NOTIFY_RESEND: i32 = 7;
const REPLY_LENGTH: u32 = 16;
const UNIQUE_OFFSET: usize = 8;
/// A read must have room for the largest request, a write of `max_pages`, which can be 16 MiB.
const REQUEST_BYTES: usize = 17 << 20;
/// Callers that were on their way to the old mount have arrived after this much silence.
const QUIET: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// A caller that has a dead file open may never fall silent.
const LONGEST_RELEASE: Duration = Duration::from_secs(5);

pub struct Connection {
    /// The processes that have /dev/fuse open.
    daemons: Vec<OwnedFd>,
    /// Only on a kernel that can hand a dead daemon's requests back: Linux 6.9 and later.
    copy: Option<OwnedFd>,
}

impl Connection {
    /// Call this before the mount has users: trying out whether the kernel can resend would repeat their requests.
    pub fn of_our_processes() -> Result<Self> {
        let mut daemons = Vec::new();
        let mut copy = None;
        for pid in processes::all() {
            let Some(descriptor) = fuse_descriptor_of(pid) else { continue };
            let Ok(daemon) = pidfd_open(pid, PidfdFlags::empty()) else { continue };
            if copy.is_none() {
                let taken = pidfd_getfd(&daemon, descriptor, PidfdGetfdFlags::empty()).ok();
                copy = taken.filter(|copy| reply(copy, 0, NOTIFY_RESEND).is_ok());
            }
            daemons.push(daemon);
        }
        if daemons.is_empty() {
            return Err(Error::new("find the FUSE daemon", io::Error::other("no process has /dev/fuse open")));
        }
        Ok(Self { daemons, copy })
    }

    /// Whether callers wait, and do not fail, while this value outlives the daemon.
    pub fn can_park(&self) -> bool {
        self.copy.is_some()
    }

    /// Lets callers fail when the daemon dies.
    pub fn without_parking(self) -> Self {
        Self { copy: None, ..self }
    }

    /// Calls `died` on another thread when the last daemon has ended.
    pub fn on_death(&self, died: impl FnOnce() + Send + 'static) {
        let daemons: Vec<OwnedFd> = self.daemons.iter().filter_map(|daemon| daemon.try_clone().ok()).collect();
        thread::spawn(move || {
            for daemon in daemons {
                while poll(&mut [PollFd::new(&daemon, PollFlags::IN)], None) == Err(Errno::INTR) {}
            }
            died();
        });
    }

    /// Answers the waiting callers with ESTALE, at which the kernel looks their paths up again, and
    /// so finds the mount that has replaced this one. Then the connection ends.
    pub fn release(self) -> Option<thread::JoinHandle<()>> {
        let copy = self.copy?;
        Some(thread::spawn(move || answer_with_estale(&copy)))
    }
}

/// The number of a descriptor by which the process has /dev/fuse open.
fn fuse_descriptor_of(pid: Pid) -> Option<RawFd> {
    open_files::descriptors(pid)
        .filter(|link| fs::read_link(link).is_ok_and(|file| file == Path::new("/dev/fuse")))
        .find_map(|link| link.file_name()?.to_str()?.parse().ok())
}

fn answer_with_estale(device: &OwnedFd) {
    // This brings back the requests that the daemon had read but not answered.
    let _ = reply(device, 0, NOTIFY_RESEND);
    let _ = fcntl_setfl(device, OFlags::NONBLOCK);
    let mut request = vec![0; REQUEST_BYTES];
    let started = Instant::now();
    while started.elapsed() < LONGEST_RELEASE {
        let is_quiet = poll(&mut [PollFd::new(device, PollFlags::IN)], Some(&QUIET)) == Ok(0);
        if is_quiet {
            return;
        }
        match read(device, &mut request) {
            Ok(_) => {}
            Err(Errno::AGAIN | Errno::INTR | Errno::NOENT) => continue,
            Err(_) => return,
        }
        if let Some(unique) = request[UNIQUE_OFFSET..].first_chunk() {
            // The kernel refuses this for a request that takes no answer, which does no harm.
            let _ = reply(device, u64::from_ne_bytes(*unique), -Errno::STALE.raw_os_error());
        }
    }
}

/// How many requests of a FUSE filesystem have not been answered, whether or not its daemon has read them.
pub fn calls_under_way(device: DeviceNumber) -> Result<u32> {
    let file = open_control(device, "waiting", OFlags::RDONLY)?;
    let count = || io::read_to_string(file)?.trim().parse().map_err(io::Error::other);
    count().context(|| "count the filesystem's calls")
}

/// Ends a FUSE filesystem's connection, and with it every call. Hold a descriptor of the filesystem meanwhile,
/// because its number is used again as soon as it has gone.
pub fn abort(device: DeviceNumber) -> Result<()> {
    write(open_control(device, "abort", OFlags::WRONLY)?, b"1").map(drop).context(|| "end the filesystem's connection")
}

fn open_control(device: DeviceNumber, name: &str, flags: OFlags) -> Result<fs::File> {
    let control = Detached::of_type("fusectl", Path::new("fusectl"), &[], &MountOptions::default())?;
    let path = format!("{}/{name}", device.minor);
    openat(&control, &path, flags | OFlags::CLOEXEC, Mode::empty()).map(Into::into).context(|| format!("open {path}"))
}

/// Runs `call` on a thread of its own, for a call into a filesystem whose [`Connection`] this process holds.
/// A call that the client has read cannot be killed, and ends only when the connection is closed. So the thread
/// first lets go of our descriptors, or a process that is killed could wait for itself for ever.
pub fn spawn_call(call: impl FnOnce() + Send + 'static) {
    thread::spawn(|| {
        if crate::sys::leave_descriptors().is_ok() {
            call();
        }
    });
}

/// Writes a bare `fuse_out_header`. With no request's number, `code` is a notification's.
fn reply(device: impl AsFd, unique: u64, code: i32) -> rustix::io::Result<()> {
    write(device, &[&REPLY_LENGTH.to_ne_bytes()[..], &code.to_ne_bytes(), &unique.to_ne_bytes()].concat()).map(drop)
}
