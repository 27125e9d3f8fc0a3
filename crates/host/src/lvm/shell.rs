//! One long-lived `lvm` process. It reads a command from each line, and answers each with one JSON
//! document on a descriptor of its own.

use std::{
    io::{self, BufReader, Read},
    path::Path,
    time::Duration,
};

use serde::Deserialize;
use serde_json::Value;

use crate::command::Dialogue;

/// A command waits for the group's lock, scans the disks and writes a little metadata.
const DEADLINE: Duration = Duration::from_secs(120);
/// `MAX_ARGS` in LVM's source. The shell drops such a line without an answer.
const TOO_MANY_WORDS: usize = 64;
/// Any `--config` makes the shell drop its list of active devices. From 2.03.28 to 2.03.38, LVM keeps that list if
/// only devices with later names have come. It then removes such a volume while it is active, which wedges a thin pool.
const FORGET_DEVICES: &str = "--config=log/verbose=0";
/// A logical volume takes under 1 KiB, and a group holds a few thousand.
const LARGEST_ANSWER: u64 = 32 << 20;

pub(super) struct Shell {
    dialogue: Dialogue,
    pub(super) commands: u32,
}

/// A command has failed, and the shell can still be used.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Refusal {
    #[error("{0:?} cannot be part of an LVM command")]
    NotOneWord(String),
    #[error("an LVM command has fewer than {TOO_MANY_WORDS} words")]
    TooManyWords,
    /// With LVM's own words.
    #[error("{0}")]
    Failed(String),
}

#[derive(Deserialize)]
struct Answer {
    /// Each report is an object whose one field holds the rows.
    #[serde(default)]
    report: Vec<std::collections::HashMap<String, Vec<Value>>>,
    log: Vec<LogLine>,
}

#[derive(Deserialize)]
struct LogLine {
    log_type: String,
    log_object_type: String,
    log_message: String,
}

impl Shell {
    /// `config` is a directory with an lvm.conf that asks for JSON and a command log.
    pub(super) fn start(config: &Path) -> io::Result<Self> {
        let environment = [("LVM_SYSTEM_DIR", config), ("HOME", config), ("LVM_SUPPRESS_FD_WARNINGS", Path::new("1"))];
        Ok(Self { dialogue: Dialogue::start("lvm", &environment, "LVM_REPORT_FD")?, commands: 0 })
    }

    pub(super) fn id(&mut self) -> u32 {
        self.dialogue.id()
    }

    pub(super) fn is_running(&mut self) -> bool {
        self.dialogue.is_running()
    }

    /// Returns the report's rows, or why the command was refused. After an `io::Error` the shell
    /// is of no further use.
    pub(super) fn run(&mut self, words: &[&str]) -> io::Result<Result<Vec<Value>, Refusal>> {
        let words = [words, &[FORGET_DEVICES]].concat();
        if let Some(word) = words.iter().find(|word| !is_one_word(word)) {
            return Ok(Err(Refusal::NotOneWord(word.to_string())));
        }
        if words.len() >= TOO_MANY_WORDS {
            return Ok(Err(Refusal::TooManyWords));
        }
        self.commands += 1;
        let reply = self.dialogue.say(&words.join(" "), DEADLINE)?;
        // Nothing follows a document until the next command, so the buffer can go with it.
        let answer = Answer::read(reply);
        let stderr = self.dialogue.take_errors()?;
        Ok(answer.map_err(|error| io::Error::other(format!("{error} {stderr}")))?.into_rows(&stderr))
    }
}

/// LVM splits a line at white space, and gives quotes and `#` a meaning.
fn is_one_word(word: &str) -> bool {
    !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_graphic() && !b"'\"#\\".contains(&byte))
}

impl Answer {
    fn read(reply: impl Read) -> serde_json::Result<Self> {
        Self::deserialize(&mut serde_json::Deserializer::from_reader(BufReader::new(reply.take(LARGEST_ANSWER))))
    }

    fn into_rows(self, stderr: &str) -> Result<Vec<Value>, Refusal> {
        let status = self.log.last().filter(|line| line.log_type == "status" && line.log_object_type == "cmd");
        if status.is_some_and(|status| status.log_message == "success") {
            return Ok(self.report.into_iter().flat_map(|report| report.into_values()).flatten().collect());
        }
        let errors = self.log.iter().filter(|line| line.log_type == "error").map(|line| line.log_message.as_str());
        Err(Refusal::Failed(errors.chain([stderr]).collect::<Vec<_>>().join(" ").trim().to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn no_text_can_become_a_second_word_or_command() {
        assert!(is_one_word("/dev/disk/by-id/nvme-A_1:0-9"));
        assert!(["", "a b", "a\nlvremove", "#a", "'a", "a\"", "a\t", "é"].iter().all(|word| !is_one_word(word)));
    }

    #[test]
    fn fuzz_reports() {
        let row = r#"{"vg_name":"vg","lv_name":"a","lv_size":"4194304","lv_tags":"x,y=1","pool_lv":"","data_percent":"1.50","metadata_percent":"",
            "lv_health_status":"","lv_attr":"twi-aotz--","vg_uuid":"a-b","lv_uuid":"c-d","lv_kernel_major":"253","lv_kernel_minor":"0",
            "vg_free":"0","vg_extent_size":"4194304","vg_tags":"","vg_missing_pv_count":"0","vg_mda_size":"1044480","vg_mda_free":"520192"}"#;
        let answer = format!(
            r#"{{"report":[{{"lv":[{row}]}}],"log":[{{"log_type":"status","log_object_type":"cmd","log_message":"success"}}]}}"#
        );
        testkit::fuzz(&[answer], |input| {
            let row = Answer::read(input).ok()?.into_rows("").ok()?.pop()?;
            assert!(String::from_utf8_lossy(input).contains("success") || input.contains(&b'\\'));
            let volume: crate::lvm::LogicalVolume = from_value(row.clone()).ok()?;
            let _ = (volume.device(), volume.is_open(), volume.is_suspended(), volume.zeroes_new_blocks());
            from_value::<crate::lvm::VolumeGroup>(row).ok()
        });
    }

    #[test]
    fn an_answer_past_the_limit_is_refused() {
        let padded = |length| Answer::read(io::repeat(b' ').take(length).chain(&br#"{"log":[]}"#[..]));
        assert!(padded(1).is_ok() && padded(LARGEST_ANSWER).is_err());
    }

    #[test]
    fn only_the_commands_own_status_counts_as_success() {
        let line = |kind, object, message| json!({"log_type": kind, "log_object_type": object, "log_message": message});
        let rows = |log| from_value::<Answer>(json!({"report": [{"vg": [{}]}], "log": log})).unwrap().into_rows("");
        assert_eq!(rows(json!([line("warn", "vg", "hm"), line("status", "cmd", "success")])), Ok(vec![json!({})]));
        assert_eq!(
            rows(json!([line("error", "vg", "No."), line("status", "cmd", "failure")])),
            Err(Refusal::Failed("No.".into()))
        );
        assert!(rows(json!([line("status", "vg", "success")])).is_err());
    }
}
