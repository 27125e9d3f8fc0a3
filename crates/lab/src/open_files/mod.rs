//! Workloads that keep files open. [`Jobs`] are tar, sqlite and a logger, which run until they are told to stop.
//! [`calls`] makes single system calls for a test. The logger and the calls are the program `examples/open_files.rs`.

pub mod calls;
mod jobs;
mod logger;
mod raw;

use anyhow::{Context, Result, bail};

pub use self::jobs::{Jobs, Steps};
use crate::{image, tools, workspace};

/// Busybox, the program as `/open_files`, and the machine's own `/sqlite3` and GNU `/tar`.
pub const IMAGE: &str = "open-files:lab";

impl crate::Cluster {
    /// Imports [`IMAGE`].
    pub fn import_open_files(&self) -> Result<()> {
        workspace::cargo().args(["build", "--workspace", "--locked", "--example=open_files"]).run()?;
        let program = workspace::target_dir().join("debug/examples/open_files");
        let sqlite = tools::find("sqlite3").context("sqlite3 is missing")?;
        let tar = tools::find("tar").context("tar is missing")?;
        let archive = self.dir().join("open-files.tar");
        image::on_busybox(&archive, &[IMAGE.into()], &[&program, &sqlite, &tar])?;
        self.import_image(archive)
    }
}

/// The program's `main`.
pub fn main(args: &[String]) -> Result<()> {
    match args {
        [role, stop, steps] if role == "log" => logger::run(stop.as_ref(), steps.as_ref()),
        [role] if role == "serve" => calls::serve(),
        [role, request @ ..] if role == "ask" => calls::ask(&request.join(" ")),
        _ => bail!("usage: open_files log STOP_FILE STEPS_FILE | serve | ask REQUEST..."),
    }
}
