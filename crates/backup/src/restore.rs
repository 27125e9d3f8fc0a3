//! A restore: restic fills the partial volume that the agent hands over, and only then is the agent asked to commit it.

use std::{fs::File, io, os::unix::fs::FileExt, path::Path};

use api::{
    Problem, StoredBackup,
    backup_job::{Answer, Question, RestoreOrder, reason},
    stored_backup::{self, StoredBackupSpec},
};
use host::{Context, filesystem};

use crate::{
    Stop, Work,
    agent::{self, Mounted},
    complaints::about_the_store,
    record,
    restic::{Fault, Run},
};

/// restic makes the data's one directory in here, which is where the volume is. So its root gets its owner and mode too.
const TARGET: &str = "/restore";
/// A run of zeros that is this long is not written.
const BLOCK: usize = 64 << 10;

impl Work {
    pub(crate) fn restore(&self, order: &RestoreOrder) -> Result<(), Stop> {
        let name = stored_backup::name_of(&self.job.spec.repository, &order.backup_id);
        let Some(StoredBackup { spec: backup, .. }) = self.call(self.client.all().get(&name))? else {
            let problem = Problem::new(reason::NO_REPOSITORY, "the repository does not list the backup any more");
            return Err(Stop::Failed(problem.with_cure("check the repository, or restore another backup")));
        };
        let filled = loop {
            match self.fill(&backup) {
                Err(fault) if fault.has_reason(reason::LOCKED) => self.restic.await_shared_lock()?,
                filled => break filled,
            }
        };
        filled.map_err(explain)?;
        self.board.say("flushing the volume");
        self.ask(&Question::Commit).map(drop)
    }

    fn fill(&self, backup: &StoredBackupSpec) -> Result<(), Fault> {
        let volume = match self.ask(&Question::Open)? {
            (Answer::Volume, Some(volume)) => volume,
            (Answer::Done, _) => return Ok(()),
            _ => return Err(agent::misunderstood().into()),
        };
        if backup.contents.is_raw() {
            return self.fill_bytes(backup, &volume.into());
        }
        let point = format!("{TARGET}{}", record::FILES);
        let _mounted = Mounted::at(Path::new(&point), volume)?;
        // Opened first, so that the flush hears of every write that has failed.
        let root = File::open(&point).context(|| "open the volume")?;
        // Kubelet labels a volume for its pod, and another node's policy may not know the old label.
        let args = ["restore", &backup.snapshot, "--target", TARGET, "--sparse", "--exclude-xattr=security.selinux"];
        let summary = self.restic.follow(Run::new("writing the files", &args), |status| {
            status.inspect(|status| self.board.progress(status.bytes_done, status.total_bytes));
            Ok(())
        })?;
        self.board.progress(summary.total_bytes_processed, summary.total_bytes_processed);
        self.board.say("flushing the volume");
        filesystem::flush(&root)?;
        Ok(())
    }

    fn fill_bytes(&self, backup: &StoredBackupSpec, volume: &File) -> Result<(), Fault> {
        let size = backup.contents.size.0;
        let mismatch = || Fault::Item(format!("the data does not have the {size} bytes that its record says"));
        let mut done = 0;
        self.restic.run(Run::new("writing the bytes", &["dump", &backup.snapshot, record::BYTES]), |bytes| {
            if done + bytes.len() as u64 > size {
                return Err(mismatch());
            }
            write_all_but_zeros(volume, bytes, done).context(|| "write to the volume")?;
            done += bytes.len() as u64;
            self.board.progress(done, size);
            Ok(!bytes.is_empty())
        })?;
        if done != size {
            return Err(mismatch());
        }
        self.board.say("flushing the volume");
        Ok(volume.sync_all().context(|| "flush the volume")?)
    }
}

