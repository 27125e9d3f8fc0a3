//! The keepers that are connected to this agent. Each reports all of its state when it connects, so an
//! agent that restarts has nothing to recover. Features hear of changes through listeners.

mod connection;
mod socket;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use api::{node_exports::EXPORT_PREFIX, node_remotes::FRONT_PREFIX};
use keeper::protocol::{Order, Report, Role};
use parking_lot::Mutex;
use runtime::Listeners;
use tokio::{net::UnixStream, sync::mpsc};

use crate::config::Config;

/// Accepting fails when descriptors run out; do not spin meanwhile.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);
/// Setting files aside fails on a full disk, and each report of that wakes the job that asks for it.
const SET_ASIDE_RETRY: Duration = Duration::from_secs(1);

/// Kubelet signals the pods of one priority within this.
const SIGNAL_SPREAD: Duration = Duration::from_secs(2);
/// Within the 30 s that kubelet gives the agent's pod.
const LONGEST_FAREWELL: Duration = Duration::from_secs(25);
const FAREWELL_POLL: Duration = Duration::from_millis(100);

/// What the agent knows of one keeper at one moment.
#[derive(Clone, Debug)]
pub(crate) struct Keeper {
    pub(crate) report: Report,
    pub(crate) connected_since: Instant,
    /// When its present generation began to serve, as far as we know.
    pub(crate) serving_since: Instant,
    /// These two fields follow our orders at once. The report follows later.
    pub(crate) role: Role,
    pub(crate) was_sent_dismiss: bool,
    /// When we last ordered files to be set aside, and the report's count of such orders at that time.
    pub(crate) last_set_aside: Option<(Instant, u64)>,
}

/// An order, and the id of the keeper that is to get it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct KeeperOrder {
    pub(crate) keeper: String,
    pub(crate) order: Order,
}

impl Keeper {
    pub(crate) fn id(&self) -> &str {
        &self.report.keeper
    }

    pub(crate) fn order(&self, order: Order) -> KeeperOrder {
        KeeperOrder { keeper: self.id().into(), order }
    }

    pub(crate) fn is_dismissed(&self) -> bool {
        self.was_sent_dismiss || self.report.flushing
    }

    pub(crate) fn is_setting_aside(&self) -> bool {
        self.last_set_aside.is_some_and(|(_, count)| count == self.report.asides)
    }
}

/// The keeper whose mount pods should have: one that serves, and that is not retiring if there is a choice.
pub(crate) fn leader(keepers: &[Keeper]) -> Option<&Keeper> {
    keepers
        .iter()
        .filter(|keeper| keeper.report.serving && keeper.role == Role::Writer && !keeper.is_dismissed())
        .max_by_key(|keeper| (!keeper.report.retiring, keeper.serving_since))
}

struct Connected {
    keeper: Keeper,
    orders: mpsc::UnboundedSender<Order>,
}

/// Each listener gets the name of a FUSE client or of an export.
#[derive(Default)]
pub(crate) struct Keepers {
    /// By the keeper's id.
    connected: Mutex<HashMap<String, Connected>>,
    /// The UIDs of the helper pods whose keepers must be retiring by now.
    deleted_helpers: Mutex<Vec<String>>,
    /// A keeper of this FUSE client or of its front has reported, or has gone.
    pub(crate) client_changes: Listeners<String>,
    /// The same for an NFS server.
    pub(crate) server_changes: Listeners<String>,
    /// This client is being stopped at its upload timeout, although it still moves data.
    pub(crate) cut_uploads: Listeners<String>,
}

impl Keepers {
    /// The keepers of one FUSE client or one export.
    pub(crate) fn of(&self, name: &str) -> Vec<Keeper> {
        self.matching(|report| report.client == name)
    }

    /// The keepers of all FUSE clients but this one.
    pub(crate) fn of_other_clients(&self, client: &str) -> Vec<Keeper> {
        self.matching(|report| report.client != client && !is_server(&report.client) && !report.is_of_front())
    }

    fn matching(&self, is_wanted: impl Fn(&Report) -> bool) -> Vec<Keeper> {
        let connected = self.connected.lock();
        connected.values().map(|entry| &entry.keeper).filter(|keeper| is_wanted(&keeper.report)).cloned().collect()
    }

