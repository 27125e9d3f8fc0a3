//! The one gateway to other programs: no shell, always a deadline, and errors that carry the
//! program's own words.

use std::{
    fs::File,
    io::{self, Read, Seek},
    process::{Child, Command, ExitStatus, Stdio},
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{MemfdFlags, memfd_create},
    io::Errno,
    process::{Pid, PidfdFlags, pidfd_open},
};

use crate::{Context, Result};

/// The path by which a program opens the file given to [`run`]. Unlike a path on disk, it cannot
/// come to mean another file, even if the program outlives us.
pub const GIVEN_FILE: &str = "/proc/self/fd/0";

/// Runs `program` to its end and returns its standard output.
pub fn run(program: &str, args: &[&str], given: Option<&File>, deadline: Duration) -> Result<String> {
    try_run(program, args, given, deadline).context(|| format!("run {program}"))
}

fn try_run(program: &str, args: &[&str], given: Option<&File>, deadline: Duration) -> io::Result<String> {
    // Files in memory, unlike pipes, never fill up and need no thread to drain them.
    let capture = || memfd_create(program, MemfdFlags::CLOEXEC).map(File::from);
    let (stdout, stderr) = (capture()?, capture()?);
    #[expect(clippy::disallowed_methods, reason = "this is the gateway")]
    let mut child = Command::new(program)
        .args(args)
        .env("LC_ALL", "C")
        .stdin(given.map(File::try_clone).transpose()?.map_or_else(Stdio::null, Stdio::from))
        .stdout(stdout.try_clone()?)
        .stderr(stderr.try_clone()?)
        .spawn()?;

    let status = wait(&mut child, deadline).inspect_err(|_| abandon(child))?;
    if status.success() {
        return text_of(stdout);
    }
    let words = text_of(stderr)?.split_whitespace().collect::<Vec<_>>().join(" ");
    Err(io::Error::other(format!("{words} ({status})")))
}

fn wait(child: &mut Child, deadline: Duration) -> io::Result<ExitStatus> {
    let process = pidfd_open(Pid::from_child(child), PidfdFlags::empty())?;
    let end = Instant::now() + deadline;
    loop {
        let left = Timespec::try_from(end.saturating_duration_since(Instant::now())).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&left)) {
            Ok(0) => {
                return Err(io::Error::new(io::ErrorKind::TimedOut, format!("it did not finish in {deadline:?}")));
            }
            Ok(_) => return child.wait(),
            Err(Errno::INTR) => {}
            Err(other) => return Err(other.into()),
        }
    }
}

/// Kills the child without waiting for it: one that is stuck on a dead disk does not die.
fn abandon(mut child: Child) {
    let _ = child.kill();
    std::thread::spawn(move || child.wait());
}

fn text_of(mut file: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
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
