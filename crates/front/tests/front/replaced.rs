//! Someone else changes the backend during a pause. An open file must then fail, and never show a mix of old and
//! new bytes or write over the other's.

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, symlink},
    path::Path,
};

use api::node_remotes::Loss;
use rustix::fs::{Mode, OFlags, openat};

use crate::{client::Manner, close, errno, open, processes::isolated, read_uncached, rig::Rig};

const STALE: Option<i32> = Some(libc::ESTALE);
const OLD: &[u8] = b"the first bytes";
const LONGER: &[u8] = b"other bytes, and more of them";
const AS_LONG: &[u8] = b"the other bytes";

/// The new file has the old one's mtime, and on most filesystems it gets its inode number too.
fn replace(path: &Path, bytes: &[u8]) {
    let mtime = fs::metadata(path).unwrap().modified().unwrap();
    fs::remove_file(path).unwrap();
    fs::write(path, bytes).unwrap();
    open(path).set_modified(mtime).unwrap();
}

fn open_old_file(rig: &Rig) -> File {
    fs::write(rig.backend.join("file"), OLD).unwrap();
    let file = open(&rig.point.join("file"));
    assert_eq!(read_uncached(&file).unwrap(), OLD);
    file
}

fn check_reader(new: &[u8]) {
    isolated(|scratch| {
        for manner in Manner::ALL {
            let rig = Rig::serving(scratch, manner);
            let file = open_old_file(&rig);
            rig.crash();
            replace(&rig.backend.join("file"), new);
            rig.resume();
            assert_eq!(errno(read_uncached(&file)), STALE);
            assert_eq!(fs::read(rig.point.join("file")).unwrap(), new);
            assert_eq!(errno(read_uncached(&file)), STALE);
            assert_eq!(errno(file.write_at(b"late", 0)), STALE);
            assert_eq!(fs::read(rig.backend.join("file")).unwrap(), new);
        }
    });
}

#[test]
fn a_replaced_file_is_stale_and_a_new_open_reads_the_new_one() {
    check_reader(LONGER);
}

#[test]
fn a_replaced_file_is_stale_even_with_the_same_size_and_mtime() {
    check_reader(AS_LONG);
}

fn assert_writes_are_lost(rig: &Rig, file: File, theirs: &[u8]) {
    assert_eq!(errno(file.write_at(b"late", 0)), STALE);
    assert_eq!(errno(file.sync_all()), STALE);
    assert_eq!(errno(close(file)), STALE);
    rig.await_loss("file", Loss::Replaced);
    assert_eq!(fs::read(rig.point.join("file")).unwrap(), theirs);
    // A draft in the client would have shown in that read, so no upload is still to come.
    assert_eq!(fs::read(rig.backend.join("file")).unwrap(), theirs);
}

#[test]
fn unstored_writes_to_a_replaced_file_fail_it_and_leave_the_others_bytes() {
    isolated(|scratch| {
        for manner in [Manner::S3fs, Manner::Rclone] {
            for theirs in [LONGER, AS_LONG] {
                let rig = Rig::serving(scratch, manner);
                let file = open_old_file(&rig);
                file.write_all_at(b"our", 0).unwrap();
                rig.crash();
                replace(&rig.backend.join("file"), theirs);
                rig.resume();
                assert_writes_are_lost(&rig, file, theirs);
            }
        }
    });
}

#[test]
fn a_new_file_that_was_never_stored_does_not_overwrite_anothers_of_that_name() {
    isolated(|scratch| {
        for manner in [Manner::S3fs, Manner::Rclone] {
            let rig = Rig::serving(scratch, manner);
            let file = open(&rig.point.join("file"));
            file.write_all_at(OLD, 0).unwrap();
            rig.crash();
            fs::write(rig.backend.join("file"), LONGER).unwrap();
            rig.resume();
            assert_writes_are_lost(&rig, file, LONGER);
        }
    });
}

#[test]
fn a_directory_that_became_a_symlink_is_not_followed() {
    isolated(|scratch| {
        for is_outside in [true, false] {
            let rig = Rig::serving(scratch, Manner::Bindfs);
            fs::create_dir(rig.point.join("directory")).unwrap();
            fs::write(rig.point.join("directory/file"), OLD).unwrap();
            let directory = File::open(rig.point.join("directory")).unwrap();
            let file = open(&rig.point.join("directory/file"));
            rig.crash();
            // The link leads to the very same file, so only a refusal to follow it keeps the front away.
            let moved = if is_outside { rig.dir.join("moved") } else { rig.backend.join("moved") };
            let target = if is_outside { moved.as_path() } else { Path::new("moved") };
            fs::rename(rig.backend.join("directory"), &moved).unwrap();
            symlink(target, rig.backend.join("directory")).unwrap();
            rig.resume();
            assert_eq!(errno(file.write_at(b"late", 0)), STALE);
            assert!(openat(&directory, "new", OFlags::CREATE | OFlags::WRONLY, Mode::RUSR).is_err());
            assert_eq!(fs::read(moved.join("file")).unwrap(), OLD);
            assert_eq!(fs::read_dir(&moved).unwrap().count(), 1);
        }
    });
}
