//! A test's corner of the shared cluster.

use std::{collections::BTreeMap, fs::File, ops::Deref, sync::LazyLock};

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;
use lab::{Cluster, Node, wait_for};
use serde_json::{Value, json};

use super::turn::Turn;

/// Test programs run side by side, but clusters that start together starve each other's API servers.
static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| {
    let turn = File::create(concat!(env!("CARGO_TARGET_TMPDIR"), "/starting-a-cluster")).unwrap();
    turn.lock().unwrap();
    crate::start()
});

/// Waits until `check` stops failing.
#[track_caller]
pub fn eventually(what: &str, mut check: impl FnMut() -> Result<()>) {
    wait_for(what, || check().map(Some)).unwrap();
}

/// Waits until the condition is met. Use `eventually` if what was found would help to explain a failure.
#[track_caller]
pub fn until(what: &str, is_met: impl FnMut() -> Result<bool>) {
    lab::wait_until(what, is_met).unwrap();
}

/// Merges `extra` into `base`. Objects merge, and anything else replaces.
pub fn merged(mut base: Value, extra: Value) -> Value {
    match extra {
        Value::Object(fields) if base.is_object() => {
            for (key, value) in fields {
                base[&key] = merged(base[&key].take(), value);
            }
            base
        }
        other => other,
    }
}

/// A namespace, a pool and a class, all called `name`.
pub struct Scene {
    pub name: &'static str,
    _turn: Option<Turn>,
}

impl Deref for Scene {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &CLUSTER
    }
}

/// Each pool makes every StorageNode larger, and each class needs capacity objects. Left in place, they would slow
/// the API server for the tests that follow.
impl Drop for Scene {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        let is_ours = |object: &Value| {
            [&object["metadata"]["name"], &object["parameters"]["pool"], &object["parameters"]["filesystem"]]
                .contains(&&json!(self.name))
        };
        for kind in ["storageclasses", "storagepools"] {
            for object in self.list(kind).unwrap().into_iter().filter(is_ours) {
                self.api().delete(&format!("{kind}/{}", object["metadata"]["name"].as_str().unwrap())).unwrap();
            }
        }
    }
}

impl Scene {
    pub fn shared(name: &'static str) -> Self {
        Self::new(name, Some(Turn::shared()))
    }

    pub fn alone(name: &'static str) -> Self {
        // Meanwhile the tests that share the cluster take their places in the queue.
        LazyLock::force(&CLUSTER);
        Self::new(name, Some(Turn::alone(name)))
    }

    /// A second scene for the same test, under the first one's turn.
    pub fn beside(&self, name: &'static str) -> Self {
        Self::new(name, None)
    }

    fn new(name: &'static str, turn: Option<Turn>) -> Self {
        let scene = Self { name, _turn: turn };
        scene.set_up();
        scene
    }

