//! What one function does with pointers into the library, as input to `points_to`.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::Address;
use crate::graphs::postorder;
use crate::ir::{Body, Condition, FlagRule, Kind, OpId};
use crate::x86::registers::{ARGUMENTS, Mask, RAX, has};

const DEEPEST: usize = 8;

/// An index into `PointerUses::pointers`.
pub(super) type Pointer = usize;
const FOREIGN: Pointer = 0;

/// One thing that a pointer may be.
#[derive(Clone, Copy)]
pub(super) enum Origin {
    Address(Address),
    /// Any pointer from elsewhere.
    Foreign,
    Loaded(Pointer),
    /// By some bytes, or else to anywhere in the same object.
    Moved(Pointer, Option<i64>),
    /// A `cmov` that puts `new` in the place of `old`, as hardened calls do to reach an inner entry.
    Swapped {
        pointer: Pointer,
        old: Address,
        new: Address,
    },
}

pub(super) struct Store {
    pub address: Pointer,
    pub value: Pointer,
    pub size: u64,
}

#[derive(Default)]
pub(super) struct PointerUses {
    pub pointers: Vec<Vec<Origin>>,
    pub stores: Vec<Store>,
    pub escapes: BTreeSet<Pointer>,
    /// The target of each call whose target is not named.
    pub calls: Vec<(Address, Pointer)>,
    pub returned: BTreeSet<Pointer>,
    pub taken: BTreeSet<Address>,
    /// Addresses that go nowhere but into the target of a call.
    pub only_called: BTreeSet<Address>,
}

impl PointerUses {
    /// `results` are the registers that it may return a pointer in.
    pub fn of(body: &Body, unnamed_calls: &FxHashSet<Address>, results: Mask) -> Self {
        let carries = |&user: &OpId| body[user].bits == 64 && passes_pointer_on(body[user].kind);
        let addresses = body.leaves.iter().copied().filter(|&leaf| body[leaf].named_address().is_some());
        let ours =
            postorder(addresses, |value| body.users(value).iter().copied().filter(carries)).into_iter().collect();
        let uses = Self { pointers: vec![vec![Origin::Foreign]], ..Self::default() };
        let mut reader = Reader { body, ours, known: FxHashMap::default(), uses };
        body.ops().for_each(|op| reader.read(op, unnamed_calls, results));
        let is_only_named = |leaf: OpId| {
            let accesses = |&user: &OpId| {
                matches!(body[user].kind, Kind::Load | Kind::Store | Kind::Call(_)) && body.arg(user, 0) == leaf
            };
            !body.users(leaf).iter().any(accesses)
        };
        let taken =
            body.leaves.iter().filter(|&&leaf| is_only_named(leaf)).filter_map(|&leaf| body[leaf].named_address());
        Self { taken: taken.collect(), only_called: reader.only_called(), ..reader.uses }
    }

    /// Whether a pointer may have been moved by an unknown distance.
    pub fn is_indexed(&self, pointer: Pointer) -> bool {
        self.pointers[pointer].iter().any(|origin| match *origin {
            Origin::Moved(before, distance) => distance.is_none() || self.is_indexed(before),
            _ => false,
        })
    }

    /// The tables and cells, if a pointer is only ever read from those, at any index.
    pub fn tables_of(&self, pointer: Pointer) -> Option<Vec<Address>> {
        let table_of = |origin: &Origin| {
            let Origin::Loaded(entry) = *origin else { return None };
            let start = if let [Origin::Moved(table, None), Origin::Foreign] = self.pointers[entry][..] {
                table
            } else {
                entry
            };
            if let [Origin::Address(table)] = self.pointers[start][..] { Some(table) } else { None }
        };
        self.pointers[pointer].iter().map(table_of).collect()
    }

    /// The addresses that a pointer may simply be.
    pub fn addresses(&self, pointer: Pointer) -> impl Iterator<Item = Address> + '_ {
        self.pointers[pointer]
            .iter()
            .filter_map(|origin| if let Origin::Address(address) = origin { Some(*address) } else { None })
    }
}

fn passes_pointer_on(kind: Kind) -> bool {
    matches!(
        kind,
        Kind::Phi(_) | Kind::Select | Kind::Restored(_) | Kind::Result(_) | Kind::Load | Kind::LoadRange | Kind::Add
    )
}

struct Reader<'a> {
    body: &'a Body,
    /// The values that come from an address in the library.
    ours: FxHashSet<OpId>,
    known: FxHashMap<OpId, Pointer>,
    uses: PointerUses,
}

