//! MinIO, an S3 server. It runs beside the control plane, so it outlasts whatever becomes of a node.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering};

use anyhow::Result;

use crate::ledger::{Ledger, Verdict};
use crate::network::API_ADDRESS;
use crate::{Child, Cluster, files, tools, wait_for, workspace};

pub const ROOT: [&str; 2] = ["lab-access-key", "lab-secret-key"];

/// Each test may have a server of its own.
static NEXT_PORT: AtomicU16 = AtomicU16::new(9000);

pub struct Minio {
    pub url: String,
    pub port: u16,
    cluster: Cluster,
    dir: PathBuf,
    _server: Child,
}

impl Minio {
    /// Starts a server with one bucket. For `https`, it gets a certificate of its own.
    pub fn start(cluster: &Cluster, scheme: &str, bucket: &str) -> Result<Self> {
        Self::start_with(cluster, scheme, bucket, None)
    }

    /// The same with its data in this directory, where it outlasts the cluster.
    pub fn start_with(cluster: &Cluster, scheme: &str, bucket: &str, data: Option<&Path>) -> Result<Self> {
        tools::ensure_minio()?;
        let port = NEXT_PORT.fetch_add(1, Ordering::Relaxed);
        let dir = cluster.dir().join(format!("minio-{port}"));
        std::fs::create_dir_all(dir.join("CAs"))?;
        if scheme == "https" {
            let request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
            let script = format!(
                "cd $0; {request} -subj /CN=ca -keyout ca.key -out CAs/ca.crt
                 {request} -subj /CN=minio -keyout private.key -out public.crt -CA CAs/ca.crt -CAkey ca.key \
                    -addext subjectAltName=IP:{API_ADDRESS} -addext basicConstraints=CA:FALSE"
            );
            cluster.command("sh").args(["-ec", &script]).arg(&dir).run()?;
        }
        let address = format!("{API_ADDRESS}:{port}");
        let server = (cluster.command("minio").args(["server", "--address", &address, "--certs-dir"]))
            .args([&dir, data.unwrap_or(&dir.join("data"))])
            .env("MINIO_ROOT_USER", ROOT[0])
            .env("MINIO_ROOT_PASSWORD", ROOT[1])
            .env("MINIO_UPDATE", "off")
            .env("MINIO_BROWSER", "off")
            .spawn()?;
        let cluster = Cluster::open(cluster.dir())?;
        let minio = Self { url: format!("{scheme}://{address}"), port, cluster, dir, _server: server };
        wait_for("the bucket", || minio.mc(&format!("mb --ignore-existing lab/{bucket}")).map(Some))?;
        Ok(minio)
    }

    pub fn signal(&self, signal: &str) -> Result<()> {
        let pattern = format!("^minio server --address {API_ADDRESS}:{} ", self.port);
        let id = self.cluster.command("pgrep").args(["-f", &pattern]).run()?;
        self.cluster.command("kill").args(["-s", signal, id.trim()]).run().map(drop)
    }

    /// The certificate of the authority that signed the server's.
    pub fn authority(&self) -> Result<String> {
        Ok(std::fs::read_to_string(self.dir.join("CAs/ca.crt"))?)
    }

    /// Runs MinIO's client, for which the server is `lab`.
    pub fn mc(&self, line: &str) -> Result<String> {
        self.mc_as(&ROOT.join(":"), line)
    }

    /// `keys` are the id, the key and perhaps a token, joined by colons.
    pub fn mc_as(&self, keys: &str, line: &str) -> Result<String> {
        let client = self.cluster.command("mc").arg("--config-dir").arg(self.dir.join("mc")).arg("--insecure");
        let server = self.url.replace("://", &format!("://{keys}@"));
        client.args(line.split(' ')).env("MC_HOST_lab", server).env("MC_UPDATE", "off").run()
    }

    /// Adds a user who may read and write, and whose key is `NAME-password`.
    pub fn add_user(&self, name: &str) -> Result<()> {
        self.mc(&format!("admin user add lab {name} {name}-password"))?;
        self.mc(&format!("admin policy attach lab readwrite --user {name}")).map(drop)
    }

    /// An example for this server, with its root's keys.
    pub fn in_example(&self, text: &str) -> String {
        let text = text.replace("https://s3.example", &self.url);
        text.replace("YOUR-ACCESS-KEY", ROOT[0]).replace("YOUR-SECRET-KEY", ROOT[1])
    }

    pub fn example(&self, path: &str) -> Result<String> {
        Ok(self.in_example(&workspace::example(path)?))
    }

    /// Judges the objects under `BUCKET/PREFIX`, as the server gives them.
    pub fn judge(&self, ledger: &Ledger, place: &str) -> Result<Verdict> {
        ledger.judge_directory(&self.cluster.node("node1"), &self.download(place, &ledger.name)?)
    }

    /// Copies the objects under `BUCKET/PREFIX` into a directory that plain nodes can read, and returns its path.
    /// It replaces an earlier copy of this name.
    pub fn download(&self, place: &str, name: &str) -> Result<String> {
        let copy = self.dir.join(format!("copy-of-{name}"));
        files::remove_tree(&copy)?;
        std::fs::create_dir(&copy)?;
        let copy = copy.display().to_string();
        self.mc(&format!("mirror --quiet lab/{place} {copy}"))?;
        Ok(copy)
    }
}
