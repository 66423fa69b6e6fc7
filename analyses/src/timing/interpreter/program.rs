//! What is true of a function in every calling context, worked out once: above all, what each value is needed for.

use std::ops::Range;
use std::sync::Arc;

use iced_x86::Mnemonic;
use lifter::ir::{Body, Comparison, Condition, Kind, NodeId, OpId, Operand, Operation, Slot, Variable};
use lifter::x86::registers::{ARGUMENTS, CALLEE_SAVED, Location, Mask, RAX, RDX, RSP, has};
use lifter::{Address, Library};
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::call_sites::{CallSite, named_arguments};
use super::flow::Flow;
use super::reuse::Dependencies;
use crate::timing::domain::arithmetic::Binary;
use crate::timing::domain::comparison::Relation;
use crate::timing::domain::number::mask;
use crate::timing::latency::variable_operands;

const CANARY: u64 = 0x28;
const MOST_CALLS_OF_WRAPPER: usize = 6;

/// Linear forms cost time, so only values that may be an index, a length or a pointer get one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Demand {
    Dead,
    /// Only mixed into other data.
    Data,
    /// Stored, passed on or returned, and so perhaps a length.
    Kept,
    /// It goes into an address or a test.
    Steers,
    /// It is compared, give or take a sum. Even a wide secret gets a symbol, since it may be bounded or cancel.
    Compared,
}

#[derive(Clone, Copy, Debug)]
pub enum Action {
    /// Of up to 64 bits, with the indices of its arguments' words.
    Binary(Binary, u32, u32),
    /// A fixed distance from a stack anchor.
    Place(Slot),
    /// The stack was realigned, or an `alloca` made room.
    Anchor,
    /// A load of the stack protector's value, or of its copy.
    Canary,
    Other,
}

#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub op: OpId,
    pub action: Action,
    pub demand: Demand,
    pub bits: u16,
    /// The index of its first word.
    pub word: u32,
    pub has_variable_latency: bool,
}

/// A comparison as the domain takes it.
#[derive(Clone, Copy)]
pub struct Compared {
    pub left: Operand,
    pub right: Operand,
    pub relation: Relation,
    pub bits: u32,
    /// The condition is set if the relation does not hold.
    pub is_negated: bool,
}

/// Comparisons, each with its outcome.
pub type Tests = SmallVec<[(Compared, bool); 2]>;

impl From<Comparison> for Compared {
    fn from(Comparison { left, relation, right, bits }: Comparison) -> Self {
        use Condition::{A, AE, B, E, G, GE, L, LE, NE};
        let signed = matches!(relation, L | LE | G | GE);
        Self {
            left: Operand::Value(left),
            right,
            bits: bits as u32,
            is_negated: matches!(relation, NE | A | AE | G | GE),
            relation: match relation {
                E | NE => Relation::Equal,
                _ => Relation::Below { signed, gap: matches!(relation, B | AE | L | GE) as u8 },
            },
        }
    }
}

pub struct Program {
    pub body: Arc<Body>,
    pub flow: Flow,
    /// By node, without what is dead.
    pub steps: Vec<Vec<Step>>,
    /// By node: `find_tested_call` and `find_epilogue`.
    pub tested_calls: Vec<Option<usize>>,
    pub epilogues: Vec<Option<usize>>,
    /// By node.
    pub(super) dependencies: Vec<Option<Dependencies>>,
    /// By node, without what is dead.
    pub phis: Vec<Vec<OpId>>,
    /// By loop: defined in it and used after it.
    pub escaping: Vec<Vec<OpId>>,
    /// The registers that it hands back to some caller.
    pub results: Mask,
    /// How many registers they take, if the function is variadic.
    pub named_arguments: Option<usize>,
    pub calls: FxHashMap<OpId, CallSite>,
    demands: Vec<Demand>,
    actions: Vec<Action>,
    comparisons: FxHashMap<OpId, Compared>,
    /// For each result of a `div` or `idiv`: the divisor, and the low and high half of the dividend.
    divisions: FxHashMap<OpId, [OpId; 3]>,
    /// By operation, where its words start. A vector has one for each 64 bits.
    starts: Vec<u32>,
    /// By operation, the rank of the last node that may need it.
    last_uses: Vec<u32>,
}

