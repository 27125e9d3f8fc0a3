//! The one gateway through which the lab starts processes. A command that runs to its end has a
//! deadline, and its error carries its stderr. Output goes to unnamed files, not to pipes, so a
//! grandchild that outlives the command cannot block the caller.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{PipeReader, Seek, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{self, ChildStdin, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, PidfdFlags, Signal};

use crate::{process::exits_within, tools};

/// Longer than the five minutes after which `helm --wait` gives up with a message of its own.
const DEFAULT_DEADLINE: Duration = Duration::from_secs(330);

/// For builds, downloads and whole test runs: several times the slowest of them on two cores.
pub const LONG_DEADLINE: Duration = Duration::from_secs(2 * 3600);

/// A command that has not started yet. Its `PATH` holds the lab's programs.
#[must_use]
pub struct Cmd {
    inner: process::Command,
    /// The command as errors show it, without the `nsenter` in front.
    label: String,
    input: Vec<u8>,
    log: Option<PathBuf>,
    deadline: Duration,
    /// The real program is a child of the one we start, so a kill must reach a process group.
    wrapped: bool,
    /// Why the command cannot start. Builders stay infallible, and running reports this.
    obstacle: Option<anyhow::Error>,
}

/// How a command ended and what it wrote.
#[derive(Debug)]
pub struct Output {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Cmd {
    /// A command on the machine itself, outside any cluster.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        #[expect(clippy::disallowed_methods, reason = "this is the gateway")]
        let mut inner = process::Command::new(&program);
        inner.env("PATH", tools::search_path());
        Self {
            inner,
            label: program.as_ref().to_string_lossy().into_owned(),
            input: Vec::new(),
            log: None,
            deadline: DEFAULT_DEADLINE,
            wrapped: false,
            obstacle: None,
        }
    }

    /// A command in the namespaces of process `init`, with `dir` as its working directory.
    pub(crate) fn inside(init: Result<Pid>, dir: &Path, program: impl AsRef<OsStr>) -> Self {
        let mut cmd = Self::new("nsenter");
        match init {
            Ok(pid) => {
                cmd = cmd
                    .arg(format!("--target={}", pid.as_raw_nonzero()))
                    .args(["--net", "--mount", "--pid", "--uts", "--ipc", "env", "-C"])
                    .arg(dir)
                    .arg(&program);
            }
            Err(error) => cmd.obstacle = Some(error),
        }
        cmd.label = program.as_ref().to_string_lossy().into_owned();
        cmd.wrapped = true;
        cmd
    }

    /// Makes what has been built so far a mere launcher of `program`.
    pub(crate) fn launching(mut self, program: impl AsRef<OsStr>) -> Self {
        self.label = program.as_ref().to_string_lossy().into_owned();
        self.inner.arg(program);
        self
    }

    pub fn arg(mut self, arg: impl AsRef<OsStr>) -> Self {
        self.label.push(' ');
        self.label.push_str(&arg.as_ref().to_string_lossy());
        self.inner.arg(arg);
        self
    }

