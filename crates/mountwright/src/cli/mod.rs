//! The commands for people. Each reads a `snapshot` of the cluster, works out its answer or its plan in a
//! pure function, prints that, and only then changes anything.

mod access;
mod checks;
mod claim;
pub mod convert;
mod findings;
mod forget;
mod orphans;
mod output;
mod plan;
mod recover;
mod snapshot;
mod status;
mod warnings;

use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::{Args, Subcommand};
use runtime::{ApiError, connection::ConnectError};

pub use self::access::Access;
use self::{output::Format, plan::Plan, snapshot::Snapshot};

pub const UNREACHABLE: u8 = 3;

#[derive(Subcommand)]
pub enum Command {
    /// Show pools, volumes, shares, remote mounts and credentials, with problems first
    Status {
        /// List every volume, however many there are
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Check the cluster and each node, or one claim, and name the cure for each finding
    Doctor {
        /// Say why this claim is not bound or not mounted
        #[arg(value_name = "pvc/NAME", value_parser = claim_name)]
        claim: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Give the volumes that are found on the disks back to their claims
    Recover {
        /// Only these volumes [default: every orphan]
        #[arg(value_name = "ID")]
        ids: Vec<String>,
        #[command(flatten)]
        change: Change,
    },
    /// List the volumes on the disks that no object claims, or erase some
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
    /// Do not ask before something is deleted
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Debug, thiserror::Error)]
#[error("write it like pvc/data")]
struct NotAClaim;

fn claim_name(text: &str) -> Result<String, NotAClaim> {
    let kinds = ["pvc", "persistentvolumeclaim", "persistentvolumeclaims"];
    let parts =
        text.split_once('/').filter(|(kind, name)| kinds.contains(&kind.to_lowercase().as_str()) && !name.is_empty());
    parts.map(|(_, name)| name.into()).ok_or(NotAClaim)
}

pub fn could_not_ask(error: &anyhow::Error) -> bool {
    error.is::<ConnectError>()
        || error.downcast_ref().is_some_and(|error: &ApiError| !error.is_stale() && !error.is_invalid())
}

pub async fn run(command: Command, access: &Access) -> Result<ExitCode> {
    let client = access.connect()?;
    let namespace = access.namespace.as_deref();
    let read = || Snapshot::read(&client);
    let is_well = match command {
        Command::Status { all, format } => {
            let status = status::gather(&read().await?, namespace);
            format.print(&status, || status.render(all))?;
            true
        }
        Command::Doctor { claim, format } => {
            let findings = match claim {
                Some(name) => claim::diagnose(&client, namespace.unwrap_or(client.default_namespace()), &name).await?,
                None => checks::all(&read().await?, namespace),
            };
            format.print(&findings, || findings.render())?;
            findings.healthy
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
