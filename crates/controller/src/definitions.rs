//! Our CRDs. Helm installs them once and never upgrades them, so the controller applies its own at
//! start, and again if one is deleted. This runs beside the features, whose caches need the CRDs to fill.

use std::sync::Arc;

use api::names::PRODUCT_LABEL;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::ResourceExt;
use runtime::{ApiError, Cache, Cached, Client, Queue, Selection, Wiring};

#[derive(PartialEq)]
struct Installed(String);

impl Cached for Installed {
    type Source = CustomResourceDefinition;

    fn from_source(definition: CustomResourceDefinition) -> Option<Self> {
        Some(Self(definition.name_any()))
    }
}

struct Definitions {
    client: Client,
    /// A function, because the CRDs are large and seldom needed.
    wanted: fn() -> Vec<CustomResourceDefinition>,
    installed: Arc<Cache<Installed>>,
    queue: Queue<String>,
}

pub(crate) fn with_product_label(mut definition: CustomResourceDefinition) -> CustomResourceDefinition {
    let [key, value] = PRODUCT_LABEL;
    definition.labels_mut().insert(key.into(), value.into());
    definition
}

pub(crate) async fn keep_applied(client: &Client, wanted: fn() -> Vec<CustomResourceDefinition>) {
    let mut wiring = Wiring::default();
    let installed = wiring.cache(Selection::all().labels(&PRODUCT_LABEL.join("=")));
    let definitions = Arc::new(Definitions { client: client.clone(), wanted, installed, queue: Queue::default() });
    for definition in wanted() {
        definitions.queue.add(definition.name_any());
    }
    definitions.installed.on_change(&definitions, |definitions, Installed(name)| {
        if definitions.installed.get(name).is_none() {
            tracing::warn!(name, "a CRD was deleted; applying it again");
            definitions.queue.add(name.clone());
        }
    });
    wiring.jobs(&definitions, &definitions.queue, 1, Definitions::apply);
    wiring.run(client, || ()).await;
}

impl Definitions {
    async fn apply(self: Arc<Self>, name: String) -> Result<(), ApiError> {
        let wanted = (self.wanted)().into_iter().find(|definition| definition.name_any() == name);
        if let Some(definition) = wanted {
            self.client.all().apply(&definition).await?;
        }
        Ok(())
    }
}
