//! A list of changes, which is shown before it is carried out. A command that is cut short can be run again.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use api::{
    LocalSnapshot, LocalVolume,
    fsck::Mode,
    local_volume::{self, Succession, reason},
    orphan::ERASES,
    volume_snapshot::{VolumeSnapshot, VolumeSnapshotContent},
};
use k8s_openapi::api::core::v1::{Node, ObjectReference, PersistentVolume, PersistentVolumeClaim};
use kube::ResourceExt;
use runtime::{
    Client,
    client::{Object, Revision},
};
use serde::Serialize;
use serde_json::json;

use super::{
    Change,
    cluster::Cluster,
    output::{YELLOW, count, paint, plain},
};

/// An agent acts on a LocalVolume in well under a second.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(100);

#[derive(Serialize)]
#[serde(bound = "")]
pub struct Plan<A = Action> {
    pub steps: Vec<Step<A>>,
    /// What was asked for and is left undone, and why.
    pub refused: Vec<String>,
    pub notes: Vec<String>,
    /// It rests on a search that was not complete.
    #[serde(skip)]
    pub is_doubtful: bool,
}

#[derive(Serialize)]
pub struct Step<A> {
    pub summary: String,
    #[serde(skip)]
    pub actions: Vec<A>,
}

/// What a step of a plan does.
pub trait Deed {
    /// Whether it needs no confirmation.
    fn is_harmless(&self) -> bool;
}

#[derive(Debug)]
pub enum Action {
    Create(Box<PersistentVolume>),
    /// Makes sure that a PersistentVolume asks for no erasure.
    Retain(Revision),
    /// Removes a PersistentVolume, and leaves its storage alone.
    Release(Revision),
    Erase(Box<LocalVolume>),
    DeleteLocal(Revision),
    DeleteClaim(String, Revision),
    DeleteNode(Revision),
    CreateSnapshot(Box<VolumeSnapshot>),
    CreateContent(Box<VolumeSnapshotContent>),
    /// Makes sure that a VolumeSnapshotContent asks for no erasure.
    RetainContent(Revision),
    /// Removes a VolumeSnapshotContent that has been retained.
    RemoveContent(Revision),
    DeleteSnapshot(String, Revision),
    DeleteLocalSnapshot(Revision),
    /// Of the LocalVolume of this name.
    Fsck(String, Mode),
    /// Gives a PersistentVolume back to this claim.
    Rebind(Revision, Box<ObjectReference>),
    /// Lets pods mount the volume of this name again, although it was closed for that successor.
    Reopen(String, String),
}

impl<A> Default for Plan<A> {
    fn default() -> Self {
        Self { steps: Vec::new(), refused: Vec::new(), notes: Vec::new(), is_doubtful: false }
    }
}

impl<A: Deed> Plan<A> {
    pub fn add(&mut self, summary: String, actions: impl IntoIterator<Item = A>) {
        self.steps.push(Step { summary, actions: actions.into_iter().collect() });
    }

    pub fn render(&self) -> String {
        let heading = match (self.steps.is_empty(), self.refused.is_empty()) {
            (true, true) => "Nothing to do.\n",
            (true, false) => "Nothing can be done.\n",
            (false, _) => "Plan:\n",
        };
        let steps = self.steps.iter().map(|step| format!("  {}\n", plain(&step.summary)));
        let refused = self.refused.iter().map(|why| format!("{} {}\n", paint(YELLOW, "Left out:"), plain(why)));
        let notes = self.notes.iter().map(|note| format!("Note: {}\n", plain(note)));
        std::iter::once(heading.into()).chain(steps).chain(refused).chain(notes).collect()
    }

    /// Shows the plan, and asks if need be. Returns what is to be done, which on a dry run is no step.
    pub async fn agree_on(change: &Change, make: impl AsyncFn() -> Result<Self>) -> Result<Self> {
        let plan = make().await?;
        change.format.print(&plan, || plan.render())?;
        if plan.steps.is_empty() {
            return Ok(plan);
        }
        if change.dry_run {
            eprintln!("This was a dry run: nothing has changed.");
            return Ok(Self { steps: Vec::new(), ..plan });
        }
        let is_harmless = plan.steps.iter().flat_map(|step| &step.actions).all(A::is_harmless);
        if (is_harmless && !plan.is_doubtful) || change.yes {
            return Ok(plan);
        }
        if !change.format.is_text() {
            anstream::eprint!("{}", plan.render());
        }
        confirm()?;
        // The answer may have taken long.
        let fresh = make().await?;
        ensure!(
            fresh.render() == plan.render(),
            "the cluster has changed meanwhile, so nothing was done; run the command again"
        );
        Ok(fresh)
    }
}

impl Plan {
    /// Works the plan out, shows it and carries it out. Returns whether all that was asked for is done, or with
    /// `--dry-run` would be.
    pub async fn carry_out(client: &Client, change: &Change, make: impl Fn(&Cluster) -> Result<Self>) -> Result<bool> {
        let plan = Self::agree_on(change, async || make(&Cluster::read(client).await?)).await?;
        if plan.steps.is_empty() { Ok(plan.refused.is_empty()) } else { plan.apply(client).await }
    }

