//! Making the replacement for a dead mount: a copy of the same directory or file in the live filesystem, with
//! copies of all that was mounted inside it. It runs in the node's mount namespace.

use std::{
    collections::HashMap,
    io::ErrorKind,
    os::fd::{AsFd, OwnedFd},
    path::{Path, PathBuf},
};

use host::{
    DeviceNumber, beneath,
    mount::Detached,
    mount_options::MountOptions,
    mountinfo::Mount,
    swap::{self, Tree},
};

use crate::mount_table::{Table, shown_path};

/// The kind of error for a mount whose source the node no longer has.
const LOST: ErrorKind = ErrorKind::InvalidData;
/// As a container runtime makes a mount point.
const POINT_MODE: u32 = 0o755;

pub(super) struct Builder<'a> {
    pub(super) host: &'a Table<'a>,
    /// The table that the dead mount is in.
    pub(super) table: &'a Table<'a>,
    pub(super) live: &'a Mount,
    pub(super) source: &'a OwnedFd,
    pub(super) dead: &'a [DeviceNumber],
    /// The live mounts that replace other clients' dead filesystems.
    pub(super) successors: &'a HashMap<DeviceNumber, Mount>,
}

impl Builder<'_> {
    /// A mount inside that cannot be renewed adds to `problems`, and holds up no other.
    pub(super) fn tree(&self, old: &Mount, problems: &mut Vec<host::Error>) -> host::Result<Tree> {
        let root = self.open_live(old)?;
        let nested = self.nested(old, &root, problems)?;
        Ok(Tree { mount: copy(old, root)?, nested })
    }

    /// Copies of the mounts inside `old`, to go inside a mount of `root`.
    pub(super) fn nested(
        &self,
        old: &Mount,
        root: &OwnedFd,
        problems: &mut Vec<host::Error>,
    ) -> host::Result<Vec<(PathBuf, Tree)>> {
        let mut trees = Vec::new();
        for (path, inner) in self.table.nested(old) {
            // A mount that stays dead is copied as it is, so that it hides the directory under it until the next pass.
            let tree = self.tree(inner, problems).or_else(|error| {
                problems.push(error);
                Ok::<_, host::Error>(Tree { mount: copy(inner, self.open_original(inner)?)?, nested: Vec::new() })
            });
            let tree = match tree {
                Err(error) if error.kind() == LOST => continue,
                // The inner mount's own repair may be under way. This repair then waits, rather than drop that mount.
                tree => tree?,
            };
            // A bucket forgets an empty directory. If this fails, so does the mount, and says why.
            if self.is_ours(old) {
                let _ = match swap::directory_mode(&tree.mount) {
                    Some(_) => beneath::open_or_create(root.as_fd(), &path, POINT_MODE),
                    None => beneath::open_or_create_file(root.as_fd(), &path, POINT_MODE),
                };
            }
            trees.push((path, tree));
        }
        Ok(trees)
    }

    fn is_ours(&self, mount: &Mount) -> bool {
        mount.device == self.live.device || self.dead.contains(&mount.device)
    }

    /// Opens, in the live filesystem, the directory or file that `old` shows.
    pub(super) fn open_live(&self, old: &Mount) -> host::Result<OwnedFd> {
        let within = |live: &Mount| shown_path(old, &live.root).ok_or_else(|| lost(old));
        if self.is_ours(old) {
            return beneath::open(self.source.as_fd(), &within(self.live)?);
        }
        match self.successors.get(&old.device) {
            Some(live) => beneath::open(swap::open(live)?.as_fd(), &within(live)?),
            None => self.open_original(old),
        }
    }

    /// Opens what `old` shows in its own filesystem, through one of the node's mounts.
    fn open_original(&self, old: &Mount) -> host::Result<OwnedFd> {
        let (origin, path) = self.host.origin_of(old).ok_or_else(|| lost(old))?;
        // Looking a path up in a dead filesystem can wait for its repair, which is this very thread.
        if (self.dead.contains(&old.device) || is_deleted(old)) && path != Path::new("") {
            return Err(lost(old));
        }
        beneath::open(swap::open(origin)?.as_fd(), &path)
    }

    /// Makes the directory that one of kubelet's mounts shows again, if a bucket has forgotten it.
    pub(super) fn recreate_directory(&self, old: &Mount) {
        let path = shown_path(old, &self.live.root).filter(|_| !is_deleted(old));
        if let Some((path, mode)) = path.zip(swap::open(old).ok().and_then(swap::directory_mode)) {
            // If this fails, so does the repair, and says why.
            let _ = beneath::open_or_create(self.source.as_fd(), &path, mode);
        }
    }
}

fn copy(old: &Mount, root: OwnedFd) -> host::Result<Detached> {
    Detached::private_copy(root, &MountOptions::parse(&[&old.options]))
}

fn is_deleted(mount: &Mount) -> bool {
    mount.root.to_string_lossy().ends_with("//deleted")
}

fn lost(mount: &Mount) -> host::Error {
    host::Error::new(format!("find the source of {}", mount.point.display()), LOST)
}
