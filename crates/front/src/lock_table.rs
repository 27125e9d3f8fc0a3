//! The locks that pods hold on one file. The client gets only their union, through one descriptor.

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Lock {
    pub(crate) owner: u64,
    /// The handle that it was taken through.
    pub(crate) handle: u64,
    pub(crate) span: Span,
    pub(crate) is_exclusive: bool,
}

/// The first byte and the last.
pub(crate) type Span = (u64, u64);
/// The kernel's OFFSET_MAX, which stands for the end of any file.
pub(crate) const WHOLE_FILE: Span = (0, i64::MAX as u64);

#[derive(Default)]
pub(crate) struct LockTable(Vec<Lock>);

fn overlap(one: Span, other: Span) -> bool {
    one.0 <= other.1 && other.0 <= one.1
}

/// What is left of `span` on either side of `hole`.
fn without(span: Span, hole: Span) -> impl Iterator<Item = Span> {
    let before = (span.0 < hole.0).then(|| (span.0, span.1.min(hole.0 - 1)));
    let after = (span.1 > hole.1).then(|| (span.0.max(hole.1 + 1), span.1));
    before.into_iter().chain(after)
}

impl LockTable {
    pub(crate) fn all(&self) -> &[Lock] {
        &self.0
    }

    pub(crate) fn in_the_way_of(&self, wanted: &Lock) -> Option<Lock> {
        let conflicts = |held: &&Lock| {
            held.owner != wanted.owner && overlap(held.span, wanted.span) && (held.is_exclusive || wanted.is_exclusive)
        };
        self.0.iter().find(conflicts).copied()
    }

    pub(crate) fn set(&mut self, lock: Lock) {
        self.remove(lock.span, |held| held.owner == lock.owner);
        self.0.push(lock);
    }

    /// Takes the span from the chosen locks. Returns the parts that were locked, and are free now.
    pub(crate) fn remove(&mut self, span: Span, is_chosen: impl Fn(&Lock) -> bool) -> Vec<Span> {
        let cut = Vec::from_iter(self.0.extract_if(.., |held| is_chosen(held) && overlap(held.span, span)));
        self.0.extend(cut.iter().flat_map(|lock| without(lock.span, span).map(|span| Lock { span, ..*lock })));
        let freed = cut.iter().map(|lock| (lock.span.0.max(span.0), lock.span.1.min(span.1))).collect();
        self.0
            .iter()
            .fold(freed, |freed: Vec<Span>, held| freed.into_iter().flat_map(|part| without(part, held.span)).collect())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(testkit::seeded())]

        /// The model has, for each owner and byte, whether its lock is exclusive.
        #[test]
        fn conflicts_and_the_clients_union_are_those_of_each_byte(
            steps in prop::collection::vec((0..3usize, 0..8usize, 0..4usize, any::<Option<bool>>()), 0..40),
        ) {
            let mut table = LockTable::default();
            let mut model = [[None; 12]; 3];
            let mut client = [None; 12];
            for (owner, first, more, kind) in steps {
                let bytes = first..=first + more;
                let span = (first as u64, (first + more) as u64);
                if let Some(is_exclusive) = kind {
                    let lock = Lock { owner: owner as u64, handle: 0, span, is_exclusive };
                    let mut others = (0..3).filter(|other| *other != owner).flat_map(|other| &model[other][bytes.clone()]);
                    let conflicts = others.any(|held| held.is_some_and(|held| held || is_exclusive));
                    prop_assert_eq!(table.in_the_way_of(&lock).is_some(), conflicts);
                    if conflicts {
                        continue;
                    }
                    table.set(lock);
                    client[bytes.clone()].fill(kind);
                } else {
                    for (first, last) in table.remove(span, |held| held.owner == owner as u64) {
                        client[first as usize..=last as usize].fill(None);
                    }
                }
                model[owner][bytes].fill(kind);
                let union = Vec::from_iter((0..12).map(|byte| model.iter().filter_map(|held| held[byte]).max()));
                prop_assert_eq!(&union[..], &client[..]);
            }
        }
    }
}
