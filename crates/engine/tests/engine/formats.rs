//! What earlier versions have stored, from the directory `formats`.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use api::{VolumeId, local_volume::Location, storage_node::NodePool, storage_pool::Reserve};
use lab::{in_guest, isolated, workspace};
use mountwright_engine::{Source, Staging, VolumeSpec};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{copies::finish, id, new_engine, sh};

fn formats() -> Vec<PathBuf> {
    let entries = fs::read_dir(workspace::root().join("formats")).unwrap().map(|entry| entry.unwrap().path());
    let formats = Vec::from_iter(entries.filter(|path| path.is_dir()));
    assert!(!formats.is_empty());
    formats
}

fn has_snapshots(format: &Path) -> bool {
    !format.ends_with("1")
}

/// Opens each volume there by its record alone, and a copy of each snapshot. Returns the names of the volumes' claims
/// and those of the snapshots. Up to its first dot, such a name is also what each holds.
fn open_all(dir: &Path, location: Location) -> [Vec<String>; 2] {
    let engine = new_engine(dir);
    let pool = NodePool { reserve: Some(Reserve::Percent(0)), ..NodePool::new("any", location.clone()) };
    let read = |id: VolumeId, filesystem, name: &str| {
        let target = dir.join("target");
        let point = dir.join("staged");
        let staging = Staging { id, location: location.clone(), filesystem, options: Default::default(), point };
        engine.publish(&staging, &target, false).unwrap();
        let file = if target.is_dir() { target.join("name") } else { target.clone() };
        assert_eq!(Some(&*sh(&format!("head -n 1 {}", file.display()))), name.split('.').next());
        engine.unpublish(&staging.id, &target).unwrap();
        engine.unstage(&staging.id, &staging.point).unwrap();
    };
    let mut volumes = Vec::new();
    let mut snapshots = Vec::new();
    let stored = engine.scan(&pool, true).unwrap().volumes.into_iter().collect();
    for found in engine.identify(stored, &location).unwrap() {
        let filesystem = found.filesystem.unwrap();
        if let Some(snapshot) = found.snapshot {
            let name = snapshot.origin.unwrap().name;
            let source = Source { id: id(&found.id), pool: pool.clone(), filesystem, max_pause: Duration::ZERO };
            let spec = VolumeSpec {
                pool: pool.name.clone(),
                location: location.clone(),
                size: engine.snapshot(&source.id, &location, None).unwrap().size,
                filesystem,
                root: Default::default(),
                claim: None,
                source: Some(source),
                standby: false,
                succession: None,
            };
            finish(|| engine.create(&id(&name), "first", &spec, &pool)).unwrap();
            read(id(&name), filesystem, &name);
            snapshots.push(name);
        } else {
            let name = found.claim.unwrap().replace("default/", "");
            assert_eq!(found.access_modes, ["ReadWriteOnce"]);
            read(id(&found.id), filesystem, &name);
            volumes.push(name);
        }
    }
    volumes.sort();
    snapshots.sort();
    [volumes, snapshots]
}

/// What `open_all` must find of these volumes. Since there are snapshots, each has one, and there are these copies.
fn expected<'a>(format: &Path, volumes: &[&'a str], copies: &[&'a str]) -> [Vec<&'a str>; 2] {
    if !has_snapshots(format) {
        return [volumes.into(), Vec::new()];
    }
    let mut all = [volumes, copies].concat();
    all.sort();
    [all, volumes.into()]
}

#[test]
fn every_stored_file_pool_opens() {
    isolated(|dir| {
        for format in formats() {
            let dir = dir.join(format.file_name().unwrap());
            sh(&format!("mkdir {0}; tar -C {0} -xf {1}/files.tar.xz", dir.display(), format.display()));
            let found = open_all(&dir, Location::Directory(format!("{}/pool", dir.display())));
            assert_eq!(found, expected(&format, &["ext4", "raw", "xfs"], &["ext4.restored"]));
        }
    });
}

#[test]
fn every_stored_volume_group_opens() {
    in_guest(|dir| {
        for format in formats() {
            sh(&format!(
                "cd {}; tar -xf {}/lvm.tar.xz; for disk in *.img; do losetup --find $disk; done",
                dir.display(),
                format.display()
            ));
            let thick = open_all(dir, Location::VolumeGroup("thick".into()));
            assert_eq!(thick, expected(&format, &["thick", "thick-raw"], &[]));
            let thin = open_all(dir, Location::ThinPool("thin/pool".into()));
            assert_eq!(thin, expected(&format, &["thin"], &["thin.clone"]));
            // The guest has no loop devices but these.
            sh(&format!(
                "DM_DISABLE_UDEV=1 vgchange --activate=n; losetup --detach-all; rm -r {0}/*.img {0}/home",
                dir.display()
            ));
        }
    });
}

/// Whether `new` has all that `old` has.
fn keeps(new: &Value, old: &Value) -> bool {
    match old {
        Value::Object(fields) => fields.iter().all(|(name, value)| keeps(&new[name], value)),
        Value::Array(items) => items.iter().enumerate().all(|(index, item)| keeps(&new[index], item)),
        _ => new == old,
    }
}

#[test]
fn every_stored_object_is_read_whole() {
    fn reread<K: DeserializeOwned + Serialize>(object: &Value) -> Value {
        json!(serde_json::from_value::<K>(object.clone()).unwrap())
    }
    for format in formats() {
        let list: Value = serde_json::from_slice(&fs::read(format.join("objects.json")).unwrap()).unwrap();
        let mut kinds = std::collections::BTreeSet::new();
        for old in list["items"].as_array().unwrap() {
            kinds.insert(old["kind"].as_str());
            let new = match old["kind"].as_str().unwrap() {
                "StoragePool" => reread::<api::StoragePool>(old),
                "StorageNode" => reread::<api::StorageNode>(old),
                "LocalVolume" => reread::<api::LocalVolume>(old),
                "LocalSnapshot" => reread::<api::LocalSnapshot>(old),
                "ProtectionSchedule" => reread::<api::ProtectionSchedule>(old),
                "VolumeSnapshotContent" => {
                    let handle = old["status"]["snapshotHandle"].as_str().unwrap();
                    assert_eq!(handle.parse::<api::local_snapshot::Handle>().unwrap().to_string(), handle);
                    continue;
                }
                "RemoteFilesystem" => reread::<api::RemoteFilesystem>(old),
                "NFSShare" => reread::<api::NFSShare>(old),
                "CredentialRotation" => reread::<api::CredentialRotation>(old),
                "NodeDirectory" => reread::<api::NodeDirectory>(old),
                "StorageClassProfile" => reread::<api::StorageClassProfile>(old),
                _ => {
                    let attributes = &old["spec"]["csi"]["volumeAttributes"];
                    let parsed =
                        api::attributes::Attributes::parse(&serde_json::from_value(attributes.clone()).unwrap());
                    assert_eq!(json!(parsed.unwrap().to_map()), *attributes);
                    continue;
                }
            };
            assert!(keeps(&new, old), "{old:#}\nbecame {new:#}");
        }
        assert_eq!(kinds.len(), if has_snapshots(&format) { 12 } else { 9 });
    }
}
