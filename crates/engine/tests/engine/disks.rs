//! What lies around a pool: the disk under it, and the node's own programs.

use std::{fs, os::unix::fs::symlink};

use api::{local_volume::Location, storage_node::NodePool};
use host::bare::BareDirectory;
use lab::{Cmd, in_guest, isolated};
use mountwright_engine::Engine;

use crate::{Rig, sh};

#[test]
fn a_new_pool_waits_for_the_disk_that_the_node_is_set_to_mount() {
    isolated(|dir| {
        let node = dir.join("node");
        sh(&format!("mkdir {0}; cd {0}; mkdir -p etc/systemd/system 'mnt/a disk' mnt/unit mnt/linked", node.display()));
        let table = "# /dev/sdz /srv ext4 defaults\nUUID=1 / ext4 defaults 0 1\n/dev/sdb /mnt/a\\040disk/ xfs nofail\n\
                     /dev/sdc /mnt/linked ext4 noauto\n/dev/sdd /absent ext4 nofail\n/swap none swap sw\n";
        fs::write(node.join("etc/fstab"), table).unwrap();
        fs::write(node.join("etc/systemd/system/mnt-unit.mount"), "[Mount]\nWhat=/dev/sde\nWhere=/mnt/unit\n").unwrap();
        symlink("/mnt/linked", node.join("data")).unwrap();
        let engine = Engine::new(&node, &dir.join("home")).unwrap();
        let scan = |path: &str| engine.scan(&NodePool::new("p", Location::Directory(path.into())), false);

        for (path, point) in [
            ("/mnt/a disk/pool", "/mnt/a disk"),
            ("/mnt/unit", "/mnt/unit"),
            ("/data/pool", "/mnt/linked"),
            ("/absent/pool", "/absent"),
        ] {
            let before = sh(&format!("find {} -xdev", node.display()));
            let refusal = scan(path).expect_err(path).to_string();
            assert!(refusal.contains(point) && refusal.contains("not mounted"), "{refusal}");
            assert_eq!(sh(&format!("find {} -xdev", node.display())), before);
            sh(&format!("mount --mkdir -t tmpfs disk '{}{point}'", node.display()));
            scan(path).unwrap();
        }
        scan("/srv/pool").unwrap();
        scan("/mnt/unit-other").unwrap();
    });
}

#[test]
fn the_nodes_mounts_are_kubelets_where_that_has_a_namespace_of_its_own() {
    isolated(|dir| {
        let in_dir = |script: &str| sh(&format!("cd {}; {script}", dir.display()));
        in_dir(
            "mkdir -p proc/1/ns run/kubens hidden; touch run/kubens/mnt; ln -s /proc/thread-self/ns/mnt proc/1/ns/mnt",
        );
        let sees_kubelets = || host::namespace::on_host(dir, || dir.join("hidden/kubelets").exists()).unwrap();
        assert!(!sees_kubelets());
        // A namespace can be pinned only from an older one, and each processor numbers them on its own.
        let pin = "unshare --mount=run/kubens/mnt sh -c 'mount -t tmpfs none hidden; touch hidden/kubelets'";
        in_dir(&format!("for cpu in $(seq 0 $(($(nproc --all) - 1))); do taskset -c $cpu {pin} && break; done"));
        assert!(sees_kubelets() && !dir.join("hidden/kubelets").exists());
    });
}

#[test]
fn nothing_in_the_bare_directory_of_a_host_path_can_be_written() {
    isolated(|dir| {
        let _disk = Rig::new(dir);
        let point = dir.join("disk/claim");
        sh(&format!(
            "cd {}/disk; mkdir -p claim/part; touch claim/part/old beside; ln -s ../beside claim/link",
            dir.display()
        ));
        let writable = || ["new", "part/new", "part/old", "link"].map(|file| fs::write(point.join(file), "x").is_ok());
        let set_immutable = |immutable| BareDirectory::under(&point).unwrap().set_immutable(immutable).unwrap();

        sh(&format!("mount -t tmpfs volume {}", point.display()));
        set_immutable(true);
        sh(&format!("touch {0}/in-the-volume; umount {0}", point.display()));
        assert_eq!(writable(), [false, false, false, true]);
        set_immutable(false);
        assert_eq!(writable(), [true; 4]);
    });
}

