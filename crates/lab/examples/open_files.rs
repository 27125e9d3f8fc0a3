//! A logger, and a process that holds files open for a test, as a program that pods run.

fn main() -> anyhow::Result<()> {
    lab::open_files::main(&Vec::from_iter(std::env::args().skip(1)))
}
