use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
};

use api::{Bytes, local_volume::RootDirectory, storage_pool::Reserve};
use lab::isolated;
use mountwright_agent::volumes::Error;

use crate::{Bench, id, sh};

#[test]
fn a_new_volume_is_empty_owned_as_asked_and_private_on_the_node() {
    isolated(|dir| {
        let bench = Bench::new(dir);
        for (filesystem, mib) in [("ext4", 16), ("xfs", 300)] {
            let mut spec = bench.spec(filesystem, mib);
            spec.root = Some(RootDirectory { uid: 3_000_000_000, gid: 7, mode: 0o3750 });
            assert!(bench.engine.create(&id(filesystem), "first", &spec, &bench.pool).unwrap());
            let staging = bench.staging(filesystem, &[]);
            bench.engine.stage(&staging).unwrap();
            let point = staging.point.display();
            assert_eq!(
                sh(&format!("ls -A {point}; stat -c '%u %g %a' {point}; findmnt -no FSTYPE {point}")),
                format!("3000000000 7 3750\n{filesystem}")
            );
        }
        assert_eq!(fs::metadata(bench.file("")).unwrap().permissions().mode() & 0o777, 0o700);
    });
}

#[test]
fn creating_a_volume_again_does_not_format_it() {
    isolated(|dir| {
        let bench = Bench::new(dir);
        let staging = bench.volume_with_data("a");
        bench.unstage(&staging);
        fs::remove_file(bench.file("a.json")).unwrap();
        assert!(!bench.create("a", "ext4", 32).unwrap());
        bench.engine.stage(&staging).unwrap();
        assert_eq!(fs::read_to_string(staging.point.join("kept")).unwrap(), "a");
        assert_eq!(
            bench.engine.identify(vec![(id("a"), Bytes::MIB)], &bench.pool.location).unwrap()[0].claim.as_deref(),
            Some("team/data")
        );
    });
}

#[test]
fn what_a_crash_left_is_finished_or_removed() {
    isolated(|dir| {
        let bench = Bench::new(dir);
        let crash = |name| {
            ["partial", "json", "json.new"].map(|end| fs::write(bench.file(&format!("{name}.{end}")), "half").unwrap())
        };
        crash("a");
        crash("b");
        assert!(bench.create("a", "ext4", 16).unwrap());
        assert!(bench.engine.erase(&id("b"), &bench.pool.location).unwrap());
        assert_eq!(bench.files(), "a.img a.json");
    });
}

