//! Reading a table of mounts as a tree, to find what needs repair. These functions do no I/O. A table
//! that changed while it was read may have a circle in it, so no walk is longer than the table.

use std::path::{Path, PathBuf};

use host::{DeviceNumber, mountinfo::Mount, namespace::Namespace};

#[derive(Clone, Copy)]
pub(crate) struct Table<'a>(pub(crate) &'a [Mount]);

impl<'a> Table<'a> {
    fn parent(self, mount: &Mount) -> Option<&'a Mount> {
        self.0.iter().find(|other| other.id == mount.parent && other.id != mount.id)
    }

    /// The mount that this one covers.
    pub(crate) fn under(self, mount: &Mount) -> Option<&'a Mount> {
        self.parent(mount).filter(|parent| parent.point == mount.point)
    }

    fn over(self, mount: &Mount) -> Option<&'a Mount> {
        self.0.iter().find(|other| other.parent == mount.id && other.id != mount.id && other.point == mount.point)
    }

    /// The mounts that hold this one's mount point, from the inside out.
    pub(crate) fn containers(self, mount: &'a Mount) -> impl Iterator<Item = &'a Mount> {
        let chain = std::iter::successors(Some(mount), move |below| self.parent(below)).take(self.0.len());
        chain.clone().zip(chain.skip(1)).filter(|(inner, outer)| inner.point != outer.point).map(|(_, outer)| outer)
    }

    /// Whether a path leads to it.
    pub(crate) fn is_visible(self, mount: &'a Mount) -> bool {
        self.containers(mount).chain([mount]).all(|layer| self.over(layer).is_none())
    }

    /// The visible mounts that are `broken`, less those inside another, which go with that one.
    pub(crate) fn victims(self, broken: impl Fn(&Mount) -> bool) -> Vec<&'a Mount> {
        let visible: Vec<&Mount> = self.0.iter().filter(|mount| broken(mount) && self.is_visible(mount)).collect();
        let is_nested =
            |mount: &'a Mount| self.containers(mount).any(|outer| visible.iter().any(|victim| victim.id == outer.id));
        visible.iter().copied().filter(|mount| !is_nested(mount)).collect()
    }

    /// What is seen directly inside the mount, by path from its root.
    pub(crate) fn nested(self, mount: &Mount) -> Vec<(PathBuf, &'a Mount)> {
        let children = self.0.iter().filter(|child| child.parent == mount.id && child.point != mount.point);
        let top =
            |child: &'a Mount| std::iter::successors(Some(child), |layer| self.over(layer)).take(self.0.len()).last();
        children
            .filter_map(|child| Some((child.point.strip_prefix(&mount.point).ok()?.to_owned(), top(child)?)))
            .collect()
    }

    /// A visible mount that shows what `wanted` shows, and the path to that from its root.
    pub(crate) fn origin_of(self, wanted: &Mount) -> Option<(&'a Mount, PathBuf)> {
        let candidates = self.0.iter().filter(|mount| {
            mount.device == wanted.device && wanted.root.starts_with(&mount.root) && self.is_visible(mount)
        });
        let origin = candidates.max_by_key(|mount| (mount.root.as_os_str().len(), !mount.read_only))?;
        Some((origin, wanted.root.strip_prefix(&origin.root).ok()?.to_owned()))
    }
}

/// The path that a mount shows, from `base` in its filesystem. A file that has been replaced by a
/// rename means its successor.
pub(crate) fn shown_path(mount: &Mount, base: &Path) -> Option<PathBuf> {
    let root = mount
        .root
        .to_str()
        .map_or(mount.root.as_path(), |text| Path::new(text.strip_suffix("//deleted").unwrap_or(text)));
    root.strip_prefix(base).ok().map(Into::into)
}

/// A container that has kubelet's directory mounted, or is a helper, also has copies of the node's mounts.
pub(crate) fn is_a_containers_own(mount: &Mount) -> bool {
    let kubelets = ["kubernetes.io~csi", "volume-subpaths", "globalmount", api::names::DRIVER];
    !mount.point.starts_with(api::helper::MOUNTS_DIR)
        && !mount.point.iter().any(|part| kubelets.iter().any(|name| part == *name))
}

/// The filesystems that containers have, other than as a floor.
pub(crate) fn in_containers(namespaces: &[Namespace], among: &[DeviceNumber]) -> Vec<DeviceNumber> {
    let reaches = |namespace: &Namespace, device: &DeviceNumber| {
        let mut mounts = namespace.mounts.iter().filter(|mount| mount.device == *device);
        // Not by what is visible: for a moment, a runtime has the old root on top of everything.
        mounts.any(|mount| is_a_containers_own(mount) && Table(&namespace.mounts).over(mount).is_none())
    };
    among.iter().copied().filter(|device| namespaces.iter().any(|namespace| reaches(namespace, device))).collect()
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
        Table(mounts).victims(|mount| mount.device.minor == 9).iter().map(|mount| mount.id).collect()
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
        assert_eq!(Table(&mounts).nested(&mounts[1]), [("a/b".into(), &mounts[2])]);
        assert_eq!(shown_path(&mounts[3], Path::new("/")), Some("f".into()));
    }

    #[test]
    fn the_top_of_a_stack_is_found_by_parents_not_by_order() {
        let interrupted = mounts(&[(1, 0, 1, "/", "/"), (2, 5, 9, "/", "/data"), (5, 1, 7, "/", "/data")]);
        assert_eq!((dead(&interrupted), Table(&interrupted).under(&interrupted[1])), (vec![2], Some(&interrupted[2])));
        let floor = mounts(&[
            (1, 0, 1, "/", "/"),
            (2, 1, 9, "/", "/data"),
            (3, 2, 9, "/sub", "/data/sub"),
            (5, 2, 7, "/", "/data"),
        ]);
        assert_eq!(dead(&floor), [0; 0]);
    }

    #[test]
    fn fuzz_tables_of_mounts() {
        let table = "1 0 8:1 / / rw shared:1 - ext4 /dev/a rw\n2 1 0:9 / /a\\040b ro - fuse x rw\n3 2 0:9 /f//deleted /a\\040b rw - nfs4 h:/p rw\n";
        lab::fuzz(&[table], |input| {
            let mounts = host::mountinfo::parse(input).ok()?;
            assert_eq!(mounts.len(), input.split(|byte| *byte == b'\n').filter(|line| !line.is_empty()).count());
            let table = Table(&mounts);
            table.victims(|_| true).into_iter().for_each(|mount| drop((table.nested(mount), table.origin_of(mount))));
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
