//! A helper among its neighbours: other pods, kubelet, and the objects that it is made from.

use anyhow::ensure;
use serde_json::json;

use crate::common::{Scene, bucket::Client, eventually, until};

#[test]
fn a_helper_that_does_not_fit_evicts_nothing_and_is_tried_again_ever_later() {
    let scene = Scene::shared("crowding");
    let cores = scene.run("get node node2 -o jsonpath={.status.allocatable.cpu}").parse::<u32>().unwrap();
    let most_of_a_node = json!({"requests": {"cpu": format!("{}m", cores * 600)}});
    let mut bystander = scene.pod_on_host("bystander", &[]);
    bystander["spec"]["containers"][0]["resources"] = most_of_a_node.clone();
    scene.start(&bystander);
    scene.prepare_backend(json!({}));
    let mut template = scene.object("remotefilesystem/crowding").unwrap()["spec"]["fuse"]["podTemplate"].take();
    template["spec"]["containers"][0]["resources"] = most_of_a_node;
    scene.edit_fuse(json!({"podTemplate": template}));
    scene.put(scene.pod_on_host("app", &["data"]));
    scene.await_condition("data", "VolumeUnhealthy", "HelperNotRunning", "cpu");

    let mut times = Vec::new();
    eventually("a fourth attempt", || {
        let events = scene.list("-n mountwright events --field-selector=reason=OutOfcpu")?;
        times = Vec::from_iter(
            events.iter().filter_map(|event| event["firstTimestamp"].as_str()?.parse::<jiff::Timestamp>().ok()),
        );
        ensure!(times.len() >= 4, "{times:?}");
        Ok(())
    });
    times.sort();
    assert!(times[3].as_second() - times[0].as_second() >= 10, "{times:?}");
    assert_eq!(scene.run("get pod bystander -o jsonpath={.status.phase}"), "Running");
    scene.run("delete pod bystander");
    scene.await_pod("app");
    scene.clear_remote();
}

#[test]
fn a_mount_is_repaired_after_its_filesystem_and_its_helper_have_been_deleted() {
    let scene = Scene::shared("bereft");
    scene.prepare_backend(json!({}));
    scene.start(&scene.five_mounts("app"));
    let first = scene.helpers().remove(0);
    let keeper = scene.on_host(&format!("pgrep -of '^[^ ]*/mountwright ([^ ]+ )?keeper .*{} '", scene.backend()));
    let has_kept_settings = || {
        let kept = scene.try_run("-n mountwright get controllerrevisions -o jsonpath={.items[*].data.filesystem}")?;
        Ok(kept.contains("bereft"))
    };
    until("a copy of its settings", has_kept_settings);
    scene.run("delete remotefilesystem bereft");
    scene.run(&format!("-n mountwright delete pod {first} --force"));
    // Kubelet may be quicker.
    scene.on_host(&format!("kill -KILL {keeper} || [ ! -e /proc/{keeper} ]"));
    eventually("another helper", || {
        let helpers = scene.helpers();
        ensure!(helpers.len() == 1 && scene.replacements("app") > 0, "{helpers:?}");
        Ok(())
    });
    scene.await_five_mounts("app");
    scene.clear_remote();
    until("its settings to go", || Ok(!has_kept_settings()?));
}

/// A helper that is deleted as it starts can come up after its successor, and get its signal later still.
/// The copy stands in for it: without the label, the controller does not know of it.
#[test]
fn a_helper_that_stays_never_makes_way_for_one_that_goes() {
    let scene = Scene::shared("latecomer");
    scene.prepare_backend(json!({}));
    scene.start(&scene.five_mounts("app"));
    let helper = scene.helpers().remove(0);
    let client = scene.client();
    let (on_node, in_pod) = scene.mount_counts("app");
    let spec = scene.object(&format!("-n mountwright pod/{helper}")).unwrap()["spec"].take();
    let metadata = json!({"namespace": "mountwright", "name": format!("{helper}-copy")});
    scene.put(json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}));
    until("the copy to mount", || Ok(scene.mount_counts("app").0 > on_node));
    scene.run(&format!("-n mountwright delete pod {helper}-copy --wait=false"));
    until("the copy to go", || Ok(scene.helpers() == [helper.clone()]));
    scene.await_mount_counts("app", &(on_node, in_pod));
    assert_eq!(scene.client(), client);
    scene.await_five_mounts("app");
    scene.clear_remote();
}

