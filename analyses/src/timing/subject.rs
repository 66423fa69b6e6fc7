//! The library and policy under analysis, and what the threads share of them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use lifter::listing::Instruction;
use lifter::{Address, Library};
use rustc_hash::FxHashMap;

use super::application::links::Links;
use super::calls::dispatch::StandIns;
use super::calls::fields::Fields;
use super::domain::memory::Extent;
use super::domain::objects::ObjectId;
use super::interpreter::program::Program;
use super::interpreter::statics::Statics;
use super::summaries::{Summaries, Traits};
use crate::findings::LeakKind;
use crate::policy::{FunctionPolicy, Policy};

/// For which policy functions public accesses and values are recorded too. That takes a second run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    Nowhere,
    /// Enough for repairs and for the cache analysis.
    WhereSecretsLeak,
    Everywhere,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    pub detail: Detail,
    /// Whether to keep calling contexts apart, as the cache analysis needs.
    pub call_trees: bool,
    /// The operations that one policy function may evaluate.
    pub budget: u64,
}

impl Settings {
    pub const BUDGET: u64 = 100_000_000;
}

/// A function goes by its export's name, which a hardened copy shares with the trampoline that leads to it.
pub struct Names<'a> {
    library: &'a Library,
    policy: &'a Policy,
}

impl<'a> Names<'a> {
    pub fn new(library: &'a Library, policy: &'a Policy) -> Self {
        Self { library, policy }
    }

    /// The one name of a function that the policy may know by another.
    pub fn canonical(&self, name: &str) -> String {
        let listed = self.policy.functions.get(name).and_then(|function| function.addresses.last().copied());
        let exported = || {
            self.library.image.exports.iter().rev().find(|symbol| &*symbol.name == name).map(|symbol| symbol.address)
        };
        listed.or_else(exported).map_or(name.to_owned(), |address| self.library.name(address))
    }
}

pub struct Subject<'a> {
    pub library: &'a Library,
    pub policy: &'a Policy,
    pub settings: Settings,
    pub statics: Statics,
    pub names: Names<'a>,
    policy_links: OnceLock<Links>,
    pub fields: OnceLock<Fields>,
    pub stand_ins: OnceLock<StandIns>,
    programs: FxHashMap<Address, OnceLock<Arc<Program>>>,
    traits: FxHashMap<Address, OnceLock<Traits>>,
    variables: FxHashMap<Address, OnceLock<Arc<[Extent]>>>,
    pub summaries: Summaries,
    /// Each with its hardened copy.
    unexported: BTreeMap<Address, String>,
    /// The policy's, each with its hardened copy.
    pub bookkeeping: FxHashMap<Address, usize>,
    /// By canonical name.
    contracts: FxHashMap<String, &'a FunctionPolicy>,
    /// By canonical name, how many findings of a kind the policy accepts.
    accepted: FxHashMap<(String, LeakKind), usize>,
}

impl<'a> Subject<'a> {
    pub fn new(library: &'a Library, policy: &'a Policy, settings: Settings) -> Self {
        let names = Names::new(library, policy);
        let addresses = policy.functions.values().flat_map(|function| function.addresses.iter().copied());
        let accepted = policy
            .accepts
            .iter()
            .map(|accept| ((names.canonical(&accept.function), accept.kind), accept.count.unwrap_or(usize::MAX)));
        Self {
            statics: Statics::new(library),
            policy_links: OnceLock::new(),
            fields: OnceLock::new(),
            stand_ins: OnceLock::new(),
            programs: library.functions.keys().map(|&function| (function, OnceLock::new())).collect(),
            traits: library.functions.keys().map(|&function| (function, OnceLock::new())).collect(),
            variables: library.functions.keys().map(|&function| (function, OnceLock::new())).collect(),
            summaries: Summaries::default(),
            unexported: addresses
                .filter(|&address| library.exported_name(address).is_none())
                .flat_map(|address| [address, library.forwarded(address)].map(|code| (code, library.name(address))))
                .collect(),
            bookkeeping: policy
                .bookkeeping
                .iter()
                .flat_map(|(&address, &count)| [address, library.forwarded(address)].map(|code| (code, count)))
                .collect(),
            contracts: policy.functions.values().map(|function| (names.canonical(&function.name), function)).collect(),
            accepted: accepted.collect(),
            library,
            policy,
            settings,
            names,
        }
    }

    pub fn policy_links(&self) -> &Links {
        self.policy_links.get_or_init(|| Links::of_policy(self))
    }

