//! The front is the filesystem that pods get with `openFiles: Keep`. It passes each call to a FUSE client's mount, and
//! owns all that must outlive that client: inode numbers, handles, directory streams, locks, and the writes that the
//! backend may lack. So a new client can take over behind it, and no mount is replaced.

mod attributes;
mod claims;
mod client;
mod data;
mod directories;
mod dispatch;
mod file;
mod front;
mod gate;
mod identity;
mod journal;
mod link;
mod lock_table;
mod locks;
mod losses;
mod names;
pub mod protocol;
mod recovery;
mod rename;
mod replies;
mod session;
mod shape;
mod tree;
mod upkeep;

use std::{path::Path, thread};

use host::Context;
use rustix::{
    fs::Mode,
    process::{Resource, Rlimit, getrlimit, setrlimit, umask},
    thread::{CapabilitiesSecureBits, set_capabilities_secure_bits},
};
use signal_hook::{consts::SIGTERM, iterator::Signals};

use self::link::Link;
pub use self::shape::Shape;

/// Listens for keepers on `socket`, and mounts at `point` once there is a client. The process ends at SIGTERM, or
/// with its mount. Call it before any other thread is started.
pub fn run(socket: &Path, point: &Path) -> host::Result<()> {
    // The kernel has applied the caller's mask already.
    umask(Mode::empty());
    set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP).context(|| "keep capabilities as a user")?;
    // Each file that a pod has open takes a descriptor.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).context(|| "raise the limit on open files")?;

    let link: &Link = Box::leak(Box::new(Link::new(point)));
    let mut signals = Signals::new([SIGTERM]).context(|| "take signals")?;
    thread::spawn(move || signals.forever().next().map(|_| link.exit()));
    let listener = host::socket::listen(socket).and_then(|listener| listener.set_nonblocking(false).map(|()| listener));
    link.serve(&listener.context(|| format!("listen on {}", socket.display()))?)
}
