//! NFS with a real Ganesha on node1, and the guest's kernel as its client.

mod durability;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::common::{Scene, eventually, merged, until};

const EXPORTS: &str = "/var/lib/kubelet/plugins/csi.mountwright.dev/exports";

impl Scene {
    /// Makes the ReadWriteMany claim `data`, with its volume on node1. XFS is the harder case for
    /// file handles, and grows on a machine that is itself a container.
    fn shared_claim(&self) {
        self.claim_of("data", "xfs", "ReadWriteMany");
    }

    /// Makes a claim with its volume on node1.
    fn claim_of(&self, name: &str, filesystem: &str, mode: &str) {
        let class = format!("{}-{filesystem}", self.name);
        let parameters = json!({"csi.storage.k8s.io/fstype": filesystem});
        self.class(&class, json!({"allowVolumeExpansion": true, "parameters": parameters}));
        self.put(self.claim_on("node1", name, "32Mi", json!({"storageClassName": class, "accessModes": [mode]})));
    }

    /// Shares the claim `data` with everyone's root, and returns the endpoint.
    fn share_with_all(&self) -> Value {
        self.share("all", json!({"clients": ["0.0.0.0/0"], "rootSquash": false, "service": {"type": "NodePort"}}));
        self.await_share("all", "Serving");
        self.object("nfsshare/all").unwrap()["status"]["endpoints"][0].take()
    }

    /// The same with a new claim, once the guest can mount it.
    fn open_share(&self, filesystem: &str) -> Value {
        self.claim_of("data", filesystem, "ReadWriteMany");
        let endpoint = self.share_with_all();
        eventually("the node port", || self.at_endpoint(&endpoint, "vers=4.2", "true").map(drop));
        endpoint
    }

    /// A pod on the guest, in an image that has flock.
    fn client_pod(&self, name: &str, script: &str) -> Value {
        let mut pod = merged(self.pod_on_host(name, &["data"]), json!({"spec": {"restartPolicy": "Never"}}));
        pod["spec"]["containers"][0]["image"] = json!("mountwright:dev");
        pod["spec"]["containers"][0]["command"] = json!(["sh", "-ec", format!("trap exit TERM; {script}")]);
        pod
    }

    /// Starts the pod `app`, which locks `/data/log` and appends to it until its first error.
    fn start_lock_holder(&self) {
        let script = "exec 9>> /data/log; flock 9; n=0
            while :; do n=$((n + 1)); read now rest < /proc/uptime; echo $n $now >&9; sync /data/log; sleep 0.2; done";
        self.start(&self.client_pod("app", script));
        eventually("the first write", || self.exec(self.name, "app", "test -s /data/log").map(drop));
    }

    fn address_of(&self, export: &str) -> String {
        self.run(&format!("-n mountwright get service {export} -o jsonpath={{.spec.clusterIP}}"))
    }

    /// Within one mount the client's kernel refuses by itself. From another, it takes the server.
    #[track_caller]
    fn assert_locked(&self, export: &str) {
        let endpoint = json!({"host": self.address_of(export), "port": 2049, "path": "/"});
        assert_eq!(
            self.at_endpoint(&endpoint, "vers=4.2,nosharecache", "flock -n -E 7 log true || echo $?").unwrap(),
            "7"
        );
    }

    /// Asks for the root from a port that any user of the guest can have. A mount would share the
    /// connection that the kernel has already.
    fn status_for_an_ordinary_user(&self, export: &str) -> String {
        let call: [u32; 20] = [1 << 31 | 76, 1, 0, 2, 100_003, 4, 1, 1, 20, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 24];
        let bytes: String =
            call.iter().flat_map(|word| word.to_be_bytes()).map(|byte| format!("\\x{byte:02x}")).collect();
        let script =
            format!("exec <> /dev/tcp/{}/2049; printf '{bytes}' >&0; od -An -j31 -N1 -tu1", self.address_of(export));
        self.host().run(&["bash", "-ec", &script]).unwrap().trim().into()
    }

    fn on_server(&self, script: &str) -> String {
        self.node("node1").run(&["sh", "-ec", script]).unwrap().trim().to_owned()
    }

    /// Mounts the share's endpoint on the guest itself, runs the script there, and unmounts it.
    pub fn as_outsider(&self, share: &str, script: &str) -> Result<String> {
        let endpoint = self.object(&format!("nfsshare/{share}"))?["status"]["endpoints"][0].take();
        self.at_endpoint(&endpoint, "vers=4.1", script)
    }

    fn at_endpoint(&self, endpoint: &Value, options: &str, script: &str) -> Result<String> {
        let mount = mount_command(endpoint, options, "$d")?;
        let unmount = unmount_command("$d");
        let script = format!("d=$(mktemp -d); {mount}; trap 'cd /; {unmount}' EXIT; cd $d; {script}");
        Ok(self.host().run(&["sh", "-ec", &script])?.trim().to_owned())
    }
}

