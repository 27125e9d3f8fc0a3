//! Starting NFS-Ganesha, always with the library that flushes its changes. Its log goes to ours,
//! and the last messages go into a status when it fails.

use std::{collections::BTreeMap, path::Path};

use super::error::ServerError;
use crate::daemon::Daemon;

/// The crate `nfs-sync`, where the Containerfile puts it.
const SYNC_LIBRARY: &str = "/usr/local/lib/libmountwright_nfs_sync.so";

pub(super) fn start(config: &str, volume: &Path) -> Result<Daemon, ServerError> {
    // The loader would only warn, and the server would acknowledge changes that a power cut undoes.
    if !Path::new(SYNC_LIBRARY).exists() {
        return Err(ServerError::NoSyncLibrary(SYNC_LIBRARY));
    }
    let words = ["ganesha.nfsd", "-F", "-f", config, "-L", "STDERR", "-p", "/run/ganesha.pid"];
    let variables = BTreeMap::from([
        ("LD_PRELOAD".into(), Some(SYNC_LIBRARY.into())),
        ("MOUNTWRIGHT_VOLUME".into(), Some(volume.display().to_string())),
    ]);
    Ok(Daemon::start_keeping(&words.map(String::from), &variables, message)?)
}

/// A line without its date, host and function, which would fill a status. The backtrace that follows
/// a fatal error is left out, so that the error is the last line.
fn message(line: &str) -> &str {
    let Some((_, logged)) = line.split_once("] ").filter(|(start, _)| start.contains(" : epoch ")) else { return line };
    match logged.splitn(3, " :").collect::<Vec<_>>()[..] {
        // Which of these prints it depends on how Ganesha was built.
        ["gsh_backtrace" | "gsh_libunwind", ..] => "",
        [_function, _component, level_and_text] => level_and_text,
        _ => line,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_gets_the_cause_and_no_backtrace() {
        let start = "29/12/2026 17:30:00 : epoch 6b33ee98 : mountwright-nfs-0123456789-1 : nfs-ganesha-7[main]";
        for (line, kept) in [
            (format!("{start} main :MAIN :FATAL :Failed to bind :::2049"), "FATAL :Failed to bind :::2049"),
            (format!("{start} gsh_backtrace :NFS STARTUP :MAJ :ganesha.nfsd(_start+0x21) [0x55d3]"), ""),
            (format!("{start} gsh_libunwind :NFS STARTUP :MAJ : #4 <unknown symbol> [ip=0x55bf] [sp=0x7ffe]"), ""),
            ("free(): invalid pointer".into(), "free(): invalid pointer"),
        ] {
            assert_eq!(message(&line), kept);
        }
    }
}
