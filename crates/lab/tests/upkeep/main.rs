//! Credentials, node directories and profiles, on a cluster with two controllers and a third node that has not
//! joined yet.

mod chain;
#[path = "../common/mod.rs"]
mod common;
mod directories;
mod leaks;
mod profiles;
mod sts;

use anyhow::ensure;
use lab::{Cluster, Options};
use serde_json::Value;

use crate::common::{Scene, eventually};

const AT_ONCE: usize = 8;

fn start() -> Cluster {
    let image = lab::image::build().unwrap();
    let cluster = Cluster::start(Options { nodes: 3, ..Options::new(env!("CARGO_BIN_EXE_lab")) }).unwrap();
    cluster.node("node3").stop().unwrap();
    cluster.kubectl(&["delete", "node", "node3"]).unwrap();
    cluster.import_image(image).unwrap();
    cluster.import_image(lab::image::clients().unwrap()).unwrap();
    cluster
        .install(&["--set=logLevel=debug,profiles.bundles={aliyun-disk,aliyun-nas}", "--set=defaultPool.reserve=0"])
        .unwrap();
    cluster
}

impl Scene {
    /// Waits until the object's status is of its present spec and holds this text, and returns that.
    #[track_caller]
    fn await_status(&self, object: &str, text: &str) -> Value {
        let mut status = Value::Null;
        eventually(&format!("{object} to say {text}"), || {
            let mut found = self.object(&format!("-n mountwright {object}"))?;
            status = found["status"].take();
            let current = status["conditions"][0]["observedGeneration"] == found["metadata"]["generation"];
            ensure!(current && status.to_string().contains(text), "{status}");
            Ok(())
        });
        status
    }

    /// The access key's id, the key and the token in a Secret.
    fn credential(&self, secret: &str) -> Vec<String> {
        let template = "-o=go-template={{range $k, $v := .data}}{{$k}}={{$v | base64decode}},{{end}}";
        let text =
            self.kubectl(&["-n", "mountwright", "get", "secret", "--ignore-not-found", secret, template]).unwrap();
        text.split(',').filter_map(|pair| Some(pair.strip_prefix("AWS_")?.split_once('=')?.1.into())).collect()
    }

    fn ask_for_rotation(&self, name: &str, request: &str) {
        self.run(&format!(
            "-n mountwright annotate --overwrite credentialrotation {name} mountwright.dev/rotate={request}"
        ));
    }
}
