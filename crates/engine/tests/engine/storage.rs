use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::PathBuf,
};

use api::{
    Bytes,
    local_volume::{Filesystem, RootDirectory},
    names::{DRIVER, raw_staging_path, staging_path},
    storage_pool::Reserve,
};
use lab::{Cmd, isolated};
use mountwright_engine::{Error, Staging};

use crate::{Rig, id, sh};

#[test]
fn a_new_volume_is_empty_owned_as_asked_and_private_on_the_node() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        for (filesystem, mib) in [("ext4", 16), ("xfs", 300)] {
            let mut spec = rig.spec(filesystem, mib);
            spec.root = RootDirectory { uid: 3_000_000_000, gid: 7, mode: 0o3750 };
            assert!(rig.engine.create(&id(filesystem), "first", &spec, &rig.pool).unwrap());
            let staging = rig.staging(filesystem, &[]);
            rig.engine.stage(&staging).unwrap();
            let point = staging.point.display();
            assert_eq!(
                sh(&format!("ls -A {point}; stat -c '%u %g %a' {point}; findmnt -no FSTYPE {point}")),
                format!("3000000000 7 3750\n{filesystem}")
            );
        }
        assert_eq!(fs::metadata(rig.file("")).unwrap().permissions().mode() & 0o777, 0o700);
    });
}

#[test]
fn creating_a_volume_again_does_not_format_it() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        let staging = rig.volume_with_data("a");
        rig.unstage(&staging);
        fs::remove_file(rig.file("a.json")).unwrap();
        assert!(!rig.create("a", "ext4", 32).unwrap());
        rig.engine.stage(&staging).unwrap();
        assert_eq!(fs::read_to_string(staging.point.join("kept")).unwrap(), "a");
        assert_eq!(
            rig.engine.identify(vec![(id("a"), Bytes::MIB)], &rig.pool.location).unwrap()[0].claim.as_deref(),
            Some("team/data")
        );
    });
}

#[test]
fn what_a_crash_left_is_finished_or_removed() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        let crash = |name| {
            ["partial", "json", "json.new"].map(|end| fs::write(rig.file(&format!("{name}.{end}")), "half").unwrap())
        };
        crash("a");
        crash("b");
        assert!(rig.create("a", "ext4", 16).unwrap());
        assert!(rig.engine.erase(&id("b"), &rig.pool.location).unwrap());
        assert_eq!(rig.files(), "a.img a.json");
    });
}

#[test]
fn concurrent_volumes_stop_exactly_at_the_limit() {
    isolated(|dir| {
        let mut rig = Rig::new(dir);
        rig.pool.limit = Some(Bytes::mib(160));
        let rig = &rig;
        let outcomes: Vec<_> = std::thread::scope(|scope| {
            let threads: Vec<_> =
                (0..20).map(|n| scope.spawn(move || rig.create(&format!("v{n}"), "ext4", 16))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        assert_eq!(outcomes.iter().filter(|outcome| outcome.is_ok()).count(), 10, "{outcomes:?}");
        assert!(
            outcomes.iter().all(|outcome| matches!(outcome, Ok(true) | Err(Error::NoSpace { .. }))),
            "{outcomes:?}"
        );
        assert_eq!(rig.files().split(' ').count(), 20);
    });
}

#[test]
fn the_reserve_stays_free_and_a_hole_is_not_promised_twice() {
    isolated(|dir| {
        let mut rig = Rig::new(dir);
        rig.pool.reserve = Some(Reserve::Size(Bytes::mib(800)));
        let free_space = || rig.engine.scan(&rig.pool, true).unwrap().free_space();
        let mib = free_space().0 >> 20;
        assert!(matches!(rig.create("a", "ext4", mib + 1), Err(Error::NoSpace { .. })));
        rig.create("a", "ext4", mib).unwrap();
        assert!(host::filesystem::usage(&dir.join("disk")).unwrap().bytes.available > Bytes::mib(799).0);
        sh(&format!("fallocate --punch-hole -o 32M -l 64M {}; sync -f {0}", rig.file("a.img").display()));
        assert_eq!(free_space(), Bytes::ZERO);
        rig.engine.check(&id("a"), &rig.spec("ext4", mib)).unwrap();
        assert!(fs::metadata(rig.file("a.img")).unwrap().blocks() * 512 >= mib << 20);
    });
}

#[test]
fn an_image_stays_allocated_through_use_and_trimming() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        for filesystem in ["ext4", "xfs"] {
            rig.create(filesystem, filesystem, 300).unwrap();
            let staging = rig.staging(filesystem, &["discard"]);
            rig.engine.stage(&staging).unwrap();
            sh(&format!(
                "cd {}; head -c 50M /dev/urandom > f; sync -f .; rm f; sync -f .; fstrim . || true",
                staging.point.display()
            ));
            rig.unstage(&staging);
            let image = fs::metadata(rig.file(&format!("{filesystem}.img"))).unwrap();
            assert!(
                image.blocks() * 512 >= image.len(),
                "{filesystem} has {} bytes of {}",
                image.blocks() * 512,
                image.len()
            );
        }
    });
}

