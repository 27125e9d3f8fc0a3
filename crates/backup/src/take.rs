//! A backup: restic saves the view, the agent confirms that the view has lasted, and only then is the record saved.

use std::{
    hash::{BuildHasher, RandomState},
    os::fd::OwnedFd,
    path::Path,
    time::{Duration, Instant},
};

use api::{
    Bytes, Problem,
    backup_job::{Answer, BackupOrder, Question, Statistics, reason},
    stored_backup::{Contents, StoredBackupSpec, Subject},
};
use host::Context;

use crate::{
    Stop, Work,
    agent::{self, Mounted},
    output::Summary,
    record,
    restic::{Fault, Run},
};

/// A reflink must be given up soon when other programs fill its disk.
const LOOK_INTERVAL: Duration = Duration::from_secs(5);
/// A scan would walk the files twice, only for the progress. And a view has no cache, so restic's two readers mostly wait.
const OF_FILES: [&str; 4] = ["--with-atime", "--no-scan", "--read-concurrency=4", record::FILES];
/// How restic says that the repository has lost part of the claim's last backup. Every file is then read again.
const LAST_IS_DAMAGED: [&str; 2] = ["not found in the repository index", "the repository could be damaged"];

impl Work {
    pub(crate) fn take(&self, BackupOrder { subject, .. }: &BackupOrder) -> Result<Option<Statistics>, Stop> {
        let repository = &self.job.spec.repository;
        let look_up = |doing| self.restic.snapshots(doing, &record::tags_of(&subject.id));
        if self.is_resumed
            && let Some(whole) = look_up("looking for an earlier attempt")?.backups(repository).remove(&subject.id)
        {
            return self.announce(whole).map(|()| None);
        }
        let take = format!("{:016x}", RandomState::new().hash_one(&subject.id));
        let (contents, summary) = loop {
            let saved = self.save_view(subject, &take);
            // The job's end would close the view too, but later.
            let _ = agent::ask_in_passing(&Question::Release);
            match saved {
                Err(fault) if fault.has_reason(reason::LOCKED) => self.restic.await_shared_lock()?,
                saved => break saved?,
            }
        };

        let listing = look_up("saving the record")?;
        // A job is done twice if etcd is restored. An id stands for one instant, so the second one's data gets no record.
        if let Some(earlier) = listing.backups(repository).remove(&subject.id) {
            return self.announce(earlier).map(|()| None);
        }
        let gone =
            || Stop::Failed(Problem::new(reason::STORE_FAILED, "the store does not list the data that it has got"));
        let data = listing.snapshots.iter().find(|data| data.id == summary.snapshot_id).ok_or_else(gone)?;
        let tags = record::record_tags(subject, &contents, &take, &data.tree);
        self.restic.once_unlocked(|| {
            let text = host::command::text_file(&(tags.join("\n") + "\n")).context(|| "write the record")?;
            let run = backup("saving the record", subject, &["--stdin", "--stdin-filename", record::RECORD_FILE]);
            self.restic.run_quietly(Run { input: Some(text), ..run.with_tags(&tags) })
        })?;
        let statistics = Statistics {
            files: summary.total_files_processed,
            files_read: summary.files_new + summary.files_changed,
            added: Bytes(summary.data_added_packed),
        };
        let (repository, subject, snapshot) = (repository.clone(), subject.clone(), summary.snapshot_id);
        self.announce(StoredBackupSpec { repository, subject, contents, snapshot, erase: false })?;
        Ok(Some(statistics))
    }

    fn save_view(&self, subject: &Subject, take: &str) -> Result<(Contents, Summary), Fault> {
        let (Answer::View(contents), Some(view)) = self.ask(&Question::Open)? else {
            return Err(agent::misunderstood().into());
        };
        let saved = self.read_view(subject, take, &contents, view);
        // A view that is lost fails a read, or shows newer data to one that was under way.
        if matches!(saved, Ok(_) | Err(Fault::Item(_))) {
            self.ask(&Question::Look(contents.time.clone()))?;
        }
        let incomplete = |words: String| {
            let problem = Problem::new(reason::INCOMPLETE, format!("not every file could be read: {words}"));
            Stop::Failed(problem.with_cure("look for errors of the disk in the node's kernel log")).into()
        };
        match saved {
            Err(Fault::Item(words)) => Err(incomplete(words)),
            Ok(summary) if contents.is_raw() && summary.total_bytes_processed != contents.size.0 => Err(incomplete(
                format!("restic has got {} of {} bytes", summary.total_bytes_processed, contents.size.0),
            )),
            saved => Ok((contents, saved?)),
        }
    }

    fn read_view(&self, subject: &Subject, take: &str, contents: &Contents, view: OwnedFd) -> Result<Summary, Fault> {
        let tags = record::data_tags(subject, take);
        let run = |args: &[&str]| backup("reading the volume", subject, args).with_tags(&tags);
        if contents.is_raw() {
            let run = run(&["--stdin", "--stdin-filename", record::BYTES]);
            return self.read(Run { input: Some(view.into()), ..run }, contents);
        }
        let _mounted = Mounted::at(Path::new(record::FILES), view)?;
        match self.read(run(&OF_FILES), contents) {
            Err(Fault::Item(words)) if LAST_IS_DAMAGED.iter().any(|sign| words.contains(sign)) => {
                self.read(run(&[&OF_FILES[..], &["--force"]].concat()), contents)
            }
            saved => saved,
        }
    }

    fn read(&self, run: Run<'_>, contents: &Contents) -> Result<Summary, Fault> {
        let mut looked = Instant::now();
        let summary = self.restic.follow(run, |status| {
            if let Some(status) = status {
                self.board.progress(status.bytes_done, contents.used.0);
            }
            if looked.elapsed() > LOOK_INTERVAL {
                looked = Instant::now();
                agent::ask_in_passing(&Question::Look(contents.time.clone()))?;
            }
            Ok(())
        })?;
        self.board.progress(summary.total_bytes_processed, summary.total_bytes_processed);
        Ok(summary)
    }
}

/// restic compares the files with the last snapshot of the same host and path, and reads only those that differ.
fn backup<'a>(doing: &'a str, subject: &Subject, args: &[&str]) -> Run<'a> {
    Run::new(doing, &[&["backup", "--cleanup-cache", &format!("--host={}", subject.claim_uid)], args].concat())
}
