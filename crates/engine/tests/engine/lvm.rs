//! LVM pools, on a guest's real device-mapper.

use std::{fs, path::Path};

use api::{Bytes, local_volume::Location, storage_node::NodePool};
use lab::in_guest;
use mountwright_engine::{Engine, Error};

use crate::{Rig, growth::assert_zeros, id, sh, storage::only_an_idle_volume_is_unstaged_without_kubelet};

fn pool(name: &str, devices: &[&str]) -> NodePool {
    let location =
        if name.contains('/') { Location::ThinPool(name.into()) } else { Location::VolumeGroup(name.into()) };
    NodePool { devices: devices.iter().map(|path| path.to_string()).collect(), ..NodePool::new("p", location) }
}

/// The node's own LVM, on a node without udev.
fn lvm(script: &str) -> String {
    sh(&format!("export DM_DISABLE_UDEV=1; {script}"))
}

fn names() -> String {
    lvm("lvs --noheadings -o lv_full_name | xargs")
}

impl Rig {
    pub fn on_lvm(dir: &Path, name: &str, devices: &[&str]) -> Self {
        fs::create_dir_all(dir.join("kubelet")).unwrap();
        let rig = Self { dir: dir.into(), engine: crate::new_engine(dir), pool: pool(name, devices) };
        rig.engine.scan(&rig.pool, false).unwrap();
        rig
    }

    pub fn free_space(&self) -> Bytes {
        self.engine.scan(&self.pool, true).unwrap().free_space()
    }
}

#[test]
fn a_group_is_made_from_blank_disks_only() {
    in_guest(|dir| {
        let engine = Engine::new(Path::new("/"), dir).unwrap();
        let refusal = |name, devices: &[&str]| engine.scan(&pool(name, devices), false).unwrap_err().to_string();
        let starts = || sh("for n in 0 1 2 3; do head -c 1M /dev/scratch$n; done | cksum");
        lvm(
            r"mkfs.ext4 -q /dev/scratch1; vgcreate theirs /dev/scratch2; printf '\125\252' | dd of=/dev/scratch3 bs=1 seek=510 status=none",
        );
        let before = starts();
        for (name, devices, words) in [
            ("vg", &["/dev/scratch0", "/dev/scratch1"][..], "/dev/scratch1 is not blank: it bears ext4"),
            ("vg", &["/dev/scratch2"], "bears LVM2_member"),
            ("vg", &["/dev/scratch3"], "bears dos"),
            ("vg", &["/dev/null"], "/dev/null is not a block device"),
            ("vg", &["/dev/absent"], "/dev/absent"),
            ("vg", &[], "volume group vg is not on this node"),
            ("theirs", &["/dev/scratch0"], "did not make"),
            ("theirs/thin", &["/dev/scratch2"], "has no thin pool thin"),
        ] {
            assert!(refusal(name, devices).contains(words), "{}", refusal(name, devices));
        }
        assert_eq!(starts(), before);

        let capacity = |devices| engine.scan(&pool("vg", devices), false).unwrap().capacity;
        assert_eq!([capacity(&["/dev/scratch0"]), capacity(&["/dev/scratch0"])], [Bytes::mib(2044); 2]);
        sh("wipefs -qa /dev/scratch1");
        assert_eq!(capacity(&["/dev/scratch0", "/dev/scratch1"]), Bytes::mib(4088));
        // The node's own LVM sees the group, and its backup is current.
        assert_eq!(lvm("vgs --noheadings -o pv_count vg; grep -c 'device = ' /etc/lvm/backup/vg"), "2\n2");
    });
}

