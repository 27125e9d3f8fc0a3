//! The one gateway to other programs: no shell, a deadline for all but daemons, and errors that carry the
//! program's own words. It is a thin layer on `std::process`, which has no deadline. It needs no async runtime,
//! and dropping a child does not wait for it, because one that is stuck on a dead disk does not die.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, BufRead, BufReader, PipeReader, Read, Seek, Write},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    path::Path,
    process::{Child, ChildStdin, Command, ExitStatus, Stdio},
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{MemfdFlags, memfd_create},
    io::Errno,
    process::{Pid, PidfdFlags, pidfd_open},
};

use crate::{Context, Result, sys};

/// The path by which a program opens the file given to [`run`]. Unlike a path on disk, it cannot
/// come to mean another file, even if the program outlives us.
pub const GIVEN_FILE: &str = "/proc/self/fd/0";

/// A repair can print a line for each of millions of files. Its summary comes last.
const KEPT_OUTPUT: usize = 8 << 10;

type Environment<'a> = &'a [(&'a str, &'a Path)];

/// Runs `program` to its end and returns its standard output.
pub fn run(program: &str, args: &[&str], given: Option<&File>, deadline: Duration) -> Result<String> {
    run_with(program, args, &[], given, deadline)
}

pub(crate) fn run_with(
    program: &str,
    args: &[&str],
    environment: Environment<'_>,
    given: Option<&File>,
    deadline: Duration,
) -> Result<String> {
    let run = || {
        let mut stdout = capture()?;
        let mut stderr = capture()?;
        let stdin = given.map(File::try_clone).transpose()?.map_or_else(Stdio::null, Stdio::from);
        let mut command = command(program, environment);
        let mut process =
            Process::start(command.args(args).stdin(stdin).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?))?;
        ensure_success(process.wait(Instant::now() + deadline)?, &mut stderr)?;
        take_text(&mut stdout)
    };
    run().context(|| format!("run {program}"))
}

/// Runs a program that only reads `given` and may print much, and calls `take` with each line as it comes.
pub(crate) fn read_lines(
    program: &str,
    args: &[&str],
    given: &File,
    deadline: Duration,
    mut take: impl FnMut(&str),
) -> Result<()> {
    let mut run = || {
        let (output, childs_end) = io::pipe()?;
        let mut stderr = capture()?;
        let mut process = Process::start(
            command(program, &[]).args(args).stdin(given.try_clone()?).stdout(childs_end).stderr(stderr.try_clone()?),
        )?;
        let end = Instant::now() + deadline;
        for line in BufReader::new(Answer { pipe: &output, deadline: end }).split(b'\n') {
            take(&String::from_utf8_lossy(&line?));
        }
        ensure_success(process.wait(end)?, &mut stderr)
    };
    run().context(|| format!("read what {program} prints"))
}

fn ensure_success(status: ExitStatus, stderr: &mut File) -> io::Result<()> {
    if status.success() { Ok(()) } else { Err(io::Error::other(format!("{} ({status})", take_words(stderr)?))) }
}

/// Starts a program of ours that is to outlive us. It gets `given` as its standard input and one end of a socket
/// as its standard output. The caller gets the other end.
pub(crate) fn start_companion(program: &Path, args: &[&str], given: &File) -> io::Result<(Process, UnixStream)> {
    let (socket, childs_end) = UnixStream::pair()?;
    #[expect(clippy::disallowed_methods, reason = "this is the gateway")]
    let mut command = Command::new(program);
    // A terminal's signals go to a whole process group.
    command.args(args).stdin(given.try_clone()?).stdout(OwnedFd::from(childs_end)).process_group(0);
    Ok((Process::start(&mut command)?, socket))
}

/// Runs a program whose exit code is a result. Returns that code, unless a signal ended the program, and the
/// end of all that it printed. `input` is a regular file, which the program can also open as /proc/self/fd/0.
pub(crate) fn run_to_its_end(
    program: &str,
    args: &[&str],
    environment: Environment<'_>,
    input: &str,
    deadline: Duration,
) -> Result<(Option<i32>, String)> {
    let run = || {
        let (mut output, childs_end) = io::pipe()?;
        let file = text_file(input)?;
        let mut process = Process::start(
            command(program, environment).args(args).stdin(file).stdout(childs_end.try_clone()?).stderr(childs_end),
        )?;
        let end = Instant::now() + deadline;
        let mut kept = Vec::new();
        let mut chunk = [0; KEPT_OUTPUT];
        loop {
            await_readable(&output, end)?;
            let count = output.read(&mut chunk)?;
            if count == 0 {
                break;
            }
            kept.extend(&chunk[..count]);
            kept.drain(..kept.len().saturating_sub(KEPT_OUTPUT));
        }
        io::Result::Ok((process.wait(end)?.code(), String::from_utf8_lossy(&kept).into_owned()))
    };
    run().context(|| format!("run {program}"))
}