#[test]
fn a_new_volume_shows_nothing_of_an_erased_one() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        let secrets = |name: &str| sh(&format!("grep -ac top-secret {} || true", rig.file(name).display()));
        rig.create("old", "ext4", 900).unwrap();
        let staging = rig.staging("old", &[]);
        rig.engine.stage(&staging).unwrap();
        sh(&format!("yes top-secret | head -c 200M > {}/f", staging.point.display()));
        rig.unstage(&staging);
        assert_ne!(secrets("old.img"), "0");
        rig.engine.erase(&staging.id, &staging.location).unwrap();
        sh(&format!("sync -f {}", rig.file("").display()));
        rig.create("new", "ext4", 900).unwrap();
        assert_eq!(secrets("new.img"), "0");
    });
}

#[test]
fn a_creation_that_is_undone_takes_only_what_it_made() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        rig.create("a", "ext4", 16).unwrap();
        assert!(!rig.engine.create(&id("a"), "second", &rig.spec("ext4", 16), &rig.pool).unwrap());
        assert!(!rig.engine.undo_create(&id("a"), "second", &rig.pool.location).unwrap());
        assert_eq!(rig.files(), "a.img a.json");
        rig.await_detached("a");
        assert!(rig.engine.undo_create(&id("a"), "first", &rig.pool.location).unwrap());
        assert_eq!(rig.files(), "");
    });
}

pub fn only_an_idle_volume_is_unstaged_without_kubelet(rig: &Rig) {
    let kubelet = PathBuf::from(sh(&format!("mktemp -d -p {}", rig.dir.display())));
    for (name, kind, filesystem, point) in [
        ("idle", "ext4", Filesystem::default(), staging_path(DRIVER, "idle")),
        ("idle-raw", "none", Filesystem::Raw, raw_staging_path("idle-raw")),
    ] {
        let staging = Staging { filesystem, point: kubelet.join(point), ..rig.staging(name, &[]) };
        let target = kubelet.join("pod");
        fs::create_dir_all(&staging.point).unwrap();
        rig.create(name, kind, 16).unwrap();
        rig.engine.publish(&staging, &target, false).unwrap();
        let erase = || rig.engine.erase(&staging.id, &staging.location);
        let unstage = || rig.engine.unstage_if_idle(&staging.id, staging.id.as_str(), &kubelet).unwrap();
        assert!(!unstage(), "a pod has {name}");
        // As a subPath would, this outlasts the pod's own mount.
        let (part, make) = if kind == "none" { (target.clone(), "touch") } else { (target.join("part"), "mkdir") };
        let copy = kubelet.join(name).display().to_string();
        sh(&format!("{make} {0} {copy}; mount --bind {0} {copy}", part.display()));
        rig.engine.unpublish(&staging.id, &target).unwrap();
        assert!(!unstage(), "a copy of {name} is left");
        sh(&format!("umount {copy}"));
        assert!(matches!(erase(), Err(Error::InUse { .. })));

        // A container that sees the node's directories without propagation.
        let ready = kubelet.join(format!("{name}-copied"));
        let _container =
            Cmd::new("unshare").args(["--mount", "sh", "-c", "touch $0; exec sleep inf"]).arg(&ready).spawn().unwrap();
        lab::wait_until("the container", || Ok(ready.exists())).unwrap();
        assert!(unstage() && !unstage() && !staging.point.exists());
        lab::wait_for("the erasure", || Ok(Some(erase()?))).unwrap();
    }
}

#[test]
fn an_idle_volume_of_a_file_pool_is_unstaged_without_kubelet() {
    isolated(|dir| only_an_idle_volume_is_unstaged_without_kubelet(&Rig::new(dir)));
}

#[test]
fn a_volume_in_use_is_not_erased() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        let staging = rig.volume_with_data("a");
        assert!(matches!(rig.engine.erase(&staging.id, &staging.location), Err(Error::InUse { .. })));
        rig.unstage(&staging);
        assert!(rig.engine.erase(&staging.id, &staging.location).unwrap());
        assert!(!rig.engine.erase(&staging.id, &staging.location).unwrap());
        assert_eq!(rig.files(), "");
    });
}

#[test]
fn an_unmounted_disk_is_not_taken_for_an_empty_pool() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        rig.create("a", "ext4", 16).unwrap();
        sh(&format!("mount -t tmpfs bare {}/disk", dir.display()));
        assert!(matches!(rig.engine.scan(&rig.pool, false), Err(Error::Unmarked(_))));
        assert!(matches!(rig.create("b", "ext4", 16), Err(Error::Unmarked(_))));
        assert!(matches!(rig.engine.erase(&id("a"), &rig.pool.location), Err(Error::Unmarked(_))));
        assert_eq!(sh(&format!("ls -A {}/disk", dir.display())), "");

        // The cure that the message names.
        sh(&format!("cd {}/disk; mkdir pool; touch pool/mountwright-pool.json", dir.display()));
        assert!(rig.engine.scan(&rig.pool, true).unwrap().volumes.is_empty());
        assert!(matches!(rig.engine.check(&id("a"), &rig.spec("ext4", 16)), Err(Error::Missing(_))));
    });
}

#[test]
fn a_volume_of_a_later_format_is_left_alone() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        rig.create("a", "ext4", 16).unwrap();
        fs::write(rig.file("a.json"), r#"{"format": 99}"#).unwrap();
        assert!(rig.engine.erase(&id("a"), &rig.pool.location).unwrap_err().to_string().contains("format 99"));
        assert!(rig.engine.stage(&rig.staging("a", &[])).is_err());
        assert_eq!(rig.files(), "a.img a.json");
    });
}
