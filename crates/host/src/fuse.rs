//! A FUSE connection, as the first process of its daemon's container sees it. While we hold a copy
//! of the daemon's descriptor, its death makes callers wait instead of fail. The copy is never given
//! to another daemon, which would not know the old one's inodes.

use std::{
    fs, io,
    os::fd::{AsFd, OwnedFd},
    path::Path,
    thread,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{Mode, OFlags, fcntl_setfl, openat},
    io::{Errno, read, write},
    process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open},
};

use crate::{Context, DeviceNumber, Result, mount::Detached, mount_options::MountOptions, processes};

// From linux/fuse.h.
const NOTIFY_RESEND: i32 = 7;
const REPLY_LENGTH: u32 = 16;
const UNIQUE_OFFSET: usize = 8;
/// A read must have room for the largest request, a write of `max_pages`, which can be 16 MiB.
const REQUEST_BYTES: usize = 17 << 20;
/// Callers that were on their way to the old mount have arrived after this much silence.
const QUIET: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// One with a dead file open may never fall silent.
const LONGEST_RELEASE: std::time::Duration = std::time::Duration::from_secs(5);

pub struct Connection {
    /// The processes that have /dev/fuse open.
    daemons: Vec<OwnedFd>,
    /// Only on a kernel that can hand a dead daemon's requests back: Linux 6.9 and later.
    copy: Option<OwnedFd>,
}

impl Connection {
    /// Call it before the mount has users: the probe for parking would repeat their requests.
    pub fn of_our_processes() -> Result<Self> {
        let (mut daemons, mut copy) = (Vec::new(), None);
        for pid in processes::all() {
            let descriptors =
                fs::read_dir(format!("/proc/{}/fd", pid.as_raw_nonzero())).into_iter().flatten().flatten();
            let mut of_fuse = descriptors
                .filter(|entry| fs::read_link(entry.path()).is_ok_and(|file| file == Path::new("/dev/fuse")));
            let Some(number) = of_fuse.find_map(|entry| entry.file_name().to_str()?.parse().ok()) else { continue };
            let Ok(daemon) = pidfd_open(pid, PidfdFlags::empty()) else { continue };
            copy = copy.or_else(|| {
                pidfd_getfd(&daemon, number, PidfdGetfdFlags::empty())
                    .ok()
                    .filter(|copy| reply(copy, 0, NOTIFY_RESEND).is_ok())
            });
            daemons.push(daemon);
        }
        let found = (!daemons.is_empty()).then_some(Self { daemons, copy });
        found.ok_or_else(|| io::Error::other("no process has /dev/fuse open")).context(|| "find the FUSE daemon")
    }

    pub fn can_park(&self) -> bool {
        self.copy.is_some()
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
        Some(thread::spawn(move || {
            // This also brings back the requests that the daemon had read but not answered.
            let _ = reply(&copy, 0, NOTIFY_RESEND).and(fcntl_setfl(&copy, OFlags::NONBLOCK));
            let (mut request, started) = (vec![0; REQUEST_BYTES], std::time::Instant::now());
            while started.elapsed() < LONGEST_RELEASE
                && poll(&mut [PollFd::new(&copy, PollFlags::IN)], Some(&QUIET)) != Ok(0)
            {
                match read(&copy, &mut request) {
                    // A request that takes no answer refuses this one, which does no harm.
                    Ok(_) => drop(
                        request[UNIQUE_OFFSET..]
                            .first_chunk()
                            .map(|unique| reply(&copy, u64::from_ne_bytes(*unique), -Errno::STALE.raw_os_error())),
                    ),
                    Err(Errno::AGAIN | Errno::INTR | Errno::NOENT) => {}
                    Err(_) => break,
                }
            }
        }))
    }
}

/// How many requests of a FUSE filesystem have not been answered, whether or not its daemon has read them.
pub fn calls_under_way(device: DeviceNumber) -> Result<u32> {
    let control = Detached::of_type("fusectl", Path::new("fusectl"), &[], &MountOptions::default())?;
    let count = || {
        let file = openat(&control, format!("{}/waiting", device.minor), OFlags::CLOEXEC, Mode::empty())?;
        io::read_to_string(fs::File::from(file))?.trim().parse().map_err(io::Error::other)
    };
    count().context(|| "count the filesystem's calls")
}

/// Writes a bare `fuse_out_header`. With no request's number, `code` is a notification's.
fn reply(device: impl AsFd, unique: u64, code: i32) -> rustix::io::Result<()> {
    write(device, &[&REPLY_LENGTH.to_ne_bytes()[..], &code.to_ne_bytes(), &unique.to_ne_bytes()].concat()).map(drop)
}
