//! One large file and many small ones, through the bare client and through the front. The two take turns on one
//! backend, and each reads what the other has written. So no cache of a mount or a client has what it reads.

use std::{
    fs,
    io::{Read, Write},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use rustix::fs::OFlags;

use super::{Client, Mounted};
use crate::bench::median;

const RUNS: usize = 5;
/// The most that a call reads or writes.
const CHUNK: usize = 1 << 20;
const POLL: Duration = Duration::from_millis(2);
const PATIENCE: Duration = Duration::from_secs(600);

/// Files of one size, named by their numbers in one directory.
#[derive(Clone, Copy)]
pub(super) struct Files {
    pub(super) count: usize,
    size: usize,
    title: &'static str,
}

const LARGE: Files = Files { count: 1, size: 1 << 30, title: "1 GiB" };
pub(super) const SMALL: Files = Files { count: 1000, size: 4096, title: "1,000 files of 4 KiB" };

/// Of one mount, in seconds.
#[derive(Default)]
struct Samples {
    closed: Vec<f64>,
    stored: Vec<f64>,
    read: Vec<f64>,
}

pub(super) fn print_head() {
    println!("| Client | Files | Until | Bare | `Keep` | Its speed, of the bare client's |\n|---|---|---|---|---|---|");
}

pub(super) fn compare(client: Client, bare: &Mounted, kept: &Mounted) -> Result<()> {
    let mounts = [bare, kept];
    for files in [LARGE, SMALL] {
        let mut samples: [Samples; 2] = Default::default();
        for run in 0..RUNS {
            // They also take turns at going first.
            for writer in [run % 2, 1 - run % 2] {
                let reader = 1 - writer;
                let directory = format!("{}-{run}-{writer}", files.count);
                let began = Instant::now();
                files.write(mounts[writer], &directory)?;
                samples[writer].closed.push(began.elapsed().as_secs_f64());
                files.await_stored(client, &directory)?;
                samples[writer].stored.push(began.elapsed().as_secs_f64());

                mounts[reader].await_entry(&directory)?;
                let began = Instant::now();
                files.read(mounts[reader], &directory)?;
                samples[reader].read.push(began.elapsed().as_secs_f64());
                // The disk would be busy with a large file during the next run.
                if files.size > CHUNK {
                    fs::remove_file(mounts[writer].path.join(&directory).join("0"))?;
                }
            }
        }
        let [bare, kept] = samples;
        let print = |until: &str, bare: Vec<f64>, kept: Vec<f64>| {
            let [bare, kept] = [bare, kept].map(median);
            println!(
                "| {} | {} | {until} | {bare:.3} s | {kept:.3} s | {:.2} |",
                client.program(),
                files.title,
                bare / kept
            );
        };
        print("Written and closed", bare.closed, kept.closed);
        if let Client::Rclone(..) = client {
            print("On the backend", bare.stored, kept.stored);
        }
        print("Read cold", bare.read, kept.read);
    }
    Ok(())
}

impl Files {
    pub(super) fn write(self, mounted: &Mounted, directory: &str) -> Result<()> {
        let chunk = vec![b'x'; self.size.min(CHUNK)];
        fs::create_dir(mounted.path.join(directory))?;
        for number in 0..self.count {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC;
            let mut file = mounted.open(&format!("{directory}/{number}"), flags)?;
            (0..self.size / chunk.len()).try_for_each(|_| file.write_all(&chunk))?;
        }
        Ok(())
    }

    /// MinIO writes `xl.meta` when an object is whole. Asking its client would take the processors from the upload.
    pub(super) fn await_stored(self, client: Client, directory: &str) -> Result<()> {
        let Client::Rclone(_, objects) = client else { return Ok(()) };
        let began = Instant::now();
        for number in 0..self.count {
            while !objects.join(format!("{directory}/{number}/xl.meta")).exists() {
                ensure!(began.elapsed() < PATIENCE, "{directory}/{number} was not uploaded");
                std::thread::sleep(POLL);
            }
        }
        Ok(())
    }

    fn read(self, mounted: &Mounted, directory: &str) -> Result<()> {
        let mut chunk = vec![0; CHUNK];
        for number in 0..self.count {
            let mut file = mounted.open(&format!("{directory}/{number}"), OFlags::RDONLY)?;
            let mut size = 0;
            while let length @ 1.. = file.read(&mut chunk)? {
                size += length;
            }
            ensure!(size == self.size, "{directory}/{number} has {size} bytes on {}", mounted.name);
        }
        Ok(())
    }
}
