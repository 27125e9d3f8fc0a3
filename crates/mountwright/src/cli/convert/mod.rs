//! `mountwright convert`: the files of replaced tools as Mountwright's manifests. It needs no cluster.

mod rainbond;

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

/// Thousands of manifests. The YAML reader limits depth, nodes and aliases by itself.
const LARGEST_INPUT: u64 = 4 << 20;

#[derive(Debug, Default, PartialEq)]
pub struct Converted {
    objects: Vec<Value>,
    pub warnings: Vec<String>,
}

impl Converted {
    pub fn to_yaml(&self) -> Result<String> {
        let documents = self.objects.iter().map(serde_saphyr::to_string).collect::<Result<Vec<_>, _>>()?;
        Ok(documents.join("---\n"))
    }

    fn add(&mut self, object: Value) -> Result<()> {
        let identity = |object: &Value| [object["kind"].clone(), object["metadata"]["name"].clone()];
        match self.objects.iter().find(|earlier| identity(earlier) == identity(&object)) {
            None => self.objects.push(object),
            Some(earlier) => {
                let [kind, name] = identity(earlier).map(|part| part.as_str().unwrap_or_default().to_owned());
                ensure!(
                    *earlier == object,
                    "an earlier document gives another {kind} {name}, and a cluster can have only one"
                );
            }
        }
        Ok(())
    }
}

/// Secrets go to `namespace`.
pub fn convert(input: impl Read, namespace: &str) -> Result<Converted> {
    let mut bytes = Vec::new();
    input.take(LARGEST_INPUT + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= LARGEST_INPUT, "it has more than {} MiB", LARGEST_INPUT >> 20);
    let text = api::text::decode(&bytes);
    ensure!(
        !text.contains(['\0', char::REPLACEMENT_CHARACTER]),
        "it is not text in UTF-8, or in UTF-16 with a byte order mark"
    );
    let mut converted = Converted::default();
    for (number, document) in (1..).zip(documents(text.trim_start_matches('\u{feff}'))?) {
        convert_document(&document, &format!("document {number}"), namespace, &mut converted)?;
    }
    let skipped: String = converted.warnings.iter().take(3).map(|warning| format!("; {warning}")).collect();
    ensure!(!converted.objects.is_empty(), "it has no RainbondVolume, and no config of local-lvm-provisioner{skipped}");
    Ok(converted)
}

fn documents(text: &str) -> Result<Vec<Value>> {
    // Neither one JSON value after another, as jq prints them, nor a line of `//` is YAML.
    let json: String = text.split_inclusive('\n').filter(|line| !line.trim_start().starts_with("//")).collect();
    if let Ok(values) = serde_json::Deserializer::from_str(&json).into_iter().collect() {
        return Ok(values);
    }
    // A snippet could show a key.
    let options =
        serde_saphyr::options! { with_snippet: false, strict_booleans: true, leading_zero_numbers_as_strings: true };
    serde_saphyr::from_str_multiple_with_options(text, options).context("it cannot be read as YAML or JSON")
}

fn convert_document(document: &Value, position: &str, namespace: &str, converted: &mut Converted) -> Result<()> {
    let kind = document["kind"].as_str().unwrap_or_default();
    if let Some(items) = document.as_array().or(document["items"].as_array().filter(|_| kind.ends_with("List"))) {
        return (1..).zip(items).try_for_each(|(number, item)| {
            convert_document(item, &format!("{position}, item {number}"), namespace, converted)
        });
    }
    let position =
        document["metadata"]["name"].as_str().map_or_else(|| position.into(), |name| format!("{position} ({name})"));
    let is_config =
        document.as_object().is_some_and(|fields| fields.keys().any(|key| key.eq_ignore_ascii_case("nodeVGMap")));
    let translated = match (kind, document["data"]["config.json"].as_str()) {
        ("RainbondVolume", _) => rainbond::translate(document, namespace),
        ("ConfigMap", Some(config)) => local_lvm(config).context("data.config.json"),
        _ if is_config => local_lvm(&document.to_string()),
        _ if document.is_null() => return Ok(()),
        ("", _) => bail!("{position}: it has neither kind nor nodeVGMap"),
        _ => Ok(Converted { objects: Vec::new(), warnings: vec![format!("a {kind} is not converted")] }),
    };
    let Converted { objects, warnings } = translated.with_context(|| position.clone())?;
    converted.warnings.extend(warnings.into_iter().map(|warning| format!("{position}: {warning}")));
    objects.into_iter().try_for_each(|object| converted.add(object)).context(position)
}

