//! Why the engine could not do something. `Display` gives only the cause. Show people [`Error::to_problem`],
//! which has the cure too.

use std::{io::ErrorKind, path::PathBuf, time::Duration};

use host::filesystem::{Fault, Kind};
use values::{Bytes, Explain, Location, Problem, VolumeId, fsck, volume::reason};

use crate::records::{DecodeError, MARKER};

pub(crate) const MAKE_WRITABLE: &str = "see why with `dmesg` on the node, repair the disk if that shows errors, and \
    mount it writable again, as with `mount -o remount,rw`";
const LOOK_AT_DISK: &str = "look for errors of the disk in the node's kernel log";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{location} has room for {}, not for {}", free.coarse(), size.round_up(Bytes::MIB))]
    NoSpace { location: Location, size: Bytes, free: Bytes },
    #[error("{0} has lost its marker {MARKER}, so its disk is probably not mounted")]
    Unmarked(Location),
    #[error("{file} in {location} cannot be used: {cause}")]
    Unreadable { location: Location, file: String, cause: DecodeError },
    #[error("the volume is not in {0}, and is never made again")]
    Missing(Location),
    #[error("the volume should have {size} but has {found}")]
    Truncated { size: Bytes, found: Bytes },
    #[error("the volume's image holds another volume: {0}")]
    Replaced(Mismatch),
    #[error("the volume's filesystem {damage}")]
    Damaged { id: VolumeId, damage: Damage },
    #[error("the volume is still attached to {}", device.display())]
    InUse { device: PathBuf },
    #[error(transparent)]
    Unusable(#[from] Refusal),
    #[error("the volume is in {0}")]
    Elsewhere(Location),
    /// Not a failure: the work comes in slices, and the caller calls again for the next one.
    #[error("{work}, {percent}% done")]
    Unfinished { work: &'static str, percent: u64 },
    /// Not a failure either: the caller calls again in a moment.
    #[error("waiting for another copy to end")]
    AwaitsCopy,
    #[error(transparent)]
    Copy(#[from] CopyFailure),
    #[error("something else is mounted at {}", .0.display())]
    Occupied(PathBuf),
    #[error("{} does not exist", .0.display())]
    NothingAt(PathBuf),
    #[error("an earlier operation has not finished")]
    Busy,
    #[error(transparent)]
    Host(#[from] host::Error),
}

#[derive(Debug, thiserror::Error)]
pub enum Mismatch {
    #[error("its filesystem has the UUID {found}, and its record {recorded}")]
    Uuid { found: String, recorded: String },
    #[error("its record is that of {0}")]
    Id(String),
}

/// Its `Display` follows the words "the filesystem".
#[derive(Debug, thiserror::Error)]
pub enum Damage {
    #[error("has no superblock")]
    NoSuperblock,
    #[error(transparent)]
    Fault(Fault),
    #[error("does not mount: {0}")]
    Unmountable(host::Error),
    #[error("did not grow: {0}")]
    GrowthFailed(host::Error),
}

/// Why a snapshot or a volume could not be filled.
#[derive(Debug, thiserror::Error)]
pub enum CopyFailure {
    #[error("what is to be copied is not in {0}")]
    NoSource(Location),
    #[error("the snapshot is not in {0}")]
    NoSnapshot(Location),
    #[error("the snapshot's record is missing or damaged")]
    NoRecord,
    #[error("the volume is a raw block volume in use, and nothing can hold it at one instant")]
    RawInUse { restage_helps: bool },
    #[error("the volume's writers would have to wait for more than {limit:?} while {} is copied", used.coarse())]
    TooLong { used: Bytes, limit: Duration, restage_helps: bool },
    #[error("another program has frozen the volume's filesystem")]
    FrozenByAnother,
    #[error("another program thawed the volume's filesystem while it was copied")]
    ThawedByAnother,
    #[error("nothing would thaw the volume if the agent were killed during the freeze: {0}")]
    NoGuard(host::Error),
    #[error("the volume's old contents were lost before they were copied, by a reboot or by too many writes")]
    ViewLost,
    #[error("the copy was given up, because the volume's old contents were lost {0} times before they were copied")]
    ViewsLost(u32),
    #[error("the snapshot's data does not match the checksum in its record")]
    Corrupt,
    #[error("the source {}, and a copy keeps its mode", if *is_raw { "is a raw block volume" } else { "has a filesystem" })]
    OtherMode { is_raw: bool },
    #[error("the source has {source_size}, and a copy cannot be smaller")]
    TooSmall { source_size: Bytes },
    #[error("the source has sectors of {own} bytes, and this pool's disks of {found}")]
    OtherSectors { own: u32, found: u32 },
    #[error("the copy's filesystem did not grow: {0}")]
    CannotGrow(String),
    #[error("the copy was given up, because each step failed: {0}")]
    Stalled(Box<Error>),
    #[error("the source cannot be reached: {}", describe_silence(.0))]
    Disconnected(std::io::Error),
    /// In the words of the source's agent.
    #[error("the source cannot be read: {}", .0.cause)]
    AtTheSource(Problem),
    #[error("the disk has not kept what was written to it")]
    NotKept,
    #[error("the copy differs from its source, and starts again")]
    Differs,
    #[error("an empty volume has been made in place of the copy")]
    NotACopy,
    /// These two have rsync's own words.
    #[error("the files do not fit into a volume of {size}: {words}")]
    DoesNotFit { size: Bytes, words: String },
    #[error("not every file could be copied: {0}")]
    LeftOut(String),
    #[error("the files still change, although the claim's pods have stopped")]
    KeepsChanging,
    #[error("the volume's filesystem has failed or does not mount, so its files cannot be read as they were")]
    Unsound(VolumeId),
}

fn describe_silence(error: &std::io::Error) -> String {
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => "nothing serves it here yet".into(),
        ErrorKind::WouldBlock | ErrorKind::TimedOut => "it does not answer".into(),
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe | ErrorKind::UnexpectedEof => {
            "the connection has ended".into()
        }
        _ => error.to_string(),
    }
}

impl CopyFailure {
    /// Whether another attempt would end the same, at the cost of another pause or another whole copy.
    pub fn is_final(&self) -> bool {
        use CopyFailure::*;
        matches!(
            self,
            TooLong { .. }
                | ViewsLost(_)
                | Corrupt
                | OtherMode { .. }
                | TooSmall { .. }
                | OtherSectors { .. }
                | CannotGrow(_)
                | Stalled(_)
                | NotACopy
                | DoesNotFit { .. }
                | LeftOut(_)
                | KeepsChanging
                | Unsound(_)
        )
    }
}

impl Explain for CopyFailure {
    fn cure(&self) -> Option<String> {
        const RESTAGE: &str = "stop all its pods and shares once, and it gets the layer that needs only a short pause";
        const LOAD: &str = "load the kernel module dm_snapshot on the node, and restart the agent and then those pods";
        Some(match self {
            Self::NoSource(_) => "restore it, or copy something else".into(),
            Self::NoSnapshot(_) => "restore it, or delete its VolumeSnapshot".into(),
            Self::NoRecord => "restore the record, as docs/snapshots.md says".into(),
            Self::RawInUse { restage_helps: true } => RESTAGE.into(),
            Self::RawInUse { restage_helps: false } | Self::NoGuard(_) => format!("stop its pods, or {LOAD}"),
            Self::TooLong { restage_helps, .. } => {
                let shorten = if *restage_helps { RESTAGE } else { LOAD };
                format!(
                    "try again while its pods are stopped, or with a class that has a longer maxPause; or {shorten}"
                )
            }
            Self::FrozenByAnother => {
                "thaw it, and drop any hook that runs fsfreeze: Mountwright freezes it itself".into()
            }
            Self::ThawedByAnother => "drop any hook that runs fsfreeze: Mountwright freezes it itself".into(),
            Self::ViewLost => "try again, with more free room in the pool or while less is written".into(),
            Self::ViewsLost(_) => {
                "delete this copy, and make another with more free room in the pool or while less is written".into()
            }
            Self::Corrupt => "use another snapshot, or accept this one as docs/snapshots.md says".into(),
            Self::OtherMode { .. } => "ask for the source's volumeMode".into(),
            Self::TooSmall { source_size } => format!("ask for at least {source_size}"),
            Self::OtherSectors { .. } => "use a file pool, or the source's own".into(),
            Self::CannotGrow(_) => {
                "ask for the source's own size, repair that copy with `mountwright fsck`, and grow it".into()
            }
            Self::Disconnected(_) => {
                "if this lasts, check the source's node, and that pods in Mountwright's namespace \
                                      can reach each other"
                    .into()
            }
            Self::AtTheSource(problem) => return problem.cure.clone(),
            Self::NotKept | Self::Differs => LOOK_AT_DISK.into(),
            Self::NotACopy => "finish the upgrade of the agents, and try again".into(),
            Self::DoesNotFit { .. } => {
                "delete files or raise the capacity of the PersistentVolume, and import it again".into()
            }
            Self::LeftOut(_) => "mend or delete those files, and import the claim again".into(),
            Self::KeepsChanging => "stop whatever else writes there, and import the claim again".into(),
            Self::Unsound(id) => fsck::cure(id),
            Self::Stalled(cause) => {
                let cure = cause.cure().unwrap_or_else(|| LOOK_AT_DISK.into());
                format!("{cure}; then delete this copy, and make another")
            }
        })
    }
}

/// A state of the node in which the engine will not go on.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    /// The pool takes nothing new, for the reason that its inventory gives.
    #[error("{}", .0.cause)]
    PoolClosed(Problem),
    /// For the engine's caller, which has no settings to create or grow the volume with.
    #[error("no pool uses {location} any more")]
    NoPool { location: Location, pool: String },
    #[error("{path} belongs on the disk at {}, which is not mounted", mount_point.display())]
    DiskNotMounted { path: String, mount_point: PathBuf },

    #[error("volume group {group} is not on this node")]
    NoGroup { group: String },
    #[error("volume group {group} is not the one that holds the pool's volumes")]
    AnotherGroup { group: String, note: PathBuf },
    #[error(transparent)]
    Namesakes(host::Error),
    #[error("volume group {group} has no thin pool {thin}")]
    NoThinPool { group: String, thin: String },
    #[error("{path} is not a block device")]
    NotABlockDevice { path: String },
    #[error("{path} is not in volume group {group}, which Mountwright did not make")]
    ForeignGroup { path: String, group: String },
    #[error("{path} is not blank: it bears {}", signatures.join(", "))]
    NotBlank { path: String, signatures: Vec<String> },
    #[error("{} has sectors of {size} bytes, and would change the raw volume's own of {own}", disk.display())]
    LargerSectors { disk: PathBuf, size: u32, own: u32, group: String },
    #[error("{volume} has appeared meanwhile")]
    CommittedMeanwhile { volume: String },
    #[error("{volume} has a snapshot, which would go with it")]
    HasSnapshot { volume: String },
    #[error(
        "LVM cannot grow a thick volume while that is being copied, or has a snapshot that Mountwright did not make"
    )]
    SnapshotPreventsGrowth,
    #[error("the volume {} by {successor}, and takes no new mount", if *is_replaced { "has been replaced" } else { "is being replaced" })]
    Closed { successor: String, is_replaced: bool },
    #[error("that is a snapshot, which is never mounted")]
    IsSnapshot,

    #[error("the volume is still mounted read-only on this node")]
    StillReadOnly,
    #[error(transparent)]
    StillWritten(host::Error),
    #[error("the volume is mounted read-only")]
    ReadOnlyCannotGrow,
    #[error("the agent lacks CAP_SYS_RESOURCE, without which ext4 grows only while it is not mounted")]
    MountedCannotGrow,
    #[error("the agent lacks CAP_SYS_RESOURCE, without which this filesystem grows safely only to {}", most.coarse())]
    CannotGrowInPlace { most: Bytes },
    #[error("the volume mounts, but not with its mount options: {0}")]
    BadOptions(host::Error),
    #[error("the node's kernel lacks {0}")]
    NoDriver(Kind),
    #[error("the volume is mounted")]
    Mounted,
    #[error("a raw volume has no filesystem that Mountwright knows of")]
    NoFilesystem,

    #[error("{path} is a volume of local-lvm-provisioner, which is only mounted and erased")]
    HostPathIsNoPool { path: String },
    #[error("the volume may be in volume group {group}, which is not on this node")]
    HostPathGroupAbsent { group: String },
    #[error("both {one} and {other} could be this volume")]
    HostPathAmbiguous { one: String, other: String, tag: &'static str },
    #[error("the tags of {volume} name another directory than {path}")]
    HostPathMismatch { volume: String, path: String },
    #[error("the filesystem {0}")]
    HostPathFault(Fault),
}

