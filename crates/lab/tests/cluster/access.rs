//! What an agent's token may do.

use serde_json::json;

use crate::common::Scene;

#[test]
fn an_agent_can_only_report_on_its_own_node() {
    let scene = Scene::shared("access");
    scene.put_all([
        scene.claim_on("node1", "own", "16Mi", json!({})),
        scene.claim_on("node2", "other", "16Mi", json!({})),
    ]);
    let own = scene.volume_of("own");
    let other = scene.volume_of("other");
    let pod = scene.run("-n mountwright get pods -l app.kubernetes.io/component=agent --field-selector=spec.nodeName=node1 -o jsonpath={.items[0].metadata.name}");
    let token = scene.exec("mountwright", &pod, "cat /var/run/secrets/kubernetes.io/serviceaccount/token").unwrap();
    let nodeless = scene.run("-n mountwright create token mountwright-agent");
    let server = scene.run("config view -o jsonpath={.clusters[0].cluster.server}");
    let with = |token: &str, line: &str| {
        let identity =
            ["--kubeconfig=/dev/null", "--insecure-skip-tls-verify", "--server", &server, "--token", token.trim()];
        scene.command("kubectl").args(identity).args(line.split(' ')).run().map_err(|error| format!("{error:#}"))
    };
    // Not through kubectl, which would first read the status, and be refused that.
    let report = |token: &str, object: &str| {
        let url = format!("{server}/apis/mountwright.dev/v1alpha1/{object}/status?dryRun=All");
        let headers = [
            "-H",
            &format!("Authorization: Bearer {}", token.trim()),
            "-H",
            "Content-Type: application/merge-patch+json",
        ];
        let request = ["-sk", "-w", " %{http_code}", "-X", "PATCH", "-d", r#"{"status": {"conditions": []}}"#, &url];
        scene.command("curl").args(headers).args(request).run().unwrap()
    };
    let refused = |answer: String, words| assert!(answer.ends_with(" 403") && answer.contains(words), "{answer}");

    for object in ["storagenodes/node1", &format!("localvolumes/{own}")] {
        let answer = report(&token, object);
        assert!(answer.ends_with(" 200"), "{answer}");
        refused(report(&nodeless, object), "its own node");
    }
    for object in ["storagenodes/node2", &format!("localvolumes/{other}")] {
        refused(report(&token, object), "belongs to node2");
    }
    refused(report(&token, "storagepools/access"), "forbidden");
    for line in [
        &format!(r#"patch localvolume/{own} --type=merge -p {{"spec":{{"state":"Erase"}}}}"#),
        &format!("delete localvolume/{other}"),
        &format!("delete pv/{other}"),
        "label storagenode/node2 a=b",
        "label node/node2 a=b",
        "get secrets -n mountwright",
        "run intruder --image=busybox:lab -n mountwright",
    ] {
        assert!(with(&token, line).unwrap_err().contains("forbidden"), "{line}");
    }

    // Not even an administrator can have a committed volume made again.
    let back =
        scene.try_run(&format!(r#"patch localvolume/{own} --type=merge -p {{"spec":{{"state":"Provisioning"}}}}"#));
    assert!(format!("{:#}", back.unwrap_err()).contains("moves one way"));
    scene.clear();
}