#[test]
#[ignore = "wide"]
fn a_foreign_group_of_the_same_name_is_left_out_and_a_large_disk_gets_room_for_metadata() {
    in_guest(|dir| {
        let foreign = dir.join("foreign").display().to_string();
        lvm(&format!("vgcreate vg /dev/scratch1; head -c 8M /dev/scratch1 > {foreign}; wipefs -qa /dev/scratch1"));
        let rig = Rig::on_lvm(dir, "vg", &["/dev/scratch0"]);
        let metadata: u64 = lvm("vgs --noheadings --units b --nosuffix -o vg_mda_size vg").parse().unwrap();
        assert!(metadata >= 2 << 20, "{metadata}");
        let staging = rig.volume_with_data("a");
        rig.engine.unstage(&staging.id, &staging.point).unwrap();
        sh(&format!("dd if={foreign} of=/dev/scratch1 bs=1M conv=fsync status=none"));

        // The second is an agent that has restarted.
        for (rig, name) in [(rig, "b"), (Rig::on_lvm(dir, "vg", &["/dev/scratch0"]), "c")] {
            rig.engine.scan(&rig.pool, true).unwrap();
            rig.create(name, "ext4", 16).unwrap();
            rig.engine.stage(&staging).unwrap();
            assert_eq!(fs::read_to_string(staging.point.join("kept")).unwrap(), "a");
            rig.engine.unstage(&staging.id, &staging.point).unwrap();
        }
        sh(&format!("cmp -n 8M {foreign} /dev/scratch1"));

        // One that has never seen the group goes by the node's devices file, and without that does not guess.
        let scan = || Engine::new(Path::new("/"), &dir.join("other")).unwrap().scan(&pool("vg", &[]), true);
        let refusal = scan().unwrap_err().to_problem().to_string();
        assert!(refusal.contains("/dev/scratch1") && refusal.contains("lvmdevices --adddev"), "{refusal}");
        lvm("lvm lvmdevices --config devices/use_devicesfile=1 --adddev /dev/scratch0");
        assert_eq!(scan().unwrap().volumes.len(), 3);
        sh("rm /etc/lvm/devices/system.devices");

        // The node's own disk comes late. Meanwhile the other takes no volume, and does not become the node's.
        lvm("vgchange -an --devices /dev/scratch0 vg");
        sh(&format!("head -c 1M /dev/scratch0 > {foreign}; wipefs -qa /dev/scratch0"));
        let problem = scan().unwrap().problem.unwrap().to_string();
        assert!(problem.contains("not the one that holds"), "{problem}");
        sh(&format!("dd if={foreign} of=/dev/scratch0 bs=1M conv=fsync status=none"));
        assert_eq!(scan().unwrap().volumes.len(), 3);
    });
}

#[test]
#[ignore = "wide"]
fn a_volume_outlives_deactivation_and_needs_no_new_lvm_process() {
    in_guest(|dir| {
        for (name, disk) in [("thick", "/dev/scratch0"), ("vg/thin", "/dev/scratch1")] {
            let rig = Rig::on_lvm(dir, name, &[disk]);
            let free = rig.free_space();
            let processes = rig.engine.lvm_processes_started();
            let staging = rig.volume_with_data("a");
            rig.engine.check(&staging.id, &rig.spec("ext4", 32)).unwrap();
            assert_eq!(rig.engine.lvm_processes_started(), processes);
            assert_eq!(rig.free_space(), free - Bytes::mib(32));
            let found =
                rig.engine.identify(vec![(id("a"), Bytes::MIB), (id("b"), Bytes::MIB)], &staging.location).unwrap();
            assert_eq!([found[0].claim.as_deref(), found[1].claim.as_deref()], [Some("team/data"), None]);
            assert_eq!(found[0].access_modes, ["ReadWriteMany"]);
            assert_eq!(rig.engine.scan(&rig.pool, true).unwrap().thin.is_some(), name.contains('/'));
            assert!(matches!(rig.engine.erase(&staging.id, &staging.location), Err(Error::InUse { .. })));
            rig.engine.unstage(&staging.id, &staging.point).unwrap();

            lvm("vgchange -an");
            let rig = Rig::on_lvm(dir, name, &[disk]);
            assert!(!rig.create("a", "ext4", 32).unwrap());
            rig.engine.stage(&staging).unwrap();
            assert_eq!(fs::read_to_string(staging.point.join("kept")).unwrap(), "a");
            rig.engine.unstage(&staging.id, &staging.point).unwrap();
            lvm("vgchange -an");
            assert!(rig.engine.erase(&staging.id, &staging.location).unwrap());
            assert!(matches!(rig.engine.stage(&staging), Err(Error::Missing(_))));
            assert_eq!(rig.free_space(), free);
            only_an_idle_volume_is_unstaged_without_kubelet(&rig);
        }
        assert_eq!(names(), "vg/thin");
    });
}

