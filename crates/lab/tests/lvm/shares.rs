//! NFS with a real Ganesha on node1, and the guest's kernel as its client.

use std::{fs::File, time::Instant};

use anyhow::{Context, Result, ensure};
use lab::{
    Cmd,
    ledger::{Ledger, Mode},
};
use serde_json::{Value, json};

use crate::common::{Scene, eventually, merged};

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

    /// Judges through a mount of the guest that shares no cache with the pod's.
    #[track_caller]
    fn assert_whole_over_nfs(&self, ledger: &Ledger, export: &str) {
        let endpoint = json!({"host": self.address_of(export), "port": 2049, "path": "/"});
        let mount = mount_command(&endpoint, "vers=4.2,nosharecache", "/mnt").unwrap();
        ledger.set(Mode::Rest).unwrap();
        ledger.judge_by(&self.host(), &format!("{mount}; judge /mnt; umount /mnt")).unwrap().unwrap();
        ledger.set(Mode::Write).unwrap();
    }

    /// Stops node1 so that its shared volumes lose what they had not written to their disks.
    fn cut_the_servers_power(&self) {
        let node = self.node("node1");
        // A server that ran on would pass the shutdown's errors to its clients.
        self.on_server("kill -STOP $(pgrep -x ganesha.nfsd)");
        let mut volumes = node.mounts().unwrap();
        volumes.retain(|mount| mount.source.starts_with("/dev/loop") && mount.target.starts_with(EXPORTS));
        assert!(!volumes.is_empty());
        for volume in volumes {
            node.command("xfs_io").args(["-x", "-c", "shutdown"]).arg(volume.target).run().unwrap();
        }
        node.stop().unwrap();
    }

    fn on_server(&self, script: &str) -> String {
        self.node("node1").run(&["sh", "-ec", script]).unwrap().trim().to_owned()
    }

    /// Mounts the share's endpoint on the guest itself, runs the script there, and unmounts it.
    fn as_outsider(&self, share: &str, script: &str) -> Result<String> {
        let endpoint = self.object(&format!("nfsshare/{share}"))?["status"]["endpoints"][0].take();
        self.at_endpoint(&endpoint, "vers=4.1", script)
    }

    fn at_endpoint(&self, endpoint: &Value, options: &str, script: &str) -> Result<String> {
        let mount = mount_command(endpoint, options, "$d")?;
        let script = format!("d=$(mktemp -d); {mount}; trap 'cd /; umount $d' EXIT; cd $d; {script}");
        Ok(self.host().run(&["sh", "-ec", &script])?.trim().to_owned())
    }
}

fn mount_command(endpoint: &Value, options: &str, point: &str) -> Result<String> {
    let (host, path) = endpoint["host"].as_str().zip(endpoint["path"].as_str()).context("no endpoint")?;
    Ok(format!("mount -t nfs4 -o {options},addr={host},port={} {host}:{path} {point}", endpoint["port"]))
}

