//! Runs functions on abstract values, entering each callee at its call.
//!
//! `walk` carries states through a function's blocks, `branches` parts them, `joins` merges all but `failures`, and `loops`
//! takes them round, within what `induction` and `limits` guess. `operations` and `vectors` evaluate what is pure, unless `reuse`
//! has the result. `access` finds the bytes behind an address, for `loads`, `stores`, `transfer` and `escaped`, and
//! `own_index` bounds a write at an index that its object keeps. What is seen on the way goes into a `Record`.

pub mod access;
mod branches;
mod call_sites;
mod escaped;
mod failures;
pub mod flow;
mod induction;
mod joins;
mod limits;
mod loads;
mod loops;
mod operations;
mod own_index;
pub mod program;
pub mod record;
mod reuse;
pub mod statics;
mod stores;
pub mod transfer;
mod vectors;
pub mod walk;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use lifter::Address;
use lifter::ir::{NodeId, OpId};
use lifter::x86::registers::Location;
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Subject;
use super::domain::Domain;
use super::domain::constraints::Constraints;
use super::domain::linear::Symbol;
use super::domain::memory::{Extent, Memory};
use super::domain::objects::ObjectId;
use super::domain::word::Word;
use super::explanations::trails::{Trail, Trails};
use super::guards::Excluded;
use super::summaries::{Applied, Trial};
use crate::policy::FunctionPolicy;
use loops::LoopHint;
use program::Program;
use record::Record;

/// Each takes a few hundred bytes.
const MOST_SYMBOLS: usize = 3_000_000;

/// The analysis of one policy function has taken all the steps that it may.
#[derive(Debug)]
pub struct BudgetSpent;

pub type Lanes = SmallVec<[Word; 1]>;

type SpareValues = (Vec<Word>, Vec<Option<reuse::LastRun>>);

/// What is known on one path, apart from the values of operations.
#[derive(Clone, Default)]
pub struct State {
    pub memory: Memory,
    pub known: Constraints,
}

/// How a call comes back.
pub struct Outcome {
    pub state: State,
    /// Any other register holds something public.
    pub results: Vec<(Location, Lanes)>,
}

/// One function as called from one chain of call sites.
pub struct Context {
    pub function: Address,
    /// The caller, and its call.
    pub caller: Option<(usize, Address)>,
    /// The innermost function on the chain that has a name.
    pub export: Rc<str>,
    /// Whether what a secret branch controls becomes secret. The outcome of an accepted one is public by design.
    pub tracks_control: bool,
}

/// A live stack frame, or a part of one below a realignment or an `alloca`.
#[derive(Default)]
pub struct Frame {
    /// For the frame at entry: where the return address lies in the caller's frame.
    pub link: Option<Word>,
    /// For the frame at entry: the last argument register was not passed.
    pub has_spare_register: bool,
    /// Newer parts, each with the offset here below which it lies.
    pub allocas: Vec<(ObjectId, i64)>,
    /// SSA takes the slots below this to be reached by no pointer.
    pub lowest_exposed: i64,
    /// A pointer reached one all the same, as with `end[-1]`.
    pub is_written_below: bool,
}

/// One running call.
pub struct Activation {
    pub program: Arc<Program>,
    pub context: usize,
    /// The latest value of each operation, by `Program::word`.
    pub values: Vec<Word>,
    /// By node, what those values were computed from.
    last_runs: Vec<Option<reuse::LastRun>>,
    /// The tests for equality that a running loop must meet, each with its step.
    met_limits: FxHashMap<NodeId, i64>,
    /// By node, the states that have come along its edges. One more entry is for those that return.
    arrivals: Vec<Vec<walk::Arrival>>,
    /// The secret branches met so far.
    divergences: Vec<(NodeId, Trail)>,
    /// By node, what it has written since the first of those.
    writes: FxHashMap<NodeId, Vec<Extent>>,
    /// The parts of its frame, from the one at entry.
    pub frames: SmallVec<[ObjectId; 2]>,
    /// How many more times paths may be kept apart at a join.
    splits: usize,
    /// Whether the path that runs has been kept apart because it uses a buffer in the frame.
    is_bouncing: bool,
    /// The paths on which a register holds a pointer are being followed apart from the rest.
    is_apart: bool,
    /// Its caller tests its result.
    keeps_results_apart: bool,
    /// What the latest call left in registers.
    results: Vec<(Location, Lanes)>,
}