fn local_lvm(config: &str) -> Result<Converted> {
    let mut pool = controller::local_lvm_pool(config)?;
    // With this, a controller that replaces the old tool takes the pool as its own.
    pool.metadata.annotations = Some([(controller::LOCAL_LVM_SOURCE.into(), "mountwright convert".into())].into());
    let class = json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "mountwright-lvm"},
        "provisioner": api::names::DRIVER, "parameters": {"pool": pool.metadata.name},
        "volumeBindingMode": "WaitForFirstConsumer", "allowVolumeExpansion": true,
    });
    let warning = "path is not carried over, as new volumes need none. Old volumes and classes need the chart's replace.localLvm.enabled";
    Ok(Converted { objects: vec![json!(pool), class], warnings: vec![warning.into()] })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const CLEAN: &str = "kind: RainbondVolume\nmetadata:\n  name: a\nspec:\n  storageClassParameters:\n    provisioner: p.example\n    \
        parameters: {mode: 0755, thin: no}\n---\nnodeVGMap:\n- {node: n1, path: /data, vgs: [vg]}\n";

    fn read(input: impl AsRef<[u8]>) -> Result<Converted> {
        convert(input.as_ref(), "mountwright")
    }

    #[test]
    fn values_keep_their_spelling_through_yaml_and_back() {
        let printed = documents(&read(CLEAN).unwrap().to_yaml().unwrap()).unwrap();
        assert_eq!(printed[0]["spec"]["class"]["parameters"], json!({"mode": "0755", "thin": "no"}));
        assert_eq!(printed[1]["spec"]["nodes"], json!([{"nodeNames": ["n1"], "lvm": {"volumeGroups": ["vg"]}}]));
        assert_eq!(printed[2]["parameters"]["pool"], printed[1]["metadata"]["name"]);
    }

    #[test]
    fn a_fault_is_placed_and_endless_input_is_refused() {
        let laughs: String = (0..40).map(|n| format!("a{}: &a{} [*a{n}, *a{n}]\n", n + 1, n + 1)).collect();
        for (input, why) in [
            (CLEAN.replace("/data", "data"), "document 2: the path \"data\" of node n1 is relative"),
            (CLEAN.replace("p.example", "[]"), "document 1 (a): spec.storageClassParameters.provisioner"),
            (
                format!("{CLEAN}---\n{}", CLEAN.replace("p.example", "q")),
                "document 3 (a): an earlier document gives another",
            ),
            (r#"{"kind": "List", "items": [{"kind": "Pod"}, 7]}"#.into(), "document 1, item 2: it has neither"),
            ("kind: Pod".into(), "no RainbondVolume"),
            ("a: 1\nb: [}".into(), "line 2"),
            ("[".repeat(100_000), "cannot be read"),
            (format!("a0: &a0 x\n{laughs}"), "cannot be read"),
        ] {
            let error = format!("{:#}", read(input).unwrap_err());
            assert!(error.contains(why), "{error}");
        }
        assert!(convert(std::io::repeat(b' '), "").unwrap_err().to_string().contains("more than 4 MiB"));
    }

    #[test]
    fn fuzz_imports() {
        testkit::fuzz(&[CLEAN.into(), json!(documents(CLEAN).unwrap()[0]).to_string()], |input| {
            let converted = read(input).ok()?;
            assert_eq!(documents(&converted.to_yaml().unwrap()).unwrap().len(), converted.objects.len());
            Some(())
        });
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn a_file_as_people_save_it_reads_like_a_clean_one(
            form in 0..4,
            start in "(# note\n)?(---\n)?",
            newline in " ?( # note)?(\r\n|\n)",
            mark: bool,
            wide: bool,
        ) {
            let values = documents(CLEAN).unwrap();
            let text = match form {
                0 => format!("{start}{}", CLEAN.replace('\n', &newline)),
                1 => format!("{:#}", json!({"kind": "List", "items": values})).replace("  ", "\t"),
                2 => format!("// note\n{}\r\n{:#}", values[0], values[1]),
                _ => format!("{start}{CLEAN}---\n# nothing\n...\n"),
            };
            let text = format!("{}{text}", if mark || wide { "\u{feff}" } else { "" });
            let bytes = if wide { text.encode_utf16().flat_map(u16::to_le_bytes).collect() } else { text.into_bytes() };
            prop_assert_eq!(read(bytes).unwrap().objects, read(CLEAN).unwrap().objects);
        }
    }
}
