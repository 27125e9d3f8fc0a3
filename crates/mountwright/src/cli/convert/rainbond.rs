//! A RainbondVolume as a StorageClassProfile. Rainbond took the first of a class's name, a provisioner and
//! a plugin, and wrote each step's result into the field before it. Those results are not the user's wishes.
//! Rainbond's guides show these settings inside a RainbondCluster, from which its installer makes the volumes.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, bail, ensure};
use api::{
    StorageClassProfile,
    storage_class_profile::{BindingMode, ClassSpec, Driver, StorageClassProfileSpec},
};
use serde_json::{Value, json};

use super::Converted;

/// In Rainbond's order of precedence: each plugin's field, its provisioner, and our bundle.
const PLUGINS: [[&str; 3]; 3] = [
    ["aliyunCloudDisk", "diskplugin.csi.alibabacloud.com", "aliyun-disk"],
    ["aliyunNas", "nasplugin.csi.alibabacloud.com", "aliyun-nas"],
    ["nfs", "rainbond.io/nfs", "nfs"],
];

/// Each field of a RainbondCluster, and the name and the label `accessModes` of the volume that is made from it.
const VOLUMES: [[&str; 3]; 2] =
    [["rainbondVolumeSpecRWX", "rainbondvolumerwx", "rwx"], ["rainbondVolumeSpecRWO", "rainbondvolumerwo", "rwo"]];
const SPEC_FIELDS: [&str; 4] = ["storageClassName", "storageClassParameters", "csiPlugin", "imageRepository"];

/// A part of the document, which knows its path. No error quotes a value: it may be a key.
struct Field<'a> {
    value: &'a Value,
    path: String,
}

impl<'a> Field<'a> {
    fn at(&self, name: &str) -> Result<Self> {
        ensure!(self.value.is_object() || self.value.is_null(), "{} must be a mapping", self.path);
        Ok(Self { value: &self.value[name], path: format!("{}.{name}", self.path).trim_start_matches('.').into() })
    }

    /// To Go, an empty string is an absent one.
    fn text(&self) -> Result<Option<String>> {
        match self.value {
            Value::Null => Ok(None),
            Value::String(text) => Ok(Some(text.clone()).filter(|text| !text.is_empty())),
            scalar if scalar.is_boolean() || scalar.is_i64() => Ok(Some(scalar.to_string())),
            _ => bail!("{} must be text; put it in quotes", self.path),
        }
    }

    fn required(&self) -> Result<String> {
        self.text()?.ok_or_else(|| anyhow!("{} is missing", self.path))
    }

    fn names(&self) -> Result<Vec<&'a String>> {
        self.at("").map(|_| self.value.as_object().into_iter().flatten().map(|(name, _)| name).collect())
    }

    fn map(&self) -> Result<BTreeMap<String, String>> {
        self.names()?.into_iter().map(|name| Ok((name.clone(), self.at(name)?.text()?.unwrap_or_default()))).collect()
    }

    fn list(&self) -> Result<Vec<String>> {
        ensure!(self.value.is_array() || self.value.is_null(), "{} must be a list", self.path);
        let items = self.value.as_array().into_iter().flatten().enumerate();
        items.map(|(index, item)| Self { value: item, path: format!("{}[{index}]", self.path) }.required()).collect()
    }

    fn warn_of_others(&self, known: &[&str], warnings: &mut Vec<String>) -> Result<()> {
        let others =
            self.names()?.into_iter().filter(|name| !known.contains(&name.as_str()) && !self.value[name].is_null());
        warnings.extend(others.map(|name| format!("{}.{name} is not carried over", self.path)));
        Ok(())
    }
}

/// What a profile takes from outside a volume's spec.
struct Volume {
    name: String,
    labels: BTreeMap<String, String>,
    /// For a spec that names none.
    image_repository: Option<String>,
}

pub(super) fn volume(document: &Value, namespace: &str) -> Result<Converted> {
    let root = Field { value: document, path: String::new() };
    let metadata = root.at("metadata")?;
    let name = metadata.at("name")?.required()?;
    ensure!(
        name.chars().all(|letter| matches!(letter, 'a'..='z' | '0'..='9' | '-' | '.')),
        "metadata.name may have only a to z, digits, - and ."
    );
    let volume = Volume { name, labels: metadata.at("labels")?.map()?, image_repository: None };
    translate(volume, &root.at("spec")?, namespace)
}

