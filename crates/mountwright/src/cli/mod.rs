//! The commands for people. Each reads the `cluster` once, works out its answer or its plan in a
//! pure function, prints that, and only then changes anything.

mod access;
mod backups;
mod chain;
mod checks;
mod claim_names;
mod cluster;
pub mod convert;
mod doctor;
mod findings;
mod forget;
mod fsck;
mod moves;
mod orphans;
mod output;
mod plan;
mod progress;
mod recover;
mod room;
mod snapshots;
mod status;
mod warnings;

use std::{process::ExitCode, str::FromStr};

use anyhow::{Result, ensure};
use api::fsck::Mode;
use clap::{Args, Subcommand};
use runtime::{ApiError, connection::ConnectError};

pub use self::access::Access;
use self::{cluster::Cluster, output::Format, plan::Plan};

pub const UNREACHABLE: u8 = 3;

#[derive(Subcommand)]
pub enum Command {
    /// Show pools, volumes, snapshots, backups, moves, shares, remote mounts and credentials, with problems first
    Status {
        /// List every volume and snapshot, however many there are
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Check the cluster, or follow one pod or claim to its disk, and name the cure for each finding
    Doctor {
        /// Say why this pod or claim is stuck
        #[arg(value_name = "pod/NAME|pvc/NAME")]
        target: Option<Target>,
        #[command(flatten)]
        format: Format,
    },
    /// Take a snapshot of a claim, and wait until it is ready
    Snapshot(snapshots::take::Request),
    /// Back a claim up to a repository, and wait until that is done
    Backup(backups::Take),
    /// List the backups that the repositories hold, or erase, check or prune them
    Backups(backups::Backups),
    /// Make claims again from their backups; it needs only the repository
    Restore(backups::Restore),
    /// Move a claim to another node or pool while its pods run, and restart them there
    Move(moves::Move),
    /// Copy another driver's claim into a volume of Mountwright's, under the same claim
    Import(moves::Import),
    /// Roll a claim back to a snapshot, to a backup, or to the volume that it had before a move or a rollback
    Rollback(moves::Rollback),
    /// Move every claim off a node
    Evacuate(moves::Evacuate),
    /// Check or repair the filesystem of a local volume that is not mounted
    Fsck {
        /// A claim, or a volume's id
        #[arg(value_name = "pvc/NAME|ID")]
        volume: String,
        /// Mend what is damaged
        #[arg(long)]
        repair: bool,
        /// Give up an XFS log that cannot be replayed, with the last writes that it holds
        #[arg(long, requires = "repair")]
        discard_log: bool,
        #[command(flatten)]
        change: Change,
    },
    /// Give the volumes that are found on the disks back to their claims, and rebuild the snapshots
    Recover {
        /// Only these volumes and snapshots [default: every orphan]
        #[arg(value_name = "ID")]
        ids: Vec<String>,
        #[command(flatten)]
        change: Change,
    },
    /// List the volumes and snapshots on the disks that no object claims, or erase some
    Orphans {
        #[command(subcommand)]
        action: Option<OrphanAction>,
        #[command(flatten)]
        format: Format,
    },
    /// Work with a node
    #[command(subcommand)]
    Node(NodeAction),
}

#[derive(Subcommand)]
pub enum OrphanAction {
    /// List the orphans; this is the default
    List {
        #[command(flatten)]
        format: Format,
    },
    /// Destroy orphans for good
    Erase {
        /// The ids of the orphans to erase
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
        /// The node, if several have a volume of that id
        #[arg(long, value_name = "NAME")]
        node: Option<String>,
        #[command(flatten)]
        change: Change,
    },
}

#[derive(Subcommand)]
pub enum NodeAction {
    /// Release the objects of a node that is gone for good; its disks are not touched
    Forget {
        /// The node's name
        node: String,
        /// Also delete the claims of its volumes, so that a StatefulSet makes new ones
        #[arg(long)]
        delete_claims: bool,
        #[command(flatten)]
        change: Change,
    },
}

#[derive(Args)]
pub struct Change {
    /// Show the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask before something is deleted, repaired or moved
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone)]
pub enum Target {
    Claim(String),
    Pod(String),
}

#[derive(Debug, thiserror::Error)]
#[error("write it like pvc/data or pod/app")]
pub struct NotATarget;

impl FromStr for Target {
    type Err = NotATarget;

    fn from_str(text: &str) -> Result<Self, NotATarget> {
        let (kind, name) = text.split_once('/').filter(|(_, name)| !name.is_empty()).ok_or(NotATarget)?;
        match kind.to_lowercase().as_str() {
            "pvc" | "persistentvolumeclaim" | "persistentvolumeclaims" => Ok(Self::Claim(name.into())),
            "po" | "pod" | "pods" => Ok(Self::Pod(name.into())),
            _ => Err(NotATarget),
        }
    }
}

pub fn could_not_ask(error: &anyhow::Error) -> bool {
    error.is::<ConnectError>()
        || error.downcast_ref().is_some_and(|error: &ApiError| !error.is_stale() && !error.is_invalid())
}

pub async fn run(command: Command, access: &Access) -> Result<ExitCode> {
    let client = access.connect()?;
    let namespace = access.namespace.as_deref();
    let read = || Cluster::read(&client);
    let is_well = match command {
        Command::Status { all, format } => {
            let status = status::gather(&read().await?.with_stored_backups(&client).await?, namespace);
            format.print(&status, || status.render(all))?;
            true
        }
        Command::Doctor { target, format } => {
            let findings = doctor::run(&client, target, namespace).await?;
            format.print(&findings, || findings.render())?;
            findings.healthy
        }
        Command::Snapshot(request) => {
            snapshots::take::run(&client, namespace.unwrap_or(client.default_namespace()), &request).await?;
            true
        }
        Command::Backup(wish) => wish.run(&client, namespace).await?,
        Command::Backups(wish) => wish.run(&client, namespace).await?,
        Command::Restore(wish) => wish.run(&client, namespace).await?,
        Command::Move(wish) => wish.run(&client, namespace).await?,
        Command::Import(wish) => wish.run(&client, namespace).await?,
        Command::Rollback(wish) => wish.run(&client, namespace).await?,
        Command::Evacuate(wish) => wish.run(&client, namespace).await?,
        Command::Fsck { volume, repair, discard_log, change } => {
            let mode = match (repair, discard_log) {
                (false, _) => Mode::Check,
                (true, false) => Mode::Repair,
                (true, true) => Mode::RepairWithoutLog,
            };
            let namespace = namespace.unwrap_or(client.default_namespace());
            Plan::carry_out(&client, &change, |cluster| fsck::plan(cluster, namespace, &volume, mode)).await?
        }
        Command::Recover { ids, change } => {
            Plan::carry_out(&client, &change, |cluster| Ok(recover::plan(cluster, namespace, &ids))).await?
        }
        Command::Orphans { action: None, format }
        | Command::Orphans { action: Some(OrphanAction::List { format }), .. } => {
            let list = orphans::list(&read().await?, namespace);
            format.print(&list, || list.render())?;
            true
        }
        Command::Orphans { action: Some(OrphanAction::Erase { ids, node, change }), .. } => {
            Plan::carry_out(&client, &change, |cluster| {
                orphans::plan_erasure(cluster, namespace, &ids, node.as_deref())
            })
            .await?
        }
        Command::Node(NodeAction::Forget { node, delete_claims, change }) => {
            ensure!(namespace.is_none(), "a node is forgotten for all namespaces at once; leave out --namespace");
            Plan::carry_out(&client, &change, |cluster| forget::plan(cluster, &node, delete_claims)).await?
        }
    };
    Ok(if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
