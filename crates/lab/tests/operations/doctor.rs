//! `doctor` and `status`, on real faults.

use anyhow::ensure;
use serde_json::{Value, json};

use crate::{
    common::{Scene, eventually},
    install,
};

impl Scene {
    /// Waits until doctor fails with a finding on the object that has this cause and this cure.
    #[track_caller]
    pub fn await_finding(&self, object: &str, cause: &str, cure: &str) {
        eventually(&format!("doctor to find {cause:?}"), || {
            let output = self.plugin("doctor -o json").output()?;
            let report: Value = serde_json::from_str(&output.stdout)?;
            let has = |text: &Value, words| text.as_str().is_some_and(|text| text.contains(words));
            let fits =
                |found: &Value| found["object"] == object && has(&found["message"], cause) && has(&found["cure"], cure);
            ensure!(
                output.status.code() == Some(1) && report["findings"].as_array().unwrap().iter().any(fits),
                "{report:#}"
            );
            Ok(())
        });
    }

    #[track_caller]
    pub fn await_health(&self) {
        self.await_answer("doctor", 0, &["All is well"]);
    }
}

#[test]
fn doctor_finds_each_fault_with_its_cure_and_nothing_on_a_healthy_cluster() {
    let scene = Scene::alone("doctor");
    let node = scene.node("node2");
    let directory = scene.directory();
    scene.app_with_data(json!({}));
    scene.await_health();
    let page = scene.operate("doctor");
    assert!(!["WARNING", "ERROR", "cure", "\x1b"].iter().any(|word| page.contains(word)), "{page}");
    assert!(page.contains(&format!("On Linux {}, a repair", scene.on_host("uname -r"))), "{page}");
    scene.await_answer("-n doctor doctor pvc/data", 0, &["and mounted"]);

    scene.class("misspelt", json!({"parameters": {"fsType": "xfs"}}));
    scene.await_finding("storageclass/misspelt", "\"fsType\" is unknown", "create it again");
    scene.put(scene.claim("typo", "16Mi", json!({"storageClassName": "misspelt"})));
    scene.await_answer("doctor pvc/typo -n doctor", 1, &["[class] storageclass/misspelt", "\"fsType\" is unknown"]);
    scene.run("delete pvc/typo storageclass/misspelt");

    scene.limit(["32Mi", "32Mi"]);
    scene.await_finding("node/node2", "pool doctor is full", "raise the pool's limit");
    scene.put(scene.claim("large", "64Mi", json!({})));
    scene.await_answer("doctor pvc/large -n doctor", 1, &["no node has room"]);
    scene.await_answer("status", 0, &["ERROR", "[####################] 100%", "doctor/data"]);
    scene.run("delete pvc/large pod/app");

    node.run(&["mount", "-t", "tmpfs", "bare", &directory]).unwrap();
    scene.pool_unchecked(json!([{"file": {"path": directory}}]));
    scene.await_finding("node/node2", "its disk is probably not mounted", "mount it");
    scene.put(scene.pod("app", &["data"], json!({})));
    scene.await_answer("doctor pvc/data -n doctor", 1, &["[pool]", "not mounted"]);
    node.run(&["umount", "--lazy", &directory]).unwrap();

    scene.pool_unchecked(
        json!([{"nodeNames": ["node1"], "lvm": {"volumeGroups": ["no-such-group"]}}, {"file": {"path": directory}}]),
    );
    scene.await_finding("node/node1", "volume group no-such-group is not on this node", "attach its disks");
    scene.pool(json!({}));
    scene.clear();

    scene.run("label --overwrite namespace mountwright pod-security.kubernetes.io/enforce=baseline");
    scene.await_finding("namespace/mountwright", "Pod Security", "enforce=privileged");
    scene.run("label --overwrite namespace mountwright pod-security.kubernetes.io/enforce=privileged");

    // As in openebs/lvm-localpv#112. The update stops at the first node, and either may be that.
    install(&scene, &["--set=kubeletDir=/srv/kubelet"]);
    scene.await_answer("doctor", 1, &["has not found the driver under /srv/kubelet", "which is /var/lib/kubelet"]);
    install(&scene, &["--wait"]);
    scene.await_health();
}

impl Scene {
    pub fn pool_unchecked(&self, nodes: Value) {
        self.run(&format!("patch storagepool {} --type=merge -p {}", self.name, json!({"spec": {"nodes": nodes}})));
    }
}

#[test]
fn the_command_line_follows_kubectls_conventions() {
    let scene = Scene::shared("conventions");
    let code = |line: &str| scene.plugin(line).output().unwrap().status.code().unwrap();
    let context = scene.run("config current-context");
    assert_eq!(code(&format!("--context {} status", context.trim())), 0);
    assert_eq!(
        [code("status --context nowhere"), code("status --kubeconfig /no/file"), code("doctor data")],
        [3, 3, 2]
    );
    scene.await_answer("doctor pvc/absent", 1, &["namespace default has no claim absent"]);
    scene.await_answer("status --as=nobody", 3, &["User \"nobody\" cannot"]);
    assert_eq!(code("status --as=somebody --as-group=system:masters"), 0);
    assert!(scene.operate("status -o yaml").contains("pool: conventions"));
    let colours = |variables: &[&str]| {
        let command = variables
            .iter()
            .fold(scene.plugin("status").env_remove("NO_COLOR"), |command, name| command.env(name, "1"));
        command.run().unwrap().contains('\x1b')
    };
    assert_eq!(
        [colours(&[]), colours(&["CLICOLOR_FORCE"]), colours(&["CLICOLOR_FORCE", "NO_COLOR"])],
        [false, true, false]
    );
    assert!(scene.operate("completion bash").contains("--dry-run"));
    let path = format!("PATH={}:$PATH kubectl __complete mountwright rec", crate::release_dir(&scene).display());
    assert!(scene.command("sh").args(["-c", &path]).run().unwrap().starts_with("recover\n"));

    // A tenant may read only its own namespace.
    scene.run("create rolebinding view --clusterrole=view --serviceaccount=conventions:default");
    scene.put(scene.claim("data", "16Mi", json!({"storageClassName": "absent"})));
    let mut config: Value = serde_json::from_str(&scene.run("config view --raw --flatten -o json")).unwrap();
    config["users"][0]["user"] = json!({"token": scene.run("create token default").trim()});
    config["contexts"][0]["context"]["namespace"] = json!(scene.name);
    let file = scene.dir().join("tenant.kubeconfig");
    std::fs::write(&file, config.to_string()).unwrap();
    scene.await_answer(
        &format!("doctor pvc/data --kubeconfig={}", file.display()),
        1,
        &["\"absent\" not found", "only Events"],
    );
    scene.await_answer(&format!("status --kubeconfig={}", file.display()), 3, &["forbidden"]);
    scene.clear();
}
