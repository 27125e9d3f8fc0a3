//! A program that runs for long, and whose output and errors are read as they come. Its caller keeps the deadline.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, PipeReader, Read},
    process::{ExitStatus, Stdio},
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    process::{Pid, Signal, kill_process},
};

use crate::{
    Context, Result,
    command::{Process, command},
};

/// The most that Linux gives a pipe by default. A whole volume may come through it.
const PIPE_SIZE: usize = 1 << 20;
/// A program that has closed both of its streams is about to end.
const LAST_MOMENT: Duration = Duration::from_secs(30);

pub struct Followed {
    process: Process,
    /// Its errors, and then its output. Each is `None` once it has ended.
    streams: [Option<PipeReader>; 2],
    buffer: Vec<u8>,
}

pub enum Heard<'a> {
    Output(&'a [u8]),
    Errors(&'a [u8]),
    Nothing,
    End(ExitStatus),
}

impl Followed {
    /// It gets these variables and no others.
    pub fn start(
        program: &str,
        args: &[String],
        variables: &BTreeMap<&str, String>,
        input: Option<File>,
    ) -> Result<Self> {
        let start = || {
            let (errors, errors_end) = io::pipe()?;
            let (output, output_end) = io::pipe()?;
            // A smaller pipe is only slower.
            let _ = rustix::pipe::fcntl_setpipe_size(&output, PIPE_SIZE);
            let mut command = command(program, &[]);
            command.env_clear().envs(variables).args(args).stdin(input.map_or_else(Stdio::null, Stdio::from));
            let process = Process::start(command.stdout(output_end).stderr(errors_end))?;
            io::Result::Ok(Self { process, streams: [Some(errors), Some(output)], buffer: vec![0; PIPE_SIZE] })
        };
        start().context(|| format!("start {program}"))
    }

    /// The next thing that it says within `wait`.
    pub fn listen(&mut self, wait: Duration) -> io::Result<Heard<'_>> {
        let open = Vec::from_iter(self.streams.iter().enumerate().filter_map(|(at, pipe)| Some((at, pipe.as_ref()?))));
        if open.is_empty() {
            return self.process.wait(Instant::now() + LAST_MOMENT).map(Heard::End);
        }
        let mut polled = Vec::from_iter(open.iter().map(|(_, pipe)| PollFd::new(*pipe, PollFlags::IN)));
        match poll(&mut polled, Some(&Timespec::try_from(wait).map_err(io::Error::other)?)) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(other) => return Err(other.into()),
        }
        let Some(ready) = polled.iter().position(|pipe| !pipe.revents().is_empty()) else { return Ok(Heard::Nothing) };
        let (stream, mut pipe) = open[ready];
        let count = pipe.read(&mut self.buffer)?;
        Ok(match (count, stream) {
            (0, _) => {
                self.streams[stream] = None;
                Heard::Nothing
            }
            (_, 0) => Heard::Errors(&self.buffer[..count]),
            _ => Heard::Output(&self.buffer[..count]),
        })
    }

    /// Interrupts it, and kills it if it has not ended within `grace`.
    pub fn end(mut self, grace: Duration) {
        let _ = kill_process(Pid::from_child(self.process.child()), Signal::INT);
        let began = Instant::now();
        while let Some(left) = grace.checked_sub(began.elapsed()) {
            if let Ok(Heard::End(_)) | Err(_) = self.listen(left) {
                break;
            }
        }
        let _ = self.process.end_within(LAST_MOMENT);
    }
}
