//! `StorageClassProfile`: a storage class that an installer needs, and one condition to wait for.

use std::collections::BTreeMap;

use kube::{CustomResource, KubeSchema, core::Rule};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Condition;

/// Refuses to add, remove or change this field of `class`.
fn fixed(field: &str) -> Rule {
    let has = |spec: &str| format!("(has({spec}.class) && has({spec}.class.{field}))");
    let now = has("self");
    let before = has("oldSelf");
    Rule::new(format!("{now} ? {before} && self.class.{field} == oldSelf.class.{field} : !{before}"))
        .message(format!("Kubernetes lets no class change its {field}; make another profile").as_str())
}

#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[kube(
    group = "mountwright.dev",
    version = "v1alpha1",
    kind = "StorageClassProfile",
    status = "StorageClassProfileStatus",
    category = "mountwright",
    derive = "PartialEq",
    doc = "A storage class that must exist: one that is there, one to make, or one whose driver is installed first.",
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[0].status"}"#,
    printcolumn = r#"{"name": "Reason", "type": "string", "jsonPath": ".status.conditions[0].reason"}"#,
    printcolumn = r#"{"name": "Class", "type": "string", "jsonPath": ".status.storageClassName"}"#,
    printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name": "Message", "type": "string", "priority": 1, "jsonPath": ".status.conditions[0].message"}"#
)]
#[x_kube(
    validation = Rule::new("has(self.existingClass) != (has(self.class) || has(self.driver))")
        .message("name either existingClass, or class, or driver with class optional"),
    validation = Rule::new("!has(self.class) || has(self.class.provisioner) != has(self.driver)")
        .message("a class needs a provisioner, unless it has a driver, which brings its own"),
    validation = Rule::new("has(self.existingClass) == has(oldSelf.existingClass) && (has(self.driver) ? has(oldSelf.driver) && self.driver.bundle == oldSelf.driver.bundle : !has(oldSelf.driver))")
        .message("the mode and the bundle cannot change; make another profile"),
    validation = fixed("provisioner"),
    validation = fixed("parameters"),
    validation = fixed("reclaimPolicy"),
    validation = fixed("volumeBindingMode")
)]
#[serde(rename_all = "camelCase")]
/// One of three modes: `existingClass`; `class`; or `driver`, with `class` optional.
pub struct StorageClassProfileSpec {
    /// A class that someone else keeps.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub existing_class: Option<String>,
    /// The class to keep, under the profile's name. With `driver`, what it leaves out comes from the bundle.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub class: Option<ClassSpec>,
    /// The driver to install first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub driver: Option<Driver>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClassSpec {
    /// The provisioner.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 317))]
    pub provisioner: Option<String>,
    /// Its parameters.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 512))]
    pub parameters: BTreeMap<String, String>,
    /// Mount options for its volumes. Absent or empty: the bundle's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mount_options: Vec<String>,
    /// What becomes of a volume whose claim is deleted. Absent: Retain.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reclaim_policy: Option<ReclaimPolicy>,
    /// When a claim gets its volume. Absent: the bundle's, or Immediate.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub volume_binding_mode: Option<BindingMode>,
    /// Whether claims may grow. Absent: the bundle's, or false.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub allow_volume_expansion: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum ReclaimPolicy {
    Retain,
    Delete,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum BindingMode {
    Immediate,
    WaitForFirstConsumer,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Driver {
    /// `nfs`, or one of the chart's `profiles.bundles`.
    #[schemars(length(min = 1, max = 40))]
    pub bundle: String,
    /// What the names of the bundle's images begin with, such as `registry.example/acs`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(pattern("^[A-Za-z0-9][A-Za-z0-9._:/-]*$"))]
    pub image_repository: Option<String>,
    /// A Secret in Mountwright's namespace, with the keys that the bundle needs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret_name: Option<String>,
    /// The bundle's own settings, such as `maxVolumesPerNode`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub options: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
/// Whether the class can be used.
pub struct StorageClassProfileStatus {
    /// `Ready` is true while the class exists, and the profile's driver serves. `Progressing` is true while
    /// that driver rolls out, or the class is being made.
    pub conditions: Vec<Condition>,
    /// The class for claims to name, while it exists.
    pub storage_class_name: Option<String>,
}