pub fn binary_of(kind: Kind) -> Option<Binary> {
    Some(match kind {
        Kind::Add => Binary::Add,
        Kind::Sub => Binary::Sub,
        Kind::Mul => Binary::Mul,
        Kind::And => Binary::And,
        Kind::Or => Binary::Or,
        Kind::Xor => Binary::Xor,
        Kind::Shl => Binary::Shl,
        Kind::Shr => Binary::Shr,
        Kind::Sar => Binary::Sar,
        Kind::Rol => Binary::Rol,
        _ => return None,
    })
}

impl Program {
    pub fn new(library: &Library, body: Arc<Body>) -> Self {
        let (convention, count) = (library.convention(body.function.address), body.op_count());
        let comparisons = body.ops().filter_map(|op| Some((op, body.comparison(op)?.into()))).collect();
        let mut program = Self {
            flow: Flow::new(&body),
            steps: vec![],
            dependencies: vec![],
            tested_calls: vec![],
            epilogues: vec![],
            phis: vec![],
            escaping: vec![],
            results: convention.results,
            named_arguments: named_arguments(&body),
            calls: body
                .ops()
                .filter(|&op| body[op].is_call())
                .map(|call| (call, CallSite::new(library, &body, call)))
                .collect(),
            demands: vec![Demand::Dead; count],
            actions: vec![Action::Other; count],
            comparisons,
            divisions: body.ops().filter_map(|op| Some((op, division_operands(&body, op)?))).collect(),
            starts: word_starts(&body),
            last_uses: vec![0; count],
            body,
        };
        program.choose_actions();
        program.find_demands();
        program.find_uses();
        let is_live = |op: &OpId| program.demand(*op) > Demand::Dead;
        let step = |op: OpId| {
            let (action, demand) = (program.actions[op.index()], program.demand(op));
            let has_variable_latency = matches!(program.body[op].kind, Kind::Opaque(opaque) if !variable_operands(opaque.operation, &program.body[op].args).is_empty());
            Step {
                op,
                has_variable_latency,
                action,
                demand,
                bits: program.body[op].bits,
                word: program.word(op) as u32,
            }
        };
        let steps: Vec<Vec<Step>> = program
            .body
            .nodes
            .iter()
            .map(|node| node.ops.iter().copied().filter(is_live).map(step).collect())
            .collect();
        let phis: Vec<Vec<OpId>> =
            program.body.nodes.iter().map(|node| node.phis.iter().copied().filter(is_live).collect()).collect();
        let dependencies = steps.iter().map(|steps| Dependencies::new(&program, steps)).collect();
        let nodes = || program.body.node_ids();
        let tested_calls = nodes().map(|node| program.find_tested_call(node, &steps[node.index()])).collect();
        let epilogues = nodes().map(|node| program.find_epilogue(node, &phis[node.index()])).collect();
        Self { steps, dependencies, tested_calls, epilogues, phis, ..program }
    }

    #[inline]
    pub fn demand(&self, op: OpId) -> Demand {
        self.demands[op.index()]
    }

    pub fn action(&self, op: OpId) -> Action {
        self.actions[op.index()]
    }

    #[inline]
    pub fn word(&self, op: OpId) -> usize {
        self.starts[op.index()] as usize
    }

    #[inline]
    pub fn words(&self, op: OpId) -> Range<usize> {
        self.word(op)..self.starts[op.index() + 1] as usize
    }

    pub fn word_count(&self) -> usize {
        self.starts[self.body.op_count()] as usize
    }

    pub fn is_needed_at(&self, op: OpId, node: NodeId) -> bool {
        self.last_uses[op.index()] as usize >= self.flow.rank(node)
    }

    pub fn comparison(&self, mut condition: OpId) -> Option<&Compared> {
        while self.body[condition].kind == Kind::Low {
            condition = self.body.arg(condition, 0);
        }
        self.comparisons.get(&condition)
    }

    /// What the branch that ends a node compares.
    pub fn branch_comparison(&self, node: NodeId) -> Option<&Compared> {
        let branch = self.body.terminator(node).filter(|&last| self.body[last].kind == Kind::Branch)?;
        self.comparison(self.body.arg(branch, 0))
    }

