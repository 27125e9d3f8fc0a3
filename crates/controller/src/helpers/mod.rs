//! One helper pod for each FUSE client and each NFS server. Deleting one is always safe: its keeper
//! serves on until its users have gone or another helper has taken them over.

pub(crate) mod pod;

use std::sync::Arc;

use api::{NodeName, names::digest};
use k8s_openapi::api::core::v1::Pod;
use runtime::ApiError;
use serde_json::{Value, json};

use crate::{
    Controller, Job, REFUSAL_RETRY,
    credentials::SecretVersion,
    observed::{KEYS_EXPIRE, SECRET_VERSION},
};

/// Leaves room for the rest of a helper's name within a host name's 63 characters.
const STEM_LENGTH: usize = 32;

/// A daemon that may keep its helper.
pub(crate) struct Wanted {
    pub(crate) client: String,
    /// Goes into the pod's name.
    pub(crate) stem: String,
    /// `None` if it needs no new helper.
    pub(crate) recipe: Option<pod::Recipe>,
    /// Its helper is to make way for a new one.
    pub(crate) renew: bool,
    /// The version of the Secret that its running helpers are to be told of.
    pub(crate) secret_version: Option<Arc<SecretVersion>>,
}

/// What a helper says of the Secret that it has been given.
pub(crate) fn secret_annotations(secret: Option<&SecretVersion>) -> Value {
    let expiry = secret.and_then(|secret| secret.expires_at).map(|time| time.to_string());
    json!({SECRET_VERSION: secret.map_or("", |secret| &secret.version), KEYS_EXPIRE: expiry.unwrap_or_default()})
}

pub(crate) async fn run(controller: &Controller, name: &NodeName) -> Result<(), ApiError> {
    let Controller { observed, client, config, .. } = controller;
    let Some(node) = observed.nodes.get(name.as_str()) else { return Ok(()) };
    let (helpers, pods) = (observed.helpers.find(name.as_str()), client.within::<Pod>(&config.namespace));
    let mut wanted = crate::remotes::clients::wanted(controller, name);
    wanted.extend(crate::shares::servers::wanted(controller, name));
    for helper in helpers.iter().filter(|helper| !helper.terminating) {
        if helper.ended || wanted.iter().find(|daemon| daemon.client == helper.client).is_none_or(|daemon| daemon.renew)
        {
            pods.delete(&helper.revision).await?;
        }
    }

    // Any change to a pod makes kubelet renew its Secret's files, which can otherwise take over a minute.
    for helper in helpers.iter().filter(|helper| !helper.terminating) {
        let daemon = wanted.iter().find(|daemon| daemon.client == helper.client && !daemon.renew);
        let secret = daemon.and_then(|daemon| daemon.secret_version.as_deref());
        if secret.is_some_and(|secret| Some(&secret.version) != helper.secret_version.as_ref()) {
            let patch = json!({"metadata": {"annotations": secret_annotations(secret)}});
            pods.patch_regardless(&helper.revision.name, patch).await?;
        }
    }

    let mut refused = Vec::new();
    for Wanted { client, stem, recipe, .. } in wanted {
        let own = || helpers.iter().filter(|helper| helper.client == client);
        let Some(recipe) = recipe.filter(|_| own().all(|helper| helper.terminating)) else { continue };
        // The first free name, so that a cache that is behind cannot cause a second helper.
        let stem: String = stem.chars().take(STEM_LENGTH).map(|c| if c == '.' { '-' } else { c }).collect();
        let mut names =
            (1..).map(|slot| format!("mountwright-{stem}-{}-{slot}", &digest(&format!("{name}/{client}"))[..10]));
        let pod_name =
            names.find(|candidate| own().all(|helper| helper.revision.name != *candidate)).unwrap_or_default();
        let problem = match recipe.build(&pod_name, &client, &node, &config.kubelet_dir) {
            Err(error) => format!("its podTemplate is not valid: {error}"),
            Ok(pod) => match pods.create(&pod).await {
                Err(error) if !error.is_stale() => error.to_string(),
                _ => continue,
            },
        };
        refused.push(((name.clone(), client), problem));
    }

    refused.sort();
    let mut known = controller.refused_helpers.lock();
    let before: Vec<_> = known.extract_if(.., |(on, _), _| on == name).collect();
    if before != refused {
        controller.queue.add(Job::Node(name.clone()));
        controller.queue.add(Job::Shares);
    }
    if !refused.is_empty() {
        controller.queue.add_within(Job::Helpers(name.clone()), REFUSAL_RETRY);
    }
    known.extend(refused);
    Ok(())
}

/// Why a daemon's helper does not run.
pub(crate) fn problem_of(controller: &Controller, node: &NodeName, client: &str) -> Option<String> {
    let helpers = controller.observed.helpers.find(node.as_str());
    let helper = helpers.iter().find(|helper| helper.client == client && !helper.terminating);
    let stuck = helper.and_then(|helper| {
        Some(format!("helper pod {} does not start: {}", helper.revision.name, helper.problem.as_ref()?))
    });
    stuck.or_else(|| controller.refused_helpers.lock().get(&(node.clone(), client.into())).cloned())
}
