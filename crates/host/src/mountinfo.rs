//! The kernel's table of mounts. Asking it, unlike `stat`, works on a filesystem that has failed.
//! We parse it as bytes. The crate procfs reads it as UTF-8, so one tenant's odd path would make the whole table fail.

use std::{
    ffi::OsString,
    io,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::event::{PollFd, PollFlags, poll};

use crate::{Context, DeviceNumber, Result, error::if_present};

#[derive(Clone, Debug, PartialEq)]
pub struct Mount {
    pub id: u64,
    pub parent: u64,
    pub device: DeviceNumber,
    /// The part of the filesystem that is mounted.
    pub root: PathBuf,
    pub point: PathBuf,
    /// The flag of this one mount. See also [`Mount::is_filesystem_read_only`].
    pub read_only: bool,
    pub options: String,
    pub filesystem: String,
    pub source: String,
    pub filesystem_options: Vec<String>,
}

impl Mount {
    /// Whether the filesystem itself is read-only, for all of its mounts.
    pub fn is_filesystem_read_only(&self) -> bool {
        self.filesystem_options.iter().any(|option| option == "ro")
    }
}

/// The table's only limit is the kernel's, `fs.mount-max`. To refuse a large table would stop every mount on the node.
pub fn read() -> Result<Vec<Mount>> {
    std::fs::read("/proc/thread-self/mountinfo").and_then(|text| parse(&text)).context(|| "read the table of mounts")
}

/// The topmost mount at exactly `path`. A link in the last component is not followed.
pub fn at(path: &Path) -> Result<Option<Mount>> {
    let Some((parent, name)) = path.parent().zip(path.file_name()) else {
        return Ok(None);
    };
    let parent = if_present(parent.canonicalize()).context(|| format!("resolve {}", parent.display()))?;
    let Some(point) = parent.map(|parent| parent.join(name)) else {
        return Ok(None);
    };
    // A mount that was put beneath another is listed after it, so go by their parents.
    let stack: Vec<Mount> = read()?.into_iter().filter(|mount| mount.point == point).collect();
    Ok(stack.iter().rfind(|mount| stack.iter().all(|other| other.parent != mount.id)).cloned())
}

/// The mount that contains `path`, which must have no link in it.
pub fn containing<'a>(mounts: &'a [Mount], path: &Path) -> Option<&'a Mount> {
    mounts.iter().filter(|mount| path.starts_with(&mount.point)).max_by_key(|mount| mount.point.components().count())
}

/// Tells when the calling thread's table changes.
pub struct Changes(std::fs::File);

impl Changes {
    pub fn new() -> Result<Self> {
        std::fs::File::open("/proc/thread-self/mountinfo").map(Self).context(|| "watch the table of mounts")
    }

    /// Returns at the first change since the last call, or after `limit`.
    pub fn wait(&self, limit: Option<Duration>) {
        let limit = limit.and_then(|limit| limit.try_into().ok());
        let _ = poll(&mut [PollFd::new(&self.0, PollFlags::PRI)], limit.as_ref());
    }
}

/// Parses the format of proc_pid_mountinfo(5).
pub fn parse(text: &[u8]) -> io::Result<Vec<Mount>> {
    let lines = text.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
    let malformed = |line| io::Error::other(format!("malformed line {:?}", String::from_utf8_lossy(line)));
    lines.map(|line| parse_line(line).ok_or_else(|| malformed(line))).collect()
}

fn parse_line(line: &[u8]) -> Option<Mount> {
    let fields: Vec<&[u8]> = line.split(|byte| *byte == b' ').collect();
    let [id, parent, device, root, point, options, rest @ ..] = &fields[..] else {
        return None;
    };
    let separator = rest.iter().position(|field| *field == b"-")?;
    let [filesystem, source, filesystem_options, ..] = &rest[separator + 1..] else {
        return None;
    };
    let mut source = String::from_utf8_lossy(&unescape(source)).into_owned();
    // NFS gives every mount the root `/`, and has the real one in its source.
    let path = source.find(":/").filter(|_| filesystem.starts_with(b"nfs")).map(|colon| source.split_off(colon + 1));
    Some(Mount {
        id: str::from_utf8(id).ok()?.parse().ok()?,
        parent: str::from_utf8(parent).ok()?.parse().ok()?,
        options: String::from_utf8_lossy(options).into_owned(),
        device: DeviceNumber::parse(str::from_utf8(device).ok()?)?,
        root: path.map_or_else(|| OsString::from_vec(unescape(root)).into(), Into::into),
        source,
        point: OsString::from_vec(unescape(point)).into(),
        read_only: options.split(|byte| *byte == b',').any(|option| option == b"ro"),
        filesystem: String::from_utf8_lossy(filesystem).into_owned(),
        filesystem_options: String::from_utf8_lossy(filesystem_options).split(',').map(Into::into).collect(),
    })
}

/// The kernel writes a space, tab, newline or backslash as a backslash and three octal digits.
pub(crate) fn unescape(mut text: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(text.len());
    loop {
        let (byte, rest) = match text {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                ((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'), rest)
            }
            [byte, rest @ ..] => (*byte, rest),
            [] => return bytes,
        };
        bytes.push(byte);
        text = rest;
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_line_with_optional_fields_and_no_source_is_read() {
        let mounts =
            parse(b"36 35 7:12 / /a\\040b ro,noatime shared:1 master:2 - ext4  rw,errors=remount-ro\n").unwrap();
        let expected = Mount {
            id: 36,
            parent: 35,
            options: "ro,noatime".into(),
            device: DeviceNumber { major: 7, minor: 12 },
            root: "/".into(),
            point: "/a b".into(),
            read_only: true,
            filesystem: "ext4".into(),
            source: String::new(),
            filesystem_options: vec!["rw".into(), "errors=remount-ro".into()],
        };
        assert_eq!(mounts, [expected]);
    }

    #[test]
    fn the_root_of_an_nfs_mount_is_its_directory_on_the_server() {
        let mounts = parse(b"36 35 0:52 / /data rw - nfs4 [fd00::1]:/export/a\\040b rw\n").unwrap();
        assert_eq!(mounts[0].root, Path::new("/export/a b"));
    }

    #[test]
    fn a_cut_line_is_an_error_not_a_missing_mount() {
        assert!(parse(b"36 35 7:12 / /a rw shared:1").is_err());
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn any_path_survives_the_kernels_escaping(path in prop::collection::vec(prop::sample::select(b" \t\n\\-040a\xff".to_vec()), 1..20)) {
            let mut line = b"1 0 8:1 / ".to_vec();
            for byte in &path {
                match byte {
                    b' ' | b'\t' | b'\n' | b'\\' => line.extend(format!("\\{byte:03o}").bytes()),
                    _ => line.push(*byte),
                }
            }
            line.extend(b" rw - xfs /dev/sda1 rw\n");
            let mounts = parse(&line).unwrap();
            prop_assert_eq!(mounts[0].point.as_os_str().as_bytes(), path);
        }
    }
}
