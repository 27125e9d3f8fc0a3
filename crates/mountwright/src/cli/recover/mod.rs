//! `recover`: makes the objects of the orphans again, from the records on their disks.

mod snapshots;
mod volumes;

use api::Explain;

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
        plan.refused.push(format!("there is no orphan {id}; `mountwright orphans` lists them"));
    }
    let of_kind = |kind| Vec::from_iter(chosen.iter().copied().filter(|found| found.kind == kind));
    volumes::add_all(&mut plan, cluster, &of_kind(Kind::Volume), !ids.is_empty());
    snapshots::add_all(&mut plan, cluster, of_kind(Kind::Snapshot));
    plan
}

fn refuse(plan: &mut Plan, found: &Found, refusal: &impl Explain) {
    plan.refused.push(refusal.problem("NotRecovered").context(found.describe()).to_string());
}
