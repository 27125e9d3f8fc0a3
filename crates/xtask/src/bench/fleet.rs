//! Many nodes, on the real API server and the real controller. Their agents are simulated: they say yes to
//! every order. The real agent of node1 has no part in it, and should not notice.

use std::{
    collections::BTreeMap,
    sync::mpsc::{self, RecvTimeoutError},
    time::Duration,
};

use anyhow::{Result, ensure};
use lab::{Api, wait_until};
use serde_json::{Value, json};
use values::NodePool;

use super::{NODE, OUR_CLASS, claims::Bench, in_parallel, milliseconds, watch::react};

const PREFIX: &str = "simulated-";
const OURS: &str = "/apis/mountwright.dev/v1alpha1";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
/// Kubernetes takes a node for dead after 50 s.
const HEARTBEAT: Duration = Duration::from_secs(20);
const CLAIMS_PER_NODE: usize = 50;
const AT_ONCE: usize = 250;

fn ready(object: &Value, reason: &str) -> Value {
    json!([{"type": "Ready", "status": "True", "reason": reason, "message": "", "lastTransitionTime": "2000-01-01T00:00:00Z",
        "observedGeneration": object["metadata"]["generation"]}])
}

fn simulate_agents(api: &Api) -> Result<()> {
    let is_new =
        |object: &Value| object["status"]["conditions"][0]["observedGeneration"] != object["metadata"]["generation"];
    react(api, &format!("{OURS}/storagenodes"), move |node| {
        let name = node["metadata"]["name"].as_str().filter(|name| name.starts_with(PREFIX) && is_new(node))?;
        let pools: Vec<NodePool> = serde_json::from_value(node["spec"]["pools"].clone()).ok()?;
        let report = |pool: &NodePool| json!({"name": pool.name, "location": pool.location, "digest": pool.digest(), "capacity": "1Ti", "unit": "1Mi"});
        let status = json!({"conditions": ready(node, "Serving"), "pools": Vec::from_iter(pools.iter().map(report))});
        Some(("PATCH", format!("{OURS}/storagenodes/{name}/status"), json!({"status": status})))
    })?;
    react(api, &format!("{OURS}/localvolumes"), move |volume| {
        let meta = &volume["metadata"];
        let spec = &volume["spec"];
        spec["node"].as_str().filter(|node| node.starts_with(PREFIX) && is_new(volume))?;
        let status = json!({"conditions": ready(volume, if spec["state"] == "Erase" { "Erased" } else { "Available" }), "size": spec["size"]});
        let patch = json!({"metadata": {"resourceVersion": meta["resourceVersion"]}, "status": status});
        Some(("PATCH", format!("{OURS}/localvolumes/{}/status", meta["name"].as_str()?), patch))
    })
}

fn join(api: &Api, name: &str) -> Result<()> {
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    api.call(
        "POST",
        "/api/v1/nodes",
        &json!({"metadata": {"name": name, "labels": {"mountwright.dev/node": name}}, "status": status}),
    )?;
    api.call(
        "POST",
        LEASES,
        &json!({"metadata": {"name": name}, "spec": {"holderIdentity": name, "renewTime": renewal(0)}}),
    )
    .map(drop)
}

/// Kubernetes only looks whether a Lease's time has advanced from the first that it saw.
fn renewal(beats: u32) -> String {
    format!("{}-01-01T00:00:00.000000Z", 2100 + beats)
}

fn beat(api: &Api, names: &[String], beats: u32) {
    let patch = json!({"spec": {"renewTime": renewal(beats)}});
    names.iter().for_each(|name| drop(api.call("PATCH", &format!("{LEASES}/{name}"), &patch)));
}

/// The bytes that node1's agent has received from the API server, by the local address of each connection.
fn agents_traffic(bench: &Bench) -> Result<BTreeMap<String, u64>> {
    let sockets =
        bench.cluster.node(NODE).run(&["ss", "--tcp", "--info", "--processes", "--oneline", "dport", "=", ":443"])?;
    let read = |line: &str| {
        let received = line.split_once("bytes_received:")?.1.split(' ').next()?.parse().ok()?;
        Some((line.split_whitespace().nth(3)?.to_owned(), received))
    };
    Ok(sockets.lines().filter(|line| line.contains("\"mountwright\"")).filter_map(read).collect())
}

pub fn measure(bench: &Bench) -> Result<()> {
    simulate_agents(&bench.api)?;
    let names = Vec::from_iter((0..200).map(|number| format!("{PREFIX}{number}")));
    let (_alive, ended) = mpsc::channel::<()>();
    let api = bench.api.clone();
    let all = names.clone();
    std::thread::spawn(move || {
        (1..)
            .take_while(|_| ended.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout))
            .for_each(|beats| beat(&api, &all, beats))
    });

    let [controller, agent] = bench.processes()?;
    println!(
        "| Nodes | Claims | For each of the last 1,000 | The controller's processor time in that | Controller | A bystander agent | Its traffic |"
    );
    println!("|---|---|---|---|---|---|---|");
    let mut traffic = agents_traffic(bench)?;
    ensure!(!traffic.is_empty(), "found no connection of the agent's");
    let at_first: u64 = traffic.values().sum();
    for (step, newcomers) in (1..).zip(names.chunks(20)) {
        in_parallel(newcomers, |name| join(&bench.api, name))?;
        wait_until("the new nodes", || {
            let pool = bench.api.get("storagepool/default")?;
            Ok(pool["status"]["readyNodes"] == step * 20 + bench.cluster.nodes().len())
        })?;
        let nodes =
            Vec::from_iter(newcomers.iter().map(String::as_str).cycle().take(newcomers.len() * CLAIMS_PER_NODE));
        let before = controller.processor_time()?;
        let took =
            nodes.chunks(AT_ONCE).map(|nodes| Ok(bench.bind(OUR_CLASS, "64Mi", nodes)?.1)).sum::<Result<f64>>()?;
        let [each, busy] =
            [took, milliseconds(controller.processor_time()? - before)].map(|all| all / nodes.len() as f64);
        traffic.extend(agents_traffic(bench)?);
        let memory = [controller.resident_mib()?, agent.resident_mib()?];
        let received = traffic.values().sum::<u64>() - at_first;
        println!(
            "| {} | {} | {each:.1} ms | {busy:.1} ms | {:.1} MiB | {:.1} MiB | {received} bytes |",
            step * 20,
            step * nodes.len(),
            memory[0],
            memory[1]
        );
    }
    Ok(())
}
