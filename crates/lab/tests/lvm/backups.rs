//! Backups on a node that has device-mapper. Their views are read while the volume is written.

use serde_json::{Value, json};

use crate::{
    common::{Scene, until},
    snapshots::use_lvm,
};

fn back_up_and_restore(scene: &Scene, filesystems: &[&str]) {
    let _minio = scene.store();
    for filesystem in filesystems {
        scene.assert_backup_shows_one_instant(filesystem, "node2");
    }
    scene.await_no_view();
    scene.clear_backups();
}

#[test]
#[ignore = "wide"]
fn the_ledger_is_whole_in_backups_of_a_file_pool() {
    let scene = Scene::alone("layeredbackups");
    back_up_and_restore(&scene, &["ext4", "raw"]);
    assert_eq!(scene.on_host("dmsetup ls | grep mountwright-loop || true"), "");
}

#[test]
#[ignore = "wide"]
fn the_ledger_is_whole_in_backups_of_a_thick_pool() {
    let scene = Scene::alone("thickbackups");
    use_lvm(&scene, Value::Null);
    back_up_and_restore(&scene, &["ext4", "raw"]);
    until("the views to be wiped", || Ok(scene.volumes_in(scene.name).is_empty()));
}

#[test]
#[ignore = "wide"]
fn the_ledger_is_whole_in_backups_of_a_thin_pool() {
    let scene = Scene::alone("thinbackups");
    use_lvm(&scene, json!({"pool": "pool"}));
    back_up_and_restore(&scene, &["xfs", "raw"]);
    assert_eq!(scene.volumes_in(scene.name), ["pool"]);
}
