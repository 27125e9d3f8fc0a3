//! What the program says about itself: completions for shells and for kubectl, and the manual's reference.

use std::path::Path;

use clap::{Arg, Command, CommandFactory};
use serde_json::{Value, json};

use crate::args::Cli;

/// kubectl runs a program of this name to complete a plugin's words.
const KUBECTL_COMPLETER: &str = "kubectl_complete-mountwright";

fn root() -> Command {
    let mut root = Cli::command().disable_help_subcommand(true);
    root.build();
    root
}

fn subcommands(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|command| !command.is_hide_set())
}

pub fn completion_script(shell: clap_complete::Shell) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut root(), "mountwright", &mut script);
    script
}

/// If this process runs under the completer's name, prints the candidates and returns true.
pub fn complete_for_kubectl() -> bool {
    let mut words = std::env::args_os().map(|word| word.to_string_lossy().into_owned());
    let called = words.next().is_some_and(|program| Path::new(&program).ends_with(KUBECTL_COMPLETER));
    if called {
        for word in candidates(&Vec::from_iter(words)) {
            println!("{word}");
        }
    }
    called
}

/// What the last of `words` may become.
fn candidates(words: &[String]) -> Vec<String> {
    let root = root();
    let (begun, before) = words.split_last().map_or(("", words), |(last, rest)| (last, rest));
    let command = before.iter().fold(&root, |command, word| command.find_subcommand(word).unwrap_or(command));
    let long = |flag: &Arg| flag.get_long().map(|name| format!("--{name}"));
    let is_last = |flag: &&Arg| {
        [long(flag), flag.get_short().map(|name| format!("-{name}"))]
            .iter()
            .flatten()
            .any(|name| before.last() == Some(name))
    };
    let all: Vec<String> = match command.get_arguments().find(is_last).filter(|flag| flag.get_action().takes_values()) {
        Some(flag) => flag.get_possible_values().iter().map(|value| value.get_name().into()).collect(),
        None if begun.starts_with('-') => {
            command.get_arguments().filter(|flag| !flag.is_hide_set()).filter_map(long).collect()
        }
        None => subcommands(command).map(|command| command.get_name().into()).collect(),
    };
    all.into_iter().filter(|word| word.starts_with(begun)).collect()
}

pub fn reference() -> Value {
    let metrics = controller::metric_descriptions().into_iter();
    let metrics = metrics.map(|metric| json!({"name": metric.name, "labels": metric.labels, "help": metric.help}));
    json!({"command": describe(&root(), None), "metrics": Vec::from_iter(metrics)})
}

fn describe(command: &Command, parent: Option<&Command>) -> Value {
    let is_inherited =
        |arg: &Arg| arg.is_global_set() && parent.is_some_and(|parent| parent.get_arguments().any(|its| its == arg));
    let is_own =
        |arg: &&Arg| !arg.is_hide_set() && !is_inherited(arg) && !["help", "version"].contains(&arg.get_id().as_str());
    let argument = |arg: &Arg| {
        let takes = arg.get_action().takes_values();
        let values =
            Vec::from_iter(arg.get_possible_values().iter().filter(|_| takes).map(|value| value.get_name().to_owned()));
        let default = arg.get_default_values().first().filter(|_| takes).map(|value| value.to_string_lossy());
        let name = arg.get_short().map_or_else(|| arg.to_string(), |short| format!("-{short}, {arg}"));
        json!({"name": name, "help": arg.get_help().map(ToString::to_string), "values": values, "default": default})
    };
    json!({
        "name": command.get_name(),
        "about": command.get_after_help().or(command.get_about()).map(ToString::to_string),
        "arguments": Vec::from_iter(command.get_arguments().filter(is_own).map(argument)),
        "commands": Vec::from_iter(subcommands(command).map(|child| describe(child, Some(command)))),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubectl_gets_commands_flags_and_values() {
        let complete = |line: &str| candidates(&Vec::from_iter(line.split(' ').map(String::from))).join(" ");
        assert_eq!(complete("do"), "doctor");
        assert_eq!(complete("node "), "forget");
        assert_eq!(complete("-n team recover --dr"), "--dry-run");
        assert_eq!(complete("status -o "), "json yaml");
        assert_eq!(complete("kee"), "");
    }
}
