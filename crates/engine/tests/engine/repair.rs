//! The manual's steps, run as it has them.

use std::{fs, os::unix::fs::FileExt};

use lab::{Cmd, isolated, workspace};

use crate::{Rig, sh};

/// Runs the manual's commands one after another, as a person would, and returns all that they print.
fn follow_the_manual(rig: &Rig, filesystem: &str) -> String {
    let manual = fs::read_to_string(workspace::root().join("docs/volumes.md")).unwrap();
    let (_, section) = manual.split_once("### By hand").unwrap();
    let block = section.split("```").nth(1).unwrap().strip_prefix("sh").unwrap();
    let other = if filesystem == "xfs" { "# ext4" } else { "# XFS" };
    let steps = Vec::from_iter(block.lines().filter(|line| !line.ends_with(other))).join("\n");
    let script = format!("exec 2>&1; cd {}\n{}", rig.file("").display(), steps.replace("ID", filesystem));
    Cmd::new("sh").args(["-c", &script]).output().unwrap().stdout
}

#[test]
fn the_manuals_repair_refuses_a_mounted_volume_and_mends_an_unmounted_one() {
    isolated(|dir| {
        let rig = Rig::new(dir);
        for (filesystem, mib, refusal, superblock) in
            [("xfs", 300, "Device or resource busy", 0), ("ext4", 160, "is in use", 1024)]
        {
            rig.create(filesystem, filesystem, mib).unwrap();
            let staging = rig.staging(filesystem, &[]);
            rig.engine.stage(&staging).unwrap();
            sh(&format!("cd {}; echo precious > kept; sync -f .", staging.point.display()));

            // No pod has it, and the node's table does not show it. An NFS server's container still has it.
            let ready = dir.join(format!("{filesystem}-served"));
            let serve = Cmd::new("unshare").args(["--mount", "sh", "-c", "touch $0; exec sleep inf"]);
            let server = serve.arg(&ready).spawn().unwrap();
            lab::wait_until("the server", || Ok(ready.exists())).unwrap();
            rig.engine.unstage(&staging.id, &staging.point).unwrap();
            let said = follow_the_manual(&rig, filesystem);
            assert!(said.contains(refusal) && !said.contains("Phase 1") && !said.contains("Pass 1"), "{said}");
            drop(server);
            rig.await_detached(filesystem);

            let image = fs::File::options().write(true).open(rig.file(&format!("{filesystem}.img"))).unwrap();
            image.write_all_at(&[0; 512], superblock).unwrap();
            image.sync_all().unwrap();
            assert!(rig.engine.stage(&staging).is_err());
            rig.await_detached(filesystem);
            let said = follow_the_manual(&rig, filesystem);
            rig.await_detached(filesystem);
            rig.engine.stage(&staging).expect(&said);
            assert_eq!(fs::read_to_string(staging.point.join("kept")).unwrap(), "precious\n");
        }
    });
}