/// The guides also show a cluster with no kind, and its fields with nothing around them.
pub(super) fn is_part_of_a_cluster(document: &Value) -> bool {
    VOLUMES.iter().any(|[field, ..]| document.get("spec").unwrap_or(document).get(field).is_some())
}

pub(super) fn cluster(document: &Value, namespace: &str) -> Result<Converted> {
    let root = Field { value: document, path: String::new() };
    let is_whole = document.get("kind").is_some() || document.get("spec").is_some();
    let cluster = if is_whole { root.at("spec")? } else { root };
    let built_in_server = json!({"csiPlugin": {"nfs": {}}});
    let mut converted = Converted::default();
    for [field, name, mode] in VOLUMES {
        let mut spec = cluster.at(field)?;
        if mode == "rwx" && (spec.value.is_null() || is_unused(&spec)) {
            converted.warnings.push(format!("{} names no storage, so Rainbond ran its own NFS server", spec.path));
            spec.value = &built_in_server;
        }
        if spec.value.is_null() {
            continue;
        }
        let volume = Volume {
            name: name.into(),
            labels: [("accessModes".into(), mode.into())].into(),
            image_repository: cluster.at("rainbondImageRepository")?.text()?,
        };
        let translated = translate(volume, &spec, namespace)?;
        converted.warnings.extend(translated.warnings);
        translated.objects.into_iter().try_for_each(|object| converted.add(object))?;
    }
    Ok(converted)
}

/// The installer stores such a spec for a kind of volume that the user has not set up. One with any
/// other field is a mistake.
fn is_unused(spec: &Field) -> bool {
    fn is_empty(value: &Value) -> bool {
        value.is_null() || *value == "" || *value == json!([]) || *value == json!({})
    }
    let says_nothing = |(name, value): (&String, &Value)| match (name.as_str(), value.as_object()) {
        ("imageRepository" | "storageRequest", _) => true,
        // A plugin with no settings is still a choice.
        ("csiPlugin", Some(plugins)) => plugins.values().all(Value::is_null),
        ("storageClassParameters", Some(parameters)) => parameters.values().all(is_empty),
        (name, _) => SPEC_FIELDS.contains(&name) && is_empty(value),
    };
    spec.value.as_object().is_some_and(|fields| fields.iter().all(says_nothing))
}

