//! What earlier versions have stored, from the directory `formats`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use api::{local_volume::Location, storage_node::NodePool};
use lab::{in_guest, isolated, workspace};
use mountwright_engine::{Engine, Staging};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::sh;

fn formats() -> Vec<PathBuf> {
    let entries = fs::read_dir(workspace::root().join("formats")).unwrap().map(|entry| entry.unwrap().path());
    let formats = Vec::from_iter(entries.filter(|path| path.is_dir()));
    assert!(!formats.is_empty());
    formats
}

/// Opens each volume there by its record alone, and returns their claims' names, which is also what they hold.
fn open_all(dir: &Path, location: Location) -> Vec<String> {
    let engine = Engine::new(Path::new("/"), &dir.join("home")).unwrap();
    let volumes = engine.scan(&NodePool::new("any", location.clone()), true).unwrap().volumes;
    let open = |found: api::orphan::Orphan| {
        let name = found.claim.unwrap().replace("default/", "");
        let target = dir.join("target");
        let id = found.id.parse().unwrap();
        let filesystem = found.filesystem.unwrap();
        let staging = Staging {
            id,
            location: location.clone(),
            filesystem,
            options: Default::default(),
            point: dir.join("staged"),
        };
        engine.publish(&staging, &target, false).unwrap();
        let file = if target.is_dir() { target.join("name") } else { target.clone() };
        assert_eq!(sh(&format!("head -n 1 {}", file.display())), name);
        assert_eq!(found.access_modes, ["ReadWriteOnce"]);
        engine.unpublish(&staging.id, &target).unwrap();
        engine.unstage(&staging.id, &staging.point).unwrap();
        name
    };
    let mut names =
        Vec::from_iter(engine.identify(volumes.into_iter().collect(), &location).unwrap().into_iter().map(open));
    names.sort();
    names
}

#[test]
fn every_stored_file_pool_opens() {
    isolated(|dir| {
        for format in formats() {
            let dir = dir.join(format.file_name().unwrap());
            sh(&format!("mkdir {0}; tar -C {0} -xf {1}/files.tar.xz", dir.display(), format.display()));
            assert_eq!(open_all(&dir, Location::Directory(format!("{}/pool", dir.display()))), ["ext4", "raw", "xfs"]);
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
            assert_eq!(open_all(dir, Location::VolumeGroup("thick".into())), ["thick", "thick-raw"]);
            assert_eq!(open_all(dir, Location::ThinPool("thin/pool".into())), ["thin"]);
            // The guest has no loop devices but these.
            sh(&format!("DM_DISABLE_UDEV=1 vgchange --activate=n; losetup --detach-all; rm {}/*.img", dir.display()));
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
        assert_eq!(kinds.len(), 9);
    }
}
