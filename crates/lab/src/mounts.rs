//! A mount table, parsed from the text of proc_pid_mountinfo(5).

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use anyhow::{Context, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    /// `major:minor`, which all mounts of one filesystem share.
    pub device: String,
    pub target: PathBuf,
    pub source: String,
    pub fs_type: String,
    /// The mount's own options, then the filesystem's.
    pub options: Vec<String>,
}

pub(crate) fn parse(mountinfo: &str) -> Result<Vec<Mount>> {
    let parse = |line| parse_line(line).with_context(|| format!("bad mountinfo line {line:?}"));
    mountinfo.lines().map(parse).collect()
}

fn parse_line(line: &str) -> Option<Mount> {
    let (mount, filesystem) = line.split_once(" - ")?;
    let mut mount = mount.split(' ');
    let mut filesystem = filesystem.split(' ');
    Some(Mount {
        device: mount.nth(2)?.to_owned(),
        target: unescape(mount.nth(1)?)?.into(),
        fs_type: filesystem.next()?.to_owned(),
        source: unescape(filesystem.next()?)?.into_string().ok()?,
        options: (mount.next()?.split(',')).chain(filesystem.next()?.split(',')).map(str::to_owned).collect(),
    })
}

/// The kernel writes a space, tab, newline or backslash as a backslash and three octal digits.
fn unescape(field: &str) -> Option<OsString> {
    let mut parts = field.split('\\');
    let mut bytes = parts.next()?.as_bytes().to_vec();
    for part in parts {
        let (octal, rest) = part.split_at_checked(3)?;
        bytes.push(u8::from_str_radix(octal, 8).ok()?);
        bytes.extend(rest.bytes());
    }
    Some(OsString::from_vec(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_may_hold_a_space() {
        let line = r"36 35 7:1 / /srv/a\040b ro,noatime shared:1 - ext4 /dev/loop1 rw,discard";
        let expected = Mount {
            device: "7:1".into(),
            target: "/srv/a b".into(),
            source: "/dev/loop1".into(),
            fs_type: "ext4".into(),
            options: ["ro", "noatime", "rw", "discard"].map(String::from).into(),
        };
        assert_eq!(parse(line).unwrap(), [expected]);
    }
}