/// The volume reads as zeros already, and a thin one would take space for them.
fn write_all_but_zeros(volume: &File, mut bytes: &[u8], mut offset: u64) -> io::Result<()> {
    static ZEROS: [u8; BLOCK] = [0; BLOCK];
    while !bytes.is_empty() {
        let (block, rest) = bytes.split_at(bytes.len().min(BLOCK - offset as usize % BLOCK));
        if *block != ZEROS[..block.len()] {
            volume.write_all_at(block, offset)?;
        }
        (bytes, offset) = (rest, offset + block.len() as u64);
    }
    Ok(())
}

fn explain(fault: Fault) -> Stop {
    let damaged = |words: &str| {
        let problem = Problem::new(reason::DAMAGED, format!("the backup cannot be restored whole: {words}"));
        Stop::Failed(problem.with_cure("restore another, and run `mountwright backups check`"))
    };
    match fault {
        // Only the volume is written to.
        Fault::Item(words) if words.ends_with("no space left on device") => {
            let problem = Problem::new(reason::DOES_NOT_FIT, format!("the files do not fit into the volume: {words}"));
            Stop::Failed(problem.with_cure("restore them into a larger claim, as with `mountwright restore --size`"))
        }
        Fault::Item(words) => about_the_store(&words).map_or_else(|| damaged(&words), Stop::Failed),
        Fault::Store(problem) if problem.reason == reason::STORE_FAILED && is_damage(&problem.cause) => {
            damaged(&problem.cause)
        }
        other => other.into(),
    }
}

/// A claim waits for its data until someone deletes it, so only what no later attempt can mend ends a restore.
pub(crate) fn try_again_if_it_helps(stop: Stop) -> Stop {
    let lasting = [reason::DAMAGED, reason::DOES_NOT_FIT, reason::VOLUME_UNAVAILABLE];
    match stop {
        Stop::Failed(problem) if !lasting.contains(&&*problem.reason) => Stop::Setback(problem),
        other => other,
    }
}

/// restic has no exit code for data that is damaged or missing.
fn is_damage(words: &str) -> bool {
    [
        "verification failed",
        "not found in",
        "does not exist",
        "no such file",
        "wrong data",
        "too short",
        "not satisfiable",
    ]
    .iter()
    .any(|sign| words.contains(sign))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn the_bytes_come_back_however_the_stream_is_cut(
            runs in prop::collection::vec((prop::bool::ANY, 1..3 * BLOCK), 1..5),
            cut in 1000..2 * BLOCK,
        ) {
            let bytes = Vec::from_iter(runs.iter().map(|(is_data, length)| vec![u8::from(*is_data); *length])).concat();
            let volume = tempfile::tempfile().unwrap();
            volume.set_len(bytes.len() as u64).unwrap();
            for (at, part) in bytes.chunks(cut).enumerate() {
                write_all_but_zeros(&volume, part, (at * cut) as u64).unwrap();
            }
            let mut found = vec![0; bytes.len()];
            volume.read_exact_at(&mut found, 0).unwrap();
            prop_assert!(found == bytes);
        }
    }

    #[test]
    fn only_what_another_attempt_cannot_mend_ends_a_restore() {
        let store = |reason, words: &str| Fault::Store(Problem::new(reason, words));
        for (fault, expected) in [
            (Fault::Item("write /restore/volume/a: no space left on device".into()), Some(reason::DOES_NOT_FIT)),
            (Fault::Item("/volume/a: ciphertext verification failed".into()), Some(reason::DAMAGED)),
            (Fault::Item("/volume/a: StreamPack: dial tcp: connection refused".into()), None),
            (store(reason::STORE_FAILED, "cannot dump file: ciphertext verification failed"), Some(reason::DAMAGED)),
            (store(reason::STORE_FAILED, "We encountered an internal error"), None),
            (store(reason::WRONG_KEY, "The Access Key Id you provided does not exist"), None),
            (store(reason::WRONG_PASSWORD, ""), None),
        ] {
            let failure = match try_again_if_it_helps(explain(fault)) {
                Stop::Failed(problem) => Some(problem.reason),
                _ => None,
            };
            assert_eq!(failure.as_deref(), expected);
        }
    }
}
