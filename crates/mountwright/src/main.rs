//! The `mountwright` program.

use clap::Parser;

/// Storage for Kubernetes on your own machines.
#[derive(Parser)]
#[command(version)]
struct Cli {}

fn main() {
    Cli::parse();
}
