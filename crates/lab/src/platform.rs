//! What the lab runs on: the guests' kernel, the container runtime and the version of Kubernetes.
//! Environment variables choose them, so that any test program or command can run on any of them.

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub enum Kernel {
    /// Debian 12's own.
    Linux6_1,
    #[default]
    Linux6_12,
    /// That of Debian 13's backports, when the cache first got it.
    Newest,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub enum Runtime {
    #[default]
    Crun,
    /// In a guest, it also gives pods their cgroups, of version 2.
    Runc,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub enum Kubernetes {
    /// The oldest that the chart accepts.
    V1_30,
    #[default]
    V1_34,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Platform {
    pub kernel: Kernel,
    pub runtime: Runtime,
    pub kubernetes: Kubernetes,
}

impl Platform {
    pub const KERNEL: &str = "MOUNTWRIGHT_LAB_KERNEL";
    pub const RUNTIME: &str = "MOUNTWRIGHT_LAB_RUNTIME";
    pub const KUBERNETES: &str = "MOUNTWRIGHT_LAB_KUBERNETES";

    pub fn from_environment() -> Result<Self> {
        Ok(Self {
            kernel: chosen(Self::KERNEL, &[Kernel::Linux6_1, Kernel::Linux6_12, Kernel::Newest], Kernel::name)?,
            runtime: chosen(Self::RUNTIME, &[Runtime::Crun, Runtime::Runc], Runtime::name)?,
            kubernetes: chosen(Self::KUBERNETES, &[Kubernetes::V1_30, Kubernetes::V1_34], Kubernetes::name)?,
        })
    }
}

impl Kernel {
    pub fn name(self) -> &'static str {
        match self {
            Self::Linux6_1 => "6.1",
            Self::Linux6_12 => "6.12",
            Self::Newest => "newest",
        }
    }
}

impl Runtime {
    pub fn name(self) -> &'static str {
        match self {
            Self::Crun => "crun",
            Self::Runc => "runc",
        }
    }
}

impl Kubernetes {
    pub fn name(self) -> &'static str {
        match self {
            Self::V1_30 => "1.30",
            Self::V1_34 => "1.34",
        }
    }
}

fn chosen<T: Copy + Default>(variable: &str, choices: &[T], name: fn(T) -> &'static str) -> Result<T> {
    let Some(value) = std::env::var_os(variable) else { return Ok(T::default()) };
    choices.iter().copied().find(|choice| value == name(*choice)).with_context(|| {
        let names = Vec::from_iter(choices.iter().copied().map(name));
        format!("{variable} is {value:?}; set it to one of {}", names.join(", "))
    })
}
