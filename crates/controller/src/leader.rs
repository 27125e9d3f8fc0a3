//! Leader election on a Lease. Expiry is judged on each process's own monotonic clock, so clocks
//! need not agree, and the leader gives up before any other would take over.

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::api::ObjectMeta;
use runtime::{
    ApiError, Client,
    client::{Objects, Revision},
};
use serde_json::json;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::Config;

pub const LEASE: &str = "mountwright-controller";
// The three periods that Kubernetes' own controllers use.
const DURATION: Duration = Duration::from_secs(15);
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
#[error("lost the Lease {LEASE}: {0}")]
pub struct LeaseLost(String);

pub(crate) struct Election {
    leases: Objects<Lease>,
    identity: String,
}

impl Election {
    pub(crate) fn new(client: &Client, config: &Config) -> Self {
        Self { leases: client.within(&config.namespace), identity: config.identity.clone() }
    }

    /// Waits until we hold the Lease, and returns a time from before we wrote it.
    pub(crate) async fn win(&self, standing_by: impl Fn()) -> Instant {
        let mut seen = None;
        loop {
            let started = Instant::now();
            match self.try_take(&mut seen).await {
                Ok(true) => {
                    tracing::info!(identity = self.identity, "leading");
                    return started;
                }
                Ok(false) => standing_by(),
                Err(error) => tracing::warn!(%error, "cannot take part in the election"),
            }
            sleep(RETRY).await;
        }
    }

    /// `seen` is the Lease's last revision, and when we first saw it.
    async fn try_take(&self, seen: &mut Option<(Revision, Instant)>) -> Result<bool, ApiError> {
        let now = Some(MicroTime(jiff::Timestamp::now()));
        let ours = LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(DURATION.as_secs() as i32),
            acquire_time: now.clone(),
            renew_time: now,
            ..Default::default()
        };
        let Some(lease) = self.leases.get(LEASE).await? else {
            let metadata = ObjectMeta { name: Some(LEASE.into()), ..Default::default() };
            return self.leases.create(&Lease { metadata, spec: Some(ours) }).await.map(|_| true);
        };
        let revision = Revision::from(&lease.metadata);
        seen.take_if(|(last, _)| *last != revision);
        let (_, since) = seen.get_or_insert_with(|| (revision.clone(), Instant::now()));
        if holder(&lease).is_some_and(|holder| holder != self.identity) && since.elapsed() < DURATION {
            return Ok(false);
        }
        self.leases.patch(&revision, json!({"spec": ours})).await.map(|_| true)
    }

    /// Renews the Lease until that fails for too long, or it is no longer ours.
    pub(crate) async fn keep(&self, mut renewed: Instant) -> LeaseLost {
        let mut last_error = "the API server did not answer".to_owned();
        loop {
            let attempt = async {
                sleep(RETRY).await;
                let started = Instant::now();
                (started, self.change_if_ours(json!({"renewTime": MicroTime(jiff::Timestamp::now())})).await)
            };
            match timeout_at(renewed + RENEW_DEADLINE, attempt).await {
                Ok((started, Ok(true))) => renewed = started,
                Ok((_, Ok(false))) => return LeaseLost("it was deleted, or another controller holds it".into()),
                Ok((_, Err(error))) => last_error = error.to_string(),
                Err(_) => return LeaseLost(last_error),
            }
        }
    }

    /// Lets a standby take over without waiting for the Lease to expire.
    pub(crate) async fn resign(&self) {
        if let Ok(Ok(true)) = timeout(RETRY, self.change_if_ours(json!({"holderIdentity": null}))).await {
            tracing::info!("handed the Lease back");
        }
    }

    async fn change_if_ours(&self, spec: serde_json::Value) -> Result<bool, ApiError> {
        match self.leases.get(LEASE).await?.filter(|lease| holder(lease) == Some(&self.identity)) {
            Some(lease) => self.leases.patch(&(&lease.metadata).into(), json!({"spec": spec})).await.map(|_| true),
            None => Ok(false),
        }
    }
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}
