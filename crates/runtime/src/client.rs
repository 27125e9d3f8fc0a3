//! Calls to the API server. Each has a deadline, and each change to an object that was read
//! earlier applies only if that object is still the same.

use std::{fmt::Debug, marker::PhantomData, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Resource, ResourceExt,
    api::{DeleteParams, ListParams, ObjectMeta, Patch, PatchParams, PostParams, Preconditions},
    core::Request,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{
    collection::{Collection, key_of},
    connection::{ConnectError, Options},
    proxy::Proxy,
};

/// What kubectl asks for at a time.
const PAGE_SIZE: u32 = 500;
/// Half the API server's own limit on a request.
const DEADLINE: Duration = Duration::from_secs(30);
const FIELD_MANAGER: &str = "mountwright";

pub trait Object:
    Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned + Send + Sync + 'static
{
}
impl<K: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned + Send + Sync + 'static> Object
    for K
{
}

#[derive(Debug, thiserror::Error)]
#[error("cannot {step}: {}", cause.as_ref().map_or("the API server did not answer in time".into(), |cause| describe(cause)))]
pub struct ApiError {
    step: String,
    /// `None` when the deadline passed.
    cause: Option<Box<kube::Error>>,
}

fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => status.message.clone(),
        // The outermost error says only that a connection failed, and the innermost why.
        other => {
            let causes = std::iter::successors(Some(other as &dyn std::error::Error), |error| error.source());
            causes.last().map(ToString::to_string).unwrap_or_default()
        }
    }
}

impl ApiError {
    pub(crate) fn new(step: String, cause: Option<kube::Error>) -> Self {
        Self { step, cause: cause.map(Box::new) }
    }

    pub fn is_not_found(&self) -> bool {
        self.code() == Some(404)
    }

    fn code(&self) -> Option<u16> {
        match self.cause.as_deref()? {
            kube::Error::Api(status) => Some(status.code),
            _ => None,
        }
    }

    /// The API server knows who asks, and does not allow it.
    pub fn is_forbidden(&self) -> bool {
        self.code() == Some(403)
    }

    /// The API server will not have the object as it is.
    pub fn is_invalid(&self) -> bool {
        self.code() == Some(422)
    }

    /// "Not now", as from a disruption budget.
    pub fn is_throttled(&self) -> bool {
        self.code() == Some(429)
    }

    /// The call was based on an outdated view: the object has changed, appeared or gone.
    pub fn is_stale(&self) -> bool {
        matches!(self.code(), Some(404 | 409))
    }
}

#[derive(Clone)]
pub struct Client {
    pub(crate) kube: kube::Client,
    pub(crate) deadline: Duration,
    pub(crate) proxy: Option<Proxy>,
    config: Arc<kube::Config>,
}

impl Client {
    pub fn connect(options: &Options) -> Result<Self, ConnectError> {
        let (config, proxy) = options.resolve()?;
        let kube = config.clone().try_into().map_err(|error| ConnectError::Client(Box::new(error)))?;
        Ok(Self { kube, deadline: options.deadline.unwrap_or(DEADLINE), proxy, config: config.into() })
    }

    /// The namespace of the kubeconfig's context.
    pub fn default_namespace(&self) -> &str {
        self.kube.default_namespace()
    }

    /// Objects of a cluster-scoped kind, or of every namespace.
    pub fn all<K: Object>(&self) -> Objects<K> {
        self.objects(None)
    }

    pub fn within<K: Object<Scope = k8s_openapi::NamespaceResourceScope>>(&self, namespace: &str) -> Objects<K> {
        self.objects(Some(namespace))
    }

    pub(crate) fn objects<K: Object>(&self, namespace: Option<&str>) -> Objects<K> {
        let requests = Request::new(K::url_path(&(), namespace));
        let collection = Collection { client: self.clone(), kind: K::kind(&()).into_owned(), requests };
        Objects { collection, kind: PhantomData }
    }
}

/// One object, as it was when we read it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Revision {
    pub name: String,
    pub uid: String,
    pub version: String,
}

