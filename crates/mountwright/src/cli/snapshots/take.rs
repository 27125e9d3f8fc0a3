//! `snapshot`: creates a VolumeSnapshot of a claim, and follows it until it is ready. It needs only the rights to
//! get the claim, and to create and get VolumeSnapshots. With more, it refuses sooner and shows more.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use api::{
    Explain, LocalSnapshot,
    names::DRIVER,
    persistent_volume::{Kind, Volume},
    volume_snapshot::{IS_DEFAULT_CLASS, VolumeSnapshot, VolumeSnapshotClass, VolumeSnapshotContent},
};
use clap::{Args, builder::NonEmptyStringValueParser};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{ResourceExt, api::ListParams};
use runtime::{ApiError, Client};

use super::{Linked, State, Summary, progress};
use crate::cli::{
    access,
    claim_names::{claim_name, name_prefix},
    cluster::{has_snapshot_kinds, if_allowed, kubectl, named, not_found, volume_of},
    output::{Format, plain},
};

const POLL: Duration = Duration::from_millis(250);
/// Kubernetes' snapshot-controller reports even a conflict between two writes as an error, and tries again after 1 s.
const PASSING_ERROR: Duration = Duration::from_secs(3);
/// Kubernetes sets it on a claim for which it has asked a driver for a volume.
const PROVISIONER: &str = "volume.kubernetes.io/storage-provisioner";

#[derive(Args)]
pub struct Request {
    /// The claim, as NAME or pvc/NAME
    #[arg(value_name = "CLAIM", value_parser = claim_name)]
    claim: String,
    /// The name of the VolumeSnapshot [default: the claim's, the time in UTC, and five random characters]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// Its VolumeSnapshotClass [default: Mountwright's default class]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    class: Option<String>,
    /// Create the VolumeSnapshot, and do not wait for it
    #[arg(long, conflicts_with = "timeout")]
    no_wait: bool,
    /// Stop waiting after this long, while the snapshot goes on; 0 means no limit [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = access::timeout)]
    timeout: Option<Duration>,
    #[command(flatten)]
    format: Format,
}

/// Why no VolumeSnapshot is created.
#[derive(Debug, PartialEq, thiserror::Error)]
enum Refusal {
    #[error("it is not Bound, so it has no volume")]
    NotBound(String),
    #[error("it is being deleted")]
    BeingDeleted,
    #[error("it is not a local volume of Mountwright's: {0}")]
    NotLocal(String),
    #[error("the cluster lacks Kubernetes' snapshot CRDs")]
    NoKinds,
    #[error("there is no VolumeSnapshotClass {0}")]
    NoSuchClass(String),
    #[error("VolumeSnapshotClass {class} is for the driver {driver}")]
    OtherDriversClass { class: String, driver: String },
    #[error("no VolumeSnapshotClass is the default for {DRIVER}")]
    NoDefaultClass,
    #[error("a VolumeSnapshot {0} exists already")]
    NameTaken(String),
}

impl Explain for Refusal {
    fn cure(&self) -> Option<String> {
        Some(match self {
            Self::NotBound(claim) => format!("`kubectl mountwright doctor pvc/{claim}` says why"),
            Self::NoKinds => "install them, or set the chart's snapshots.createDefinitions=true".into(),
            Self::NoSuchClass(_) | Self::OtherDriversClass { .. } => {
                "`kubectl get volumesnapshotclasses` lists the classes and their drivers".into()
            }
            Self::NoDefaultClass => format!("name one with --class, or annotate one with {IS_DEFAULT_CLASS}=true"),
            Self::NameTaken(_) => "choose another --name".into(),
            Self::BeingDeleted | Self::NotLocal(_) => return None,
        })
    }
}

