//! Calls to the API server. Each has a deadline, and each change to an object that was read
//! earlier applies only if that object is still the same.

use std::{fmt::Debug, path::Path, sync::OnceLock, time::Duration};

use kube::{
    Api, Config, Resource, ResourceExt,
    api::{DeleteParams, ListParams, ObjectMeta, Patch, PatchParams, PostParams, Preconditions},
    config::{KubeConfigOptions, Kubeconfig},
    core::DeserializeGuard,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::sync::Mutex;

/// Half the API server's own limit on a request.
const DEADLINE: Duration = Duration::from_secs(30);
/// What kubectl asks for at a time.
const PAGE_SIZE: u32 = 500;
const FIELD_MANAGER: &str = "mountwright";

static OBSERVER: OnceLock<Mutex<fn(&str)>> = OnceLock::new();

/// Has `observer` called after each write, for the rest of the process. It is for the crash test. Writes then
/// go one at a time, so that an observer which ends the process has seen every write that took effect.
pub fn observe_writes(observer: fn(&str)) {
    OBSERVER.get_or_init(|| Mutex::new(observer));
}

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

    /// The call was based on an outdated view: the object has changed, appeared or gone.
    pub fn is_stale(&self) -> bool {
        matches!(self.code(), Some(404 | 409))
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot find the cluster: {0}; run in a pod, or give --kubeconfig")]
pub struct ConnectError(Box<dyn std::error::Error + Send + Sync>);

#[derive(Clone)]
pub struct Client(kube::Client);

impl Client {
    /// Without a path, tries `KUBECONFIG`, `~/.kube/config` and the pod's service account.
    pub async fn connect(kubeconfig: Option<&Path>, context: Option<&str>) -> Result<Self, ConnectError> {
        let connect = async {
            let options = KubeConfigOptions { context: context.map(Into::into), ..Default::default() };
            let config = match (kubeconfig, context) {
                (Some(path), _) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?,
                (None, Some(_)) => Config::from_kubeconfig(&options).await?,
                (None, None) => Config::infer().await?,
            };
            Ok(Self(config.try_into()?))
        };
        connect.await.map_err(ConnectError)
    }

    /// The namespace of the kubeconfig's context.
    pub fn default_namespace(&self) -> &str {
        self.0.default_namespace()
    }

    /// Objects of a cluster-scoped kind, or of every namespace.
    pub fn all<K: Object>(&self) -> Objects<K> {
        Objects(Api::all(self.0.clone()), Api::all(self.0.clone()))
    }

    pub fn within<K: Object<Scope = k8s_openapi::NamespaceResourceScope>>(&self, namespace: &str) -> Objects<K> {
        Objects(Api::namespaced(self.0.clone(), namespace), Api::namespaced(self.0.clone(), namespace))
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

/// A collection of one kind. The second handle reads it without failing on a malformed member.
pub struct Objects<K>(Api<K>, Api<DeserializeGuard<K>>);

impl<K: Object> Objects<K> {
    pub(crate) fn guarded(self) -> Api<DeserializeGuard<K>> {
        self.1
    }

    /// Reads the object from the API server, not from a cache.
    pub async fn get(&self, name: &str) -> Result<Option<K>, ApiError> {
        call::<K, _>("read", name, self.0.get_opt(name)).await
    }

    /// Reads the objects that match from the API server. A kind that it does not know has none.
    pub async fn list(&self, filter: ListParams) -> Result<Vec<K>, ApiError> {
        let mut params = filter.limit(PAGE_SIZE);
        let mut objects = Vec::new();
        loop {
            let page = match call::<K, _>("list", "objects", self.1.list(&params)).await {
                Err(error) if error.code() == Some(404) => return Ok(objects),
                page => page?,
            };
            objects.extend(page.items.into_iter().filter_map(readable));
            match page.metadata.continue_.filter(|token| !token.is_empty()) {
                Some(token) => params = params.continue_token(&token),
                None => return Ok(objects),
            }
        }
    }

    pub async fn create(&self, object: &K) -> Result<K, ApiError> {
        let params = PostParams { field_manager: Some(FIELD_MANAGER.into()), ..Default::default() };
        call::<K, _>("create", &object.name_any(), self.0.create(&params, object)).await
    }

    /// Creates the object or takes over the fields that it sets, whatever is there.
    pub async fn apply(&self, object: &K) -> Result<K, ApiError> {
        let name = object.name_any();
        let params = PatchParams::apply(FIELD_MANAGER).force();
        call::<K, _>("apply", &name, self.0.patch(&name, &params, &Patch::Apply(object))).await
    }

    /// Applies a JSON merge patch, unless the object has changed since `seen`.
    pub async fn patch(&self, seen: &Revision, mut patch: Value) -> Result<K, ApiError> {
        patch["metadata"]["resourceVersion"] = seen.version.as_str().into();
        self.patch_regardless(&seen.name, patch).await
    }

    /// Applies a JSON merge patch that is right whatever else has changed.
    pub async fn patch_regardless(&self, name: &str, patch: Value) -> Result<K, ApiError> {
        call::<K, _>("update", name, self.0.patch(name, &merging(), &Patch::Merge(patch))).await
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
        let patch = Patch::Merge(json!({"metadata": {"resourceVersion": seen.version}, "status": status}));
        call::<K, _>("report on", &seen.name, self.0.patch_status(&seen.name, &merging(), &patch)).await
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
        let params = params.preconditions(preconditions);
        match call::<K, _>("delete", &seen.name, self.0.delete(&seen.name, &params)).await {
            Err(error) if error.code() != Some(404) => Err(error),
            _ => Ok(()),
        }
    }
}

/// One object that we cannot read must not hide all the others.
pub(crate) fn readable<K: Object>(object: DeserializeGuard<K>) -> Option<K> {
    match object.0 {
        Ok(mut source) => {
            source.meta_mut().managed_fields = None;
            Some(source)
        }
        Err(invalid) => {
            let kind = K::kind(&());
            let name = invalid.metadata.name.unwrap_or_default();
            tracing::warn!(%kind, name, error = invalid.error, "ignoring an object that cannot be read");
            None
        }
    }
}

fn merging() -> PatchParams {
    PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..Default::default() }
}

async fn call<K: Object, T>(
    verb: &str,
    name: &str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, ApiError> {
    let observer = match OBSERVER.get().filter(|_| !["read", "list"].contains(&verb)) {
        Some(observer) => Some(observer.lock().await),
        None => None,
    };
    // Boxed, because a request's future is large and every job would otherwise carry several.
    let cause = match tokio::time::timeout(DEADLINE, Box::pin(request)).await {
        Ok(Ok(value)) => {
            if let Some(observer) = observer {
                observer(&format!("{verb} {}", K::kind(&())));
            }
            return Ok(value);
        }
        Ok(Err(error)) => Some(Box::new(error)),
        Err(_) => None,
    };
    Err(ApiError { step: format!("{verb} {} {name}", K::kind(&())), cause })
}
