//! A file with more writes than the front may remember. It survives a crash only if the client can store it while
//! it is open.

use std::{fs::File, io::Write, path::Path};

use api::node_remotes::Loss;

use crate::{client::Manner, close, open, processes::isolated, random_bytes, read_uncached, rig::Rig};

const LIMIT: usize = 1 << 20;

fn rig_with_limit(scratch: &Path, manner: Manner) -> Rig {
    let mut rig = Rig::new(scratch, manner, 0);
    rig.settings.most_remembered = LIMIT as u64;
    rig.resume();
    rig
}

fn write_past_the_limit(mut file: &File) -> Vec<u8> {
    let bytes = random_bytes(1, 3 * LIMIT + LIMIT / 2);
    for piece in bytes.chunks(LIMIT / 16) {
        file.write_all(piece).unwrap();
    }
    bytes
}

#[test]
fn past_the_limit_a_file_is_stored_and_survives() {
    isolated(|scratch| {
        let rig = rig_with_limit(scratch, Manner::S3fs);
        let file = open(&rig.point.join("large"));
        let bytes = write_past_the_limit(&file);
        let stored = rig.backend.join("large").metadata().unwrap().len() as usize;
        assert!(bytes.len() - stored <= LIMIT, "only {stored} bytes are stored");
        rig.crash_and_resume();
        assert!(read_uncached(&file).unwrap() == bytes);
        close(file).unwrap();
        rig.await_stored("large", &bytes);
        rig.assert_nothing_lost();
    });
}

#[test]
fn past_the_limit_a_file_that_cannot_be_stored_fails_and_a_small_one_survives() {
    isolated(|scratch| {
        let rig = rig_with_limit(scratch, Manner::Rclone);
        let mut small = open(&rig.point.join("small"));
        let mut large = open(&rig.point.join("large"));
        small.write_all(b"before, ").unwrap();
        write_past_the_limit(&large);
        small.write_all(b"beside, ").unwrap();
        rig.crash_and_resume();
        assert!(large.write_all(b"more").is_err());
        assert!(close(large).is_err());
        rig.await_loss("large", Loss::TooLarge);
        small.write_all(b"after").unwrap();
        close(small).unwrap();
        rig.await_stored("small", b"before, beside, after");
    });
}

#[test]
fn past_the_limit_a_file_is_still_stored_if_nothing_crashes() {
    isolated(|scratch| {
        let rig = rig_with_limit(scratch, Manner::Rclone);
        let file = open(&rig.point.join("large"));
        let bytes = write_past_the_limit(&file);
        close(file).unwrap();
        rig.await_stored("large", &bytes);
        rig.assert_nothing_lost();
    });
}
