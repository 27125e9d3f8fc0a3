//! Looking names up, making them and removing them. A change that a client's death cut short may or may not have
//! taken effect, so its next attempt looks first.

use std::{path::Path, sync::Arc, time::Duration};

use rustix::{
    fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags, Statx},
    io::{Errno, Result},
};

use crate::{
    client::{self, Client, User, kind_of},
    data::PASSED_FLAGS,
    file::Handle,
    front::Front,
    gate::{Call, NO_CLIENT},
    identity::Version,
    tree::{Name, NodeId},
};

/// The kernel tells of a file's last `close` only after that has returned, so the `unlink` that follows can come first.
const LATE_RELEASE: Duration = Duration::from_millis(10);

/// A node whose lookup has been counted.
pub(crate) struct Found {
    pub(crate) node: NodeId,
    pub(crate) attributes: Statx,
}

impl Front {
    pub(crate) fn look_up(&self, call: Call, name: &Name) -> Result<Found> {
        if self.is_hidden(&name.1) {
            return Err(Errno::NOENT);
        }
        let _claim = self.claim_name(name);
        self.gate.run(call, |client| {
            if let Some(known) = self.child(name) {
                self.bring_back(client, known)?;
            }
            let Some(found) = self.find(client, self.child(name), &self.path_of_name(client, name)?)? else {
                self.tree.lock().unlink(name);
                return Err(Errno::NOENT);
            };
            self.join_hard_link(client, name, &found)?;
            Ok(self.enter(client, name, found))
        })
    }

    /// Gives the client a file or an empty directory that only an earlier one had.
    pub(crate) fn bring_back(&self, client: &Client, node: NodeId) -> Result<()> {
        let is_pinned = self.tree.lock().get(node).is_some_and(|node| node.is_pinned);
        if is_pinned { self.path(client, node).map(drop) } else { self.recover_node(client, node) }
    }

    /// The names of one file share its node, so that programs see that they are one file.
    fn join_hard_link(&self, client: &Client, name: &Name, found: &Statx) -> Result<()> {
        let Some(inode) = self.inode_of(found).filter(|_| found.stx_nlink > 1 && !kind_of(found).is_dir()) else {
            return Ok(());
        };
        let is_new_name = self.child(name).is_none_or(|known| self.confirm(known, found).is_err());
        let other_path = self.tree.lock().path(inode);
        let Some(other_path) = other_path.filter(|_| is_new_name && self.confirm(inode, found).is_ok()) else {
            return Ok(());
        };
        // Two filesystems under one client can have the same inode number.
        let other =
            client.unless_dead(User::ROOT.does(|| client.find_with(&other_path, client::stat_afresh)))?.flatten();
        let changed = |found: &Statx| (found.stx_ctime.tv_sec, found.stx_ctime.tv_nsec);
        if other.is_some_and(|other| Version::from(&other) == Version::from(found) && changed(&other) == changed(found))
        {
            self.tree.lock().add_link(inode, name.clone());
        }
        Ok(())
    }

    fn enter(&self, client: &Client, name: &Name, attributes: Statx) -> Found {
        let mut tree = self.tree.lock();
        let node = tree.enter(name.clone(), kind_of(&attributes), self.inode_of(&attributes));
        tree.set_seen_by(node, client.number);
        let owner = User { uid: attributes.stx_uid, gid: attributes.stx_gid };
        tree.set_ownership(node, (owner, Mode::from_raw_mode(attributes.stx_mode.into())));
        Found { node, attributes }
    }

    /// Call it for a directory that may be empty on the backend, now or after a crash.
    pub(crate) fn pin(&self, directory: NodeId) {
        if self.uploads_later() {
            self.tree.lock().pin(directory);
        }
    }

