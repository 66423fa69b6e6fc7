//! What holds of a function and all that it calls, whatever it is given.

use iced_x86::Mnemonic;
use lifter::Address;
use lifter::graphs::postorder;
use lifter::ir::{Kind, OpId, Variable};
use lifter::x86::registers::{ARGUMENTS, CALLEE_SAVED, Location, Mask, RSP, bit, has};

use crate::libc::{self, Effect};
use crate::timing::Subject;
use crate::timing::interpreter::program::{Demand, Program};

/// With more functions below it, one is taken to use every register and is not summarised.
const MOST_CALLEES: usize = 400;
const FEWEST_MIXING_OPERATIONS: usize = 48;
const FEW_CALLEES: usize = 24;
/// Without a loop or a call, fewer operations are quicker to interpret.
const FEWEST_OPERATIONS: usize = 150;

#[derive(Clone, Copy)]
pub struct Traits {
    /// The registers that it uses, other than by passing them to code that does not.
    pub inputs: Mask,
    /// It never returns, and reaches much code, as Rust's `panic!` does. A thread's endless loop has no caller.
    pub is_failure_handler: bool,
    pub draws_random: bool,
    pub is_recursive: bool,
    /// It reaches few enough functions to be run for its effect on globals.
    pub is_small: bool,
    /// It is no recursion, and of the C library it only needs what keeps no pointer and allocates nothing.
    pub(super) is_self_contained: bool,
    pub(super) is_worth_summarising: bool,
    /// It looks like the rounds of a cipher, whose results no caller expects to know.
    pub(super) mixes: bool,
    pub(super) may_test_alignment: bool,
}

impl Traits {
    pub fn new(subject: &Subject, function: Address) -> Self {
        let (library, graph) = (subject.library, subject.library.call_graph());
        let returns = library.may_return(function);
        let is_counted = |callee: &Address| !returns || library.may_return(*callee);
        let below = postorder([function], |caller| graph.callees(caller).iter().copied().filter(is_counted));
        let is_recursive = graph.callers(function).iter().any(|caller| below.contains(caller));
        let mut traits = Self {
            inputs: !0,
            is_failure_handler: !returns && below.len() > FEW_CALLEES && !graph.callers(function).is_empty(),
            draws_random: false,
            is_recursive,
            is_small: below.len() <= MOST_CALLEES,
            is_self_contained: false,
            is_worth_summarising: false,
            mixes: false,
            may_test_alignment: true,
        };
        if below.len() > MOST_CALLEES || !returns || is_recursive {
            traits.draws_random = below.iter().any(|&other| draws_random(subject, other));
            return traits;
        }
        let program = subject.program(function);
        let callees =
            || graph.callees(function).iter().copied().filter(is_counted).map(|callee| subject.traits(callee));
        let is_plain = |name: &str| {
            use Effect::{Compare, Copy, Fill, Format, Parse, Search, Send, Service};
            let has_no_state = |effect| {
                matches!(effect, Copy { .. } | Fill { .. } | Compare | Search | Parse | Service | Format | Send)
            };
            libc::model(name).is_some_and(|model| has_no_state(model.effect)) && !name.starts_with("pthread_")
        };
        // A path that cannot return is mostly a failed assertion, which a trial shows to be harmless or not.
        let mut calls =
            program.calls.iter().filter(|(call, _)| program.body.may_return_from(program.body[**call].node));
        traits.is_self_contained = calls.all(|(_, call)| {
            !call.callees.boundary
                && call.callees.imports.iter().all(|name| is_plain(name))
                && call.callees.functions.iter().all(|&callee| subject.traits(callee).is_self_contained)
        });
        traits.draws_random = draws_random(subject, function) || callees().any(|callee| callee.draws_random);
        let is_exported = |entry: Address| library.exported_name(entry).is_some();
        // A hardened copy is called directly, in place of a trampoline that is called through the ABI.
        let is_its_entry = |&caller: &Address| {
            library.forwarded(caller) == function && (is_exported(caller) || subject.statics.taken.contains(&caller))
        };
        let callers = graph.direct_callers(function);
        let follows_abi = is_exported(function)
            || callers.is_empty()
            || callers.iter().chain(callers.iter().flat_map(|&fenced| graph.direct_callers(fenced))).any(is_its_entry);
        traits.inputs = inputs(subject, &program) & if follows_abi { !CALLEE_SAVED } else { !0 };
        let is_mixing = |op: &OpId| match program.body[*op].kind {
            Kind::Opaque(opaque) => opaque.lane > 0,
            kind => matches!(kind, Kind::Xor | Kind::Rol | Kind::Mul),
        };
        let is_mask = |op: &OpId| {
            let mask = program.body[*op].args.get(1).and_then(|&arg| program.body[arg].constant());
            program.body[*op].kind == Kind::And
                && mask.is_some()
                && program.body.place(*op).is_none()
                && program.demand(*op) >= Demand::Steers
        };
        traits.may_test_alignment =
            program.body.ops().any(|op| is_mask(&op)) || callees().any(|callee| callee.may_test_alignment);
        traits.mixes = program.body.ops().filter(is_mixing).count() >= FEWEST_MIXING_OPERATIONS;
        let is_long = program.steps.iter().map(Vec::len).sum::<usize>() >= FEWEST_OPERATIONS;
        traits.is_worth_summarising = traits.is_self_contained
            && !traits.draws_random
            && !subject.takes_stack_arguments(function)
            && (is_long || !program.flow.loops.is_empty() || below.len() > 1);
        traits
    }
}

