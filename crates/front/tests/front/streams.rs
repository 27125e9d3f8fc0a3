//! A directory stream that is read in pieces while other calls change the directory. Two filesystems need not agree
//! on it, so it is held to POSIX: a name that stays shows exactly once, and one that was never there does not show.

use std::{collections::BTreeSet, fs::File, mem::MaybeUninit};

use rustix::{
    fs::{Dir, RawDir},
    io::Errno,
};

/// Room for two short names.
const PIECE: usize = 64;

pub struct Stream {
    tested: File,
    plain: File,
    /// With their inode numbers, because a name that is given to another file has not stayed.
    stayed: BTreeSet<(String, u64)>,
    ever_there: BTreeSet<String>,
    shown: Vec<String>,
}

fn entries(directory: &File) -> BTreeSet<(String, u64)> {
    // A directory that has been removed cannot be read, and is empty.
    let entries = Dir::read_from(directory).into_iter().flatten().map_while(Result::ok);
    let named = entries.map(|entry| (entry.file_name().to_str().unwrap().to_owned(), entry.ino()));
    named.filter(|(name, _)| !is_dots(name)).collect()
}

fn is_dots(name: &str) -> bool {
    name == "." || name == ".."
}

impl Stream {
    pub fn new(tested: File, plain: File) -> Self {
        let stayed = entries(&plain);
        let ever_there = stayed.iter().map(|(name, _)| name.clone()).collect();
        Self { tested, plain, stayed, ever_there, shown: Vec::new() }
    }

    /// Must follow each call that can change the directory.
    pub fn observe(&mut self) {
        let now = entries(&self.plain);
        self.stayed.retain(|entry| now.contains(entry));
        self.ever_there.extend(now.into_iter().map(|(name, _)| name));
    }

    /// Returns false at the end.
    pub fn read_piece(&mut self) -> bool {
        let mut buffer = [MaybeUninit::uninit(); PIECE];
        let mut piece = RawDir::new(&self.tested, &mut buffer);
        loop {
            let name = match piece.next() {
                None | Some(Err(Errno::NOENT)) => break,
                Some(entry) => entry.expect("a stream can be read").file_name().to_str().unwrap().to_owned(),
            };
            assert!(is_dots(&name) || self.ever_there.contains(&name), "a stream shows {name}, which was never there");
            self.shown.push(name);
            if piece.is_buffer_empty() {
                return true;
            }
        }
        for (name, _) in &self.stayed {
            let count = self.shown.iter().filter(|shown| *shown == name).count();
            assert_eq!(count, 1, "how often a stream showed {name}, in {:?}", self.shown);
        }
        false
    }
}