fn mount_command(endpoint: &Value, options: &str, point: &str) -> Result<String> {
    let (host, path) = endpoint["host"].as_str().zip(endpoint["path"].as_str()).context("no endpoint")?;
    Ok(format!("mount -t nfs4 -o {options},addr={host},port={} {host}:{path} {point}", endpoint["port"]))
}

/// A container that is being created has a copy of the node's mounts. If it dropped the last one after the server had
/// gone, it would wait minutes to end the session. Removing the directory takes the mount out of every namespace.
fn unmount_command(point: &str) -> String {
    format!("umount {point}; rmdir {point}")
}

/// The server has answered, and said no.
fn ensure_refused(mounted: Result<String>) -> Result<()> {
    let error = format!("{:#}", mounted.err().context("it was mounted")?);
    ensure!(
        ["Operation not permitted", "ermission denied", "No such file or directory"]
            .iter()
            .any(|text| error.contains(text)),
        "{error}"
    );
    Ok(())
}

#[test]
fn pods_share_a_volume_of_another_node_which_grows_and_goes_with_its_namespace() {
    let scene = Scene::shared("many");
    scene.shared_claim();
    scene.put(scene.client_pod("other", "sleep inf & wait"));
    scene.start_lock_holder();
    scene.await_pod("other");
    assert_eq!(scene.sh("other", "flock -n -E 7 /data/log true; echo $?"), "7");
    let sum = scene.sh("other", "head -c 2M /dev/urandom | tee /data/blob | sha256sum");
    assert_eq!(scene.sh("app", "sha256sum < /data/blob"), sum);
    let export = scene.export_of("data");
    scene.assert_locked(&export);
    assert_eq!(scene.on_server(&format!("cat {EXPORTS}/{export}/plugins/*/*/*/*/*/blob | sha256sum")), sum);

    scene.resize("data", "400Mi");
    scene.await_size("data", "400Mi");
    assert!(scene.mebibytes() > 300);
    scene.assert_writes_go_on();
    eventually("kubelet to know the usage", || {
        let summary: Value =
            serde_json::from_str(&scene.kubectl(&["get", "--raw=/api/v1/nodes/node2/proxy/stats/summary"])?)?;
        let mut volumes =
            summary["pods"].as_array().into_iter().flatten().flat_map(|pod| pod["volume"].as_array()).flatten();
        let ours = volumes.find(|volume| volume["pvcRef"]["namespace"] == scene.name).context("no figures")?;
        ensure!(ours["capacityBytes"].as_u64() > Some(16 << 20) && ours["usedBytes"].as_u64() > Some(0), "{ours}");
        Ok(())
    });

    assert_eq!(scene.status_for_an_ordinary_user(&export), "13", "NFS4ERR_ACCESS");
    scene.share("too", json!({"clients": ["192.0.2.0/24"]}));
    scene.await_share("too", "Serving");
    scene.assert_writes_go_on();

    // The share keeps the server, which has no more place for a node without a pod.
    scene.run("delete pods app other");
    eventually("the node to lose its access", || {
        let rules = scene.try_run("get storagenode node1 -o jsonpath={.spec.exports}")?;
        let ours = serde_json::from_str::<Vec<Value>>(&rules)?
            .into_iter()
            .find(|found| found["name"] == export)
            .context("none")?;
        ensure!(ours["rules"].as_array().map(Vec::len) == Some(1), "{ours}");
        Ok(())
    });
    eventually("the refusal", || ensure_refused(scene.as_outsider("too", "true")));
    scene.start(&scene.client_pod("again", "test -s /data/blob; sleep inf & wait"));
    let volume = scene.volume_of("data");
    scene.run("delete namespace many --timeout=3m");
    scene.run(&format!("wait --for=delete --timeout=3m pv/{volume}"));
    scene.await_no_export(&export);
    scene.clear();
}

#[test]
fn a_fresh_mount_reads_back_what_was_written() {
    let scene = Scene::shared("read-back");
    let endpoint = scene.open_share("ext4");
    // Linux 6.6 and later read with READ_PLUS, which tells of holes.
    let write = "head -c 1500K /dev/urandom > $t; truncate -s 3M $t; echo end >> $t; cp --sparse=always $t f";
    let sum = scene.at_endpoint(&endpoint, "vers=4.2", &format!("t=$(mktemp); {write}; md5sum < $t; rm $t")).unwrap();
    // cp asks where the holes are, which the server refuses to say.
    let read = "md5sum < f; t=$(mktemp); cp --sparse=always f $t; md5sum < $t; rm $t";
    assert_eq!(scene.at_endpoint(&endpoint, "vers=4.2", read).unwrap(), format!("{sum}\n{sum}"));
    scene.clear();
}

