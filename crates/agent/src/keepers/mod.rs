//! The keepers that are connected to this agent. Each says all of its state when it connects, so an
//! agent that restarts has nothing to recover.

mod connection;

use std::{
    collections::HashMap,
    fs::File,
    os::fd::AsRawFd,
    path::Path,
    sync::Arc,
    time::{Duration, Instant},
};

use host::Context;
use keeper::protocol::{Order, Report, Role};
use parking_lot::Mutex;
use tokio::{
    net::{UnixListener, UnixStream},
    sync::mpsc,
};

use crate::{Agent, Job};

/// Accepting fails when descriptors run out; do not spin meanwhile.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// Setting files aside fails on a full disk, and each answer wakes the job that asks.
const ASIDE_RETRY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Keeper {
    pub(crate) report: Report,
    /// When its present generation began to serve, as far as we know.
    pub(crate) since: Instant,
    /// These two follow our orders at once, and the report only later.
    pub(crate) role: Role,
    dismissed: bool,
    /// When we last ordered files to be set aside, and the report's count of such orders then.
    last_aside: Option<(Instant, u64)>,
    orders: mpsc::UnboundedSender<Order>,
}

impl Keeper {
    /// A keeper that has gone needs no order.
    pub(crate) fn order(&self, order: Order) {
        let _ = self.orders.send(order);
    }

    pub(crate) fn is_dismissed(&self) -> bool {
        self.dismissed || self.report.flushing
    }

    pub(crate) fn is_setting_aside(&self) -> bool {
        self.last_aside.is_some_and(|(_, count)| count == self.report.asides)
    }
}

/// By the keeper's id.
#[derive(Default)]
pub(crate) struct Keepers(Mutex<HashMap<String, Keeper>>);

impl Keepers {
    pub(crate) fn of(&self, client: &str) -> Vec<Keeper> {
        self.0.lock().values().filter(|keeper| keeper.report.client == client).cloned().collect()
    }

    /// Those of all FUSE clients but this one.
    pub(crate) fn beside(&self, client: &str) -> Vec<Keeper> {
        let is_other = |keeper: &&Keeper| keeper.report.client != client && !is_server(&keeper.report.client);
        self.0.lock().values().filter(is_other).cloned().collect()
    }

    pub(crate) fn dismiss(&self, keeper: &Keeper) {
        self.order(keeper, Order::Dismiss, |keeper| keeper.dismissed = true);
    }

    pub(crate) fn recall(&self, keeper: &Keeper) {
        self.order(keeper, Order::Recall, |keeper| keeper.dismissed = false);
    }

    pub(crate) fn relieve(&self, keeper: &Keeper) {
        self.order(keeper, Order::Relieve, |keeper| keeper.role = Role::Relieved);
    }

    pub(crate) fn admit(&self, keeper: &Keeper, alone: bool) {
        self.order(keeper, Order::Serve { alone }, |keeper| keeper.role = Role::Writer);
    }

    /// `in_use` is asked under the lock. So a pod that is granted later finds that the keeper is setting files aside.
    pub(crate) fn set_aside(&self, keeper: &Keeper, in_use: impl FnOnce() -> Vec<String>) {
        if let Some(keeper) = self.0.lock().get_mut(&keeper.report.keeper)
            && !keeper.is_setting_aside()
            && keeper.last_aside.is_none_or(|(at, _)| at.elapsed() >= ASIDE_RETRY)
        {
            keeper.last_aside = Some((Instant::now(), keeper.report.asides));
            keeper.order(Order::SetAside { in_use: in_use() });
        }
    }

    fn order(&self, keeper: &Keeper, order: Order, note: impl FnOnce(&mut Keeper)) {
        keeper.order(order);
        self.0.lock().entry(keeper.report.keeper.clone()).and_modify(note);
    }
}

/// The keeper whose mount pods should have: one that serves, and that stays if there is a choice.
pub(crate) fn leader(keepers: &[Keeper]) -> Option<&Keeper> {
    keepers
        .iter()
        .filter(|keeper| keeper.report.serving && keeper.role == Role::Writer && !keeper.is_dismissed())
        .max_by_key(|keeper| (!keeper.report.retiring, keeper.since))
}

pub(crate) fn listen(path: &Path) -> host::Result<UnixListener> {
    let bind = || {
        // Kubelet's directory can be too deep for a socket's address.
        let directory = File::open(path.parent().unwrap_or(path))?;
        let _ = std::fs::remove_file(path);
        UnixListener::bind(
            Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd())).join(path.file_name().unwrap_or_default()),
        )
    };
    bind().context(|| format!("listen on {}", path.display()))
}

pub(crate) async fn accept(agent: &Arc<Agent>, listener: UnixListener) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(tokio::spawn(converse(agent.clone(), stream))),
            Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
        }
    }
}

async fn converse(agent: Arc<Agent>, stream: UnixStream) {
    let (orders, outbox) = mpsc::unbounded_channel();
    let mut last = None;
    let on_report = |report: Report| {
        if report.cut_short && !last.as_ref().is_some_and(|last: &Report| last.cut_short) {
            agent.warn_of_cut_upload(&report.client);
        }
        let mut keepers = agent.keepers.0.lock();
        let known = keepers.get(&report.keeper);
        let since = known
            .filter(|known| known.report.serving && known.report.generation == report.generation)
            .map_or_else(Instant::now, |known| known.since);
        let keeper = Keeper {
            role: known.map_or(report.role, |known| known.role.max(report.role)),
            dismissed: known.is_some_and(|known| known.dismissed),
            // An order may have been lost with an earlier connection.
            last_aside: known.filter(|known| known.orders.same_channel(&orders)).and_then(|known| known.last_aside),
            since,
            orders: orders.clone(),
            report: report.clone(),
        };
        keepers.insert(report.keeper.clone(), keeper);
        wake(&agent, report.client.clone());
        last = Some(report);
    };
    connection::exchange(stream, outbox, on_report).await;
    if let Some(report) = last {
        // It may have connected again already.
        agent.keepers.0.lock().retain(|_, keeper| !keeper.orders.same_channel(&orders));
        wake(&agent, report.client);
    }
}

fn is_server(client: &str) -> bool {
    client.starts_with(api::node_exports::EXPORT_PREFIX)
}

fn wake(agent: &Agent, client: String) {
    if is_server(&client) {
        agent.queue.add(Job::Export(client));
    } else {
        agent.remotes.wake(client);
    }
}
