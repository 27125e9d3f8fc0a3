//! `move`, `import`, `rollback` and `evacuate`. Each shows a `plan` by the controller's own rules, creates
//! VolumeMoves or a VolumeRestore, and will `follow` them. They go on if the command ends.

mod evacuation;
mod follow;
mod plan;
mod progress;
#[cfg(test)]
mod tests;

use std::time::Duration;

use anyhow::Result;
use api::{
    Bytes, NodeName,
    volume_move::{Aim, Pods, RestoreSource},
};
use clap::{ArgGroup, Args, ValueEnum, builder::NonEmptyStringValueParser};
use runtime::Client;

use self::plan::{Task, Wish};
use super::{Change, access, claim_names::claim_name, cluster::Cluster, plan::Plan};

#[derive(Args)]
pub struct Move {
    /// The claim, as NAME or pvc/NAME
    #[arg(value_name = "CLAIM", value_parser = claim_name)]
    claim: String,
    /// The node to move it to [default: its present one if only the pool changes, or else the one with most room]
    #[arg(long, alias = "to", value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    node: Option<String>,
    /// The storage class whose pool it goes to [default: the same pool]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    class: Option<String>,
    #[command(flatten)]
    copying: Copying,
}

#[derive(Args)]
pub struct Import {
    /// The claim, as NAME or pvc/NAME
    #[arg(value_name = "CLAIM", value_parser = claim_name)]
    claim: String,
    /// The storage class whose pool it goes to
    #[arg(long, default_value = "mountwright", value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    class: String,
    /// The node to put it on [default: its present one if that has room, or else the one with most]
    #[arg(long, alias = "to", value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    node: Option<String>,
    #[command(flatten)]
    throttle: Throttle,
    #[command(flatten)]
    switch: Switch,
}

#[derive(Args)]
#[command(group = ArgGroup::new("from").required(true))]
pub struct Rollback {
    /// The claim, as NAME or pvc/NAME
    #[arg(value_name = "CLAIM", value_parser = claim_name)]
    claim: String,
    /// The VolumeSnapshot to go back to
    #[arg(long, group = "from", value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    snapshot: Option<String>,
    /// The VolumeBackup to go back to
    #[arg(long, group = "from", value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    backup: Option<String>,
    /// The volume to go back to, which an earlier move or rollback has kept
    #[arg(long, group = "from", value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    original: Option<String>,
    #[command(flatten)]
    keep: Keep,
    #[command(flatten)]
    switch: Switch,
}

#[derive(Args)]
pub struct Evacuate {
    /// The node's name
    node: String,
    /// The node that gets its claims [default: for each, the one with most room]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    to: Option<String>,
    /// How many moves run at once
    #[arg(long, default_value = "2", value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    parallel: u16,
    #[command(flatten)]
    copying: Copying,
}

#[derive(Args)]
struct Copying {
    #[command(flatten)]
    throttle: Throttle,
    #[command(flatten)]
    keep: Keep,
    #[command(flatten)]
    switch: Switch,
}

#[derive(Args)]
struct Throttle {
    /// The most that each copy sends in a second while its pods run, such as 50Mi; 0 means no limit [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = rate)]
    bytes_per_second: Option<Bytes>,
}

#[derive(Args)]
struct Keep {
    /// How long the old volume stays after the switch, from 0s to 720h [default: 24h]
    #[arg(long, value_name = "DURATION", value_parser = keep)]
    keep_original: Option<Duration>,
}

#[derive(Args)]
struct Switch {
    /// Whether to evict the pods for the last pass, or to wait until you have stopped them [default: evict, unless a
    /// pod has no controller to start it again]
    #[arg(long, value_enum, ignore_case = true, value_name = "evict|wait")]
    pods: Option<Stopping>,
    /// Stop waiting after this long, while what has begun goes on; 0 means no limit [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = access::timeout)]
    timeout: Option<Duration>,
    #[command(flatten)]
    change: Change,
}

#[derive(Clone, Copy, ValueEnum)]
enum Stopping {
    Evict,
    Wait,
}

