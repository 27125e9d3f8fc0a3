//! A mount table read as a tree, with no I/O. One pod can have thousands of mounts, so the table is indexed.
//! A table that changed while it was read may have a circle in it, so no walk is longer than the table.

use std::{
    collections::{HashMap, HashSet},
    path::{Path, PathBuf},
};

use host::{DeviceNumber, mountinfo::Mount, namespace::Namespace};

pub(crate) struct Table<'a> {
    pub(crate) mounts: &'a [Mount],
    by_id: HashMap<u64, &'a Mount>,
    /// These two are by the parent's id. A cover has the same mount point as its parent, and a child has another.
    covers: HashMap<u64, &'a Mount>,
    children: HashMap<u64, Vec<&'a Mount>>,
    /// By the filesystem, and the part of it that is mounted.
    by_root: HashMap<(DeviceNumber, &'a Path), Vec<&'a Mount>>,
}

impl<'a> Table<'a> {
    pub(crate) fn new(mounts: &'a [Mount]) -> Self {
        let mut table = Self {
            mounts,
            by_id: HashMap::new(),
            covers: HashMap::new(),
            children: HashMap::new(),
            by_root: HashMap::new(),
        };
        for mount in mounts {
            table.by_id.entry(mount.id).or_insert(mount);
            table.by_root.entry((mount.device, &mount.root)).or_default().push(mount);
        }
        for mount in mounts {
            match table.parent(mount) {
                Some(parent) if parent.point == mount.point => {
                    table.covers.entry(parent.id).or_insert(mount);
                }
                Some(parent) => table.children.entry(parent.id).or_default().push(mount),
                None => {}
            }
        }
        table
    }

    fn parent(&self, mount: &Mount) -> Option<&'a Mount> {
        self.by_id.get(&mount.parent).copied().filter(|parent| parent.id != mount.id)
    }

    /// The mount that this one covers.
    pub(crate) fn under(&self, mount: &Mount) -> Option<&'a Mount> {
        self.parent(mount).filter(|parent| parent.point == mount.point)
    }

    fn over(&self, mount: &Mount) -> Option<&'a Mount> {
        self.covers.get(&mount.id).copied()
    }

    /// The mounts that the path to this one's mount point leads through, from the inside out.
    pub(crate) fn enclosing(&self, mount: &'a Mount) -> impl Iterator<Item = &'a Mount> {
        let chain = std::iter::successors(Some(mount), move |below| self.parent(below)).take(self.mounts.len());
        chain.clone().zip(chain.skip(1)).filter(|(inner, outer)| inner.point != outer.point).map(|(_, outer)| outer)
    }

    /// Whether a path leads to the mount.
    pub(crate) fn is_visible(&self, mount: &'a Mount) -> bool {
        self.enclosing(mount).chain([mount]).all(|layer| self.over(layer).is_none())
    }

    /// The visible mounts that match, less those inside another that matches.
    pub(crate) fn outermost(&self, matches: impl Fn(&Mount) -> bool) -> Vec<&'a Mount> {
        let mut found: Vec<&Mount> =
            self.mounts.iter().filter(|mount| matches(mount) && self.is_visible(mount)).collect();
        let ids: HashSet<u64> = found.iter().map(|mount| mount.id).collect();
        found.retain(|mount| !self.enclosing(mount).any(|outer| ids.contains(&outer.id)));
        found
    }

    /// What is seen directly inside the mount, by path from its root.
    pub(crate) fn nested(&self, mount: &Mount) -> Vec<(PathBuf, &'a Mount)> {
        let top = |child: &'a Mount| {
            std::iter::successors(Some(child), |layer| self.over(layer)).take(self.mounts.len()).last()
        };
        let children = self.children.get(&mount.id).into_iter().flatten();
        children
            .filter_map(|child| Some((child.point.strip_prefix(&mount.point).ok()?.to_owned(), top(child)?)))
            .collect()
    }

    /// A visible mount that shows what `wanted` shows, and the path to that from its root. The mount with the
    /// deepest root wins, and then a writable one.
    pub(crate) fn origin_of(&self, wanted: &Mount) -> Option<(&'a Mount, PathBuf)> {
        wanted.root.ancestors().find_map(|root| {
            let candidates = self.by_root.get(&(wanted.device, root))?;
            let mut visible = candidates.iter().rev().copied().filter(|mount| self.is_visible(mount));
            let origin = visible.clone().find(|mount| !mount.read_only).or_else(|| visible.next())?;
            Some((origin, wanted.root.strip_prefix(root).ok()?.to_owned()))
        })
    }
}

/// The path that a mount shows, from `base` in its filesystem. For a file that a rename has replaced,
/// this is the path of the new file.
pub(crate) fn shown_path(mount: &Mount, base: &Path) -> Option<PathBuf> {
    let before_deletion = mount.root.to_str().and_then(|root| root.strip_suffix("//deleted"));
    let root = before_deletion.map_or(mount.root.as_path(), Path::new);
    root.strip_prefix(base).ok().map(Into::into)
}

/// A container that has kubelet's directory mounted, or is a helper, also has copies of the node's mounts.
pub(crate) fn is_a_containers_own(mount: &Mount) -> bool {
    let kubelets = ["kubernetes.io~csi", "volume-subpaths", "globalmount", api::names::DRIVER];
    !mount.point.starts_with(api::helper::MOUNTS_DIR)
        && !mount.point.iter().any(|part| kubelets.iter().any(|name| part == *name))
}

