//! A bundle: a driver's objects with `${NAME}` in their strings, and its class's defaults. It is data,
//! which the chart gives us. Nothing here knows any one driver.

use std::{collections::BTreeMap, path::Path};

use api::storage_class_profile::{ClassSpec, Driver};
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment},
    storage::v1::CSIDriver,
};
use serde::Deserialize;
use serde_json::Value;

/// On each of a bundle's objects: its name.
pub(crate) const BUNDLE_LABEL: &str = "mountwright.dev/bundle";
const NFS: &str = include_str!("../../../../charts/mountwright/bundles/nfs.yaml");

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
pub(super) struct Bundle {
    pub(super) class: ClassSpec,
    pub(super) secret_keys: Vec<String>,
    options: BTreeMap<String, Setting>,
    objects: Vec<Value>,
    /// These are the chart's to render.
    #[serde(rename = "accounts")]
    _accounts: serde::de::IgnoredAny,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, default)]
struct Setting {
    default: String,
    positive_integer: bool,
}

pub(super) enum Part {
    Driver(Box<CSIDriver>),
    Nodes(Box<DaemonSet>),
    Controller(Box<Deployment>),
}

/// By name. One that cannot be read fails only its own profiles.
pub struct Bundles(BTreeMap<String, Result<Bundle, String>>);

impl Bundles {
    /// The built-in `nfs`, and each `NAME.yaml` in the directory.
    pub fn load(directory: Option<&Path>) -> std::io::Result<Self> {
        let mut bundles = BTreeMap::from([("nfs".to_owned(), Bundle::parse(NFS))]);
        for entry in directory.map(std::fs::read_dir).transpose()?.into_iter().flatten() {
            let entry = entry?;
            if let Some(name) = entry.file_name().to_str().and_then(|file| file.strip_suffix(".yaml")) {
                bundles.insert(name.into(), Bundle::parse(&std::fs::read_to_string(entry.path())?));
            }
        }
        Ok(Self(bundles))
    }

    /// If not, the chart gives us no rights to drivers' objects.
    pub(crate) fn has_more_than_nfs(&self) -> bool {
        self.0.len() > 1
    }

    pub(crate) fn installs(&self, name: &str) -> bool {
        self.get(name).is_ok_and(Bundle::installs)
    }

    pub(super) fn get(&self, name: &str) -> Result<&Bundle, String> {
        let found = self.0.get(name).ok_or_else(|| {
            let known = Vec::from_iter(self.0.keys().cloned()).join(", ");
            format!("bundle {name} is unknown or not enabled; add it to the chart's profiles.bundles, or use one of: {known}")
        })?;
        found.as_ref().map_err(|why| format!("bundle {name} is not valid: {why}; correct it in the chart"))
    }
}

impl Bundle {
    fn parse(text: &str) -> Result<Self, String> {
        let bundle: Self = serde_saphyr::from_str(text).map_err(|error| error.to_string())?;
        bundle.class.provisioner.is_some().then_some(bundle).ok_or_else(|| "it has no class.provisioner".into())
    }

    pub(super) fn installs(&self) -> bool {
        !self.objects.is_empty()
    }

    /// `given` has the values that do not come from the profile.
    pub(super) fn render(&self, driver: &Driver, given: &[(&str, &str)]) -> Result<Vec<Part>, String> {
        let mut values: BTreeMap<&str, &str> =
            self.options.iter().map(|(name, setting)| (&**name, &*setting.default)).collect();
        for (name, value) in &driver.options {
            let known = || Vec::from_iter(self.options.keys().cloned()).join(", ");
            let setting =
                self.options.get(name).ok_or_else(|| format!("the bundle has no option {name}, only [{}]", known()))?;
            if setting.positive_integer && value.parse::<std::num::NonZeroU32>().is_err() {
                return Err(format!("option {name} is {value:?}; give a whole number above 0"));
            }
            values.insert(name, value);
        }
        values.extend(given.iter().copied());
        values.extend(
            driver.image_repository.as_deref().map(|prefix| ("IMAGE_REPOSITORY", prefix.trim_end_matches('/'))),
        );
        values.extend(driver.secret_name.as_deref().map(|name| ("SECRET_NAME", name)));
        let part = |mut object: Value| {
            fill(&mut object, &values)?;
            object.pointer("/metadata/name").ok_or("one of the bundle's objects has no name")?;
            object["metadata"]["labels"][BUNDLE_LABEL] = driver.bundle.as_str().into();
            let parsed = match object["kind"].as_str() {
                Some("CSIDriver") => serde_json::from_value(object).map(Part::Driver),
                Some("DaemonSet") => serde_json::from_value(object).map(Part::Nodes),
                Some("Deployment") => serde_json::from_value(object).map(Part::Controller),
                _ => return Err("a bundle may hold only CSIDrivers, DaemonSets and Deployments".into()),
            };
            parsed.map_err(|error| format!("one of the bundle's objects is not valid: {error}"))
        };
        self.objects.iter().cloned().map(part).collect()
    }
}