#[derive(Debug, thiserror::Error)]
#[error("write it like 90m or 24h, from 0s to 720h")]
struct NotAKeep;

fn keep(text: &str) -> Result<Duration, NotAKeep> {
    api::duration::parse(if text == "0" { "0s" } else { text }).ok_or(NotAKeep)
}

#[derive(Debug, thiserror::Error)]
#[error("write it like 50Mi, from 1Ki on, or 0 for no limit")]
struct NotARate;

/// To Kubernetes, 50m is a twentieth of a byte.
fn rate(text: &str) -> Result<Bytes, NotARate> {
    text.parse().ok().filter(|rate: &Bytes| rate.0 == 0 || rate.0 >= 1024).ok_or(NotARate)
}

impl Move {
    pub async fn run(self, client: &Client, namespace: Option<&str>) -> Result<bool> {
        let wish = self.copying.wish(Aim::Move { node: self.node.map(NodeName), class: self.class });
        self.copying.switch.run_one(client, namespace, &self.claim, &wish).await
    }
}

impl Import {
    pub async fn run(self, client: &Client, namespace: Option<&str>) -> Result<bool> {
        let aim = Aim::Move { node: self.node.map(NodeName), class: Some(self.class) };
        let wish = Wish { is_import: true, bytes_per_second: self.throttle.bytes_per_second, ..self.switch.wish(aim) };
        self.switch.run_one(client, namespace, &self.claim, &wish).await
    }
}

impl Rollback {
    pub async fn run(self, client: &Client, namespace: Option<&str>) -> Result<bool> {
        let aim = Aim::Restore(RestoreSource {
            snapshot_name: self.snapshot,
            backup_name: self.backup,
            original_id: self.original,
        });
        let wish = Wish { keep_original: self.keep.keep_original, ..self.switch.wish(aim) };
        self.switch.run_one(client, namespace, &self.claim, &wish).await
    }
}

impl Evacuate {
    pub async fn run(self, client: &Client, namespace: Option<&str>) -> Result<bool> {
        let wish = self.copying.wish(Aim::Move { node: self.to.map(NodeName), class: None });
        let make = async || evacuation::plan(&Cluster::read(client).await?, &self.node, namespace, &wish);
        self.copying.switch.carry_out(client, make, self.parallel.into()).await
    }
}

impl Copying {
    fn wish(&self, aim: Aim) -> Wish {
        let bytes_per_second = self.throttle.bytes_per_second;
        Wish { keep_original: self.keep.keep_original, bytes_per_second, ..self.switch.wish(aim) }
    }
}

impl Switch {
    fn wish(&self, aim: Aim) -> Wish {
        let pods = self.pods.map(|pods| match pods {
            Stopping::Evict => Pods::Evict,
            Stopping::Wait => Pods::Wait,
        });
        Wish { aim, is_import: false, pods, keep_original: None, bytes_per_second: None }
    }

    async fn run_one(&self, client: &Client, namespace: Option<&str>, claim: &str, wish: &Wish) -> Result<bool> {
        let namespace = namespace.unwrap_or(client.default_namespace());
        let make = async || {
            let mut cluster = Cluster::read_as_allowed(client, namespace).await?;
            if matches!(&wish.aim, Aim::Restore(from) if from.backup_name.is_some()) {
                cluster = cluster.with_stored_backups(client).await?;
            }
            plan::for_claim(&cluster, namespace, claim, wish)
        };
        self.carry_out(client, make, 1).await
    }

    async fn carry_out(
        &self,
        client: &Client,
        make: impl AsyncFn() -> Result<Plan<Task>>,
        at_once: usize,
    ) -> Result<bool> {
        let plan = Plan::agree_on(&self.change, make).await?;
        let tasks = Vec::from_iter(plan.steps.into_iter().flat_map(|step| step.actions));
        let has_ended_well = follow::all(client, tasks, at_once, self.timeout.filter(|limit| !limit.is_zero())).await?;
        Ok(has_ended_well && plan.refused.is_empty())
    }
}
