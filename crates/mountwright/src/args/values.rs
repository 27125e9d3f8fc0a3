//! Reading the values of flags.

use std::{
    path::{Component, PathBuf},
    time::Duration,
};

use api::{Explain, Problem, local_volume::Location};

/// Clap prints the flag and the value before this.
#[derive(Debug, thiserror::Error)]
pub enum InvalidValue {
    #[error("write it like 90s, 30m or 24h")]
    Duration,
    #[error("give an absolute path with no ..")]
    Path,
    #[error("give the pool a directory of its own, not /")]
    PoolDirectory,
    #[error("LVM allows only letters, digits and +_.- in a name")]
    LvmName,
}

pub fn duration(text: &str) -> Result<Duration, InvalidValue> {
    let parsed = text.parse::<jiff::SignedDuration>().ok().and_then(|duration| duration.try_into().ok());
    parsed.ok_or(InvalidValue::Duration)
}

pub fn json<T: serde::de::DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text)
}

pub fn network(text: &str) -> Result<String, Problem> {
    api::node_exports::parse_network(text).map_err(|error| error.problem("Invalid"))?;
    Ok(text.into())
}

pub fn absolute(text: &str) -> Result<PathBuf, InvalidValue> {
    let path = PathBuf::from(text);
    let plain = path.is_absolute() && path.components().all(|part| part != Component::ParentDir);
    if plain { Ok(path) } else { Err(InvalidValue::Path) }
}

/// Takes the `unix://` form too, which CSI's tools use.
pub fn socket(text: &str) -> std::io::Result<PathBuf> {
    std::path::absolute(text.strip_prefix("unix://").unwrap_or(text))
}

pub fn pool_directory(text: &str) -> Result<Location, InvalidValue> {
    let path =
        std::path::absolute(text).ok().filter(|path| path.parent().is_some()).ok_or(InvalidValue::PoolDirectory)?;
    Ok(Location::directory(&absolute(&path.to_string_lossy())?.to_string_lossy()))
}

pub fn lvm_name(text: &str) -> Result<String, InvalidValue> {
    if api::storage_pool::is_lvm_name(text) { Ok(text.into()) } else { Err(InvalidValue::LvmName) }
}
