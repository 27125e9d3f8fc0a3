//! The lab's background processes as a program of their own, for tests to name in
//! [`lab::Options::new`]. People use `cargo xtask lab`.

fn main() -> anyhow::Result<()> {
    lab::helper::dispatch();
    anyhow::bail!("the lab starts this program itself; try `cargo xtask lab --help`")
}
