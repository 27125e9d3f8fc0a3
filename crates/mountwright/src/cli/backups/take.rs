//! `backup`: creates a VolumeBackup, and follows it. It needs only a tenant's rights.

use anyhow::{Context, Result, bail};
use api::{VolumeBackup, backup_job::Phase, condition, volume_backup::VolumeBackupSpec, volume_move::TransferProgress};
use clap::{Args, builder::NonEmptyStringValueParser};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{ResourceExt, api::ObjectMeta};
use runtime::{ApiError, Client};

use super::{Repository, jobs::Session};
use crate::cli::{
    claim_names::{claim_name, name_prefix},
    cluster::not_found,
    output::{Format, plain, size},
};

#[derive(Args)]
pub struct Take {
    /// The claim, as NAME or pvc/NAME
    #[arg(value_name = "CLAIM", value_parser = claim_name)]
    claim: String,
    /// The name of the VolumeBackup [default: the claim's, the time in UTC, and five random characters]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// Create the VolumeBackup, and do not wait for it
    #[arg(long, conflicts_with = "timeout")]
    no_wait: bool,
    #[command(flatten)]
    repository: Repository,
    #[command(flatten)]
    format: Format,
}

impl Take {
    pub async fn run(self, client: &Client, namespace: Option<&str>) -> Result<bool> {
        let namespace = namespace.unwrap_or(client.default_namespace());
        let session = Session::new(client, self.repository.timeout);
        let named = self.repository.repository;
        let repository = match session.repository(named.as_deref()).await {
            Err(error) if error.downcast_ref().is_some_and(ApiError::is_forbidden) => {
                named.context("you may not list the repositories, so name one with --repository")?
            }
            found => found?,
        };
        if client.within::<PersistentVolumeClaim>(namespace).get(&self.claim).await?.is_none() {
            bail!(not_found(namespace, "claim", &self.claim));
        }
        let generate_name = self.name.is_none().then(|| name_prefix(&self.claim, Timestamp::now()));
        let spec = VolumeBackupSpec { claim_name: Some(self.claim), backup_id: None, repository, erase: false };
        let metadata = ObjectMeta { name: self.name, generate_name, ..Default::default() };
        let mut backup = client.within(namespace).create(&VolumeBackup { metadata, spec, status: None }).await?;
        if !self.no_wait {
            backup = follow(&session, backup).await?;
        }
        self.format.print(&backup, || describe(&backup))?;
        Ok(true)
    }
}

async fn follow(session: &Session<'_>, created: VolumeBackup) -> Result<VolumeBackup> {
    let backups = session.client.within::<VolumeBackup>(&created.namespace().unwrap_or_default());
    let mut line = session.board.add(created.key());
    let ended = loop {
        session.pause().await?;
        let live = backups.get(&created.name_any()).await?.filter(|live| live.uid() == created.uid());
        let live = live.context("the VolumeBackup has been deleted, which cancels it")?;
        if live.phase().has_ended() {
            break live;
        }
        let progress = live.status.as_ref().and_then(|status| status.progress);
        let progress = progress.map(|progress| TransferProgress::in_one_pass(progress.done, progress.total));
        line.show(
            plain(condition::ready(live.conditions()).map_or("waiting for the controller", |ready| &ready.message)),
            progress,
        );
    };
    line.clear();
    match condition::ready(ended.conditions()).filter(|ready| !ready.is_true() || ended.phase() == Phase::Failed) {
        Some(ready) => bail!("VolumeBackup {} has failed: {}", ended.key(), plain(&ready.message)),
        None => Ok(ended),
    }
}

fn describe(backup: &VolumeBackup) -> String {
    let status = backup.status.clone().unwrap_or_default();
    let (Some(id), Some(time)) = (status.backup_id, status.time) else {
        return format!("VolumeBackup {} is created.\n", backup.key());
    };
    let work = status.statistics.map(|did| {
        let added = size(api::Bytes(did.added.0.next_multiple_of(1024)));
        format!(" It read {} of {} files, and added {added}.", did.files_read, did.files)
    });
    format!("VolumeBackup {} is ready: backup {id} of {:.0}.{}\n", backup.key(), time.0, work.unwrap_or_default())
}
