//! Volumes on a disk that no object claims. Their records say enough to give them back to their claims.

pub use values::Orphan;

/// Keeps a StorageNode far below etcd's limit on an object's size.
pub const LISTED_ORPHANS: usize = 500;

/// On a PersistentVolume that `recover` made. The claim that it waits for gets no new volume.
pub const RECOVERED: &str = "mountwright.dev/recovered";
/// On a PersistentVolume: the `order` in its volume's record.
pub const ORDER: &str = "mountwright.dev/order";
/// On a PersistentVolume that `recover` made for a closed volume: the successor that it need wait for no longer.
pub const REOPENS: &str = "mountwright.dev/reopens";
/// On a LocalVolume by which the operator erases an orphan: that orphan's id.
pub const ERASES: &str = "mountwright.dev/erases-orphan";
/// With the value `true`, gives a claim a new volume although an old one has its name.
pub const START_EMPTY: &str = "mountwright.dev/start-empty";
