//! Finds who has a client's files open, which decides whether the client can be stopped without harm.

use api::node_remotes::Repair;
use host::{
    mountinfo::Mount,
    namespace,
    open_files::{self, Access},
};

use super::view::View;

/// The most that anyone does with a client's files.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct OpenFile {
    pub(super) access: Access,
    /// Who does that, in words for the status.
    pub(super) description: String,
}

pub(super) fn find(view: &View, mount: &Mount) -> host::Result<Option<OpenFile>> {
    if let Some(found) = pod_that_cannot_be_moved(view) {
        return Ok(Some(found));
    }
    let Some((process, access)) = open_files::busiest(mount.device)? else { return Ok(None) };
    let namespaces = namespace::others()?;
    let container = namespaces.iter().find(|found| found.has(process)).and_then(|found| found.container());
    let pod = container.and_then(|(uid, _)| view.mounting_pods().into_iter().find(|pod| pod.uid == uid));
    let who = pod.map_or("a process of the node".into(), |pod| format!("pod {}/{}", pod.namespace, pod.name));
    let how = if access == Access::Write { "open for writing" } else { "open" };
    Ok(Some(OpenFile { access, description: format!("{who} has a file {how}") }))
}

/// A pod whose repair is Off keeps its mount, so it counts as having a file open for as long as it runs.
fn pod_that_cannot_be_moved(view: &View) -> Option<OpenFile> {
    let pod = view.mounting_pods().into_iter().find(|pod| pod.repair == Repair::Off)?;
    Some(OpenFile {
        access: if view.is_read_only() { Access::Read } else { Access::Write },
        description: format!(
            "pod {}/{} cannot be moved to a new mount, because its repair is Off",
            pod.namespace, pod.name
        ),
    })
}

#[cfg(test)]
mod tests {
    use super::{super::fixture::*, *};

    #[test]
    fn a_pod_that_wants_no_repair_counts_as_a_writer_once_it_has_the_mount() {
        let mounted = || Scene::new(vec![writer("a")]).mounted_by("pod", "a.1");
        let access = |scene: Scene| {
            let scene = scene.with(|scene| scene.pods[0].repair = Repair::Off);
            pod_that_cannot_be_moved(&scene.view()).map(|found| found.access)
        };
        assert_eq!(access(mounted()), Some(Access::Write));
        assert_eq!(access(mounted().with(|scene| scene.grant.as_mut().unwrap().read_only = true)), Some(Access::Read));
        assert_eq!(access(Scene::new(vec![writer("a")]).granted_to("pod")), None);
    }
}