    /// The variables that a function and those below it name.
    pub fn variables_under(&self, function: Address) -> Arc<[Extent]> {
        let find = || {
            let below = self.library.call_graph().reachable([function]);
            let named: BTreeSet<Extent> = below.iter().flat_map(|&other| self.variables_of(other)).collect();
            named.into_iter().collect()
        };
        self.variables[&function].get_or_init(find).clone()
    }

    /// The variables that a function's own code names.
    pub fn variables_of(&self, function: Address) -> impl Iterator<Item = Extent> + '_ {
        let extent = |instruction: &Instruction| {
            let address = instruction.reference?;
            let slot = self.library.image.relocations.get(&address).filter(|relocation| relocation.is_slot);
            let bytes = match instruction.shape.decoded.memory_size().size() as u64 {
                size if size > 0 && slot.is_none() => address..address + size,
                _ => self.library.points_to().rest_of_object(slot.map_or(Some(address), |slot| slot.target)?),
            };
            Some(Extent { object: ObjectId::DATA, start: bytes.start as i64, end: bytes.end as i64 })
        };
        let named = self.library.functions[&function].instructions().filter_map(extent);
        named.filter(|bytes| bytes.start >= self.statics.variables_from)
    }

    pub fn program(&self, function: Address) -> Arc<Program> {
        self.programs[&function]
            .get_or_init(|| Arc::new(Program::new(self.library, self.library.body(function))))
            .clone()
    }

    pub fn traits(&self, function: Address) -> Traits {
        *self.traits[&function].get_or_init(|| Traits::new(self, function))
    }

    pub fn takes_stack_arguments(&self, function: Address) -> bool {
        let tail_calls = |function: Address| {
            let program = self.program(function);
            let tails = program.calls.iter().filter(|(call, _)| program.body.call(**call).is_some_and(|how| how.tail));
            tails.map(|(_, call)| call.callees.clone()).collect::<Vec<_>>()
        };
        let sharing = lifter::graphs::postorder([function], |caller| {
            tail_calls(caller).into_iter().flat_map(|callees| callees.functions)
        });
        let is_unseen = |callees: &lifter::recovery::Callees| {
            callees.boundary
                || callees.imports.iter().any(|name| crate::libc::model(name).is_none_or(|model| model.variadic))
        };
        sharing
            .into_iter()
            .any(|other| self.program(other).reads_callers_frame() || tail_calls(other).iter().any(is_unseen))
    }

    /// If it is exported, or the policy has a name for it.
    pub fn name_of(&self, function: Address) -> Option<&str> {
        self.library.exported_name(function).or_else(|| self.unexported.get(&function).map(String::as_str))
    }

    /// A trampoline that gives its copy a name has to be entered.
    pub fn past_trampolines(&self, function: Address) -> Address {
        let copy = self.library.forwarded(function);
        if self.name_of(function).is_none_or(|name| self.name_of(copy) == Some(name)) { copy } else { function }
    }

    /// What the policy says of a function holds for callers inside the library too.
    pub fn contract(&self, function: Address) -> Option<&'a FunctionPolicy> {
        self.contracts.get(self.name_of(function)?).copied()
    }

    pub fn accepts_branches_in(&self, name: &str) -> bool {
        self.accepted.contains_key(&(name.to_owned(), LeakKind::SecretBranch))
    }

    pub fn accepts_leaks_in(&self, name: &str) -> bool {
        self.accepted.keys().any(|(function, _)| function == name)
    }

    pub fn accepted_count(&self, name: &str, kind: LeakKind) -> usize {
        self.accepted.get(&(name.to_owned(), kind)).copied().unwrap_or(0)
    }

    /// The code that a call of a policy function may run first. For an IFUNC, that is what its resolver picks from.
    pub fn implementations(&self, function: &FunctionPolicy) -> Vec<Address> {
        let graph = self.library.call_graph();
        let known = function.addresses.iter().filter(|address| self.library.functions.contains_key(address));
        let chosen = |&address: &Address| match self.library.image.resolvers.contains(&address) {
            true => graph
                .reachable([address])
                .into_iter()
                .filter(|&other| other == address || graph.callees(address).contains(&other))
                .flat_map(|other| graph.taken_by(other).to_vec())
                .collect(),
            false => vec![address],
        };
        let mut all: Vec<Address> = known.flat_map(chosen).collect();
        all.sort_unstable();
        all.dedup();
        all
    }
}
