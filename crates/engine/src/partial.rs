//! An empty volume that is being created: allocated, then filled, then committed in one step.
//! Only allocation hands out a [`Partial`], and only a `Partial` can be formatted. Filling and committing
//! consume it, so mkfs cannot reach a volume that may hold data. A copy is never a `Partial`: see `copy`.

use host::{
    filesystem::{self, Kind},
    mount::Detached,
    mount_options::MountOptions,
};
use values::{Bytes, Filesystem, NodePool, RootDirectory, VolumeId};

use crate::{
    Error,
    pool::{Allocation, Pool},
    records::Record,
    stack::{Stack, kind_of},
};

/// Storage that no pod has had. [`Pool::find`] does not find it, so it cannot be staged.
pub(crate) struct Partial<'a>(Box<dyn Allocation + 'a>);

/// A partial volume whose content is whole and flushed.
pub(crate) struct Filled<'a>(Box<dyn Allocation + 'a>);

impl<'a> Partial<'a> {
    pub(crate) fn allocate(pool: &'a dyn Pool, id: &VolumeId, size: Bytes, settings: &NodePool) -> Result<Self, Error> {
        pool.allocate(id, size, settings).map(Self)
    }

    /// For a filesystem that is to get someone's files before it is committed, so that it is wiped like a copy.
    pub(crate) fn allocate_for_files(
        pool: &'a dyn Pool,
        id: &VolumeId,
        size: Bytes,
        settings: &NodePool,
    ) -> Result<Self, Error> {
        pool.allocate_copy(id, size, id, None, settings).map(Self)
    }

    /// With a new filesystem, or with zeros for a raw volume. `inodes` is how many its files are known to need.
    pub(crate) fn fill(
        self,
        filesystem: Filesystem,
        root: &RootDirectory,
        inodes: Option<u64>,
    ) -> Result<Filled<'a>, Error> {
        let outcome = match kind_of(filesystem) {
            Some(kind) => self.format(kind, root, inodes),
            None => self.0.ensure_zeros(),
        };
        match outcome {
            Ok(()) => Ok(Filled(self.0)),
            Err(error) => {
                self.0.abandon();
                Err(error)
            }
        }
    }

    fn format(&self, kind: Kind, root: &RootDirectory, inodes: Option<u64>) -> Result<(), Error> {
        // No layer of the stack changes the bytes, so mkfs can write straight to the storage.
        let storage = self.0.open()?;
        #[expect(clippy::disallowed_methods, reason = "this volume is partial")]
        filesystem::format(&storage, kind, self.0.reads_as_zeros(), inodes)?;

        // The mount also proves, before any data depends on it, that this kernel accepts what mkfs made.
        let stack = Stack::on(self.0.attach()?)?;
        let mount = Detached::filesystem(&stack.top().node()?, kind, &MountOptions::default())?;
        Ok(filesystem::prepare_root(&mount, root.uid, root.gid, root.mode)?)
    }
}

impl Filled<'_> {
    /// From here on the volume may hold data, and is never formatted again.
    pub(crate) fn commit(self, record: Record) -> Result<(), Error> {
        self.0.commit(record)
    }
}
