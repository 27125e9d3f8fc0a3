//! The target Secret. A request may spend the only credential that can fetch the next one, so a request is sent
//! only after a write to the Secret has worked, and the work does not end before its result is stored.

use std::{collections::BTreeMap, time::Duration};

use api::{
    Problem,
    credential_rotation::{ACCESS_KEY_ID, SECRET_ACCESS_KEY, SESSION_TOKEN},
};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{ResourceExt, api::ObjectMeta};
use runtime::{ApiError, Client, client::Objects};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::{OwnedRwLockReadGuard, oneshot};

use super::{reply::Credential, request::TokenRequest, rotation::FAILED};
use crate::cluster::{CredentialRecord, credential_fingerprint, secret_values};
use crate::cron::whole_seconds;

/// An annotation on the Secret. Its format is in users' clusters, and may only gain fields.
const ATTEMPT: &str = "mountwright.dev/attempt";
/// How long another controller's attempt keeps ours back: its request, and some tries to store.
const ATTEMPT_LASTS: SignedDuration = SignedDuration::from_secs(90);
const STORE_RETRY: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
struct Attempt {
    by: String,
    at: Timestamp,
}

/// What a credential is fetched for: digests of the rotation's source, and of its annotation that asks for one.
#[derive(Clone)]
pub(super) struct Origin {
    pub(super) source: String,
    pub(super) request: Option<String>,
}

impl Origin {
    pub(super) fn is_met_by(&self, record: &CredentialRecord) -> bool {
        record.source == self.source && (self.request.is_none() || record.request == self.request)
    }
}

pub(super) struct TargetSecret {
    client: Client,
    namespace: String,
    name: String,
    secret: Option<Secret>,
}

impl TargetSecret {
    /// Never from a cache, which could still have a credential that has been spent.
    pub(super) async fn read(client: &Client, namespace: &str, name: &str) -> Result<Self, ApiError> {
        let secret = client.within(namespace).get(name).await?;
        Ok(Self { client: client.clone(), namespace: namespace.into(), name: name.into(), secret })
    }

    pub(super) fn values(&self) -> BTreeMap<String, String> {
        self.secret.as_ref().map(secret_values).unwrap_or_default()
    }

    pub(super) fn record(&self) -> Option<CredentialRecord> {
        CredentialRecord::of(self.secret.as_ref()?)
    }

    /// Until when a controller other than `identity` may still be about to store a credential.
    pub(super) fn locked_until(&self, identity: &str) -> Option<Timestamp> {
        let attempt: Attempt = serde_json::from_str(self.secret.as_ref()?.annotations().get(ATTEMPT)?).ok()?;
        if attempt.by == identity { None } else { attempt.at.checked_add(ATTEMPT_LASTS).ok() }
    }

    /// Fetches and stores a credential, or says why not. If the caller is dropped, the work goes on, and holds
    /// `unstored` until it is done. `on_store_failure` hears why, if storing does not work at once.
    pub(super) async fn renew(
        &mut self,
        request: TokenRequest,
        origin: Origin,
        identity: &str,
        unstored: OwnedRwLockReadGuard<()>,
        on_store_failure: impl AsyncFnOnce(ApiError),
    ) -> Result<Result<(), Problem>, ApiError> {
        let name = self.name.clone();
        let secrets = self.client.within::<Secret>(&self.namespace);
        let attempt = json!(Attempt { by: identity.into(), at: Timestamp::now() }).to_string();
        let lock = json!({"metadata": {"annotations": {ATTEMPT: attempt}}});
        let locked = match &self.secret {
            Some(secret) if secret.immutable == Some(true) => {
                return Ok(Err(Problem::new(FAILED, format!("Secret {name} is immutable"))));
            }
            Some(secret) => secrets.patch(&(&secret.metadata).into(), lock).await,
            None => secrets.create(&new_secret(&name, lock)).await,
        };
        let locked = match locked {
            Ok(secret) => secret,
            Err(error) if error.is_stale() => return Err(error),
            Err(error) => return Ok(Err(Problem::new(FAILED, error.to_string()))),
        };

        let (failure_sender, first_store_failure) = oneshot::channel();
        let work = tokio::spawn(async move {
            let _unstored = unstored;
            match request.send().await {
                Ok(credential) => Ok(store(&secrets, locked, patch_with(credential, origin), failure_sender).await),
                Err(problem) => {
                    // If this fails, the lock expires by itself.
                    let _ =
                        secrets.patch_regardless(&name, json!({"metadata": {"annotations": {ATTEMPT: null}}})).await;
                    Err(problem)
                }
            }
        });
        if let Ok(error) = first_store_failure.await {
            on_store_failure(error).await;
        }
        let outcome = work.await.unwrap_or_else(|error| Err(Problem::new(FAILED, error.to_string())));
        Ok(outcome.map(|stored| self.secret = Some(stored)))
    }
}