/// Kubelet sends its signal only when the hook has ended, and the hook ends only with the container.
#[test]
fn a_deleted_helper_makes_way_and_goes_although_kubelets_signal_never_comes() {
    let scene = Scene::shared("unsignalled");
    let client = json!({"name": "client", "volumeMounts": [{"name": "backend", "mountPath": scene.backend()}],
        "lifecycle": {"preStop": {"exec": {"command": ["sleep", "inf"]}}}});
    scene.prepare_backend(json!({"podTemplate": {"spec": {"containers": [client]}}}));
    scene.start(&scene.five_mounts("app"));
    let first = scene.helpers().remove(0);
    // The next helper needs no hook.
    scene.filesystem(json!({}));
    scene.await_edit();
    scene.run(&format!("-n mountwright delete pod {first} --wait=false"));
    scene.await_swaps("app", 1);
    until("the first helper to go", || Ok(!scene.helpers().contains(&first)));
    scene.await_five_mounts("app");
    scene.clear_remote();
}

#[test]
fn a_key_that_leaves_the_secret_leaves_the_next_clients_environment() {
    let scene = Scene::shared("withdrawn");
    scene.run("-n mountwright create secret generic withdrawn --from-literal=KEPT=one --from-literal=DROPPED=two");
    scene.prepare_backend(json!({"secretName": "withdrawn"}));
    scene.start(&scene.pod_on_host("app", &["data"]));
    let keys = || {
        scene.host().run(&[
            "sh",
            "-c",
            &format!("grep -zE '(KEPT|DROPPED)=' /proc/{}/environ | sort -z | xargs -0", scene.client()),
        ])
    };
    assert_eq!(keys().unwrap().trim(), "DROPPED=two KEPT=one");
    scene.run(r#"-n mountwright patch secret withdrawn --type=merge -p {"data":{"DROPPED":null}}"#);
    let helper = scene.helpers().remove(0);
    eventually("kubelet to renew the Secret", || {
        scene.exec("mountwright", &helper, "test ! -e /.mountwright/secret/DROPPED").map(drop)
    });
    scene.signal_client("KILL");
    scene.await_repairs("app", 1);
    assert_eq!(keys().unwrap().trim(), "KEPT=one");
    scene.clear_remote();
}

#[test]
#[ignore = "wide"]
fn a_limit_range_that_forbids_requests_of_zero_gets_an_ordinary_helper() {
    let scene = Scene::alone("ranged");
    let limits = json!([{"type": "Container", "min": {"memory": "4Mi"}}]);
    scene.put(json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"namespace": "mountwright", "name": "least"}, "spec": {"limits": limits}}));
    scene.prepare_backend(json!({}));
    scene.start(&scene.pod_on_host("app", &["data"]));
    let helper = scene.object(&format!("-n mountwright pod/{}", scene.helpers()[0])).unwrap();
    assert_eq!(helper["spec"]["priorityClassName"], "mountwright-helper");
    scene.run("-n mountwright delete limitrange least");
    scene.clear_remote();
}

/// Kubelet stops the ordinary pods. Then it signals the critical ones, and starts none of them again.
#[test]
#[ignore = "wide"]
fn a_client_uploads_its_files_when_its_node_shuts_down() {
    let scene = Scene::alone("shutdown");
    let bucket = scene.bucket(Client::Rclone, &["--bwlimit=1M"]);
    scene.start(&scene.pod_on_host("app", &["data"]));
    scene.sh("app", "yes | head -c 4m > /data/last");
    scene.signal("controller", "STOP");
    scene.run("delete pod app");
    let find = |role: &str| format!("$(pgrep -f '^[^ ]*/mountwright ([^ ]+ )?{role} ')");
    scene.on_host(&format!(
        "kill -STOP $(pgrep -x kubelet); kill {}; sleep 0.5; kill {}",
        find("agent"),
        find("keeper")
    ));
    until("the agent and the helper to end", || {
        Ok(scene.on_host(&format!("echo {}", find("(keeper|agent)"))).is_empty())
    });
    scene.signal("controller", "KILL");
    scene.host().stop().unwrap();
    assert_eq!(bucket.read("last").unwrap().len(), 4 << 20);
    scene.host().start().unwrap();
    scene.restart_mountwright();
    scene.clear_remote();
}
