//! The model test: the same random calls on the front and on a plain directory, while one client after another
//! crashes. `FRONT_SEEDS=100..110` runs other seeds. A seed fixes the calls; timing can still move a crash.

use std::{
    env, fs, io,
    ops::Range,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use fastrand::Rng;
use rustix::process::Signal;

use crate::{
    calls::{Call, Outcome, Side},
    choice::Chooser,
    client::Manner,
    comes_true, errno,
    processes::isolated,
    rig::Rig,
    streams::Stream,
    tree::Tree,
    wait_until,
};

/// For each seed, shared among the threads.
const CALLS: u64 = 1200;
/// A run has several times as many. With fewer, the clients are not crashing as planned.
const FEWEST_CRASHES: usize = 15;

fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(text) = env::var("FRONT_SEEDS") else { return usual };
    let (first, end) = text.split_once("..").expect("FRONT_SEEDS is a range, such as 100..110");
    let seeds = first.parse().unwrap()..end.parse().unwrap();
    assert!(!seeds.is_empty(), "FRONT_SEEDS holds no seed");
    seeds
}

/// One thread's calls, in a directory of its own on each side.
struct Caller<'a> {
    rig: &'a Rig,
    name: String,
    chooser: Chooser,
    tested: Side,
    plain: Side,
    stream: Option<Stream>,
}

impl<'a> Caller<'a> {
    fn new(rig: &'a Rig, tested: &Path, name: String, seed: u64) -> Self {
        let [tested, plain] = [tested, &rig.dir.join("plain")].map(|top| {
            fs::create_dir_all(top.join(&name)).unwrap();
            Side::new(&top.join(&name))
        });
        let chooser = Chooser { random: Rng::with_seed(seed), has_links: rig.manner == Manner::Bindfs };
        Self { rig, name, chooser, tested, plain, stream: None }
    }

    /// `crash` kills the client between two calls.
    fn run(mut self, calls: u64, crash: impl Fn()) {
        let mut successes = 0;
        for _ in 0..calls {
            match self.chooser.random.u8(..100) {
                0 => crash(),
                1..10 => self.read_stream(),
                _ => {}
            }
            let call = self.chooser.call(&self.plain);
            if !matches!(self.compare(&call), Outcome::Failed(_)) {
                successes += 1;
            }
        }
        assert!(successes > calls / 2, "only {successes} of {calls} calls succeeded, so they test little");
        while let Some(&file) = self.plain.files.keys().next() {
            self.compare(&Call::Close { file });
        }
    }

    fn compare(&mut self, call: &Call) -> Outcome {
        let expected = self.plain.make(call);
        self.rig.journal.note(format_args!("{} {call:?} -> {expected:?}", self.name));
        let outcome = self.tested.make(call);
        assert!(outcome == expected, "{} {call:?} gave {outcome:?} and not {expected:?}", self.name);
        if let Some(stream) = &mut self.stream {
            stream.observe();
        }
        self.rig.made_progress();
        outcome
    }

    fn read_stream(&mut self) {
        if let Some(stream) = &mut self.stream {
            self.rig.journal.note(format_args!("{} reads a piece of its stream", self.name));
            if !stream.read_piece() {
                self.stream = None;
            }
            return;
        }
        let at = self.chooser.directory_to_list(&self.plain);
        if let Ok(plain) = self.plain.open_directory(&at) {
            self.rig.journal.note(format_args!("{} opens a stream of {at:?}", self.name));
            let tested = self.tested.open_directory(&at);
            let tested = tested.unwrap_or_else(|error| panic!("{} cannot open a stream of {at:?}: {error}", self.name));
            self.stream = Some(Stream::new(tested, plain));
        }
    }
}

/// Returns whether all the threads got through. One thread alone works in the top directory.
fn make_calls(rig: &Rig, tested: &Path, seed: u64, threads: u64, crash: impl Fn() + Sync) -> bool {
    thread::scope(|scope| {
        let crash = &crash;
        let start = |number| {
            let name = if threads == 1 { String::new() } else { format!("thread-{number}") };
            scope.spawn(move || Caller::new(rig, tested, name, seed << 8 | number).run(CALLS / threads, crash))
        };
        let callers = Vec::from_iter((0..threads).map(start));
        callers.into_iter().filter_map(|caller| caller.join().err()).count() == 0
    })
}

