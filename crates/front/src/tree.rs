//! The files and directories that the kernel knows, and their names. A node's id is its inode number for pods, and
//! outlives every client. A node goes when the kernel forgets it, so memory follows what the kernel holds.

use std::{
    collections::{BTreeMap, VecDeque},
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    sync::Arc,
};

use rustix::fs::{FileType, Mode};

use crate::client::User;

pub(crate) type NodeId = u64;
pub(crate) const ROOT: NodeId = 1;
/// So many directories are remembered although the kernel has forgotten them.
const MOST_PINNED: usize = 50_000;

/// A directory, and a name in it.
pub(crate) type Name = (NodeId, Arc<OsStr>);

pub(crate) struct Node {
    /// The one that was used last comes first. A node without any has been removed or replaced.
    names: Vec<Name>,
    /// One for each lookup that the kernel has not forgotten, for each name in it, for its open file, and for its pin.
    references: u64,
    pub(crate) kind: FileType,
    /// The backend's inode number, if that means anything.
    pub(crate) inode: Option<u64>,
    /// The last client that is known to have it.
    pub(crate) seen_by: u32,
    /// A directory that pods have made or changed. A bucket does not have it while it is empty.
    pub(crate) is_pinned: bool,
    /// A pod has removed its last name. A directory stays empty for those who have it open.
    pub(crate) is_removed: bool,
    /// With which a directory is made again.
    pub(crate) ownership: (User, Mode),
    /// It has had several names at once.
    pub(crate) is_linked: bool,
}

pub(crate) struct Tree {
    /// A B-tree gives its memory back as it shrinks.
    nodes: BTreeMap<NodeId, Node>,
    names: BTreeMap<Name, NodeId>,
    /// Oldest first.
    pinned: VecDeque<NodeId>,
}

impl Node {
    fn new(kind: FileType, inode: Option<u64>) -> Self {
        Self {
            names: Vec::new(),
            references: 0,
            kind,
            inode,
            seen_by: 0,
            is_pinned: false,
            is_removed: false,
            is_linked: false,
            ownership: (User::ROOT, Mode::RWXU),
        }
    }
}

impl Tree {
    pub(crate) fn new() -> Self {
        let root = Node::new(FileType::Directory, None);
        Self { nodes: [(ROOT, root)].into(), names: BTreeMap::new(), pinned: VecDeque::new() }
    }

    pub(crate) fn len(&self) -> usize {
        self.nodes.len()
    }

    pub(crate) fn get(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(&id)
    }

    pub(crate) fn child(&self, name: &Name) -> Option<NodeId> {
        self.names.get(name).copied()
    }

    pub(crate) fn children(&self, directory: NodeId) -> impl Iterator<Item = (&Name, NodeId)> {
        let all = self.names.range((directory, Arc::from(OsStr::new("")))..);
        all.take_while(move |((parent, _), _)| *parent == directory).map(|(name, id)| (name, *id))
    }

    pub(crate) fn names_of(&self, id: NodeId) -> &[Name] {
        self.nodes.get(&id).map_or(&[], |node| &node.names)
    }

