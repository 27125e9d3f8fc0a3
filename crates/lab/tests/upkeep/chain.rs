//! The Olares example, against a token service that takes each credential once.

use anyhow::ensure;
use serde_json::{Value, json};

use crate::common::{Scene, eventually, merged, until};

/// `n` numbers the credential that is good. The file `mood` has a reply to give in its place, and while
/// `hold` exists a credential is spent but its successor not sent.
const SERVICE: &str = r#"#!/bin/sh
cd /srv/tokens; n=$(cat n); body=$(head -c $CONTENT_LENGTH)
printf 'Content-Type: application/json\r\n\r\n'
[ -e mood ] && exec sh mood
if [ "$body" != "ak=key-id-$n&bucket=YOUR-BUCKET&bucketPrefix=c1&clusterId=c1&durationSeconds=43200&sk=key-secret-$n&st=key-token-$n" ]; then
    echo refused >> refused; echo "{\"code\": 403, \"message\": \"unknown: $body\"}"; exit
fi
n=$((n + 1)); echo $n > n
while [ -e hold ]; do sleep 0.1; done
echo "{\"code\": 200, \"data\": {\"ak\": \"key-id-$n\", \"sk\": \"key-secret-$n\", \"st\": \"key-token-$n\"}}"
"#;

fn credential(n: u32) -> Vec<String> {
    ["id", "secret", "token"].map(|part| format!("key-{part}-{n}")).into()
}

impl Scene {
    /// Runs the script of one of the example's containers. The lab has no image with kubectl.
    fn run_script_of(&self, object: &str, path: &str) {
        let script = self.run(&format!("-n mountwright get {object} -o jsonpath={{{path}.containers[0].command[2]}}"));
        assert_ne!(script, "");
        self.command("sh").args(["-ec", &script]).run().unwrap();
    }