#[test]
#[ignore = "wide"]
fn a_directory_can_be_listed_again_and_again() {
    let scene = Scene::shared("listing");
    let endpoint = scene.open_share("ext4");
    // Linux 6.19 and later ask for a delegation of a directory that is in use.
    let script = "mkdir d; for n in $(seq 20); do touch d/$n; ls -l . d > /dev/null; done; ls d | wc -l";
    assert_eq!(scene.at_endpoint(&endpoint, "vers=4.2,actimeo=0", script).unwrap(), "20");
    scene.clear();
}

#[test]
#[ignore = "wide"]
fn a_labelled_pods_volumes_are_mounted_from_outside_until_the_label_goes() {
    let scene = Scene::shared("label");
    // The server can have this one only from the pod's mount, like another driver's.
    scene.filesystem(json!({}));
    scene.remote_claim("remote", None);
    scene.on_server(&format!("mkdir -p {0}; echo remote > {0}/f; chmod 777 {0}", scene.backend()));
    scene.put_all(["data", "twin"].map(|claim| scene.claim_on("node1", claim, "16Mi", json!({}))));
    let labelled = |pod, volumes| merged(pod, json!({"metadata": {"labels": {"NFSShare": volumes}}}));
    let mut pod = labelled(scene.pod("app", &["data", "remote"], json!({})), "data.remote");
    pod["spec"]["containers"][0]["volumeMounts"][1]["readOnly"] = json!(true);
    let mut twin = labelled(scene.pod("twin", &["twin"], json!({})), "twin");
    twin["spec"]["containers"][0]["volumeMounts"][0]["mountPath"] = json!("/data");
    scene.put(twin);
    scene.start(&pod);
    ["app.data", "app.remote", "twin.twin"].into_iter().for_each(|share| scene.await_share(share, "Serving"));
    let endpoint = scene.object("nfsshare/app.data").unwrap()["status"]["endpoints"][0].take();
    assert_eq!(endpoint["path"], "/data");
    until("the Event", || Ok(scene.try_run("events --for=pod/app")?.contains(&format!("port={}", endpoint["port"]))));

    let reaches =
        |share: &str, script: &str| lab::wait_for("the share", || scene.as_outsider(share, script).map(Some)).unwrap();
    assert_eq!(reaches("app.data", "ls"), "");
    scene.sh("app", "echo inside > /data/a");
    assert_eq!(reaches("app.data", "echo outside > b; echo $(ls; cat a)"), "a b inside");
    assert_eq!(scene.sh("app", "echo $(cat /data/b; stat -c %u /data/b)"), "outside 65534");
    assert_eq!(reaches("twin.twin", "ls"), "");
    assert!(
        reaches("app.remote", "cat f; touch g 2>&1 || true").starts_with("remote\ntouch: cannot touch 'g': Read-only")
    );

    let export = scene.export_of("data");

    // The rules change under a server that goes on running.
    scene.share("own", json!({"clients": ["0.0.0.0/0"], "readOnly": true, "service": {"type": "NodePort"}}));
    scene.await_share("own", "Serving");
    assert!(reaches("own", "cat a; touch c 2>&1 || true").contains("inside\ntouch: cannot touch 'c': Read-only"));
    scene.share("own", json!({"clients": ["192.0.2.0/24", "2001:db8::/32"], "service": {"type": "NodePort"}}));
    scene.await_share("own", "Serving");
    ensure_refused(scene.as_outsider("own", "ls")).unwrap();
    scene.run("delete nfsshare own");

    scene.run("label pod app NFSShare-");
    scene.run("delete pod twin");
    scene.await_no_export(&export);
    until("the shares to go", || Ok(scene.list("nfsshares")?.is_empty()));
    assert!(scene.at_endpoint(&endpoint, "vers=4.1", "ls").is_err());
    scene.clear_remote();
}

#[test]
#[ignore = "wide"]
fn two_pods_write_to_a_claim_of_a_converted_nfs_profile() {
    let scene = Scene::shared("rainbond");
    scene.apply_converted("rwx", json!({"csiPlugin": {"nfs": {}}, "imageRepository": "registry.example"}));
    scene.run("wait --for=condition=Ready --timeout=3m storageclassprofile/rwx");
    scene.put(scene.claim("data", "16Mi", json!({"storageClassName": "rwx", "accessModes": ["ReadWriteMany"]})));
    // It binds before it has a pod, as Rainbond's did.
    let volume = scene.volume_of("data");
    scene.put_all(["one", "two"].map(|pod| scene.pod_on_host(pod, &["data"])));
    for pod in ["one", "two"] {
        scene.await_pod(pod);
        scene.sh(pod, &format!("echo {pod} >> /data/both"));
    }
    assert_eq!(scene.sh("one", "cat /data/both"), "one\ntwo");
    scene.run(&format!(r#"patch pv {volume} -p {{"spec":{{"persistentVolumeReclaimPolicy":"Delete"}}}}"#));
    scene.run("delete storageclassprofile rwx --wait=false");
    scene.clear();
    scene.run("wait --for=delete --timeout=3m storageclassprofile/rwx");
}
