//! A bundle: a driver's objects with `${NAME}` in their strings, and its class's defaults. It is data,
//! which the chart gives us. Nothing here knows any one driver.

use std::{collections::BTreeMap, path::Path};

use api::{
    Explain,
    storage_class_profile::{ClassSpec, Driver},
};
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment},
    storage::v1::CSIDriver,
};
use serde::Deserialize;
use serde_json::Value;

/// A label on each of a bundle's objects: the bundle's name.
pub(super) const BUNDLE_LABEL: &str = "mountwright.dev/bundle";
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

/// Why a profile's bundle cannot be used at all.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Unavailable {
    #[error("bundle {name} is unknown or not enabled")]
    Unknown { name: String, known: Vec<String> },
    #[error("bundle {name} is not valid: {cause}")]
    Syntax { name: String, cause: String },
    #[error("bundle {0} is not valid: it has no class.provisioner")]
    NoProvisioner(String),
}

impl Explain for Unavailable {
    fn cure(&self) -> Option<String> {
        Some(match self {
            Self::Unknown { known, .. } => {
                format!("add it to the chart's profiles.bundles, or use one of: {}", known.join(", "))
            }
            Self::Syntax { .. } | Self::NoProvisioner(_) => "correct it in the chart".into(),
        })
    }
}

/// Why a bundle's objects cannot be made with a profile's settings.
#[derive(Debug, thiserror::Error)]
pub(super) enum RenderError {
    #[error("the bundle has no option {name}, only [{}]", known.join(", "))]
    UnknownOption { name: String, known: Vec<String> },
    #[error("option {name} is {value:?}")]
    NotPositive { name: String, value: String },
    #[error("the bundle has images")]
    NoImageRepository,
    #[error("the bundle uses ${{{0}}}, which has no value")]
    NoValue(String),
    #[error("one of the bundle's objects has no name")]
    NoName,
    #[error("a bundle may hold only CSIDrivers, DaemonSets and Deployments")]
    OtherKind,
    #[error("one of the bundle's objects is not valid: {0}")]
    InvalidObject(#[from] serde_json::Error),
}

impl Explain for RenderError {
    fn cure(&self) -> Option<String> {
        match self {
            Self::NotPositive { .. } => Some("give a whole number above 0".into()),
            Self::NoImageRepository => Some("set driver.imageRepository".into()),
            _ => None,
        }
    }
}

/// The text of each `NAME.yaml` in the directory, by its name.
pub fn read_bundles(directory: &Path) -> std::io::Result<BTreeMap<String, String>> {
    let mut texts = BTreeMap::new();
    for entry in std::fs::read_dir(directory)? {
        let entry = entry?;
        if let Some(name) = entry.file_name().to_str().and_then(|file| file.strip_suffix(".yaml")) {
            texts.insert(name.into(), std::fs::read_to_string(entry.path())?);
        }
    }
    Ok(texts)
}

/// By name. A bundle that cannot be read fails only its own profiles.
pub(super) struct Bundles(BTreeMap<String, Result<Bundle, Unavailable>>);

impl Bundles {
    /// The built-in `nfs`, and these.
    pub(super) fn parse(texts: &BTreeMap<String, String>) -> Self {
        let all = [("nfs", NFS)].into_iter().chain(texts.iter().map(|(name, text)| (name.as_str(), text.as_str())));
        Self(all.map(|(name, text)| (name.to_owned(), Bundle::parse(name, text))).collect())
    }

    /// If not, the chart gives us no rights to drivers' objects.
    pub(super) fn has_more_than_nfs(&self) -> bool {
        self.0.len() > 1
    }

    pub(super) fn get(&self, name: &str) -> Result<&Bundle, Unavailable> {
        match self.0.get(name) {
            Some(parsed) => parsed.as_ref().map_err(Clone::clone),
            None => Err(Unavailable::Unknown { name: name.into(), known: self.0.keys().cloned().collect() }),
        }
    }
}

impl Bundle {
    fn parse(name: &str, text: &str) -> Result<Self, Unavailable> {
        let bundle: Self = serde_saphyr::from_str(text)
            .map_err(|error| Unavailable::Syntax { name: name.into(), cause: error.to_string() })?;
        if bundle.class.provisioner.is_none() {
            return Err(Unavailable::NoProvisioner(name.into()));
        }
        Ok(bundle)
    }

    /// Whether it brings a driver, and not only a class for ours.
    pub(super) fn has_objects(&self) -> bool {
        !self.objects.is_empty()
    }

    /// `given` has the values that do not come from the profile.
    pub(super) fn render(&self, driver: &Driver, given: &[(&str, &str)]) -> Result<Vec<Part>, RenderError> {
        let mut values: BTreeMap<&str, &str> =
            self.options.iter().map(|(name, setting)| (name.as_str(), setting.default.as_str())).collect();
        for (name, value) in &driver.options {
            let Some(setting) = self.options.get(name) else {
                return Err(RenderError::UnknownOption {
                    name: name.clone(),
                    known: self.options.keys().cloned().collect(),
                });
            };
            if setting.positive_integer && value.parse::<std::num::NonZeroU32>().is_err() {
                return Err(RenderError::NotPositive { name: name.clone(), value: value.clone() });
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
            object.pointer("/metadata/name").ok_or(RenderError::NoName)?;
            object["metadata"]["labels"][BUNDLE_LABEL] = driver.bundle.as_str().into();
            match object["kind"].as_str() {
                Some("CSIDriver") => Ok(Part::Driver(serde_json::from_value(object)?)),
                Some("DaemonSet") => Ok(Part::Nodes(serde_json::from_value(object)?)),
                Some("Deployment") => Ok(Part::Controller(serde_json::from_value(object)?)),
                _ => Err(RenderError::OtherKind),
            }
        };
        self.objects.iter().cloned().map(part).collect()
    }
}

/// Replaces each `${NAME}`. A value becomes part of one string, and is not looked at again.
fn fill(value: &mut Value, values: &BTreeMap<&str, &str>) -> Result<(), RenderError> {
    match value {
        Value::Array(items) => items.iter_mut().try_for_each(|item| fill(item, values))?,
        Value::Object(fields) => {
            fields.values_mut().try_for_each(|field| fill(field, values))?;
            // To a program, an empty variable is not an absent one.
            if let Some(Value::Array(variables)) = fields.get_mut("env") {
                variables.retain(|variable| variable["value"] != "");
            }
        }
        Value::String(text) => {
            let mut pieces = text.split("${");
            let mut filled = pieces.next().unwrap_or_default().to_owned();
            for piece in pieces {
                let (name, rest) = piece.split_once('}').unwrap_or((piece, ""));
                match values.get(name) {
                    Some(value) => filled.extend([*value, rest]),
                    None if name == "IMAGE_REPOSITORY" => return Err(RenderError::NoImageRepository),
                    None => return Err(RenderError::NoValue(name.into())),
                }
            }
            *text = filled;
        }
        _ => {}
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn render(driver: Value) -> Result<String, api::Problem> {
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../charts/mountwright/bundles");
        let bundles = Bundles::parse(&read_bundles(&directory).unwrap());
        let driver: Driver = serde_json::from_value(driver).unwrap();
        let bundle = bundles.get(&driver.bundle).map_err(|error| error.problem(""))?;
        let parts = bundle
            .render(&driver, &[("KUBELET_DIR", "/k"), ("SECRET_VERSION", "1")])
            .map_err(|error| error.problem(""))?;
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
            let error = render(driver).unwrap_err().to_string();
            assert!(error.contains(why), "{error}");
        }
    }
}
