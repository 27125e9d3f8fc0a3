//! `recover`: makes the objects of the orphans again, from the records on their disks.

mod snapshots;
mod succession;
mod volumes;

use api::Explain;

use self::succession::Standing;
use super::{
    cluster::Cluster,
    orphans::{self, Found, Kind},
    plan::Plan,
};

pub fn plan(cluster: &Cluster, namespace: Option<&str>, ids: &[String]) -> Plan {
    let list = orphans::list(cluster, namespace);
    let chosen: Vec<&Found> =
        list.orphans.iter().filter(|found| ids.is_empty() || ids.contains(&found.orphan.id)).collect();
    let mut plan = Plan { notes: list.notes.clone(), is_doubtful: !list.notes.is_empty(), ..Plan::default() };
    for id in ids.iter().filter(|id| chosen.iter().all(|found| found.orphan.id != **id)) {
        if !succession::reopen(&mut plan, cluster, id) {
            plan.refused.push(format!("there is no orphan {id}; `mountwright orphans` lists them"));
        }
    }
    let of_kind = |kind| Vec::from_iter(chosen.iter().copied().filter(|found| found.kind == kind));
    let mut current = of_kind(Kind::Volume);
    if ids.is_empty() {
        succession::undo_lost_moves(&mut plan, cluster, &list, namespace);
        current.retain(|found| is_current(&mut plan, found, succession::standing(cluster, &list, &found.orphan)));
    }
    volumes::add_all(&mut plan, cluster, &current, !ids.is_empty());
    snapshots::add_all(&mut plan, cluster, of_kind(Kind::Snapshot));
    plan
}

/// Otherwise the plan says why the volume is left out.
fn is_current(plan: &mut Plan, found: &Found, standing: Standing) -> bool {
    let volume = found.describe();
    match &standing {
        Standing::Current => {}
        Standing::Outdated(why) => plan.notes.push(format!("{volume} stays an orphan, because {why}; you can erase it")),
        Standing::Unsure(successor) => plan.refused.push(format!(
            "{volume}: it was closed for {successor}, which was not found; bring that one's node back, or to go on with \
             the older data, name this one"
        )),
    }
    standing == Standing::Current
}

fn refuse(plan: &mut Plan, found: &Found, refusal: &impl Explain) {
    plan.refused.push(refusal.problem("NotRecovered").context(found.describe()).to_string());
}