#[test]
fn concurrent_volumes_stop_exactly_at_the_limit() {
    isolated(|dir| {
        let mut bench = Bench::new(dir);
        bench.pool.limit = Some(Bytes::mib(160));
        let bench = &bench;
        let outcomes: Vec<_> = std::thread::scope(|scope| {
            let threads: Vec<_> =
                (0..20).map(|n| scope.spawn(move || bench.create(&format!("v{n}"), "ext4", 16))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        assert_eq!(outcomes.iter().filter(|outcome| outcome.is_ok()).count(), 10, "{outcomes:?}");
        assert!(
            outcomes.iter().all(|outcome| matches!(outcome, Ok(true) | Err(Error::NoSpace { .. }))),
            "{outcomes:?}"
        );
        assert_eq!(bench.files().split(' ').count(), 20);
    });
}

#[test]
fn the_reserve_stays_free_and_a_hole_is_not_promised_twice() {
    isolated(|dir| {
        let mut bench = Bench::new(dir);
        bench.pool.reserve = Some(Reserve::Size(Bytes::mib(800)));
        let room = || bench.engine.survey(&bench.pool, true).unwrap().room();
        let mib = room().0 >> 20;
        assert!(matches!(bench.create("a", "ext4", mib + 1), Err(Error::NoSpace { .. })));
        bench.create("a", "ext4", mib).unwrap();
        assert!(host::filesystem::usage(&dir.join("disk")).unwrap().bytes.available > Bytes::mib(799).0);
        sh(&format!("fallocate --punch-hole -o 32M -l 64M {}; sync -f {0}", bench.file("a.img").display()));
        assert_eq!(room(), Bytes::ZERO);
        bench.engine.check(&id("a"), &bench.spec("ext4", mib)).unwrap();
        assert!(fs::metadata(bench.file("a.img")).unwrap().blocks() * 512 >= mib << 20);
    });
}

#[test]
fn an_image_stays_allocated_through_use_and_trimming() {
    isolated(|dir| {
        let bench = Bench::new(dir);
        for filesystem in ["ext4", "xfs"] {
            bench.create(filesystem, filesystem, 300).unwrap();
            let staging = bench.staging(filesystem, &["discard"]);
            bench.engine.stage(&staging).unwrap();
            sh(&format!(
                "cd {}; head -c 50M /dev/urandom > f; sync -f .; rm f; sync -f .; fstrim . || true",
                staging.point.display()
            ));
            bench.unstage(&staging);
            let image = fs::metadata(bench.file(&format!("{filesystem}.img"))).unwrap();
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
        let bench = Bench::new(dir);
        let secrets = |name: &str| sh(&format!("grep -ac top-secret {} || true", bench.file(name).display()));
        bench.create("old", "ext4", 900).unwrap();
        let staging = bench.staging("old", &[]);
        bench.engine.stage(&staging).unwrap();
        sh(&format!("yes top-secret | head -c 200M > {}/f", staging.point.display()));
        bench.unstage(&staging);
        assert_ne!(secrets("old.img"), "0");
        bench.engine.erase(&staging.id, &staging.location).unwrap();
        sh(&format!("sync -f {}", bench.file("").display()));
        bench.create("new", "ext4", 900).unwrap();
        assert_eq!(secrets("new.img"), "0");
    });
}

#[test]
fn an_order_that_is_undone_takes_only_what_it_made() {
    isolated(|dir| {
        let bench = Bench::new(dir);
        bench.create("a", "ext4", 16).unwrap();
        assert!(!bench.engine.create(&id("a"), "second", &bench.spec("ext4", 16), &bench.pool).unwrap());
        assert!(!bench.engine.undo(&id("a"), "second", &bench.pool.location).unwrap());
        assert_eq!(bench.files(), "a.img a.json");
        assert!(bench.engine.undo(&id("a"), "first", &bench.pool.location).unwrap());
        assert_eq!(bench.files(), "");
    });
}

#[test]
fn a_volume_in_use_is_not_erased() {
    isolated(|dir| {
        let bench = Bench::new(dir);
        let staging = bench.volume_with_data("a");
        assert!(matches!(bench.engine.erase(&staging.id, &staging.location), Err(Error::InUse { .. })));
        bench.unstage(&staging);
        assert!(bench.engine.erase(&staging.id, &staging.location).unwrap());
        assert!(!bench.engine.erase(&staging.id, &staging.location).unwrap());
        assert_eq!(bench.files(), "");
    });
}

#[test]
fn an_unmounted_disk_is_not_taken_for_an_empty_pool() {
    isolated(|dir| {
        let bench = Bench::new(dir);
        bench.create("a", "ext4", 16).unwrap();
        sh(&format!("mount -t tmpfs bare {}/disk", dir.display()));
        assert!(matches!(bench.engine.survey(&bench.pool, false), Err(Error::Unmarked(_))));
        assert!(matches!(bench.create("b", "ext4", 16), Err(Error::Unmarked(_))));
        assert!(matches!(bench.engine.erase(&id("a"), &bench.pool.location), Err(Error::Unmarked(_))));
        assert_eq!(sh(&format!("ls -A {}/disk", dir.display())), "");

        // The cure that the message names.
        sh(&format!("cd {}/disk; mkdir pool; touch pool/mountwright-pool.json", dir.display()));
        assert!(bench.engine.survey(&bench.pool, true).unwrap().volumes.is_empty());
        assert!(matches!(bench.engine.check(&id("a"), &bench.spec("ext4", 16)), Err(Error::Missing(_))));
    });
}

#[test]
fn a_volume_of_a_later_format_is_left_alone() {
    isolated(|dir| {
        let bench = Bench::new(dir);
        bench.create("a", "ext4", 16).unwrap();
        fs::write(bench.file("a.json"), r#"{"format": 99}"#).unwrap();
        assert!(bench.engine.erase(&id("a"), &bench.pool.location).unwrap_err().to_string().contains("format 99"));
        assert!(bench.engine.stage(&bench.staging("a", &[])).is_err());
        assert_eq!(bench.files(), "a.img a.json");
    });
}
