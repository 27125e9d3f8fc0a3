//! PostgreSQL under pgbench, and its snapshots.

use serde_json::{Value, json};

use super::{Scene, eventually, snapshots::from_snapshot};

const SNAPSHOTS: usize = 10;
const SIZE: &str = "600Mi";
/// Debian's user `postgres` is not known before the image is built.
const AS_POSTGRES: &str = "setpriv --reuid=postgres --regid=postgres --clear-groups";

impl Scene {
    /// A pod of the claim's name. It makes a database if `first` says so, and never by itself.
    fn database(&self, claim: &str, first: &str) -> Value {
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

    fn start_database(&self, pod: &Value) {
        self.start(pod);
        let name = pod["metadata"]["name"].as_str().unwrap();
        eventually("the database to start", || self.exec(self.name, name, "pg_isready").map(drop));
    }

    fn sql(&self, pod: &str, query: &str) -> String {
        self.sh(pod, &format!("psql -Atc \"{query}\""))
    }

    /// Takes ten snapshots of a database on node2 while pgbench runs, and judges a restore of each.
    pub fn assert_postgresql_is_restored(&self, scale: u32) {
        self.import_image(lab::image::postgresql().unwrap()).unwrap();
        self.put(self.claim_on("node2", "db", SIZE, json!({})));
        let first =
            format!("install -d -o postgres -m 700 $PGDATA; {AS_POSTGRES} initdb --data-checksums --auth=trust");
        self.start_database(&self.database("db", &first));
        self.sh("db", &format!("pgbench --initialize --scale={scale} --quiet"));
        self.sh("db", "pgbench --client=4 --time=3600 --no-vacuum > /tmp/pgbench 2>&1 &");

        // Each transaction leaves one row. These are the rows of those that had been committed at one moment.
        let committed_by = |pod: &str, moment: &str| {
            let rows = format!("pgbench_history h where pg_visible_in_snapshot(xmin::text::xid8, '{moment}')");
            self.sql(pod, &format!("select count(*), sum(hashtext(h::text)) from {rows}"))
        };
        let mut promised: Vec<(String, String)> = Vec::new();
        for number in 0..SNAPSHOTS {
            let mut promise = None;
            eventually("more transactions", || {
                let moment = self.sql("db", "select pg_current_snapshot()");
                let rows = committed_by("db", &moment);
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
            self.put(self.claim(&name, SIZE, from_snapshot(&name)));
            self.start_database(&self.database(&name, ""));
            assert!(self.run(&format!("logs {name}")).contains("automatic recovery in progress"));
            self.sh(&name, "pg_amcheck --all --install-missing --heapallindexed --parent-check");
            assert_eq!(committed_by(&name, moment), *rows);
            let sums =
                ["abalance) from pgbench_accounts", "bbalance) from pgbench_branches", "delta) from pgbench_history"];
            let sums = sums.map(|sum| format!("select sum({sum}")).join(" union ");
            assert_eq!(self.sql(&name, &sums).lines().count(), 1, "a transaction is there in part");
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
