//! Transfers between two engines. Each fills the volume `b` from the volume `a` or from its snapshot, and is judged by
//! what a mount of `b` shows.

mod closing;
mod faults;
mod kills;
mod line;
mod pools;
mod snapshots;
mod writer;

use std::{fs, os::unix::net::UnixStream, path::Path, thread};

use api::{
    Bytes,
    local_volume::{Step, Succession, TransferProgress},
};
use mountwright_engine::{Error, Intake, Received, Source, VolumeSpec};

use self::{
    line::Line,
    writer::{AREA, Writer, data_in},
};
use crate::{Rig, copies::finish, id, sh};

/// What `a` has after the writer's area. Only a test that says so changes it.
const BALLAST: Bytes = Bytes::mib(16);
/// From here on, a raw volume has never been written.
const BLANK_MIB: u64 = 24;

/// A node of its own, with a file pool on ext4, XFS or Btrfs.
fn file_node(dir: &Path, name: &str, disk: &str) -> Rig {
    let dir = dir.join(name);
    fs::create_dir(&dir).unwrap();
    Rig::on_disk(&dir, &format!("truncate -s 2G disk.raw; mkfs.{disk} -q"), 512)
}

/// Its disk has old data, which a new volume must not show.
fn thick_node(dir: &Path) -> Rig {
    sh("yes old | dd of=/dev/scratch0 bs=1M seek=1 count=100 iflag=fullblock status=none");
    Rig::on_lvm(&dir.join("thick"), "thick", &["/dev/scratch0"])
}

fn thin_node(dir: &Path) -> Rig {
    Rig::on_lvm(&dir.join("thin"), "vg/thin", &["/dev/scratch1"])
}

/// Writes new bytes, which are not zeros, into a device or into the file `data` of a directory.
fn scribble(path: &str, at_mib: u64, mib: u64) {
    sh(&format!(
        "yes $(date +%s%N) | dd of={} bs=1M seek={at_mib} count={mib} iflag=fullblock conv=notrunc,fsync status=none",
        data_in(path).display()
    ));
}

/// Sums up each file of a directory, or the first `size` bytes of a device.
fn contents(path: &str, size: Bytes) -> String {
    if Path::new(path).is_dir() {
        sh(&format!("cd {path}; find . -type f | sort | xargs cksum"))
    } else {
        sh(&format!("head -c {} {path} | cksum", size.0))
    }
}

struct Move<'a> {
    from: &'a Rig,
    to: &'a Rig,
    filesystem: &'a str,
    /// That of `a`.
    size: Bytes,
    /// Where `a` is staged.
    path: String,
    source: Source,
    spec: VolumeSpec,
    intake: Intake,
}

impl<'a> Move<'a> {
    /// LVM rounds these sizes up, and a file pool does not.
    fn new(from: &'a Rig, to: &'a Rig, filesystem: &'a str) -> Self {
        Self::of_size(from, to, filesystem, if filesystem == "xfs" { 301 } else { 41 })
    }

    fn of_size(from: &'a Rig, to: &'a Rig, filesystem: &'a str, mib: u64) -> Self {
        Self::with_ballast(from, to, filesystem, mib, BALLAST)
    }

    /// Makes and stages `a`.
    fn with_ballast(from: &'a Rig, to: &'a Rig, filesystem: &'a str, mib: u64, ballast: Bytes) -> Self {
        finish(|| from.create("a", filesystem, mib)).unwrap();
        let size = from.engine.check(&id("a"), &from.spec(filesystem, mib)).unwrap();
        let path = from.mount("a", filesystem);
        scribble(&path, AREA >> 20, ballast.0 >> 20);
        Self {
            from,
            to,
            filesystem,
            size,
            path,
            source: from.source(id("a"), filesystem),
            spec: VolumeSpec { standby: true, size, ..to.spec(filesystem, mib) },
            intake: Intake { source: "a".into(), socket: to.dir.join("source"), bytes_per_second: None },
        }
    }

    fn receive(&self) -> Result<Received, Error> {
        self.to.engine.receive(&id("b"), "first", &self.spec, &self.to.pool, &self.intake)
    }

    /// Has the sender serve one call of a receiver.
    fn serve<T>(&self, line: Line, receive: impl FnOnce() -> T) -> T {
        let (near, far) = UnixStream::pair().unwrap();
        thread::scope(|scope| {
            // The receiver hears of a failure.
            scope.spawn(|| self.from.engine.send(far, &self.source, &id("b")));
            line.carry(&self.intake.socket, near, receive)
        })
    }

