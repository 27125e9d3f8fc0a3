//! Searching for secrets wherever Mountwright writes.

use crate::common::Scene;

impl Scene {
    /// Looks through logs, Events, objects with their statuses, the controllers' HTTP ports, and the
    /// arguments of all processes.
    #[track_caller]
    pub fn assert_no_leak(&self, secrets: &[String]) {
        let mut places = vec![self.run("get -A -o json mountwright,events,pods,jobs,leases")];
        for node in self.nodes().iter().filter(|node| node.is_running()) {
            places.push(node.run(&["sh", "-c", "cat /var/log/pods/mountwright_*/*/*.log; ps -eww -o args"]).unwrap());
        }
        for pod in self
            .run("-n mountwright get pods -l app.kubernetes.io/component=controller -o jsonpath={..podIP}")
            .split(' ')
        {
            let urls = ["metrics", "healthz", "readyz"].map(|path| format!("http://{pod}:8080/{path}"));
            places.push(self.host().command("curl").args(["-s", "--noproxy", "*"]).args(urls).output().unwrap().stdout);
        }
        let all = places.concat();
        for sign in [
            "stored a credential",
            "\"kind\": \"CredentialRotation\"",
            "/usr/local/bin/mountwright controller",
            "DEBUG",
            "mountwright_credential_expiry_timestamp_seconds{",
        ] {
            assert!(all.contains(sign), "the search missed the place that has {sign:?}");
        }
        assert!(secrets.len() > 3);
        for secret in secrets {
            assert_eq!(all.lines().find(|line| line.contains(secret)), None, "it has {secret}");
        }
    }
}