    pub(crate) fn create(&self, call: Call, name: &Name, flags: OFlags, mode: Mode) -> Result<(Found, Arc<Handle>)> {
        let _claim = self.claim_name(name);
        let mut doubt = self.gate.do_once(call);
        self.gate.run(call, |client| {
            let path = self.path_of_name(client, name)?;
            let mut flags = (flags & PASSED_FLAGS) | OFlags::CREATE;
            // A bucket's client stores a new file only through a descriptor that can write.
            if self.is_bucket() && !flags.intersects(OFlags::RWMODE) {
                flags |= OFlags::RDWR;
            }
            if doubt.is_raised && has_made(client, call.user, &path, FileType::RegularFile)? {
                flags -= OFlags::EXCL;
            }
            self.check_descriptors()?;
            // The kernel can ask the client for more after the file is made, so even ENOTCONN leaves doubt.
            doubt.is_raised = true;
            let descriptor = match client.create(&path, flags, mode) {
                Err(Errno::NOENT) if self.uploads_later() => {
                    self.tree.lock().doubt_path(name.0);
                    client.create(&self.path_of_name(client, name)?, flags, mode)?
                }
                outcome => outcome?,
            };
            let attributes = client::stat_as_cached(&descriptor)?;
            if !kind_of(&attributes).is_file() {
                return Err(Errno::EXIST);
            }
            let found = self.enter(client, name, attributes);
            self.pin(name.0);
            match self.open_created(client, found.node, (descriptor, &attributes), flags, (call.user, mode)) {
                Ok(handle) => Ok((found, handle)),
                Err(errno) => {
                    self.tree.lock().release(found.node, 1);
                    Err(errno)
                }
            }
        })
    }

    pub(crate) fn make_directory(&self, call: Call, name: &Name, mode: Mode) -> Result<Found> {
        let found = self.make(call, name, FileType::Directory, |client, path| client.make_directory(path, mode))?;
        self.pin(found.node);
        Ok(found)
    }

    pub(crate) fn make_symlink(&self, call: Call, name: &Name, target: &Path) -> Result<Found> {
        self.make(call, name, FileType::Symlink, |client, path| {
            client.parent_of(path).and_then(|(parent, name)| fs::symlinkat(target, parent, name))
        })
    }

    pub(crate) fn make_node(&self, call: Call, name: &Name, kind: FileType, mode: Mode, device: u32) -> Result<Found> {
        if kind.is_file() {
            let (found, handle) = self.create(call, name, OFlags::WRONLY | OFlags::EXCL, mode)?;
            self.release(handle.id);
            return Ok(found);
        }
        self.make(call, name, kind, |client, path| {
            client.parent_of(path).and_then(|(parent, name)| fs::mknodat(parent, name, kind, mode, device.into()))
        })
    }

    fn make(
        &self,
        call: Call,
        name: &Name,
        kind: FileType,
        make: impl Fn(&Client, &Path) -> Result<()>,
    ) -> Result<Found> {
        let _claim = self.claim_name(name);
        let mut doubt = self.gate.do_once(call);
        self.gate.run(call, |client| {
            let path = self.path_of_name(client, name)?;
            if !(doubt.is_raised && has_made(client, call.user, &path, kind)?) {
                doubt.note(make(client, &path))?;
            }
            self.pin(name.0);
            Ok(self.enter(client, name, client.find(&path)?.ok_or(Errno::NOENT)?))
        })
    }

    pub(crate) fn link(&self, call: Call, node: NodeId, name: &Name) -> Result<Found> {
        let used = |tree: &crate::tree::Tree| tree.ancestry(node).chain(tree.ancestry(name.0)).collect();
        let _claim =
            self.claims.take(&self.tree, |tree| crate::claims::Nodes { used: used(tree), changed: Vec::new() });
        self.link_claimed(call, node, name)
    }

    fn link_claimed(&self, call: Call, node: NodeId, name: &Name) -> Result<Found> {
        let mut doubt = self.gate.do_once(call);
        self.gate.run(call, |client| {
            let from = self.recovered_path(client, node)?;
            let to = self.path_of_name(client, name)?;
            let is_made = doubt.is_raised && client.find(&to)?.is_some_and(|found| self.confirm(node, &found).is_ok());
            if !is_made {
                doubt.note(client.link(&from, &to))?;
            }
            let found = client.find(&to)?.ok_or(Errno::NOENT)?;
            if self.confirm(node, &found).is_ok() {
                self.tree.lock().add_link(node, name.clone());
            }
            Ok(self.enter(client, name, found))
        })
    }

