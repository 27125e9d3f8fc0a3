//! The controller and the agent as plain processes with a kubeconfig, and the election.

use std::time::Duration;

use anyhow::ensure;
use serde_json::json;

use crate::common::{Scene, eventually, until};

#[test]
#[ignore = "wide"]
fn plain_processes_serve_claims_and_one_controller_leads() {
    let scene = Scene::alone("plain");
    let program = lab::image::binary().unwrap();
    let node = scene.node("node2");
    scene
        .install(&[
            "--set=controller.replicas=0",
            "--set-json",
            r#"agent.nodeSelector={"kubernetes.io/hostname":"node1"}"#,
        ])
        .unwrap();
    until("the pods to stop", || Ok(scene.process(&node, "agent").is_none()));

    let controller = |name: &str| {
        scene
            .command(&program)
            .args(["controller", "--identity", name, "--kubeconfig"])
            .arg(scene.kubeconfig())
            .spawn()
            .unwrap()
    };
    let await_leader = |name: &str| {
        eventually(name, || {
            let holder = scene.leader()?;
            ensure!(holder == name, "{holder} leads");
            Ok(())
        })
    };
    let agent = || node.command(&program).args(["agent", "--node-name=node2"]);
    let first = controller("first");
    let running_agent = agent().spawn().unwrap();
    await_leader("first");
    let second = controller("second");
    let pod = scene.app_with_data(json!({}));
    assert!(format!("{:#}", agent().run().unwrap_err()).contains("another agent"));
    await_leader("first");

    drop(first);
    await_leader("second");
    scene.recreate_and_read(&pod);
    scene.clear();

    scene.run(r#"-n mountwright patch lease mountwright-controller -p {"spec":{"holderIdentity":"usurper"}}"#);
    let end = second.wait(Duration::from_secs(180)).unwrap();
    assert!(!end.status.success() && end.stderr.contains("lost the Lease"), "{}", end.stderr);

    drop(running_agent);
    scene.run("-n mountwright delete lease mountwright-controller");
    scene.install(&[crate::VALUES]).unwrap();
    scene.await_mountwright();
}
