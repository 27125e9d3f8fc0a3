//! Each kind of store, and each way in which one can fail.

use anyhow::ensure;
use lab::{
    minio::{Minio, ROOT},
    relay::Relay,
};
use serde_json::{Value, json};

use super::SUMS;
use crate::common::{
    Scene,
    backups::{API, from_backup},
    eventually, merged, until,
};

impl Scene {
    pub(super) fn assert_round_trip(&self, name: &str) {
        self.sh("app", &format!("echo {name} > /data/kept"));
        self.take_backup(name, "data");
        assert_eq!(self.read_restored(name, name, "cat kept"), name);
    }

    /// Gives the volume so many mebibytes that no backup has.
    fn add_noise(&self, mib: u32) {
        self.sh("app", &format!("dd if=/dev/urandom of=/data/noise bs=1M count={mib} iflag=fullblock"));
    }
}

#[test]
fn each_fault_of_a_repository_has_its_own_cause_and_only_an_empty_location_is_initialised() {
    let scene = Scene::shared("misplaced");
    let minio = Minio::start(&scene, "https", "backups").unwrap();
    let at = |path: &str| json!({"url": format!("s3:{}/{path}", minio.url), "caBundle": minio.authority().unwrap()});
    let objects = || minio.mc("find lab/backups").unwrap();
    minio.mc("cp /etc/passwd lab/backups/taken/deep/file").unwrap();

    scene.repository(json!({"url": at("backups/ours")["url"]}));
    scene.await_repository("InvalidSettings", "Secret misplaced-backups is not in namespace");
    scene.repository_secret(json!({"AWS_SECRET_ACCESS_KEY": "mistaken"}));
    scene.await_repository("StoreUntrusted", "caBundle");
    scene.repository(at("backups/ours"));
    scene.await_repository("WrongKey", "");
    scene.repository(json!({"url": "s3:http://10.77.0.1:1/backups"}));
    scene.await_repository("StoreUnreachable", "connection refused");
    // A listing that the new Secret causes later could initialise the next location, with this password.
    let listed_with = || scene.run("get backuprepository misplaced -o jsonpath={.status.lastList.secretVersion}");
    let mistaken = listed_with();
    scene.repository_secret(json!({}));
    until("a listing with the new Secret", || Ok(listed_with() != mistaken));
    scene.repository(at("backups/taken"));
    scene.await_repository("NotEmpty", "");
    assert_eq!(objects().lines().count(), 1);

    // As `kubectl create secret --from-file` stores what an editor has saved.
    scene.repository_secret(
        json!({"RESTIC_PASSWORD": "\u{feff}saved\r\n", "AWS_SECRET_ACCESS_KEY": format!("\u{feff}{}\n", ROOT[1])}),
    );
    scene.repository(at("backups/ours"));
    scene.await_repository("Available", "");
    let initialised = objects();
    scene.repository_secret(json!({}));
    scene.await_repository("WrongPassword", "");
    scene.await_answer("doctor", 1, &["misplaced", "password"]);
    scene.repository_secret(json!({"RESTIC_PASSWORD": "saved"}));
    scene.await_repository("Available", "");
    assert_eq!(objects(), initialised);

    // An empty one in its place would hide the loss.
    minio.mc("rm --recursive --force lab/backups/ours").unwrap();
    scene.await_answer("backups --repository=misplaced", 1, &["no repository"]);
    assert_eq!(objects().lines().count(), 1);
    scene.clear_backups();
}