/// `volume` is `None` if the user may not read it.
fn check_claim(claim: &PersistentVolumeClaim, volume: Option<&PersistentVolume>) -> Result<(), Refusal> {
    if claim.metadata.deletion_timestamp.is_some() {
        return Err(Refusal::BeingDeleted);
    }
    if claim.status.as_ref().and_then(|status| status.phase.as_deref()) != Some("Bound") {
        return Err(Refusal::NotBound(claim.name_any()));
    }
    let provisioner = claim.annotations().get(PROVISIONER).filter(|name| *name != DRIVER);
    let what = match (volume.map(|volume| Volume::parse(volume).kind), provisioner) {
        (Some(Kind::Local { .. }), _) | (None, None) => return Ok(()),
        (Some(Kind::Remote { filesystem, .. }), _) => format!("it is on RemoteFilesystem {filesystem}"),
        (Some(Kind::OtherDriver(driver)), _) => format!("its driver is {driver}"),
        (Some(Kind::HostPath(_) | Kind::Other), _) => "it has no CSI driver".into(),
        (None, Some(provisioner)) => format!("its provisioner is {provisioner}"),
    };
    Err(Refusal::NotLocal(what))
}

fn check_class(classes: &[VolumeSnapshotClass], wanted: Option<&str>) -> Result<(), Refusal> {
    let Some(name) = wanted else {
        let has_default = classes.iter().any(|class| class.driver == DRIVER && class.is_default());
        return if has_default { Ok(()) } else { Err(Refusal::NoDefaultClass) };
    };
    match named(classes, name) {
        None => Err(Refusal::NoSuchClass(name.into())),
        Some(class) if class.driver == DRIVER => Ok(()),
        Some(class) => Err(Refusal::OtherDriversClass { class: name.into(), driver: class.driver.clone() }),
    }
}

pub async fn run(client: &Client, namespace: &str, request: &Request) -> Result<()> {
    let snapshot = create(client, namespace, request).await?;
    let created = format!("Created VolumeSnapshot {}.\n", snapshot.key());
    if request.no_wait {
        return request.format.print(&Linked { snapshot: Some(&snapshot), ..Linked::default() }.summary(), || created);
    }
    eprint!("{created}");
    let (summary, end) = follow(client, &snapshot, request.timeout.filter(|limit| !limit.is_zero())).await?;
    request
        .format
        .print(&summary, || if end == End::Ready { progress::conclusion(&summary) } else { String::new() })?;
    let key = snapshot.key();
    let problem = plain(summary.problem.as_deref().unwrap_or_default());
    let command = |verb: &str| format!("`{} {verb} volumesnapshot {}`", kubectl(&snapshot), snapshot.name_any());
    match end {
        End::Ready => Ok(()),
        End::Failed => bail!(
            "snapshot {key} is not ready: {problem}\nIt stays until you run {}. Unless it has failed for good, it is \
             tried again, and can become a snapshot of a later instant.",
            command("delete")
        ),
        End::TimedOut => bail!("snapshot {key} is not ready yet, and goes on; {} shows it", command("get")),
    }
}

async fn create(client: &Client, namespace: &str, request: &Request) -> Result<VolumeSnapshot> {
    let name = &request.claim;
    let refuse =
        |refusal: Refusal| anyhow!(refusal.problem("Refused").context(format!("cannot snapshot claim {name}")));
    let claim = client.within::<PersistentVolumeClaim>(namespace).get(name).await?;
    let claim = claim.with_context(|| not_found(namespace, "claim", name))?;
    let volume = match volume_of(&claim) {
        Some(volume) => if_allowed(client.all().get(volume).await)?.flatten(),
        None => None,
    };
    check_claim(&claim, volume.as_ref()).map_err(refuse)?;

    if let Some(classes) = if_allowed(client.all().list(ListParams::default()).await)? {
        // A kind that does not exist has no objects either.
        let has_kinds = if classes.is_empty() { has_snapshot_kinds(client).await? } else { Some(true) };
        match has_kinds {
            Some(true) => check_class(&classes, request.class.as_deref()).map_err(refuse)?,
            Some(false) => return Err(refuse(Refusal::NoKinds)),
            None => {}
        }
    }

    let mut wanted = VolumeSnapshot::of_claim(namespace, "", name, request.class.clone());
    wanted.metadata.name = request.name.clone();
    wanted.metadata.generate_name = request.name.is_none().then(|| name_prefix(name, Timestamp::now()));
    let snapshots = client.within(namespace);
    match snapshots.create(&wanted).await {
        // The name is taken, or the kind is unknown.
        Err(error) if error.is_stale() => match &request.name {
            Some(name) if snapshots.get(name).await?.is_some() => Err(refuse(Refusal::NameTaken(name.clone()))),
            _ => Err(refuse(Refusal::NoKinds)),
        },
        created => Ok(created?),
    }
}

