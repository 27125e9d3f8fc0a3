//! Whole stories on a real cluster, with the real image installed by the real chart. The tests share
//! one cluster: each has its own namespace, pool and class, and one that disturbs it runs alone.

mod access;
mod accidents;
mod deletion;
mod placement;
mod pods;
mod processes;
mod refusals;
mod scene;