/// Starts a client whenever the last has ended, until `stop` is set.
fn keep_starting_clients(rig: &Rig, seed: u64, stop: &AtomicBool) {
    let mut random = Rng::with_seed(seed);
    loop {
        rig.client().await_end();
        // A lost file may not be used for a long time, and the journal should end near the cause.
        assert_eq!(rig.client().status().unwrap_or_default().lost, [], "the files that the front has lost");
        if stop.load(Ordering::SeqCst) {
            return;
        }
        // A short life ends while the front repeats writes. A long one lets even a long recovery finish.
        let longest = random.choice([30, 150, 400, 400, 800, 3000]).unwrap();
        rig.start_client(Some(random.u64(..longest)));
        rig.attach();
    }
}

#[track_caller]
fn assert_same_tree(rig: &Rig, tested: &Path) {
    let expected = Tree::read(&rig.dir.join("plain")).unwrap();
    let differences = Tree::read(tested).unwrap().differences(&expected);
    assert!(differences.is_empty(), "on the mount: {differences:#?}");
}

#[track_caller]
fn await_same_backend(rig: &Rig) {
    let read = |top: &Path| {
        let mut tree = Tree::read(top)?;
        if rig.manner == Manner::Rclone {
            tree.drop_directories();
        }
        io::Result::Ok(tree)
    };
    let expected = read(&rig.dir.join("plain")).unwrap();
    let differences = || read(&rig.backend).map(|tree| tree.differences(&expected));
    let is_same = comes_true(|| differences().is_ok_and(|differences| differences.is_empty()));
    assert!(is_same, "on the backend: {:#?}", differences());
}

fn run_with_crashes(scratch: &Path, manner: Manner, seed: u64, threads: u64) {
    let rig = Rig::new(scratch, manner, seed);
    rig.resume();
    let stop = AtomicBool::new(false);
    thread::scope(|scope| {
        let keeper = scope.spawn(|| keep_starting_clients(&rig, seed, &stop));
        rig.crash();
        let all_agreed = make_calls(&rig, &rig.point, seed, threads, || rig.crash());
        // The last crash comes while files that were just closed wait for their upload.
        stop.store(true, Ordering::SeqCst);
        wait_until("the last client to end", || {
            rig.client().process.signal(Signal::KILL);
            keeper.is_finished()
        });
        assert!(all_agreed);
    });
    rig.resume();
    await_same_backend(&rig);
    assert_same_tree(&rig, &rig.point);
    // Whatever the front still remembers must do no harm when it is repeated.
    rig.crash_and_resume();
    await_same_backend(&rig);
    rig.assert_nothing_lost();
    let crashes = rig.journal.crashes();
    assert!(crashes >= FEWEST_CRASHES, "only {crashes} crashes");
}

fn check(manner: Manner, usual_seeds: Range<u64>, threads: u64) {
    isolated(|scratch| seeds(usual_seeds).for_each(|seed| run_with_crashes(scratch, manner, seed, threads)));
}

/// So a difference in the other tests is the front's.
#[test]
fn a_model_client_that_does_not_crash_is_like_a_plain_directory() {
    isolated(|scratch| {
        for manner in Manner::ALL {
            for seed in seeds(1..2) {
                let rig = Rig::new(scratch, manner, seed);
                let client = rig.start_client(None);
                assert!(make_calls(&rig, &client.mount, seed, 1, || {}));
                assert_same_tree(&rig, &client.mount);
                await_same_backend(&rig);
            }
        }
    });
}

#[test]
fn a_model_clients_crash_leaves_its_request_unanswered_and_its_mount_dead() {
    isolated(|scratch| {
        let rig = Rig::new(scratch, Manner::S3fs, 0);
        let client = rig.start_client(Some(0));
        let mkdir = || errno(fs::create_dir(client.mount.join("new")));
        assert_eq!([mkdir(), mkdir()], [Some(libc::ECONNABORTED), Some(libc::ENOTCONN)]);
    });
}

#[test]
fn crashes_of_a_client_like_bindfs_do_not_show() {
    check(Manner::Bindfs, 1..4, 1);
}

#[test]
fn crashes_of_a_client_like_s3fs_do_not_show() {
    check(Manner::S3fs, 1..4, 1);
}

#[test]
fn crashes_of_a_client_like_rclone_do_not_show() {
    check(Manner::Rclone, 1..4, 1);
}

#[test]
fn crashes_of_a_client_like_bindfs_do_not_show_to_several_threads() {
    check(Manner::Bindfs, 4..5, 4);
}

#[test]
fn crashes_of_a_client_like_s3fs_do_not_show_to_several_threads() {
    check(Manner::S3fs, 4..5, 4);
}

#[test]
fn crashes_of_a_client_like_rclone_do_not_show_to_several_threads() {
    check(Manner::Rclone, 4..5, 4);
}
