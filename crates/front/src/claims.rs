//! Keeps a path from changing while a call uses it. A call claims its node and every directory above that. One that
//! renames or removes a node has that node to itself. Calls in other directories never wait for it.

use std::collections::HashMap;

use parking_lot::{Condvar, Mutex};

use crate::tree::{NodeId, Tree};

#[derive(Default)]
pub(crate) struct Claims {
    table: Mutex<Table>,
    ended: Condvar,
}

#[derive(Default)]
struct Table {
    held: HashMap<u64, Nodes>,
    /// What waits to change a node. New users wait behind it, or it might never get its turn.
    wanted: HashMap<u64, Vec<NodeId>>,
    count: u64,
}

#[derive(Default)]
pub(crate) struct Nodes {
    pub(crate) used: Vec<NodeId>,
    pub(crate) changed: Vec<NodeId>,
}

pub(crate) struct Claim<'a> {
    claims: &'a Claims,
    number: u64,
}

impl Nodes {
    fn touches(&self, nodes: &[NodeId]) -> bool {
        nodes.iter().any(|node| self.used.contains(node) || self.changed.contains(node))
    }
}

impl Claims {
    /// Asks `nodes` again after each wait, because the wait may have been for a rename.
    pub(crate) fn take(&self, tree: &Mutex<Tree>, nodes: impl Fn(&Tree) -> Nodes) -> Claim<'_> {
        let mut table = self.table.lock();
        table.count += 1;
        let number = table.count;
        loop {
            let ours = nodes(&tree.lock());
            let conflicts = table.held.values().any(|held| held.touches(&ours.changed) || ours.touches(&held.changed));
            // Two changes that gave way to each other would wait for ever.
            let gives_way = ours.changed.is_empty() && table.wanted.values().any(|wanted| ours.touches(wanted));
            if !conflicts && !gives_way {
                table.wanted.remove(&number);
                table.held.insert(number, ours);
                return Claim { claims: self, number };
            }
            table.wanted.insert(number, ours.changed);
            self.ended.wait(&mut table);
        }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.claims.table.lock().held.remove(&self.number);
        self.claims.ended.notify_all();
    }
}
