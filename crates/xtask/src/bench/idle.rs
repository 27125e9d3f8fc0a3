//! What Mountwright does while nothing happens, with 100 volumes of which one is mounted.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;

use super::{NODE, OUR_CLASS, claims::Bench};

const SPAN: Duration = Duration::from_secs(120);

/// The API server's count of writes by resource. It does not say whose they are.
fn writes(bench: &Bench) -> Result<BTreeMap<String, f64>> {
    let mut counts = BTreeMap::new();
    for line in bench
        .cluster
        .kubectl(&["get", "--raw=/metrics"])?
        .lines()
        .filter(|line| line.starts_with("apiserver_request_total{"))
    {
        let label = |name: &str| {
            line.split(&format!(",{name}=\"")).nth(1).and_then(|rest| rest.split('"').next()).unwrap_or_default()
        };
        if !["GET", "LIST", "WATCH"].contains(&label("verb")) {
            *counts.entry(label("resource").into()).or_default() +=
                line.rsplit(' ').next().unwrap_or_default().parse::<f64>()?;
        }
    }
    Ok(counts)
}

pub fn measure(bench: &Bench) -> Result<()> {
    let (claims, _) = bench.bind(OUR_CLASS, "64Mi", &[NODE; 100])?;
    let (pods, _) = bench.start_pods(&claims[0], NODE, 1)?;
    bench.await_quiet()?;
    // Statuses that only people read are written a second or two after a change.
    std::thread::sleep(Duration::from_secs(5));
    let processes = bench.processes()?;
    let lines = || {
        Ok::<_, anyhow::Error>(
            bench
                .cluster
                .kubectl(&["-n", "mountwright", "logs", "--tail=-1", "-l", "app.kubernetes.io/name=mountwright"])?
                .lines()
                .count(),
        )
    };
    let logged = lines()?;
    let written = writes(bench)?;
    let busy = [processes[0].processor_time()?, processes[1].processor_time()?];
    std::thread::sleep(SPAN);
    let share = |index: usize| {
        Ok::<_, anyhow::Error>(100.0 * (processes[index].processor_time()? - busy[index]).div_duration_f64(SPAN))
    };
    println!("In {SPAN:?}, the controller took {:.2}% of a core, and the agent {:.2}%.", share(0)?, share(1)?);
    let new =
        writes(bench)?.into_iter().map(|(resource, count)| (count - written.get(&resource).unwrap_or(&0.0), resource));
    println!(
        "Writes by anyone: {:?}. New log lines: {}.",
        Vec::from_iter(new.filter(|(count, _)| *count > 0.0)),
        lines()? - logged
    );
    bench.stop_pods(&pods)?;
    bench.release(&claims).map(drop)
}
