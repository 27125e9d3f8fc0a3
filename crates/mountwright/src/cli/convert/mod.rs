//! `mountwright convert`: the files of replaced tools as Mountwright's manifests. It needs no cluster.

mod rainbond;

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

/// Thousands of manifests. The YAML reader limits depth, nodes and aliases by itself.
const LARGEST_INPUT: u64 = 4 << 20;
/// Web pages and word processors put these where a space was. YAML takes them for part of a key or a value.
const NO_BREAK_SPACES: [char; 3] = ['\u{a0}', '\u{2007}', '\u{202f}'];
const KINDS: [&str; 4] = ["RainbondVolume", "RainbondCluster", "ConfigMap", "List"];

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

    fn skipped(why: String) -> Self {
        Self { objects: Vec::new(), warnings: vec![why] }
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
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed && !text.contains('\0'), "it is not text in UTF-8, or in UTF-16 with a byte order mark");

    let mut converted = Converted::default();
    if let Some(line) = first_line(&text, |line| line.contains(NO_BREAK_SPACES)) {
        converted.warnings.push(format!("line {line}: this no-break space, and any later one, is read as a space"));
    }
    let mut objects = Vec::new();
    for (number, document) in (1..).zip(documents(&text.replace(NO_BREAK_SPACES, " "))?) {
        unpack_lists(document, format!("document {number}"), &mut objects);
    }
    let has_volumes = objects.iter().any(|(_, object)| object["kind"] == "RainbondVolume");
    for (position, object) in objects {
        let name = object["metadata"]["name"].as_str().filter(|name| !name.is_empty());
        let position = name.map(|name| format!("{position} ({})", name.escape_debug())).unwrap_or(position);
        let translated = translate(&object, has_volumes, namespace).with_context(|| position.clone())?;
        converted.warnings.extend(translated.warnings.into_iter().map(|warning| format!("{position}: {warning}")));
        translated.objects.into_iter().try_for_each(|object| converted.add(object)).context(position)?;
    }
    let skipped: String = converted.warnings.iter().take(3).map(|warning| format!("; {warning}")).collect();
    ensure!(
        !converted.objects.is_empty(),
        "it has no RainbondVolume that is in use, no RainbondCluster, and no config of local-lvm-provisioner{skipped}"
    );
    Ok(converted)
}

fn first_line(text: &str, is_wanted: impl Fn(&str) -> bool) -> Option<usize> {
    text.lines().position(is_wanted).map(|index| index + 1)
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
    serde_saphyr::from_str_multiple_with_options(text, options).with_context(|| {
        match first_line(text, |line| line.starts_with("```")) {
            Some(line) => format!("line {line} is a Markdown fence; keep only what is between the fences"),
            None => "it cannot be read as YAML or JSON".into(),
        }
    })
}

/// Adds each object in the document, with its position.
fn unpack_lists(mut document: Value, position: String, objects: &mut Vec<(String, Value)>) {
    let is_list = document["kind"].as_str().is_some_and(|kind| kind.ends_with("List"));
    if is_list && document["items"].is_array() {
        document = document["items"].take();
    }
    match document {
        Value::Null => {}
        Value::Array(items) => {
            for (number, item) in (1..).zip(items) {
                unpack_lists(item, format!("{position}, item {number}"), objects);
            }
        }
        object => objects.push((position, object)),
    }
}

/// Rainbond's installer makes RainbondVolumes from the RainbondCluster, so where there are both, those are newer.
fn translate(object: &Value, has_volumes: bool, namespace: &str) -> Result<Converted> {
    let kind = object["kind"].as_str().unwrap_or_default();
    let is_config =
        object.as_object().is_some_and(|fields| fields.keys().any(|key| key.eq_ignore_ascii_case("nodeVGMap")));
    match (kind, object["data"]["config.json"].as_str()) {
        ("RainbondVolume", _) => rainbond::volume(object, namespace),
        ("RainbondCluster", _) if !has_volumes => rainbond::cluster(object, namespace),
        ("ConfigMap", Some(config)) => local_lvm(config).context("data.config.json"),
        _ if is_config => local_lvm(&object.to_string()),
        ("", _) if rainbond::is_part_of_a_cluster(object) => rainbond::cluster(object, namespace),
        ("", _) => bail!("it has neither kind nor nodeVGMap"),
        _ => {
            check_spelling(kind)?;
            Ok(Converted::skipped(format!("a {kind} is not converted")))
        }
    }
}

/// Skipping a misspelt object would leave it out of manifests that look complete.
fn check_spelling(kind: &str) -> Result<()> {
    let letters: String = kind.chars().filter(char::is_ascii_alphanumeric).collect();
    if let Some(meant) = KINDS.into_iter().find(|known| known.eq_ignore_ascii_case(&letters)) {
        ensure!(kind == meant, "its kind is {kind:?}; write {meant}");
    }
    ensure!(kind.is_ascii(), "its kind {kind:?} has characters that are not ASCII; type it again");
    Ok(())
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
    fn a_no_break_space_is_read_as_a_space_and_named() {
        for (clean, pasted, line) in [
            ("provisioner: p", "provisioner:\u{a0}p", 6),
            ("    parameters", "\u{a0} \u{a0} parameters", 7),
            ("name: a", "name: a\u{202f}", 3),
            ("- {node", "-\u{a0}{node", 10),
        ] {
            let converted = read(CLEAN.replace(clean, pasted)).unwrap();
            assert_eq!(converted.objects, read(CLEAN).unwrap().objects, "{pasted}");
            assert!(converted.warnings[0].starts_with(&format!("line {line}: this no-break space")), "{pasted}");
        }
    }

    #[test]
    fn a_slip_in_typing_or_pasting_is_named() {
        let kind = |spelt| CLEAN.replace("RainbondVolume", spelt);
        for (input, why) in [
            (kind("RAINBONDVOLUME"), "document 1 (a): its kind is \"RAINBONDVOLUME\"; write RainbondVolume"),
            (kind("RainbondVolume."), "write RainbondVolume"),
            (kind("\u{ff32}ainbondVolume"), "not ASCII"),
            (r#"{"kind": "List ", "items": []}"#.into(), "write List"),
            (format!("```yaml\n{CLEAN}```\n"), "line 1 is a Markdown fence"),
            (CLEAN.replace("  name", "\tname"), "tabs"),
            (CLEAN.replace("name: a", "name: \"**a**\""), "metadata.name may have only"),
            (CLEAN.replace("name: a", "name: \"a\\e[0m\""), "(a\\u{1b}[0m): metadata.name may have only"),
        ] {
            let error = format!("{:#}", read(input).unwrap_err());
            assert!(error.contains(why), "{error}");
        }
        assert!(read(b"kind: \xe9").unwrap_err().to_string().contains("not text in UTF-8"));
    }

    #[test]
    fn a_cluster_counts_only_where_its_volumes_are_absent() {
        let cluster = "kind: RainbondCluster\nspec: {rainbondVolumeSpecRWX: {storageClassName: gluster}}\n";
        assert_eq!(read(cluster).unwrap().objects[0]["spec"], json!({"existingClass": "gluster"}));
        assert_eq!(read(cluster.replace("kind: RainbondCluster\n", "")).unwrap(), read(cluster).unwrap());
        assert_eq!(read(format!("{cluster}---\n{CLEAN}")).unwrap().objects, read(CLEAN).unwrap().objects);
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
