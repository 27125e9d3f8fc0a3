//! The wide run: the slow tests, and the stories that depend on the kernel, the container runtime or the version
//! of Kubernetes. Its parts run in turn, and each can run alone.

use anyhow::Result;
use clap::ValueEnum;
use lab::{Architecture, Platform, image};

use crate::test::{self, Program};

/// The tests that have a guest, by program and filter. The engine's others use this machine's kernel.
const ON_A_GUEST: &[(&str, &[&str])] = &[
    ("guest", &["its_kernel", "thin_volume"]),
    ("engine", &["lvm::", "growth::", "formats::", "copies::", "transfers::"]),
    ("lvm", &["healing::", "platform::", "pools::", "shares::", "moves::", "backups::", OPEN_FILES, KILLED_AGENT]),
];
const OPEN_FILES: &str = "open_files::";
const KILLED_AGENT: &str = "snapshots::writers_go_on";
/// The slow stories of plain nodes that also run with the other runtime and the older Kubernetes.
const SLOW_WITH_RUNC: &[&str] = &[
    "a_hundred_kills",
    "fifty_local",
    "twelve_thousand",
    "claims_go_on",
    "a_csi_volume_is_imported",
    "is_rolled_back",
    "writes_go_on_while_the_agent",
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
    /// The tests of the program alone, with its release for arm64 under qemu
    Arm64,
}

/// Runs these parts, or all.
pub fn run(parts: &[Part]) -> Result<()> {
    let programs = test::prepare()?;
    let mut failures = Vec::new();
    for part in if parts.is_empty() { Part::value_variants() } else { parts } {
        let name = part.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
        println!("     Running the part {name}");
        let environment = match part.environment() {
            Ok(environment) => environment,
            Err(error) => {
                failures.push((name, format!("{error:#}")));
                continue;
            }
        };
        for program in &programs {
            for args in part.runs(program) {
                if let Err(error) = program.run(&args, &environment) {
                    failures.push((format!("{} ({name})", program.name), error.to_string()));
                }
            }
        }
    }
    test::conclude(&failures)
}

impl Part {
    /// The test harness's arguments for each run of the program in this part.
    fn runs(self, program: &Program) -> Vec<Vec<&'static str>> {
        let name = program.name.as_str();
        let guest_stories = ON_A_GUEST.iter().find(|(found, _)| *found == name).map(|(_, filters)| *filters);
        match (self, guest_stories) {
            (Self::Slow, _) => vec![vec!["--ignored"]],
            (Self::Linux6_12, Some(stories)) if name == "lvm" => vec![stories.into(), vec!["--ignored", OPEN_FILES]],
            // The other slow ones have their turn on this kernel in their own part.
            (Self::Linux6_12, Some(stories)) => vec![stories.into()],
            (Self::Linux6_1 | Self::LinuxNewest, Some(stories)) => vec![[&["--include-ignored"], stories].concat()],
            // Only with cgroups does the end of the agent's container kill all that it has started.
            (Self::CgroupsV2, Some(stories)) if name == "lvm" => {
                vec![stories.into(), vec!["--ignored", KILLED_AGENT, "a_thick_volume_grows", "a_ledger_stays_whole"]]
            }
            (Self::Runc, _) if name == "cluster" => vec![vec![], [&["--ignored"], SLOW_WITH_RUNC].concat()],
            (Self::Arm64, _) if name == "program" => vec![vec![]],
            _ => vec![],
        }
    }

    /// Builds what the part needs beyond the usual, and returns the variables that make the tests use it.
    fn environment(self) -> Result<Vec<(&'static str, String)>> {
        Ok(match self {
            Self::Slow | Self::Linux6_12 => vec![(Platform::KERNEL, "6.12".into())],
            Self::Linux6_1 => vec![(Platform::KERNEL, "6.1".into())],
            Self::LinuxNewest => vec![(Platform::KERNEL, "newest".into())],
            Self::Runc | Self::CgroupsV2 => {
                vec![(Platform::RUNTIME, "runc".into()), (Platform::KUBERNETES, "1.30".into())]
            }
            Self::Arm64 => {
                image::preloaded_library(Architecture::Arm64)?;
                let program = image::binary_for(Architecture::Arm64)?;
                vec![
                    ("MOUNTWRIGHT_TEST_PROGRAM", program.display().to_string()),
                    ("MOUNTWRIGHT_TEST_EMULATOR", Architecture::Arm64.emulator()?),
                ]
            }
        })
    }
}