#[test]
fn reused_extents_read_as_zeros_to_us_and_to_others() {
    in_guest(|dir| {
        lvm("pvcreate -y --setphysicalvolumesize 33m /dev/scratch0; vgcreate thick /dev/scratch0
             vgcreate vg /dev/scratch1; lvcreate -L 40m -T vg/thin");
        for name in ["thick", "vg/thin"] {
            let rig = Rig::on_lvm(dir, name, &[]);
            let (staging, device) = rig.raw_volume("old", 28);
            sh(&format!("yes secret | dd of={device} bs=1M count=28 iflag=fullblock conv=fsync status=none"));
            rig.erase_raw(&staging, &device);
            let (staging, device) = rig.raw_volume("new", 28);
            // A thin volume gets its blocks when it is written, so write a byte to each.
            sh(&format!("dd if=/dev/zero of={device} bs=4k count=1 seek=17 oflag=direct status=none"));
            assert_zeros(&device, 0, 28);
            sh(&format!("yes secret | dd of={device} bs=1M count=28 iflag=fullblock conv=fsync status=none"));
            rig.erase_raw(&staging, &device);
        }
        assert_eq!(sh("head -c 40M /dev/scratch0 | grep -ac secret || true"), "0");
    });
}

#[test]
#[ignore = "wide"]
fn a_slow_wipe_delays_nobody_keeps_its_space_and_survives_a_crash() {
    in_guest(|dir| {
        // A disk that delays each write beyond its first 100 MiB. It starts a little way in, or LVM
        // would find its label twice.
        let table = |delay: u32| {
            let far = "/dev/scratch0 206848";
            format!("echo '0 204800 linear /dev/scratch0 2048\n204800 3987456 delay {far} 0 {far} {delay} {far} 0'")
        };
        let delay_by =
            |milliseconds| lvm(&format!("{} | dmsetup reload slow; dmsetup resume slow", table(milliseconds)));
        lvm(&format!("{} | dmsetup create slow; vgcreate vg /dev/mapper/slow; lvcreate -L 96m -n fast vg", table(0)));
        let rig = Rig::on_lvm(dir, "vg", &[]);
        rig.create("large", "ext4", 1948).unwrap();
        lvm("echo secret | dd of=/dev/vg/large bs=1M seek=1947 conv=fsync status=none; lvremove -y vg/fast");
        let large = id("large");
        let free = rig.free_space();
        delay_by(500);
        assert!(matches!(rig.engine.erase(&large, &rig.pool.location), Err(Error::Unfinished { .. })));
        assert!(matches!(rig.engine.stage(&rig.staging("large", &[])), Err(Error::Missing(_))));
        // This lies in the part that is done, so it is still there later unless the wipe starts over.
        lvm("echo bookmark | dd of=$(echo /dev/vg/mountwright-erasing-*) conv=fsync status=none");

        let rig = Rig::on_lvm(dir, "vg", &[]);
        assert_eq!(rig.engine.scan(&rig.pool, true).unwrap().erasing, [large.clone()].into());
        delay_by(3_600_000);
        std::thread::scope(|scope| {
            let wipe =
                scope.spawn(|| lab::wait_for("the wipe", || Ok(Some(rig.engine.wipe(&large, &rig.pool.location)?))));
            lab::wait_until("the wipe to start", || Ok(lvm("lvs -o lv_attr").contains("-ao"))).unwrap();
            let small =
                rig.create("small", "ext4", 16).and_then(|_| rig.engine.erase(&id("small"), &rig.pool.location));
            let meanwhile = (small.ok(), rig.free_space(), wipe.is_finished());
            delay_by(0);
            assert_eq!(meanwhile, (Some(true), free, false));
            wipe.join().unwrap().unwrap();
        });
        assert_eq!(rig.free_space(), free + Bytes::mib(1948));
        assert_eq!(
            sh("(head -c 110M /dev/scratch0; tail -c 100M /dev/scratch0) | grep -ao 'secret\\|bookmark'"),
            "bookmark"
        );
    });
}

#[test]
#[ignore = "wide"]
fn what_a_killed_command_left_is_put_right() {
    in_guest(|dir| {
        lvm("vgcreate --addtag mountwright/made vg /dev/scratch1; lvcreate -L 8m -n thin --addtag mountwright/made vg");
        assert!(Rig::on_lvm(dir, "vg/thin", &["/dev/scratch1"]).free_space() > Bytes::mib(1900));

        // Killed between writing the new size and resuming the device.
        let rig = Rig::on_lvm(dir, "thick", &["/dev/scratch0"]);
        let staging = rig.volume_with_data("a");
        lvm("lvextend --driverloaded n -L 64m thick/a; dmsetup suspend thick-a");
        assert_eq!(rig.engine.check(&staging.id, &rig.spec("ext4", 64)).unwrap(), Bytes::mib(32));
        assert_eq!(rig.grow("a", "ext4", 64).unwrap(), Bytes::mib(64));
        fs::write(staging.point.join("big"), vec![1; 40 << 20]).unwrap();
        rig.engine.unstage(&staging.id, &staging.point).unwrap();

        lvm("lvcreate -s -L 8m -n backup thick/a");
        assert!(rig.engine.erase(&staging.id, &staging.location).unwrap_err().to_string().contains("has a snapshot"));
        assert_eq!(names(), "thick/a thick/backup vg/thin");
    });
}

#[test]
fn a_thin_pool_closes_before_it_fills() {
    in_guest(|dir| {
        lvm("vgcreate vg /dev/scratch0; lvcreate -L 40m -T vg/thin");
        let mut rig = Rig::on_lvm(dir, "vg/thin", &[]);
        assert!(matches!(rig.create("a", "none", 44), Err(Error::NoSpace { .. })));
        rig.pool.overcommit_percent = Some(300);
        let (_, device) = rig.raw_volume("a", 44);
        sh(&format!("dd if=/dev/zero of={device} bs=1M count=33 conv=fsync status=none"));
        let closed = rig.engine.scan(&rig.pool, true).unwrap().problem.unwrap();
        assert!(closed.cause.contains("vg/thin has used 82% of its data space"), "{closed}");
        assert_eq!(rig.create("b", "none", 4).unwrap_err().to_problem(), closed);
        assert_eq!(rig.grow("a", "none", 48).unwrap_err().to_problem(), closed);
        lvm("lvextend -L 80m vg/thin");
        assert!(rig.create("b", "none", 4).unwrap());
    });
}

#[test]
fn only_our_own_volumes_are_found_finished_or_touched() {
    in_guest(|dir| {
        let one = Rig::on_lvm(dir, "one", &["/dev/scratch0"]);
        let two = Rig::on_lvm(dir, "two", &["/dev/scratch1"]);
        lvm("lvcreate -L 16m -n theirs one; echo precious > /dev/one/theirs; sync
             lvcreate -L 16m -n half --addtag mountwright/format=1 --addtag mountwright/id=half --addtag mountwright/partial one");
        assert!(one.create("theirs", "ext4", 16).unwrap_err().to_string().contains("already exists"));
        assert!(!one.engine.erase(&id("theirs"), &one.pool.location).unwrap());
        assert!(matches!(one.engine.stage(&one.staging("theirs", &[])), Err(Error::Missing(_))));
        assert_eq!(sh("head -1 /dev/one/theirs"), "precious");

        assert!(matches!(one.engine.stage(&one.staging("half", &[])), Err(Error::Missing(_))));
        assert!(one.create("half", "ext4", 16).unwrap());
        assert!(
            matches!(two.create("half", "ext4", 16), Err(Error::Elsewhere(location)) if location == one.pool.location)
        );
        assert!(!two.engine.undo_create(&id("half"), "first", &two.pool.location).unwrap());
        assert_eq!(names(), "one/half one/theirs");

        // A tenant's raw image that looks like one of our groups must not be taken for it.
        let files = dir.join("files");
        fs::create_dir(&files).unwrap();
        let (_, device) = Rig::new(&files).raw_volume("tenant", 8);
        sh(&format!("dd if=/dev/scratch0 of={device} bs=1M count=8 conv=fsync status=none"));
        assert!(one.create("more", "ext4", 16).unwrap());

        // The node's LVM and ours take turns.
        let held = fs::File::create("/run/lock/lvm/V_one").unwrap();
        held.lock().unwrap();
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| one.create("last", "none", 4));
            lab::wait_until("our lvm to wait", || Ok(fs::read_to_string("/proc/locks")?.contains("->"))).unwrap();
            drop(held);
            assert!(waiter.join().unwrap().unwrap());
        });
    });
}
