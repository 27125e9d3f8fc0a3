//! What restic says on its standard error, and what that means. Its exit codes tell only a missing repository, a lock
//! and a wrong password apart. All that a store can do wrong, it says in text, and it then tries again for 15 minutes.

use std::time::{Duration, Instant};

use api::{Problem, backup_job::reason};
use serde_json::Value;

const RETRYING: &str = " returned error, retrying after ";
const RECOVERED: &str = " operation successful after ";
/// restic goes on without the attribute, and exits with 0.
const UNREAD_ATTRIBUTE: &str = "can not obtain extended attribute";
/// `restic snapshots` says these, leaves out all snapshots or one, and exits with 0.
const NONE_LISTED: &str = "could not load snapshots: ";
const ONE_NOT_LISTED: &str = "Ignoring \"";
/// Of one that another run has just removed.
const GONE: [&str; 2] = ["does not exist", "no such file"];
/// restic tries a request again within 90 s, and gives one up as stuck within five minutes.
const UNRELATED_AFTER: Duration = Duration::from_secs(7 * 60);

const CHECK_KEYS: &str = "check the store's keys in the Secret, and what they may do there";
/// Each reason, how the problem begins, its cure, and the words that show it, in lower case.
const SIGNS: [(&str, &str, &str, &[&str]); 5] = [
    (reason::NO_REPOSITORY, "the bucket does not exist", "correct the url", &["bucket does not exist"]),
    (
        reason::FULL,
        "the store is full",
        "make room there, or raise its quota",
        &["no space left", "quota", "insufficient storage", "minimum free drive", "storage cap exceeded"],
    ),
    (
        reason::WRONG_KEY,
        "the store refuses the keys",
        CHECK_KEYS,
        &["access key", "access denied", "signature", "security token", "token has expired", "(401)", "(403)"],
    ),
    (
        reason::UNTRUSTED,
        "the store's certificate is not trusted",
        "give its authority in caBundle, and use a name that the certificate has",
        &["x509:"],
    ),
    (
        reason::UNREACHABLE,
        "the store cannot be reached",
        "check that it runs, and the url, the proxy and any network policy of Mountwright's namespace",
        &[
            // Go names the call that has failed on a socket, whatever the error is.
            "dial tcp",
            "read tcp",
            "write tcp",
            "proxyconnect",
            "timeout",
            "connection reset",
            "connection refused",
            "connection closed",
            "connection lost",
            "connection broken",
            "broken pipe",
            ": eof",
            "unexpected eof",
            "bad gateway",
            "service unavailable",
        ],
    ),
];

/// What these words of restic's say of the store, if they are known.
pub(crate) fn about_the_store(words: &str) -> Option<Problem> {
    // Go puts the URL in quotes, and its names may be any words.
    let lower = words.split('"').step_by(2).collect::<String>().to_lowercase();
    let (reason, what, cure, _) = SIGNS.iter().find(|(.., signs)| signs.iter().any(|sign| lower.contains(sign)))?;
    Some(Problem::new(reason, format!("{what}: {words}")).with_cure(*cure))
}

fn store_problem(words: &str) -> Problem {
    about_the_store(words).unwrap_or_else(|| Problem::new(reason::STORE_FAILED, format!("restic has failed: {words}")))
}

/// What one line calls for.
#[derive(Debug, PartialEq)]
pub(crate) enum Complaint {
    /// restic tries again. The store has given only errors for this long.
    Store(Problem, Duration),
    Recovered,
    /// About a file, or for a check about the repository's data.
    Item(String),
    /// A list lacks a snapshot.
    Gap(Problem),
}

/// A file's name may be any words, so it goes in quotes too.
fn with_item(words: &str, item: &str) -> String {
    let quoted = format!("\"{}\"", item.replace('"', "'"));
    if words.contains(item) { words.replace(item, &quoted) } else { format!("{quoted}: {words}") }
}

fn gap(line: &str) -> Problem {
    let words = line.replacen("Ignoring", "restic cannot read its snapshot", 1);
    let damage =
        || Problem::new(reason::DAMAGED, &words).with_cure("mend or delete that file, as docs/backups.md says");
    about_the_store(&words).unwrap_or_else(damage)
}