impl Activation {
    #[inline]
    pub fn value(&self, op: OpId) -> &Word {
        &self.values[self.program.word(op)]
    }

    #[inline]
    pub fn lanes(&self, op: OpId) -> &[Word] {
        &self.values[self.program.words(op)]
    }

    /// Whether two outcomes of the call can be told apart afterwards.
    pub fn tests_result_of(&self, call: OpId) -> bool {
        let (program, node) = (&*self.program, self.program.body[call].node);
        let is_tested = program.tested_calls[node.index()].is_some_and(|at| program.steps[node.index()][at].op == call);
        is_tested && (self.keeps_results_apart || program.branch_comparison(node).is_some())
    }

    pub fn site(&self, op: OpId) -> Site {
        Site { context: self.context, instruction: self.program.body[op].address }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Site {
    pub context: usize,
    pub instruction: Address,
}

/// What a second, more careful run of a policy function does otherwise.
#[derive(Clone, Default)]
pub struct Refinement {
    /// This is not that run yet.
    pub is_first: bool,
    /// Functions in which paths are kept apart.
    pub split: BTreeSet<Address>,
    /// Global pointers to tables of functions, with the tables that each may hold. They are taken one at a time.
    pub tables: BTreeMap<Address, Vec<Option<Address>>>,
    /// The long calls on constants that are left out.
    pub self_tests: BTreeSet<Address>,
    /// The functions left in objects that no later policy function calls.
    pub uncalled_methods: BTreeSet<Address>,
    /// The code that shares the globals, if that runs too.
    pub peers: Option<Arc<super::application::peers::Peers>>,
    /// The steps that the run may take, if fewer than usual.
    pub budget: Option<u64>,
}

pub struct Interpreter<'a> {
    pub subject: &'a Subject<'a>,
    pub domain: Domain,
    pub trails: Trails,
    pub record: Record,
    pub refinement: Refinement,
    pub contexts: Vec<Context>,
    /// The contexts that are running, outermost first.
    pub stack: Vec<usize>,
    /// For each of those, the count of steps when it began.
    pub started: Vec<u64>,
    pub frames: FxHashMap<ObjectId, Frame>,
    /// In a run apart from any caller, the frame that stands in for one.
    pub missing_caller: Option<ObjectId>,
    /// Buffers whose size the policy states, for the calls that are running.
    pub limits: Vec<Extent>,
    /// What the policy says of the running functions.
    pub contracts: Vec<&'a FunctionPolicy>,
    /// The threads that have been started: each one's function and argument.
    pub threads: Vec<(Word, Word)>,
    /// If not, they outlive the call that started them.
    pub has_joined_threads: bool,
    /// Objects that stand for an imported function, or for a callback that writes random bytes.
    pub callables: BTreeMap<ObjectId, super::calls::Callable>,
    /// Memory as it was at each throw, while some running function may catch it.
    pub thrown: Option<Memory>,
    pub steps: u64,
    pub self_tests: super::calls::self_tests::SelfTests,
    pub budget: u64,
    /// Set for the call that is about to begin if its result is tested. It may then leave a second outcome.
    pub(super) is_result_tested: bool,
    pub(super) other_outcome: Option<Outcome>,
    /// Only while a summary is worked out.
    pub trial: Option<Trial>,
    pub(super) applied: Applied,
    pub(super) bulk: super::bulk::Bulk,
    pub(super) recursions: Vec<super::calls::Recursion>,
    pub(super) context_ids: FxHashMap<(Option<(usize, Address)>, Address), usize>,
    /// Frames and heap blocks, by the site that makes them and a number.
    pub(super) made: FxHashMap<(Site, usize), ObjectId>,
    pub(super) statics: statics::Cache,
    /// What has been written, while `loggers` secret branches or calls need to know.
    pub(super) log: Vec<Extent>,
    pub(super) loggers: u32,
    /// Accesses to whatever has escaped.
    pub(super) stray_accesses: u64,
    /// Whether any frame has had `is_written_below`.
    has_written_below: bool,
    has_allocas: bool,
    nothing_known: Constraints,
    /// Numbers that values have been compared with or masked by, since the running loops began.
    thresholds: Vec<i64>,
    running_loops: u32,
    /// Those of them whose head stands for all iterations.
    pub(super) settling_loops: u32,
    /// By function and `loop_bound`.
    guards: FxHashMap<(Address, Option<u64>), Rc<Vec<Excluded>>>,
    /// Stores and calls, by which unrolling is weighed. Repairs add steps to a loop, but hardly any of these.
    pub(super) effects: u64,
    hints: FxHashMap<(usize, usize), LoopHint>,
    /// Symbols that stand for any value at all.
    placeholders: Vec<Symbol>,
    /// By function: `Activation::values` and `last_runs`, as earlier calls left them.
    spare_values: FxHashMap<Address, Vec<SpareValues>>,
}

impl<'a> Interpreter<'a> {
    pub fn new(subject: &'a Subject<'a>, refinement: Refinement, record: Record) -> Self {
        Self {
            domain: Domain::new(subject.statics.variables_from),
            budget: refinement.budget.unwrap_or(subject.settings.budget),
            subject,
            record,
            refinement,
            trails: Trails::default(),
            contexts: vec![],
            stack: vec![],
            started: vec![],
            contracts: vec![],
            threads: vec![],
            has_joined_threads: false,
            settling_loops: 0,
            guards: FxHashMap::default(),
            frames: FxHashMap::default(),
            missing_caller: None,
            limits: vec![],
            callables: BTreeMap::new(),
            thrown: None,
            steps: 0,
            self_tests: Default::default(),
            trial: None,
            is_result_tested: false,
            other_outcome: None,
            applied: Applied::default(),
            bulk: Default::default(),
            recursions: vec![],
            context_ids: FxHashMap::default(),
            made: FxHashMap::default(),
            statics: statics::Cache::default(),
            log: vec![],
            loggers: 0,
            stray_accesses: 0,
            has_written_below: false,
            has_allocas: false,
            nothing_known: Constraints::default(),
            thresholds: vec![],
            running_loops: 0,
            effects: 0,
            hints: FxHashMap::default(),
            placeholders: vec![],
            spare_values: FxHashMap::default(),
        }
    }

