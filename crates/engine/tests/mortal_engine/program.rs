//! Takes a snapshot of the volume `a`, or does one end of a slice of its move to `b`, in a process that really dies,
//! with no destructor run, or that hangs. It is also the guard of each freeze in the engine's tests.

use std::{
    fs::File,
    path::Path,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use mountwright_engine::{Engine, Intake, SnapshotSpec, Source, VolumeSpec};
use values::{
    Bytes, NodePool, VolumeId,
    transfer::{Step, Succession},
};

type Outcome = Result<(), Box<dyn std::error::Error>>;

const USAGE: &str = "usage: HOME POOL FILESYSTEM MAX_PAUSE_SECONDS STEP|hang|PATH
   or: receive|send|close-and-send SOCKET HOME POOL FILESYSTEM SIZE STEP";

/// The number of the step to die after. Or else, for the step that freezes, `hang` or a path at which to thaw.
static FATE: OnceLock<String> = OnceLock::new();
static PASSED: AtomicUsize = AtomicUsize::new(0);

fn passed(step: &str) {
    let fate = FATE.wait();
    if *fate == (PASSED.fetch_add(1, Ordering::Relaxed) + 1).to_string() {
        println!("{}", host::steps::outline(step));
        std::process::exit(9);
    }
    if fate.starts_with('/') && step.starts_with("freeze") {
        host::freeze::thaw(&File::open(fate).unwrap()).unwrap();
    }
    while fate == "hang" && step.starts_with("freeze") {
        println!("frozen");
        std::thread::park();
    }
}

/// A sender connects to the socket too, so the test never waits for it to listen.
fn transfer(role: &str, socket: &Path, engine: &Engine, pool: NodePool, spec: VolumeSpec) -> Outcome {
    let old = "a".parse()?;
    let new = "b".parse()?;
    if role == "receive" {
        let intake = Intake { source: "a".into(), socket: socket.into(), bytes_per_second: None };
        engine.receive(&new, "first", &VolumeSpec { standby: true, ..spec }, &pool, &intake)?;
        return Ok(());
    }
    let stream = host::socket::connect(socket)?;
    let filesystem = spec.filesystem;
    if role == "close-and-send" {
        let succession = Some(Succession { successor: "b".into(), step: Step::Close });
        engine.follow_succession(&old, &VolumeSpec { succession, ..spec })?;
    }
    Ok(engine.send(stream, &Source { id: old, pool, filesystem, max_pause: Duration::from_secs(600) }, &new)?)
}

fn main() -> Outcome {
    let args = Vec::from_iter(std::env::args().skip(1));
    match &Vec::from_iter(args.iter().map(String::as_str))[..] {
        [host::freeze::GUARD_COMMAND, limit] => host::freeze::guard(Duration::from_millis(limit.parse()?))?,
        [home, pool, filesystem, max_pause_seconds, fate] => {
            let engine = Engine::new(Path::new("/"), Path::new(home))?;
            let pool: NodePool = serde_json::from_str(pool)?;
            let volume = Source {
                id: "a".parse()?,
                pool: pool.clone(),
                filesystem: serde_json::from_value((*filesystem).into())?,
                max_pause: Duration::from_secs(max_pause_seconds.parse()?),
            };
            let spec = SnapshotSpec { volume, origin: None };
            FATE.get_or_init(|| fate.to_string());
            host::steps::observe(passed);
            while engine.snapshot(&VolumeId::for_snapshot("s"), &pool.location, Some(&spec))?.ensure_whole().is_err() {}
        }
        [role @ ("receive" | "send" | "close-and-send"), socket, home, pool, filesystem, size, fate] => {
            let engine = Engine::new(Path::new("/"), Path::new(home))?;
            let pool: NodePool = serde_json::from_str(pool)?;
            let spec = VolumeSpec {
                pool: pool.name.clone(),
                location: pool.location.clone(),
                size: Bytes(size.parse()?),
                filesystem: serde_json::from_value((*filesystem).into())?,
                root: Default::default(),
                claim: None,
                source: None,
                standby: false,
                succession: None,
            };
            FATE.get_or_init(|| fate.to_string());
            host::steps::observe(passed);
            transfer(role, Path::new(socket), &engine, pool, spec)?;
        }
        _ => return Err(USAGE.into()),
    }
    Ok(())
}
