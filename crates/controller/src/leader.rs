//! Leader election on a Lease. Each process judges expiry on its own monotonic clock, and the leader gives up
//! before any other would take over. kube-lease-manager compares the nodes' wall clocks, so it does not serve.

use std::{fmt::Display, time::Duration};

use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::api::ObjectMeta;
use runtime::{
    ApiError,
    client::{Objects, Revision},
};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout, timeout_at};

pub const LEASE: &str = "mountwright-controller";
// The three periods that Kubernetes' own controllers use.
const DURATION: Duration = Duration::from_secs(15);
const RENEW_DEADLINE: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_secs(2);

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum LeaseLost {
    #[error("lost the Lease {LEASE}: it was deleted, or another controller holds it")]
    Taken,
    #[error("lost the Lease {LEASE}: the API server did not answer")]
    NoAnswer,
    #[error("lost the Lease {LEASE}: {0}")]
    RenewalFailed(String),
}

/// Where the Lease is kept: the API server, or memory in a test.
pub(crate) trait LeaseStore {
    type Error: Display;

    async fn read(&self) -> Result<Option<Lease>, Self::Error>;
    /// Fails if the Lease exists.
    async fn insert(&self, spec: LeaseSpec) -> Result<(), Self::Error>;
    /// Merges `fields` into the spec. Fails if the Lease has changed since `seen`.
    async fn update(&self, seen: &Revision, fields: Value) -> Result<(), Self::Error>;
}

impl LeaseStore for Objects<Lease> {
    type Error = ApiError;

    async fn read(&self) -> Result<Option<Lease>, ApiError> {
        self.get(LEASE).await
    }

    async fn insert(&self, spec: LeaseSpec) -> Result<(), ApiError> {
        let metadata = ObjectMeta { name: Some(LEASE.into()), ..Default::default() };
        self.create(&Lease { metadata, spec: Some(spec) }).await.map(drop)
    }

    async fn update(&self, seen: &Revision, fields: Value) -> Result<(), ApiError> {
        self.patch(seen, json!({"spec": fields})).await.map(drop)
    }
}

pub(crate) struct Election<Store> {
    store: Store,
    identity: String,
}

