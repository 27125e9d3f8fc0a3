//! Credentials from MinIO's STS, and the clients that follow them.

use anyhow::{Context, ensure};
use lab::minio::Minio;
use serde_json::json;

use crate::common::{Scene, eventually, until};

#[test]
fn rclone_and_s3fs_read_on_while_each_earlier_credential_is_revoked() {
    let scene = Scene::shared("sts");
    let minio = Minio::start(&scene, "https", "datasets").unwrap();
    minio.mc("cp /etc/passwd lab/datasets/f").unwrap();
    // Trusting the server is the rotation's part of this story. No read may come from a cache. Each client shows
    // what the other has uploaded.
    let example = minio
        .example("examples/credentials/sts.yaml")
        .unwrap()
        .replace(":s3:results", ":s3:datasets")
        .replace("- reports", "- datasets")
        .replace("- --umask=0", "- --umask=0\n      - --no-check-certificate");
    scene
        .apply(
            &example.replace(
                "-oallow_other",
                "-ono_check_certificate,ssl_verify_hostname=0,max_stat_cache_size=0,allow_other",
            ),
        )
        .unwrap();
    scene.await_status("credentialrotation/datasets", "UnknownIssuer");
    let trust = json!({"spec": {"source": {"caBundle": minio.authority().unwrap()}}}).to_string();
    let sign_with = |user: &str| {
        let keys =
            json!({"stringData": {"AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": format!("{user}-password")}});
        scene.run(&format!("-n mountwright patch secret long-lived -p {keys}"));
    };
    sign_with("nobody-at-all");
    scene
        .kubectl(&["-n", "mountwright", "patch", "credentialrotation/datasets", "--type=merge", "-p", &trust])
        .unwrap();
    scene.await_status("credentialrotation/datasets", "403 Forbidden");

    let mut secrets = Vec::new();
    let mut rotate = |user: &str| {
        let earlier = scene.credential("rotated-keys");
        // A helper's log goes with it.
        if !earlier.is_empty() {
            scene.assert_no_leak(&secrets);
        }
        minio.add_user(user).unwrap();
        // Its own request, or the change of keys could meet a retry and make two.
        scene.run("-n mountwright patch credentialrotation/datasets --type=merge -p {\"spec\":{\"suspend\":true}}");
        scene.await_status("credentialrotation/datasets", "\"observedGeneration\"");
        sign_with(user);
        scene.ask_for_rotation("datasets", user);
        scene.run("-n mountwright patch credentialrotation/datasets --type=merge -p {\"spec\":{\"suspend\":false}}");
        let status = scene.await_status("credentialrotation/datasets", "\"Valid\"");
        let [rotated, next, expires] =
            ["lastRotation", "nextAttempt", "expiresAt"].map(|field| status[field].as_str().unwrap());
        assert!(rotated < next && next < expires && status["lastError"].is_null(), "{status}");
        let credential = scene.credential("rotated-keys");
        assert_ne!(credential, earlier);
        secrets.extend(credential.iter().cloned().chain([format!("{user}-password")]));
        credential
    };
    let mut credential = rotate("parent0");
    for (claim, filesystem) in [("rclone", "results"), ("s3fs", "reports")] {
        let attributes = json!({"filesystem": filesystem});
        scene.static_claim(
            claim,
            json!({"driver": "csi.mountwright.dev", "volumeHandle": claim, "volumeAttributes": attributes}),
        );
    }
    let mut pod = scene.pod_on_host("app", &["rclone", "s3fs"]);
    let script = "trap exit TERM; while :; do cmp /rclone/f /s3fs/f >> /tmp/failed 2>&1; echo >> /tmp/rounds; usleep 50000; done";
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    scene.start(&pod);
    let rclone = scene.on_host("pgrep -o -x rclone");

    for round in 1..=3 {
        let earlier = credential;
        let s3fs = scene.on_host("pgrep -x s3fs");
        credential = rotate(&format!("parent{round}"));
        let served = format!("nsenter -m -t {rclone} /.mountwright/shared/mountwright credential-process");
        let mut promised = String::new();
        until("the keeper to serve the new credential", || {
            let document: serde_json::Value = serde_json::from_str(&scene.on_host(&served))?;
            promised = document["Expiration"].as_str().context("no expiry")?.into();
            Ok(document["AccessKeyId"] == credential[0])
        });
        eventually("what the clients have to be over", || {
            ensure!(
                scene.on_host("date -u +%FT%TZ") > promised
                    && !scene.on_host("pgrep -x s3fs").lines().any(|id| id == s3fs)
            );
            Ok(())
        });
        minio.mc_as(&earlier.join(":"), "cat lab/datasets/f").unwrap();
        minio.mc(&format!("admin user remove lab parent{}", round - 1)).unwrap();
        assert!(minio.mc_as(&earlier.join(":"), "cat lab/datasets/f").is_err());

        // Only a client that reaches the bucket can do this.
        scene.sh("app", &format!("echo {round} > /rclone/{round}"));
        eventually("the upload", || scene.exec(scene.name, "app", &format!("grep -x {round} /s3fs/{round}")).map(drop));
        let rounds = || scene.sh("app", "cat /tmp/rounds | wc -l").parse::<u32>().unwrap();
        let before = rounds();
        until("more reads", || Ok(rounds() > before + 2));
    }

    // A file that is open for writing keeps s3fs on its old keys, which is told while they still work.
    let expiry = scene.await_status("credentialrotation/datasets", "Valid")["expiresAt"].as_str().unwrap().to_owned();
    scene.sh("app", "sh -c 'echo $$ > /tmp/holder; exec sleep inf' > /s3fs/held 2> /dev/null & until [ -s /tmp/holder ]; do usleep 10000; done");
    rotate("parent4");
    scene.await_warning("s3fs", &["pod sts/app has a file open for writing", &format!("which expire at {expiry}")]);
    scene.sh("app", "kill $(cat /tmp/holder)");
    eventually("the handover", || {
        let status = scene.object("remotefilesystem/reports")?["status"].to_string();
        ensure!(!status.contains("HandoverWaiting") && status.contains("Serving"), "{status}");
        Ok(())
    });
    assert_eq!(scene.sh("app", "cat /tmp/failed"), "");
    assert_eq!(scene.run("get pod app -o jsonpath={.status.containerStatuses[0].restartCount}"), "0");
    assert_eq!(scene.on_host("pgrep -o -x rclone"), rclone);
    scene.assert_no_leak(&secrets);
    scene.run("delete pod app");
}
