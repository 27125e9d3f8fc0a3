//! Where a node is set to mount filesystems: by /etc/fstab, or by systemd's mount units.
//! We need one field of each, read beneath the node's root, which is less code than adapting two parsing libraries.

use std::path::{Path, PathBuf};

use crate::{Result, dir::Dir, mountinfo};

/// The administrator's units and the generated ones. A distribution's own are mostly not enabled.
const UNIT_DIRECTORIES: [&str; 3] = ["/etc/systemd/system", "/run/systemd/system", "/run/systemd/generator"];

/// A mount point at or above `path` on which nothing is mounted. `root` is the node's `/`.
pub fn missing_mount(root: &Dir, path: &Path) -> Result<Option<PathBuf>> {
    let real_path = without_links(root, path)?;
    // Only the points above the path are opened, because another may hang, or be mounted on demand.
    let above = points(root)?.into_iter().filter(|point| path.starts_with(point) || real_path.starts_with(point));
    for point in above.filter(|point| point != Path::new("/")) {
        let is_mounted = match root.resolve(&point)? {
            Some(dir) => dir.is_mount_point()?,
            None => false,
        };
        if !is_mounted {
            return Ok(Some(point));
        }
    }
    Ok(None)
}

/// Where `path` really is, as far as it exists.
fn without_links(root: &Dir, path: &Path) -> Result<PathBuf> {
    let top = root.real_path()?;
    for ancestor in path.ancestors() {
        if let Some(dir) = root.resolve(ancestor)? {
            let real = dir.real_path()?;
            let rest = path.strip_prefix(ancestor).unwrap_or(path);
            return Ok(Path::new("/").join(real.strip_prefix(&top).unwrap_or(&real)).join(rest));
        }
    }
    Ok(path.into())
}

fn points(root: &Dir) -> Result<Vec<PathBuf>> {
    let mut points = in_table(&root.read_text(Path::new("/etc/fstab"))?.unwrap_or_default());
    for directory in UNIT_DIRECTORIES.map(Path::new) {
        let Some(units) = root.resolve(directory)? else { continue };
        for name in units.names()?.iter().filter(|name| name.ends_with(".mount")) {
            points.extend(root.read_text(&directory.join(name))?.as_deref().and_then(in_unit));
        }
    }
    points.retain(|point| point.is_absolute());
    Ok(points)
}

fn in_table(text: &str) -> Vec<PathBuf> {
    let entries = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let fields = entries.filter_map(|line| line.split_whitespace().nth(1));
    fields.map(|field| String::from_utf8_lossy(&mountinfo::unescape(field.as_bytes())).as_ref().into()).collect()
}

fn in_unit(text: &str) -> Option<PathBuf> {
    let mut settings = text.lines().filter_map(|line| line.split_once('='));
    settings.rfind(|(key, _)| key.trim() == "Where").map(|(_, value)| value.trim().into())
}
