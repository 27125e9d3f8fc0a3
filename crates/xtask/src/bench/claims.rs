//! Timing claims.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicUsize, Ordering},
    time::Instant,
};

use anyhow::{Context, Result};
use lab::{Api, Cluster, wait_for, wait_until};
use serde_json::{Value, json};

use super::{NODE, OUR_CLASS, floor, in_parallel, median, milliseconds, process::Process, watch::Timeline};

pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
pub const VOLUMES: &str = "/api/v1/persistentvolumes";
const CLAIMS: &str = "/api/v1/namespaces/bench/persistentvolumeclaims";
const PODS: &str = "/api/v1/namespaces/bench/pods";
const BURST: usize = 100;
const BURSTS: usize = 3;
/// Begins the command line of each pod's process.
pub const SLEEPER: &str = "sh -c trap exit TERM";

pub struct Bench<'a> {
    pub cluster: &'a Cluster,
    pub api: Api,
    claims: Timeline,
    volumes: Timeline,
    pods: Timeline,
    serial: AtomicUsize,
}

impl<'a> Bench<'a> {
    pub fn start(cluster: &'a Cluster) -> Result<Self> {
        let api = cluster.api();
        cluster.kubectl(&["delete", "--ignore-not-found", "namespace/bench", "storageclass/floor"])?;
        cluster.kubectl(&["create", "namespace", "bench"])?;
        wait_for("the service account", || api.get("-n bench serviceaccount/default").map(Some))?;
        cluster.kubectl(&["wait", "--for=condition=Ready", "storagepool/default"])?;
        floor::start(&api, CLAIMS)?;
        let [claims, volumes, pods] = [CLAIMS, VOLUMES, PODS].map(|path| Timeline::of(&api, path));
        Ok(Self { cluster, claims: claims?, volumes: volumes?, pods: pods?, api, serial: AtomicUsize::new(0) })
    }

    pub fn clear(&self) -> Result<()> {
        self.cluster.kubectl(&["delete", "--wait=false", "namespace/bench", "storageclass/floor"]).map(drop)
    }

    fn names(&self, count: usize) -> Vec<String> {
        (0..count).map(|_| format!("n{}", self.serial.fetch_add(1, Ordering::Relaxed))).collect()
    }

