//! The files that follow from the API's types: the chart's CRDs and the API reference.

use std::{fmt::Write, fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use lab::{Cmd, workspace};
use serde_json::Value;

const NOTICE: &str = "Generated from crates/api by `cargo xtask generate`. Do not edit.";

pub fn run(check: bool) -> Result<()> {
    let list: Value = serde_json::from_str(&Cmd::new(lab::image::binary()?).arg("crds").run()?)?;
    let definitions = list["items"].as_array().context("`mountwright crds` printed no list")?;
    let mut files: Vec<(PathBuf, String)> = vec![(workspace::root().join("docs/api.md"), reference(definitions)?)];
    for definition in definitions {
        let path = workspace::chart().join(format!("crds/{}.yaml", text(&definition["spec"]["names"]["plural"])));
        files.push((path, format!("# {NOTICE}\n{}", serde_saphyr::to_string(definition)?)));
    }
    for (path, content) in files {
        if fs::read_to_string(&path).ok().as_ref() != Some(&content) {
            ensure!(!check, "{} is out of date: run `cargo xtask generate`", path.display());
            fs::write(&path, content)?;
            println!("wrote {}", path.display());
        }
    }
    Ok(())
}

/// A string on one line, or nothing.
fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().replace('\n', " ")
}

fn reference(definitions: &[Value]) -> Result<String> {
    let mut page = format!("<!-- {NOTICE} -->\n# API reference\n\nRequired fields are in bold.\n");
    for spec in definitions.iter().map(|definition| &definition["spec"]) {
        let version = &spec["versions"][0];
        let schema = &version["schema"]["openAPIV3Schema"];
        let [kind, group, scope] = [&spec["names"]["kind"], &spec["group"], &spec["scope"]].map(text);
        writeln!(
            page,
            "\n## {kind}\n\n`{group}/{}`, scope {scope}. {}\n",
            text(&version["name"]),
            text(&schema["description"])
        )?;
        writeln!(page, "| Field | Type | Meaning |\n|---|---|---|")?;
        fields(&mut page, "", schema)?;
    }
    Ok(page)
}

fn fields(page: &mut String, prefix: &str, schema: &Value) -> Result<()> {
    for (name, field) in schema["properties"].as_object().into_iter().flatten() {
        let path = format!("{prefix}{name}");
        let meaning = text(&field["description"]);
        ensure!(!meaning.is_empty(), "{path} has no description: give the field a doc comment");
        let required = schema["required"].as_array().is_some_and(|names| names.iter().any(|found| found == name));
        let bold = if required { "**" } else { "" };
        writeln!(page, "| {bold}`{path}`{bold} | {} | {meaning} |", type_of(field))?;
        if familiar(field).is_none() {
            fields(page, &format!("{path}."), field)?;
            if familiar(&field["items"]).is_none() {
                fields(page, &format!("{path}[]."), &field["items"])?;
            }
        }
    }
    Ok(())
}

/// The name of a type that Kubernetes' users know, whose fields need no listing.
fn familiar(schema: &Value) -> Option<&'static str> {
    let marks = [("matchLabels", "label selector"), ("lastTransitionTime", "condition")];
    marks.into_iter().find(|(field, _)| schema["properties"].get(field).is_some()).map(|(_, name)| name)
}

fn type_of(schema: &Value) -> String {
    if let Some(name) = familiar(schema) {
        name.into()
    } else if let Some(values) = schema["enum"].as_array() {
        values.iter().filter_map(Value::as_str).map(|value| format!("`{value}`")).collect::<Vec<_>>().join(", ")
    } else if schema["x-kubernetes-int-or-string"] == true {
        "size".into()
    } else if schema["type"] == "array" {
        format!("list of {}", type_of(&schema["items"]))
    } else {
        text(&schema["type"])
    }
}
