//! Renaming. In a bucket that is a copy and then a removal, for each file, so a crash can leave it half done.

use std::{path::Path, sync::Arc};

use api::fuse_client::Inodes;
use rustix::{
    fs::{AtFlags, FileType, Mode, RenameFlags},
    io::{Errno, Result},
};

use crate::{
    client::{Client, kind_of},
    file::File,
    front::Front,
    gate::Call,
    identity::{Identity, Version},
    tree::{Name, NodeId},
};

impl Front {
    pub(crate) fn rename(&self, call: Call, from: &Name, to: &Name, flags: RenameFlags) -> Result<()> {
        let _claim = self.claim_to_change(&[from, to]);
        if !flags.is_empty() {
            return self.move_name(call, from, to, flags);
        }
        self.clear_of_hidden_files(call, to)?;
        // With a link, other nodes never see the name missing.
        let as_link = self.traits.inodes == Inodes::Unique;
        let hidden = self.hide_if_open(call, to, as_link)?;
        let outcome = self.move_name(call, from, to, flags);
        if let Some(hidden) = hidden.filter(|_| outcome.is_err() && !as_link) {
            self.move_back(call, &hidden, to);
        }
        outcome
    }

    /// A rename that has failed must leave its target where it was, even if the caller has given up.
    fn move_back(&self, call: Call, hidden: &Name, name: &Name) {
        let call = Call { id: None, ..call };
        while self.move_name(call, hidden, name, RenameFlags::empty()) == Err(crate::gate::NO_CLIENT) {
            self.gate.await_client();
        }
    }

    /// The caller has claimed both names.
    pub(crate) fn move_name(&self, call: Call, from: &Name, to: &Name, flags: RenameFlags) -> Result<()> {
        let node = self.child(from).ok_or(Errno::STALE)?;
        let mut doubt = self.gate.do_once(call);
        let outcome = self.gate.run(call, |client| {
            let old = self.path_of_name(client, from)?;
            let new = self.path_of_name(client, to)?;
            if !doubt.is_raised {
                self.prepare_rename(client, node, to, &new, flags)?;
                self.renames.lock().insert(node, (old.clone(), new.clone()));
                doubt.note(client.rename(&old, &new, flags))?;
            } else if self.is_bucket() {
                self.finish_in_bucket(client, node, &old, &new, flags)?;
            } else if client.find(&new)?.is_none_or(|found| self.confirm(node, &found).is_err()) {
                client.rename(&old, &new, flags)?;
            }
            if flags.contains(RenameFlags::EXCHANGE) {
                self.tree.lock().exchange(from, to);
            } else {
                let mut tree = self.tree.lock();
                tree.remove(to);
                tree.rename(from, to.clone());
            }
            self.renames.lock().remove(&node);
            self.pin(from.0);
            self.pin(to.0);
            self.learn_new_time(client, node, &new);
            Ok(())
        });
        self.renames.lock().remove(&node);
        outcome
    }

    fn prepare_rename(&self, client: &Client, node: NodeId, to: &Name, new: &Path, flags: RenameFlags) -> Result<()> {
        self.recovered_path(client, node)?;
        if !self.is_bucket() {
            return Ok(());
        }
        let target = self.child(to);
        if let Some(directory) =
            target.filter(|target| flags.is_empty() && self.kind(*target) == Some(FileType::Directory))
        {
            // After a crash we could not tell its files from those that have been moved there.
            self.fill_directory(client, directory)?;
            if !client.list(new)?.is_empty() {
                return Err(Errno::NOTEMPTY);
            }
        }
        for file in self.files_at_or_beneath(node) {
            let mut state = file.state.lock();
            self.recover(client, &file, &mut state)?;
            // s3fs copies what the bucket has.
            self.store_if_open(client, &file, &mut state)?;
            state.identity.expect_new_time();
            self.note_change(&file, &state);
            if file.node == node && state.identity.may_be_missing() {
                if let Some(replaced) = target.and_then(|target| self.file(target)) {
                    state.identity.expect_in_place_of(&replaced.state.lock().identity);
                }
                if let Some(found) = client.find(new)? {
                    state.identity.expect_in_place_of(&Identity::new(self.traits, Version::from(&found)));
                }
            }
        }
        Ok(())
    }

    fn files_at_or_beneath(&self, node: NodeId) -> Vec<Arc<File>> {
        if self.kind(node) != Some(FileType::Directory) {
            return Vec::from_iter(self.file(node));
        }
        let mut files = self.all_files();
        let tree = self.tree.lock();
        files.retain(|file| tree.ancestry(file.node).any(|above| above == node));
        files
    }

    fn finish_in_bucket(
        &self,
        client: &Client,
        node: NodeId,
        old: &Path,
        new: &Path,
        flags: RenameFlags,
    ) -> Result<()> {
        if flags.contains(RenameFlags::EXCHANGE) {
            // Nothing says which file is which.
            return Err(Errno::IO);
        }
        let is_directory = self.kind(node) == Some(FileType::Directory);
        let is_only_ours = self.file(node).is_some_and(|file| {
            let state = file.state.lock();
            state.identity.may_be_missing() && state.journal.as_ref().is_some_and(|journal| !journal.is_forgotten)
        });
        if client.find(old)?.is_some() || is_only_ours {
            self.recover_node(client, node)?;
            return move_or_merge(client, old, new);
        }
        match client.find(new)? {
            Some(_) => Ok(()),
            None if is_directory => client.make_directory(new, Mode::from_raw_mode(0o777)),
            None => Err(Errno::NOENT),
        }
    }

    /// A copy in a bucket can have another time than its original.
    fn learn_new_time(&self, client: &Client, node: NodeId, path: &Path) {
        let Some(file) = self.file(node).filter(|file| self.is_bucket() && file.is_on(client)) else { return };
        let mut state = file.state.lock();
        if state.journal.is_none() && !state.handles.is_empty() {
            let found = client.open(path, rustix::fs::OFlags::PATH).and_then(crate::client::stat_afresh);
            state.identity.note_stored(found.ok().as_ref().map(Into::into));
        }
    }
}

fn move_or_merge(client: &Client, old: &Path, new: &Path) -> Result<()> {
    if client.find(new)?.is_none_or(|found| !kind_of(&found).is_dir()) {
        return client.rename(old, new, RenameFlags::empty());
    }
    for entry in client.list(old)? {
        move_or_merge(client, &old.join(&entry.name), &new.join(&entry.name))?;
    }
    match client.remove(old, AtFlags::REMOVEDIR) {
        Err(Errno::NOENT) => Ok(()),
        outcome => outcome,
    }
}