    pub(crate) fn unlink(&self, call: Call, name: &Name) -> Result<()> {
        let _claim = self.claim_to_change(&[name]);
        match self.hide_if_open(call, name, false)? {
            Some(_) => Ok(()),
            None => self.remove(call, name, AtFlags::empty()),
        }
    }

    pub(crate) fn remove_directory(&self, call: Call, name: &Name) -> Result<()> {
        let _claim = self.claim_to_change(&[name]);
        self.clear_of_hidden_files(call, name)?;
        self.remove(call, name, AtFlags::REMOVEDIR)
    }

    pub(crate) fn remove(&self, call: Call, name: &Name, flags: AtFlags) -> Result<()> {
        let mut doubt = self.gate.do_once(call);
        self.gate.run(call, |client| {
            let path = self.path_of_name(client, name)?;
            let node = self.child(name);
            if let Some(directory) = node.filter(|_| flags.contains(AtFlags::REMOVEDIR)) {
                self.fill_directory(client, directory)?;
            }
            let is_only_ours =
                |file: Arc<crate::file::File>| !file.is_on(client) && file.state.lock().journal.is_some();
            let may_be_gone = doubt.is_raised || node.and_then(|node| self.file(node)).is_some_and(is_only_ours);
            match doubt.note(client.remove(&path, flags)) {
                Err(Errno::NOENT) if may_be_gone => {}
                outcome => outcome?,
            }
            self.tree.lock().remove(name);
            self.pin(name.0);
            Ok(())
        })
    }

    /// A new client can open a file only by name. So one that is open and about to lose its last name gets a hidden
    /// one, which is returned. With `as_link`, it keeps the old name too.
    pub(crate) fn hide_if_open(&self, call: Call, name: &Name, as_link: bool) -> Result<Option<Name>> {
        let Some(file) = self.child(name).and_then(|node| self.file(node)) else { return Ok(None) };
        let mut state = file.state.lock();
        file.released.wait_while_for(&mut state, |state| !state.handles.is_empty(), LATE_RELEASE);
        if state.handles.is_empty() || self.tree.lock().names_of(file.node).len() > 1 {
            return Ok(None);
        }
        drop(state);
        let hidden = self.hidden_name(name.0);
        let outcome = if as_link {
            self.link_claimed(call, file.node, &hidden).map(|found| self.tree.lock().release(found.node, 1))
        } else {
            self.move_name(call, name, &hidden, RenameFlags::empty())
        };
        match outcome {
            Ok(()) => Ok(Some(hidden)),
            Err(NO_CLIENT) => Err(NO_CLIENT),
            // Then the file lasts only as long as this client.
            Err(_) => Ok(None),
        }
    }

    /// Moves them up, because to a pod the directory is empty.
    pub(crate) fn clear_of_hidden_files(&self, call: Call, name: &Name) -> Result<()> {
        let Some(directory) = self.child(name) else { return Ok(()) };
        let tree = self.tree.lock();
        let hidden = Vec::from_iter(
            tree.children(directory).map(|(name, _)| name.clone()).filter(|name| self.is_hidden(&name.1)),
        );
        drop(tree);
        for file in hidden {
            match self.move_name(call, &file, &self.hidden_name(name.0), RenameFlags::empty()) {
                // It has been closed, and a client removed it but died before it said so.
                Err(Errno::NOENT) => self.tree.lock().remove(&file),
                outcome => outcome?,
            }
        }
        Ok(())
    }
}

/// Whether an attempt that had no answer has made this. A client can die before it has set the owner, so what has
/// another owner is removed, to be made again.
fn has_made(client: &Client, user: User, path: &Path, kind: FileType) -> Result<bool> {
    let is_new = |found: &Statx| kind_of(found) == kind && (!kind.is_file() || found.stx_size == 0);
    let Some(found) = client.find(path)?.filter(is_new) else { return Ok(false) };
    if found.stx_uid == user.uid {
        return Ok(true);
    }
    let flags = if kind.is_dir() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
    Ok(client.unless_dead(User::ROOT.does(|| client.remove(path, flags)))?.is_none())
}
