//! The `mountwright` program: one binary for every process that the chart runs, and the commands for people.

mod args;
mod cli;
mod crash;
mod introspection;

use std::{fs::File, io::Write, path::Path, process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use clap::Parser;
use keeper::tunnel;
use runtime::probes::Probes;
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    args::{Cli, Command, Health, LogFormat, TunnelEnd},
    cli::convert,
};

fn main() -> ExitCode {
    if introspection::complete_for_kubectl() {
        return ExitCode::SUCCESS;
    }
    let cli = Cli::parse();
    let log = tracing_subscriber::fmt().with_max_level(cli.log_level).with_target(false).with_writer(std::io::stderr);
    match cli.log_format {
        LogFormat::Text => log.init(),
        LogFormat::Json => log.json().flatten_event(true).init(),
    }
    if let Some(log) = &cli.crash_log {
        crash::arm(log.clone());
    }
    let is_for_people = matches!(cli.command, Command::Convert { .. } | Command::ForPeople(_));
    run(cli).unwrap_or_else(|error| {
        if is_for_people {
            eprintln!("error: {error:#}");
        } else {
            tracing::error!("{error:#}");
        }
        if is_for_people && cli::could_not_ask(&error) { cli::UNREACHABLE.into() } else { ExitCode::FAILURE }
    })
}

fn run(Cli { access, command, .. }: Cli) -> Result<ExitCode> {
    match command {
        Command::ForPeople(command) => return block_on(cli::run(command, &access)),
        Command::Controller(args) => block_on(async {
            let stop = stop_signal()?;
            let probes = serve(&args.health).await?;
            let config = args.into_config(access.own_namespace())?;
            Ok(controller::run(config, access.connect()?, probes, stop).await?)
        })?,
        Command::Agent(args) => block_on(async {
            let stop = stop_signal()?;
            let probes = serve(&args.health).await?;
            Ok(agent::run(args.into_config(), access.connect()?, probes, stop).await?)
        })?,
        Command::Csi(args) => block_on(async { Ok(args.into_plugin().run(stop_signal()?).await?) })?,
        // A keeper takes signals and reaps children itself.
        Command::Keeper { client, command, credential_process } => {
            keeper::fuse::run(client, command, credential_process)?
        }
        Command::Front { client, point } => {
            front::run(&point.with_file_name(api::helper::FRONT_SOCKET), &point).context(client)?
        }
        Command::NfsKeeper { export, port } => keeper::server::run(export, port)?,
        Command::Tunnel(end) => block_on(tunnel(end))?,
        Command::BackupJob { job, attempt, node_name } => block_on(async {
            let stop = stop_signal()?;
            Ok(backup::run(access.connect()?, &job, attempt, api::NodeName(node_name), stop).await?)
        })?,
        Command::RsyncRelay { socket, .. } => host::rsync::relay(&socket)?,
        Command::ThawGuard { limit_milliseconds } => host::freeze::guard(Duration::from_millis(limit_milliseconds))?,
        Command::CredentialProcess => writeln!(std::io::stdout(), "{}", keeper::credentials::document()?)?,
        Command::Convert { file } => print_converted(&file, &access.own_namespace())?,
        Command::Crds => {
            let list = serde_json::json!({"apiVersion": "v1", "kind": "List", "items": controller::definitions()});
            writeln!(std::io::stdout(), "{list:#}")?;
        }
        Command::Completion { shell } => std::io::stdout().write_all(&introspection::completion_script(shell))?,
        Command::Reference => writeln!(std::io::stdout(), "{}", introspection::reference())?,
    }
    Ok(ExitCode::SUCCESS)
}

/// One thread is plenty for waiting on sockets; whatever blocks gets a thread of its own.
fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // Every job survives being cut short, so there is no need to wait for one on a hung disk.
    runtime.shutdown_background();
    outcome
}

async fn tunnel(end: TunnelEnd) -> Result<()> {
    let carry = async {
        match end {
            TunnelEnd::Send { files: true } => tunnel::send(tunnel::Source::Files).await,
            TunnelEnd::Send { files: false } => tunnel::send(tunnel::Source::Agent).await,
            TunnelEnd::Receive { peer } => tunnel::receive(peer).await,
        }
    };
    tokio::select! {
        () = stop_signal()? => Ok(()),
        outcome = carry => Ok(outcome?),
    }
}

fn print_converted(file: &Path, namespace: &str) -> Result<()> {
    let converted = if file == Path::new("-") {
        convert::convert(std::io::stdin(), namespace).context("standard input")
    } else {
        let opened = File::open(file).map_err(Into::into);
        opened.and_then(|input| convert::convert(input, namespace)).with_context(|| file.display().to_string())
    }?;
    for warning in &converted.warnings {
        eprintln!("warning: {warning}");
    }
    Ok(write!(std::io::stdout(), "{}", converted.to_yaml()?)?)
}

async fn serve(health: &Health) -> Result<Probes> {
    let probes = Probes::default();
    if let Some(address) = health.health_address {
        probes.serve(address).await.with_context(|| format!("cannot serve health probes on {address}"))?;
    }
    Ok(probes)
}

fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping");
    })
}