/// Keeps a free loop device from others until the file is closed.
fn occupy(device: &str) -> File {
    let decoy = tempfile::NamedTempFile::new().unwrap();
    decoy.as_file().set_len(1 << 20).unwrap();
    eventually("the loop device", || Cmd::new("losetup").arg(device).arg(decoy.path()).run().map(drop));
    let held = File::open(device).unwrap();
    Cmd::new("losetup").args(["--detach", device]).run().unwrap();
    held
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
    assert_eq!(scene.at_endpoint(&endpoint, "vers=4.2", "md5sum < f").unwrap(), sum);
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

/// What a client does, and a test that it was done. None of them syncs, as a client has no way to.
const CHANGES: [(&str, &str); 14] = [
    ("mv old dir/new", "[ -e dir/new -a ! -e old ]"),
    (": > made", "[ -e made ]"),
    ("rm doomed", "[ ! -e doomed ]"),
    ("truncate -s 2 long", "[ $(stat -c %s long) = 2 ]"),
    (": > long", "[ ! -s long ]"),
    ("chmod 600 long", "[ $(stat -c %a long) = 600 ]"),
    ("chown 7 long", "[ $(stat -c %u long) = 7 ]"),
    ("touch -c -d @9 long", "[ $(stat -c %Y long) = 9 ]"),
    ("fallocate -l 8K long", "[ $(stat -c %s long) = 8192 ]"),
    ("ln long hard", "[ -e hard ]"),
    ("ln -s long soft", "[ -L soft ]"),
    ("chown -h 7 soft", "[ $(stat -c %u soft) = 7 ]"),
    ("mkfifo pipe", "[ -p pipe ]"),
    ("setpriv --reuid=7 mkdir unreadable/dir", "[ -d unreadable/dir ]"),
];

/// A copy of a volume's image is what a power cut at that instant would leave. Each change gets a copy
/// of its own, because flushing a later one would flush the whole journal.
fn assert_each_change_is_on_the_disk(name: &'static str, filesystem: &str) {
    let scene = Scene::shared(name);
    // The volume is mounted before it is shared, so no mount option can be added.
    scene.claim_of("data", filesystem, "ReadWriteOnce");
    scene.start(&scene.pod("app", &["data"], json!({"securityContext": {"runAsUser": 0}})));
    scene.sh("app", "cd /data; mkdir dir; mkdir -m 333 unreadable; touch old doomed; echo text > long; sync -f .");
    let endpoint = scene.share_with_all();
    let point = format!("/srv/{name}");
    scene.on_host(&format!("mkdir {point}"));
    eventually("the mount", || {
        scene.host().run(&["sh", "-ec", &mount_command(&endpoint, "vers=4.2", &point)?]).map(drop)
    });

    let image = format!("{}/volumes/{}.img", scene.directory(), scene.volume_of("data"));
    let options = if filesystem == "xfs" { "loop,nouuid" } else { "loop" };
    let lost = CHANGES.into_iter().filter(|(change, done)| {
        scene.on_host(&format!("cd {point}; {change}"));
        let look = format!(
            "cp --sparse=always {image} {point}.img; mkdir -p {point}; mount -o {options} {point}.img {point}
            (cd {point}; {done} || echo lost); umount {point}; rm {point}.img"
        );
        scene.on_server(&look) == "lost"
    });
    let lost = Vec::from_iter(lost.map(|(change, _)| change));
    scene.on_host(&format!("umount {point}"));
    assert!(lost.is_empty(), "a power cut would have undone {lost:?}");
    scene.clear();
}

#[test]
fn each_change_is_on_ext4_when_the_client_is_told() {
    assert_each_change_is_on_the_disk("stable-ext4", "ext4");
}

#[test]
#[ignore = "wide"]
fn each_change_is_on_xfs_when_the_client_is_told() {
    assert_each_change_is_on_the_disk("stable-xfs", "xfs");
}

#[test]
#[ignore = "wide"]
fn a_new_clients_record_is_on_the_disk_when_it_has_mounted() {
    let scene = Scene::shared("record");
    let endpoint = scene.open_share("ext4");
    // The records get a disk that can be copied, and a server that starts on it.
    let export = scene.export_of("data");
    let records = format!("{EXPORTS}/{export}/recovery");
    scene.on_server(&format!(
        "cd /srv; truncate -s 16M records.img; mkfs.ext4 -q records.img; mount -o loop,commit=600 records.img {records}
        kill -KILL $(pgrep -P $(pgrep -f '^/usr.*--export={export}'))"
    ));
    eventually("the new server", || scene.node("node1").run(&["test", "-d", &format!("{records}/v4old")]).map(drop));
    scene.on_host(&format!("mkdir /srv/record; {}", mount_command(&endpoint, "vers=4.2", "/srv/record").unwrap()));
    let kept = scene.on_server(
        "cd /srv; cp records.img copy.img; mkdir copy; mount -o loop copy.img copy; find copy; umount copy; rm copy.img",
    );
    scene.on_host("umount /srv/record");
    scene.on_server(&format!("umount --lazy {records}"));
    assert!(kept.contains("Linux NFSv4.2 node2"), "a power cut would have left only {kept}");
    scene.clear();
    scene.await_no_export(&export);
}

/// Runs `helm upgrade` to another image name while pods write to a local and to a remote volume.
fn upgrade_under_other_writers(scene: &Scene) {
    let (local, remote) = (scene.beside("upgrade-local"), scene.beside("upgrade-remote"));
    local.put(local.claim("data", "16Mi", json!({})));
    remote.on_server(&format!("mkdir -m 777 {}", remote.backend()));
    remote.filesystem(json!({}));
    remote.remote_claim("data", None);
    for writer in [&local, &remote] {
        writer.start_writer(json!({"nodeSelector": {"kubernetes.io/hostname": "node1"}}));
    }
    let containers = "get pods -A -l app.kubernetes.io/component!=agent,app.kubernetes.io/component!=controller -o jsonpath={..containerID}";
    let before = scene.run(containers);
    for node in scene.nodes() {
        node.run(&[
            "ctr",
            "-n",
            "k8s.io",
            "images",
            "tag",
            "docker.io/library/mountwright:dev",
            "docker.io/library/mountwright:next",
        ])
        .unwrap();
    }
    scene.install(&["--reuse-values", "--set=image.tag=next"]).unwrap();
    eventually("the old pods to go", || {
        let images = scene
            .try_run("-n mountwright get pods -l app.kubernetes.io/component!=helper -o jsonpath={..spec..image}")?;
        ensure!(images == ["mountwright:next"; 3].join(" "), "{images}");
        Ok(())
    });
    scene.await_mountwright();
    [&local, &remote].into_iter().for_each(Scene::assert_writes_go_on);
    assert_eq!(scene.run(containers), before, "a workload or a helper has restarted");
    [&local, &remote].into_iter().for_each(Scene::clear);
}

#[test]
fn a_ledger_stays_whole_and_a_writer_keeps_its_lock_through_an_upgrade_a_kill_and_a_power_cut() {
    let scene = Scene::alone("survivor");
    let began = Instant::now();
    scene.shared_claim();
    scene.start_lock_holder();
    println!("from the claim to the first write: {:.1?}", began.elapsed());
    scene.claim_of("book", "ext4", "ReadWriteMany");
    let ledger = scene.start_ledger("book", "node2");
    ledger.set(Mode::Hold).unwrap();
    let export = scene.export_of("data");
    let device = || {
        let mounts = scene.node("node1").mounts().unwrap();
        mounts.into_iter().find(|mount| format!("{mount:?}").contains(&export)).unwrap().source
    };
    let survives = |what: &str, accident: &dyn Fn()| {
        let from = scene.sh("app", "wc -l < /data/log");
        accident();
        scene.assert_writes_go_on();
        scene.assert_locked(&export);
        ledger.await_round().unwrap();
        let longest = format!(
            "awk 'NR > {from} && $2 - last > most {{ most = $2 - last }} {{ last = $2 }} END {{ print most }}' /data/log"
        );
        println!("the longest pause after {what}: {} s", scene.sh("app", &longest));
    };

    let keeper = scene.on_server(&format!("pgrep -f '^/usr.*--export={export}'"));
    let server = scene.on_server(&format!("pgrep -P {keeper}"));
    println!("{}", scene.on_server(&format!("grep -hE '^(Name|VmRSS)' /proc/{server}/status /proc/{keeper}/status")));
    survives("an upgrade", &|| upgrade_under_other_writers(&scene));
    assert_eq!(scene.on_server(&format!("pgrep -P {keeper}")), server);
    survives("kill -9", &|| drop(scene.on_server("kill -KILL $(pgrep -x ganesha.nfsd)")));
    survives("deleting its pod", &|| {
        scene.run(&format!("-n mountwright delete pods -l mountwright.dev/client={export} --timeout=3m"));
    });
    let before = device();
    survives("a power cut", &|| {
        scene.cut_the_servers_power();
        let _taken = occupy(&before);
        scene.node("node1").start().unwrap();
        scene.assert_writes_go_on();
    });
    assert_ne!(device(), before);
    assert_eq!(scene.run("get events --field-selector=reason=MountRepaired -o name"), "", "a handle went stale");
    scene.assert_whole_on_disk(&ledger, "book", "node1");
    scene.assert_whole_over_nfs(&ledger, &scene.export_of("book"));
    assert_eq!(ledger.errors().unwrap(), "");

    scene.await_mountwright();
    scene.run("delete pvc data --wait=false");
    scene.clear();
    scene.await_no_export(&export);
}

#[test]
#[ignore = "wide"]
fn a_server_of_the_last_release_is_renewed_and_its_client_keeps_its_file_and_its_lock() {
    let scene = Scene::alone("renewal");
    // The release's image has the lab's own name.
    scene.on_server(&format!(
        "tag() {{ ctr -n k8s.io images tag --force docker.io/library/mountwright:$1 docker.io/library/mountwright:$2; }}
        tag dev kept; ctr -n k8s.io images import {}; tag dev released; tag kept dev",
        lab::released::image().unwrap().display()
    ));
    let start_servers_from = |tag: &str| {
        let controller = scene.run("-n mountwright get deployment/mountwright-controller -o json");
        let mut controller: Value = serde_json::from_str(&controller).unwrap();
        let args = controller["spec"]["template"]["spec"]["containers"][0]["args"].take();
        let index = args.as_array().unwrap().iter().position(|arg| arg.as_str().unwrap().starts_with("--image="));
        let (path, index) = ("/spec/template/spec/containers/0/args", index.unwrap());
        let patch = json!([{"op": "replace", "path": format!("{path}/{index}"), "value": format!("--image=mountwright:{tag}")}]);
        scene.run(&format!("-n mountwright patch deployment/mountwright-controller --type=json -p {patch}"));
        scene.run("-n mountwright rollout status deployment/mountwright-controller --timeout=3m");
        scene.await_mountwright();
    };
    start_servers_from("released");
    scene.shared_claim();
    scene.start_lock_holder();
    let export = scene.export_of("data");
    let servers = format!("-n mountwright get pods -l mountwright.dev/client={export} -o jsonpath={{..spec..image}}");
    assert_eq!(scene.run(&servers), "mountwright:released");

    start_servers_from("dev");
    // As the release's controller makes it.
    scene.run(&format!(
        "-n mountwright annotate pods -l mountwright.dev/client={export} --overwrite mountwright.dev/spec="
    ));
    eventually("the renewal", || (scene.try_run(&servers)? == "mountwright:dev").then_some(()).context("not yet"));
    scene.assert_writes_go_on();
    scene.assert_locked(&export);
    assert_eq!(scene.run("get events --field-selector=reason=MountRepaired -o name"), "", "a handle went stale");
    scene.clear();
    scene.await_no_export(&export);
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
    eventually("the shares to go", || scene.list("nfsshares")?.is_empty().then_some(()).context("some are left"));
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