/// Runs a program that has deadlines of its own, and calls `take` with each line that it prints, or with an empty one
/// after a second of silence. If that returns false, the program is killed. Returns its exit code and its errors.
pub(crate) fn follow(
    program: &str,
    args: &[&str],
    environment: Environment<'_>,
    mut take: impl FnMut(&str) -> bool,
) -> Result<(Option<i32>, String)> {
    const SILENCE: Duration = Duration::from_secs(1);
    let mut run = || {
        let (mut output, childs_end) = io::pipe()?;
        let mut stderr = capture()?;
        let mut process = Process::start(
            command(program, environment)
                .args(args)
                .stdin(Stdio::null())
                .stdout(childs_end)
                .stderr(stderr.try_clone()?),
        )?;
        let mut unread = Vec::new();
        let mut chunk = [0; KEPT_OUTPUT];
        loop {
            if await_readable(&output, Instant::now() + SILENCE).is_ok() {
                match output.read(&mut chunk)? {
                    0 => break,
                    count => unread.extend(&chunk[..count]),
                }
            }
            let is_end = |byte: &u8| b"\r\n".contains(byte);
            let whole = Vec::from_iter(unread.drain(..unread.iter().rposition(is_end).map_or(0, |last| last + 1)));
            if !whole.split(is_end).all(|line| take(&String::from_utf8_lossy(line))) {
                return Ok((None, "it was called off".into()));
            }
        }
        let code = process.child().wait()?.code();
        io::Result::Ok((code, take_text(&mut stderr)?))
    };
    run().context(|| format!("run {program}"))
}

/// Runs a program that talks on `connection`, until it ends. Its errors are printed with ours.
pub(crate) fn serve(program: &str, args: &[&str], connection: OwnedFd) -> io::Result<()> {
    let mut process =
        Process::start(command(program, &[]).args(args).stdin(connection.try_clone()?).stdout(connection))?;
    process.child().wait().map(drop)
}

/// Starts a program that runs for as long as it likes, and returns its id and all that it prints.
/// The caller must reap it, as the first process of a container does.
pub fn start_daemon(words: &[String], variables: &BTreeMap<String, Option<String>>) -> io::Result<(u32, PipeReader)> {
    let (program, args) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let (output, childs_end) = io::pipe()?;
    #[expect(clippy::disallowed_methods, reason = "this is the gateway")]
    let mut command = Command::new(program);
    for (name, value) in variables {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    let child = command.args(args).stdin(Stdio::null()).stdout(childs_end.try_clone()?).stderr(childs_end).spawn()?;
    Ok((child.id(), output))
}

/// A program that stays, and answers each line on a descriptor apart from its other output.
pub(crate) struct Dialogue {
    process: Process,
    questions: ChildStdin,
    answers: PipeReader,
    errors: File,
}

/// Reads an answer, until a deadline.
pub(crate) struct Answer<'a> {
    pipe: &'a PipeReader,
    deadline: Instant,
}

impl Dialogue {
    /// The program finds the descriptor's number in the variable `answers_to`.
    pub(crate) fn start(program: &str, environment: Environment<'_>, answers_to: &str) -> io::Result<Self> {
        let (answers, childs_end) = io::pipe()?;
        let errors = capture()?;
        let mut command = command(program, environment);
        command.env(answers_to, childs_end.as_raw_fd().to_string());
        sys::pass_descriptor(&mut command, childs_end.as_fd());
        let mut process =
            Process::start(command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(errors.try_clone()?))?;
        let questions = process.child().stdin.take().ok_or(io::ErrorKind::BrokenPipe)?;
        Ok(Self { process, questions, answers, errors })
    }

    pub(crate) fn id(&mut self) -> u32 {
        self.process.id()
    }

