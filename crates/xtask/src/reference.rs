//! The manual's reference pages, as Markdown.

use std::fmt::Write;

use anyhow::{Result, ensure};
use serde_json::Value;

/// A string on one line, or nothing.
pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().replace('\n', " ")
}

pub fn api(definitions: &[Value]) -> Result<String> {
    let mut page = String::from("# API reference\n\nRequired fields are in bold.\n");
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

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn codes(list: &Value) -> String {
    Vec::from_iter(items(list).map(|item| format!("`{}`", text(item)))).join(", ")
}

pub fn command_line(root: &Value) -> Result<String> {
    let mut page =
        String::from("# Command line reference\n\nThe options of `mountwright` itself go with every command.\n");
    command(&mut page, "", root)?;
    Ok(page)
}

fn command(page: &mut String, parents: &str, described: &Value) -> Result<()> {
    let name = format!("{parents}{}", text(&described["name"]));
    writeln!(page, "\n## {name}\n\n{}.", text(&described["about"]).trim_end_matches('.'))?;
    if items(&described["arguments"]).next().is_some() {
        writeln!(page, "\n| Argument | Meaning |\n|---|---|")?;
    }
    for argument in items(&described["arguments"]) {
        let values = Some(codes(&argument["values"])).filter(|values| !values.is_empty());
        let default = argument["default"].as_str().map(|default| format!("Default: `{default}`"));
        let meaning = argument["help"].as_str().map(String::from).into_iter().chain(values).chain(default);
        writeln!(page, "| `{}` | {} |", text(&argument["name"]), Vec::from_iter(meaning).join(". "))?;
    }
    items(&described["commands"]).try_for_each(|inner| command(page, &format!("{name} "), inner))
}

pub fn metrics(metrics: &Value, alerts: &Value) -> Result<String> {
    let mut page =
        String::from("# Metrics reference\n\n[Monitoring](operations.md#monitoring) says how to collect them. ");
    writeln!(
        page,
        "Those that end in `_total` are counters, and the others gauges.\n\n| Metric | Labels | Meaning |\n|---|---|---|"
    )?;
    for metric in items(metrics) {
        writeln!(page, "| `{}` | {} | {} |", text(&metric["name"]), codes(&metric["labels"]), text(&metric["help"]))?;
    }
    writeln!(page, "\n## Alerts\n\n| Alert | Severity | After | What to do |\n|---|---|---|---|")?;
    for rule in items(&alerts["groups"][0]["rules"]) {
        let cells = [&rule["alert"], &rule["labels"]["severity"], &rule["for"], &rule["annotations"]["description"]];
        writeln!(page, "| {} |", cells.map(text).join(" | "))?;
    }
    Ok(page)
}

/// From values.yaml, where each value is on one line under its comment.
pub fn chart(values: &str) -> Result<String> {
    let mut page = String::from("# Chart reference\n\nHelm refuses a value that is not listed here.\n\n");
    writeln!(page, "| Value | Default | Meaning |\n|---|---|---|")?;
    let (mut path, mut comment): (Vec<&str>, Vec<&str>) = Default::default();
    for line in values.lines() {
        let content = line.trim_start();
        if let Some(words) = content.strip_prefix("# ") {
            comment.push(words);
            continue;
        }
        if let Some((key, default)) = content.split_once(':') {
            path.truncate((line.len() - content.len()) / 2);
            path.push(key);
            if !default.is_empty() {
                ensure!(!comment.is_empty(), "{} has no comment in values.yaml", path.join("."));
                writeln!(
                    page,
                    "| `{}` | `{}` | {} |",
                    path.join("."),
                    default.trim(),
                    comment.join(" ").replace('|', "\\|")
                )?;
            }
        }
        comment.clear();
    }
    Ok(page)
}