    /// For a branch on `a & b` or `a | b`, where those are conditions, or on some of a number's bits:
    /// the successor on which more follows, and the comparisons that do, each with whether its relation holds.
    pub fn combined_tests(&self, node: NodeId) -> Option<(usize, Tests)> {
        let (body, whole) = (&*self.body, self.branch_comparison(node)?);
        let (Relation::Equal, Operand::Value(left_op), Operand::Number(number)) =
            (whole.relation, whole.left, whole.right)
        else {
            return None;
        };
        let low_byte = |mut op: OpId| loop {
            op = match body[op].kind {
                Kind::Low if body[op].bits >= 8 || body[body.arg(op, 0)].bits == 1 => body.arg(op, 0),
                Kind::Insert { lowest: 0, width: 8 } => body.arg(op, 1),
                _ => return op,
            }
        };
        let joint = low_byte(left_op);
        let are_set = body[joint].kind == Kind::And;
        if let Some(kept) = body[joint].args.get(1).and_then(|&arg| body[arg].constant()).filter(|_| are_set) {
            let (bits, most) = (whole.bits, (number | !kept) & mask(whole.bits));
            let (left, right) = (Operand::Value(body.arg(joint, 0)), Operand::Number(most));
            let below =
                Compared { left, right, relation: Relation::Below { signed: false, gap: 0 }, bits, is_negated: false };
            let is_bound = most < 1 << 16 && bits >= 32 && joint == left_op && body[joint].node == node;
            let too_small = Compared {
                right: Operand::Number(number),
                relation: Relation::Below { signed: false, gap: 1 },
                ..below
            };
            // gcc's inline `memcpy` tests `length & 4` before it copies the last four bytes.
            if number == 0 && matches!(kept, 2 | 4) && body[joint].node == node {
                let below_bit = Compared { right: Operand::Number(kept), ..too_small };
                return Some((!whole.is_negated as usize, smallvec![(below_bit, false)]));
            }
            return is_bound.then(|| (whole.is_negated as usize, smallvec![(below, true), (too_small, false)]));
        }
        (whole.bits == 8 && number == 0 && (are_set || body[joint].kind == Kind::Or)).then_some(())?;
        let parts = body[joint].args.iter().map(|&arg| low_byte(arg)).filter(|&part| body[part].node == node);
        let tests =
            parts.filter_map(|part| self.comparisons.get(&part)).map(|test| (*test, are_set != test.is_negated));
        Some(((are_set != whole.is_negated) as usize, tests.collect()))
    }

    /// Whether it uses what a register holds on entry.
    pub fn needs(&self, register: Location) -> bool {
        let is_entry = |leaf: &&OpId| self.body[**leaf].kind == Kind::Entry(Variable::Register(register));
        register != RSP
            && !has(CALLEE_SAVED, register)
            && self.body.leaves.iter().find(is_entry).is_some_and(|&leaf| self.demand(leaf) > Demand::Dead)
    }

    /// Other than by a tail call.
    pub fn reads_callers_frame(&self) -> bool {
        let body = &*self.body;
        let is_above = |slot: Slot| slot.anchor == body.stack_pointer && slot.offset >= 8;
        // The stack pointer lies there too once the function has returned.
        let is_used = |op: OpId| body.users(op).iter().any(|&user| body[user].kind != Kind::Return);
        let is_array = |op: OpId| body[op].is_access() && self.indexed_place(body.arg(op, 0)).is_some_and(is_above);
        body.ops().any(|op| {
            body.slot(op).is_some_and(is_above) || (body.place(op).is_some_and(is_above) && is_used(op)) || is_array(op)
        })
    }

    /// Where on the stack a sum points if its other terms are zero.
    fn indexed_place(&self, address: OpId) -> Option<Slot> {
        let body = &*self.body;
        let is_sum = |op: OpId| body[op].kind == Kind::Add && body.place(op).is_none();
        let terms =
            lifter::graphs::postorder([address], |op| body[op].args.iter().copied().filter(move |_| is_sum(op)));
        let base = terms.iter().find_map(|&term| body.place(term))?;
        let constants = terms.iter().filter_map(|&term| body[term].constant());
        Some(Slot { offset: constants.fold(base.offset, |sum, constant| sum.wrapping_add(constant as i64)), ..base })
    }

    /// Whether a node computes nothing that another uses.
    pub fn only_branches(&self, node: NodeId) -> bool {
        let (body, steps) = (&*self.body, &self.steps[node.index()]);
        let is_test = |step: &Step| {
            matches!(body[step.op].kind, Kind::Branch | Kind::Condition(_))
                && body.users(step.op).iter().all(|&user| body[user].node == node)
        };
        self.phis[node.index()].is_empty() && !steps.is_empty() && steps.iter().all(is_test)
    }

