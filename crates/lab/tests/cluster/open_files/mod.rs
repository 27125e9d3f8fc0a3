//! `fuse.openFiles: Keep`: pods get the mount of a front, which keeps their files open while the client is replaced.

mod durability;
mod handles;
mod jobs;
mod losses;
mod pauses;
mod upkeep;
