//! A process that holds descriptors under names, and makes one call at a time when it is asked. So a test decides
//! what is open, written and synced at each moment, and learns each call's exact error.
//!
//! | Request | Call |
//! |---|---|
//! | `open NAME PATH HOW` | `HOW` is `read`, `change`, `append`, `create` (exclusively) or `truncate`. |
//! | `read NAME LENGTH` | Reads at the descriptor's offset, after it has dropped the file's clean pages. |
//! | `write NAME TEXT` | Writes at the descriptor's offset. |
//! | `fill NAME FIRST END` | Writes those [`mebibytes`]. |
//! | `sync NAME`, `close NAME`, `lock NAME` | The lock is an exclusive `flock` that does not wait. |
//! | `map NAME`, `peek NAME OFFSET LENGTH`, `poke NAME OFFSET TEXT` | Maps the file, and uses the mapping. |
//! | `opendir NAME PATH`, `readdir NAME COUNT` | Gives up to that many further names. |
//! | `cd PATH` | Changes the working directory. |

use std::collections::BTreeMap;
use std::fs::{self, File, ReadDir};
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::ops::Range;
use std::os::unix::net::{UnixListener, UnixStream};

use anyhow::{Context, Result, bail};
use rustix::fs::{Advice, FlockOperation, fadvise, flock};

use super::raw::{self, Mapping};
use crate::wait_for;

const SOCKET: &str = "/tmp/calls";

/// What a call gave, or its error's number.
pub type Answer = Result<String, i32>;

/// Text of one mebibyte for each number, which no other number has.
pub fn mebibytes(numbers: Range<u32>) -> String {
    numbers.map(|number| format!("{number:07}\n").repeat(1 << 17)).collect()
}

/// Passes the request to the process that serves, and prints its [`Answer`] as JSON.
pub(super) fn ask(request: &str) -> Result<()> {
    let mut stream = wait_for("the process that makes the calls", || Ok(Some(UnixStream::connect(SOCKET)?)))?;
    stream.write_all(request.as_bytes())?;
    stream.shutdown(Shutdown::Write)?;
    println!("{}", io::read_to_string(stream)?);
    Ok(())
}

pub(super) fn serve() -> Result<()> {
    let mut held = Held::default();
    for stream in UnixListener::bind(SOCKET)?.incoming() {
        let mut stream = stream?;
        let request = io::read_to_string(&stream)?;
        let reply = match held.answer(&request) {
            Ok(answer) => serde_json::to_string(&answer)?,
            Err(error) => format!("{error:#}"),
        };
        stream.write_all(reply.as_bytes())?;
    }
    Ok(())
}

#[derive(Default)]
struct Held {
    files: BTreeMap<String, File>,
    mappings: BTreeMap<String, Mapping>,
    directories: BTreeMap<String, ReadDir>,
}

impl Held {
    /// An error says that the request makes no sense.
    fn answer(&mut self, request: &str) -> Result<Answer> {
        match self.call(request) {
            Ok(text) => Ok(Ok(text)),
            Err(error) => error.downcast_ref().and_then(io::Error::raw_os_error).map(Err).ok_or(error),
        }
    }

    fn call(&mut self, request: &str) -> Result<String> {
        let mut found = Vec::new();
        match Vec::from_iter(request.split(' '))[..] {
            ["open", name, path, how] => drop(self.files.insert(name.into(), open(path, how)?)),
            ["read", name, length] => {
                let file = self.file(name)?;
                fadvise(file, 0, None, Advice::DontNeed).map_err(io::Error::from)?;
                file.take(length.parse()?).read_to_end(&mut found)?;
            }
            ["write", name, text] => self.file(name)?.write_all(text.as_bytes())?,
            ["fill", name, first, end] => {
                self.file(name)?.write_all(mebibytes(first.parse()?..end.parse()?).as_bytes())?
            }
            ["sync", name] => self.file(name)?.sync_all()?,
            ["close", name] => raw::close(self.files.remove(name).context("no such file is open")?)?,
            ["lock", name] => {
                flock(self.file(name)?, FlockOperation::NonBlockingLockExclusive).map_err(io::Error::from)?
            }
            ["map", name] => {
                let mapping = Mapping::of(self.file(name)?)?;
                self.mappings.insert(name.into(), mapping);
            }
            ["peek", name, offset, length] => {
                let mapping = self.mapping(name)?;
                found.extend((offset.parse()?..).take(length.parse()?).map(|offset| mapping.read(offset)));
            }
            ["poke", name, offset, text] => {
                let mapping = self.mapping(name)?;
                (offset.parse()?..).zip(text.bytes()).for_each(|(offset, byte)| mapping.write(offset, byte));
            }
            ["opendir", name, path] => drop(self.directories.insert(name.into(), fs::read_dir(path)?)),
            ["readdir", name, count] => {
                let directory = self.directories.get_mut(name).context("no such directory is open")?;
                for entry in directory.take(count.parse()?) {
                    writeln!(found, "{}", entry?.file_name().display())?;
                }
            }
            ["cd", path] => std::env::set_current_dir(path)?,
            _ => bail!("cannot make sense of {request:?}"),
        }
        Ok(String::from_utf8(found)?)
    }

    fn file(&self, name: &str) -> Result<&File> {
        self.files.get(name).context("no such file is open")
    }

    fn mapping(&self, name: &str) -> Result<&Mapping> {
        self.mappings.get(name).context("no such file is mapped")
    }
}

fn open(path: &str, how: &str) -> Result<File> {
    let mut options = File::options();
    match how {
        "read" => options.read(true),
        "change" => options.read(true).write(true),
        "append" => options.append(true),
        "create" => options.read(true).write(true).create_new(true),
        "truncate" => options.write(true).truncate(true),
        _ => bail!("cannot open a file to {how:?}"),
    };
    Ok(options.open(path)?)
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;

    #[test]
    fn each_call_gives_its_result_or_its_errors_number() {
        let dir = tempfile::tempdir().unwrap();
        let dir = dir.path().display();
        let mut held = Held::default();
        for (request, expected) in [
            (&*format!("open f {dir}/f read"), Err(Errno::NOENT)),
            (&format!("open f {dir}/f create"), Ok("")),
            ("write f abcdef", Ok("")),
            ("map f", Ok("")),
            ("poke f 1 XY", Ok("")),
            ("peek f 2 3", Ok("Yde")),
            ("lock f", Ok("")),
            (&format!("open g {dir}/f read"), Ok("")),
            ("lock g", Err(Errno::AGAIN)),
            ("read g 4", Ok("aXYd")),
            ("read g 4", Ok("ef")),
            ("write g more", Err(Errno::BADF)),
            ("close g", Ok("")),
            (&format!("opendir d {dir}"), Ok("")),
            ("readdir d 5", Ok("f\n")),
        ] {
            let expected = expected.map(String::from).map_err(Errno::raw_os_error);
            assert_eq!(held.answer(request).unwrap(), expected, "{request}");
        }
        assert!(held.answer("close g").is_err());
    }
}
