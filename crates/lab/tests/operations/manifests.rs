//! Every manifest that the project shows its users.

use std::{fs, path::Path};

use lab::{Cmd, workspace};
use serde_json::{Value, json};

use crate::common::Scene;

fn files(dir: &Path, pattern: &str) -> Vec<String> {
    Cmd::new("find").arg(dir).args(["-type", "f", "-name", pattern]).run().unwrap().lines().map(String::from).collect()
}

#[test]
fn every_example_and_every_manifest_in_the_docs_applies() {
    let scene = Scene::alone("manifests");
    let read = |file: &String| fs::read_to_string(file).unwrap();
    let mut manifests =
        Vec::from_iter(files(&workspace::root().join("examples"), "*").into_iter().map(|file| (read(&file), file)));
    let pages = files(&workspace::root().join("docs"), "*.md")
        .into_iter()
        .chain([workspace::root().join("README.md").display().to_string()]);
    for page in pages {
        let text = read(&page);
        manifests.extend(
            text.split("```yaml\n").skip(1).map(|rest| (rest.split("```").next().unwrap().to_owned(), page.clone())),
        );
    }
    assert!(manifests.len() > 25);
    for (text, source) in manifests {
        let run = |program: &str, args: &[&str]| {
            scene
                .command(program)
                .args(args)
                .stdin(text.as_str())
                .run()
                .unwrap_or_else(|error| panic!("{source}: {error:#}"))
        };
        if text.contains("kind: ") {
            run("kubectl", &["apply", "--validate=strict", "-f", "-"]);
            run("kubectl", &["delete", "--now", "-f", "-"]);
        } else {
            run("helm", &["template", &workspace::chart().display().to_string(), "--values=-"]);
        }
    }
    // Today's schemas take what earlier versions have stored.
    let stored = files(&workspace::root().join("formats"), "objects.json");
    assert!(!stored.is_empty());
    for file in stored {
        let mut list: Value = serde_json::from_str(&read(&file)).unwrap();
        for object in list["items"].as_array_mut().unwrap() {
            object["metadata"] = json!({"generateName": "stored-", "namespace": object["metadata"]["namespace"]});
        }
        scene
            .command("kubectl")
            .args(["create", "--dry-run=server", "--validate=strict", "-f", "-"])
            .stdin(list.to_string())
            .run()
            .unwrap();
    }
    // A profile's class outlives it.
    for class in scene.list("storageclasses").unwrap().iter().filter_map(|class| class["metadata"]["name"].as_str()) {
        if !["mountwright", scene.name].contains(&class) {
            scene.run(&format!("delete --ignore-not-found storageclass {class}"));
        }
    }
    scene.clear();
    scene.await_health();
}