    /// Sends the order, and notes its effect so that the next plan does not rest on an outdated report.
    /// A keeper that has gone needs no order.
    pub(crate) fn send(&self, KeeperOrder { keeper, order }: KeeperOrder) {
        let mut connected = self.connected.lock();
        let Some(Connected { keeper, orders }) = connected.get_mut(&keeper) else { return };
        match order {
            Order::Dismiss => keeper.was_sent_dismiss = true,
            Order::Recall => keeper.was_sent_dismiss = false,
            Order::Relieve => keeper.role = Role::Relieved,
            Order::Serve { .. } => keeper.role = Role::Writer,
            _ => {}
        }
        let _ = orders.send(order);
    }

    /// Call it with each version of the StorageNode.
    pub(crate) fn note_deleted_helpers(&self, uids: &[String]) {
        *self.deleted_helpers.lock() = uids.to_vec();
        self.retire_deleted();
    }

    /// Tells the keepers that have missed kubelet's signal.
    fn retire_deleted(&self) {
        let deleted = self.deleted_helpers.lock().clone();
        let is_deleted = |report: &Report| report.pod.as_ref().is_some_and(|pod| deleted.contains(pod));
        for keeper in self.matching(|report| !report.retiring && is_deleted(report)) {
            self.send(keeper.order(Order::Retire));
        }
    }

    /// Orders the keeper to set aside its stalled uploads, except those in the directories `in_use`.
    /// That is called under the lock, so a pod that is granted later finds that the keeper is setting files aside.
    pub(crate) fn set_aside(&self, keeper: &str, in_use: impl FnOnce() -> Vec<String>) {
        let mut connected = self.connected.lock();
        let Some(Connected { keeper, orders }) = connected.get_mut(keeper) else { return };
        let was_just_asked = keeper.last_set_aside.is_some_and(|(at, _)| at.elapsed() < SET_ASIDE_RETRY);
        if !keeper.is_setting_aside() && !was_just_asked {
            keeper.last_set_aside = Some((Instant::now(), keeper.report.asides));
            let _ = orders.send(Order::SetAside { in_use: in_use() });
        }
    }

    /// Call it when the agent is told to stop. At a node's shutdown, the keepers are told in the same moment. Each
    /// serves on until we dismiss it, and only then has its client flush and exit. So we stay for that.
    pub(crate) async fn see_off(&self) {
        let clients = || self.matching(|report| !is_server(&report.client));
        if clients().is_empty() {
            return;
        }
        let started = Instant::now();
        tokio::time::sleep(SIGNAL_SPREAD).await;
        while started.elapsed() < LONGEST_FAREWELL && awaits_dismissal(&clients()) {
            tokio::time::sleep(FAREWELL_POLL).await;
        }
    }

    /// Gives helper pods the keeper program and a socket, and serves that socket for ever.
    pub(crate) async fn serve(self: &Arc<Self>, config: &Config) -> host::Result<()> {
        let listener = socket::install_and_listen(&config.home())?;
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(self.clone().follow(stream))),
                Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
            }
        }
    }

    async fn follow(self: Arc<Self>, stream: UnixStream) {
        let (orders, outbox) = mpsc::unbounded_channel();
        let mut last: Option<Report> = None;
        let on_report = |report: Report| {
            // Not left to a job, because the keeper is gone before a job runs.
            if report.cut_short && !last.as_ref().is_some_and(|last| last.cut_short) {
                self.cut_uploads.notify(&report.client);
            }
            self.store(report.clone(), &orders);
            if last.is_none() {
                self.retire_deleted();
            }
            self.notify(&report.client);
            last = Some(report);
        };
        connection::exchange(stream, outbox, on_report).await;
        if let Some(report) = last {
            // By the channel and not by the id, because the keeper may have connected again already.
            self.connected.lock().retain(|_, entry| !entry.orders.same_channel(&orders));
            self.notify(&report.client);
        }
    }

    fn store(&self, report: Report, orders: &mpsc::UnboundedSender<Order>) {
        let mut connected = self.connected.lock();
        let mut keeper = Keeper {
            role: report.role,
            connected_since: Instant::now(),
            serving_since: Instant::now(),
            was_sent_dismiss: false,
            last_set_aside: None,
            report,
        };
        if let Some(Connected { keeper: known, orders: known_orders }) = connected.get(keeper.id()) {
            keeper.role = keeper.role.max(known.role);
            keeper.connected_since = known.connected_since;
            keeper.was_sent_dismiss = known.was_sent_dismiss;
            if known.report.serving && known.report.generation == keeper.report.generation {
                keeper.serving_since = known.serving_since;
            }
            // An order may have been lost with an earlier connection.
            if known_orders.same_channel(orders) {
                keeper.last_set_aside = known.last_set_aside;
            }
        }
        connected.insert(keeper.id().into(), Connected { keeper, orders: orders.clone() });
    }

    fn notify(&self, name: &str) {
        let listeners = if is_server(name) { &self.server_changes } else { &self.client_changes };
        listeners.notify(&name.trim_start_matches(FRONT_PREFIX).to_owned());
    }
}