    pub(crate) fn is_running(&mut self) -> bool {
        matches!(self.process.child().try_wait(), Ok(None))
    }

    pub(crate) fn say(&mut self, line: &str, deadline: Duration) -> io::Result<Answer<'_>> {
        self.questions.write_all(format!("{line}\n").as_bytes())?;
        Ok(Answer { pipe: &self.answers, deadline: Instant::now() + deadline })
    }

    /// What the program has written to its standard error since the last call.
    pub(crate) fn take_errors(&mut self) -> io::Result<String> {
        take_words(&mut self.errors)
    }
}

impl Read for Answer<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        await_readable(self.pipe, self.deadline)?;
        self.pipe.read(buffer)
    }
}

pub(crate) fn command(program: &str, environment: Environment<'_>) -> Command {
    #[expect(clippy::disallowed_methods, reason = "this is the gateway")]
    let mut command = Command::new(program);
    command.env("LC_ALL", "C").envs(environment.iter().copied());
    command
}

/// A child that is killed when it is dropped. It is `None` only while it is being dropped.
pub(crate) struct Process(Option<Child>);

impl Process {
    pub(crate) fn start(command: &mut Command) -> io::Result<Self> {
        command.spawn().map(|child| Self(Some(child)))
    }

    pub(crate) fn id(&mut self) -> u32 {
        self.child().id()
    }

    /// Kills it and waits, so that it holds nothing open any more.
    pub(crate) fn end_within(&mut self, deadline: Duration) -> io::Result<ExitStatus> {
        self.child().kill()?;
        self.wait(Instant::now() + deadline)
    }

    pub(crate) fn child(&mut self) -> &mut Child {
        self.0.as_mut().expect("only dropping takes the child")
    }

    pub(crate) fn wait(&mut self, end: Instant) -> io::Result<ExitStatus> {
        await_readable(pidfd_open(Pid::from_child(self.child()), PidfdFlags::empty())?, end)?;
        self.child().wait()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take()
            && !matches!(child.try_wait(), Ok(Some(_)))
        {
            let _ = child.kill();
            // A child that is stuck on a dead disk does not die, so do not wait for it here.
            std::thread::spawn(move || child.wait());
        }
    }
}

fn await_readable(fd: impl AsFd, end: Instant) -> io::Result<()> {
    loop {
        let left = Timespec::try_from(end.saturating_duration_since(Instant::now())).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&left)) {
            Ok(0) => return Err(io::Error::new(io::ErrorKind::TimedOut, "it did not finish in time")),
            Ok(_) => return Ok(()),
            Err(Errno::INTR) => {}
            Err(other) => return Err(other.into()),
        }
    }
}

/// Files in memory, unlike pipes, never fill up and need no thread to drain them.
fn capture() -> io::Result<File> {
    Ok(memfd_create("output", MemfdFlags::CLOEXEC)?.into())
}

/// A file in memory, as a program's input.
pub fn text_file(text: &str) -> io::Result<File> {
    let file = capture()?;
    std::os::unix::fs::FileExt::write_all_at(&file, text.as_bytes(), 0).map(|()| file)
}

/// Returns what the file holds, and empties it.
fn take_text(file: &mut File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    file.set_len(0)?;
    file.rewind()?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// The same on one line, for a message.
fn take_words(file: &mut File) -> io::Result<String> {
    Ok(take_text(file)?.split_whitespace().collect::<Vec<_>>().join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;

    const AMPLE: Duration = Duration::from_secs(60);

    #[test]
    fn arguments_reach_the_program_as_they_are() {
        assert_eq!(run("echo", &["$HOME;", "*"], None, AMPLE).unwrap(), "$HOME; *\n");
    }

    #[test]
    fn output_larger_than_a_pipe_does_not_block() {
        assert_eq!(run("seq", &["100000"], None, AMPLE).unwrap().lines().count(), 100_000);
    }

    #[test]
    fn a_failure_carries_the_programs_words() {
        let error = run("cat", &["/no/such"], None, AMPLE).unwrap_err().to_string();
        assert_eq!(error, "cannot run cat: cat: /no/such: No such file or directory (exit status: 1)");
    }

    #[test]
    fn a_program_that_never_ends_meets_its_deadline() {
        let error = run("sleep", &["inf"], None, Duration::from_millis(10)).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
    }
}