#[derive(Default)]
pub(crate) struct Complaints {
    /// The first and the last of the store's errors since anything has worked.
    failing: Option<(Instant, Instant)>,
    last_words: String,
}

impl Complaints {
    pub(crate) fn take(&mut self, line: &str, now: Instant) -> Option<Complaint> {
        if let Ok(message) = serde_json::from_str::<Value>(line) {
            let words = message["error"]["message"].as_str().or(message["message"].as_str())?;
            let item = message["item"].as_str().filter(|item| item.len() > 1);
            let words = item.map_or(words.into(), |item| with_item(words, item));
            let words = Vec::from_iter(words.split_whitespace()).join(" ");
            if message["message_type"] == "exit_error" {
                self.last_words = words.trim_start_matches("Fatal: ").into();
                return None;
            }
            return Some(Complaint::Item(words));
        }
        if let Some(words) = line.strip_prefix(NONE_LISTED) {
            return Some(Complaint::Store(store_problem(words), Duration::MAX));
        }
        if line.starts_with(ONE_NOT_LISTED) {
            return GONE.iter().all(|sign| !line.contains(sign)).then(|| Complaint::Gap(gap(line)));
        }
        if line.starts_with(UNREAD_ATTRIBUTE) {
            return Some(Complaint::Item(line.trim_end_matches(':').into()));
        }
        if line.contains(RECOVERED) {
            self.note_progress();
            return Some(Complaint::Recovered);
        }
        let Some((_, retry)) = line.split_once(RETRYING) else {
            // Go's last words on a crash are followed by hundreds of lines of stacks.
            if !line.trim().is_empty() && !self.last_words.starts_with("panic:") {
                self.last_words = line.trim().into();
            }
            return None;
        };
        let related = self.failing.filter(|(_, last)| now - *last < UNRELATED_AFTER);
        let first = related.map_or(now, |(first, _)| first);
        self.failing = Some((first, now));
        // Without the delay, which differs each time.
        let words = retry.split_once(": ").map_or(retry, |(_, words)| words);
        Some(Complaint::Store(store_problem(words), now - first))
    }

    pub(crate) fn note_progress(&mut self) {
        self.failing = None;
    }

