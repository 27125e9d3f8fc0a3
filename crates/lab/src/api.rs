//! The API server, through the `kubectl proxy` that the control plane runs. Tests that started kubectl for
//! each look would take more processor time than the cluster itself.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

/// A little more than the API server's own limit on a request.
const DEADLINE: Duration = Duration::from_secs(70);

const CORE: &str = "v1";
const STORAGE: &str = "storage.k8s.io/v1";
const SNAPSHOT: &str = "snapshot.storage.k8s.io/v1";
const OURS: &str = "mountwright.dev/v1alpha1";

/// What [`Api::get`] knows: each resource, its version, and whether it has a namespace.
const RESOURCES: [(&str, &str, bool); 32] = [
    ("events", CORE, true),
    ("namespaces", CORE, false),
    ("nodes", CORE, false),
    ("persistentvolumeclaims", CORE, true),
    ("persistentvolumes", CORE, false),
    ("pods", CORE, true),
    ("serviceaccounts", CORE, true),
    ("secrets", CORE, true),
    ("services", CORE, true),
    ("leases", "coordination.k8s.io/v1", true),
    ("csistoragecapacities", STORAGE, true),
    ("storageclasses", STORAGE, false),
    ("volumesnapshotclasses", SNAPSHOT, false),
    ("volumesnapshotcontents", SNAPSHOT, false),
    ("volumesnapshots", SNAPSHOT, true),
    ("backupjobs", OURS, false),
    ("backuprepositories", OURS, false),
    ("storedbackups", OURS, false),
    ("volumebackups", OURS, true),
    ("credentialrotations", OURS, true),
    ("localsnapshots", OURS, false),
    ("localvolumes", OURS, false),
    ("nfsshares", OURS, true),
    ("nodedirectories", OURS, false),
    ("protectionschedules", OURS, true),
    ("remotefilesystems", OURS, false),
    ("storageclassprofiles", OURS, false),
    ("storagenodes", OURS, false),
    ("storagepools", OURS, false),
    ("volumemoves", OURS, true),
    ("volumereplacements", OURS, false),
    ("volumerestores", OURS, true),
];

#[derive(Clone, Debug)]
pub struct Api(pub(crate) PathBuf);

impl Api {
    /// One request with a JSON reply. The body of a PATCH is a merge patch.
    pub fn call(&self, method: &str, path: &str, body: &Value) -> Result<Value> {
        let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
        Ok(serde_json::from_reader(self.send(method, path, kind, body, Some(DEADLINE))?)?)
    }

    /// The reply to a GET, for as long as it goes on.
    pub fn stream(&self, path: &str) -> Result<BufReader<UnixStream>> {
        self.send("GET", path, "json", &Value::Null, None)
    }

    /// Creates or changes the object by server-side apply. An unknown field is an error.
    pub fn apply(&self, object: &Value) -> Result<()> {
        let text = |pointer: &str| object.pointer(pointer).and_then(Value::as_str);
        let required = |pointer: &str| text(pointer).with_context(|| format!("the object has no {pointer}"));
        let all = collection(required("/apiVersion")?, text("/metadata/namespace"), &plural(required("/kind")?));
        let path = format!("{all}/{}?fieldManager=lab&force=true&fieldValidation=Strict", required("/metadata/name")?);
        let mut reply = self.send("PATCH", &path, "apply-patch+yaml", object, Some(DEADLINE))?;
        Ok(std::io::copy(&mut reply, &mut std::io::sink()).map(drop)?)
    }

