//! Takes a snapshot of the volume `a` in a process that really dies, with no destructor run, or that hangs.
//! It is also the guard of each freeze in the engine's tests.

use std::{
    fs::File,
    path::Path,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use mountwright_engine::{Engine, SnapshotSpec, Source};
use values::{NodePool, VolumeId};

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

fn main() -> Result<(), Box<dyn std::error::Error>> {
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
        _ => return Err("usage: HOME POOL FILESYSTEM MAX_PAUSE_SECONDS STEP|hang|PATH".into()),
    }
    Ok(())
}
