//! Read-only is set on the filesystem itself, because a container runtime sets a mount's own flag anew.

use host::{mount, mountinfo::Mount, swap};

/// Whether the mount's filesystem is read-only, although it was not mounted so.
pub(super) fn is_enforced(mount: &Mount) -> bool {
    !mount.read_only && mount.filesystem_options.iter().any(|option| option == "ro")
}

/// Makes the filesystem read-only or takes that back, unless the mount table showed it so already.
pub(super) fn enforce(live: &Mount, read_only: bool) -> host::Result<()> {
    if is_enforced(live) == read_only { Ok(()) } else { set(live, read_only) }
}

/// The same, for a filesystem that may have changed since the table was read.
pub(super) fn set(live: &Mount, read_only: bool) -> host::Result<()> {
    if live.read_only { Ok(()) } else { mount::set_read_only(swap::open(live)?, read_only) }
}
