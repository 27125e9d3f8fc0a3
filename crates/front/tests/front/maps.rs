//! A shared memory map across crashes. Its pages are read and written by the kernel, at times of its own choosing.
//! This is the only module of the tests with unsafe code.

#![allow(unsafe_code, reason = "there is no safe way to map a file")]

use std::{
    fs::{self, File},
    ptr, slice,
};

use rustix::mm::{MapFlags, MsyncFlags, ProtFlags, mmap, msync, munmap};

use crate::{client::Manner, close, open, processes::isolated, random_bytes, rig::Rig};

/// Far more than the kernel reads ahead, so that some pages are first read after the crash.
const SIZE: usize = 1 << 20;

struct Map(*mut u8);

impl Map {
    fn new(file: &File) -> Self {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: The kernel chooses the address, so the map replaces no other memory.
        Self(unsafe { mmap(ptr::null_mut(), SIZE, protection, MapFlags::SHARED, file, 0) }.unwrap().cast())
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: The map has this size and lasts as long as `self`, and nothing else changes the file.
        unsafe { slice::from_raw_parts_mut(self.0, SIZE) }
    }

    fn sync(&self) {
        // SAFETY: This is the whole map.
        unsafe { msync(self.0.cast(), SIZE, MsyncFlags::SYNC) }.unwrap();
    }
}

impl Drop for Map {
    fn drop(&mut self) {
        // SAFETY: This is the whole map, and no borrow of it outlives `self`.
        unsafe { munmap(self.0.cast(), SIZE) }.unwrap();
    }
}

#[test]
fn a_shared_map_survives_crashes() {
    isolated(|scratch| {
        for manner in Manner::ALL {
            let rig = Rig::serving(scratch, manner);
            let mut expected = random_bytes(1, SIZE);
            fs::write(rig.backend.join("file"), &expected).unwrap();
            let file = open(&rig.point.join("file"));
            let mut map = Map::new(&file);
            close(file).unwrap();
            let mut write = |map: &mut Map, offset: usize, text: &[u8]| {
                map.bytes()[offset..offset + text.len()].copy_from_slice(text);
                expected[offset..offset + text.len()].copy_from_slice(text);
            };

            write(&mut map, 0, b"synced before the crash");
            map.sync();
            write(&mut map, 10_000, b"only in memory at the crash");
            rig.crash_and_resume();
            write(&mut map, SIZE - 100, b"in a page that is first read after the crash");
            map.sync();
            rig.crash_and_resume();
            write(&mut map, SIZE / 2, b"written back when the map ends");
            assert!(map.bytes() == expected);
            drop(map);
            rig.await_stored("file", &expected);
            rig.assert_nothing_lost();
        }
    });
}
