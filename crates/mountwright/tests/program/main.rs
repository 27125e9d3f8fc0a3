//! The real program against a small API server and a small proxy on loopback. These tests need no root or cluster.

mod access;
mod convert;
mod servers;
mod snapshot;
mod tokens;

use std::env;

use lab::Cmd;

/// The program, with only `PATH` and these variables in its environment.
fn mountwright(variables: &[(&str, &str)]) -> Cmd {
    mountwright_within(&[], variables)
}

/// `wrapper` is a command that runs its further arguments. The wide run names another build, and its emulator.
fn mountwright_within(wrapper: &[&str], variables: &[(&str, &str)]) -> Cmd {
    let settings = variables.iter().map(|(name, value)| format!("{name}={value}"));
    let path = format!("PATH={}", env::var("PATH").unwrap());
    let program = env::var_os("MOUNTWRIGHT_TEST_PROGRAM").unwrap_or(env!("CARGO_BIN_EXE_mountwright").into());
    let clean = Cmd::new("env").args(["-i", "HOME=/nonexistent", &path]).args(settings);
    clean.args(wrapper).args(env::var_os("MOUNTWRIGHT_TEST_EMULATOR")).arg(program)
}

#[test]
fn it_prints_its_version_and_its_definitions() {
    let version = mountwright(&[]).arg("--version").run().unwrap();
    assert_eq!(version.trim(), concat!("mountwright ", env!("CARGO_PKG_VERSION")));
    let definitions: serde_json::Value = serde_json::from_str(&mountwright(&[]).arg("crds").run().unwrap()).unwrap();
    assert_eq!(definitions["items"], serde_json::json!(controller::definitions()));
}
