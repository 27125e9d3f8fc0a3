//! Chooses the next call from a seed and from the state of the plain directory.
//! There are few names, so calls meet on the same files. Most calls are aimed to succeed, and the rest test the errors.

use fastrand::Rng;
use rustix::fs::{FileType, OFlags};

use crate::{
    calls::{At, Call, NOISE, Side, kind},
    locker::{Kind, Lock, Wish},
};

const FILE_NAMES: [&str; 4] = ["a", "b", "c", "f"];
const DIRECTORY_NAMES: [&str; 3] = ["x", "y", "z"];
const MOST_FILES: usize = 6;
const MOST_DIRECTORIES: usize = 3;
/// The largest request that FUSE sends by default.
const MIB: usize = 1 << 20;

pub struct Chooser {
    pub random: Rng,
    pub has_links: bool,
}

impl Chooser {
    pub fn call(&mut self, plain: &Side) -> Call {
        let file = self.random.usize(..MOST_FILES);
        match plain.files.get(&file) {
            _ if self.random.u8(..100) < 33 => self.call_by_name(plain),
            None => self.open(plain, file),
            // The end of a directory is each filesystem's own matter, and so is the result of seeking it.
            Some(held) if held.metadata().unwrap().is_dir() => Call::Close { file },
            Some(held) => self.call_on(file, held.metadata().unwrap().len()),
        }
    }

    fn open(&mut self, plain: &Side, file: usize) -> Call {
        let mut flags = self.pick(&[OFlags::RDONLY, OFlags::WRONLY, OFlags::RDWR, OFlags::RDWR, OFlags::RDWR]);
        for (flag, percent) in [(OFlags::CREATE, 60), (OFlags::EXCL, 20), (OFlags::TRUNC, 20), (OFlags::APPEND, 30)] {
            flags.set(flag, self.random.u8(..100) < percent);
        }
        let at = if flags.contains(OFlags::CREATE) { self.place(plain, &FILE_NAMES) } else { self.file(plain) };
        Call::Open { file, at, flags }
    }

    fn call_on(&mut self, file: usize, length: u64) -> Call {
        match self.random.u8(..100) {
            0..35 => {
                let size = self.size();
                let noise = self.random.usize(..NOISE.len() - size);
                Call::Write { file, offset: self.offset(length), size, noise }
            }
            35..50 => Call::Read { file, offset: self.offset(length), size: self.size(), uncached: self.random.bool() },
            50..58 => Call::Read { file, offset: Some(0), size: length as usize + 1, uncached: true },
            58..71 => Call::Close { file },
            71..75 => Call::CloseDuplicate { file },
            75..81 => Call::Ftruncate { file, size: self.random.u64(..length + 3000) },
            81..85 => Call::Fsync { file },
            85..90 => Call::Fstat { file },
            90..92 => Call::SeekToEnd { file },
            92..94 => Call::Futimens { file, seconds: self.seconds() },
            _ => {
                let range = Kind::Ofd { start: self.random.i64(0..8), length: self.random.i64(0..4) };
                let kind = self.pick(&[Kind::Flock, range]);
                let wish = self.pick(&[Wish::Shared, Wish::Exclusive, Wish::Unlock]);
                Call::Lock { file, lock: Lock { kind, wish, waits: false } }
            }
        }
    }

    fn call_by_name(&mut self, plain: &Side) -> Call {
        match self.random.u8(..if self.has_links { 112 } else { 100 }) {
            0..14 => Call::Mkdir(self.place(plain, &DIRECTORY_NAMES)),
            14..21 => Call::Rmdir(self.directory(plain)),
            21..33 => Call::Unlink(self.file(plain)),
            33..51 => Call::Rename(self.file(plain), self.place(plain, &FILE_NAMES)),
            51..62 => Call::Rename(self.directory(plain), self.place(plain, &DIRECTORY_NAMES)),
            62..72 => Call::Stat(self.file(plain)),
            72..75 => Call::Stat(self.directory(plain)),
            75..80 => Call::Truncate { at: self.file(plain), size: self.random.u64(..10_000) },
            80..84 => Call::Utimens { at: self.file(plain), seconds: self.seconds() },
            84..94 => Call::List(self.directory_to_list(plain)),
            94..100 => {
                Call::HoldDirectory { directory: self.random.usize(1..MOST_DIRECTORIES), at: self.directory(plain) }
            }
            100..106 => Call::Link(self.file(plain), self.place(plain, &FILE_NAMES)),
            106..109 => Call::Symlink { target: self.any_name().into(), at: self.place(plain, &FILE_NAMES) },
            _ => Call::Readlink(self.existing(plain, &FILE_NAMES, FileType::Symlink)),
        }
    }

    pub fn directory_to_list(&mut self, plain: &Side) -> At {
        if self.random.bool() { At(self.held_directory(plain), ".".into()) } else { self.directory(plain) }
    }

    fn file(&mut self, plain: &Side) -> At {
        self.existing(plain, &FILE_NAMES, FileType::RegularFile)
    }

    fn directory(&mut self, plain: &Side) -> At {
        self.existing(plain, &DIRECTORY_NAMES, FileType::Directory)
    }

    /// Most often a path that names something of this kind.
    fn existing(&mut self, plain: &Side, names: &[&'static str], wanted: FileType) -> At {
        for _ in 0..self.random.u8(..10) {
            let at = self.place(plain, names);
            if plain.stat(&at).is_ok_and(|stat| kind(&stat) == wanted) {
                return at;
            }
        }
        self.place(plain, names)
    }

    /// Most often one of `names`, in a directory that exists.
    fn place(&mut self, plain: &Side, names: &[&'static str]) -> At {
        let base = self.held_directory(plain);
        let mut path = String::new();
        for _ in 0..self.random.u8(..3) {
            let deeper = format!("{path}{}/", self.pick(&DIRECTORY_NAMES));
            if self.is_rare() || plain.stat(&At(base, deeper.clone())).is_ok() {
                path = deeper;
            }
        }
        path += if self.is_rare() { self.any_name() } else { self.pick(names) };
        At(base, path)
    }

    fn held_directory(&mut self, plain: &Side) -> usize {
        if self.random.bool() { 0 } else { *self.random.choice(plain.directories.keys()).unwrap() }
    }

    fn any_name(&mut self) -> &'static str {
        if self.random.bool() { self.pick(&FILE_NAMES) } else { self.pick(&DIRECTORY_NAMES) }
    }

    fn size(&mut self) -> usize {
        match self.random.u8(..100) {
            0..2 => self.random.usize(MIB + 1..MIB + MIB / 4),
            2..30 => self.random.usize(1..20_000),
            _ => self.random.usize(1..200),
        }
    }

    fn offset(&mut self, length: u64) -> Option<u64> {
        match self.random.u8(..10) {
            0..4 => None,
            4..9 => Some(self.random.u64(..=length)),
            _ => Some(length + self.random.u64(..10_000)),
        }
    }

    fn seconds(&mut self) -> u64 {
        self.random.u64(1_000_000_000..1_500_000_000)
    }

    fn is_rare(&mut self) -> bool {
        self.random.u8(..30) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }
}