#[test]
#[ignore = "wide"]
fn a_rest_server_a_claim_and_a_proxy_each_carry_a_backup() {
    let scene = Scene::shared("stores");
    scene.app_with_data(json!({}));
    let serve = ["rclone", "serve", "restic", "--addr=:8000", "--user=someone", "--pass=p@ss:w/rd", "/tmp/served"];
    let mut server = scene.pod("rest", &[], json!({"terminationGracePeriodSeconds": 0}));
    server["spec"]["containers"][0] = json!({"name": "main", "image": "fuse-clients:lab", "command": serve});
    scene.start(&server);
    let url = format!("rest:http://{}:8000/ours", scene.run("get pod rest -o jsonpath={.status.podIP}"));
    scene.repository_secret(json!({"RESTIC_REST_USERNAME": "someone", "RESTIC_REST_PASSWORD": "other"}));
    scene.repository(json!({"url": url}));
    scene.await_repository("WrongKey", "");
    scene.repository_secret(json!({"RESTIC_REST_USERNAME": "someone", "RESTIC_REST_PASSWORD": "p@ss:w/rd"}));
    scene.await_repository("Available", "");
    scene.assert_round_trip("served");
    scene.clear_backups();

    // Only through the proxy does that port lead anywhere.
    let minio = Minio::start(&scene, "http", "backups").unwrap();
    let proxy = Relay::start(&scene, minio.port).unwrap();
    scene.open_repository(json!({"url": "s3:http://10.77.0.1:1/backups", "proxy": proxy.url}));
    scene.assert_round_trip("proxied");
    scene.clear_backups();

    scene.put(merged(
        scene.claim_on("node2", "stores", "32Mi", json!({})),
        json!({"metadata": {"namespace": "mountwright"}}),
    ));
    scene.open_repository(json!({"claim": {"name": "stores", "path": "some where/ours"}}));
    scene.take_backup("on-a-claim", "data");
    scene.put(scene.claim_on("node2", "back", "32Mi", from_backup("on-a-claim")));
    scene.start(&scene.pod("back", &["back"], json!({})));
    assert_eq!(scene.sh("back", "cat /back/kept"), "proxied");
    scene.add_noise(13);
    scene.take_backup("fits", "data");
    scene.add_noise(20);
    scene.begin_backup("too-much", "data");
    scene.await_failed_backup("too-much", "StoreFull");
    scene.clear_backups();
    scene.run("-n mountwright delete pvc stores");
    scene.clear();
}

