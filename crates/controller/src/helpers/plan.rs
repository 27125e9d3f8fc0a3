//! Which of a node's helper pods to delete, to update and to create. This is a pure function.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use api::{NodeName, Problem, names::digest};
use k8s_openapi::api::core::v1::Pod;
use runtime::client::Revision;

use super::{Helper, pod::Recipe};
use crate::cluster::{Node, SecretVersion};

/// Leaves room for the rest of a helper's name within a host name's 63 characters.
const STEM_LENGTH: usize = 32;

/// A FUSE client or an NFS server that may keep its helper.
pub(crate) struct Wanted {
    pub(crate) client: String,
    /// Goes into the pod's name.
    pub(crate) stem: String,
    /// `None` if it needs no new helper.
    pub(crate) recipe: Option<Recipe>,
    /// Its helper is to be replaced by a new one.
    pub(crate) replace: bool,
    /// The version of the Secret that its running helpers are to be told of.
    pub(crate) secret: Option<Arc<SecretVersion>>,
}

pub(super) enum Action {
    Delete(Revision),
    /// Any change to a pod makes kubelet renew its Secret's files, which can otherwise take over a minute.
    AnnounceSecret {
        helper: String,
        secret: Arc<SecretVersion>,
    },
    Create {
        client: String,
        pod: Box<Pod>,
    },
    Refuse {
        client: String,
        problem: Problem,
    },
}

/// `backing_off` has the clients whose ended helpers are not to be replaced yet.
pub(super) fn plan(
    node: &Node,
    helpers: &[Arc<Helper>],
    wanted: Vec<Wanted>,
    backing_off: &HashMap<String, Duration>,
    kubelet_dir: &str,
) -> Vec<Action> {
    let mut actions = Vec::new();
    let mut served = HashSet::new();
    for helper in helpers.iter().filter(|helper| !helper.terminating) {
        // A helper that is deleted by force can get a successor twice: once as it is marked, and once as it goes.
        let may_stay =
            if helper.ended { backing_off.contains_key(&helper.client) } else { served.insert(&helper.client) };
        let kept = wanted.iter().find(|wanted| wanted.client == helper.client && !wanted.replace && may_stay);
        let Some(kept) = kept else {
            actions.push(Action::Delete(helper.revision.clone()));
            continue;
        };
        if let Some(secret) = &kept.secret
            && helper.secret_version.as_ref() != Some(&secret.version)
        {
            actions.push(Action::AnnounceSecret { helper: helper.revision.name.clone(), secret: secret.clone() });
        }
    }
    for Wanted { client, stem, recipe, .. } in wanted {
        let own = Vec::from_iter(helpers.iter().filter(|helper| helper.client == client));
        let has_helper = own.iter().any(|helper| !helper.terminating);
        let Some(recipe) = recipe.filter(|_| !has_helper) else { continue };
        let name = first_free_name(&node.name, &client, &stem, &own);
        actions.push(match recipe.build(&name, &client, node, kubelet_dir) {
            Ok(pod) => Action::Create { client, pod: Box::new(pod) },
            Err(error) => {
                let problem = Problem::new("InvalidTemplate", format!("its podTemplate is not valid: {error}"))
                    .with_cure("correct it, so that it reads as a part of a Pod");
                Action::Refuse { client, problem }
            }
        });
    }
    actions
}

/// A cache that is behind leads to the same name again, so it cannot cause a second helper.
fn first_free_name(node: &NodeName, client: &str, stem: &str, taken: &[&Arc<Helper>]) -> String {
    let stem: String = stem.replace('.', "-").chars().take(STEM_LENGTH).collect();
    let suffix = &digest(&format!("{node}/{client}"))[..10];
    let mut names = (1..).map(|slot| format!("mountwright-{stem}-{suffix}-{slot}"));
    names.find(|name| taken.iter().all(|helper| helper.revision.name != *name)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        cluster::testing::{DELETED, cached, merged, node},
        helpers::pod::{CLIENT, SECRET_VERSION},
    };

    fn helper(slot: u32, changes: Value) -> Arc<Helper> {
        let name = format!("mountwright-my-fs-{}-{slot}", &digest("n1/c")[..10]);
        let metadata = json!({"name": name, "labels": {CLIENT: "c"}, "annotations": {SECRET_VERSION: "old"}});
        Arc::new(cached(merged(json!({"metadata": metadata, "spec": {"nodeName": "n1", "containers": []}}), changes)))
    }

    fn wanted(edit: fn(&mut Wanted)) -> Vec<Wanted> {
        let recipe = Recipe {
            parts: json!({}),
            template: json!({}),
            program: "p".into(),
            args: vec![],
            digest: "d".into(),
            is_privileged: true,
        };
        let mut wanted =
            Wanted { client: "c".into(), stem: "my.fs".into(), recipe: Some(recipe), replace: false, secret: None };
        edit(&mut wanted);
        vec![wanted]
    }

    fn secret(version: &str) -> Option<Arc<SecretVersion>> {
        Some(Arc::new(SecretVersion { name: "s".into(), version: version.into(), keys: vec![], expires_at: None }))
    }

    #[test]
    fn a_client_has_one_helper_that_is_not_being_deleted() {
        let running = || vec![helper(1, json!({}))];
        let terminating = || vec![helper(1, json!({"metadata": {"deletionTimestamp": DELETED}}))];
        for (case, helpers, wanted, expected) in [
            ("first", vec![], wanted(|_| ()), "create 1"),
            ("in order", running(), wanted(|_| ()), ""),
            ("not wanted", running(), vec![], "delete 1"),
            ("kept, but not started", vec![], wanted(|wanted| wanted.recipe = None), ""),
            ("the old one goes first", running(), wanted(|wanted| wanted.replace = true), "delete 1"),
            ("a successor", terminating(), wanted(|_| ()), "create 2"),
            ("two at once", vec![helper(1, json!({})), helper(2, json!({}))], wanted(|_| ()), "delete 2"),
            ("going already", terminating(), vec![], ""),
            ("evicted", vec![helper(1, json!({"status": {"phase": "Failed"}}))], wanted(|_| ()), "delete 1"),
            ("same keys", running(), wanted(|wanted| wanted.secret = secret("old")), ""),
            ("new keys", running(), wanted(|wanted| wanted.secret = secret("new")), "announce 1"),
            (
                "a bad template",
                vec![],
                wanted(|wanted| wanted.recipe.as_mut().unwrap().template = json!({"spec": {"volumes": 3}})),
                "refuse InvalidTemplate",
            ),
        ] {
            let slot = |name: &str| name.rsplit('-').next().unwrap().to_owned();
            let describe = |action| match action {
                Action::Delete(helper) => format!("delete {}", slot(&helper.name)),
                Action::AnnounceSecret { helper, .. } => format!("announce {}", slot(&helper)),
                Action::Create { pod, .. } => format!("create {}", slot(&pod.metadata.name.unwrap())),
                Action::Refuse { problem, .. } => format!("refuse {}", problem.reason),
            };
            let actions = plan(&cached(node("n1")), &helpers, wanted, &HashMap::new(), "/k");
            assert_eq!(Vec::from_iter(actions.into_iter().map(describe)).join(", "), expected, "{case}");
        }
    }
}