fn translate(Volume { name, labels, image_repository }: Volume, spec: &Field, namespace: &str) -> Result<Converted> {
    if is_unused(spec) {
        return Ok(Converted::skipped(format!("{} names no storage, so it is skipped", spec.path)));
    }
    let parameters = spec.at("storageClassParameters")?;
    let plugins = spec.at("csiPlugin")?;
    let mut converted = Converted::default();
    let warnings = &mut converted.warnings;
    spec.warn_of_others(&SPEC_FIELDS, warnings)?;
    parameters.warn_of_others(&["provisioner", "parameters", "mountOptions"], warnings)?;

    let plugin = PLUGINS.into_iter().find(|[field, ..]| plugins.value.get(field).is_some_and(|found| !found.is_null()));
    let provisioner =
        parameters.at("provisioner")?.text()?.filter(|found| plugin.is_none_or(|[_, own, _]| found != own));
    let existing = spec
        .at("storageClassName")?
        .text()?
        .filter(|class| *class != name || (provisioner.is_none() && plugin.is_none()));
    let plugin = plugin.filter(|_| existing.is_none() && provisioner.is_none());
    plugins.warn_of_others(&Vec::from_iter(plugin.map(|[field, ..]| field)), warnings)?;
    // Rainbond's classes bound at once, and kept their volumes.
    let mut class = ClassSpec {
        provisioner,
        parameters: parameters.at("parameters")?.map()?,
        mount_options: parameters.at("mountOptions")?.list()?,
        volume_binding_mode: Some(BindingMode::Immediate),
        ..Default::default()
    };
    let has_settings = !class.parameters.is_empty() || !class.mount_options.is_empty();

    let mut profile = StorageClassProfileSpec::default();
    match plugin {
        _ if existing.is_some() => {
            if has_settings || class.provisioner.is_some() {
                warnings.push(format!("{} is not carried over, as storageClassName comes first", parameters.path));
            }
            profile.existing_class = existing;
        }
        None => {
            ensure!(
                class.provisioner.is_some(),
                "{} has no storageClassName, no provisioner, and no csiPlugin of aliyunCloudDisk, aliyunNas or nfs",
                spec.path
            );
            profile.class = Some(class);
        }
        Some([_, _, bundle @ "nfs"]) => {
            if has_settings {
                warnings.push(format!("{} is not carried over, as it was for another NFS server", parameters.path));
            }
            warnings.push(format!(
                "volumes of Rainbond's NFS server are not moved. If its class {name} exists, delete that"
            ));
            class.parameters.clear();
            class.mount_options.clear();
            profile.class = Some(class);
            profile.driver = Some(Driver { bundle: bundle.into(), ..Default::default() });
        }
        Some([field, _, bundle]) => {
            let plugin = plugins.at(field)?;
            let secret = format!("{bundle}-keys");
            let known =
                ["accessKeyID", "accessKeySecret", if field == "aliyunCloudDisk" { "maxVolumePerNode" } else { "" }];
            plugin.warn_of_others(&known, warnings)?;
            let limit = plugin.at(known[2])?;
            ensure!(
                limit.text()?.is_none_or(|text| text.parse::<std::num::NonZeroU32>().is_ok()),
                "{} must be a whole number above 0",
                limit.path
            );
            let driver = Driver {
                bundle: bundle.into(),
                image_repository: spec.at("imageRepository")?.text()?.or(image_repository),
                secret_name: Some(secret.clone()),
                options: limit.text()?.map(|limit| ("maxVolumesPerNode".into(), limit)).into_iter().collect(),
            };
            if driver.image_repository.is_none() {
                warnings.push(format!("profile {name} cannot be Ready until you set its driver.imageRepository"));
            }
            let id = plugin.at(known[0])?;
            let key = plugin.at(known[1])?;
            // Rainbond's guide leaves both empty, and its driver got them so. One alone is a mistake.
            let keys = if id.text()?.is_none() && key.text()?.is_none() {
                warnings.push(format!(
                    "{} has no access keys, so those in Secret {secret} are empty. Today's driver makes volumes \
                     through Alibaba Cloud's API, even with volumeAs: subpath, so fill them in",
                    plugin.path
                ));
                json!({"ACCESS_KEY_ID": "", "ACCESS_KEY_SECRET": ""})
            } else {
                json!({"ACCESS_KEY_ID": id.required()?, "ACCESS_KEY_SECRET": key.required()?})
            };
            converted.objects.push(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": namespace, "name": secret}, "stringData": keys}));
            warnings.push(format!(
                "enable {bundle} in the chart's profiles.bundles, uninstall Rainbond's driver, and put today's images in imageRepository"
            ));
            profile.class = Some(class);
            profile.driver = Some(driver);
        }
    }
    let mut profile = StorageClassProfile::new(&name, profile);
    profile.metadata.labels = Some(labels).filter(|labels| !labels.is_empty());
    converted.objects.push(json!(profile));
    Ok(converted)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn converted(spec: Value) -> Result<Converted> {
        volume(&json!({"metadata": {"name": "rwx"}, "spec": spec}), "mountwright")
    }

    #[test]
    fn what_rainbond_wrote_back_changes_nothing() {
        let keys = json!({"accessKeyID": "id", "accessKeySecret": "key"});
        for [field, provisioner, bundle] in PLUGINS {
            let mut spec = json!({"csiPlugin": {field: keys}, "imageRepository": "r.example"});
            let clean = converted(spec.clone()).unwrap();
            assert_eq!(clean.objects.last().unwrap()["spec"]["driver"]["bundle"], bundle);
            spec["storageClassParameters"] = json!({"provisioner": provisioner});
            assert_eq!(converted(spec.clone()).unwrap(), clean);
            spec["storageClassName"] = json!("rwx");
            assert_eq!(converted(spec).unwrap(), clean);
        }
    }

    #[test]
    fn the_first_of_the_users_own_wishes_counts_and_the_rest_is_warned_of() {
        let own = json!({"provisioner": "p"});
        let nfs = json!({"nfs": {}});
        let class = json!({"class": {"provisioner": "p", "volumeBindingMode": "Immediate"}});
        for (spec, expected, warnings) in [
            (json!({"storageClassName": "rwx"}), json!({"existingClass": "rwx"}), 0),
            (
                json!({"storageClassName": "gold", "storageClassParameters": own, "csiPlugin": nfs}),
                json!({"existingClass": "gold"}),
                2,
            ),
            (json!({"storageClassName": "rwx", "storageClassParameters": own}), class.clone(), 0),
            (
                json!({"storageClassName": "", "storageClassParameters": own, "csiPlugin": nfs, "storageRequest": 21}),
                class,
                2,
            ),
        ] {
            let found = converted(spec).unwrap();
            assert_eq!(
                (&found.objects[0]["spec"], found.warnings.len()),
                (&expected, warnings),
                "{:?}",
                found.warnings
            );
        }
    }

    #[test]
    fn a_nas_without_keys_gets_an_empty_secret_and_a_warning() {
        let class = json!({"parameters": {"volumeAs": "subpath", "server": "nas.example:/", "archiveOnDelete": true}});
        for plugin in [json!({}), json!({"accessKeyID": "", "accessKeySecret": ""})] {
            let spec =
                json!({"csiPlugin": {"aliyunNas": plugin}, "storageClassParameters": class, "imageRepository": ""});
            let Converted { objects, warnings } = converted(spec).unwrap();
            assert_eq!(objects[0]["stringData"], json!({"ACCESS_KEY_ID": "", "ACCESS_KEY_SECRET": ""}));
            assert_eq!(objects[1]["spec"]["driver"], json!({"bundle": "aliyun-nas", "secretName": "aliyun-nas-keys"}));
            assert_eq!(
                objects[1]["spec"]["class"]["parameters"],
                json!({"volumeAs": "subpath", "server": "nas.example:/", "archiveOnDelete": "true"})
            );
            assert!(warnings[0].contains("driver.imageRepository") && warnings[1].contains("no access keys"));
        }
    }

    #[test]
    fn a_volume_that_names_no_storage_is_skipped_but_a_mistake_is_not() {
        for spec in [
            json!({"csiPlugin": {}, "imageRepository": "r.example", "storageClassParameters": {}}),
            json!({"storageClassName": "", "csiPlugin": {"nfs": null}, "storageClassParameters": {"parameters": {}}}),
        ] {
            assert_eq!(converted(spec).unwrap(), Converted::skipped("spec names no storage, so it is skipped".into()));
        }
        for spec in [
            Value::Null,
            json!({"csiplugin": {"nfs": {}}}),
            json!({"csiPlugin": {}, "storageClassParameters": {"parameters": {"server": "nas.example"}}}),
        ] {
            assert!(converted(spec).unwrap_err().to_string().contains("spec has no storageClassName"));
        }
    }

    #[test]
    fn a_cluster_gives_the_profiles_of_the_volumes_that_the_installer_would_make() {
        let profiles = |spec: Value| {
            let objects = cluster(&json!({"kind": "RainbondCluster", "spec": spec}), "mountwright").unwrap().objects;
            Vec::from_iter(objects.into_iter().filter(|object| object["kind"] == "StorageClassProfile"))
        };
        let both = profiles(json!({
            "rainbondImageRepository": "r.example",
            "rainbondVolumeSpecRWX": {"csiPlugin": {"aliyunNas": {}}},
            "rainbondVolumeSpecRWO": {"storageClassName": "disks"},
        }));
        assert_eq!(both[0]["metadata"], json!({"name": "rainbondvolumerwx", "labels": {"accessModes": "rwx"}}));
        assert_eq!(both[0]["spec"]["driver"]["imageRepository"], "r.example");
        assert_eq!(both[1]["metadata"]["name"], "rainbondvolumerwo");
        assert_eq!(both[1]["spec"], json!({"existingClass": "disks"}));

        let by_default = profiles(json!({"rainbondVolumeSpecRWO": {"csiPlugin": {}}}));
        assert_eq!(by_default.len(), 1);
        assert_eq!(by_default[0]["spec"]["driver"], json!({"bundle": "nfs"}));
    }

    #[test]
    fn a_fault_names_its_field_and_no_value() {
        let disk = |plugin| json!({"imageRepository": "r", "csiPlugin": {"aliyunCloudDisk": plugin}});
        for (spec, why) in [
            (json!({"csiPlugin": {"local_path": {}}}), "no csiPlugin of"),
            (json!({"csiPlugin": "hunter22"}), "spec.csiPlugin must be a mapping"),
            (disk(json!({"accessKeyID": "hunter22"})), "aliyunCloudDisk.accessKeySecret is missing"),
            (disk(json!({"accessKeyID": ["hunter22"]})), "accessKeyID must be text"),
            (disk(json!({"maxVolumePerNode": "many"})), "maxVolumePerNode must be a whole number"),
        ] {
            let error = converted(spec).unwrap_err().to_string();
            assert!(error.contains(why) && !error.contains("hunter22"), "{error}");
        }
    }
}
