//! Plans the orders that a client's keepers get after each repair: settings, the release of callers that wait,
//! and dismissal. Handovers and stalled uploads have plans of their own.

use api::remote_filesystem::DEFAULT_REMEMBERED_WRITES;
use host::mountinfo::Mount;
use keeper::protocol::{Order, Role};

use super::view::View;
use crate::keepers::{Keeper, KeeperOrder};

/// The keeper whose mount the pods have been moved to.
fn leader_with_mount<'a>(view: &View<'a>) -> Option<&'a Keeper> {
    view.leader().filter(|_| view.live.is_some())
}

/// Gives each keeper its settings, and releases the callers that wait on its dead generations.
/// With `must_hold`, the pods' mounts count as not repaired yet.
pub(super) fn configure_and_release(view: &View, must_hold: bool) -> Vec<KeeperOrder> {
    let is_repaired = leader_with_mount(view).is_some() && !must_hold;
    let mut orders = Vec::new();
    for keeper in view.keepers.iter().chain(view.fronts) {
        if let Some(grant) = view.grant.filter(|_| !keeper.report.is_of_front()) {
            let hang_timeout = grant.hang_timeout_seconds.map(Into::into);
            orders.push(keeper.order(Order::Configure { hang_timeout, flush_period: view.flush_period().as_secs() }));
            orders.push(keeper.order(Order::LimitUploads { seconds: view.upload_timeout().as_secs() }));
        }
        let has_to_do_with_a_front = keeper.report.behind_front.is_some() || keeper.report.is_of_front();
        if let Some(grant) = view.grant.filter(|_| has_to_do_with_a_front) {
            let most_remembered = grant.remembered_writes.unwrap_or(DEFAULT_REMEMBERED_WRITES).0;
            let pause_timeout = view.pause_timeout().as_secs();
            orders.push(keeper.order(Order::ConfigureFront { pause_timeout, most_remembered }));
        }
        // A caller that is released looks its path up again, and must find a live mount there.
        if is_repaired || !view.is_in_use() {
            let generation = keeper.report.generation;
            let below = if keeper.report.serving { generation } else { generation.saturating_add(1) };
            orders.push(keeper.order(Order::Release { below }));
        }
    }
    orders
}

/// The retiring keepers that pods have been moved away from, and whose clients serve the files that are
/// still open. Each comes with its mount, so that the job can look for such files.
pub(super) fn replaced_keepers<'a>(view: &View<'a>) -> Vec<(&'a Keeper, &'a Mount)> {
    let replaced = view.keepers.iter().filter(|keeper| view.is_in_use() && is_replaced(view, keeper));
    replaced.filter_map(|keeper| Some((keeper, view.generations.served_by(keeper)?))).collect()
}

fn is_replaced(view: &View, keeper: &Keeper) -> bool {
    keeper.report.retiring && leader_with_mount(view).is_some_and(|leader| leader.id() != keeper.id())
}

/// Dismisses the retiring keepers that no pod needs, and recalls one that a pod needs after all.
/// `with_open_files` has the ids of those [`replaced_keepers`] in whose clients files may be open.
pub(super) fn dismiss_or_recall(view: &View, with_open_files: &[&str]) -> Vec<KeeperOrder> {
    let has_successor = view.keeper_with_role(Role::Standby).is_some();
    let is_awaited = view.is_awaited();
    let mut orders = Vec::new();
    for keeper in view.keepers {
        let uploads = keeper.report.uploads;
        let is_uploading = keeper.role == Role::Writer && uploads.bytes > 0 && !uploads.stalled;
        let is_unused = keeper.report.retiring && !view.is_in_use();
        let is_drained = is_replaced(view, keeper) && !with_open_files.contains(&keeper.id());
        if is_awaited && is_uploading && !has_successor {
            // Otherwise a new pod would wait for the end of a long upload.
            orders.push(keeper.order(Order::Recall));
        } else if is_unused || is_drained {
            orders.push(keeper.order(Order::Dismiss));
        }
    }
    orders
}

#[cfg(test)]
mod tests {
    use super::{super::fixture::*, *};

    fn pairs(orders: &[KeeperOrder]) -> Vec<(&str, Order)> {
        orders.iter().map(|order| (order.keeper.as_str(), order.order.clone())).collect()
    }

