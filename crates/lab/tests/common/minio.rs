//! MinIO on node1, with a certificate of its own.

use anyhow::Result;
use lab::{Child, Node};

use super::{Scene, eventually};

pub const ROOT: [&str; 2] = ["lab-access-key", "lab-secret-key"];
/// The certificate authority that signed the server's.
pub const AUTHORITY: &str = "/srv/minio-certs/CAs/ca.crt";

pub struct Minio {
    pub url: String,
    node: Node,
    _server: Child,
}

impl Minio {
    pub fn start(scene: &Scene, scheme: &str) -> Self {
        lab::tools::ensure_minio().unwrap();
        let (node, host) =
            (scene.node("node1"), scene.run("get node node1 -o jsonpath={.status.addresses[0].address}"));
        if scheme == "https" {
            let request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
            let script = format!(
                "mkdir -p /srv/minio-certs/CAs; cd /srv/minio-certs; {request} -subj /CN=ca -keyout ca.key -out {AUTHORITY}
                 {request} -subj /CN=minio -keyout private.key -out public.crt -CA {AUTHORITY} -CAkey ca.key \
                    -addext subjectAltName=IP:{host} -addext basicConstraints=CA:FALSE"
            );
            node.run(&["sh", "-ec", &script]).unwrap();
        }
        let address = format!("{host}:9000");
        let server =
            node.command("minio").args(["server", "--address", &address, "--certs-dir=/srv/minio-certs", "/srv/minio"]);
        let server = server.env("MINIO_ROOT_USER", ROOT[0]).env("MINIO_ROOT_PASSWORD", ROOT[1]);
        let server = server.env("MINIO_UPDATE", "off").env("MINIO_BROWSER", "off").spawn().unwrap();
        let minio = Self { url: format!("{scheme}://{address}"), node, _server: server };
        eventually("the bucket", || minio.mc("mb lab/datasets").map(drop));
        minio
    }

    /// Runs MinIO's client, for which the server is `lab`.
    pub fn mc(&self, line: &str) -> Result<String> {
        self.mc_as(&ROOT.join(":"), line)
    }

    /// `keys` are the id, the key and perhaps a token, joined by colons.
    pub fn mc_as(&self, keys: &str, line: &str) -> Result<String> {
        let client = self.node.command("mc").args(["--config-dir=/srv/mc", "--insecure"]).args(line.split(' '));
        client.env("MC_HOST_lab", self.url.replace("://", &format!("://{keys}@"))).env("MC_UPDATE", "off").run()
    }

    /// An example for this server, with its root's keys.
    pub fn example(&self, path: &str) -> String {
        let text = lab::workspace::example(path).unwrap().replace("https://s3.example", &self.url);
        text.replace("YOUR-ACCESS-KEY", ROOT[0]).replace("YOUR-SECRET-KEY", ROOT[1])
    }
}
