//! NFS with a real Ganesha on node1, and the guest's kernel as its client.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::scene::{Scene, eventually, merged};

impl Scene {
    /// Makes the ReadWriteMany claim `data`, with its volume on node1. XFS is the harder case for
    /// file handles, and grows on a machine that is itself a container.
    fn shared_claim(&self) {
        let (class, parameters) = (format!("{}-xfs", self.name), json!({"csi.storage.k8s.io/fstype": "xfs"}));
        self.class(&class, json!({"allowVolumeExpansion": true, "parameters": parameters}));
        self.put(self.claim_on(
            "node1",
            "data",
            "32Mi",
            json!({"storageClassName": class, "accessModes": ["ReadWriteMany"]}),
        ));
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

    #[track_caller]
    fn assert_locked(&self, pod: &str) {
        assert_eq!(self.sh(pod, "flock -n -E 7 /data/log true; echo $?"), "7");
    }

    fn on_server(&self, script: &str) -> String {
        self.node("node1").run(&["sh", "-ec", script]).unwrap().trim().to_owned()
    }

    /// Mounts the share's endpoint on the guest itself, runs the script there, and unmounts it.
    fn as_outsider(&self, share: &str, script: &str) -> Result<String> {
        let endpoint = self.object(&format!("nfsshare/{share}"))?["status"]["endpoints"][0].take();
        self.at_endpoint(&endpoint, script)
    }

    fn at_endpoint(&self, endpoint: &Value, script: &str) -> Result<String> {
        let (host, path) = endpoint["host"].as_str().zip(endpoint["path"].as_str()).context("no endpoint")?;
        let mount = format!("mount -t nfs4 -o vers=4.1,addr={host},port={} {host}:{path} $d", endpoint["port"]);
        let script = format!("d=$(mktemp -d); {mount}; trap 'cd /; umount $d' EXIT; cd $d; {script}");
        Ok(self.host().run(&["sh", "-ec", &script])?.trim().to_owned())
    }
}

#[test]
fn pods_share_a_volume_of_another_node_which_grows_and_goes_with_its_namespace() {
    let scene = Scene::shared("many");
    scene.shared_claim();
    scene.put(scene.client_pod("other", "sleep inf & wait"));
    scene.start_lock_holder();
    scene.await_pod("other");
    scene.assert_locked("other");
    let sum = scene.sh("other", "head -c 2M /dev/urandom | tee /data/blob | sha256sum");
    assert_eq!(scene.sh("app", "sha256sum < /data/blob"), sum);
    let export = scene.export_of("data");
    assert_eq!(
        scene
            .on_server(&format!("sha256sum < /var/lib/kubelet/plugins/csi.mountwright.dev/exports/{export}/data/blob")),
        sum
    );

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

    // The server answers a port that anyone can have with a refusal.
    let address = scene.run(&format!("-n mountwright get service {export} -o jsonpath={{.spec.clusterIP}}"));
    let mount = format!("mount -t nfs4 -o vers=4.1,noresvport,addr={address} {address}:/ $(mktemp -d)");
    assert!(scene.host().run(&["sh", "-c", &mount]).is_err());

    scene.share("too", json!({"clients": ["192.0.2.0/24"]}));
    scene.await_share("too", "Serving");
    let volume = scene.volume_of("data");
    scene.run("delete namespace many --timeout=3m");
    scene.run(&format!("wait --for=delete --timeout=3m pv/{volume}"));
    scene.await_no_export(&export);
    scene.clear();
}

#[test]
fn a_writer_keeps_its_lock_whatever_becomes_of_the_server() {
    let scene = Scene::alone("survivor");
    // It takes the loop device that the volume would get again after the reboot.
    scene.put(scene.claim_on("node1", "decoy", "16Mi", json!({})));
    scene.start(&scene.pod("decoy", &["decoy"], json!({})));
    let began = Instant::now();
    scene.shared_claim();
    scene.start_lock_holder();
    println!("from the claim to the first write: {:.1?}", began.elapsed());
    scene.run("delete pod decoy");
    let export = scene.export_of("data");
    let device = || scene.on_server(&format!("awk '/exports.{export}.data / {{ print $3 }}' /proc/1/mountinfo"));
    let survives = |what: &str, accident: &dyn Fn()| {
        let from = scene.sh("app", "wc -l < /data/log");
        accident();
        scene.assert_writes_go_on();
        scene.assert_locked("app");
        let longest = format!(
            "awk 'NR > {from} && $2 - last > most {{ most = $2 - last }} {{ last = $2 }} END {{ print most }}' /data/log"
        );
        println!("the longest pause after {what}: {} s", scene.sh("app", &longest));
    };

    let keeper = scene.on_server(&format!("pgrep -f '^/usr.*--export={export}'"));
    let server = scene.on_server(&format!("pgrep -P {keeper}"));
    println!("{}", scene.on_server(&format!("grep -hE '^(Name|VmRSS)' /proc/{server}/status /proc/{keeper}/status")));
    survives("the agents' restart", &|| {
        scene.run("-n mountwright delete pods -l app.kubernetes.io/component=agent");
        scene.await_mountwright();
    });
    assert_eq!(scene.on_server(&format!("pgrep -P {keeper}")), server);
    survives("kill -9", &|| drop(scene.on_server(&format!("kill -KILL {server}"))));
    survives("deleting its pod", &|| {
        scene.run(&format!("-n mountwright delete pods -l mountwright.dev/client={export} --timeout=3m"));
    });
    let before = device();
    survives("a reboot", &|| {
        scene.node("node1").stop().unwrap();
        scene.node("node1").start().unwrap();
    });
    assert_ne!(device(), before);
    assert_eq!(scene.run("get events --field-selector=reason=MountRepaired -o name"), "", "a handle went stale");

    scene.await_mountwright();
    scene.run("delete pvc data --wait=false");
    scene.clear();
    scene.await_no_export(&export);
}

#[test]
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
    eventually("the Event", || {
        scene
            .try_run("events --for=pod/app")?
            .contains(&format!("port={}", endpoint["port"]))
            .then_some(())
            .context("none")
    });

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

    // The rules change under a server that goes on running.
    scene.share("own", json!({"clients": ["0.0.0.0/0"], "readOnly": true, "service": {"type": "NodePort"}}));
    scene.await_share("own", "Serving");
    assert!(reaches("own", "cat a; touch c 2>&1 || true").contains("inside\ntouch: cannot touch 'c': Read-only"));
    scene.share("own", json!({"clients": ["192.0.2.0/24", "2001:db8::/32"], "service": {"type": "NodePort"}}));
    scene.await_share("own", "Serving");
    let refusal = format!("{:#}", scene.as_outsider("own", "ls").unwrap_err());
    assert!(refusal.contains("mount") && !refusal.contains("refused"), "{refusal}");
    scene.run("delete nfsshare own");

    let export = scene.export_of("data");
    scene.run("label pod app NFSShare-");
    scene.run("delete pod twin");
    scene.await_no_export(&export);
    assert_eq!(scene.run("get nfsshares -o name"), "");
    assert!(scene.at_endpoint(&endpoint, "ls").is_err());
    scene.clear_remote();
}
