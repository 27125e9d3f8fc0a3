//! The target Secret. An exchange may spend the only credential that can buy the next, so it begins
//! only after a write to the Secret has worked, and does not end before its result is stored.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use api::{
    credential_rotation::{ACCESS_KEY_ID, SECRET_ACCESS_KEY, SESSION_TOKEN},
    names::digest,
};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{ResourceExt, api::ObjectMeta};
use runtime::{ApiError, Cached, client::Objects};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::mpsc::Sender;

use super::{reply::Credential, source::Purchase, timing::whole_seconds};
use crate::Controller;

/// The Secret's annotations. Their formats are in users' clusters, and may only gain fields.
const RECORD: &str = "mountwright.dev/credential";
const ATTEMPT: &str = "mountwright.dev/attempt";
/// How long another controller's attempt keeps ours back: its exchange, and some tries to store.
const ATTEMPT_LASTS: SignedDuration = SignedDuration::from_secs(90);
const STORE_RETRY: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Record {
    pub(super) rotated_at: Timestamp,
    pub(super) expires_at: Timestamp,
    /// Of the credential. If someone has put another there, this record is not about it.
    pub(super) fingerprint: String,
    /// Digests of the source that it came from, and of the request that it answered.
    pub(super) source: String,
    pub(super) request: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Attempt {
    by: String,
    at: Timestamp,
}

/// All that is cached of a Secret in our namespace.
#[derive(Debug, PartialEq)]
pub(crate) struct SecretVersion {
    pub(crate) name: String,
    /// It changes with the content. Without the Secret's UID, no guess can be checked against it.
    pub(crate) version: String,
    pub(crate) keys: Vec<String>,
    /// If a rotation fetched its credential.
    pub(crate) expires_at: Option<Timestamp>,
}

impl Cached for SecretVersion {
    type Source = Secret;

    fn from_source(secret: Secret) -> Option<Self> {
        let expires_at = record_of(&secret).map(|record| record.expires_at);
        let data = secret.data.filter(|data| !data.is_empty())?;
        let version = digest(&json!([secret.metadata.uid, data]).to_string());
        Some(Self { name: secret.metadata.name?, version, keys: data.into_keys().collect(), expires_at })
    }
}

impl Controller {
    pub(crate) fn secret(&self, name: &str) -> Option<Arc<SecretVersion>> {
        self.observed.secrets.get(&format!("{}/{name}", self.config.namespace))
    }

    pub(crate) fn secret_version(&self, name: &str) -> Option<String> {
        self.secret(name).map(|secret| secret.version.clone())
    }
}

/// A Secret's values as text, less the line end that a file leaves.
pub(super) fn values_of(secret: &Secret) -> BTreeMap<String, String> {
    let text = |value: &ByteString| String::from_utf8_lossy(&value.0).trim_end_matches(['\r', '\n']).to_owned();
    secret.data.iter().flatten().map(|(key, value)| (key.clone(), text(value))).collect()
}

fn record_of(secret: &Secret) -> Option<Record> {
    let record: Record = serde_json::from_str(secret.annotations().get(RECORD)?).ok()?;
    (record.fingerprint == fingerprint_of(secret)).then_some(record)
}

fn fingerprint_of(secret: &Secret) -> String {
    let values = values_of(secret);
    fingerprint([ACCESS_KEY_ID, SECRET_ACCESS_KEY, SESSION_TOKEN].map(|key| values.get(key)))
}

fn fingerprint(values: [Option<&String>; 3]) -> String {
    digest(&json!(values).to_string())
}

pub(super) struct Vault {
    name: String,
    pub(super) secret: Option<Secret>,
}

impl Vault {
    /// Never from a cache, where a credential that has been spent could still be.
    pub(super) async fn read(controller: &Controller, name: &str) -> Result<Self, ApiError> {
        Ok(Self { name: name.into(), secret: controller.client.within(&controller.config.namespace).get(name).await? })
    }

    fn annotation<T: serde::de::DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.secret.as_ref()?.annotations().get(key)?).ok()
    }

    pub(super) fn record(&self) -> Option<Record> {
        record_of(self.secret.as_ref()?)
    }

    /// Until when a controller other than `us` may still be about to store a credential.
    pub(super) fn taken_until(&self, us: &str) -> Option<Timestamp> {
        self.annotation::<Attempt>(ATTEMPT).filter(|attempt| attempt.by != us)?.at.checked_add(ATTEMPT_LASTS).ok()
    }

    /// Buys and stores a credential, or says why not. If the caller is dropped, the work goes on.
    /// `stuck` hears why, if the store does not work at once.
    pub(super) async fn renew(
        &mut self,
        controller: &Controller,
        purchase: Purchase,
        source: String,
        request: Option<String>,
        stuck: impl AsyncFnOnce(String),
    ) -> Result<Result<(), String>, ApiError> {
        let (name, secrets) = (self.name.clone(), controller.client.within::<Secret>(&controller.config.namespace));
        let attempt = json!(Attempt { by: controller.config.identity.clone(), at: Timestamp::now() }).to_string();
        let claim = json!({"metadata": {"annotations": {ATTEMPT: attempt}}});
        let unstored = controller.credentials.unstored.clone().read_owned().await;
        let claimed = match &self.secret {
            Some(secret) if secret.immutable == Some(true) => return Ok(Err(format!("Secret {name} is immutable"))),
            Some(secret) => secrets.patch(&(&secret.metadata).into(), claim).await,
            None => secrets.create(&new_secret(&name, claim)).await,
        };
        let claimed = match claimed {
            Err(error) if error.is_stale() => return Err(error),
            Err(error) => return Ok(Err(error.to_string())),
            Ok(secret) => secret,
        };
        let (trouble, mut troubles) = tokio::sync::mpsc::channel(1);
        let work = tokio::spawn(async move {
            let _unstored = unstored;
            let credential = match purchase.make().await {
                Ok(credential) => credential,
                Err(why) => {
                    let _ =
                        secrets.patch_regardless(&name, json!({"metadata": {"annotations": {ATTEMPT: null}}})).await;
                    return Err(why);
                }
            };
            Ok(store(&secrets, claimed, content(credential, source, request), trouble).await)
        });
        if let Some(error) = troubles.recv().await {
            stuck(error).await;
        }
        let outcome = work.await.unwrap_or_else(|error| Err(error.to_string()));
        Ok(outcome.map(|stored| self.secret = Some(stored)))
    }
}