    pub fn args(self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        args.into_iter().fold(self, Self::arg)
    }

    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.inner.env(name, value);
        self
    }

    pub fn env_remove(mut self, name: impl AsRef<OsStr>) -> Self {
        self.inner.env_remove(name);
        self
    }

    pub(crate) fn current_dir(mut self, dir: impl AsRef<Path>) -> Self {
        self.inner.current_dir(dir);
        self
    }

    /// What the command reads on stdin; nothing by default.
    pub fn stdin(mut self, input: impl Into<Vec<u8>>) -> Self {
        self.input = input.into();
        self
    }

    /// Appends stdout and stderr to a file, in place of capturing them.
    pub fn log_to(mut self, path: impl Into<PathBuf>) -> Self {
        self.log = Some(path.into());
        self
    }

    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// Runs to the end and returns stdout. Any exit status but 0 is an error.
    pub fn run(self) -> Result<String> {
        let label = self.label.clone();
        let output = self.output()?;
        let status = output.status;
        let stderr = output.stderr.trim();
        ensure!(status.success(), "`{label}` failed ({status}): {stderr}");
        Ok(output.stdout)
    }

    /// Runs to the end and leaves the exit status for the caller to judge.
    pub fn output(self) -> Result<Output> {
        let deadline = self.deadline;
        self.spawn()?.wait(deadline)
    }

    /// Runs to the end on the caller's own stdin, stdout and stderr.
    pub fn status(self) -> Result<ExitStatus> {
        let deadline = self.deadline;
        Ok(self.start(false)?.wait(deadline)?.status)
    }

    /// Like [`Self::status`], but any exit status but 0 is an error.
    pub fn show(self) -> Result<()> {
        let label = self.label.clone();
        let status = self.status()?;
        ensure!(status.success(), "`{label}` failed ({status})");
        Ok(())
    }

    /// Starts the command in the background, until the returned child is dropped.
    pub fn spawn(mut self) -> Result<Child> {
        let mut input = tempfile::tempfile()?;
        input.write_all(&self.input)?;
        input.rewind()?;
        self.inner.stdin(input);
        let captured = self.redirect()?;
        let own_group = self.wrapped;
        let mut child = self.start(own_group)?;
        child.captured = captured;
        Ok(child)
    }

    /// Starts a process that may outlive us. Its stdin is a pipe that closes when we end.
    pub(crate) fn spawn_daemon(mut self) -> Result<process::Child> {
        self.redirect()?;
        let child = self.inner.stdin(Stdio::piped()).spawn();
        child.with_context(|| format!("cannot start `{}`", self.label))
    }

    /// Starts a process that may outlive us, and returns the writing end of its stdin.
    pub(crate) fn spawn_tethered(self) -> Result<ChildStdin> {
        let mut child = self.spawn_daemon()?;
        let tether = child.stdin.take().context("the child has no stdin")?;
        std::thread::spawn(move || child.wait());
        Ok(tether)
    }

    /// Starts a process in a group of its own, with a pipe on stdin. Returns its stdout and stderr.
    pub(crate) fn spawn_piped(mut self) -> Result<(process::Child, [PipeReader; 2])> {
        let stdout = std::io::pipe()?;
        let stderr = std::io::pipe()?;
        let child = self.inner.process_group(0).stdin(Stdio::piped()).stdout(stdout.1).stderr(stderr.1).spawn();
        Ok((child.with_context(|| format!("cannot start `{}`", self.label))?, [stdout.0, stderr.0]))
    }

    fn redirect(&mut self) -> Result<Option<[File; 2]>> {
        if let Some(path) = &self.log {
            let log = File::options().create(true).append(true).open(path);
            let log = log.with_context(|| format!("cannot open {}", path.display()))?;
            self.inner.stdout(log.try_clone()?).stderr(log);
            return Ok(None);
        }
        let stdout = tempfile::tempfile()?;
        let stderr = tempfile::tempfile()?;
        self.inner.stdout(stdout.try_clone()?);
        self.inner.stderr(stderr.try_clone()?);
        Ok(Some([stdout, stderr]))
    }

    fn start(mut self, own_group: bool) -> Result<Child> {
        if own_group {
            self.inner.process_group(0);
        }
        let inner = match self.obstacle {
            Some(error) => Err(error),
            None => self.inner.spawn().map_err(Into::into),
        };
        Ok(Child {
            inner: inner.with_context(|| format!("cannot start `{}`", self.label))?,
            label: self.label,
            captured: None,
            own_group,
        })
    }
}

/// A running command. Dropping it kills it.
#[must_use = "dropping a child kills it"]
pub struct Child {
    inner: process::Child,
    label: String,
    captured: Option<[File; 2]>,
    own_group: bool,
}

impl Child {
    pub fn id(&self) -> u32 {
        self.inner.id()
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.inner.try_wait(), Ok(None))
    }

    /// What the command has written to stdout so far.
    pub fn stdout(&self) -> Result<String> {
        self.read(0)
    }

    /// What the command has written to stderr so far.
    pub fn stderr(&self) -> Result<String> {
        self.read(1)
    }

    /// Waits for the end, and kills the command if `deadline` passes first.
    pub fn wait(mut self, deadline: Duration) -> Result<Output> {
        if self.is_running() {
            let pid = Pid::from_child(&self.inner);
            let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
            if !exits_within(&pidfd, deadline)? {
                let said = self.stdout()? + &self.stderr()?;
                bail!("`{}` ran past {deadline:?}: {}", self.label, said.trim());
            }
        }
        Ok(Output { status: self.inner.wait()?, stdout: self.stdout()?, stderr: self.stderr()? })
    }

    fn read(&self, stream: usize) -> Result<String> {
        let Some(files) = &self.captured else {
            return Ok(String::new());
        };
        // The child shares the file's offset, so reading must not move it.
        let mut bytes = vec![0; usize::try_from(files[stream].metadata()?.len())?];
        files[stream].read_exact_at(&mut bytes, 0)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if !self.is_running() {
            return;
        }
        // Until we reap the child, its id cannot belong to another process or group.
        if self.own_group {
            let _ = rustix::process::kill_process_group(Pid::from_child(&self.inner), Signal::KILL);
        }
        let _ = self.inner.kill();
        let _ = self.inner.wait();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_carries_stderr() {
        let error = Cmd::new("sh").args(["-c", "cat >&2; exit 3"]).stdin("no luck");
        assert!(error.run().unwrap_err().to_string().ends_with("3): no luck"));
    }

    #[test]
    fn a_command_ends_at_its_deadline() {
        let slow = Cmd::new("sleep").arg("60").deadline(Duration::from_millis(50));
        assert!(slow.run().unwrap_err().to_string().contains("ran past 50ms"));
    }
}