impl Error {
    pub fn copying(done: u64, total: u64) -> Self {
        Self::Unfinished { work: "copying the data", percent: (done * 100).checked_div(total).unwrap_or(0).min(99) }
    }

    /// The cause and the cure, with the reason for a LocalVolume's condition.
    pub fn to_problem(&self) -> Problem {
        self.problem(self.reason())
    }

    pub fn reason(&self) -> &'static str {
        match self {
            Self::NoSpace { .. } => reason::NO_SPACE,
            Self::Host(error) if error.is_out_of_space() => reason::NO_SPACE,
            Self::Host(error) if error.kind() == ErrorKind::ReadOnlyFilesystem => reason::POOL_UNAVAILABLE,
            Self::Unusable(Refusal::Closed { is_replaced: true, .. }) => reason::REPLACED,
            Self::Unusable(Refusal::Closed { .. }) => reason::CLOSED,
            Self::Copy(CopyFailure::Disconnected(_) | CopyFailure::AtTheSource(_)) => reason::SOURCE_UNAVAILABLE,
            Self::Unmarked(_) | Self::Unusable(_) => reason::POOL_UNAVAILABLE,
            Self::Unfinished { .. } | Self::AwaitsCopy => reason::WORKING,
            Self::Copy(failure) if failure.is_final() => reason::GIVEN_UP,
            Self::Missing(_) | Self::Copy(CopyFailure::NoSnapshot(_)) => reason::MISSING,
            Self::InUse { .. } => reason::IN_USE,
            _ => reason::FAILED,
        }
    }
}