    fn slice_over(&self, line: Line) -> Result<Received, Error> {
        finish(|| self.serve(line, || self.receive()))
    }

    /// Takes slices until `is_reached`, or until the volume is whole.
    #[track_caller]
    fn run_until(&self, is_reached: impl Fn(TransferProgress) -> bool) -> Result<Received, Error> {
        let slice = || match self.slice_over(Line::default()) {
            Ok(Received::Underway(progress, _)) if !is_reached(progress) => Ok(None),
            outcome => Ok(Some(outcome)),
        };
        lab::wait_for("the transfer to get further", slice).unwrap()
    }

    /// Goes on to the end of this pass, which is not the last.
    #[track_caller]
    fn pass(&self, number: u32) -> TransferProgress {
        match self.run_until(|progress| progress.pass >= number && progress.done == progress.total).unwrap() {
            Received::Underway(progress, _) => progress,
            Received::Whole(_) => panic!("the copy is whole while its source is in use"),
        }
    }

    /// Returns whether `a` is closed and unused.
    fn order(&self, step: Step) -> bool {
        let succession = Some(Succession { successor: "b".into(), step });
        let spec = VolumeSpec { succession, ..self.from.spec(self.filesystem, self.size.0 >> 20) };
        self.from.engine.follow_succession(&id("a"), &spec).unwrap()
    }

    /// Closes and unstages `a`, and returns what it has.
    fn stop(&self) -> String {
        assert!(!self.order(Step::Close));
        let last = contents(&self.path, self.size);
        self.from.unmount("a");
        lab::wait_until("the volume to be unused", || Ok(self.order(Step::Close))).unwrap();
        last
    }

    fn reopen(&self) {
        self.order(Step::CallOff);
        self.from.mount("a", self.filesystem);
    }

    /// Takes the slices that are left, and judges `b`. Returns the progress of the last pass.
    #[track_caller]
    fn complete(&self, expected: &str) -> TransferProgress {
        let Received::Whole(progress) = self.run_until(|_| false).unwrap() else { unreachable!() };
        self.assert_target(expected);
        progress.unwrap_or_default()
    }

    #[track_caller]
    fn assert_target(&self, expected: &str) {
        if self.filesystem != "none" {
            let (outcome, output) =
                finish(|| self.to.engine.fsck(&id("b"), &self.spec, api::fsck::Mode::Check)).unwrap();
            assert!(outcome.is_sound(), "{output}");
        }
        let path = self.to.mount("b", self.filesystem);
        assert_eq!(contents(&path, self.size), expected, "{} to {}", self.from.pool.location, self.to.pool.location);
        if self.filesystem == "none" {
            let size = self.to.engine.check(&id("b"), &self.spec).unwrap();
            crate::growth::assert_zeros(&path, self.size.0 >> 20, (size - self.size).0 >> 20);
        }
        self.to.unmount("b");
    }

    fn undo(&self) {
        finish(|| self.to.engine.undo_create(&id("b"), "first", &self.to.pool.location)).unwrap();
    }

    /// Erases both volumes, after which no storage, view, note or device may be left.
    #[track_caller]
    fn clean_up(self) {
        assert!(!self.from.engine.tidy_trackers(|_| false).unwrap());
        self.from.unmount("a");
        self.from.erase(&id("a"));
        self.to.erase(&id("b"));
        self.from.assert_nothing_left(&self.from.pool);
        self.to.assert_nothing_left(&self.to.pool);
    }
}

/// A whole move beside a writer. `is_tracked` says whether the source's pool must know which blocks change.
fn a_busy_volume_moves(from: &Rig, to: &Rig, filesystem: &str, is_tracked: bool) {
    let moving = Move::new(from, to, filesystem);
    let writer = Writer::start(&moving.path);
    assert_eq!(moving.pass(1).tracked, is_tracked);
    writer.await_writes();
    moving.run_until(|progress| progress.caught_up).unwrap();
    writer.await_writes();
    drop(writer);
    let last = moving.complete(&moving.stop());
    assert_eq!((last.tracked, last.total < BALLAST), (is_tracked, is_tracked), "{filesystem}: {last:?}");
    moving.clean_up();
}