impl Reader<'_> {
    fn read(&mut self, id: OpId, unnamed_calls: &FxHashSet<Address>, results: Mask) {
        let (body, op) = (self.body, &self.body[id]);
        if let Some(call) = body.call(id) {
            if unnamed_calls.contains(&op.address) && !call.unwinds {
                let target = self.pointer(op.args[0], 0);
                self.uses.calls.push((op.address, target));
            }
            let arguments =
                body.passed(id).filter(|&(register, _)| has(call.private, register) || ARGUMENTS.contains(&register));
            return arguments.for_each(|(_, value)| self.hand_out(value));
        }
        match op.kind {
            Kind::Return => {
                if let Some((_, value)) = body.returned(id).find(|&(register, _)| register == RAX) {
                    let returned = self.pointer(value, 0);
                    self.uses.returned.insert(returned);
                }
                body.returned(id)
                    .filter(|&(register, _)| has(results, register))
                    .for_each(|(_, value)| self.hand_out(value));
            }
            Kind::Store if self.ours.contains(&op.args[0]) => {
                let (address, value) = (self.pointer(op.args[0], 0), self.pointer(op.args[1], 0));
                self.uses.stores.push(Store { address, value, size: (op.bits / 8).into() });
            }
            Kind::Flags(_) | Kind::NewStack => {}
            kind if passes_pointer_on(kind) => {}
            _ => op.args.iter().for_each(|&arg| self.hand_out(arg)),
        }
    }

    fn hand_out(&mut self, value: OpId) {
        if self.ours.contains(&value) {
            let pointer = self.pointer(value, 0);
            self.uses.escapes.insert(pointer);
        }
    }

    fn only_called(&self) -> BTreeSet<Address> {
        let body = self.body;
        let swaps: FxHashSet<OpId> = self.ours.iter().copied().filter(|&op| swap(body, op).is_some()).collect();
        let is_kept = |value: OpId| {
            body.users(value).iter().any(|&user| match body[user].kind {
                Kind::Call(_) => body[user].args[1..].contains(&value),
                kind => !matches!(kind, Kind::Flags(_)) && !swaps.contains(&user),
            })
        };
        if swaps.iter().any(|&op| is_kept(op)) {
            return BTreeSet::new();
        }
        swaps
            .iter()
            .map(|&op| body.arg(op, 1))
            .filter(|&new| !is_kept(new))
            .filter_map(|new| body[new].named_address())
            .collect()
    }

    fn pointer(&mut self, op: OpId, depth: usize) -> Pointer {
        if let Some(&pointer) = self.known.get(&op) {
            return pointer;
        }
        let origins = if let Some((old, new)) = swap(self.body, op) {
            vec![Origin::Swapped { pointer: self.pointer(self.body.arg(op, 2), depth), old, new }]
        } else {
            self.known.insert(op, FOREIGN); // what a cycle finds
            if depth >= DEEPEST {
                return FOREIGN;
            }
            self.body.alternatives(op).into_iter().flat_map(|value| self.origins(value, depth + 1)).collect()
        };
        self.uses.pointers.push(origins);
        self.known.insert(op, self.uses.pointers.len() - 1);
        self.uses.pointers.len() - 1
    }

    fn origins(&mut self, id: OpId, depth: usize) -> Vec<Origin> {
        let (body, op) = (self.body, &self.body[id]);
        match op.kind {
            Kind::Const(_) | Kind::Ones => vec![],
            Kind::Address(address) => vec![Origin::Address(address)],
            Kind::Load if self.ours.contains(&id) => vec![Origin::Loaded(self.pointer(op.args[0], depth))],
            Kind::Add if self.ours.contains(&id) => match body[op.args[1]].constant() {
                Some(distance) if !body[body.source_of(op.args[0])].is_phi() => {
                    vec![Origin::Moved(self.pointer(op.args[0], depth), Some(distance as i64))]
                }
                _ => {
                    let bases: Vec<OpId> = op.args.iter().copied().filter(|arg| self.ours.contains(arg)).collect();
                    let moved = bases.into_iter().map(|base| Origin::Moved(self.pointer(base, depth), None));
                    moved.chain([Origin::Foreign]).collect()
                }
            },
            _ => vec![Origin::Foreign],
        }
    }
}

/// (old, new), if `op` is `if pointer == old { new } else { pointer }`.
fn swap(body: &Body, op: OpId) -> Option<(Address, Address)> {
    let (Kind::Select, 64, &[test, new, pointer]) = (body[op].kind, body[op].bits, &body[op].args[..]) else {
        return None;
    };
    let flags = (body[test].kind == Kind::Condition(Condition::E)).then(|| &body[body.arg(test, 0)])?;
    let compares = flags.kind == Kind::Flags(FlagRule::Sub) && flags.bits == 64 && flags.args[0] == pointer;
    compares.then(|| body[flags.args[1]].named_address().zip(body[new].named_address()))?
}
