//! PostgreSQL under pgbench, and its snapshots and moves.

use serde_json::{Value, json};

use super::{Scene, eventually, moves::to_node, snapshots::from_snapshot, until};

const SNAPSHOTS: usize = 10;
const SIZE: &str = "600Mi";
/// Debian's user `postgres` is not known before the image is built.
const AS_POSTGRES: &str = "setpriv --reuid=postgres --regid=postgres --clear-groups";

impl Scene {
    /// A pod of the claim's name. It makes a database if `first` says so, and never by itself.
    pub fn database(&self, claim: &str, first: &str) -> Value {
        let script =
            format!("{first}\nexec {AS_POSTGRES} postgres -c listen_addresses= -c max_wal_size=64MB -c jit=off");
        let environment = json!([{"name": "PATH", "value": "/usr/lib/postgresql/15/bin:/usr/bin:/bin"},
            {"name": "PGDATA", "value": format!("/{claim}/pg")}, {"name": "PGUSER", "value": "postgres"}, {"name": "LC_ALL", "value": "C"}]);
        let spec =
            json!({"securityContext": {"runAsUser": 0}, "restartPolicy": "Never", "terminationGracePeriodSeconds": 1});
        let mut pod = self.pod(claim, &[claim], spec);
        let container = &mut pod["spec"]["containers"][0];
        container["image"] = json!(lab::image::POSTGRESQL);
        container["command"] = json!(["sh", "-ec", script]);
        container["env"] = environment;
        pod
    }

    pub fn start_database(&self, pod: &Value) {
        self.start(pod);
        let name = pod["metadata"]["name"].as_str().unwrap();
        eventually("the database to start", || self.exec(self.name, name, "pg_isready").map(drop));
    }

    pub fn sql(&self, pod: &str, query: &str) -> String {
        self.sh(pod, &format!("psql -Atc \"{query}\""))
    }

    pub fn assert_database_is_sound(&self, pod: &str) {
        self.sh(pod, "pg_amcheck --all --install-missing --heapallindexed --parent-check");
        let sums =
            ["abalance) from pgbench_accounts", "bbalance) from pgbench_branches", "delta) from pgbench_history"];
        let sums = sums.map(|sum| format!("select sum({sum}")).join(" union ");
        assert_eq!(self.sql(pod, &sums).lines().count(), 1, "a transaction is there in part");
    }

    /// Makes the claim and the pod `db`, in which pgbench runs.
    pub fn start_busy_database(&self, node: &str, scale: u32) {
        self.import_image(lab::image::postgresql().unwrap()).unwrap();
        self.put(self.claim_on(node, "db", SIZE, json!({})));
        let first =
            format!("install -d -o postgres -m 700 $PGDATA; {AS_POSTGRES} initdb --data-checksums --auth=trust");
        self.start_database(&self.database("db", &first));
        self.sh("db", &format!("pgbench --initialize --scale={scale} --quiet"));
        self.sh("db", "pgbench --client=4 --time=3600 --no-vacuum > /tmp/pgbench 2>&1 &");
    }

    /// Each transaction leaves one row. This counts and sums those that had been committed at one moment.
    pub fn committed_by(&self, pod: &str, moment: &str) -> String {
        let rows = format!("pgbench_history h where pg_visible_in_snapshot(xmin::text::xid8, '{moment}')");
        self.sql(pod, &format!("select count(*), sum(hashtext(h::text)) from {rows}"))
    }

