//! Fits volumes into one node's pools: all of them, or none. The scheduler checks each claim of a
//! pod alone, so without this a pod could get half its volumes on a node and be stuck there.

use std::cmp::Reverse;

use api::{Bytes, Explain, local_volume::Location};

use super::space::{self, Space, Unusable};
use crate::cluster::Outage;

#[derive(Clone, Copy, Debug)]
pub(super) struct Demand<'a> {
    pub(super) pool: &'a str,
    pub(super) size: Bytes,
}

/// Where a volume goes, and its real size there.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Slot {
    pub(super) location: Location,
    pub(super) size: Bytes,
}

/// Why a node cannot take the volumes. Each message follows the node's name.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Obstacle {
    #[error(transparent)]
    Outage(#[from] Outage),
    #[error("{}", Unusable::Unreported)]
    Unreported,
    #[error("pool {0} has no storage there")]
    NoStorage(String),
    #[error("pool {pool} does not work there: {fault}")]
    Faulty { pool: String, fault: Unusable },
    #[error("pool {pool} has {} free there, and {needed} is needed", free.coarse())]
    Full { pool: String, free: Bytes, needed: Bytes },
}

impl Explain for Obstacle {
    fn cure(&self) -> Option<String> {
        match self {
            Self::Outage(outage) => outage.cure(),
            Self::Unreported => Unusable::Unreported.cure(),
            Self::Faulty { fault, .. } => fault.cure(),
            Self::NoStorage(_) | Self::Full { .. } => None,
        }
    }
}

/// Returns a slot for each demand, in order. The largest demand goes first, to the location with most free space.
pub(super) fn fit(demands: &[Demand<'_>], spaces: &[Space]) -> Result<Vec<Slot>, Obstacle> {
    if demands.iter().any(|demand| space::is_unreported(spaces, demand.pool)) {
        return Err(Obstacle::Unreported);
    }
    let mut left = Vec::from_iter(spaces.iter().filter_map(|space| Some((space, *space.free.as_ref().ok()?))));
    let mut by_size = Vec::from_iter(demands.iter().enumerate());
    by_size.sort_by_key(|(_, demand)| Reverse(demand.size));
    let mut slots = Vec::new();
    for (position, demand) in by_size {
        let best = left.iter_mut().filter(|(space, _)| space.pool == demand.pool).max_by_key(|(_, free)| *free);
        let Some((space, free)) = best.filter(|(space, free)| *free >= demand.size.round_up(space.unit)) else {
            return Err(obstacle_in(demand.pool, demands, spaces));
        };
        let size = demand.size.round_up(space.unit);
        *free = *free - size;
        slots.push((position, Slot { location: space.location.clone(), size }));
    }
    slots.sort_by_key(|(position, _)| *position);
    Ok(slots.into_iter().map(|(_, slot)| slot).collect())
}

fn obstacle_in(pool: &str, demands: &[Demand<'_>], spaces: &[Space]) -> Obstacle {
    let needed = demands.iter().filter(|demand| demand.pool == pool).map(|demand| demand.size).sum();
    let fault = spaces.iter().filter(|space| space.pool == pool).find_map(|space| space.free.clone().err());
    match (space::free_in(spaces, pool).max(), fault) {
        (Some(free), _) => Obstacle::Full { pool: pool.into(), free, needed },
        (None, Some(fault)) => Obstacle::Faulty { pool: pool.into(), fault },
        (None, None) => Obstacle::NoStorage(pool.into()),
    }
}

#[cfg(test)]
mod tests {
    use api::Problem;
    use proptest::prelude::*;

    use super::*;

    fn space(pool: &str, number: usize, free: Result<u64, Unusable>) -> Space {
        let location = Location::Directory(format!("/{number}"));
        Space { pool: pool.into(), location, capacity: Bytes::ZERO, unit: Bytes::MIB, free: free.map(Bytes::mib) }
    }

    #[test]
    fn claims_that_fit_one_at_a_time_do_not_fit_together() {
        let demand = Demand { pool: "p", size: Bytes::mib(60) };
        let spaces = [space("p", 0, Ok(100))];
        assert!(fit(&[demand], &spaces).is_ok());
        assert_eq!(
            fit(&[demand, demand], &spaces).unwrap_err().to_string(),
            "pool p has 100Mi free there, and 120Mi is needed"
        );
    }

    #[test]
    fn each_volume_takes_whole_extents_in_the_group_with_most_space() {
        let spaces = [space("p", 0, Ok(12)), space("p", 1, Ok(16))].map(|space| Space { unit: Bytes::mib(4), ..space });
        let demand = Demand { pool: "p", size: Bytes::mib(5) };
        let at = |path: &str| Slot { location: Location::Directory(path.into()), size: Bytes::mib(8) };
        assert_eq!(fit(&[demand; 3], &spaces), Ok(vec![at("/1"), at("/0"), at("/1")]));
        assert!(fit(&[demand; 4], &spaces).is_err());
    }

    #[test]
    fn only_the_claims_own_pool_can_be_an_obstacle() {
        let fault = || Unusable::Faulty(Problem::new("PoolUnavailable", "no disk"));
        for (spaces, obstacle) in [
            (vec![space("other", 0, Ok(9))], Some(Obstacle::NoStorage("p".into()))),
            (vec![space("p", 0, Err(fault()))], Some(Obstacle::Faulty { pool: "p".into(), fault: fault() })),
            (vec![space("p", 0, Err(fault())), space("p", 1, Ok(9))], None),
            (vec![space("p", 0, Err(Unusable::Unreported)), space("p", 1, Ok(9))], Some(Obstacle::Unreported)),
            (vec![space("other", 0, Err(Unusable::Unreported)), space("p", 1, Ok(9))], None),
        ] {
            assert_eq!(fit(&[Demand { pool: "p", size: Bytes::MIB }], &spaces).err(), obstacle, "{spaces:?}");
        }
    }

    proptest! {
        #![proptest_config(testkit::seeded())]

        #[test]
        fn no_location_is_overfilled_and_one_that_could_hold_all_is_never_refused(
            locations in prop::collection::vec(("a|b", 0..100u64), 0..4),
            wanted in prop::collection::vec(("a|b", 1..50u64), 1..5),
        ) {
            let spaces: Vec<_> = locations.iter().enumerate().map(|(number, (pool, free))| space(pool, number, Ok(*free))).collect();
            let demands: Vec<_> = wanted.iter().map(|(pool, size)| Demand { pool, size: Bytes::mib(*size) }).collect();
            match fit(&demands, &spaces) {
                Ok(slots) => for space in &spaces {
                    let here: Vec<_> = demands.iter().zip(&slots).filter(|(_, slot)| slot.location == space.location).map(|pair| pair.0).collect();
                    prop_assert!(here.iter().all(|demand| demand.pool == space.pool));
                    prop_assert!(here.iter().map(|demand| demand.size).sum::<Bytes>() <= space.free.clone().unwrap());
                },
                Err(Obstacle::Full { free, needed, .. }) => prop_assert!(free < needed),
                Err(Obstacle::NoStorage(pool)) => prop_assert!(spaces.iter().all(|space| space.pool != pool)),
                Err(other) => prop_assert!(false, "{other}"),
            }
        }
    }
}
