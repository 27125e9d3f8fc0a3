//! Metrics, alerts, the dashboard and the logs.

use std::{collections::BTreeSet, fs};

use anyhow::ensure;
use lab::{Cmd, workspace};
use serde_json::{Value, json};

use crate::common::{Scene, eventually};

fn of_chart(file: &str) -> String {
    fs::read_to_string(workspace::chart().join("monitoring").join(file)).unwrap()
}

fn promtool() -> Cmd {
    lab::tools::ensure_promtool().unwrap();
    Cmd::new("promtool")
}

#[test]
fn each_alert_fires_when_it_should_and_each_panels_query_parses() {
    let cases = workspace::root().join("crates/lab/tests/operations/alerts.yaml");
    promtool().args(["check", "rules"]).arg(workspace::chart().join("monitoring/alerts.yaml")).run().unwrap();
    promtool().args(["test", "rules"]).arg(&cases).run().unwrap();
    for alert in of_chart("alerts.yaml").lines().filter_map(|line| line.split_once("- alert: ")) {
        assert!(fs::read_to_string(&cases).unwrap().contains(alert.1), "{} has no case", alert.1);
    }

    let dashboard: Value = serde_json::from_str(&of_chart("dashboard.json")).unwrap();
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rules = Vec::from_iter(
        targets.enumerate().map(|(number, target)| json!({"record": format!("q{number}"), "expr": target["expr"]})),
    );
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, json!({"groups": [{"name": "panels", "rules": rules}]}).to_string()).unwrap();
    promtool().args(["check", "rules"]).arg(file.path()).run().unwrap();
}

#[test]
fn metrics_and_status_show_each_job_and_every_metric_in_use_exists() {
    let scene = Scene::shared("watched");
    scene.put(scene.claim_on("node2", "local", "32Mi", json!({})));
    scene.start(&scene.pod_on_host("local", &["local"]));
    scene.prepare_backend(json!({}));
    scene.start(&scene.five_mounts("app"));
    let object = |kind: &str, namespace: Value, spec: Value| json!({"apiVersion": "mountwright.dev/v1alpha1", "kind": kind, "metadata": {"name": "watched", "namespace": namespace}, "spec": spec});
    scene.put_all([
        object("NFSShare", json!("watched"), json!({"claimName": "local", "clients": ["192.0.2.7"]})),
        object("NodeDirectory", Value::Null, json!({"directories": [{"path": "/srv/watched-directory"}]})),
        object("StorageClassProfile", Value::Null, json!({"existingClass": "absent"})),
        object(
            "CredentialRotation",
            json!("mountwright"),
            json!({"suspend": true, "target": {"secretName": "watched"},
            "source": {"sts": {"endpoint": "https://s3.example", "secretRef": {"name": "absent"}}}}),
        ),
    ]);
    let await_metrics = |samples: &[&str]| {
        let mut page = String::new();
        eventually("the metrics", || {
            page = scene.metrics()?;
            let missing =
                Vec::from_iter(samples.iter().filter(|sample| !page.contains(&format!("\nmountwright_{sample}"))));
            ensure!(missing.is_empty(), "{missing:?} in {page}");
            Ok(())
        });
        page
    };
    await_metrics(&[r#"remote_mounts{filesystem="watched",ready="true"} 1"#]);

    // The file of a subPath is missing, so its mount stays dead.
    scene.on_host(&format!("mv {0}/one {0}/away", scene.backend()));
    scene.signal_client("KILL");
    await_metrics(&[r#"repairs_failing{node="node2"} 1"#, "claims_unhealthy{"]);
    scene.await_answer("status", 0, &["RemoteFilesystem watched does not work", "dead mount", "Dead"]);
    scene.on_host(&format!("mv {0}/away {0}/one", scene.backend()));
    let page = await_metrics(&[
        r#"repairs_failing{node="node2"} 0"#,
        r#"last_repair_seconds{node="node2"} "#,
        r#"node_ready{node="node2"} 1"#,
        r#"pool_used_bytes{node="node2",pool="watched"} 33554432"#,
        r#"volumes{node="node2",pool="watched",state="Committed"} 1"#,
        &format!(r#"volume_used_bytes{{node="node2",persistentvolume="{}"}} "#, scene.volume_of("local")),
        &format!(r#"volume_free_inodes{{node="node2",persistentvolume="{}"}} "#, scene.volume_of("local")),
        r#"events_total{type="Normal",reason="ProvisioningSucceeded"} "#,
        r#"shares{ready="true"} 1"#,
        r#"exports{node="node2"} 1"#,
        r#"credential_ready{name="watched"} 0"#,
        r#"directory_ready{name="watched"} 1"#,
        r#"profile_ready{name="watched"} 0"#,
    ]);
    scene.await_answer("status", 0, &["watched/local", "INODES", ":2049 /", "ago in", "Suspended"]);
    assert!(!page.contains("watched/") && !page.contains("\"local\""), "a label names a claim");
    // promtool reads the older text format, in which a counter is declared with its suffix.
    let declared =
        |line: &str| page.contains(&format!("# TYPE {} counter", line.split(' ').nth(2).unwrap_or_default()));
    let older = page.lines().map(|line| match line.splitn(4, ' ').collect::<Vec<_>>()[..] {
        ["#", word, name, rest] if declared(line) => format!("# {word} {name}_total {rest}\n"),
        _ => format!("{line}\n"),
    });
    promtool().args(["check", "metrics"]).stdin(older.collect::<String>()).run().unwrap();

    let text = of_chart("dashboard.json") + &of_chart("alerts.yaml");
    let used = BTreeSet::from_iter(
        text.split(|c: char| !c.is_ascii_lowercase() && c != '_').filter(|word| word.starts_with("mountwright_")),
    );
    assert!(used.len() > 15);
    for name in used {
        let declaration = name.strip_suffix("_total").map_or(format!("{name} gauge"), |name| format!("{name} counter"));
        assert!(page.contains(&format!("# TYPE {declaration}\n")), "{name} is not served");
    }

    for component in ["controller", "agent"] {
        let log = scene.run(&format!("-n mountwright logs --tail=-1 -l app.kubernetes.io/component={component}"));
        assert!(
            log.lines().all(|line| serde_json::from_str::<Value>(line).is_ok_and(|line| line["message"].is_string())),
            "{log}"
        );
        assert!(log.contains("has started"));
    }
    scene.run("delete nfsshare/watched nodedirectory/watched storageclassprofile/watched");
    scene.run("-n mountwright delete credentialrotation/watched");
    scene.clear_remote();
    scene.run("delete remotefilesystem/watched storageclass/watched-data");
    scene.clear();
}