    /// Moves a StatefulSet's database to the other node and back, while pgbench runs in another pod.
    pub fn assert_postgresql_moves(&self) {
        const CLIENTS: u64 = 4;
        self.import_image(lab::image::postgresql().unwrap()).unwrap();
        let first = format!(
            "[ -d $PGDATA ] || {{ install -d -o postgres -m 700 $PGDATA; {AS_POSTGRES} initdb --data-checksums --auth=trust
            echo host all all all trust >> $PGDATA/pg_hba.conf; }}"
        );
        let mut spec = self.database("db", &first)["spec"].take();
        spec["restartPolicy"] = json!("Always");
        spec["volumes"].take();
        let script = &mut spec["containers"][0]["command"][2];
        *script = json!(script.as_str().unwrap().replace("listen_addresses=", "listen_addresses=0.0.0.0"));
        let mut set = self.stateful_set("db", spec);
        set["spec"]["volumeClaimTemplates"] =
            json!([{"metadata": {"name": "db"}, "spec": self.claim("db", SIZE, json!({}))["spec"]}]);
        self.put(set);
        let mut client = self.database("client", "exec sleep inf");
        client["spec"]["volumes"].take();
        client["spec"]["containers"][0]["volumeMounts"].take();
        self.start(&client);
        let await_database = || eventually("the database", || self.exec(self.name, "db-0", "pg_isready").map(drop));
        await_database();
        self.sh("db-0", "pgbench --initialize --scale=5 --quiet");
        let uid = self.run("get pvc db-db-0 -o jsonpath={.metadata.uid}");
        let rows = || self.sql("db-0", "select count(*) from pgbench_history").parse::<u64>().unwrap();
        let place = |field: &str| self.run(&format!("get pod db-0 -o jsonpath={{.{field}}}"));
        let home = place("spec.nodeName");

        for node in [if home == "node1" { "node2" } else { "node1" }, &home] {
            let before = rows();
            // It ends with the server. Its log has a line for each transaction that it was told is committed.
            let bench =
                format!("pgbench --host={} --client={CLIENTS} --time=3600 --no-vacuum --log", place("status.podIP"));
            self.sh(
                "client",
                &format!("rm -rf /tmp/run; mkdir /tmp/run; cd /tmp/run; ({bench}; touch ended) > said 2>&1 &"),
            );
            until("some transactions", || Ok(rows() > before + 100));
            self.carry_out(&format!("volumemove/to-{node}"), to_node("db-db-0", node));
            await_database();
            eventually("pgbench to end", || self.exec(self.name, "client", "test -e /tmp/run/ended").map(drop));
            let committed: u64 = self.sh("client", "cat /tmp/run/pgbench_log.* | wc -l").parse().unwrap();
            let found = rows() - before;
            println!("{committed} transactions were acknowledged, and {node} has {found}");
            // Each client's last one may be committed without its answer.
            assert!(committed > 100 && (committed..=committed + CLIENTS).contains(&found));
            self.assert_database_is_sound("db-0");
            assert_eq!(place("spec.nodeName"), node);
        }
        assert_eq!(self.run("get pvc db-db-0 -o jsonpath={.metadata.uid}"), uid);
        self.clear_moves();
    }

    /// Takes ten snapshots of a database on node2 while pgbench runs, and judges a restore of each.
    pub fn assert_postgresql_is_restored(&self, scale: u32) {
        self.start_busy_database("node2", scale);
        let mut promised: Vec<(String, String)> = Vec::new();
        for number in 0..SNAPSHOTS {
            let mut promise = None;
            eventually("more transactions", || {
                let moment = self.sql("db", "select pg_current_snapshot()");
                let rows = self.committed_by("db", &moment);
                anyhow::ensure!(!rows.starts_with("0|") && promised.last().is_none_or(|(_, last)| *last != rows));
                promise = Some((moment, rows));
                Ok(())
            });
            promised.extend(promise);
            self.take_snapshot(&format!("s{number}"), "db");
        }
        assert!(!self.sh("db", "cat /tmp/pgbench").contains("abort"));
        self.run("delete pod/db pvc/db");

        for (number, (moment, rows)) in promised.iter().enumerate() {
            let name = format!("s{number}");
            self.put(self.claim_on("node2", &name, SIZE, from_snapshot(&name)));
            self.start_database(&self.database(&name, ""));
            assert!(self.run(&format!("logs {name}")).contains("automatic recovery in progress"));
            self.assert_database_is_sound(&name);
            assert_eq!(self.committed_by(&name, moment), *rows);
            let taken = self.local_snapshot(&name)["status"].take();
            println!(
                "{name}: {rows} by {}, pause {} ms, room {}",
                taken["method"], taken["pauseMilliseconds"], taken["room"]
            );
            self.run(&format!("delete pod/{name} pvc/{name} --wait=false"));
        }
        self.clear_snapshots();
        self.clear();
    }
}
