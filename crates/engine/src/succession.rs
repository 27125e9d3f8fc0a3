//! A volume that is being replaced by another. Its record says so first, so it refuses new mounts even after a
//! reboot with no API server, and `recover` can tell which of the two is current. Its successor is a *standby* until
//! its first use.

use std::{
    collections::HashMap,
    path::Path,
    time::{Duration, SystemTime},
};

use host::block;
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use values::{
    VolumeId,
    transfer::{Step, Succession},
};

use crate::{Engine, Error, Refusal, VolumeSpec, pool::Pool, records::Record, stack::Stack, volumes::current_record};

/// One stretch of time throughout which this process knows a volume to be closed, named by the nanosecond of its start.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Closing(u64);

struct Closed {
    closing: Closing,
    /// Its last user has gone. The last pass of a move waits for that.
    is_unused: bool,
}

/// The volumes that are closed.
#[derive(Default)]
pub(crate) struct Closings {
    volumes: Mutex<HashMap<VolumeId, Closed>>,
    changed: Condvar,
}

impl Closings {
    pub(crate) fn of(&self, id: &VolumeId) -> Option<Closing> {
        self.volumes.lock().get(id).map(|closed| closed.closing)
    }

    pub(crate) fn await_unused(&self, id: &VolumeId, limit: Duration) -> bool {
        let must_wait = |volumes: &mut HashMap<_, Closed>| !volumes.get(id).is_some_and(|closed| closed.is_unused);
        !self.changed.wait_while_for(&mut self.volumes.lock(), must_wait, limit).timed_out()
    }

    /// The caller holds the volume's lock.
    pub(crate) fn note_closed(&self, id: &VolumeId, is_unused: bool) -> Closing {
        let now = || Closing(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64);
        let closing = self.of(id).unwrap_or_else(now);
        self.volumes.lock().insert(id.clone(), Closed { closing, is_unused });
        self.changed.notify_all();
        closing
    }

    pub(crate) fn forget(&self, id: &VolumeId) {
        self.volumes.lock().remove(id);
    }
}

impl Engine {
    /// Closes or reopens the volume as its spec says. Returns whether it is closed, and nothing has it any more.
    pub fn follow_succession(&self, id: &VolumeId, spec: &VolumeSpec) -> Result<bool, Error> {
        let Some(succession) = &spec.succession else { return Ok(false) };
        let _volume = self.volume_locks.lock(id)?;
        let (pool, stored) = match self.existing(id, &spec.location) {
            // A volume that is gone is the best reason to roll its claim back.
            Err(Error::Missing(_)) => return Ok(succession.step.closes()),
            found => found?,
        };
        let record = follow(current_record(&*pool, id, spec, &stored)?, succession);
        // First, because a write that fails may still have opened the volume.
        if record.successor.is_none() {
            self.closings.forget(id);
        }
        if stored.record.as_ref() != Some(&record) {
            pool.write_record(id, &record)?;
        }
        let is_unused = match succession.step {
            Step::Close => !Stack::on(pool.attach(id)?)?.is_in_use()?,
            Step::Replace => true,
            Step::CallOff | Step::Reopen => return Ok(false),
        };
        self.closings.note_closed(id, is_unused);
        Ok(is_unused)
    }
}

/// After etcd is restored, an order can be older than the record. So only `Reopen` undoes a replacement.
fn follow(record: Record, Succession { successor, step }: &Succession) -> Record {
    let is_same = record.successor.as_ref() == Some(successor);
    let (successor, replaced) = match step {
        Step::Reopen if is_same => (None, false),
        _ if record.replaced => return record,
        Step::Close => (Some(successor.clone()), false),
        Step::Replace => (Some(successor.clone()), true),
        Step::CallOff if is_same => (None, false),
        Step::CallOff | Step::Reopen => return record,
    };
    Record { successor, replaced, ..record }.with_format()
}

/// The record of a volume that has been given to its claim. It may hold new data from now on, so it no longer
/// names the creator that could undo it.
pub(crate) fn promoted(record: Record) -> Record {
    if record.standby { Record { standby: false, creator: String::new(), ..record }.with_format() } else { record }
}

pub(crate) fn ensure_open(record: Option<&Record>) -> Result<(), Refusal> {
    let Some(Record { successor: Some(successor), replaced, .. }) = record else { return Ok(()) };
    Err(Refusal::Closed { successor: successor.clone(), is_replaced: *replaced })
}

/// Call it before a mount at `point`. Kubelet asks again for the mounts that running pods have, and those stay.
pub(crate) fn admit_mount(
    pool: &dyn Pool,
    id: &VolumeId,
    record: &mut Option<Record>,
    point: &Path,
) -> Result<(), Error> {
    if let Err(closed) = ensure_open(record.as_ref())
        && block::mounted_at(point)?.is_none()
    {
        return Err(closed.into());
    }
    if let Some(standby) = record.take_if(|record| record.standby) {
        pool.write_record(id, record.insert(promoted(standby)))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use values::Filesystem;

    use super::*;

    #[test]
    fn a_volume_reopens_only_for_its_own_successor_and_a_replaced_one_only_by_force() {
        use Step::*;
        let cases: [(&[(Step, &str)], _); 9] = [
            (&[(Close, "b")], (Some("b"), false, 3)),
            (&[(Close, "b"), (CallOff, "b")], (None, false, 1)),
            (&[(Close, "b"), (CallOff, "c")], (Some("b"), false, 3)),
            (&[(Close, "b"), (Close, "c")], (Some("c"), false, 3)),
            (&[(Replace, "b"), (CallOff, "b")], (Some("b"), true, 3)),
            (&[(Replace, "b"), (Close, "c")], (Some("b"), true, 3)),
            (&[(Replace, "b"), (Close, "b")], (Some("b"), true, 3)),
            (&[(Replace, "b"), (Reopen, "c")], (Some("b"), true, 3)),
            (&[(Replace, "b"), (Reopen, "b")], (None, false, 1)),
        ];
        for (orders, wanted) in cases {
            let open = Record::new(&"a".parse().unwrap(), "p", 1, Filesystem::Ext4);
            let apply = |record, &(step, id): &(Step, &str)| follow(record, &Succession { successor: id.into(), step });
            let record = orders.iter().fold(open, apply);
            assert_eq!((record.successor.as_deref(), record.replaced, record.format), wanted, "{orders:?}");
        }
    }
}
