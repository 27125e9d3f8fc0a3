//! rsync, which copies another driver's files into a new volume. Their owner may change them meanwhile, so the side
//! that reads them is a daemon, which is confined to their directory. The other side fills a filesystem that nothing
//! else has.

use std::{
    io,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    path::Path,
    time::Duration,
};

use crate::{Context, Result, command, mount::Detached, namespace};

/// The first argument of the program that connects rsync to the daemon. It must call [`relay`].
pub const RELAY_COMMAND: &str = "rsync-relay";
/// The variable that gives that program the socket's path.
pub const RELAY_SOCKET: &str = "MOUNTWRIGHT_RELAY_SOCKET";
const MODULE: &str = "volume";
/// Every container can write there.
const SETTINGS: &str = "/dev/shm/rsyncd.conf";
/// Both sides give up after this long without a word. Reading one large file for its checksum takes long.
const SILENCE: Duration = Duration::from_secs(3600);
/// Keeps each file's type, contents, holes, owner, mode, times, links, ACLs and extended attributes.
const EXACT: [&str; 12] = [
    "--archive",
    "--hard-links",
    "--acls",
    "--xattrs",
    "--atimes",
    "--sparse",
    "--numeric-ids",
    "--modify-window=-1",
    "--delete-during",
    // A second copy of a large file may not fit.
    "--inplace",
    "--no-human-readable",
    "--outbuf=line",
];
/// rsync's exit codes for files that went while it ran, and for one that it could not copy.
const VANISHED: i32 = 24;
const PARTIAL: i32 = 23;
const LONGEST_WORDS: usize = 600;
const CHANGE: &str = "changed ";

/// rsync's daemon for one directory.
#[derive(Clone, Copy)]
pub struct Daemon(());

impl Daemon {
    /// For a process that has its container to itself.
    pub fn of(directory: &str) -> Result<Self> {
        let settings = format!(
            "[{MODULE}]\npath = {directory}\nuse chroot = yes\nuid = 0\ngid = 0\nnumeric ids = yes\nmunge symlinks = no\n\
             reverse lookup = no\n"
        );
        std::fs::write(SETTINGS, settings).context(|| "write rsync's settings").map(Self)
    }

    /// Serves the files on this connection, until that ends.
    pub fn serve(self, connection: UnixStream) -> Result<()> {
        let args = ["--server", "--daemon", &format!("--config={SETTINGS}"), "."];
        command::serve("rsync", &args, OwnedFd::from(connection)).context(|| "serve the files with rsync")
    }
}

/// Joins this process's standard input and output to the socket.
pub fn relay(socket: &Path) -> Result<()> {
    let relay = || {
        let mut from_daemon = crate::socket::connect(socket)?;
        let mut to_daemon = from_daemon.try_clone()?;
        // rsync hands its end over without blocking, and Rust's own streams have buffers.
        let [input, output] = [io::stdin().as_fd(), io::stdout().as_fd()].map(|stream| stream.try_clone_to_owned());
        let [mut input, mut output] = [input?, output?].map(UnixStream::from);
        input.set_nonblocking(false)?;
        output.set_nonblocking(false)?;
        std::thread::spawn(move || {
            let _ = io::copy(&mut input, &mut to_daemon);
            let _ = to_daemon.shutdown(std::net::Shutdown::Write);
        });
        io::copy(&mut from_daemon, &mut output).map(drop)
    };
    relay().context(|| "reach the helper that has the files")
}

/// One run of rsync.
pub struct Pull<'a> {
    /// A program that knows [`RELAY_COMMAND`].
    pub relay: &'a Path,
    pub socket: &'a Path,
    /// An empty directory, where rsync alone sees the filesystem. It follows links by their text, so a path through
    /// /proc would lead it to the root.
    pub point: &'a Path,
    /// Compare all contents, and not only sizes and times.
    pub compares_contents: bool,
    pub bytes_per_second: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Progress {
    pub done: u64,
    /// As far as rsync has seen the files.
    pub total: u64,
    /// How many files, links and directories it has changed.
    pub changes: u64,
}