    /// The node, and then each directory above it.
    pub(crate) fn ancestry(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(id), |id| Some(self.names_of(*id).first()?.0))
    }

    /// `None` if the node, or a directory above it, has no name any more.
    pub(crate) fn path(&self, id: NodeId) -> Option<PathBuf> {
        let below_root = self.ancestry(id).take_while(|id| *id != ROOT);
        let names: Option<Vec<&OsStr>> = below_root.map(|id| Some(&*self.names_of(id).first()?.1)).collect();
        Some(names?.into_iter().rev().collect())
    }

    /// The id that the name has or would get. Programs expect a file to keep its inode number, so the id follows from
    /// the backend's number or else from the name.
    pub(crate) fn id_for(&self, name: &Name, inode: Option<u64>) -> NodeId {
        let hashed = xxhash_rust::xxh3::xxh3_64_with_seed(name.1.as_bytes(), name.0) >> 1;
        let is_free = |id: &NodeId| *id > ROOT && !self.nodes.contains_key(id);
        self.child(name).or_else(|| inode.into_iter().chain(hashed..).find(is_free)).unwrap_or(hashed)
    }

    /// Counts a lookup of the name. If that has led to another file until now, it gets a new node.
    pub(crate) fn enter(&mut self, name: Name, kind: FileType, inode: Option<u64>) -> NodeId {
        let is_same = |id: &NodeId| self.nodes.get(id).is_some_and(|node| node.kind == kind && node.inode == inode);
        let id = self.child(&name).filter(is_same).unwrap_or_else(|| {
            self.unlink(&name);
            let id = self.id_for(&name, inode);
            self.nodes.insert(id, Node::new(kind, inode));
            id
        });
        self.retain(id);
        self.link(id, name);
        id
    }

    /// Gives the node one more name.
    pub(crate) fn add_link(&mut self, id: NodeId, name: Name) {
        if let Some(node) = self.nodes.get_mut(&id) {
            node.is_linked = true;
            self.link(id, name);
        }
    }

    /// Gives the node this name, which any other node loses.
    fn link(&mut self, id: NodeId, name: Name) {
        if self.child(&name) != Some(id) {
            self.retain(name.0);
            self.unlink(&name);
            self.names.insert(name.clone(), id);
        }
        if let Some(node) = self.nodes.get_mut(&id)
            && node.names.first() != Some(&name)
        {
            node.names.retain(|other| *other != name);
            node.names.reserve_exact(1);
            node.names.insert(0, name);
        }
    }

    pub(crate) fn unlink(&mut self, name: &Name) {
        let Some(id) = self.names.remove(name) else { return };
        if let Some(node) = self.nodes.get_mut(&id) {
            node.names.retain(|other| other != name);
        }
        self.release(name.0, 1);
        self.unpin(id);
    }

    /// The same, for a name that a pod has removed.
    pub(crate) fn remove(&mut self, name: &Name) {
        if let Some(node) = self.child(name).and_then(|id| self.nodes.get_mut(&id)) {
            node.is_removed = node.names.len() == 1;
        }
        self.unlink(name);
    }

    /// Takes all of its names.
    pub(crate) fn detach(&mut self, id: NodeId) {
        for name in self.names_of(id).to_vec() {
            self.unlink(&name);
        }
    }

    pub(crate) fn rename(&mut self, from: &Name, to: Name) {
        let Some(id) = self.child(from) else { return self.unlink(&to) };
        self.link(id, to);
        self.names.remove(from);
        if let Some(node) = self.nodes.get_mut(&id) {
            node.names.retain(|other| other != from);
        }
        self.release(from.0, 1);
    }

    pub(crate) fn exchange(&mut self, one: &Name, other: &Name) {
        // No file can have this name.
        let aside = (one.0, Arc::from(OsStr::new("/")));
        self.rename(one, aside.clone());
        self.rename(other, one.clone());
        self.rename(&aside, other.clone());
    }

    pub(crate) fn set_seen_by(&mut self, id: NodeId, client: u32) {
        if let Some(node) = self.nodes.get_mut(&id) {
            node.seen_by = client;
        }
    }

    pub(crate) fn set_ownership(&mut self, id: NodeId, ownership: (User, Mode)) {
        if let Some(node) = self.nodes.get_mut(&id) {
            node.ownership = ownership;
        }
    }

    /// The client may have dropped a directory on the way to this node since it was seen.
    pub(crate) fn doubt_path(&mut self, id: NodeId) {
        for above in Vec::from_iter(self.ancestry(id)) {
            self.set_seen_by(above, 0);
        }
    }

    /// Pins the directories above it too, because a bucket has those only for what is in them.
    pub(crate) fn pin(&mut self, id: NodeId) {
        for above in Vec::from_iter(self.ancestry(id).take_while(|id| *id != ROOT)) {
            self.pin_one(above);
        }
    }

    fn pin_one(&mut self, id: NodeId) {
        let Some(node) = self.nodes.get_mut(&id).filter(|node| !node.is_pinned) else { return };
        node.is_pinned = true;
        node.references += 1;
        self.pinned.push_back(id);
        if self.pinned.len() > MOST_PINNED
            && let Some(oldest) = self.pinned.pop_front()
        {
            self.unpin(oldest);
        }
    }

    fn unpin(&mut self, id: NodeId) {
        if self.nodes.get_mut(&id).is_some_and(|node| std::mem::take(&mut node.is_pinned)) {
            self.release(id, 1);
        }
    }

    pub(crate) fn retain(&mut self, id: NodeId) {
        if let Some(node) = self.nodes.get_mut(&id) {
            node.references += 1;
        }
    }

    pub(crate) fn release(&mut self, id: NodeId, count: u64) {
        let mut released = vec![(id, count)];
        while let Some((id, count)) = released.pop() {
            let Some(node) = self.nodes.get_mut(&id) else { continue };
            node.references = node.references.saturating_sub(count);
            if node.references > 0 || id == ROOT {
                continue;
            }
            for name in std::mem::take(&mut node.names) {
                self.names.remove(&name);
                released.push((name.0, 1));
            }
            self.nodes.remove(&id);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn name(parent: NodeId, name: &str) -> Name {
        (parent, OsStr::new(name).into())
    }

    #[test]
    fn a_path_follows_renames_and_ends_with_a_replacement() {
        let mut tree = Tree::new();
        let directory = tree.enter(name(ROOT, "a"), FileType::Directory, Some(7));
        let file = tree.enter(name(directory, "f"), FileType::RegularFile, Some(8));
        assert_eq!([directory, file], [7, 8]);
        tree.rename(&name(ROOT, "a"), name(ROOT, "b"));
        assert_eq!(tree.path(file), Some("b/f".into()));
        assert_ne!(tree.enter(name(ROOT, "b"), FileType::Directory, Some(9)), directory);
        assert_eq!(tree.path(file), None);
    }

    #[test]
    fn a_file_that_the_kernel_has_forgotten_gets_its_number_again() {
        let mut tree = Tree::new();
        let first = tree.enter(name(ROOT, "f"), FileType::RegularFile, None);
        tree.release(first, 1);
        assert_eq!(tree.len(), 1);
        assert_eq!(tree.enter(name(ROOT, "f"), FileType::RegularFile, None), first);
        tree.rename(&name(ROOT, "f"), name(ROOT, "g"));
        assert_ne!(tree.enter(name(ROOT, "f"), FileType::RegularFile, None), first);
    }

    #[test]
    fn only_the_latest_pinned_directories_outlast_the_kernels_memory() {
        let mut tree = Tree::new();
        for number in 0..MOST_PINNED + 10 {
            let id = tree.enter(name(ROOT, &number.to_string()), FileType::Directory, None);
            tree.pin(id);
            tree.release(id, 1);
        }
        assert_eq!(tree.len(), MOST_PINNED + 1);
        assert!(tree.child(&name(ROOT, "9")).is_none() && tree.child(&name(ROOT, "10")).is_some());
    }

    #[test]
    fn the_directories_above_a_pinned_one_are_pinned_too() {
        let mut tree = Tree::new();
        let outer = tree.enter(name(ROOT, "a"), FileType::Directory, None);
        let inner = tree.enter(name(outer, "b"), FileType::Directory, None);
        tree.pin(inner);
        assert!(tree.get(outer).unwrap().is_pinned);
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn nothing_is_left_once_the_kernel_has_forgotten_everything(
            steps in prop::collection::vec((0..5u8, 0..6usize, 0..6usize), 0..40),
        ) {
            let mut tree = Tree::new();
            let directories = ["a", "b"].map(|text| tree.enter(name(ROOT, text), FileType::Directory, None));
            let mut lookups = directories.to_vec();
            let pick = |number: usize| name(directories[number % 2], &(number / 2).to_string());
            for (step, one, other) in steps.into_iter().filter(|(_, one, other)| one != other) {
                match (step, tree.child(&pick(one))) {
                    (0, _) => lookups.push(tree.enter(pick(one), FileType::RegularFile, Some(other as u64))),
                    (1, _) => tree.unlink(&pick(one)),
                    (2, _) => tree.rename(&pick(one), pick(other)),
                    (3, _) => tree.exchange(&pick(one), &pick(other)),
                    (_, found) => found.into_iter().for_each(|id| tree.link(id, pick(other))),
                }
                prop_assert!(tree.names.iter().all(|(name, id)| tree.names_of(*id).contains(name)));
            }
            for id in lookups {
                prop_assert!(tree.get(id).is_some());
                tree.release(id, 1);
            }
            prop_assert_eq!((tree.len(), tree.names.len()), (1, 0));
        }
    }
}
