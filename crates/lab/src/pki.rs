//! The cluster's certificates: one authority signs the API server, the administrator and each
//! kubelet. All keys are P-256, which openssl makes in milliseconds.

use anyhow::Result;
use serde_json::json;

use crate::network::{API_ADDRESS, API_SERVICE_ADDRESS};
use crate::state::{NodeState, State};
use crate::{Cmd, files};

const CURVE: [&str; 2] = ["-pkeyopt", "ec_paramgen_curve:P-256"];

pub(crate) fn create(state: &State) -> Result<()> {
    std::fs::create_dir(state.pki(""))?;
    certificate(state, "ca", "/CN=lab").run()?;
    Cmd::new("openssl")
        .args(["ecparam", "-name", "prime256v1", "-genkey", "-noout"])
        .args(["-out", &state.pki("tokens.key")])
        .run()?;

    let names = format!("IP:{API_ADDRESS},IP:{API_SERVICE_ADDRESS},DNS:kubernetes.default.svc");
    signed(state, "api", "/CN=api").args(["-addext", &format!("subjectAltName={names}")]).run()?;

    user(state, "admin", "/O=system:masters/CN=admin")?;
    state.nodes().try_for_each(|node| admit(state, &node))
}

pub(crate) fn admit(state: &State, node: &NodeState) -> Result<()> {
    user(state, &node.name, &format!("/O=system:nodes/CN=system:node:{}", node.name))
}

fn certificate(state: &State, name: &str, subject: &str) -> Cmd {
    Cmd::new("openssl")
        .args(["req", "-x509", "-newkey", "ec", "-nodes", "-days", "365"])
        .args(CURVE)
        .args(["-subj", subject])
        .args(["-keyout", &state.pki(&format!("{name}.key"))])
        .args(["-out", &state.pki(&format!("{name}.crt"))])
}

fn signed(state: &State, name: &str, subject: &str) -> Cmd {
    certificate(state, name, subject)
        .args(["-CA", &state.pki("ca.crt"), "-CAkey", &state.pki("ca.key")])
        .args(["-addext", "basicConstraints=CA:FALSE"])
}

fn user(state: &State, name: &str, subject: &str) -> Result<()> {
    signed(state, name, subject).run()?;
    let kubeconfig = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": name}}],
        "clusters": [{"name": "lab", "cluster": {
            "server": format!("https://{API_ADDRESS}:6443"),
            "certificate-authority": state.pki("ca.crt"),
        }}],
        "users": [{"name": name, "user": {
            "client-certificate": state.pki(&format!("{name}.crt")),
            "client-key": state.pki(&format!("{name}.key")),
        }}],
    });
    files::write(&state.kubeconfig(name), kubeconfig.to_string())
}
