//! Calls that wait for a client. They go on when one comes, fail after the pause's timeout, and can be interrupted.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::thread::JoinHandleExt,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use lab::Cmd;
use mountwright_front::protocol::{Notice, Request};
use nix::sys::{pthread::pthread_kill, signal::Signal::SIGUSR1};
use rustix::{
    fs::{Mode, mkdirat},
    process::Signal,
};

use crate::{
    client::Manner,
    close, errno, open,
    processes::{Process, has_stopped, isolated, thread_id, waits_in},
    read_uncached,
    rig::Rig,
    wait_until,
};

/// The front lets a signal end only a call that has waited for a second, so that a short pause fails none.
const UNTIL_INTERRUPTIBLE: Duration = Duration::from_millis(1100);

/// A thread that waits in `mkdirat`.
struct Waiter {
    thread: JoinHandle<io::Result<()>>,
    since: Instant,
}

impl Waiter {
    /// Makes `new` in `directory`. The kernel lets only one call at a time change a directory.
    fn start(directory: &Arc<File>) -> Self {
        let directory = directory.clone();
        let (sender, id) = mpsc::channel();
        let thread = thread::spawn(move || {
            sender.send(thread_id()).unwrap();
            Ok(mkdirat(&directory, "new", Mode::RWXU)?)
        });
        let id = id.recv().unwrap();
        wait_until("the call to wait", || waits_in(id, &[libc::SYS_mkdirat]) || thread.is_finished());
        assert!(!thread.is_finished(), "the call did not wait, and gave {:?}", thread.join());
        Self { thread, since: Instant::now() }
    }

    fn interrupt(self) -> io::Result<()> {
        signal_hook::flag::register(libc::SIGUSR1, Arc::default()).unwrap();
        wait_until("the call to have waited long", || self.since.elapsed() > UNTIL_INTERRUPTIBLE);
        pthread_kill(self.thread.as_pthread_t(), SIGUSR1).unwrap();
        self.result()
    }

    fn result(self) -> io::Result<()> {
        wait_until("the call to return", || self.thread.is_finished());
        self.thread.join().unwrap()
    }
}

fn new_directory(rig: &Rig, name: &str) -> Arc<File> {
    fs::create_dir(rig.point.join(name)).unwrap();
    Arc::new(File::open(rig.point.join(name)).unwrap())
}

/// The client stops answering, and the keeper notices.
fn hang(rig: &Rig) {
    rig.client().freeze();
    rig.client().send(&Request::Hung(true));
}

#[test]
fn a_call_fails_after_the_timeout_and_calls_work_again_when_a_client_comes() {
    isolated(|scratch| {
        let mut rig = Rig::new(scratch, Manner::S3fs, 0);
        rig.settings.pause_timeout = 1;
        rig.resume();
        let mut file = open(&rig.point.join("file"));
        file.write_all(b"before, ").unwrap();
        let start = Instant::now();
        rig.crash();
        assert_eq!(errno(fs::create_dir(rig.point.join("new"))), Some(libc::EIO));
        assert!(start.elapsed() >= Duration::from_secs(1), "it failed after {:?}", start.elapsed());
        rig.resume();
        fs::create_dir(rig.point.join("new")).unwrap();
        file.write_all(b"after").unwrap();
        close(file).unwrap();
        rig.await_stored("file", b"before, after");
        rig.assert_nothing_lost();
    });
}

#[test]
fn a_signal_interrupts_a_waiting_call_which_then_has_no_effect() {
    isolated(|scratch| {
        let rig = Rig::serving(scratch, Manner::Bindfs);
        let directory = new_directory(&rig, "directory");
        rig.crash();
        assert_eq!(errno(Waiter::start(&directory).interrupt()), Some(libc::EINTR));
        rig.resume();
        mkdirat(&directory, "new", Mode::RWXU).unwrap();
    });
}

#[test]
fn a_signal_interrupts_a_call_to_a_hung_client() {
    isolated(|scratch| {
        let rig = Rig::serving(scratch, Manner::Bindfs);
        let directory = new_directory(&rig, "directory");
        rig.client().freeze();
        let waiter = Waiter::start(&directory);
        rig.client().send(&Request::Hung(true));
        assert_eq!(errno(waiter.interrupt()), Some(libc::EINTR));
        rig.client().process.signal(Signal::CONT);
        rig.client().send(&Request::Hung(false));
        mkdirat(&directory, "other", Mode::RWXU).unwrap();
    });
}

fn check_kill(stop_serving: fn(&Rig)) {
    isolated(|scratch| {
        let rig = Rig::serving(scratch, Manner::S3fs);
        // The shell has a file with unstored writes, so it must get through a `close` too before it can end.
        let script = r#"exec 3>"$0/file"; echo text >&3; kill -STOP $$; exec 4>"$0/other""#;
        let shell = Cmd::new("sh").args(["-c", script]).arg(&rig.point).spawn().unwrap();
        let process = Process::with_id(shell.id());
        wait_until("the shell to stop", || has_stopped(shell.id()));
        stop_serving(&rig);
        process.signal(Signal::CONT);
        wait_until("the shell to wait", || waits_in(shell.id(), &[libc::SYS_openat]));
        process.signal(Signal::KILL);
        wait_until("the killed shell to end", || process.has_ended());
        rig.crash_and_resume();
        rig.await_stored("file", b"text\n");
    });
}

#[test]
fn a_process_that_waits_for_a_client_can_be_killed() {
    check_kill(Rig::crash);
}

#[test]
fn a_process_that_waits_for_a_hung_client_can_be_killed() {
    check_kill(hang);
}

#[test]
fn one_of_fifty_waiting_calls_can_be_interrupted_and_the_rest_go_on() {
    isolated(|scratch| {
        let rig = Rig::serving(scratch, Manner::Bindfs);
        let directories = Vec::from_iter((0..50).map(|number| new_directory(&rig, &number.to_string())));
        rig.crash();
        let mut waiters = Vec::from_iter(directories.iter().map(Waiter::start));
        assert_eq!(errno(waiters.pop().unwrap().interrupt()), Some(libc::EINTR));
        rig.resume();
        for (number, waiter) in waiters.into_iter().enumerate() {
            waiter.result().unwrap();
            assert!(rig.backend.join(format!("{number}/new")).is_dir());
        }
    });
}

#[test]
fn a_planned_change_stores_open_files_and_holds_calls_until_the_next_client() {
    isolated(|scratch| {
        for manner in Manner::ALL {
            let rig = Rig::serving(scratch, manner);
            let directory = new_directory(&rig, "directory");
            let mut file = open(&rig.point.join("file"));
            file.write_all(b"before, ").unwrap();
            rig.client().send(&Request::Hold);
            rig.client().await_notice("the flush", |notice| *notice == Notice::Flushed);
            if manner != Manner::Rclone {
                assert_eq!(fs::read(rig.backend.join("file")).unwrap(), b"before, ");
            }
            let waiter = Waiter::start(&directory);
            assert!(!rig.client().mount.join("directory/new").exists());
            rig.crash_and_resume();
            waiter.result().unwrap();
            file.write_all(b"after").unwrap();
            assert_eq!(read_uncached(&file).unwrap(), b"before, after");
            close(file).unwrap();
            rig.await_stored("file", b"before, after");
            rig.assert_nothing_lost();
        }
    });
}