/// A value becomes part of one string, and is not looked at again.
fn fill(value: &mut Value, values: &BTreeMap<&str, &str>) -> Result<(), String> {
    match value {
        Value::Array(items) => items.iter_mut().try_for_each(|item| fill(item, values)),
        Value::Object(fields) => {
            fields.values_mut().try_for_each(|field| fill(field, values))?;
            // To a program, an empty variable is not an absent one.
            if let Some(Value::Array(variables)) = fields.get_mut("env") {
                variables.retain(|variable| variable["value"] != "");
            }
            Ok(())
        }
        Value::String(text) => {
            let mut pieces = text.split("${");
            let start = pieces.next().unwrap_or_default().to_owned();
            *text = pieces.try_fold(start, |done, piece| {
                let (name, rest) = piece.split_once('}').unwrap_or((piece, ""));
                match (values.get(name), name) {
                    (Some(value), _) => Ok(done + value + rest),
                    (None, "IMAGE_REPOSITORY") => Err("the bundle has images; set driver.imageRepository".to_owned()),
                    (None, _) => Err(format!("the bundle uses ${{{name}}}, which has no value")),
                }
            })?;
            Ok(())
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn render(driver: Value) -> Result<String, String> {
        let bundles =
            Bundles::load(Some(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../charts/mountwright/bundles")))
                .unwrap();
        let driver: Driver = serde_json::from_value(driver).unwrap();
        let parts = bundles.get(&driver.bundle)?.render(&driver, &[("KUBELET_DIR", "/k"), ("SECRET_VERSION", "1")])?;
        let nodes = parts
            .iter()
            .filter_map(|part| if let Part::Nodes(set) = part { Some(json!(set).to_string()) } else { None });
        Ok(nodes.collect())
    }

    #[test]
    fn a_profiles_values_reach_the_objects_as_they_are() {
        let options = json!({"maxVolumesPerNode": "7", "regionId": "\"${SECRET_NAME}"});
        let text = render(
            json!({"bundle": "aliyun-disk", "imageRepository": "r.example/", "secretName": "s", "options": options}),
        )
        .unwrap();
        for part in
            [r#"PERNODE","value":"7""#, r#""value":"\"${SECRET_NAME}""#, "r.example/csi-plugin:", "=/k/csi-plugins/"]
        {
            assert!(text.contains(part), "{part} is not in {text}");
        }
    }

    #[test]
    fn an_option_that_is_left_out_sets_no_variable() {
        let text = render(json!({"bundle": "aliyun-disk", "imageRepository": "r", "secretName": "s"})).unwrap();
        assert!(text.contains("SERVICE_PORT") && !text.contains("REGION_ID") && !text.contains("PERNODE"), "{text}");
    }

    #[test]
    fn what_a_bundle_lacks_is_named() {
        for (driver, why) in [
            (json!({"bundle": "ceph"}), "aliyun-disk, aliyun-nas, nfs"),
            (json!({"bundle": "aliyun-nas", "secretName": "s"}), "set driver.imageRepository"),
            (json!({"bundle": "aliyun-nas", "options": {"maxVolumesPerNode": "1"}}), "no option maxVolumesPerNode"),
            (json!({"bundle": "aliyun-disk", "options": {"maxVolumesPerNode": "0"}}), "above 0"),
        ] {
            let error = render(driver).unwrap_err();
            assert!(error.contains(why), "{error}");
        }
    }
}
