//! One file in which the test and its clients note what they do, in the order in which it happens.
//! A failing test prints the end. `FRONT_JOURNAL` names a file that then gets all of it.

use std::{
    env,
    fmt::Display,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
};

/// Begins each line about a request that a client has got. Most lines are those.
const DETAIL: &str = "        ";
const CRASH: &str = "CRASH";

pub struct Journal {
    path: PathBuf,
    file: File,
}

impl Journal {
    pub fn open(dir: &Path) -> Self {
        let path = dir.join("journal");
        let file = File::options().create(true).append(true).open(&path).unwrap();
        Self { path, file }
    }

    pub fn note(&self, text: impl Display) {
        (&self.file).write_all(format!("{text}\n").as_bytes()).unwrap();
    }

    pub fn note_detail(&self, text: impl Display) {
        self.note(format_args!("{DETAIL}{text}"));
    }

    pub fn note_crash(&self, text: impl Display) {
        self.note(format_args!("{CRASH} {text}"));
    }

    pub fn crashes(&self) -> usize {
        fs::read_to_string(&self.path).unwrap().lines().filter(|line| line.starts_with(CRASH)).count()
    }

    /// The last calls and crashes, and for the very last of them the clients' requests too.
    pub fn print_end(&self) {
        let text = fs::read_to_string(&self.path).unwrap_or_default();
        let lines = Vec::from_iter(text.lines());
        let (earlier, last) = lines.split_at(lines.len().saturating_sub(60));
        let earlier = Vec::from_iter(earlier.iter().copied().filter(|line| !line.starts_with(DETAIL)));
        let earlier = &earlier[earlier.len().saturating_sub(40)..];
        eprintln!("{}\n{}", earlier.join("\n"), last.join("\n"));
        if let Some(copy) = env::var_os("FRONT_JOURNAL")
            && let Err(error) = fs::write(copy, &text)
        {
            eprintln!("cannot copy the journal: {error}");
        }
    }
}
