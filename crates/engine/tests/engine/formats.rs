//! What earlier versions have stored, from the directory `formats`.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use api::{
    VolumeId,
    local_volume::{Location, Step, Succession},
    storage_node::NodePool,
    storage_pool::Reserve,
};
use lab::{in_guest, isolated, workspace};
use mountwright_engine::{Error, Refusal, Source, Staging, VolumeSpec};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{copies::finish, id, new_engine, sh};

fn formats() -> Vec<PathBuf> {
    let entries = fs::read_dir(workspace::root().join("formats")).unwrap().map(|entry| entry.unwrap().path());
    let formats = Vec::from_iter(entries.filter(|path| path.is_dir()));
    assert!(!formats.is_empty());
    formats
}

/// Format 2 has brought snapshots, format 3 moves, and format 4 backups.
fn number(format: &Path) -> usize {
    format.file_name().unwrap().to_str().unwrap().parse().unwrap()
}

/// Opens each volume there by its record alone, and a copy of each snapshot. Returns the names of the volumes' claims,
/// those of the snapshots, and the parts that volumes have in moves. Up to its first dot, a name is also what each holds.
fn open_all(dir: &Path, location: Location) -> [Vec<String>; 3] {
    let engine = new_engine(dir);
    let pool = NodePool { reserve: Some(Reserve::Percent(0)), ..NodePool::new("any", location.clone()) };
    let staging = |id: VolumeId, filesystem| {
        let point = dir.join("staged");
        Staging { id, location: location.clone(), filesystem, options: Default::default(), point }
    };
    let read = |id: VolumeId, filesystem, name: &str| {
        let target = dir.join("target");
        let staging = staging(id, filesystem);
        engine.publish(&staging, &target, false).unwrap();
        let file = if target.is_dir() { target.join("name") } else { target.clone() };
        assert_eq!(Some(&*sh(&format!("head -n 1 {}", file.display()))), name.split('.').next());
        engine.unpublish(&staging.id, &target).unwrap();
        engine.unstage(&staging.id, &staging.point).unwrap();
    };
    let spec = |size, filesystem| VolumeSpec {
        pool: pool.name.clone(),
        location: location.clone(),
        size,
        filesystem,
        root: Default::default(),
        claim: None,
        source: None,
        standby: false,
        succession: None,
    };
    let mut volumes = Vec::new();
    let mut snapshots = Vec::new();
    let mut parts = Vec::new();
    let stored = engine.scan(&pool, true).unwrap().volumes.into_iter().collect();
    for found in engine.identify(stored, &location).unwrap() {
        let filesystem = found.filesystem.unwrap();
        if let Some(snapshot) = found.snapshot {
            let name = snapshot.origin.unwrap().name;
            let source = Source { id: id(&found.id), pool: pool.clone(), filesystem, max_pause: Duration::ZERO };
            let size = engine.snapshot(&source.id, &location, None).unwrap().size;
            let spec = VolumeSpec { source: Some(source), ..spec(size, filesystem) };
            finish(|| engine.create(&id(&name), "first", &spec, &pool)).unwrap();
            read(id(&name), filesystem, &name);
            snapshots.push(name);
        } else {
            let name = found.claim.unwrap().replace("default/", "");
            assert_eq!(found.access_modes, ["ReadWriteOnce"]);
            let part = match (&found.successor, found.replaced, found.standby) {
                (Some(_), true, _) => Some("replaced"),
                (Some(_), ..) => Some("closed"),
                (None, _, standby) => standby.then_some("standby"),
            };
            parts.extend(part.map(|part| format!("{name} {part}")));
            if let Some(successor) = found.successor {
                let refused = engine.stage(&staging(id(&found.id), filesystem));
                assert!(matches!(refused, Err(Error::Unusable(Refusal::Closed { .. }))), "{refused:?}");
                let succession = Some(Succession { successor, step: Step::Reopen });
                let spec = VolumeSpec { succession, ..spec(found.size, filesystem) };
                engine.follow_succession(&id(&found.id), &spec).unwrap();
            }
            read(id(&found.id), filesystem, &name);
            volumes.push(name);
        }
    }
    volumes.sort();
    snapshots.sort();
    parts.sort();
    [volumes, snapshots, parts]
}

/// What `open_all` must find, from the volumes that each format has added. Those of the first have snapshots.
fn expected<'a>(format: &Path, added: [&[&'a str]; 4], parts: &[&'a str]) -> [Vec<&'a str>; 3] {
    let mut volumes = added[..number(format)].concat();
    volumes.sort();
    let since = |first: usize, names: &[&'a str]| if number(format) >= first { names.into() } else { Vec::new() };
    [volumes, since(2, added[0]), since(3, parts)]
}

#[test]
fn every_stored_file_pool_opens() {
    isolated(|dir| {
        for format in formats() {
            let dir = dir.join(format.file_name().unwrap());
            sh(&format!("mkdir {0}; tar -C {0} -xf {1}/files.tar.xz", dir.display(), format.display()));
            let found = open_all(&dir, Location::Directory(format!("{}/pool", dir.display())));
            let added: [&[_]; 4] =
                [&["ext4", "raw", "xfs"], &["ext4.restored"], &["ext4.restored", "raw"], &["ext4.backup"]];
            let parts = ["ext4.restored closed", "ext4.restored standby", "raw replaced"];
            assert_eq!(found, expected(&format, added, &parts));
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
            assert_eq!(thick, expected(&format, [&["thick", "thick-raw"], &[], &[], &[]], &["thick replaced"]));
            let thin = open_all(dir, Location::ThinPool("thin/pool".into()));
            let added: [&[_]; 4] = [&["thin"], &["thin.clone"], &["thick", "thin.clone"], &[]];
            assert_eq!(thin, expected(&format, added, &["thin.clone closed", "thin.clone standby"]));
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
                "VolumeMove" => reread::<api::VolumeMove>(old),
                "VolumeRestore" => reread::<api::VolumeRestore>(old),
                "VolumeReplacement" => reread::<api::VolumeReplacement>(old),
                "BackupRepository" => reread::<api::BackupRepository>(old),
                "VolumeBackup" => reread::<api::VolumeBackup>(old),
                "StoredBackup" => reread::<api::StoredBackup>(old),
                "BackupJob" => reread::<api::BackupJob>(old),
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
        assert_eq!(kinds.len(), [9, 12, 15, 19][number(&format) - 1]);
    }
}
