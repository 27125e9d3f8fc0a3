//! What is behind a bound claim: its PersistentVolume, and a local volume's node, pool and device.

use api::{
    Explain, LocalVolume,
    attributes::Attributes,
    local_volume::Location,
    persistent_volume::{Kind, Volume},
};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;

use super::{Step, Walk, broken, name_of_claim};
use crate::cli::{
    checks,
    cluster::named,
    findings::{Finding, Link},
    output::size,
};

impl Walk<'_> {
    pub(super) fn volume(&mut self, claim: &PersistentVolumeClaim, name: &str) -> Step {
        let object = format!("pv/{name}");
        let Some(volume) = named(&self.cluster.volumes, name).map(Volume::parse) else { return Ok(()) };
        let invalid = |problem| broken(Link::Volume, Finding::reported(&object, problem, "create it again"));
        let local = named(&self.cluster.locals, volume.local_handle().unwrap_or(name));
        match &volume.kind {
            Kind::Local { attributes: Err(error), .. } => return invalid(error.problem("Invalid")),
            Kind::Remote { path: Err(error), .. } | Kind::Remote { options: Err(error), .. } => {
                return invalid(error.problem("Invalid"));
            }
            Kind::Local { attributes: Ok(attributes), .. } => self.local_volume(&object, attributes, local)?,
            Kind::HostPath(attributes) if local.is_some() => self.local_volume(&object, attributes, local)?,
            Kind::Remote { filesystem, path: Ok(path), .. } => self.remote_volume(claim, &object, filesystem, path)?,
            _ => self.holds(Link::Volume, &object, "it is not Mountwright's, so only Events were looked at"),
        }
        for setting in &volume.unsupported {
            let problem = setting.problem("SettingRefused");
            self.aside(Link::Volume, [Finding::warning(&object, problem.cause, problem.cure.unwrap_or_default())]);
        }
        Ok(())
    }

    fn local_volume(&mut self, object: &str, attributes: &Attributes, local: Option<&LocalVolume>) -> Step {
        let Attributes { node, location, .. } = attributes;
        self.holds(Link::Volume, object, format!("it is on node {node}, in {location}"));
        self.require(Link::Node, checks::installed(self.cluster))?;
        let Some(storage_node) = named(&self.cluster.storage_nodes, node.as_str()) else {
            return match self.cluster.is_up(node.as_str()) {
                None => broken(Link::Node, checks::not_in_cluster(node.as_str(), "the volume")),
                Some(_) => self.require(Link::Node, checks::controller(self.cluster)),
            };
        };
        self.require(Link::Node, checks::agent(self.cluster, storage_node))?;
        self.holds(Link::Node, &format!("node/{node}"), "it is Ready, and its agent serves kubelet");
        // A pool that is full, or takes nothing new, is no trouble to a volume that exists.
        let pool = storage_node.pool_reports().iter().find(|report| report.location == *location);
        if let Some(report) = pool.filter(|_| !matches!(location, Location::HostPath(_))) {
            let is_felt = !report.was_measured() || local.is_some_and(|local| local.fault().is_some());
            self.require(Link::Pool, checks::pool_fault(storage_node, report).filter(|_| is_felt))?;
            self.holds(Link::Pool, &format!("storagepool/{}", report.name), format!("{location} answers"));
        }
        let Some(local) = local else { return self.require(Link::Device, checks::controller(self.cluster)) };
        self.require(Link::Device, checks::volume_fault(local))?;
        let fill = local.usage().map(|usage| {
            format!(
                ", and has used {}% of its space and {}% of its inodes",
                usage.percent_of_bytes(),
                usage.percent_of_inodes()
            )
        });
        let message = format!("it is on its disk with {}{}", size(local.size()), fill.unwrap_or_default());
        self.holds(Link::Device, &format!("localvolume/{}", local.name_any()), message);
        self.aside(Link::Device, checks::volume_fill(local));
        self.aside(Link::Device, checks::restage(local));
        Ok(())
    }

    fn remote_volume(
        &mut self,
        claim: &PersistentVolumeClaim,
        object: &str,
        filesystem: &str,
        directory: &str,
    ) -> Step {
        self.holds(Link::Volume, object, format!("it is /{directory} of RemoteFilesystem {filesystem}"));
        self.require(Link::Volume, checks::installed(self.cluster))?;
        for node in &self.cluster.storage_nodes {
            for files in node.unsent_files().filter(|files| files.filesystem == filesystem) {
                if let Some(example) = files.example_in(directory) {
                    let problem = files.to_problem(&node.name_any(), Some(example));
                    self.aside(Link::Mount, [Finding::reported(&name_of_claim(claim), problem, "")]);
                }
            }
            let grants = node.spec.remotes.iter().filter(|grant| grant.filesystem == filesystem);
            for file in grants.flat_map(|grant| node.lost_files(grant)) {
                if let Some(path) = file.path_in(directory) {
                    let problem = file.to_problem(&node.name_any(), path);
                    self.aside(Link::Mount, [Finding::reported(&name_of_claim(claim), problem, "")]);
                }
            }
        }
        Ok(())
    }
}