/// Those of the filesystems that a container has mounted, other than as the bottom mount of a stack.
pub(crate) fn in_containers(namespaces: &[Namespace], among: &[DeviceNumber]) -> Vec<DeviceNumber> {
    let mut found = HashSet::new();
    for namespace in namespaces {
        let candidates: Vec<&Mount> = namespace
            .mounts
            .iter()
            .filter(|mount| among.contains(&mount.device) && is_a_containers_own(mount))
            .collect();
        if candidates.is_empty() {
            continue;
        }
        // Not by what is visible: for a moment, a container runtime has the old root on top of everything.
        let table = Table::new(&namespace.mounts);
        found.extend(candidates.into_iter().filter(|mount| table.over(mount).is_none()).map(|mount| mount.device));
    }
    among.iter().copied().filter(|device| found.contains(device)).collect()
}

/// A mount that kubelet keeps for a pod.
#[derive(Debug, PartialEq)]
pub(crate) struct KubeletMount<'a> {
    pub(crate) pod: &'a str,
    pub(crate) volume: &'a str,
    pub(crate) is_sub_path: bool,
}

pub(crate) fn kubelet_mount<'a>(pods_dir: &Path, point: &'a Path) -> Option<KubeletMount<'a>> {
    let parts: Vec<&str> = point.strip_prefix(pods_dir).ok()?.to_str()?.split('/').collect();
    match parts[..] {
        [pod, "volumes", "kubernetes.io~csi", volume, "mount"] => {
            Some(KubeletMount { pod, volume, is_sub_path: false })
        }
        [pod, "volume-subpaths", volume, _container, _index] => Some(KubeletMount { pod, volume, is_sub_path: true }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each row is an id, its parent, a minor device number, a root and a mount point.
    fn mounts(rows: &[(u64, u64, u32, &str, &str)]) -> Vec<Mount> {
        let line = |(id, parent, minor, root, point): &(_, _, _, _, _)| {
            format!("{id} {parent} 0:{minor} {root} {point} rw - fuse x rw\n")
        };
        host::mountinfo::parse(rows.iter().map(line).collect::<String>().as_bytes()).unwrap()
    }

    fn dead(mounts: &[Mount]) -> Vec<u64> {
        Table::new(mounts).outermost(|mount| mount.device.minor == 9).iter().map(|mount| mount.id).collect()
    }

    #[test]
    fn a_dead_mount_inside_another_goes_with_it() {
        let mounts = mounts(&[
            (1, 0, 1, "/", "/"),
            (2, 1, 9, "/", "/data"),
            (3, 2, 9, "/sub", "/data/a/b"),
            (4, 1, 9, "/f//deleted", "/file"),
        ]);
        assert_eq!(dead(&mounts), [2, 4]);
        assert_eq!(Table::new(&mounts).nested(&mounts[1]), [("a/b".into(), &mounts[2])]);
        assert_eq!(shown_path(&mounts[3], Path::new("/")), Some("f".into()));
    }

    #[test]
    fn the_top_of_a_stack_is_found_by_parents_not_by_order() {
        let interrupted = mounts(&[(1, 0, 1, "/", "/"), (2, 5, 9, "/", "/data"), (5, 1, 7, "/", "/data")]);
        assert_eq!(
            (dead(&interrupted), Table::new(&interrupted).under(&interrupted[1])),
            (vec![2], Some(&interrupted[2]))
        );
        let with_bottom_mount = mounts(&[
            (1, 0, 1, "/", "/"),
            (2, 1, 9, "/", "/data"),
            (3, 2, 9, "/sub", "/data/sub"),
            (5, 2, 7, "/", "/data"),
        ]);
        assert_eq!(dead(&with_bottom_mount), [0; 0]);
    }

    #[test]
    fn the_origin_is_the_deepest_visible_mount_of_the_same_directory() {
        let node = mounts(&[
            (1, 0, 1, "/", "/"),
            (2, 1, 9, "/", "/whole"),
            (3, 1, 9, "/a", "/part"),
            (4, 1, 9, "/a/b", "/covered"),
            (5, 4, 7, "/", "/covered"),
        ]);
        let wanted = mounts(&[(6, 0, 9, "/a/b/c", "/data"), (7, 0, 8, "/", "/other")]);
        assert_eq!(Table::new(&node).origin_of(&wanted[0]), Some((&node[2], "b/c".into())));
        assert_eq!(Table::new(&node).origin_of(&wanted[1]), None);
    }

    #[test]
    fn fuzz_tables_of_mounts() {
        let table = "1 0 8:1 / / rw shared:1 - ext4 /dev/a rw\n2 1 0:9 / /a\\040b ro - fuse x rw\n3 2 0:9 /f//deleted /a\\040b rw - nfs4 h:/p rw\n";
        testkit::fuzz(&[table], |input| {
            let mounts = host::mountinfo::parse(input).ok()?;
            assert_eq!(mounts.len(), input.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()).count());
            let table = Table::new(&mounts);
            table.outermost(|_| true).into_iter().for_each(|mount| drop((table.nested(mount), table.origin_of(mount))));
            Some(())
        });
    }

    #[test]
    fn only_kubelets_two_kinds_of_path_are_a_pods() {
        let read = |point: &'static str| kubelet_mount(Path::new("/k/pods"), Path::new(point));
        assert_eq!(
            read("/k/pods/u/volumes/kubernetes.io~csi/v/mount"),
            Some(KubeletMount { pod: "u", volume: "v", is_sub_path: false })
        );
        assert_eq!(
            read("/k/pods/u/volume-subpaths/v/main/2"),
            Some(KubeletMount { pod: "u", volume: "v", is_sub_path: true })
        );
        assert_eq!(read("/k/pods/u/volumes/kubernetes.io~csi/v/mount/inner"), None);
    }
}