    /// Why restic has ended with this code. The codes are those of its manual's "Scripting".
    pub(crate) fn explain(&self, code: i32) -> Problem {
        let words = &self.last_words;
        match code {
            3 => Problem::new(reason::INCOMPLETE, "not every file could be read"),
            10 => Problem::new(reason::NO_REPOSITORY, "there is no repository at its location").with_cure(
                "check the store, or delete the BackupRepository and create it again to start a new one there",
            ),
            11 => {
                let holder = words.split(" the `unlock` command").next().unwrap_or_default();
                Problem::new(reason::LOCKED, format!("waiting for another run of restic: {holder}"))
            }
            12 => Problem::new(reason::WRONG_PASSWORD, "the password does not open the repository")
                .with_cure("put the one that it was made with in the Secret's RESTIC_PASSWORD"),
            _ => store_problem(words),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn retrying(words: &str) -> String {
        format!("Save(<data/5d1c3b1f2e>) returned error, retrying after 1.2s: {words}")
    }

    #[test]
    fn each_fault_of_a_store_has_its_own_cause() {
        for (words, expected) in [
            ("Stat: The Access Key Id you provided does not exist in our records.", reason::WRONG_KEY),
            ("The request signature we calculated does not match the signature you provided.", reason::WRONG_KEY),
            ("unexpected HTTP response (401): 401 Unauthorized", reason::WRONG_KEY),
            (
                "Get \"http://h/b/?location=\": dial tcp 192.0.2.1:9000: connect: connection refused",
                reason::UNREACHABLE,
            ),
            ("client.PutObject: Put \"http://h/b\": request timeout", reason::UNREACHABLE),
            ("write tcp 192.0.2.2:5->192.0.2.1:9000: use of closed network connection", reason::UNREACHABLE),
            ("read tcp 192.0.2.2:5->192.0.2.1:9000: read: no route to host", reason::UNREACHABLE),
            ("Put \"https://h/b\": http2: client connection lost", reason::UNREACHABLE),
            ("tls: failed to verify certificate: x509: certificate signed by unknown authority", reason::UNTRUSTED),
            ("client.PutObject: Bucket quota exceeded", reason::FULL),
            ("unexpected HTTP response (507): 507 Insufficient Storage", reason::FULL),
            ("write /r/data/5d-tmp-1: no space left on device", reason::FULL),
            ("Stat: The specified bucket does not exist", reason::NO_REPOSITORY),
            ("We encountered an internal error, please try again.", reason::STORE_FAILED),
            ("Put \"https://quota-signature.example/timeout/(401)\": x509: expired", reason::UNTRUSTED),
        ] {
            let Some(Complaint::Store(problem, _)) = Complaints::default().take(&retrying(words), Instant::now())
            else {
                panic!("{words}")
            };
            assert!(problem.reason == expected && problem.cause.ends_with(words), "{problem:?}");
        }
    }

    #[test]
    fn a_store_counts_as_failing_until_something_works() {
        let start = Instant::now();
        let mut complaints = Complaints::default();
        let mut at = |seconds, line: &str| match complaints.take(line, start + Duration::from_secs(seconds)) {
            Some(Complaint::Store(_, lasted)) => Some(lasted.as_secs()),
            _ => None,
        };
        let error = retrying("no");
        assert_eq!([at(0, &error), at(30, &error)], [Some(0), Some(30)]);
        assert_eq!(at(31, "Save(<data/5d>) operation successful after 2 retries"), None);
        assert_eq!([at(40, &error), at(50, &error), at(5000, &error)], [Some(0), Some(10), Some(0)]);
    }

    #[test]
    fn a_files_name_says_nothing_of_the_store() {
        for item in ["/volume/quota", "/volume/a\"timeout", "/volume/\"  signature\n"] {
            for words in ["verification failed".into(), format!("read /restore{item}: verification failed")] {
                let line = serde_json::json!({"error": {"message": words}, "item": item}).to_string();
                let Some(Complaint::Item(words)) = Complaints::default().take(&line, Instant::now()) else { panic!() };
                assert_eq!(about_the_store(&words), None);
                assert_eq!(about_the_store(&format!("{words}: dial tcp")).unwrap().reason, reason::UNREACHABLE);
            }
        }
    }

    #[test]
    fn a_list_that_lacks_a_snapshot_is_noticed_unless_that_has_just_been_removed() {
        for (line, expected) in [
            ("could not load snapshots: Access Denied.", "none WrongKey"),
            ("Ignoring \"5d\": failed to load snapshot 5d: invalid data returned", "gap Damaged"),
            ("Ignoring \"5d\": failed to load snapshot 5d: Access Denied.", "gap WrongKey"),
            ("Ignoring \"5d\": failed to load snapshot 5d: The specified key does not exist.", ""),
        ] {
            let found = match Complaints::default().take(line, Instant::now()) {
                Some(Complaint::Store(problem, Duration::MAX)) => format!("none {}", problem.reason),
                Some(Complaint::Gap(problem)) => format!("gap {}", problem.reason),
                other => other.map(|other| format!("{other:?}")).unwrap_or_default(),
            };
            assert_eq!(found, expected);
        }
    }

    #[test]
    fn a_file_or_an_attribute_that_was_not_read_is_named() {
        for (line, expected) in [
            (
                r#"{"message_type":"error","error":{"message":"input/output error"},"item":"/volume/a"}"#,
                r#""/volume/a": input/output error"#,
            ),
            (r#"{"message_type":"error","message":"pack 5d: does not exist\n"}"#, "pack 5d: does not exist"),
            (
                "can not obtain extended attribute user.a for /volume/b:",
                "can not obtain extended attribute user.a for /volume/b",
            ),
        ] {
            assert_eq!(Complaints::default().take(line, Instant::now()), Some(Complaint::Item(expected.into())));
        }
    }
}