impl Explain for Error {
    fn cure(&self) -> Option<String> {
        let cure = match self {
            Self::NoSpace { .. } => "add or free space there, or raise the pool's limits",
            Self::Unmarked(_) => {
                "mount it, or, if that disk is gone for good, create the marker as an empty file to start an empty pool"
            }
            Self::Missing(_) => "restore it, or delete the claim",
            Self::Truncated { .. } => "restore it from a backup",
            Self::Replaced(_) => {
                "put the right image back or, to accept this one, delete the .json file beside it in the pool's directory"
            }
            Self::Damaged { id, .. } => return Some(fsck::cure(id)),
            Self::Host(error) if error.kind() == ErrorKind::ReadOnlyFilesystem => MAKE_WRITABLE,
            Self::InUse { .. } => "stop what uses that device",
            Self::Elsewhere(_) => "let the pool use that too",
            Self::Busy => LOOK_AT_DISK,
            Self::Unreadable { cause, .. } => return cause.cure(),
            Self::Unusable(refusal) => return refusal.cure(),
            Self::Copy(failure) => return failure.cure(),
            Self::Unfinished { .. } | Self::AwaitsCopy | Self::Occupied(_) | Self::NothingAt(_) | Self::Host(_) => {
                return None;
            }
        };
        Some(cure.into())
    }
}

