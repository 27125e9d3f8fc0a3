//! Our CRDs. Helm installs them once and never upgrades them, so the controller applies its own at
//! start, and again if one is deleted.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{ResourceExt, runtime::watcher};
use runtime::{ApiError, Cache, Cached, Client, Queue};

#[derive(PartialEq)]
struct Installed(String);

impl Cached for Installed {
    type Source = CustomResourceDefinition;

    fn from_source(definition: CustomResourceDefinition) -> Option<Self> {
        Some(Self(definition.name_any()))
    }
}

pub(crate) async fn keep_applied(client: &Client) {
    let (installed, queue) = (Cache::<Installed>::default(), Queue::default());
    api::definitions().iter().for_each(|definition| queue.add(definition.name_any()));
    let ours = watcher::Config::default().labels(&api::names::PRODUCT_LABEL.join("="));
    let apply = |name: String| {
        let client = client.clone();
        async move {
            if let Some(definition) = api::definitions().into_iter().find(|definition| definition.name_any() == name) {
                client.all().apply(&definition).await?;
            }
            Ok::<_, ApiError>(())
        }
    };
    let watch = installed.follow(client.all(), ours, |Installed(name)| {
        if installed.get(name).is_none() {
            tracing::warn!(name, "a CRD was deleted; applying it again");
            queue.add(name.clone());
        }
    });
    tokio::join!(watch, queue.run(1, apply));
}