#[test]
fn a_volume_on_a_full_btrfs_can_still_be_overwritten() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        sh(&format!(
            "cd {}; truncate -s 256M btrfs.raw; mkfs.btrfs -q btrfs.raw; mount -o loop btrfs.raw disk
             mkdir disk/pool; touch disk/pool/mountwright-pool.json",
            dir.display()
        ));
        rig.engine.scan(&rig.pool, false).unwrap();
        let (staging, device) = rig.raw_volume("a", 32);
        let overwrite = || {
            let script =
                format!("dd if=/dev/urandom of={device} bs=1M count=32 iflag=fullblock oflag=direct conv=fsync");
            Cmd::new("sh").args(["-c", &script]).run()
        };
        let first = overwrite();
        sh(&format!("cd {}/disk; for n in 1 2 3; do cat /dev/zero > other$n || sync -f .; done", dir.display()));
        let second = overwrite();
        rig.erase_raw(&staging, &device);
        first.and(second).unwrap();
    });
}

#[test]
#[ignore = "wide"]
fn the_nodes_lvm_and_udev_do_not_see_into_a_raw_volume() {
    in_guest(|dir| {
        lab::guest::start_udev();
        let rig = Rig::new(dir);
        // An operator's group on a loop device must stay in sight.
        sh(&format!(
            "cd {}; truncate -s 16M own.img content; vgcreate own $(losetup --find --show own.img)
             device=$(losetup --find --show content); vgcreate tenant $device; udevadm settle; losetup --detach $device",
            dir.display()
        ));
        rig.create("pvc-1", "none", 16).unwrap();
        sh(&format!(
            "dd if={}/content of={} conv=notrunc,fsync status=none",
            dir.display(),
            rig.file("pvc-1.img").display()
        ));

        rig.engine.hide_raw_volumes().unwrap();
        let (staging, device) = rig.raw_volume("pvc-1", 16);
        rig.engine.publish(&staging, &dir.join("reader"), true).unwrap();
        // Kubelet holds the device open by a loop device of its own.
        let hold = dir.join("kubelet/plugins/kubernetes.io/csi/volumeDevices/pvc-1/dev/pod").display().to_string();
        sh(&format!("mkdir -p $(dirname {hold}); touch {hold}; mount --bind {device} {hold}; losetup --find {hold}"));
        sh("udevadm settle");
        assert_eq!(sh("vgs --noheadings -o vg_name 2>&1 | xargs"), "own");
        assert_eq!(sh("udevadm info --export-db | grep -c ID_FS_TYPE=LVM2_member"), "1");

        let probe = |name: &str| {
            let device = format!("$(realpath /dev/own/{name})");
            sh(&format!(
                "lvcreate -qq -L 4m -n {name} own; mkswap -qL {name} {device}; udevadm trigger --settle {device}"
            ))
        };
        ["operators", "pvc-2"].into_iter().for_each(|name| drop(probe(name)));
        assert_eq!(sh("ls /dev/disk/by-label"), "operators");
    });
}

#[test]
#[ignore = "wide"]
fn a_full_thin_pool_fails_new_writes_and_keeps_those_that_were_flushed() {
    in_guest(|dir| {
        let timeout = "/sys/module/dm_thin_pool/parameters/no_space_timeout";
        assert_eq!(sh(&format!("cat {timeout}; echo 1 > {timeout}")), "60");
        sh("export DM_DISABLE_UDEV=1; vgcreate vg /dev/scratch0; lvcreate -L 24m -T vg/thin");
        let mut rig = Rig::on_lvm(dir, "vg/thin", &[]);
        rig.pool.overcommit_percent = Some(1000);
        rig.create("a", "ext4", 64).unwrap();
        let staging = rig.staging("a", &[]);
        rig.engine.stage(&staging).unwrap();
        let file = |number: u8| staging.point.join(number.to_string());
        let content = |number: u8| vec![number; 1 << 20];
        let flush = |number: &u8| {
            fs::write(file(*number), content(*number))?;
            fs::File::open(file(*number))?.sync_all()?;
            fs::File::open(&staging.point)?.sync_all()
        };
        let acknowledged = Vec::from_iter((1..=40).take_while(|number| flush(number).is_ok()));
        assert!((10..24).contains(&acknowledged.len()), "{acknowledged:?}");

        sh("DM_DISABLE_UDEV=1 lvextend -L 128m vg/thin");
        rig.engine.unstage(&staging.id, &staging.point).unwrap();
        sh("echo 3 > /proc/sys/vm/drop_caches");
        rig.engine.stage(&staging).unwrap();
        assert!(acknowledged.iter().all(|number| fs::read(file(*number)).unwrap() == content(*number)));
        flush(&99).unwrap();
    });
}