    #[inline]
    pub fn spend(&mut self, steps: usize) -> Result<(), BudgetSpent> {
        let before = self.steps;
        self.steps += steps as u64;
        if before >> 16 != self.steps >> 16 {
            lifter::work::checkpoint();
            if self.trial.is_none() && self.self_tests.is_found(self.steps) {
                return Err(BudgetSpent);
            }
        }
        if self.steps + self.domain.merged / 2 > self.budget || self.domain.symbols.count() > MOST_SYMBOLS {
            Err(BudgetSpent)
        } else {
            Ok(())
        }
    }

    /// Names the innermost running function that has taken most of the steps.
    pub fn why_spent(&self) -> String {
        let mut running = self.stack.iter().zip(&self.started).skip(1);
        let heavy =
            running.rfind(|(_, start)| **start < self.steps / 2).map(|(&context, _)| self.contexts[context].function);
        let place = heavy.map(|function| format!(", most of it in {}", self.subject.library.name(function)));
        format!("the timing analysis spent its budget{}", place.unwrap_or_default())
    }

    /// The word, with an instruction added to the trail of its secret.
    #[inline]
    pub fn through(&mut self, mut word: Word, instruction: Address) -> Word {
        if word.is_secret() {
            word.trail = self.trails.through(word.trail, instruction);
        }
        word
    }
}
