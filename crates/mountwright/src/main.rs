//! The `mountwright` program: one binary for every process that the chart runs.

mod cli;
mod convert;

use std::{fs::File, io::Write, path::Path, process::ExitCode};

use anyhow::{Context, Result};
use clap::Parser;
use runtime::{Client, probes::Readiness};
use tokio::signal::unix::{SignalKind, signal};

use crate::cli::{Cli, Command, Connection};

fn main() -> ExitCode {
    let cli = Cli::parse();
    tracing_subscriber::fmt().with_max_level(cli.log_level).with_target(false).with_writer(std::io::stderr).init();
    let is_for_people = matches!(cli.command, Command::Convert { .. });
    match run(cli.command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if is_for_people => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> Result<()> {
    // A keeper takes signals and reaps children itself.
    let command = match command {
        Command::Keeper { client, command, credential_process } => {
            return Ok(keeper::run(client, command, credential_process)?);
        }
        Command::NfsKeeper { export } => return Ok(keeper::server::run(export)?),
        other => other,
    };
    // One thread is plenty for waiting on sockets; whatever blocks gets a thread of its own.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async {
        let stop = stop_signal()?;
        match command {
            Command::Controller(args) => {
                let (client, readiness) = connect(&args.connection).await?;
                controller::run(args.into_config()?, client, readiness, stop).await?;
            }
            Command::Agent(args) => {
                let (client, readiness) = connect(&args.connection).await?;
                agent::run(args.into_config(), client, readiness, stop).await?;
            }
            Command::Csi(args) => args.into_plugin().run(stop).await?,
            Command::Keeper { .. } | Command::NfsKeeper { .. } => {}
            Command::CredentialProcess => writeln!(std::io::stdout(), "{}", keeper::credentials::document()?)?,
            Command::Convert { file, namespace } => print_converted(&file, &namespace)?,
            Command::Crds => {
                let list = serde_json::json!({"apiVersion": "v1", "kind": "List", "items": api::definitions()});
                writeln!(std::io::stdout(), "{list:#}")?;
            }
        }
        Ok(())
    });
    // Every job survives being cut short, so there is no need to wait for one on a hung disk.
    runtime.shutdown_background();
    outcome
}

fn print_converted(file: &Path, namespace: &str) -> Result<()> {
    let converted = if file == Path::new("-") {
        convert::convert(std::io::stdin(), namespace).context("standard input")
    } else {
        let opened = File::open(file).map_err(Into::into);
        opened.and_then(|input| convert::convert(input, namespace)).with_context(|| file.display().to_string())
    }?;
    converted.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    Ok(write!(std::io::stdout(), "{}", converted.to_yaml()?)?)
}

async fn connect(connection: &Connection) -> Result<(Client, Readiness)> {
    let readiness = Readiness::default();
    if let Some(address) = connection.health_address {
        readiness.serve(address).await.with_context(|| format!("cannot serve health probes on {address}"))?;
    }
    Ok((Client::connect(connection.kubeconfig.as_deref()).await?, readiness))
}

fn stop_signal() -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("stopping");
    })
}