    /// Whether a phi becomes the stack pointer, which none of its values was. Assembly places its frame that way.
    pub fn is_chosen_stack(&self, phi: OpId) -> bool {
        let body = &*self.body;
        body.place(phi).is_some_and(|place| place.anchor == phi)
            && body[phi].args.iter().all(|&arg| body.place(arg).is_none() && body[arg].kind == Kind::Sub)
    }

    pub fn may_follow(&self, first: NodeId, second: NodeId) -> bool {
        lifter::graphs::postorder([first], |node| self.body[node].successors.iter().copied()).contains(&second)
    }

    /// Whether the function makes few calls, and none after this one on a way to return.
    pub fn is_last_call_of_wrapper(&self, instruction: Address) -> bool {
        let body = &*self.body;
        let mut calls = self.calls.keys().filter(|&&call| body.may_return_from(body[call].node));
        let Some(&own) = calls.clone().find(|&&call| body[call].address == instruction) else { return false };
        let follows = |&other: &OpId| match body[other].node == body[own].node {
            true => body[other].address > instruction,
            false => self.may_follow(body[own].node, body[other].node),
        };
        self.calls.len() <= MOST_CALLS_OF_WRAPPER && self.flow.loops.is_empty() && !calls.any(follows)
    }

    /// Whether an operation in a loop only hands round what it was given before the loop.
    pub fn is_invariant(&self, op: OpId, cycle: usize) -> bool {
        let body = &*self.body;
        let is_passing = |op: OpId| body[op].is_phi() && self.flow.contains(cycle, body[op].node);
        let sources = |op: OpId| body[op].args.iter().filter(move |_| is_passing(op)).map(|&arg| body.source_of(arg));
        let mut origins = lifter::graphs::postorder([body.source_of(op)], sources);
        origins.retain(|&origin| !is_passing(origin));
        matches!(origins[..], [only] if !self.flow.contains(cycle, body[only].node))
    }

    pub fn division(&self, op: OpId) -> Option<[OpId; 3]> {
        self.divisions.get(&op).copied()
    }