    /// A template whose Job notes the credential that it saw, and fails while `NAME.fails` exists.
    fn put_template(&self, name: &str) {
        let script = format!("cd /tokens; ! test -e {name}.fails && echo {name} ${{AWS_ACCESS_KEY_ID##*-}} >> jobs");
        let container = json!({"name": "main", "image": "busybox:lab", "command": ["sh", "-c", script],
            "envFrom": [{"secretRef": {"name": "olares-keys"}}], "volumeMounts": [{"name": "tokens", "mountPath": "/tokens"}]});
        let pod = json!({"nodeName": "node2", "restartPolicy": "Never", "containers": [container],
            "volumes": [{"name": "tokens", "hostPath": {"path": "/srv/tokens"}}]});
        let spec = json!({"suspend": true, "schedule": "@yearly", "jobTemplate": {"spec": {"backoffLimit": 0, "template": {"spec": pod}}}});
        self.put(json!({"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"namespace": "mountwright", "name": name}, "spec": spec}));
    }
}

#[test]
fn a_chain_of_one_time_credentials_survives_every_failure_but_a_crash() {
    let scene = Scene::alone("chain");
    let rotation = "credentialrotation/olares";
    let on_service = |script: &str| scene.on_host(&format!("cd /srv/tokens; {script}"));
    let install = "mkdir -p /srv/tokens/cgi-bin; cd /srv/tokens; echo 0 > n; : > refused; cat > cgi-bin/setup; chmod +x cgi-bin/setup";
    scene.host().command("sh").args(["-ec", install]).stdin(SERVICE).run().unwrap();
    let _service =
        scene.host().command("busybox").args(["httpd", "-f", "-p", "8099", "-h", "/srv/tokens"]).spawn().unwrap();
    let url =
        format!("http://{}:8099/cgi-bin/setup", scene.run("get node node2 -o jsonpath={.status.addresses[0].address}"));
    let version =
        json!({"name": "v1alpha1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    scene.put(json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": "terminus.sys.bytetrade.io"},
        "spec": {"group": "sys.bytetrade.io", "scope": "Cluster", "names": {"kind": "Terminus", "plural": "terminus"}, "versions": [version]}}));
    let annotations = |n| {
        Value::from_iter(["ak", "sk", "sts"].map(|key| format!("bytetrade.io/s3-{key}")).into_iter().zip(credential(n)))
    };
    let metadata =
        json!({"name": "terminus", "labels": {"bytetrade.io/cluster-id": "c1"}, "annotations": annotations(0)});
    let terminus =
        json!({"apiVersion": "sys.bytetrade.io/v1alpha1", "kind": "Terminus", "metadata": metadata}).to_string();
    eventually("the terminus object", || {
        scene.command("kubectl").args(["create", "-f", "-"]).stdin(&*terminus).run().map(drop)
    });

    let example = lab::workspace::example("examples/credentials/olares.yaml").unwrap();
    let example = example
        .replace("registry.example/kubectl", "busybox:lab")
        .replace("https://api.olares.com/space/v1/resource/stsToken/setup", &url);
    scene
        .apply(
            &example
                .replace("cronJobName: olares-annotate", "cronJobName: first")
                .replace("cronJobName: juicefs-config", "cronJobName: second"),
        )
        .unwrap();
    scene.await_status(rotation, "put the first credential in the target");
    scene.put_template("first");
    scene.run_script_of("job/olares-seed", ".spec.template.spec");
    scene.await_status(rotation, "CronJob second does not exist");
    scene.put_template("second");
    let reaches = |n| {
        until(&format!("credential {n}"), || Ok(scene.credential("olares-keys") == credential(n)));
        until("its Jobs", || Ok(on_service("cat jobs").ends_with(&format!("first {n}\nsecond {n}"))));
        scene.await_status(rotation, "\"Valid\"");
    };
    reaches(1);
    scene.run_script_of("job/olares-seed", ".spec.template.spec");
    scene.run_script_of("cronjob/olares-annotate", ".spec.jobTemplate.spec.template.spec");
    let written = scene.run("get terminus/terminus -o jsonpath={.metadata.annotations}");
    assert_eq!(serde_json::from_str::<Value>(&written).unwrap(), annotations(1));
    scene.run("-n mountwright delete job olares-seed");

    let secrets = Vec::from_iter((0..=5).flat_map(credential));
    // The service fails, and then a Job does.
    for (request, mood, why) in [
        ("a", r#"echo '{"code": 500, "message": "no key-secret-1 today"}'"#, "code is not 200: no *** today"),
        ("b", "echo '<html>'", "not JSON"),
        ("c", "yes", "more than 65536 bytes"),
    ] {
        scene.host().command("tee").arg("/srv/tokens/mood").stdin(mood).run().unwrap();
        scene.ask_for_rotation("olares", request);
        assert_eq!(scene.await_status(rotation, why)["conditions"][0]["reason"], "RotationFailing");
        assert_eq!(scene.credential("olares-keys"), credential(1));
        scene.assert_no_leak(&secrets);
    }
    on_service("touch first.fails; rm mood");
    scene.await_status(rotation, "JobFailing");
    assert_eq!(on_service("tail -n 1 jobs; rm first.fails"), "second 1");
    reaches(2);

    // The leader is told to stop while the service has spent the credential.
    let spend = |request, n: u32| {
        on_service("touch hold");
        scene.ask_for_rotation("olares", request);
        until("the credential to be spent", || Ok(on_service("cat n") == n.to_string()));
    };
    let await_log = |pod: &str, text: &str| {
        eventually(text, || {
            let found = |node: &lab::Node| {
                node.run(&["sh", "-c", &format!("grep -q '{text}' /var/log/pods/mountwright_{pod}_*/*/*")]).is_ok()
            };
            ensure!(scene.nodes().iter().any(found));
            Ok(())
        })
    };
    let leader = scene.leader().unwrap();
    spend("d", 3);
    scene.run(&format!("-n mountwright delete pod {leader} --wait=false"));
    await_log(&leader, "staying until a new credential is stored");
    on_service("rm hold");
    reaches(3);
    assert_ne!(scene.leader().unwrap(), leader);

    // The API server is away from before the reply until after the Lease is lost.
    let leader = scene.leader().unwrap();
    let signal = |name: &str| {
        let id = scene.command("pgrep").args(["-x", "kube-apiserver"]).run().unwrap();
        scene.command("kill").args(["-s", name, id.trim()]).run().unwrap();
    };
    spend("e", 4);
    signal("STOP");
    on_service("rm hold");
    await_log(&leader, "staying until a new credential is stored");
    signal("CONT");
    reaches(4);

    // The Secret cannot be written for a while.
    spend("f", 5);
    scene.run("-n mountwright patch secret olares-keys -p {\"immutable\":true}");
    on_service("rm hold");
    scene.await_status(rotation, "NotStored");
    scene.assert_no_leak(&secrets);
    scene.run("-n mountwright delete secret olares-keys");
    reaches(5);

    assert_eq!(on_service("cat n refused"), "5", "a credential was fetched twice, or a spent one was offered");
    scene.assert_no_leak(&secrets);
}

#[test]
fn a_rotation_that_cannot_work_is_refused_or_says_why() {
    let scene = Scene::shared("unrotated");
    let rotation = |namespace: &str, name: &str, extra: Value| {
        let source = json!({"sts": {"endpoint": "http://127.0.0.1:1", "secretRef": {"name": "absent"}}});
        json!({"apiVersion": "mountwright.dev/v1alpha1", "kind": "CredentialRotation", "metadata": {"namespace": namespace, "name": name},
            "spec": merged(json!({"source": source, "target": {"secretName": "unrotated"}}), extra)})
    };
    for (extra, why) in [
        (json!({"schedule": "* * * * * *"}), "spec.schedule"),
        (json!({"source": {"sts": null}}), "either sts or http"),
        (json!({"source": {"sts": {"duration": "soon"}}}), "duration"),
        (json!({"source": {"sts": {"endpoint": "https://user:password@sts.example"}}}), "endpoint"),
    ] {
        let refusal = format!("{:#}", scene.apply(&rotation("mountwright", "bad", extra).to_string()).unwrap_err());
        assert!(refusal.contains(why), "{refusal}");
    }
    scene.put(rotation("mountwright", "one", json!({"schedule": "61 * * * *"})));
    scene.await_status("credentialrotation/one", "Secret absent does not exist");
    scene.await_status("credentialrotation/one", "is not valid");
    scene.put(rotation("mountwright", "two", json!({})));
    scene.await_status("credentialrotation/two", "one writes Secret unrotated already");
    scene.put(rotation(scene.name, "astray", json!({})));
    scene.run(
        "wait --timeout=3m --for=jsonpath={.status.conditions[0].reason}=WrongNamespace credentialrotation/astray",
    );
}

#[test]
fn a_credential_is_renewed_before_it_expires_unless_suspended() {
    let scene = Scene::shared("brief");
    let script = r#"mkdir -p /srv/brief/cgi-bin; cd /srv/brief/cgi-bin; cat > new; chmod +x new"#;
    let service = "#!/bin/sh\nprintf '\\r\\n{\"id\": \"%s\", \"key\": \"%s\", \"ttl\": 4}' $$ \"$(head -c $CONTENT_LENGTH | tr -d '\"')\"\n";
    scene.host().command("sh").args(["-ec", script]).stdin(service).run().unwrap();
    let _service =
        scene.host().command("busybox").args(["httpd", "-f", "-p", "8098", "-h", "/srv/brief"]).spawn().unwrap();
    let url =
        format!("http://{}:8098/cgi-bin/new", scene.run("get node node2 -o jsonpath={.status.addresses[0].address}"));
    scene.run("-n mountwright create secret generic brief-login --from-literal=USER=someone");
    let http = json!({"url": url, "json": {"user": "$(USER)"}, "secretRef": {"name": "brief-login"},
        "response": {"accessKeyId": "id", "secretAccessKey": "key", "expiresIn": "ttl"}});
    let put = |suspend: bool| {
        scene.put(json!({"apiVersion": "mountwright.dev/v1alpha1", "kind": "CredentialRotation", "metadata": {"namespace": "mountwright", "name": "brief"},
            "spec": {"source": {"http": http}, "target": {"secretName": "brief"}, "suspend": suspend}}));
    };
    put(false);
    let mut seen = std::collections::BTreeSet::new();
    eventually("three credentials", || {
        seen.extend(Some(scene.credential("brief")).filter(|found| !found.is_empty()));
        ensure!(seen.len() >= 3, "{seen:?}");
        Ok(())
    });
    assert!(seen.iter().all(|found| found[1] == "{user:someone}"), "{seen:?}");

    put(true);
    let status = scene.await_status("credentialrotation/brief", "Suspended");
    let last = scene.credential("brief");
    until("it to expire", || Ok(Some(&*scene.on_host("date -u +%FT%TZ")) > status["expiresAt"].as_str()));
    assert_eq!(scene.credential("brief"), last);
}