    #[test]
    fn callers_wait_until_their_pods_have_a_live_mount_or_no_pod_is_left() {
        let dead = || writer("a").with(|report| report.serving = false);
        let restarted = writer("a").with(|report| report.generation = 2);
        let in_use = |keepers| Scene::new(keepers).mounted_by("pod", "a.1");
        let release = |keeper, below| (keeper, Order::Release { below });
        for (case, scene, expected) in [
            ("no client serves", in_use(vec![dead()]), vec![]),
            ("no pod is left", Scene::new(vec![dead()]), vec![release("a", 2)]),
            (
                "the client has been restarted",
                Scene::new(vec![restarted.clone()]).with_generation("a.1").mounted_by("pod", "a.1"),
                vec![release("a", 2)],
            ),
            (
                "the table lacks the new mount",
                in_use(vec![dead()]).with(|scene| scene.keepers = vec![restarted.clone()]),
                vec![],
            ),
            ("another keeper serves", in_use(vec![dead(), writer("b")]), vec![release("a", 2), release("b", 1)]),
        ] {
            let scene = scene.with(|scene| scene.grant = None);
            assert_eq!(pairs(&configure_and_release(&scene.view(), false)), expected, "{case}");
            let while_held = if scene.view().is_in_use() { vec![] } else { expected };
            assert_eq!(pairs(&configure_and_release(&scene.view(), true)), while_held, "{case}");
        }
    }

    #[test]
    fn a_keeper_gets_the_settings_of_its_grant() {
        let mut scene = Scene::new(vec![writer("a")]);
        let grant = scene.grant.as_mut().unwrap();
        grant.hang_timeout_seconds = Some(3);
        grant.flush_period_seconds = Some(4);
        grant.upload_timeout_seconds = Some(5);
        assert_eq!(
            pairs(&configure_and_release(&scene.view(), false))[..2],
            [
                ("a", Order::Configure { hang_timeout: Some(3), flush_period: 4 }),
                ("a", Order::LimitUploads { seconds: 5 })
            ]
        );
    }

    #[test]
    fn a_retiring_keeper_is_dismissed_only_when_no_pod_needs_it() {
        let in_use = |keepers| Scene::new(keepers).mounted_by("pod", "a.1");
        let replaced = || in_use(vec![relieved("a").retiring(), writer("b")]);
        for (case, scene, with_open_files, is_dismissed) in [
            ("idle, but not retiring", Scene::new(vec![writer("a")]), &[][..], false),
            ("no pod has it", Scene::new(vec![writer("a").retiring()]), &[], true),
            ("a pod has it, as in a drain", in_use(vec![writer("a").retiring()]), &[], false),
            ("its successor does not serve yet", in_use(vec![writer("a").retiring(), standby("b")]), &[], false),
            ("replaced, with a reader left", replaced(), &["a"], false),
            ("replaced, with no file open", replaced(), &[], true),
        ] {
            let expected = if is_dismissed { vec![("a", Order::Dismiss)] } else { vec![] };
            assert_eq!(pairs(&dismiss_or_recall(&scene.view(), with_open_files)), expected, "{case}");
        }
        assert_eq!(replaced_keepers(&replaced().view()).len(), 1);
    }

    #[test]
    fn a_new_pod_recalls_a_keeper_that_is_still_uploading() {
        let uploading = |stalled| writer("a").retiring().uploading(1, stalled);
        let awaited = |keepers| Scene::new(keepers).granted_to("pod");
        let refuse = |scene: &mut Scene| scene.grant.as_mut().unwrap().users[0].refusal = Some("no".into());
        for (case, scene, expected) in [
            ("uploading", awaited(vec![uploading(false)]), Order::Recall),
            ("stalled", awaited(vec![uploading(true)]), Order::Dismiss),
            ("a successor waits", awaited(vec![uploading(false), standby("b")]), Order::Dismiss),
            ("the pod is refused", awaited(vec![uploading(false)]).with(refuse), Order::Dismiss),
            (
                "the pod is being deleted",
                awaited(vec![uploading(false)]).with(|scene| scene.pods[0].terminating = true),
                Order::Dismiss,
            ),
        ] {
            assert_eq!(pairs(&dismiss_or_recall(&scene.view(), &[])), [("a", expected)], "{case}");
        }
    }
}