impl From<&ObjectMeta> for Revision {
    fn from(meta: &ObjectMeta) -> Self {
        let text = |field: &Option<String>| field.clone().unwrap_or_default();
        Self { name: text(&meta.name), uid: text(&meta.uid), version: text(&meta.resource_version) }
    }
}

/// The objects of one kind.
pub struct Objects<K> {
    pub(crate) collection: Collection,
    kind: PhantomData<K>,
}

impl<K: Object> Objects<K> {
    /// Reads the object from the API server, not from a cache.
    pub async fn get(&self, name: &str) -> Result<Option<K>, ApiError> {
        self.collection.read(name).await?.map(|object| self.decode(name, object)).transpose()
    }

    /// Reads the objects that match from the API server. A kind that it does not know has none.
    pub async fn list(&self, filter: ListParams) -> Result<Vec<K>, ApiError> {
        let mut objects = Vec::new();
        self.collection.list(filter.limit(PAGE_SIZE), &mut |object| objects.extend(readable(object))).await?;
        Ok(objects)
    }

    pub async fn create(&self, object: &K) -> Result<K, ApiError> {
        let name = object.name_any();
        let params = PostParams { field_manager: Some(FIELD_MANAGER.into()), ..Default::default() };
        let request = self.collection.requests.create(&params, json!(object).to_string().into());
        self.decode(&name, self.collection.write("create", &name, request).await?)
    }

    /// The same, but one that exists already is no error.
    pub async fn ensure_created(&self, object: &K) -> Result<(), ApiError> {
        match self.create(object).await {
            Err(error) if error.is_not_found() || !error.is_stale() => Err(error),
            _ => Ok(()),
        }
    }

    /// Creates the object or takes over the fields that it sets, whatever is there.
    pub async fn apply(&self, object: &K) -> Result<K, ApiError> {
        let name = object.name_any();
        let params = PatchParams::apply(FIELD_MANAGER).force();
        let request = self.collection.requests.patch(&name, &params, &Patch::Apply(json!(object)));
        self.decode(&name, self.collection.write("apply", &name, request).await?)
    }

    /// Creates the object by applying it, which RBAC can limit to its name. If it has appeared meanwhile with other
    /// values, that is a conflict and changes nothing.
    pub async fn create_by_name(&self, object: &K) -> Result<K, ApiError> {
        let name = object.name_any();
        let request =
            self.collection.requests.patch(&name, &PatchParams::apply(FIELD_MANAGER), &Patch::Apply(json!(object)));
        self.decode(&name, self.collection.write("create", &name, request).await?)
    }

    /// Applies a JSON merge patch, unless the object has changed since `seen`.
    pub async fn patch(&self, seen: &Revision, mut patch: Value) -> Result<K, ApiError> {
        patch["metadata"]["resourceVersion"] = seen.version.as_str().into();
        self.patch_regardless(&seen.name, patch).await
    }

    /// Applies a JSON merge patch that is right whatever else has changed.
    pub async fn patch_regardless(&self, name: &str, patch: Value) -> Result<K, ApiError> {
        let request = self.collection.requests.patch(name, &merging(), &Patch::Merge(patch));
        self.decode(name, self.collection.write("update", name, request).await?)
    }

    /// Adds or removes the finalizer `ours`, unless the object has changed since it had the finalizers `all`.
    pub async fn set_finalizer(
        &self,
        seen: &Revision,
        all: &[String],
        ours: &str,
        present: bool,
    ) -> Result<K, ApiError> {
        let others = all.iter().map(String::as_str).filter(|finalizer| *finalizer != ours);
        self.patch(seen, json!({"metadata": {"finalizers": Vec::from_iter(others.chain(present.then_some(ours)))}}))
            .await
    }

    /// Sets the status, unless the object has changed since `seen`.
    pub async fn set_status(&self, seen: &Revision, status: impl Serialize) -> Result<K, ApiError> {
        self.patch_status(seen, json!({"metadata": {"resourceVersion": seen.version}, "status": status})).await
    }