fn draws_random(subject: &Subject, function: Address) -> bool {
    let is_random =
        |effect| effect == Effect::Random || (effect == Effect::Receive && subject.statics.names_random_device);
    let is_source = |name: &str| {
        libc::is_random_source(name) || libc::timing_model(name).is_some_and(|model| is_random(model.effect))
    };
    let code = &subject.library.functions[&function];
    code.calls().any(|call| subject.library.callees(call).imports.iter().any(|name| is_source(name)))
        || code
            .instructions()
            .any(|instruction| matches!(instruction.shape.mnemonic(), Mnemonic::Rdrand | Mnemonic::Rdseed))
}

fn inputs(subject: &Subject, program: &Program) -> Mask {
    let body = &*program.body;
    let is_taken = |call: OpId, register: Location| {
        let callees = &program.calls[&call].callees;
        let position = ARGUMENTS.iter().position(|&argument| argument == register);
        let is_declared = |name: &str| {
            libc::model(name)
                .is_none_or(|model| model.variadic || position.is_some_and(|position| position < model.arguments.len()))
        };
        // What the application installs in place of one of the C library's functions is taken to behave like it.
        let is_libc = callees.functions.is_empty() && callees.imports.iter().any(|name| libc::model(name).is_some());
        (!is_libc && (!program.calls[&call].is_named() || callees.boundary))
            || callees.imports.iter().any(|name| is_declared(name))
            || callees.functions.iter().any(|&callee| {
                let traits = subject.traits(callee);
                !traits.is_failure_handler && has(traits.inputs, register)
            })
    };
    let is_copy = |user: &OpId| matches!(body[*user].kind, Kind::Phi(_) | Kind::Restored(_));
    let uses = |user: OpId, value: OpId| match body[user].kind {
        Kind::Call(_) => {
            body.arg(user, 0) == value
                || body.passed_on_stack(user).contains(&value)
                || body.passed(user).any(|(register, passed)| passed == value && is_taken(user, register))
        }
        Kind::Load | Kind::Store => program.demand(user) > Demand::Dead,
        // Flags count too, although they are dead where a comparison reads their operands instead.
        _ => !is_copy(&user),
    };
    let mut used = 0;
    for &leaf in body.leaves.iter().filter(|&&leaf| program.demand(leaf) > Demand::Dead) {
        let Kind::Entry(Variable::Register(register)) = body[leaf].kind else { continue };
        let copies = postorder([leaf], |value| body.users(value).iter().copied().filter(is_copy));
        // A register that the caller must preserve is an input only to a private callee that computes with it.
        let is_saved = |user: OpId| has(CALLEE_SAVED, register) && body[user].kind == Kind::Return;
        let is_used = |&value: &OpId| body.users(value).iter().any(|&user| !is_saved(user) && uses(user, value));
        if register != RSP && copies.iter().any(is_used) {
            used |= bit(register);
        }
    }
    used
}
