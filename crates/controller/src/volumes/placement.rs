//! Fits volumes into one node's places: all of them, or none. The scheduler checks each claim of a
//! pod alone, so without this a pod could get half its volumes on a node and be stuck there.

use std::cmp::Reverse;

use api::{Bytes, local_volume::Location};

use super::room::Room;

#[derive(Clone, Copy, Debug)]
pub(super) struct Demand<'a> {
    pub(super) pool: &'a str,
    pub(super) size: Bytes,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub(super) enum Misfit {
    #[error("pool {0} has no storage there")]
    NotOffered(String),
    #[error("pool {pool} does not work there: {problem}")]
    Broken { pool: String, problem: String },
    #[error("pool {pool} has {} free there, and {needed} is needed", free.coarse())]
    Full { pool: String, free: Bytes, needed: Bytes },
}

/// Returns a place and a real size for each demand, in order. The largest goes first, to the place with most room.
pub(super) fn fit(demands: &[Demand<'_>], rooms: &[Room]) -> Result<Vec<(Location, Bytes)>, Misfit> {
    let mut left: Vec<(&Room, Bytes)> =
        rooms.iter().filter_map(|room| Some((room, *room.free.as_ref().ok()?))).collect();
    let mut order: Vec<(usize, &Demand<'_>)> = demands.iter().enumerate().collect();
    order.sort_by_key(|(_, demand)| Reverse(demand.size));
    let mut placed = Vec::new();
    for (index, demand) in order {
        let best = left.iter_mut().filter(|(room, _)| room.pool == demand.pool).max_by_key(|(_, free)| *free);
        let Some((room, free)) = best.filter(|(room, free)| *free >= demand.size.round_up(room.unit)) else {
            return Err(explain(demand.pool, demands, rooms));
        };
        let size = demand.size.round_up(room.unit);
        *free = *free - size;
        placed.push((index, (room.location.clone(), size)));
    }
    placed.sort();
    Ok(placed.into_iter().map(|(_, place)| place).collect())
}

fn explain(pool: &str, demands: &[Demand<'_>], rooms: &[Room]) -> Misfit {
    let needed = demands.iter().filter(|demand| demand.pool == pool).map(|demand| demand.size).sum();
    let problem = rooms.iter().filter(|room| room.pool == pool).find_map(|room| room.free.clone().err());
    match (super::room::free_in(rooms, pool).max(), problem) {
        (Some(free), _) => Misfit::Full { pool: pool.into(), free, needed },
        (None, Some(problem)) => Misfit::Broken { pool: pool.into(), problem },
        (None, None) => Misfit::NotOffered(pool.into()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn room(pool: &str, place: usize, free: Result<u64, &str>) -> Room {
        let (location, free) = (Location::Directory(format!("/{place}")), free.map(Bytes::mib).map_err(Into::into));
        Room { pool: pool.into(), location, capacity: Bytes::ZERO, unit: Bytes::MIB, free }
    }

    #[test]
    fn claims_that_fit_one_at_a_time_do_not_fit_together() {
        let (demand, rooms) = (Demand { pool: "p", size: Bytes::mib(60) }, [room("p", 0, Ok(100))]);
        assert!(fit(&[demand], &rooms).is_ok());
        assert_eq!(
            fit(&[demand, demand], &rooms).unwrap_err().to_string(),
            "pool p has 100Mi free there, and 120Mi is needed"
        );
    }

    #[test]
    fn each_volume_takes_whole_extents_in_the_group_with_most_room() {
        let rooms = [room("p", 0, Ok(12)), room("p", 1, Ok(16))].map(|room| Room { unit: Bytes::mib(4), ..room });
        let demand = Demand { pool: "p", size: Bytes::mib(5) };
        let at = |place: &str| (Location::Directory(place.into()), Bytes::mib(8));
        assert_eq!(fit(&[demand; 3], &rooms), Ok(vec![at("/1"), at("/0"), at("/1")]));
        assert!(fit(&[demand; 4], &rooms).is_err());
    }

    #[test]
    fn a_misfit_says_which_kind_it_is() {
        let demand = [Demand { pool: "p", size: Bytes::MIB }];
        assert_eq!(fit(&demand, &[room("other", 0, Ok(9))]), Err(Misfit::NotOffered("p".into())));
        assert_eq!(
            fit(&demand, &[room("p", 0, Err("no disk"))]),
            Err(Misfit::Broken { pool: "p".into(), problem: "no disk".into() })
        );
    }

    proptest! {
        #![proptest_config(lab::seeded())]

        #[test]
        fn no_place_is_overfilled_and_one_that_could_hold_all_is_never_refused(
            places in prop::collection::vec(("a|b", 0..100u64), 0..4),
            wanted in prop::collection::vec(("a|b", 1..50u64), 1..5),
        ) {
            let rooms: Vec<_> = places.iter().enumerate().map(|(index, (pool, free))| room(pool, index, Ok(*free))).collect();
            let demands: Vec<_> = wanted.iter().map(|(pool, size)| Demand { pool, size: Bytes::mib(*size) }).collect();
            match fit(&demands, &rooms) {
                Ok(locations) => for room in &rooms {
                    let here: Vec<_> = demands.iter().zip(&locations).filter(|(_, at)| at.0 == room.location).map(|pair| pair.0).collect();
                    prop_assert!(here.iter().all(|demand| demand.pool == room.pool));
                    prop_assert!(here.iter().map(|demand| demand.size).sum::<Bytes>() <= room.free.clone().unwrap());
                },
                Err(Misfit::Full { free, needed, .. }) => prop_assert!(free < needed),
                Err(Misfit::NotOffered(pool) | Misfit::Broken { pool, .. }) => prop_assert!(rooms.iter().all(|room| room.pool != pool)),
            }
        }
    }
}