fn content(credential: Credential, source: String, request: Option<String>) -> Value {
    let Credential { id, key, token, expires_at } = credential;
    let fingerprint = fingerprint([Some(&id), Some(&key), token.as_ref()]);
    let record =
        Record { rotated_at: Timestamp::now(), expires_at: whole_seconds(expires_at), fingerprint, source, request };
    let bytes = |text: String| ByteString(text.into_bytes());
    json!({
        "metadata": {"annotations": {RECORD: json!(record).to_string(), ATTEMPT: null}},
        "data": {ACCESS_KEY_ID: bytes(id), SECRET_ACCESS_KEY: bytes(key), SESSION_TOKEN: token.map(bytes)},
    })
}

fn new_secret(name: &str, content: Value) -> Secret {
    fn present<T: serde::de::DeserializeOwned>(map: &Value) -> Option<BTreeMap<String, T>> {
        let entries = map.as_object()?.iter();
        Some(
            entries
                .filter_map(|(key, value)| Some((key.clone(), serde_json::from_value(value.clone()).ok()?)))
                .collect(),
        )
    }
    let metadata = ObjectMeta {
        name: Some(name.into()),
        annotations: present(&content["metadata"]["annotations"]),
        ..Default::default()
    };
    Secret { metadata, data: present(&content["data"]), ..Default::default() }
}

/// Replaces the credential that `claimed` has, and no other: one that has come since is newer than ours.
async fn store(secrets: &Objects<Secret>, claimed: Secret, content: Value, trouble: Sender<String>) -> Secret {
    let (name, spent) = (claimed.name_any(), fingerprint_of(&claimed));
    let mut outcome = secrets.patch(&(&claimed.metadata).into(), content.clone()).await;
    let mut trouble = Some(trouble);
    loop {
        match outcome {
            Ok(secret) => return secret,
            Err(error) if error.is_stale() => {}
            Err(error) => {
                if let Some(trouble) = trouble.take() {
                    tracing::warn!(%error, "a new credential is only in memory; do not kill this process");
                    let _ = trouble.try_send(error.to_string());
                }
            }
        }
        tokio::time::sleep(STORE_RETRY).await;
        outcome = match secrets.get(&name).await {
            Ok(None) => secrets.create(&new_secret(&name, content.clone())).await,
            Ok(Some(found))
                if fingerprint_of(&found) == spent || !values_of(&found).contains_key(SECRET_ACCESS_KEY) =>
            {
                secrets.patch(&(&found.metadata).into(), content.clone()).await
            }
            Ok(Some(found)) => Ok(found),
            Err(error) => Err(error),
        };
    }
}