#[test]
#[ignore = "wide"]
fn keys_come_from_a_rotation_and_may_change_during_a_backup() {
    let scene = Scene::shared("rekeyed");
    scene.app_with_data(json!({}));
    let minio = Minio::start(&scene, "http", "backups").unwrap();
    let url = format!("s3:{}/backups", minio.url);
    let keys_of = |user: &str| {
        minio.add_user(user).unwrap();
        json!({"AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": format!("{user}-password")})
    };
    let relay = Relay::start(&scene, minio.port).unwrap();
    scene.repository_secret(keys_of("user0"));
    scene.repository(json!({"url": format!("s3:{}/backups", relay.url)}));
    scene.await_repository("Available", "");
    relay.hold_after(1, &["PUT"]);
    scene.begin_backup("across", "data");
    until("the first data", || Ok(relay.held().is_some()));
    scene.repository_secret(keys_of("user1"));
    eventually("the helper to have the new keys", || {
        let pod = scene.try_run("-n mountwright get pods -l mountwright.dev/backup-job=backup -o name")?;
        let has_them = |pod: &str| {
            scene.exec("mountwright", pod, "mountwright credential-process").is_ok_and(|said| said.contains("user1"))
        };
        ensure!(pod.lines().any(has_them));
        Ok(())
    });
    minio.mc("admin user remove lab user0").unwrap();
    relay.release();
    scene.await_backup("across");
    scene.clear_backups();

    scene.put(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": "mountwright", "name": "rekeyed-login"}, "stringData": keys_of("user2")}));
    scene.repository_secret(json!({"AWS_ACCESS_KEY_ID": null, "AWS_SECRET_ACCESS_KEY": null}));
    let source = json!({"sts": {"endpoint": minio.url, "secretRef": {"name": "rekeyed-login"}}});
    scene.put(json!({"apiVersion": API, "kind": "CredentialRotation", "metadata": {"namespace": "mountwright", "name": "rekeyed"},
        "spec": {"source": source, "target": {"secretName": "rekeyed-backups"}}}));
    minio.mc("admin user remove lab user1").unwrap();
    scene.repository(json!({"url": url}));
    scene.await_repository("Available", "");
    scene.assert_round_trip("temporary");
    scene.run("-n mountwright delete credentialrotation rekeyed");
    scene.clear_backups();
    scene.clear();
}

#[test]
#[ignore = "wide"]
fn a_backup_follows_a_url_that_is_edited_while_it_runs() {
    let scene = Scene::shared("relocated");
    scene.app_with_data(json!({}));
    let minio = Minio::start(&scene, "http", "backups").unwrap();
    let relay = Relay::start(&scene, minio.port).unwrap();
    scene.open_repository(json!({"url": format!("s3:{}/backups/old", relay.url)}));
    scene.take_backup("earlier", "data");
    relay.hold_after(1, &["PUT"]);
    scene.begin_backup("across", "data");
    until("the first data", || Ok(relay.held().is_some()));
    scene.open_repository(json!({"url": format!("s3:{}/backups/new", minio.url)}));
    relay.release();

    let id = scene.await_backup("across")["backupId"].take();
    assert_eq!(Vec::from_iter(scene.stored_backups().iter().map(|stored| &stored["subject"]["id"])), [&id]);
    minio.mc("rm --recursive --force lab/backups/old").unwrap();
    assert_eq!(scene.read_restored("across", "across", SUMS), scene.sh("app", &format!("cd /data; {SUMS}")));
    scene.clear_backups();
    scene.clear();
}

#[test]
#[ignore = "wide"]
fn a_full_slow_or_absent_store_fails_the_backup_frees_the_view_and_never_disturbs_the_volume() {
    let scene = Scene::alone("failing");
    scene.put(scene.claim_on("node2", "data", "64Mi", json!({})));
    scene.start_writer(json!({}));
    let minio = Minio::start(&scene, "http", "backups").unwrap();
    let relay = Relay::start(&scene, minio.port).unwrap();
    let settings = |extra: Value| merged(json!({"url": format!("s3:{}/backups", relay.url), "retryFor": "3s"}), extra);
    let fails = |name: &str, reason: &str| {
        scene.await_failed_backup(name, reason);
        scene.await_no_view();
        assert_eq!(scene.files("node2").unwrap().iter().filter(|name| name.ends_with(".img")).count(), 1);
        scene.assert_writes_go_on();
    };
    let once_it_uploads = |name: &str| {
        relay.hold_after(0, &["PUT"]);
        scene.begin_backup(name, "data");
        until("its lock", || Ok(relay.held().is_some()));
    };
    scene.open_repository(settings(json!({})));
    scene.take_backup("good", "data");
    scene.add_noise(8);

    minio.mc("quota set lab/backups --size 1MiB").unwrap();
    scene.begin_backup("full", "data");
    fails("full", "StoreFull");
    minio.mc("quota clear lab/backups").unwrap();

    once_it_uploads("absent");
    relay.release();
    relay.cut();
    fails("absent", "StoreUnreachable");
    relay.release();

    once_it_uploads("silent");
    fails("silent", "StoreUnreachable");
    relay.release();

    scene.open_repository(settings(json!({"uploadBytesPerSecond": "100Ki", "timeout": "10s"})));
    scene.begin_backup("slow", "data");
    fails("slow", "TooSlow");
    assert_eq!(scene.stored_backups().len(), 1);
    scene.await_answer("doctor", 1, &["failing/", "has not ended within"]);
    let failed = format!("mountwright_backup_failed{{persistentvolume=\"{}\"}} 1", scene.volume_of("data"));
    until("the metric", || Ok(scene.metrics()?.contains(&failed)));

    // Deleting one that is under way cancels it.
    scene.open_repository(settings(json!({"uploadBytesPerSecond": "100Ki"})));
    scene.begin_backup("cancelled", "data");
    scene.await_phase("volumebackup/cancelled", "Running", "reading the volume");
    scene.run("delete volumebackup cancelled");
    scene.await_no_view();

    scene.open_repository(settings(json!({})));
    scene.assert_round_trip("after");
    scene.assert_writes_go_on();
    scene.clear_backups();
    scene.clear();
}
