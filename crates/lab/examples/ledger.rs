//! The ledger's writer and its judge, as a program that pods and nodes run.

fn main() -> anyhow::Result<()> {
    lab::ledger::main(&Vec::from_iter(std::env::args().skip(1)))
}