    pub fn returned(&self, exit: OpId) -> impl Iterator<Item = (Location, OpId)> + '_ {
        self.body.returned(exit).filter(|&(location, _)| location != RSP && has(self.results, location))
    }

    /// Whether it restores a register for the caller, which takes its own value from before the call.
    pub fn is_saved_register(&self, value: OpId) -> bool {
        matches!(self.body[value].kind, Kind::Entry(Variable::Register(location)) if has(CALLEE_SAVED, location))
    }

    fn choose_actions(&mut self) {
        let body = &*self.body;
        let is_canary = |op: OpId| {
            let address = (body[op].kind == Kind::Load)
                .then(|| &body[body.arg(op, 0)])
                .filter(|address| address.kind == Kind::Add);
            address.is_some_and(|sum| {
                [Kind::Thread, Kind::Const(CANARY)]
                    .iter()
                    .all(|&part| sum.args.iter().any(|&arg| body[arg].kind == part))
            })
        };
        let stores =
            body.ops().filter(|&op| body[op].kind == Kind::Store && is_canary(body.source_of(body.arg(op, 1))));
        let canaries: Vec<Slot> = stores.filter_map(|store| body.slot(store)).collect();
        for op in body.ops() {
            let (kind, bits) = (body[op].kind, body[op].bits);
            self.actions[op.index()] = match (body.place(op), binary_of(kind)) {
                (Some(place), Some(_)) if place.anchor != op => Action::Place(place),
                (Some(_), Some(Binary::And | Binary::Sub | Binary::Add)) => Action::Anchor,
                (_, Some(binary)) if bits <= 64 => {
                    Action::Binary(binary, self.word(body.arg(op, 0)) as u32, self.word(body.arg(op, 1)) as u32)
                }
                _ if is_canary(op)
                    || (kind == Kind::Load
                        && bits == 64
                        && body.slot(op).is_some_and(|slot| canaries.contains(&slot))) =>
                {
                    Action::Canary
                }
                _ => Action::Other,
            };
        }
    }

    /// The values that the interpreter reads for an operation, and what for, if that is needed as much as `demand`.
    fn inputs(&self, op: OpId, demand: Demand) -> SmallVec<[(OpId, Demand); 4]> {
        let (body, args) = (&*self.body, &self.body[op].args);
        let all = |demand: Demand| args.iter().map(|&arg| (arg, demand)).collect();
        let address = || (body.slot(op).map_or(args[0], |slot| slot.anchor), Demand::Steers);
        match (self.actions[op.index()], body[op].kind) {
            (Action::Place(place), _) => smallvec![(place.anchor, Demand::Steers)],
            (Action::Canary, _) | (_, Kind::Result(_) | Kind::Fence | Kind::NewStack) => smallvec![],
            (_, Kind::Load) => [address()].into_iter().chain(args.get(1).map(|&stored| (stored, demand))).collect(),
            (_, Kind::Store) => smallvec![address(), (args[1], Demand::Kept)],
            (_, Kind::StoreRange) if body[args[1]].kind == Kind::LoadRange => {
                smallvec![(args[0], Demand::Steers), (body.arg(args[1], 0), Demand::Steers), (args[2], Demand::Steers)]
            }
            (_, Kind::LoadRange | Kind::StoreRange | Kind::Branch | Kind::Switch) => all(Demand::Steers),
            (_, Kind::Latency) => all(Demand::Kept),
            (_, Kind::Restored(_)) => smallvec![(args[1], demand)],
            (_, Kind::Return) => self.returned(op).map(|(_, value)| (value, Demand::Kept)).collect(),
            (_, Kind::Call(_)) => {
                let private = body.call(op).map_or(0, |call| call.private);
                let need = |location| {
                    if location == RSP || ARGUMENTS.contains(&location) || has(private, location) {
                        Demand::Kept
                    } else {
                        Demand::Data
                    }
                };
                let passed = body.passed(op).map(|(location, value)| (value, need(location)));
                passed
                    .chain(body.passed_on_stack(op).iter().map(|&value| (value, Demand::Kept)))
                    .chain([(args[0], Demand::Steers)])
                    .collect()
            }
            (_, Kind::Condition(_)) => match self.comparisons.get(&op) {
                Some(compared) => {
                    let need = if demand >= Demand::Steers { Demand::Compared } else { demand };
                    [compared.left, compared.right]
                        .into_iter()
                        .filter_map(|side| if let Operand::Value(value) = side { Some((value, need)) } else { None })
                        .collect()
                }
                None => all(Demand::Data),
            },
            (_, Kind::Add | Kind::Sub | Kind::Phi(_) | Kind::Low | Kind::Extend { .. }) => all(demand),
            (_, Kind::Xor) if body[args[1]].constant().is_some() => all(demand.min(Demand::Steers)),
            (_, Kind::Xor | Kind::Rol | Kind::Flags(_)) => all(Demand::Data),
            (_, Kind::Opaque(opaque)) => {
                let carries_values = matches!(
                    opaque.operation,
                    Operation::Instruction(
                        Mnemonic::Paddq
                            | Mnemonic::Vpaddq
                            | Mnemonic::Psubq
                            | Mnemonic::Vpsubq
                            | Mnemonic::Div
                            | Mnemonic::Idiv
                            | Mnemonic::Xchg
                            | Mnemonic::Cmpxchg
                            | Mnemonic::Syscall
                    )
                );
                all(if carries_values { demand.min(Demand::Kept) } else { Demand::Data })
            }
            _ => all(demand.min(Demand::Steers)),
        }
    }

    fn find_demands(&mut self) {
        let body = self.body.clone();
        let reads_frame = |op: &OpId| body[*op].kind == Kind::Load && body[*op].reloaded().is_none();
        let unforwarded: Vec<(Slot, i64)> =
            body.ops().filter(reads_frame).filter_map(|op| Some((body.slot(op)?, body[op].bits as i64 / 8))).collect();
        let is_private = body.lowest_exposed.is_empty() && self.calls.is_empty() && body.anchors().count() == 1;
        // A spill that only reloads read, each of which has the stored value as an argument.
        let is_forwarded = |store: OpId| {
            let Some(slot) = body.slot(store) else { return false };
            let end = slot.offset + body[store].bits as i64 / 8;
            let is_read = || {
                unforwarded.iter().any(|(other, size)| {
                    other.anchor == slot.anchor && other.offset < end && slot.offset < other.offset + size
                })
            };
            let is_below_objects = body.lowest_exposed.get(&slot.anchor).is_none_or(|&lowest| end <= lowest);
            let is_pushed = self.is_saved_register(body.arg(store, 1)) && (is_below_objects || slot.offset >= -56);
            slot.offset < 0 && (is_private || is_pushed) && !is_read()
        };
        let has_effect = |op: &OpId| match body[*op].kind {
            Kind::Store => !is_forwarded(*op),
            Kind::Load => body.slot(*op).is_none(),
            Kind::Opaque(opaque) => {
                opaque.operation == Operation::Instruction(Mnemonic::Syscall)
                    || !variable_operands(opaque.operation, &body[*op].args).is_empty()
            }
            Kind::StoreRange | Kind::Latency | Kind::Call(_) | Kind::Branch | Kind::Switch | Kind::Return => true,
            Kind::LoadRange => !body.users(*op).iter().any(|&user| body[user].kind == Kind::StoreRange),
            _ => false,
        };
        let mut pending: Vec<(OpId, Demand)> = body.ops().filter(has_effect).map(|op| (op, Demand::Data)).collect();
        pending.push((body.stack_pointer, Demand::Steers));
        while let Some((op, demand)) = pending.pop() {
            if demand > self.demand(op) {
                self.demands[op.index()] = demand;
                pending.extend(self.inputs(op, demand));
            }
        }
    }

    fn find_uses(&mut self) {
        let body = self.body.clone();
        self.escaping = vec![vec![]; self.flow.loops.len()];
        for op in body.ops().filter(|&op| self.demands[op.index()] > Demand::Dead) {
            let node = body[op].node;
            for (index, (input, _)) in self.inputs(op, Demand::Data).into_iter().enumerate() {
                let (home, used_in) =
                    (body[input].node, if body[op].is_phi() { body[node].predecessors[index] } else { node });
                let outermost = self.flow.loops_left(used_in, home).last();
                let last = outermost.map_or(self.flow.rank(used_in), |cycle| self.flow.loops[cycle].ranks.end - 1);
                self.last_uses[input.index()] = self.last_uses[input.index()].max(last as u32);
                for cycle in self.flow.loops_left(home, used_in) {
                    self.escaping[cycle].push(input);
                }
            }
        }
        for ops in &mut self.escaping {
            ops.sort_unstable();
            ops.dedup();
        }
    }
}

