//! What an NFS client keeps when its server is upgraded, is killed or loses power.

use std::{fs::File, time::Instant};

use lab::{
    Cmd,
    ledger::{Ledger, Mode},
};
use serde_json::{Value, json};

use super::{EXPORTS, mount_command, unmount_command};
use crate::common::{Scene, eventually, until};

impl Scene {
    /// Judges through a mount of the guest that shares no cache with the pod's.
    #[track_caller]
    fn assert_whole_over_nfs(&self, ledger: &Ledger, export: &str) {
        let endpoint = json!({"host": self.address_of(export), "port": 2049, "path": "/"});
        let mount = mount_command(&endpoint, "vers=4.2,nosharecache", "/mnt").unwrap();
        ledger.set(Mode::Rest).unwrap();
        ledger.judge_by(&self.host(), &format!("{mount}; judge /mnt; umount /mnt")).unwrap().unwrap();
        ledger.set(Mode::Write).unwrap();
    }

    /// After a reboot, one export's Service can lead to the address that the other's server has got.
    #[track_caller]
    fn assert_no_service_can_reach_the_wrong_server(&self, exports: [&str; 2]) {
        let [one, other] = exports.map(|export| {
            let slices = format!("-n mountwright get endpointslices -l kubernetes.io/service-name={export}");
            ["endpoints[0].addresses[0]", "ports[0].port"]
                .map(|field| self.run(&format!("{slices} -o jsonpath={{.items[0].{field}}}")))
        });
        for ([address, own_port], [_, others_port]) in [(&one, &other), (&other, &one)] {
            let answer =
                |port| self.on_server(&format!("bash -c ': <> /dev/tcp/{address}/{port}' 2>&1 && echo open || true"));
            assert_eq!(answer(own_port), "open");
            assert!(answer(others_port).contains("refused"), "{address} answers on the other server's port");
        }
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
            node.shut_down_filesystem(&volume.target).unwrap();
        }
        node.stop().unwrap();
    }
}

/// Keeps a free loop device from others until the file is closed. Another cluster on this machine may be quicker.
fn occupy(device: &str) -> Option<File> {
    let decoy = tempfile::NamedTempFile::new().unwrap();
    decoy.as_file().set_len(1 << 20).unwrap();
    if let Err(error) = Cmd::new("losetup").arg(device).arg(decoy.path()).run() {
        assert!(format!("{error:#}").contains("busy"), "{error:#}");
        return None;
    }
    let held = File::open(device).unwrap();
    Cmd::new("losetup").args(["--detach", device]).run().unwrap();
    Some(held)
}

/// What a client does, and a test that it was done. None of them syncs, as a client has no way to.
const CHANGES: [(&str, &str); 15] = [
    ("mv old dir/new", "[ -e dir/new -a ! -e old ]"),
    (": > made", "[ -e made ]"),
    ("rm doomed", "[ ! -e doomed ]"),
    // The server refuses to copy the bytes itself, so the client must write them.
    ("cp long copy", "grep -q text copy"),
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
        scene.on_server(&format!("cp --sparse=always {image} {point}.img; mkdir -p {point}"));
        // An agent may remove the free loop device that mount has chosen.
        eventually("the copy's mount", || {
            scene.node("node1").run(&["mount", "-o", options, &format!("{point}.img"), &point]).map(drop)
        });
        let look = format!("(cd {point}; {done} || echo lost); umount {point}; rm {point}.img");
        scene.on_server(&look) == "lost"
    });
    let lost = Vec::from_iter(lost.map(|(change, _)| change));
    scene.on_host(&unmount_command(&point));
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
    scene.on_host(&unmount_command("/srv/record"));
    scene.on_server(&format!("umount --lazy {records}"));
    assert!(kept.contains("Linux NFSv4.2 node2"), "a power cut would have left only {kept}");
    scene.clear();
    scene.await_no_export(&export);
}

/// Runs `helm upgrade` to another image name while pods write to a local and to a remote volume.
fn upgrade_under_other_writers(scene: &Scene) {
    let local = scene.beside("upgrade-local");
    let remote = scene.beside("upgrade-remote");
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
    scene.upgrade_to("next");
    [&local, &remote].into_iter().for_each(Scene::assert_writes_go_on);
    assert_eq!(scene.run(containers), before, "a workload or a helper has restarted");
    [&local, &remote].into_iter().for_each(Scene::clear);
}

#[test]
#[ignore = "wide"]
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
    scene.assert_no_service_can_reach_the_wrong_server([&export, &scene.export_of("book")]);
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
        let taken = occupy(&before);
        scene.node("node1").start().unwrap();
        scene.assert_writes_go_on();
        assert!(taken.is_none() || device() != before);
    });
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
    let run_controller_of = |tag: &str| {
        let controller = scene.run("-n mountwright get deployment/mountwright-controller -o json");
        let mut controller: Value = serde_json::from_str(&controller).unwrap();
        let args = controller["spec"]["template"]["spec"]["containers"][0]["args"].take();
        let index = args.as_array().unwrap().iter().position(|arg| arg.as_str().unwrap().starts_with("--image="));
        let container = "/spec/template/spec/containers/0";
        let index = index.unwrap();
        let patch = json!([
            {"op": "replace", "path": format!("{container}/image"), "value": format!("mountwright:{tag}")},
            {"op": "replace", "path": format!("{container}/args/{index}"), "value": format!("--image=mountwright:{tag}")},
        ]);
        scene.run(&format!("-n mountwright patch deployment/mountwright-controller --type=json -p {patch}"));
        scene.run("-n mountwright rollout status deployment/mountwright-controller --timeout=3m");
        scene.await_mountwright();
    };
    run_controller_of("released");
    scene.shared_claim();
    scene.start_lock_holder();
    let export = scene.export_of("data");
    let servers = format!("-n mountwright get pods -l mountwright.dev/client={export} -o jsonpath={{..spec..image}}");
    assert_eq!(scene.run(&servers), "mountwright:released");

    let endpoint = scene.share_with_all();

    // A Service of the release leads to port 2049, so the server must stay until that has changed.
    let policy = |kind: &str, spec: Value| {
        let metadata = json!({"name": "renewal"});
        scene.put(
            json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": metadata, "spec": spec}),
        );
    };
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["services"]});
    let spec = json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": "false"}]});
    policy("ValidatingAdmissionPolicy", spec);
    policy("ValidatingAdmissionPolicyBinding", json!({"policyName": "renewal", "validationActions": ["Deny"]}));
    until("the policy", || {
        let change = format!("-n mountwright annotate service {export} --dry-run=server a=b");
        Ok(scene.try_run(&change).is_err())
    });
    run_controller_of("dev");
    scene.await_share("all", "ServiceRefused");
    scene.assert_writes_go_on();
    assert_eq!(scene.run(&servers), "mountwright:released");

    scene.run("delete validatingadmissionpolicybinding,validatingadmissionpolicy renewal");
    until("the renewal", || Ok(scene.try_run(&servers)? == "mountwright:dev"));
    scene.assert_writes_go_on();
    scene.assert_locked(&export);
    eventually("the share's old node port", || scene.at_endpoint(&endpoint, "vers=4.2", "test -s log").map(drop));
    assert_eq!(scene.run("get events --field-selector=reason=MountRepaired -o name"), "", "a handle went stale");
    scene.run("delete nfsshare all");
    scene.clear();
    scene.await_no_export(&export);
}
