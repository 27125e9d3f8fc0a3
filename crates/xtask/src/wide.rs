//! The wide run: the slow tests, and the stories that depend on the kernel, the container runtime or the version
//! of Kubernetes. Its parts run in turn, and each can run alone.

use anyhow::Result;
use clap::ValueEnum;
use lab::Platform;

use crate::test::{self, Program};

/// The tests that have a guest, by program and filter. The engine's others use this machine's kernel.
const ON_A_GUEST: &[(&str, &[&str])] = &[
    ("guest", &["its_kernel", "thin_volume"]),
    ("engine", &["lvm::", "growth::", "formats::"]),
    ("lvm", &["healing::", "platform::", "pools::", "shares::"]),
];

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Part {
    /// Every program's tests that are marked `#[ignore = "wide"]`
    Slow,
    /// The guests' stories on Linux 6.1
    #[value(name = "linux-6.1")]
    Linux6_1,
    /// The guests' stories on Linux 6.12
    #[value(name = "linux-6.12")]
    Linux6_12,
    /// The guests' stories on the newest kernel that Debian has
    LinuxNewest,
    /// The stories of plain nodes, with runc on Kubernetes 1.30
    Runc,
    /// A guest node's stories, with runc and cgroups v2 on Kubernetes 1.30
    CgroupsV2,
}

/// Runs these parts, or all.
pub fn run(parts: &[Part]) -> Result<()> {
    let programs = test::prepare()?;
    let mut failures = Vec::new();
    for part in if parts.is_empty() { Part::value_variants() } else { parts } {
        let name = part.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
        println!("     Running the part {name}");
        for program in &programs {
            let Some(args) = part.arguments(program) else { continue };
            if let Err(error) = program.run(&args, part.environment()) {
                failures.push((format!("{} ({name})", program.name), error.to_string()));
            }
        }
    }
    test::conclude(&failures)
}

impl Part {
    /// For the test harness. `None` if the program has no place in this part.
    fn arguments(self, program: &Program) -> Option<Vec<&'static str>> {
        let guest_stories = ON_A_GUEST.iter().find(|(name, _)| *name == program.name).map(|(_, filters)| *filters);
        match self {
            Self::Slow => Some(vec!["--ignored"]),
            // The slow ones have their turn on this kernel in their own part.
            Self::Linux6_12 => guest_stories.map(Vec::from),
            Self::Linux6_1 | Self::LinuxNewest => Some([&["--include-ignored"], guest_stories?].concat()),
            Self::Runc => (program.name == "cluster").then(Vec::new),
            Self::CgroupsV2 => guest_stories.filter(|_| program.name == "lvm").map(Vec::from),
        }
    }

    fn environment(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Slow | Self::Linux6_12 => &[(Platform::KERNEL, "6.12")],
            Self::Linux6_1 => &[(Platform::KERNEL, "6.1")],
            Self::LinuxNewest => &[(Platform::KERNEL, "newest")],
            Self::Runc | Self::CgroupsV2 => &[(Platform::RUNTIME, "runc"), (Platform::KUBERNETES, "1.30")],
        }
    }
}