fn word_starts(body: &Body) -> Vec<u32> {
    let lanes_of = |op: OpId| if body[op].is_phi() { 1 } else { (body[op].bits as u32).div_ceil(64).max(1) };
    let mut lanes: Vec<u32> = (0..body.op_count()).map(OpId::new).map(lanes_of).collect();
    let mut changed = true;
    while std::mem::take(&mut changed) {
        for &phi in body.nodes.iter().flat_map(|node| &node.phis) {
            let widest = body[phi]
                .args
                .iter()
                .map(|arg| lanes[arg.index()])
                .max()
                .unwrap_or(1)
                .min((body[phi].bits as u32).div_ceil(64));
            changed |= std::mem::replace(&mut lanes[phi.index()], widest) != widest;
        }
    }
    let ends = lanes.iter().scan(0, |end, count| {
        *end += count;
        Some(*end)
    });
    [0].into_iter().chain(ends).collect()
}

fn division_operands(body: &Body, op: OpId) -> Option<[OpId; 3]> {
    let Kind::Opaque(opaque) = body[op].kind else { return None };
    matches!(opaque.operation, Operation::Instruction(Mnemonic::Div | Mnemonic::Idiv)).then_some(())?;
    let (held, decoded) = (body.held(body[op].address)?, &body.instruction(body[op].address)?.shape.decoded);
    let is_own = |arg: OpId, kind: Kind| body[arg].kind == kind && body[arg].address == body[op].address;
    let holding = |location: Location| {
        let value = held.get(location)?;
        body[op].args.iter().copied().find(|&arg| arg == value || (is_own(arg, Kind::Low) && body.arg(arg, 0) == value))
    };
    let divisor = match lifter::x86::locate(decoded.op0_register()) {
        Some((location, _)) => holding(location)?,
        None => body[op].args.iter().copied().find(|&arg| is_own(arg, Kind::Load))?,
    };
    Some([divisor, holding(RAX)?, holding(RDX)?])
}