#[derive(PartialEq)]
enum End {
    Ready,
    Failed,
    TimedOut,
}

async fn follow(client: &Client, created: &VolumeSnapshot, limit: Option<Duration>) -> Result<(Summary, End)> {
    let snapshots = client.within::<VolumeSnapshot>(&created.namespace().unwrap_or_default());
    let mut display = progress::Display::new();
    let started = Instant::now();
    let mut last_without_fault = started;
    let mut may_read_local = true;
    loop {
        let live = snapshots.get(&created.name_any()).await?.filter(|live| live.uid() == created.uid());
        let live = live.with_context(|| format!("VolumeSnapshot {} has been deleted", created.key()))?;
        let mut local = None;
        if may_read_local {
            let answer = if_allowed(local_of(client, &live).await)?;
            may_read_local = answer.is_some();
            local = answer.flatten();
        }
        let linked = Linked { snapshot: Some(&live), content: None, local: local.as_ref() };
        let summary = linked.summary();
        let is_agents_fault = local.as_ref().is_some_and(|local| local.fault().is_some());
        let is_late = limit.is_some_and(|limit| started.elapsed() >= limit);
        ensure!(linked.deleted_at().is_none(), "VolumeSnapshot {} is being deleted", created.key());
        match linked.state() {
            State::Ready => return Ok((summary, End::Ready)),
            State::Faulty(_) if is_agents_fault || is_late || last_without_fault.elapsed() >= PASSING_ERROR => {
                return Ok((summary, End::Failed));
            }
            State::Faulty(_) => {}
            _ if is_late => return Ok((summary, End::TimedOut)),
            _ => last_without_fault = Instant::now(),
        }
        display.show(&summary, started.elapsed());
        tokio::time::sleep(POLL).await;
    }
}

async fn local_of(client: &Client, snapshot: &VolumeSnapshot) -> Result<Option<LocalSnapshot>, ApiError> {
    match client.all::<VolumeSnapshotContent>().get(&snapshot.content_name()).await? {
        Some(content) => client.all().get(content.snapshot_id().as_str()).await,
        None => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cli::cluster::tests::{bind, cluster, take_snapshot};

    #[test]
    fn only_a_bound_claim_that_may_be_a_local_volume_of_ours_passes() {
        type Edit = fn(&mut Value);
        let not_local = |what: &str| Err(Refusal::NotLocal(what.into()));
        let cases: [(_, Edit); 7] = [
            (Ok(()), |_| {}),
            (Ok(()), |all| all["volumes"] = json!([])),
            (Err(Refusal::NotBound("data".into())), |all| all["claims"][0]["status"]["phase"] = json!("Lost")),
            (Err(Refusal::BeingDeleted), |all| all["claims"][0]["metadata"]["deletionTimestamp"] = all["now"].clone()),
            (not_local("its driver is ebs"), |all| all["volumes"][0]["spec"]["csi"]["driver"] = json!("ebs")),
            (not_local("it is on RemoteFilesystem f"), |all| {
                all["volumes"][0]["spec"]["csi"]["volumeAttributes"] = json!({"filesystem": "f"})
            }),
            (not_local("its provisioner is ebs"), |all| {
                all["volumes"] = json!([]);
                all["claims"][0]["metadata"]["annotations"] = json!({PROVISIONER: "ebs"});
            }),
        ];
        for (expected, edit) in cases {
            let cluster = cluster(|all| {
                bind(all, "a", "n");
                edit(all);
            });
            assert_eq!(check_claim(&cluster.claims[0], cluster.volumes.first()), expected);
        }
    }

    #[test]
    fn the_class_must_exist_and_be_ours() {
        let mut classes = cluster(|all| take_snapshot(all, "n")).snapshot_classes;
        assert_eq!([check_class(&classes, None), check_class(&classes, Some("s"))], [Ok(()), Ok(())]);
        assert_eq!(check_class(&classes, Some("t")), Err(Refusal::NoSuchClass("t".into())));
        classes[0].driver = "ebs".into();
        assert_eq!(check_class(&classes, None), Err(Refusal::NoDefaultClass));
        assert!(matches!(check_class(&classes, Some("s")), Err(Refusal::OtherDriversClass { .. })));
    }
}
