//! Reading the cluster, as far as the user may.

use api::{names::DRIVER, volume_snapshot};
use jiff::Timestamp;
use k8s_openapi::{
    api::apps::v1::DaemonSet, apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use kube::{ResourceExt, api::ListParams};
use runtime::{ApiError, Client, client::Object};

use super::Cluster;

async fn list<K: Object>(client: &Client, filter: ListParams) -> Result<Vec<K>, ApiError> {
    client.all().list(filter).await
}

/// `None` if the user lacks the right.
pub fn if_allowed<T>(answer: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    match answer {
        Err(error) if error.is_forbidden() => Ok(None),
        answer => answer.map(Some),
    }
}

/// A list that the commands can do without. If it is forbidden, its kind is added to `hidden_kinds`.
fn or_hidden<K: Object>(answer: Result<Vec<K>, ApiError>, hidden_kinds: &mut Vec<String>) -> Result<Vec<K>, ApiError> {
    let objects = if_allowed(answer)?;
    if objects.is_none() {
        hidden_kinds.push(K::kind(&()).into());
    }
    Ok(objects.unwrap_or_default())
}

/// Whether Kubernetes' three snapshot CRDs exist. `None` if the user may not read CRDs.
pub async fn has_snapshot_kinds(client: &Client) -> Result<Option<bool>, ApiError> {
    let definitions = client.all::<CustomResourceDefinition>();
    let read = async |plural: &str| definitions.get(&format!("{plural}.{}", volume_snapshot::GROUP)).await;
    let found =
        tokio::try_join!(read("volumesnapshots"), read("volumesnapshotcontents"), read("volumesnapshotclasses"));
    Ok(if_allowed(found)?.map(|found| matches!(found, (Some(_), Some(_), Some(_)))))
}

impl Cluster {
    /// All but the StoredBackups.
    pub async fn read(client: &Client) -> Result<Self, ApiError> {
        let every = ListParams::default;
        let named = |name: &str| every().fields(&format!("metadata.name={name}"));
        // Before the objects that claim them, so that no volume looks like an orphan that is none.
        let storage_nodes = list(client, every()).await?;
        let (nodes, registrations, pools, locals, volumes, claims, classes) = tokio::try_join!(
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every()),
        )?;
        let (filesystems, shares, rotations, directories, profiles) = tokio::try_join!(
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every()),
        )?;
        let (pods, warnings, drivers, leases, daemon_sets) = tokio::try_join!(
            list(client, every()),
            list(client, every().fields("type=Warning")),
            list(client, named(DRIVER)),
            list(client, named(controller::LEASE)),
            list::<DaemonSet>(client, named("mountwright-agent")),
        )?;
        let (snapshots, contents, local_snapshots, snapshot_classes, schedules, namespaces, has_kinds) = tokio::join!(
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every()),
            has_snapshot_kinds(client),
        );
        let (moves, restores, replacements, quotas, stateful_sets) = tokio::join!(
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every()),
            list(client, every())
        );
        let (repositories, backups, backup_jobs) =
            tokio::join!(list(client, every()), list(client, every()), list(client, every()));
        let mut hidden_kinds = Vec::new();
        let own_namespace = match daemon_sets.first().and_then(ResourceExt::namespace) {
            Some(name) => client.all().get(&name).await?,
            None => None,
        };
        Ok(Self {
            now: Timestamp::now(),
            is_partial: false,
            nodes,
            storage_nodes,
            registrations,
            pools,
            locals,
            volumes,
            claims,
            classes,
            filesystems,
            shares,
            rotations,
            directories,
            profiles,
            snapshots: or_hidden(snapshots, &mut hidden_kinds)?,
            contents: or_hidden(contents, &mut hidden_kinds)?,
            local_snapshots: or_hidden(local_snapshots, &mut hidden_kinds)?,
            snapshot_classes: or_hidden(snapshot_classes, &mut hidden_kinds)?,
            schedules: or_hidden(schedules, &mut hidden_kinds)?,
            moves: or_hidden(moves, &mut hidden_kinds)?,
            restores: or_hidden(restores, &mut hidden_kinds)?,
            replacements: or_hidden(replacements, &mut hidden_kinds)?,
            repositories: or_hidden(repositories, &mut hidden_kinds)?,
            backups: or_hidden(backups, &mut hidden_kinds)?,
            stored_backups: Vec::new(),
            backup_jobs: or_hidden(backup_jobs, &mut hidden_kinds)?,
            quotas: if_allowed(quotas)?.unwrap_or_default(),
            stateful_sets: if_allowed(stateful_sets)?.unwrap_or_default(),
            hidden_kinds,
            lacks_snapshot_kinds: has_kinds? == Some(false),
            namespaces: if_allowed(namespaces)?,
            pods,
            warnings,
            drivers,
            leases,
            daemon_sets,
            own_namespace,
        })
    }

    /// A repository may have 50,000, so only a command that needs them reads them.
    pub async fn with_stored_backups(mut self, client: &Client) -> Result<Self, ApiError> {
        if !self.is_partial {
            self.stored_backups = or_hidden(list(client, ListParams::default()).await, &mut self.hidden_kinds)?;
        }
        Ok(self)
    }

    pub async fn read_namespace(client: &Client, namespace: &str) -> Result<Self, ApiError> {
        let mut hidden_kinds = Vec::new();
        Ok(Self {
            now: Timestamp::now(),
            is_partial: true,
            claims: client.within(namespace).list(ListParams::default()).await?,
            pods: client.within(namespace).list(ListParams::default()).await?,
            warnings: client.within(namespace).list(ListParams::default().fields("type=Warning")).await?,
            snapshots: or_hidden(client.within(namespace).list(ListParams::default()).await, &mut hidden_kinds)?,
            moves: or_hidden(client.within(namespace).list(ListParams::default()).await, &mut hidden_kinds)?,
            restores: or_hidden(client.within(namespace).list(ListParams::default()).await, &mut hidden_kinds)?,
            backups: or_hidden(client.within(namespace).list(ListParams::default()).await, &mut hidden_kinds)?,
            hidden_kinds,
            ..Self::default()
        })
    }

    /// All of it, or only the namespace for a user who may read no more.
    pub async fn read_as_allowed(client: &Client, namespace: &str) -> Result<Self, ApiError> {
        match Self::read(client).await {
            Err(error) if error.is_forbidden() => Self::read_namespace(client, namespace).await,
            cluster => cluster,
        }
    }
}
