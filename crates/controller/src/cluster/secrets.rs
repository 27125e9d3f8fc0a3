//! The Secrets of our own namespace. The cache holds a version of each, and never a value.

use std::collections::BTreeMap;

use api::{
    credential_rotation::{ACCESS_KEY_ID, SECRET_ACCESS_KEY, SESSION_TOKEN},
    names::digest,
};
use jiff::Timestamp;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::ResourceExt;
use runtime::Cached;
use serde::{Deserialize, Serialize};
use serde_json::json;

#[derive(Debug, PartialEq)]
pub(crate) struct SecretVersion {
    pub(crate) name: String,
    /// It changes with the content. Without the Secret's UID, no guess at the content can be checked against it.
    pub(crate) version: String,
    pub(crate) keys: Vec<String>,
    /// If a CredentialRotation fetched its credential.
    pub(crate) expires_at: Option<Timestamp>,
}

impl Cached for SecretVersion {
    type Source = Secret;

    fn from_source(secret: Secret) -> Option<Self> {
        let expires_at = CredentialRecord::of(&secret).map(|record| record.expires_at);
        let data = secret.data.filter(|data| !data.is_empty())?;
        let version = digest(&json!([secret.metadata.uid, data]).to_string());
        Some(Self { name: secret.metadata.name?, version, keys: data.into_keys().collect(), expires_at })
    }
}

/// What a CredentialRotation notes on its target Secret. This format is in users' clusters, and may only gain fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CredentialRecord {
    pub(crate) rotated_at: Timestamp,
    pub(crate) expires_at: Timestamp,
    /// Of the credential. If someone has put another credential in the Secret, this record is not about that one.
    pub(crate) fingerprint: String,
    /// A digest of the source that the credential came from.
    pub(crate) source: String,
    /// A digest of the annotation that asked for the rotation.
    pub(crate) request: Option<String>,
}

impl CredentialRecord {
    pub(crate) const ANNOTATION: &str = "mountwright.dev/credential";

    /// The record of the credential that the Secret holds now.
    pub(crate) fn of(secret: &Secret) -> Option<Self> {
        let record: Self = serde_json::from_str(secret.annotations().get(Self::ANNOTATION)?).ok()?;
        (record.fingerprint == credential_fingerprint(&secret_values(secret))).then_some(record)
    }
}

/// A Secret's values as text, less the line end that a file leaves.
pub(crate) fn secret_values(secret: &Secret) -> BTreeMap<String, String> {
    let text = |value: &ByteString| String::from_utf8_lossy(&value.0).trim_end_matches(['\r', '\n']).to_owned();
    secret.data.iter().flatten().map(|(key, value)| (key.clone(), text(value))).collect()
}

pub(crate) fn credential_fingerprint(values: &BTreeMap<String, String>) -> String {
    digest(&json!([ACCESS_KEY_ID, SECRET_ACCESS_KEY, SESSION_TOKEN].map(|key| values.get(key))).to_string())
}
