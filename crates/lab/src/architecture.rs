//! The processors that a release is built for. The lab's clusters use only the machine's own. For the other one,
//! Debian's cross compiler links the program, and qemu runs the commands that build the image.

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, Result, ensure};

use crate::{Cmd, tools, workspace};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Architecture {
    Amd64,
    Arm64,
}

impl Architecture {
    pub const ALL: [Self; 2] = [Self::Amd64, Self::Arm64];

    pub fn own() -> Result<Self> {
        tools::architecture()?.parse()
    }

    pub(crate) fn is_own(self) -> bool {
        self.processor() == std::env::consts::ARCH
    }

    /// As Rust, gcc and qemu spell it.
    fn processor(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    pub fn rust_target(self) -> String {
        format!("{}-unknown-linux-gnu", self.processor())
    }

    /// Whether Rust's standard library is installed for it.
    pub fn has_rust_target(self) -> Result<bool> {
        let rustc = Cmd::new("rustc").args(["--print=target-libdir", "--target", &self.rust_target()]);
        Ok(self.is_own() || Path::new(rustc.run()?.trim()).is_dir())
    }

    /// Installs qemu if need be, and returns the name of its program that runs one of ours.
    pub fn emulator(self) -> Result<String> {
        let program = format!("qemu-{}-static", self.processor());
        tools::ensure_program(&program, &["qemu-user-static"])?;
        Ok(program)
    }

    /// Makes sure that the kernel starts this architecture's programs, as building an image needs.
    pub(crate) fn ensure_runnable(self) -> Result<()> {
        if self.is_own() {
            return Ok(());
        }
        self.emulator()?;
        tools::ensure_program("arch-test", &["arch-test"])?;
        ensure!(
            Cmd::new("arch-test").arg(self.to_string()).output()?.status.success(),
            "this machine cannot start programs for {self}, which building that image takes. \
             Register qemu with the kernel: systemctl restart systemd-binfmt"
        );
        Ok(())
    }

    /// `cargo ACTION --release` for this architecture, and the directory where its results go.
    pub(crate) fn cargo(self, action: &str) -> Result<(Cmd, PathBuf)> {
        let dir = workspace::target_dir();
        let cargo = workspace::cargo().args([action, "--release", "--locked", "--target-dir"]).arg(&dir);
        if self.is_own() {
            return Ok((cargo, dir.join("release")));
        }
        let target = self.rust_target();
        ensure!(
            self.has_rust_target()?,
            "Rust has no standard library for {self} here: run `rustup target add {target}`"
        );
        let linker = format!("{}-linux-gnu-gcc", self.processor());
        let compiler = format!("gcc-{}-linux-gnu", self.processor().replace('_', "-"));
        tools::ensure_program(&linker, &[&compiler, &format!("libc6-dev-{self}-cross")])?;
        let cargo = cargo.args(["--target", &target]).arg(format!("--config=target.{target}.linker='{linker}'"));
        Ok((cargo, dir.join(target).join("release")))
    }
}

/// As Debian and image manifests spell it.
impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        })
    }
}

impl FromStr for Architecture {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|known| known.to_string() == name).context("give amd64 or arm64")
    }
}