    pub fn set_up(&self) {
        self.put(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name}}));
        self.class(self.name, json!({}));
        self.pool(json!({}));
        eventually("the service account", || self.object("serviceaccount/default").map(drop));
    }

    #[track_caller]
    pub fn put(&self, object: Value) {
        self.api().apply(&object).unwrap();
    }

    #[track_caller]
    pub fn put_all(&self, objects: impl IntoIterator<Item = Value>) {
        objects.into_iter().for_each(|object| self.put(object));
    }

    /// Runs kubectl in the namespace. `line` is split at spaces.
    pub fn try_run(&self, line: &str) -> Result<String> {
        self.kubectl(&["-n", self.name].into_iter().chain(line.split(' ')).collect::<Vec<_>>())
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.try_run(line).unwrap()
    }

    pub fn object(&self, what: &str) -> Result<Value> {
        self.api().get(&format!("-n {} {what}", self.name))
    }

    pub fn list(&self, what: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.object(what)?["items"].take())?)
    }

    #[track_caller]
    pub fn sh(&self, pod: &str, script: &str) -> String {
        self.exec(self.name, pod, script).unwrap().trim().to_owned()
    }

    pub fn directory(&self) -> String {
        format!("/var/lib/mountwright/pools/{}", self.name)
    }

    /// The pool's storage. How full the machine's own disk is must not decide a test.
    fn storage(&self) -> Value {
        merged(json!({"path": self.directory()}), if self.has_own_disks() { json!({}) } else { json!({"reserve": 0}) })
    }

    /// Applies the pool, and waits until it works.
    pub fn pool(&self, extra: Value) {
        let spec = merged(json!({"nodes": [{"file": self.storage()}]}), extra);
        self.put(json!({"apiVersion": "mountwright.dev/v1alpha1", "kind": "StoragePool", "metadata": {"name": self.name}, "spec": spec}));
        self.await_pool(self.name);
    }

    pub fn await_pool(&self, name: &str) {
        eventually("the pool to be Ready", || {
            let pool = self.object(&format!("storagepool/{name}"))?;
            let ready = &pool["status"]["conditions"][0];
            ensure!(
                ready["status"] == "True" && ready["observedGeneration"] == pool["metadata"]["generation"],
                "{ready}"
            );
            Ok(())
        });
    }

    /// What the pool's Ready condition says.
    pub fn pool_message(&self) -> Result<String> {
        Ok(self.object(&format!("storagepool/{}", self.name))?["status"]["conditions"][0]["message"].to_string())
    }

    /// Gives the pool a limit on node1 and another on node2.
    pub fn limit(&self, limits: [&str; 2]) {
        let entry = |node, limit| json!({"selector": {"matchLabels": {"kubernetes.io/hostname": node}}, "file": merged(self.storage(), json!({"limit": limit}))});
        self.pool(json!({"nodes": [entry("node1", limits[0]), entry("node2", limits[1])]}));
    }

    pub fn class(&self, name: &str, extra: Value) {
        let class = json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name},
            "provisioner": "csi.mountwright.dev", "volumeBindingMode": "WaitForFirstConsumer", "parameters": {"pool": self.name}});
        self.put(merged(class, extra));
    }

    pub fn claim(&self, name: &str, size: &str, extra_spec: Value) -> Value {
        let spec = json!({"storageClassName": self.name, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}});
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"namespace": self.name, "name": name}, "spec": merged(spec, extra_spec)})
    }

    /// A claim as the scheduler leaves it after choosing `node`.
    pub fn claim_on(&self, node: &str, name: &str, size: &str, extra_spec: Value) -> Value {
        merged(
            self.claim(name, size, extra_spec),
            json!({"metadata": {"annotations": {"volume.kubernetes.io/selected-node": node}}}),
        )
    }

    /// A pod of user 1000 that has each claim at `/CLAIM`.
    pub fn pod(&self, name: &str, claims: &[&str], extra_spec: Value) -> Value {
        let mounts: Vec<_> =
            claims.iter().map(|claim| json!({"name": claim, "mountPath": format!("/{claim}")})).collect();
        let volumes: Vec<_> =
            claims.iter().map(|claim| json!({"name": claim, "persistentVolumeClaim": {"claimName": claim}})).collect();
        let command = ["sh", "-c", "trap exit TERM; sleep inf & wait"];
        let spec = json!({"securityContext": {"runAsUser": 1000, "runAsGroup": 1000}, "volumes": volumes,
            "containers": [{"name": "main", "image": "busybox:lab", "command": command, "volumeMounts": mounts}]});
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": self.name, "name": name}, "spec": merged(spec, extra_spec)})
    }

    /// The same as root, with the last claim as a raw device at `path`.
    pub fn pod_with_device(&self, name: &str, claims: &[&str], path: &str, extra_spec: Value) -> Value {
        let mut pod = self.pod(name, claims, merged(json!({"securityContext": {"runAsUser": 0}}), extra_spec));
        let container = &mut pod["spec"]["containers"][0];
        let raw = container["volumeMounts"].as_array_mut().unwrap().pop().unwrap();
        container["volumeDevices"] = json!([{"name": raw["name"], "devicePath": path}]);
        pod
    }

    /// Applies the pod, and waits until it runs.
    pub fn start(&self, pod: &Value) {
        self.put(pod.clone());
        self.await_pod(pod["metadata"]["name"].as_str().unwrap());
    }

    pub fn await_pod(&self, name: &str) {
        let is_ready = |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
        let waited = lab::wait_until(&format!("pod {name} to be Ready"), || {
            let pod = self.object(&format!("pod/{name}"))?;
            Ok(pod["status"]["conditions"].as_array().is_some_and(|conditions| conditions.iter().any(is_ready)))
        });
        waited.unwrap_or_else(|error| panic!("{error}\n{:#?}", self.events()));
    }

    /// Makes the claim `data` and the pod `app`, which writes the file `/data/kept`.
    pub fn app_with_data(&self, extra_claim_spec: Value) -> Value {
        let pod = self.pod("app", &["data"], json!({"nodeSelector": {"kubernetes.io/hostname": "node2"}}));
        self.put(self.claim("data", "32Mi", extra_claim_spec));
        self.start(&pod);
        self.sh("app", "echo precious > /data/kept && sync /data/kept");
        pod
    }

    #[track_caller]
    pub fn recreate_and_read(&self, pod: &Value) {
        self.run("delete pod app --ignore-not-found");
        self.start(pod);
        assert_eq!(self.sh("app", "cat /data/kept"), "precious");
    }

    /// For a claim on node2. Kubelet unstages a volume only after its last pod has gone.
    #[track_caller]
    pub fn await_unstaged(&self, claim: &str) {
        let attached = format!("losetup -j {}/volumes/{}.img", self.directory(), self.volume_of(claim));
        until("it to be unstaged", || Ok(self.on_host(&attached).is_empty()));
    }

    /// The claim's PersistentVolume, once it is bound.
    pub fn volume_of(&self, claim: &str) -> String {
        let bound = || {
            let claim = self.object(&format!("pvc/{claim}"))?;
            ensure!(claim["status"]["phase"] == "Bound", "{:#?}", self.events()?);
            Ok(claim["spec"]["volumeName"].as_str().map(String::from))
        };
        wait_for("the claim to be bound", bound).unwrap()
    }

    pub fn resize(&self, claim: &str, size: &str) {
        self.run(&format!("patch pvc {claim} -p {}", json!({"spec": {"resources": {"requests": {"storage": size}}}})));
    }

    /// Waits until the claim and its PersistentVolume have this size, and nothing is pending.
    #[track_caller]
    pub fn await_size(&self, claim: &str, size: &str) {
        let volume = self.volume_of(claim);
        eventually(&format!("{claim} to have {size}"), || {
            let status = self.object(&format!("pvc/{claim}"))?["status"].take();
            let spec = self.object(&format!("pv/{volume}"))?["spec"].take();
            ensure!(status["capacity"]["storage"] == size && spec["capacity"]["storage"] == size, "{status}");
            ensure!(status["conditions"].is_null() && status["allocatedResourceStatuses"].is_null(), "{status}");
            Ok(())
        });
    }

    /// Starts the pod `app`, which appends to `/data/log` until its first error ends it for good.
    pub fn start_writer(&self, extra_spec: Value) {
        let mut pod = self.pod("app", &["data"], merged(json!({"restartPolicy": "Never"}), extra_spec));
        let script =
            "trap exit TERM; n=0; while :; do n=$((n + 1)); echo $n >> /data/log; sync /data/log; sleep 0.2; done";
        pod["spec"]["containers"][0]["command"] = json!(["sh", "-ec", script]);
        self.start(&pod);
    }

    #[track_caller]
    pub fn assert_writes_go_on(&self) {
        let lines = || self.sh("app", "cat /data/log | wc -l");
        let before = lines();
        until("more writes", || Ok(lines() != before));
        assert_eq!(self.sh("app", "awk '$1 != NR { gaps++ } END { print gaps + 0 }' /data/log"), "0");
    }

    /// The size of the filesystem at `/data` in the pod `app`.
    pub fn mebibytes(&self) -> u64 {
        self.sh("app", "echo $(($(stat -fc '%b * %S' /data) >> 20))").parse().unwrap()
    }

    /// The namespace's Events, to explain a failure.
    pub fn events(&self) -> Result<Vec<String>> {
        let describe = |event: &Value| format!("{}: {}", event["involvedObject"]["name"], event["message"]);
        Ok(self.list("events")?.iter().map(describe).collect())
    }

    /// Waits for a warning on the object that holds every one of `words`.
    #[track_caller]
    pub fn await_warning(&self, object: &str, words: &[&str]) {
        eventually(&format!("a warning on {object} with {words:?}"), || {
            let events = self.list(&format!("events -A --field-selector=type=Warning,involvedObject.name={object}"))?;
            let ours = events.iter().filter(|event| {
                event["involvedObject"]["namespace"].as_str().is_none_or(|namespace| namespace == self.name)
            });
            let messages: Vec<_> = ours.filter_map(|event| event["message"].as_str()).collect();
            ensure!(messages.iter().any(|message| words.iter().all(|word| message.contains(word))), "{messages:#?}");
            Ok(())
        });
    }

    /// Waits until the object has that many Events of this reason, and returns their messages.
    #[track_caller]
    pub fn await_events(&self, object: &str, reason: &str, count: usize) -> Vec<String> {
        let reported = || {
            let events = self.list(&format!("events --field-selector=reason={reason},involvedObject.name={object}"))?;
            ensure!(events.len() >= count, "{:#?}", self.events()?);
            Ok(Some(events.iter().map(|event| event["message"].as_str().unwrap().to_owned()).collect()))
        };
        wait_for(reason, reported).unwrap()
    }

    /// No object of the namespace has had more than five of our Events in a minute.
    #[track_caller]
    pub fn assert_events_are_paced(&self) {
        let mut times: BTreeMap<String, Vec<i64>> = BTreeMap::new();
        let events = self.list("events").unwrap();
        for event in events.iter().filter(|event| event["source"].to_string().contains("mountwright")) {
            let time: Timestamp = event["firstTimestamp"].as_str().unwrap().parse().unwrap();
            times.entry(event["involvedObject"]["uid"].to_string()).or_default().push(time.as_second());
        }
        assert!(!times.is_empty(), "{events:#?}");
        for mut times in times.into_values() {
            times.sort();
            assert!(times.windows(6).all(|six| six[5] - six[0] >= 60), "{:#?}", self.events());
        }
    }

    /// The claim's condition of this type, if it has one.
    pub fn condition(&self, claim: &str, kind: &str) -> Result<Option<Value>> {
        let conditions = self.object(&format!("pvc/{claim}"))?["status"]["conditions"].take();
        Ok(conditions.as_array().into_iter().flatten().find(|condition| condition["type"] == kind).cloned())
    }

    #[track_caller]
    pub fn await_condition(&self, claim: &str, kind: &str, reason: &str, words: &str) {
        eventually(&format!("claim {claim} to say {reason} and {words:?}"), || {
            let found = self.condition(claim, kind)?.unwrap_or_default();
            ensure!(found["reason"] == reason && found["message"].to_string().contains(words), "{found}");
            Ok(())
        });
    }

    #[track_caller]
    pub fn await_no_condition(&self, claim: &str, kind: &str) {
        eventually(&format!("claim {claim} to lose {kind}"), || {
            self.condition(claim, kind)?.map_or(Ok(()), |found| bail!("{found}"))
        });
    }

    /// The files in the pool's directory on the node.
    pub fn files(&self, node: &str) -> Result<Vec<String>> {
        let listing = self.node(node).run(&["ls", "-A", &format!("{}/volumes", self.directory())])?;
        Ok(listing.lines().map(String::from).collect())
    }

    /// Deletes every pod and claim, and waits until no file, loop device, mount or object is left.
    #[track_caller]
    pub fn clear(&self) {
        let ours = |object: &Value| {
            [&object["spec"]["claimRef"], &object["spec"]["claim"]].iter().any(|claim| claim["namespace"] == self.name)
        };
        let volumes = self.list("pv,localvolumes").unwrap().into_iter().filter(ours);
        let names: Vec<String> = volumes.map(|volume| volume["metadata"]["name"].as_str().unwrap().into()).collect();
        for kind in ["pods", "persistentvolumeclaims"] {
            self.api().call("DELETE", &format!("/api/v1/namespaces/{}/{kind}", self.name), &Value::Null).unwrap();
        }
        eventually("everything to go", || {
            ensure!(self.list("pods,pvc")?.is_empty(), "pods or claims are left");
            let left: Vec<_> = self.list("pv,localvolumes")?.into_iter().filter(ours).collect();
            ensure!(left.is_empty(), "{left:#?}");
            for node in self.nodes().into_iter().filter(Node::is_running) {
                let files = self.files(node.name())?;
                ensure!(files.is_empty(), "{} has {files:?}", node.name());
                // A mount keeps its loop device, so no device means no mount either.
                let devices = node.loop_devices()?;
                ensure!(!devices.iter().any(|device| device.deleted), "{devices:?}");
                let paths = node
                    .command("find")
                    .args(["/var/lib/mountwright", "/var/lib/kubelet/pods", "-xdev", "-maxdepth", "4"])
                    .output()?
                    .stdout;
                let traces = format!("{paths}{devices:?}");
                ensure!(!names.iter().any(|name| traces.contains(name)), "{traces}");
            }
            Ok(())
        });
    }

    /// The id of the `agent` or `controller` process on the node, if it runs there.
    pub fn process(&self, node: &Node, role: &str) -> Option<String> {
        let found = node.run(&["pgrep", "-f", &format!("^/usr/local/bin/mountwright {role}")]).ok()?;
        found.lines().next().map(String::from)
    }

    /// Sends the signal to each process of that role on the lab's nodes.
    pub fn signal(&self, role: &str, signal: &str) {
        let pattern = format!("^/usr/local/bin/mountwright {role}");
        let mut processes = Vec::new();
        // A node has one agent, whose children look like it until they have started their programs.
        let flags = if role == "agent" { "-of" } else { "-f" };
        for node in self.nodes() {
            let ids = node.run(&["pgrep", flags, &pattern]).unwrap_or_default();
            processes.extend(ids.lines().map(|id| (id.to_owned(), node.clone())));
        }
        assert!(!processes.is_empty(), "no {role} runs");
        for (id, node) in processes {
            node.run(&["kill", "-s", signal, &id]).unwrap();
        }
    }

    /// The name of the controller's pod that leads.
    pub fn leader(&self) -> Result<String> {
        self.try_run("-n mountwright get lease mountwright-controller -o jsonpath={.spec.holderIdentity}")
    }

    /// The page that the leading controller serves.
    pub fn metrics(&self) -> Result<String> {
        let address =
            self.try_run(&format!("-n mountwright get pod {} -o jsonpath={{.status.podIP}}", self.leader()?))?;
        self.node("node1").run(&["curl", "-fsS", "--noproxy", "*", &format!("http://{address}:8080/metrics")])
    }

    /// Replaces Mountwright's pods, which also spares them kubelet's back-off after a crash.
    pub fn restart_mountwright(&self) {
        self.kubectl(&["-n", "mountwright", "delete", "pods", "--all"]).unwrap();
        self.await_mountwright();
    }

    /// What kubectl prints of the controllers and the agents. Other tests' helpers come and go beside them.
    pub fn own_pods(&self, format: &str) -> anyhow::Result<String> {
        self.kubectl(&["-n=mountwright", "get", "pods", "-l=app.kubernetes.io/component in (agent,controller)", format])
    }

    /// Waits until both controllers and both agents answer.
    pub fn await_mountwright(&self) {
        eventually("Mountwright's pods", || {
            let pods = self.own_pods("--no-headers")?;
            ensure!(
                pods.lines().count() == 4 && pods.lines().all(|line| line.contains("1/1") && line.contains("Running")),
                "{pods}"
            );
            Ok(())
        });
        self.await_pool("default");
    }

    /// Runs `helm upgrade` to an image tag that the nodes have, and waits until the old pods are gone.
    pub fn upgrade_to(&self, tag: &str) {
        self.install(&["--reuse-values", &format!("--set=image.tag={tag},controller.replicas=2")]).unwrap();
        let image = format!("mountwright:{tag}");
        eventually("the old pods to go", || {
            let images = self.own_pods("-o=jsonpath={..spec..image}")?;
            ensure!(images == [image.as_str(); 4].join(" "), "{images}");
            Ok(())
        });
        self.await_mountwright();
    }
}