fn patch_with(credential: Credential, Origin { source, request }: Origin) -> Value {
    let Credential { id, key, token, expires_at } = credential;
    let mut values = BTreeMap::from([(ACCESS_KEY_ID.to_owned(), id), (SECRET_ACCESS_KEY.to_owned(), key)]);
    values.extend(token.map(|token| (SESSION_TOKEN.to_owned(), token)));
    let fingerprint = credential_fingerprint(&values);
    let record = CredentialRecord {
        rotated_at: Timestamp::now(),
        expires_at: whole_seconds(expires_at),
        fingerprint,
        source,
        request,
    };
    // A token that the new credential lacks becomes null, which removes the old one.
    let bytes = |name: &str| values.get(name).map(|text| ByteString(text.clone().into_bytes()));
    json!({
        "metadata": {"annotations": {CredentialRecord::ANNOTATION: json!(record).to_string(), ATTEMPT: null}},
        "data": {ACCESS_KEY_ID: bytes(ACCESS_KEY_ID), SECRET_ACCESS_KEY: bytes(SECRET_ACCESS_KEY), SESSION_TOKEN: bytes(SESSION_TOKEN)},
    })
}

/// The Secret that `patch` would make of an empty one.
fn new_secret(name: &str, patch: Value) -> Secret {
    fn without_nulls<T: serde::de::DeserializeOwned>(map: &Value) -> Option<BTreeMap<String, T>> {
        let entries = map.as_object()?.iter();
        Some(
            entries
                .filter_map(|(key, value)| Some((key.clone(), serde_json::from_value(value.clone()).ok()?)))
                .collect(),
        )
    }
    let annotations = without_nulls(&patch["metadata"]["annotations"]);
    let metadata = ObjectMeta { name: Some(name.into()), annotations, ..Default::default() };
    Secret { metadata, data: without_nulls(&patch["data"]), ..Default::default() }
}

/// Replaces the credential that `locked` has, and no other: one that has come since is newer than ours.
async fn store(
    secrets: &Objects<Secret>,
    locked: Secret,
    patch: Value,
    first_failure: oneshot::Sender<ApiError>,
) -> Secret {
    let name = locked.name_any();
    let spent = credential_fingerprint(&secret_values(&locked));
    let may_be_replaced = |secret: &Secret| {
        let values = secret_values(secret);
        credential_fingerprint(&values) == spent || !values.contains_key(SECRET_ACCESS_KEY)
    };
    let mut first_failure = Some(first_failure);
    let mut outcome = secrets.patch(&(&locked.metadata).into(), patch.clone()).await;
    loop {
        match outcome {
            Ok(secret) => return secret,
            Err(error) if error.is_stale() => {}
            Err(error) => {
                if let Some(sender) = first_failure.take() {
                    tracing::warn!(%error, "a new credential is only in memory; do not kill this process");
                    let _ = sender.send(error);
                }
            }
        }
        tokio::time::sleep(STORE_RETRY).await;
        outcome = match secrets.get(&name).await {
            Ok(None) => secrets.create(&new_secret(&name, patch.clone())).await,
            Ok(Some(found)) if may_be_replaced(&found) => secrets.patch(&(&found.metadata).into(), patch.clone()).await,
            Ok(Some(newer)) => Ok(newer),
            Err(error) => Err(error),
        };
    }
}