/// If a keeper is not retiring, the node is not shutting down, and the next agent will do the rest.
fn awaits_dismissal(keepers: &[Keeper]) -> bool {
    keepers.iter().all(|keeper| keeper.report.retiring) && keepers.iter().any(|keeper| !keeper.report.flushing)
}

fn is_server(name: &str) -> bool {
    name.starts_with(EXPORT_PREFIX)
}

#[cfg(test)]
mod tests {
    use keeper::protocol::to_line;
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

    use super::*;

    fn report() -> Report {
        Report { client: "client".into(), keeper: "k".into(), ..Report::default() }
    }

    #[tokio::test]
    async fn a_cut_upload_is_announced_once_although_the_keeper_exits_right_after_its_report() {
        let keepers = Arc::new(Keepers::default());
        let announced = Arc::new(Mutex::new(Vec::new()));
        keepers.cut_uploads.add(&announced, |announced, client| announced.lock().push(client.clone()));
        // As a job would, answer each report with an order, which cannot be written any more.
        keepers.client_changes.add(&keepers, |keepers, _| {
            keepers.send(KeeperOrder { keeper: "k".into(), order: Order::Dismiss });
        });
        let (ours, mut keepers_end) = UnixStream::pair().unwrap();
        let reports = (0..50).map(|number| to_line(&Report { cut_short: number >= 48, ..report() }));
        keepers_end.write_all(&reports.flatten().collect::<Vec<u8>>()).await.unwrap();
        drop(keepers_end);

        keepers.clone().follow(ours).await;
        assert_eq!(*announced.lock(), ["client"]);
        assert!(keepers.of("client").is_empty());
    }

    #[tokio::test]
    async fn only_a_keeper_that_has_missed_its_helpers_deletion_is_told_even_if_it_connects_later() {
        let keepers = Arc::new(Keepers::default());
        let in_pod = |pod: &str, retiring| Report { keeper: pod.into(), pod: Some(pod.into()), retiring, ..report() };
        let outboxes = [in_pod("deleted", false), in_pod("signalled", true), in_pod("staying", false)].map(|report| {
            let (orders, outbox) = mpsc::unbounded_channel();
            keepers.store(report, &orders);
            outbox
        });
        keepers.note_deleted_helpers(&["deleted".into(), "signalled".into(), "late".into()]);
        assert_eq!(outboxes.map(|mut outbox| outbox.try_recv().ok()), [Some(Order::Retire), None, None]);

        let (ours, mut keepers_end) = UnixStream::pair().unwrap();
        tokio::spawn(keepers.clone().follow(ours));
        keepers_end.write_all(&to_line(&in_pod("late", false))).await.unwrap();
        let order = BufReader::new(keepers_end).lines().next_line().await.unwrap();
        assert_eq!(order.unwrap(), "\"Retire\"");
    }

    #[test]
    fn a_report_that_is_older_than_our_order_does_not_undo_it() {
        let keepers = Keepers::default();
        let (orders, _outbox) = mpsc::unbounded_channel();
        keepers.store(report(), &orders);
        for order in [Order::Relieve, Order::Dismiss] {
            keepers.send(KeeperOrder { keeper: "k".into(), order });
        }
        keepers.store(report(), &orders);
        let keeper = &keepers.of("client")[0];
        assert!(keeper.role == Role::Relieved && keeper.is_dismissed());
    }
}