    /// Like `kubectl get -o json WORDS`, where the words are `KIND/NAME` or `KIND,...`, and any of `-n NAMESPACE`,
    /// `-A`, `-l SELECTOR` and `--field-selector=SELECTOR`.
    pub fn get(&self, words: &str) -> Result<Value> {
        let mut words = words.split(' ');
        let mut namespace = Some("default");
        let mut query = String::new();
        let mut what = "";
        while let Some(word) = words.next() {
            match word.split_once('=').unwrap_or((word, "")) {
                ("-n", _) => namespace = words.next(),
                ("-A", _) => namespace = None,
                ("-l", _) => query += &format!("&labelSelector={}", words.next().unwrap_or_default()),
                ("--field-selector", selector) => query += &format!("&fieldSelector={selector}"),
                _ if what.is_empty() && !word.starts_with('-') => what = word,
                _ => bail!("cannot make sense of {word:?}"),
            }
        }
        if let Some((kind, name)) = what.split_once('/') {
            return self.call("GET", &format!("{}/{name}", find(kind, namespace)?), &Value::Null);
        }
        let mut items = Vec::new();
        for kind in what.split(',') {
            let mut list = self.call("GET", &format!("{}?{query}", find(kind, namespace)?), &Value::Null)?;
            items.extend(serde_json::from_value::<Vec<Value>>(list["items"].take())?);
        }
        Ok(json!({"items": items}))
    }

    /// Deletes `KIND/NAME`, of a kind that has no namespace, and does not wait.
    pub fn delete(&self, what: &str) -> Result<()> {
        let (kind, name) = what.split_once('/').with_context(|| format!("{what:?} is not KIND/NAME"))?;
        self.call("DELETE", &format!("{}/{name}", find(kind, None)?), &Value::Null).map(drop)
    }

    /// In HTTP/1.0 a body is simply all that follows its headers.
    fn send(
        &self,
        method: &str,
        path: &str,
        kind: &str,
        body: &Value,
        deadline: Option<Duration>,
    ) -> Result<BufReader<UnixStream>> {
        let mut stream = UnixStream::connect(&self.0).context("the control plane is not running")?;
        stream.set_read_timeout(deadline)?;
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let head = format!("Host: localhost\r\nContent-Type: application/{kind}\r\nContent-Length: {}", body.len());
        stream.write_all(format!("{method} {path} HTTP/1.0\r\n{head}\r\n\r\n{body}").as_bytes())?;
        let mut reply = BufReader::new(stream);
        let head = Vec::from_iter((&mut reply).lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
        let code = head.first().and_then(|line| line.split(' ').nth(1));
        let code = code.with_context(|| format!("{method} {path} was not answered"))?;
        ensure!(code.starts_with('2'), "{method} {path}: {code} {}", std::io::read_to_string(reply)?);
        Ok(reply)
    }
}

fn find(kind: &str, namespace: Option<&str>) -> Result<String> {
    let kind = match kind {
        "pv" => "persistentvolumes",
        "pvc" => "persistentvolumeclaims",
        other => other,
    };
    let known = RESOURCES.iter().find(|(resource, ..)| [kind, &plural(kind)].contains(resource));
    let (resource, version, has_namespace) = known.with_context(|| format!("{kind:?} is not among RESOURCES"))?;
    Ok(collection(version, namespace.filter(|_| *has_namespace), resource))
}

fn collection(version: &str, namespace: Option<&str>, resource: &str) -> String {
    let within = namespace.map(|name| format!("namespaces/{name}/")).unwrap_or_default();
    format!("/{}/{version}/{within}{resource}", if version == CORE { "api" } else { "apis" })
}

fn plural(kind: &str) -> String {
    let kind = kind.to_lowercase();
    match kind.strip_suffix('y') {
        Some(stem) => format!("{stem}ies"),
        None if kind.ends_with('s') => kind + "es",
        None => kind + "s",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kind_is_found_by_any_of_its_names() {
        let path = |kind| find(kind, Some("n")).unwrap();
        assert_eq!(path("pvc"), "/api/v1/namespaces/n/persistentvolumeclaims");
        assert_eq!(path("nodedirectory"), "/apis/mountwright.dev/v1alpha1/nodedirectories");
        assert_eq!([path("storageclass"), path("storageclasses")], ["/apis/storage.k8s.io/v1/storageclasses"; 2]);
        assert!(find("configmap", None).is_err());
    }
}
