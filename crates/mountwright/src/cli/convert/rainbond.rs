//! A RainbondVolume as a StorageClassProfile. Rainbond took the first of a class's name, a provisioner and
//! a plugin, and wrote each step's result into the field before it. Those results are not the user's wishes.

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

pub(super) fn translate(document: &Value, namespace: &str) -> Result<Converted> {
    let root = Field { value: document, path: String::new() };
    let metadata = root.at("metadata")?;
    let spec = root.at("spec")?;
    let name = metadata.at("name")?.required()?;
    let parameters = spec.at("storageClassParameters")?;
    let plugins = spec.at("csiPlugin")?;
    let mut converted = Converted::default();
    let warnings = &mut converted.warnings;
    spec.warn_of_others(&["storageClassName", "storageClassParameters", "csiPlugin", "imageRepository"], warnings)?;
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
                "spec has no storageClassName, no provisioner, and no csiPlugin of aliyunCloudDisk, aliyunNas or nfs"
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
                image_repository: Some(spec.at("imageRepository")?.required()?),
                secret_name: Some(secret.clone()),
                options: limit.text()?.map(|limit| ("maxVolumesPerNode".into(), limit)).into_iter().collect(),
            };
            let keys = json!({"ACCESS_KEY_ID": plugin.at(known[0])?.required()?, "ACCESS_KEY_SECRET": plugin.at(known[1])?.required()?});
            converted.objects.push(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": namespace, "name": secret}, "stringData": keys}));
            warnings.push(format!(
                "enable {bundle} in the chart's profiles.bundles, uninstall Rainbond's driver, and put today's images in imageRepository"
            ));
            profile.class = Some(class);
            profile.driver = Some(driver);
        }
    }
    let mut profile = StorageClassProfile::new(&name, profile);
    profile.metadata.labels = Some(metadata.at("labels")?.map()?).filter(|labels| !labels.is_empty());
    converted.objects.push(json!(profile));
    Ok(converted)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn converted(spec: Value) -> Result<Converted> {
        translate(&json!({"metadata": {"name": "rwx"}, "spec": spec}), "mountwright")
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