    async fn apply(&self, client: &Client) -> Result<bool> {
        let mut failures = 0;
        for step in &self.steps {
            let outcome = async {
                for action in &step.actions {
                    action.apply(client).await?;
                }
                anyhow::Ok(())
            };
            if let Err(error) = outcome.await {
                if super::could_not_ask(&error) {
                    return Err(error.context("stopped half way; run the command again"));
                }
                eprintln!("error: {error:#}");
                failures += 1;
            }
        }
        eprintln!("Done: {} of {}.", self.steps.len() - failures, count(self.steps.len(), "step"));
        Ok(failures == 0 && self.refused.is_empty())
    }
}

fn confirm() -> Result<()> {
    eprint!("Go ahead? [y/N] ");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    if !["y", "yes"].contains(&answer.trim().to_lowercase().as_str()) {
        bail!("not confirmed, so nothing has changed; answer y, or give --yes");
    }
    Ok(())
}

impl Deed for Action {
    fn is_harmless(&self) -> bool {
        matches!(self, Self::Create(_) | Self::CreateSnapshot(_) | Self::CreateContent(_) | Self::Fsck(_, Mode::Check))
    }
}

impl Action {
    async fn apply(&self, client: &Client) -> Result<()> {
        match self {
            Self::Create(volume) => client.all().create(&**volume).await.map(drop)?,
            Self::Retain(volume) => retain(client, volume).await?,
            Self::Release(volume) => release(client, volume).await?,
            Self::Erase(request) => erase(client, request).await?,
            Self::DeleteLocal(local) => client.all::<LocalVolume>().delete_regardless(local).await?,
            Self::DeleteClaim(namespace, claim) => {
                client.within::<PersistentVolumeClaim>(namespace).delete_regardless(claim).await?
            }
            Self::DeleteNode(node) => client.all::<Node>().delete_regardless(node).await?,
            Self::CreateSnapshot(snapshot) => {
                client.within(&snapshot.namespace().unwrap_or_default()).create(&**snapshot).await.map(drop)?
            }
            Self::CreateContent(content) => client.all().create(&**content).await.map(drop)?,
            Self::RetainContent(content) => retain_content(client, content).await?,
            Self::RemoveContent(content) => remove::<VolumeSnapshotContent>(client, content).await?,
            Self::DeleteSnapshot(namespace, snapshot) => {
                client.within::<VolumeSnapshot>(namespace).delete_regardless(snapshot).await?
            }
            Self::DeleteLocalSnapshot(local) => client.all::<LocalSnapshot>().delete_regardless(local).await?,
            Self::Fsck(id, mode) => super::fsck::run(client, id, *mode).await?,
            Self::Rebind(volume, claim) => {
                client.all::<PersistentVolume>().patch(volume, json!({"spec": {"claimRef": claim}})).await.map(drop)?
            }
            Self::Reopen(id, successor) => {
                let succession = Succession { successor: successor.clone(), step: local_volume::Step::Reopen };
                let patch = json!({"spec": {"succession": succession}});
                client.all::<LocalVolume>().patch_regardless(id, patch).await.map(drop)?
            }
        }
        Ok(())
    }
}

async fn retain(client: &Client, seen: &Revision) -> Result<()> {
    // With its UID, a patch fails on any later object of that name.
    let retain = json!({"metadata": {"uid": seen.uid}, "spec": {"persistentVolumeReclaimPolicy": "Retain"}});
    Ok(client.all::<PersistentVolume>().patch_regardless(&seen.name, retain).await.map(drop)?)
}

async fn retain_content(client: &Client, seen: &Revision) -> Result<()> {
    let retain = json!({"metadata": {"uid": seen.uid}, "spec": {"deletionPolicy": "Retain"}});
    Ok(client.all::<VolumeSnapshotContent>().patch_regardless(&seen.name, retain).await.map(drop)?)
}

async fn release(client: &Client, seen: &Revision) -> Result<()> {
    retain(client, seen).await?;
    remove::<PersistentVolume>(client, seen).await
}

/// Deletes the object and its finalizers, which would keep it for as long as its claim or its data exists.
async fn remove<K: Object>(client: &Client, seen: &Revision) -> Result<()> {
    let objects = client.all::<K>();
    objects.delete_regardless(seen).await?;
    match objects.patch_regardless(&seen.name, json!({"metadata": {"uid": seen.uid, "finalizers": null}})).await {
        Err(error) if !error.is_stale() => Err(error.into()),
        _ => Ok(()),
    }
}

/// Creates the LocalVolume that asks for the erasure, waits for the agent, and deletes the LocalVolume again.
async fn erase(client: &Client, request: &LocalVolume) -> Result<()> {
    let locals = client.all::<LocalVolume>();
    let id = &request.annotations()[ERASES];
    let created = Revision::from(&locals.create(request).await?.metadata);
    let started = Instant::now();
    let outcome = loop {
        let live = locals.get(&created.name).await?.filter(|live| live.uid().as_ref() == Some(&created.uid));
        let Some(live) = live else { bail!("the request to erase {id} was called off; see `mountwright orphans`") };
        match live.current_ready() {
            Some(ready) if ready.reason == reason::ERASED => break Ok(()),
            Some(ready) if ready.reason == reason::WORKING => {
                eprintln!("{id} is being zeroed. That goes on by itself, and its space is free after it.");
                break Ok(());
            }
            Some(ready) => break Err(anyhow!(ready.to_problem())),
            None if started.elapsed() > PATIENCE => {
                break Err(anyhow!("the agent on {} has not answered", live.spec.node));
            }
            None => tokio::time::sleep(POLL).await,
        }
    };
    locals.delete_regardless(&created).await?;
    outcome.with_context(|| format!("the request to erase {id} is withdrawn"))
}