    fn claim(&self, name: &str, class: &str, size: &str, node: Option<&str>) -> Result<()> {
        let spec = json!({"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}});
        let annotations = BTreeMap::from_iter(node.map(|node| (SELECTED_NODE, node)));
        self.api
            .call("POST", CLAIMS, &json!({"metadata": {"name": name, "annotations": annotations}, "spec": spec}))
            .map(drop)
    }

    /// Makes a claim for each of these nodes, as the scheduler leaves it. Returns them and the milliseconds until all were bound.
    pub fn bind(&self, class: &str, size: &str, nodes: &[&str]) -> Result<(Vec<String>, f64)> {
        let names = self.names(nodes.len());
        let began = Instant::now();
        in_parallel(&Vec::from_iter(names.iter().zip(nodes)), |(name, node)| {
            self.claim(name, class, size, Some(node))
        })?;
        let took = self.claims.last(&names, "Bound")? - began;
        Ok((names, milliseconds(took)))
    }

    pub fn volume_of(&self, claim: &str) -> Result<String> {
        let claim = self.api.get(&format!("-n bench pvc/{claim}"))?;
        Ok(claim["spec"]["volumeName"].as_str().context("the claim is not bound")?.into())
    }

    /// Deletes the claims, and returns the milliseconds until their PersistentVolumes were gone.
    pub fn release(&self, claims: &[String]) -> Result<f64> {
        let volumes = claims.iter().map(|claim| self.volume_of(claim)).collect::<Result<Vec<_>>>()?;
        let began = Instant::now();
        in_parallel(claims, |claim| self.api.call("DELETE", &format!("{CLAIMS}/{claim}"), &Value::Null).map(drop))?;
        Ok(milliseconds(self.volumes.last(&volumes, "DELETED")? - began))
    }

    /// Starts pods that have the claim at /data, and returns them and when the last was Ready.
    pub fn start_pods(&self, claim: &str, node: &str, count: usize) -> Result<(Vec<String>, Instant)> {
        let container = json!({"name": "main", "image": "busybox:lab", "volumeMounts": [{"name": "data", "mountPath": "/data"}],
            "command": ["sh", "-c", "trap exit TERM; echo ok > /data/file; sleep inf & wait"]});
        let spec = json!({"nodeSelector": {"kubernetes.io/hostname": node}, "containers": [container],
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]});
        let names = self.names(count);
        in_parallel(&names, |name| {
            self.api.call("POST", PODS, &json!({"metadata": {"name": name}, "spec": spec})).map(drop)
        })?;
        let ready = self.pods.last(&names, "Ready")?;
        Ok((names, ready))
    }

    pub fn stop_pods(&self, pods: &[String]) -> Result<()> {
        in_parallel(pods, |pod| self.api.call("DELETE", &format!("{PODS}/{pod}"), &Value::Null).map(drop))?;
        self.pods.last(pods, "DELETED").map(drop)
    }

    fn claim_to_pod(&self, class: &str) -> Result<f64> {
        let claim = self.names(1);
        let began = Instant::now();
        self.claim(&claim[0], class, "64Mi", None)?;
        let (pods, ready) = self.start_pods(&claim[0], NODE, 1)?;
        self.stop_pods(&pods)?;
        self.release(&claim)?;
        Ok(milliseconds(ready - began))
    }

    /// The controller that leads, and the agent that does the work.
    pub fn processes(&self) -> Result<[Process; 2]> {
        let lease = self.cluster.api().get("-n mountwright lease/mountwright-controller")?;
        let leader = lease["spec"]["holderIdentity"].as_str().context("no controller leads")?;
        let pod = self.cluster.api().get(&format!("-n mountwright pod/{leader}"))?;
        let node = pod["spec"]["nodeName"].as_str().context("the leader has no node")?;
        Ok([
            Process::of_role(&[self.cluster.node(node)], "controller")?,
            Process::of_role(&[self.cluster.node(NODE)], "agent")?,
        ])
    }

    /// Waits until the agents have answered every order, so that one run's last work does not fall into the next.
    pub fn await_quiet(&self) -> Result<()> {
        wait_until("the agents", || {
            let volumes = self.api.get("localvolumes")?;
            let is_settled = |volume: &Value| {
                volume["spec"]["state"] == "Committed"
                    && volume["metadata"]["annotations"].is_null()
                    && volume["status"]["conditions"][0]["observedGeneration"] == volume["metadata"]["generation"]
            };
            Ok(volumes["items"].as_array().is_some_and(|all| all.iter().all(is_settled)))
        })
    }
}

/// The classes take turns, so that the machine's drift hits them alike. The first is the floor.
pub fn compare(bench: &Bench, classes: &[&str], runs: u8) -> Result<()> {
    let mut samples = vec![[const { Vec::new() }; 4]; classes.len()];
    let mut memory = [0.0; 2];
    for (index, class) in (0..runs).flat_map(|_| classes.iter().enumerate()) {
        let (claim, bound) = bench.bind(class, "64Mi", &[NODE])?;
        samples[index][0].push(bound);
        bench.await_quiet()?;
        samples[index][1].push(bench.release(&claim)?);
        samples[index][2].push(bench.claim_to_pod(class)?);
        bench.await_quiet()?;
    }
    for (index, class) in (0..BURSTS).flat_map(|_| classes.iter().enumerate()) {
        let (claims, bound) = bench.bind(class, "64Mi", &[NODE; BURST])?;
        samples[index][3].push(bound);
        bench.await_quiet()?;
        if *class == OUR_CLASS {
            let [controller, agent] = bench.processes()?;
            memory = [controller.resident_mib()?, agent.resident_mib()?];
        }
        bench.release(&claims)?;
        bench.await_quiet()?;
    }
    let medians = Vec::from_iter(samples.into_iter().map(|figures| figures.map(median)));
    println!("| Class | Bound | Deleted | Pod ready | {BURST} at once |\n|---|---|---|---|---|");
    for (class, figures) in classes.iter().zip(&medians) {
        let cells =
            figures.iter().zip(medians[0]).map(|(figure, floor)| format!("{figure:.0} ms, {:.2}x", figure / floor));
        println!("| {class} | {} |", Vec::from_iter(cells).join(" | "));
    }
    println!(
        "\nResident with {BURST} volumes: the controller {:.1} MiB, and the agent {:.1} MiB.",
        memory[0], memory[1]
    );
    Ok(())
}

pub fn fill_one_node(bench: &Bench) -> Result<()> {
    let ([controller, agent], mut claims) = (bench.processes()?, Vec::new());
    println!(
        "| Volumes | For each of the last {BURST} | The agent's processor time in that | Controller | Agent |\n|---|---|---|---|---|"
    );
    for _ in 0..10 {
        let before = agent.processor_time()?;
        let (more, bound) = bench.bind(OUR_CLASS, "16Mi", &[NODE; BURST])?;
        claims.extend(more);
        bench.await_quiet()?;
        let [each, busy] = [bound, milliseconds(agent.processor_time()? - before)].map(|all| all / BURST as f64);
        println!(
            "| {} | {each:.1} ms | {busy:.1} ms | {:.1} MiB | {:.1} MiB |",
            claims.len(),
            controller.resident_mib()?,
            agent.resident_mib()?
        );
    }
    bench.release(&claims).map(drop)
}