/// The last three have rsync's own words.
#[derive(Debug, PartialEq)]
pub enum Outcome {
    Done(Progress),
    /// The same, but some files went meanwhile.
    Vanished,
    NoSpace(String),
    /// A file could not be read, or could not be made as it is.
    Incomplete(String),
    Failed(String),
}

impl Pull<'_> {
    /// Makes the filesystem the same as the daemon's directory. It stops once `watch` returns false.
    pub fn run(&self, into: Detached, mut watch: impl FnMut(Progress) -> bool + Send) -> Result<Outcome> {
        let mut options = vec![
            format!("--rsh={} {RELAY_COMMAND}", self.relay.display()),
            format!("--timeout={}", SILENCE.as_secs()),
            format!("--out-format={CHANGE}%i"),
            "--info=progress2".into(),
            // Otherwise the daemon keeps the name of a file that it cannot read to itself.
            "--stderr=client".into(),
        ];
        options.extend(self.compares_contents.then(|| "--checksum".into()));
        options.extend(self.bytes_per_second.map(|rate| format!("--bwlimit={}", rate.div_ceil(1024))));
        options.push(format!("helper::{MODULE}/"));
        options.push(format!("{}/", self.point.display()));
        let args = [&EXACT[..], &Vec::from_iter(options.iter().map(String::as_str))].concat();

        let mut progress = Progress::default();
        let run = || {
            command::follow("rsync", &args, &[(RELAY_SOCKET, self.socket)], |line| {
                progress.take(line);
                watch(progress)
            })
        };
        let (code, errors) = namespace::with_own_mount(into, self.point, run)?;
        Ok(outcome(code, &errors, progress))
    }
}

impl Progress {
    /// A line of progress begins like `  1048576  45%`.
    fn take(&mut self, line: &str) {
        if let Some(what) = line.strip_prefix(CHANGE) {
            // An NFS server moves a file's access time because we have read the file.
            let is_only_access_time = what.starts_with('.') && what.chars().skip(2).all(|mark| ".u".contains(mark));
            self.changes += u64::from(!is_only_access_time);
        } else if let [done, percent, ..] = Vec::from_iter(line.split_whitespace())[..]
            && let Ok(done) = done.parse::<u64>()
            && let Some(Ok(percent)) = percent.strip_suffix('%').map(str::parse::<u64>)
        {
            self.done = done;
            self.total = (done * 100).checked_div(percent).unwrap_or(self.total).max(done);
        }
    }
}

/// rsync has no exit code for a full disk, and ends each such message with the error's number.
fn outcome(code: Option<i32>, errors: &str, progress: Progress) -> Outcome {
    // Files go all the time under a running application, and other ones in each pass.
    let lines = Vec::from_iter(errors.lines().filter(|line| !line.contains(" has vanished: ")));
    let no_space = lines.iter().position(|line| line.ends_with("No space left on device (28)"));
    let mut words = lines[no_space.unwrap_or_default()..].join(" ");
    words.truncate(words.floor_char_boundary(LONGEST_WORDS));
    match code {
        Some(0) => Outcome::Done(progress),
        Some(VANISHED) => Outcome::Vanished,
        _ if no_space.is_some() => Outcome::NoSpace(words),
        Some(PARTIAL) => Outcome::Incomplete(words),
        _ => Outcome::Failed(words),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_is_read_from_rsyncs_lines() {
        let mut progress = Progress::default();
        for line in [
            "changed cd+++++++++",
            "  32768   0%  0.00kB/s",
            "",
            " 500  25%  1MB/s 0:00:01 (xfr#1)",
            "changed .f......u..",
        ] {
            progress.take(line);
        }
        assert_eq!(progress, Progress { done: 500, total: 2000, changes: 1 });
    }

    #[test]
    fn files_that_went_hide_no_error() {
        let after_noise = |line: &str| "file has vanished: \"/a\" (in volume)\n".repeat(100) + line + "\n";
        let full = "rsync: [receiver] write failed on \"b\": No space left on device (28)";
        let denied = "rsync: [sender] send_files failed to open \"b\": Permission denied (13)";
        assert_eq!(outcome(Some(11), &after_noise(full), Progress::default()), Outcome::NoSpace(full.into()));
        assert_eq!(outcome(Some(23), &after_noise(denied), Progress::default()), Outcome::Incomplete(denied.into()));
    }
}
