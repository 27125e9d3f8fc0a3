//! The objects of one kind, as JSON. kube's `Api` is compiled once more for each kind and each verb, which with
//! our two dozen kinds is most of the controller's code. Here only the step from JSON to a type is.

use std::sync::OnceLock;

use futures::stream::BoxStream;
use kube::{
    api::{ListParams, ObjectList, WatchEvent, WatchParams},
    core::{Request, request},
};
use serde_json::{Value, value::RawValue};
use tokio::sync::Mutex;

use crate::{ApiError, Client};

static OBSERVER: OnceLock<Mutex<fn(&str)>> = OnceLock::new();

/// Has `observer` called after each write, for the rest of the process. It is for the crash test. Writes then
/// go one at a time, so that an observer which ends the process has seen every write that took effect.
pub fn observe_writes(observer: fn(&str)) {
    OBSERVER.get_or_init(|| Mutex::new(observer));
}

type Built = Result<hyper::Request<Vec<u8>>, request::Error>;

/// Its objects stay text until each is needed, which keeps the peak of memory low.
pub(crate) type Page = ObjectList<Box<RawValue>>;

pub(crate) struct Collection {
    pub(crate) client: Client,
    pub(crate) kind: String,
    pub(crate) requests: Request,
}

impl Collection {
    pub(crate) async fn page(&self, params: &ListParams) -> kube::Result<Page> {
        self.client.kube.request(self.requests.list(params).map_err(kube::Error::BuildRequest)?).await
    }

    pub(crate) async fn watch(
        &self,
        params: &WatchParams,
        version: &str,
    ) -> kube::Result<BoxStream<'static, kube::Result<WatchEvent<Value>>>> {
        let request = self.requests.watch(params, version).map_err(kube::Error::BuildRequest)?;
        Ok(Box::pin(self.client.kube.request_events(request).await?))
    }

    /// Follows the list from page to page. A kind that the API server does not know has no objects.
    pub(crate) async fn list(
        &self,
        mut params: ListParams,
        take: &mut (dyn FnMut(Value) + Send),
    ) -> Result<(), ApiError> {
        loop {
            let page = match self.with_deadline("list", "objects", self.page(&params)).await {
                Err(error) if error.is_not_found() => return Ok(()),
                page => page?,
            };
            for object in &page.items {
                take(parse(object).map_err(|error| self.error("list", "objects", error))?);
            }
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(());
            }
        }
    }

    pub(crate) async fn read(&self, name: &str) -> Result<Option<Value>, ApiError> {
        match self.send("read", name, self.requests.get(name, &Default::default())).await {
            Err(error) if error.is_not_found() => Ok(None),
            object => object.map(Some),
        }
    }

    pub(crate) async fn write(&self, verb: &str, name: &str, request: Built) -> Result<Value, ApiError> {
        let Some(observer) = OBSERVER.get() else { return self.send(verb, name, request).await };
        let observer = observer.lock().await;
        let object = self.send(verb, name, request).await?;
        observer(&format!("{verb} {}", self.kind));
        Ok(object)
    }

    pub(crate) fn error(&self, verb: &str, name: &str, cause: kube::Error) -> ApiError {
        self.failure(verb, name, Some(cause))
    }

    /// Names the proxy when no answer came, because the fault may be there.
    fn failure(&self, verb: &str, name: &str, cause: Option<kube::Error>) -> ApiError {
        let is_unanswered = matches!(cause, None | Some(kube::Error::Service(_) | kube::Error::HyperError(_)));
        let proxy = self.client.proxy.as_ref().filter(|_| is_unanswered);
        let route = proxy.map(|proxy| format!(" through the proxy {proxy}")).unwrap_or_default();
        ApiError::new(format!("{verb} {} {name}{route}", self.kind), cause)
    }

    async fn send(&self, verb: &str, name: &str, request: Built) -> Result<Value, ApiError> {
        let request = request.map_err(|error| self.error(verb, name, kube::Error::BuildRequest(error)))?;
        self.with_deadline(verb, name, self.client.kube.request(request)).await
    }

    async fn with_deadline<T>(
        &self,
        verb: &str,
        name: &str,
        call: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ApiError> {
        // Boxed, because a call's future is large and every job would otherwise carry several.
        match tokio::time::timeout(self.client.deadline, Box::pin(call)).await {
            Ok(outcome) => outcome.map_err(|error| self.error(verb, name, error)),
            Err(_) => Err(self.failure(verb, name, None)),
        }
    }
}

pub(crate) fn parse(object: &RawValue) -> kube::Result<Value> {
    serde_json::from_str(object.get()).map_err(kube::Error::SerdeError)
}

/// `name`, or `namespace/name`.
pub(crate) fn key_of(object: &Value) -> String {
    let name = object["metadata"]["name"].as_str().unwrap_or_default();
    object["metadata"]["namespace"].as_str().map_or_else(|| name.to_owned(), |namespace| format!("{namespace}/{name}"))
}
