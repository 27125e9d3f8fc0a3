//! The parameters of a storage class and of a snapshot class. One that we do not know is an error, because a misspelt `pool`
//! would otherwise put data on the wrong disk.

use std::{collections::BTreeMap, time::Duration};

use crate::{
    local_snapshot::DEFAULT_MAX_PAUSE,
    local_volume::{Filesystem, RootDirectory, UnknownFilesystem},
};

const POOL: &str = "pool";
pub const FILESYSTEM: &str = "csi.storage.k8s.io/fstype";
const MAX_PAUSE: &str = "maxPause";
const KNOWN: [&str; 6] = [POOL, FILESYSTEM, "uid", "gid", "mode", MAX_PAUSE];
/// No application that is still to be called running waits for longer.
const LONGEST_PAUSE_SECONDS: u64 = 3600;
/// The pool that the chart brings.
pub const DEFAULT_POOL: &str = "default";
/// The pool that stands for local-lvm-provisioner's ConfigMap.
pub const LOCAL_LVM_POOL: &str = "local-lvm";
/// A class that names an owner means to keep other users out.
const OWNED_MODE: u32 = 0o770;

#[derive(Clone, Debug, PartialEq)]
pub struct Parameters {
    pub pool: String,
    pub filesystem: Filesystem,
    pub root: RootDirectory,
    /// How long the writers of a claim that is being cloned may be made to wait.
    pub max_pause: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SnapshotParameters {
    pub max_pause: Duration,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum InvalidParameter {
    #[error("parameter {0:?} is unknown (the known ones are {known}; or filesystem and directory)", known = KNOWN.join(", "))]
    Unknown(String),
    #[error("parameter {0:?} is unknown (the name is {FILESYSTEM})")]
    MisnamedFilesystem(String),
    #[error("parameter {0} is {1:?}, not a number from 0 to 4294967294")]
    Id(&'static str, String),
    #[error("parameter mode is {0:?}, not an octal mode such as \"0750\"")]
    Mode(String),
    #[error("parameter {MAX_PAUSE} is {0:?}, not whole seconds from 1s to 1h, such as \"30s\" or \"5m\"")]
    MaxPause(String),
    #[error("parameter {0:?} is unknown (the only one is {MAX_PAUSE})")]
    UnknownForSnapshots(String),
    #[error(transparent)]
    Filesystem(#[from] UnknownFilesystem),
}

impl Parameters {
    pub fn parse(map: &BTreeMap<String, String>) -> Result<Self, InvalidParameter> {
        if let Some(unknown) = map.keys().find(|key| !KNOWN.contains(&key.as_str())) {
            if unknown.to_lowercase().ends_with("fstype") {
                return Err(InvalidParameter::MisnamedFilesystem(unknown.clone()));
            }
            return Err(InvalidParameter::Unknown(unknown.clone()));
        }
        let id = |key| {
            // The largest number means "leave it as it is" to chown.
            let parse = |text: &String| {
                text.parse().ok().filter(|id| *id != u32::MAX).ok_or_else(|| InvalidParameter::Id(key, text.clone()))
            };
            map.get(key).map(parse).transpose()
        };
        let uid = id("uid")?;
        let gid = id("gid")?;
        let mode = match map.get("mode") {
            Some(text) => u32::from_str_radix(text, 8)
                .ok()
                .filter(|mode| *mode <= 0o7777)
                .ok_or_else(|| InvalidParameter::Mode(text.clone()))?,
            None if uid.or(gid).is_some() => OWNED_MODE,
            None => RootDirectory::default().mode,
        };
        Ok(Self {
            pool: map.get(POOL).map_or(DEFAULT_POOL, String::as_str).into(),
            filesystem: map.get(FILESYSTEM).map(|name| name.parse()).transpose()?.unwrap_or_default(),
            root: RootDirectory { uid: uid.unwrap_or(0), gid: gid.unwrap_or(0), mode },
            max_pause: max_pause(map)?,
        })
    }
}

impl SnapshotParameters {
    pub fn parse(map: &BTreeMap<String, String>) -> Result<Self, InvalidParameter> {
        match map.keys().find(|key| *key != MAX_PAUSE) {
            Some(unknown) => Err(InvalidParameter::UnknownForSnapshots(unknown.clone())),
            None => Ok(Self { max_pause: max_pause(map)? }),
        }
    }
}

fn max_pause(map: &BTreeMap<String, String>) -> Result<Duration, InvalidParameter> {
    let Some(text) = map.get(MAX_PAUSE) else { return Ok(DEFAULT_MAX_PAUSE) };
    let parsed = text.trim().parse::<jiff::SignedDuration>().ok().and_then(|pause| Duration::try_from(pause).ok());
    let is_allowed =
        |pause: &Duration| pause.subsec_nanos() == 0 && (1..=LONGEST_PAUSE_SECONDS).contains(&pause.as_secs());
    parsed.filter(is_allowed).ok_or_else(|| InvalidParameter::MaxPause(text.clone()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(pairs: &[(&str, &str)]) -> Result<Parameters, InvalidParameter> {
        let map = pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        Parameters::parse(&map)
    }

    #[test]
    fn no_parameters_give_a_volume_that_anyone_can_write() {
        let root = RootDirectory { uid: 0, gid: 0, mode: 0o777 };
        let max_pause = Duration::from_secs(10);
        assert_eq!(
            parse(&[]),
            Ok(Parameters { pool: "default".into(), filesystem: Filesystem::Ext4, root, max_pause })
        );
    }

    #[test]
    fn a_snapshot_class_has_only_the_pause() {
        let parse = |key: &str| SnapshotParameters::parse(&[(key.into(), "1m30s".into())].into());
        assert_eq!(parse("maxPause"), Ok(SnapshotParameters { max_pause: Duration::from_secs(90) }));
        assert_eq!(parse("pool"), Err(InvalidParameter::UnknownForSnapshots("pool".into())));
    }

    #[test]
    fn an_owner_closes_the_root_unless_a_mode_is_given() {
        assert_eq!(parse(&[("uid", "999")]).unwrap().root, RootDirectory { uid: 999, gid: 0, mode: 0o770 });
        assert_eq!(
            parse(&[("gid", "5"), ("mode", "2775")]).unwrap().root,
            RootDirectory { uid: 0, gid: 5, mode: 0o2775 }
        );
    }

    #[test]
    fn an_error_quotes_what_is_wrong() {
        for (key, value) in [
            ("uid", "-1"),
            ("gid", "4294967295"),
            ("uid", "bob"),
            ("mode", "0999"),
            ("mode", "17777"),
            (FILESYSTEM, "zfs"),
            (MAX_PAUSE, "30"),
            (MAX_PAUSE, "0s"),
            (MAX_PAUSE, "1500ms"),
            (MAX_PAUSE, "2h"),
        ] {
            assert!(parse(&[(key, value)]).unwrap_err().to_string().contains(&format!("{value:?}")), "{key}");
        }
        assert!(parse(&[("Pool", "fast")]).unwrap_err().to_string().contains("\"Pool\" is unknown"));
    }
}
