//! From the kill of a client until a read on an open descriptor returns, beside the client's own start-up.

use std::{
    os::unix::fs::FileExt,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use lab::minio::ROOT;
use rustix::{
    fs::OFlags,
    process::{Resource, Rlimit, getrlimit, setrlimit},
};

use super::{Client, Mounted, speed::SMALL};
use crate::bench::{NODE, claims::Bench, median, milliseconds, process::Process, repair};

const KILLS: usize = 11;
/// Lets the work after a pause end.
const REST: Duration = Duration::from_millis(1200);
const HELD: &str = "held";

/// In milliseconds.
pub(super) struct Pause {
    client: &'static str,
    start_up: f64,
    pause: f64,
}

/// Makes the files through the other mount, so that no cache of the front's has them.
pub(super) fn prepare(client: Client, bare: &Mounted) -> Result<()> {
    SMALL.write(bare, HELD)?;
    SMALL.await_stored(client, HELD)
}

/// Only the client of this mount may run.
pub(super) fn measure(bench: &Bench, client: Client, kept: &Mounted) -> Result<Pause> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    kept.await_entry(HELD)?;
    let open = |number| kept.open(&format!("{HELD}/{number}"), OFlags::RDONLY);
    let files = (0..SMALL.count).map(open).collect::<Result<Vec<_>>>()?;

    let mut pauses = Vec::new();
    // Each file is read for the first time, so only a client can answer.
    for file in files.iter().rev().step_by(SMALL.count / KILLS).take(KILLS) {
        std::thread::sleep(REST);
        let clients = Process::all(&bench.cluster.node(NODE), client.program())?;
        ensure!(clients.len() == 1, "{} clients run", clients.len());
        let began = Instant::now();
        clients[0].kill()?;
        file.read_exact_at(&mut [0], 0).context("a read after the kill has failed")?;
        pauses.push(milliseconds(began.elapsed()));
    }
    for file in files {
        file.read_exact_at(&mut [0], 0).context("a file has not survived")?;
    }
    Ok(Pause { client: client.program(), start_up: start_up(bench, client, kept)?, pause: median(pauses) })
}

fn start_up(bench: &Bench, client: Client, kept: &Mounted) -> Result<f64> {
    let mut filesystem = bench.api.get(&format!("remotefilesystem/{}", kept.name))?;
    let mut command: Vec<String> = serde_json::from_value(filesystem["spec"]["fuse"]["command"].take())?;
    // The keeper gives its own client the keys and a cache.
    if let Client::Rclone(..) = client {
        command.push(format!("--s3-access-key-id={}", ROOT[0]));
        command.push(format!("--s3-secret-access-key={}", ROOT[1]));
        command.push("--cache-dir=/tmp/cache-alone".into());
    }
    repair::start_up(bench, &kept.name, &Vec::from_iter(command.iter().map(String::as_str)), &format!("{HELD}/0"))
}

pub(super) fn print(pauses: &[Pause]) {
    println!(
        "| Client | Its start-up | Kill to read, with {} open files | Difference |\n|---|---|---|---|",
        SMALL.count
    );
    for Pause { client, start_up, pause } in pauses {
        println!("| {client} | {start_up:.0} ms | {pause:.0} ms | {:+.0} ms |", pause - start_up);
    }
}