impl<Store: LeaseStore> Election<Store> {
    pub(crate) fn new(store: Store, identity: &str) -> Self {
        Self { store, identity: identity.into() }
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

    /// `seen` is the Lease's last revision, and when we first saw that revision.
    async fn try_take(&self, seen: &mut Option<(Revision, Instant)>) -> Result<bool, Store::Error> {
        let now = Some(MicroTime(jiff::Timestamp::now()));
        let ours = LeaseSpec {
            holder_identity: Some(self.identity.clone()),
            lease_duration_seconds: Some(DURATION.as_secs() as i32),
            acquire_time: now.clone(),
            renew_time: now,
            ..Default::default()
        };
        let Some(lease) = self.store.read().await? else {
            self.store.insert(ours).await?;
            return Ok(true);
        };
        let revision = Revision::from(&lease.metadata);
        seen.take_if(|(last, _)| *last != revision);
        let (_, unchanged_since) = seen.get_or_insert_with(|| (revision.clone(), Instant::now()));
        let is_held_by_another = holder(&lease).is_some_and(|holder| holder != self.identity);
        if is_held_by_another && unchanged_since.elapsed() < DURATION {
            return Ok(false);
        }
        self.store.update(&revision, json!(ours)).await?;
        Ok(true)
    }

    /// Renews the Lease until that fails for too long, or it is no longer ours.
    pub(crate) async fn keep(&self, mut renewed: Instant) -> LeaseLost {
        let mut last_failure = LeaseLost::NoAnswer;
        loop {
            let attempt = async {
                sleep(RETRY).await;
                let started = Instant::now();
                (started, self.change_if_ours(json!({"renewTime": MicroTime(jiff::Timestamp::now())})).await)
            };
            match timeout_at(renewed + RENEW_DEADLINE, attempt).await {
                Ok((started, Ok(true))) => renewed = started,
                Ok((_, Ok(false))) => return LeaseLost::Taken,
                Ok((_, Err(error))) => last_failure = LeaseLost::RenewalFailed(error.to_string()),
                Err(_) => return last_failure,
            }
        }
    }

    /// Lets a standby take over without waiting for the Lease to expire.
    pub(crate) async fn resign(&self) {
        if let Ok(Ok(true)) = timeout(RETRY, self.change_if_ours(json!({"holderIdentity": null}))).await {
            tracing::info!("handed the Lease back");
        }
    }

    async fn change_if_ours(&self, fields: Value) -> Result<bool, Store::Error> {
        let ours = self.store.read().await?.filter(|lease| holder(lease) == Some(&self.identity));
        let Some(lease) = ours else { return Ok(false) };
        self.store.update(&(&lease.metadata).into(), fields).await?;
        Ok(true)
    }
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

#[cfg(test)]
mod tests {
    use std::cell::{Cell, RefCell};

    use super::*;

    /// A version and a spec.
    type Stored = RefCell<Option<(u32, Value)>>;

    #[derive(Clone, Copy)]
    enum Network {
        /// Each request and each reply takes this long.
        Takes(Duration),
        Refuses,
        Hangs,
    }

    /// One controller's connection to the Lease.
    struct Connection<'a> {
        stored: &'a Stored,
        network: Cell<Network>,
    }

    impl Connection<'_> {
        async fn travel(&self) -> Result<(), &'static str> {
            match self.network.get() {
                Network::Takes(delay) => sleep(delay).await,
                Network::Refuses => return Err("refused"),
                Network::Hangs => std::future::pending().await,
            }
            Ok(())
        }
    }

    impl LeaseStore for Connection<'_> {
        type Error = &'static str;

        async fn read(&self) -> Result<Option<Lease>, Self::Error> {
            self.travel().await?;
            let stored = self.stored.borrow().clone();
            self.travel().await?;
            let lease = |(version, spec)| json!({"metadata": {"resourceVersion": format!("{version}")}, "spec": spec});
            Ok(stored.map(|stored| serde_json::from_value(lease(stored)).unwrap()))
        }

        async fn insert(&self, spec: LeaseSpec) -> Result<(), Self::Error> {
            self.travel().await?;
            if self.stored.borrow().is_some() {
                return Err("exists");
            }
            self.stored.replace(Some((1, json!(spec))));
            self.travel().await
        }

        async fn update(&self, seen: &Revision, fields: Value) -> Result<(), Self::Error> {
            self.travel().await?;
            match &mut *self.stored.borrow_mut() {
                Some((version, spec)) if version.to_string() == seen.version => {
                    *version += 1;
                    spec.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
                }
                _ => return Err("conflict"),
            }
            self.travel().await
        }
    }

    fn candidate<'a>(stored: &'a Stored, identity: &str) -> Election<Connection<'a>> {
        Election::new(Connection { stored, network: Cell::new(Network::Takes(Duration::from_millis(1))) }, identity)
    }

    #[tokio::test(start_paused = true)]
    async fn of_two_that_start_together_one_leads_for_as_long_as_it_renews() {
        let stored = Stored::default();
        let leaders = Cell::new(0);
        let take_part = async |identity| {
            let election = candidate(&stored, identity);
            let since = election.win(|| ()).await;
            leaders.set(leaders.get() + 1);
            panic!("{}", election.keep(since).await);
        };
        let both = async { tokio::join!(take_part("a"), take_part("b")) };
        timeout(Duration::from_secs(600), both).await.unwrap_err();
        assert_eq!(leaders.get(), 1);
    }

    #[tokio::test(start_paused = true)]
    async fn a_leader_that_is_cut_off_or_slow_stops_well_before_a_standby_starts() {
        let networks = [Network::Refuses, Network::Hangs, Network::Takes(Duration::from_millis(2600))];
        // The trouble begins at each point of the cycle of renewals.
        for (network, onset) in networks.into_iter().flat_map(|network| (0..20).map(move |tenth| (network, tenth))) {
            let stored = Stored::default();
            let leader = candidate(&stored, "a");
            let standby = candidate(&stored, "b");
            let since = leader.win(|| ()).await;
            let trouble = async {
                sleep(Duration::from_millis(30_000 + 100 * onset)).await;
                leader.store.network.set(network);
                Instant::now()
            };
            let lead = async {
                leader.keep(since).await;
                Instant::now()
            };
            let (began, stopped, started) = tokio::join!(trouble, lead, standby.win(|| ()));
            assert!(stopped <= began + RENEW_DEADLINE + RETRY);
            assert!(stopped + Duration::from_secs(4) < started && started < began + 2 * DURATION);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_shorter_than_the_deadline_costs_nothing() {
        let stored = Stored::default();
        let leader = candidate(&stored, "a");
        let since = leader.win(|| ()).await;
        let outage = async {
            let healthy = leader.store.network.replace(Network::Refuses);
            sleep(Duration::from_secs(7)).await;
            leader.store.network.set(healthy);
        };
        let (kept, ()) = tokio::join!(timeout(Duration::from_secs(60), leader.keep(since)), outage);
        assert!(kept.is_err());
    }

    #[tokio::test(start_paused = true)]
    async fn a_leader_whose_lease_is_deleted_stops_at_its_next_renewal() {
        let stored = Stored::default();
        let leader = candidate(&stored, "a");
        let since = leader.win(|| ()).await;
        stored.take();
        assert_eq!(leader.keep(since).await, LeaseLost::Taken);
        assert!(since.elapsed() < 2 * RETRY);
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_resignation_or_the_same_identity_saves_the_wait() {
        for (resigning, successor, waits) in [(Some("a"), "b", false), (None, "a", false), (Some("c"), "b", true)] {
            let stored = Stored::default();
            let since = candidate(&stored, "a").win(|| ()).await;
            if let Some(identity) = resigning {
                candidate(&stored, identity).resign().await;
            }
            let started = candidate(&stored, successor).win(|| ()).await;
            assert_eq!(started - since >= DURATION, waits, "{resigning:?} {successor}");
        }
    }
}