impl Explain for Refusal {
    fn cure(&self) -> Option<String> {
        Some(match self {
            Self::PoolClosed(problem) => return problem.cure.clone(),
            Self::NoPool { pool, .. } => format!("bring pool {pool} back"),
            Self::DiskNotMounted { .. } => "mount it, or take it out of the node's /etc/fstab and mount units".into(),
            Self::NoGroup { .. } => "attach its disks, make it, or correct the pool".into(),
            Self::AnotherGroup { note, .. } => {
                format!(
                    "attach the disks of that one or, if it is gone for good, delete {} on the node",
                    note.display()
                )
            }
            Self::Namesakes(_) => {
                "on the node, run `lvmdevices --adddev DISK` for each disk of the right group, or detach the other"
                    .into()
            }
            Self::NoThinPool { .. } => "make it with lvcreate, or correct the pool".into(),
            Self::NotABlockDevice { .. } => "correct the pool's devices".into(),
            Self::ForeignGroup { .. } => "run vgextend, or drop the pool's devices".into(),
            Self::NotBlank { .. } => "name another disk or, if nothing on it is needed, clear it with wipefs".into(),
            Self::LargerSectors { group, .. } => format!("take that disk out of volume group {group}"),
            Self::HasSnapshot { .. } => "remove that first".into(),
            Self::SnapshotPreventsGrowth => "wait for the copy to end, or remove that snapshot".into(),
            Self::Closed { .. } => "if no move or rollback of its claim is under way, run `mountwright recover`".into(),
            Self::IsSnapshot => "make a claim from it".into(),
            Self::StillReadOnly => "stop all its pods, and start them again".into(),
            Self::StillWritten(_) => "stop the pods and NFS clients that still write to this read-only volume".into(),
            Self::ReadOnlyCannotGrow => "stop its pods, and it can grow".into(),
            Self::MountedCannotGrow => "stop its pods and delete its NFSShares, and it grows at once".into(),
            Self::CannotGrowInPlace { .. } => "ask for no more than that".into(),
            Self::BadOptions(_) => {
                "correct mountOptions with `kubectl edit pv`, and in the storage class for later claims".into()
            }
            Self::NoDriver(kind) => format!("run `modprobe {kind}` on the node, or install that module"),
            Self::Mounted => "stop its pods on every node, and delete its NFSShares".into(),
            Self::NoFilesystem => "check it from a pod that has the device".into(),
            Self::HostPathGroupAbsent { .. } => "attach its disks, or take it out of the ConfigMap".into(),
            Self::HostPathAmbiguous { tag, .. } => format!("take the tag {tag} off the one without its data"),
            Self::HostPathMismatch { .. } => "correct them with lvchange".into(),
            Self::HostPathFault(_) => "stop its pods, and repair it as docs/volumes.md says".into(),
            Self::CommittedMeanwhile { .. } | Self::HostPathIsNoPool { .. } => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrapped_error_keeps_its_cure() {
        let location = Location::VolumeGroup("vg".into());
        let full = Problem::new(reason::POOL_UNAVAILABLE, "it is full").with_cure("enlarge it");
        for (error, message) in [
            (Refusal::PoolClosed(full).into(), "it is full; enlarge it"),
            (
                Error::Unreadable { location, file: "a".into(), cause: DecodeError::LaterFormat(2) },
                "a in volume group vg cannot be used: a later Mountwright wrote it, in format 2; upgrade this one",
            ),
        ] {
            assert_eq!(error.to_problem().to_string(), message);
        }
    }
}
