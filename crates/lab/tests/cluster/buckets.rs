//! The examples for rclone and s3fs, against MinIO.

use anyhow::ensure;
use serde_json::json;

use crate::scene::{Scene, eventually};

const KEYS: [&str; 2] = ["lab-access-key", "lab-secret-key"];

#[test]
fn the_examples_reach_a_bucket_and_heal() {
    lab::tools::ensure_minio().unwrap();
    let scene = Scene::shared("buckets");
    let server = scene.node("node1");
    let address = scene.run("get node node1 -o jsonpath={.status.addresses[0].address}") + ":9000";
    let minio =
        server.command("minio").args(["server", "--address", &address, "--certs-dir=/srv/minio-certs", "/srv/minio"]);
    let minio = minio.env("MINIO_ROOT_USER", KEYS[0]).env("MINIO_ROOT_PASSWORD", KEYS[1]);
    let _minio = minio.env("MINIO_UPDATE", "off").env("MINIO_BROWSER", "off").spawn().unwrap();
    let s3 = |method: &str, path: &str| {
        let signed = [
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "-H",
            "x-amz-content-sha256: UNSIGNED-PAYLOAD",
            "-u",
            &KEYS.join(":"),
        ];
        server
            .command("curl")
            .args(["-fsS", "--noproxy", "*", "-X", method])
            .args(signed)
            .arg(format!("http://{address}/{path}"))
            .run()
    };
    for (example, name) in [("rclone", "datasets"), ("s3fs", "archive")] {
        eventually("the bucket", || s3("PUT", name).map(drop));
        let text = lab::workspace::example(&format!("examples/remotes/{example}.yaml")).unwrap();
        let text = text.replace("YOUR-ACCESS-KEY", KEYS[0]).replace("YOUR-SECRET-KEY", KEYS[1]);
        scene.apply(&text.replace("https://s3.example", &format!("http://{address}"))).unwrap();
        scene.put(scene.claim(name, "1Gi", json!({"storageClassName": name, "accessModes": ["ReadWriteMany"]})));
    }
    let mut pod = scene.pod_on_host("app", &["datasets", "archive"]);
    scene.run("create configmap conf --from-literal=f=config");
    pod["spec"]["volumes"].as_array_mut().unwrap().push(json!({"name": "conf", "configMap": {"name": "conf"}}));
    pod["spec"]["containers"][0]["volumeMounts"].as_array_mut().unwrap().extend([
        json!({"name": "conf", "mountPath": "/datasets/conf"}),
        json!({"name": "datasets", "mountPath": "/empty", "subPath": "empty"}),
    ]);
    scene.start(&pod);
    let kill = |client: &str, repairs| {
        scene.on_host(&format!("kill -KILL $(pgrep -f '^{client} /.mountwright/mounts')"));
        scene.await_repairs("app", repairs);
    };
    // A bucket forgets a directory that is empty.
    kill("rclone mount :s3:datasets", 1);
    assert_eq!(scene.sh("app", "cat /datasets/conf/f; ls /empty"), "config");

    scene.sh("app", "echo one > /datasets/f; echo two > /archive/f");
    let own = format!("datasets/{}/f", scene.volume_of("datasets"));
    eventually("the objects", || {
        ensure!(s3("GET", &own)? + &s3("GET", "archive/f")? == "one\ntwo\n");
        Ok(())
    });
    kill("rclone mount :s3:datasets", 2);
    kill("s3fs archive", 3);
    assert_eq!(scene.sh("app", "cat /datasets/f /archive/f"), "one\ntwo");

    scene.clear();
    assert!(format!("{:#}", s3("GET", &own).unwrap_err()).contains("404"));
    assert_eq!(s3("GET", "archive/f").unwrap(), "two\n");
}