    /// Sets the status of the object that was seen, however it has changed, but of no later one of its name.
    pub async fn set_status_regardless(&self, seen: &Revision, status: impl Serialize) -> Result<K, ApiError> {
        self.patch_status(seen, json!({"metadata": {"uid": seen.uid}, "status": status})).await
    }

    async fn patch_status(&self, seen: &Revision, patch: Value) -> Result<K, ApiError> {
        let patch = Patch::Merge(patch);
        let request = self.collection.requests.patch_subresource("status", &seen.name, &merging(), &patch);
        self.decode(&seen.name, self.collection.write("report on", &seen.name, request).await?)
    }

    /// Deletes the object, unless it has changed since `seen`. One that is gone is no error.
    pub async fn delete(&self, seen: &Revision) -> Result<(), ApiError> {
        self.delete_as(seen, DeleteParams::default()).await
    }

    /// Deletes the object that was seen, however it has changed, but no later one of its name.
    pub async fn delete_regardless(&self, seen: &Revision) -> Result<(), ApiError> {
        self.delete_as(&Revision { version: String::new(), ..seen.clone() }, DeleteParams::default()).await
    }

    /// The same as [`Self::delete`], but the object stays until all that it owns has gone.
    pub async fn delete_with_dependents(&self, seen: &Revision) -> Result<(), ApiError> {
        self.delete_as(seen, DeleteParams::foreground()).await
    }

    async fn delete_as(&self, seen: &Revision, params: DeleteParams) -> Result<(), ApiError> {
        let preconditions = Preconditions {
            uid: Some(seen.uid.clone()),
            resource_version: Some(seen.version.clone()).filter(|version| !version.is_empty()),
        };
        let request = self.collection.requests.delete(&seen.name, &params.preconditions(preconditions));
        match self.collection.write("delete", &seen.name, request).await {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        }
    }

    fn decode(&self, name: &str, object: Value) -> Result<K, ApiError> {
        serde_json::from_value(without_managed_fields(object))
            .map_err(|error| self.collection.error("decode", name, kube::Error::SerdeError(error)))
    }
}

impl Objects<Pod> {
    /// Evicts the pod that was seen, and no later one of its name, if its disruption budget allows that.
    pub async fn evict(mut self, seen: &Revision, is_dry_run: bool) -> Result<(), ApiError> {
        // The usual client would take the budget's refusal for an overload, and try again until the deadline.
        let mut config = kube::Config::clone(&self.collection.client.config);
        config.default_retry = false;
        self.collection.client.kube =
            config.try_into().map_err(|error| self.collection.error("evict", &seen.name, error))?;
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": seen.name},
            "deleteOptions": {"preconditions": {"uid": seen.uid}}});
        let params = PostParams { dry_run: is_dry_run, ..Default::default() };
        let request =
            self.collection.requests.create_subresource("eviction", &seen.name, &params, eviction.to_string().into());
        self.collection.write("evict", &seen.name, request).await.map(drop)
    }
}

/// One object that we cannot read must not hide all the others.
pub(crate) fn readable<K: Object>(object: Value) -> Option<K> {
    let name = key_of(&object);
    let decoded = serde_json::from_value(without_managed_fields(object));
    decoded.inspect_err(|error| warn_of_unreadable(&K::kind(&()), &name, error)).ok()
}

fn warn_of_unreadable(kind: &str, name: &str, error: &serde_json::Error) {
    tracing::warn!(kind, name, %error, "ignoring an object that cannot be read");
}

/// They are often half of an object, and we never read them.
fn without_managed_fields(mut object: Value) -> Value {
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.remove("managedFields");
    }
    object
}

fn merging() -> PatchParams {
    PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..Default::default() }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Namespace;

    use super::*;

    #[test]
    fn an_object_is_read_without_its_managed_fields_or_left_out() {
        let good = json!({"metadata": {"name": "a", "managedFields": [{"manager": "kubectl"}]}});
        let metadata = readable::<Namespace>(good).unwrap().metadata;
        assert_eq!(metadata, ObjectMeta { name: Some("a".into()), ..Default::default() });
        assert_eq!(readable::<Namespace>(json!({"metadata": {"name": "a"}, "spec": 7})), None);
    }
}
