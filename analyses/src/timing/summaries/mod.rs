//! Summaries of the functions that only mix data, such as a hash's compression function or a field multiplication.
//!
//! Nearly all of a library's instructions are in such functions, and each is called from many places. One qualifies if,
//! with every byte behind its arguments secret, none of them gets into an address, other than in a constant table. What
//! it reads then does not decide which of its buffers' bytes it may touch. So the effect of a call follows from its
//! `Shape`, which `shapes` finds, and is worked out once for all policy functions by `summarise`. `apply` uses it.
//!
//! A summary is computed for inputs that cover those of the call, so it is sound. It depends on its shape alone, so the
//! order in which threads ask changes nothing.

mod apply;
mod callees;
mod shapes;
mod summarise;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use lifter::Address;
use lifter::x86::registers::Location;
use rustc_hash::FxHashMap;

use super::Subject;
use super::domain::memory::Extent;
use super::domain::number::Number;
use super::domain::objects::ObjectId;
use super::domain::pointers::{Certainty, Offsets};
use super::interpreter::record::Touch;
use crate::assumptions::Assumption;

pub use callees::Traits;

/// One word of an argument register.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Input {
    Number(Number),
    /// An address in the library's constant data.
    Constant(Address),
    /// A pointer `offset` bytes into a buffer. Unless `is_sure`, it may be a number instead.
    Pointer {
        buffer: usize,
        offset: i64,
        number: Number,
        is_sure: bool,
    },
}

/// A run of secret elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct SecretRun {
    bytes: Range<i64>,
    size: u8,
    number: Number,
}

/// All that a summary may depend on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Shape {
    function: Address,
    /// With one entry for each word of a register.
    inputs: Vec<(Location, Input)>,
    /// By buffer. Its other bytes are public, and may hold anything.
    secrets: Vec<Vec<SecretRun>>,
    /// All bytes are taken for secret, only to learn which may be touched. A branch on them is then no leak.
    is_worst: bool,
}

/// The buffer or, counting on from those, the input that a secret came from, and the instructions on its way.
#[derive(Clone, Default)]
struct Origin {
    source: usize,
    trace: Vec<Address>,
}

struct Write {
    bytes: Range<i64>,
    size: u8,
    number: Number,
    origin: Origin,
    /// Every call that returns replaces these bytes.
    is_sure: bool,
    /// For a global variable: where in the library it may point.
    pointees: Vec<Offsets>,
    certainty: Certainty,
}

#[derive(Default)]
struct Buffer {
    reads: Vec<Range<i64>>,
    writes: Vec<Write>,
    /// The pointer to it was taken apart.
    escapes: bool,
    /// It is written at an index, or for a length that is not known.
    is_indexed: bool,
}

/// One word of a result register.
struct Output {
    number: Number,
    origin: Origin,
    /// The buffers that it may point into.
    pointees: Vec<(usize, Offsets)>,
    /// If it is surely one address. Assembly hands its cursors back to a caller that goes on using them.
    exact: Option<ExactAddress>,
}

enum ExactAddress {
    InBuffer { buffer: usize, offset: i64 },
    Constant(Address),
}

/// A lookup in a constant table at a secret index.
struct Lookup {
    function: Address,
    instruction: Address,
    origin: Origin,
    /// The exports on the way to it. None is whichever the summarised function runs under.
    exports: BTreeSet<Option<String>>,
    touch: Touch,
}

struct Summary {
    buffers: Vec<Buffer>,
    /// All public.
    global_writes: Vec<Write>,
    /// It reads from a buffer what it wrote there, and that is not simply secret.
    rereads: bool,
    /// On a secret, which only the worst shape may.
    branches: bool,
    results: Vec<(Location, Vec<Output>)>,
    lookups: Vec<Lookup>,
    /// All that it runs.
    functions: BTreeSet<Address>,
    global_reads: BTreeSet<Extent>,
    assumptions: BTreeMap<Assumption, BTreeSet<(Address, Address)>>,
    /// The steps that it stands for.
    cost: u64,
}

/// None for a call that has to be interpreted.
#[derive(Default)]
pub struct Summaries(Mutex<FxHashMap<Shape, Option<Arc<Summary>>>>);

impl Summaries {
    fn get(&self, subject: &Subject, shape: &Shape) -> Option<Arc<Summary>> {
        let table = || self.0.lock().expect("nothing panics while it holds the table");
        if let Some(known) = table().get(shape) {
            return known.clone();
        }
        let summary = summarise::summarise(subject, shape).map(Arc::new);
        table().entry(shape.clone()).or_insert(summary).clone()
    }
}

/// What a run on a `Shape` notes besides its `Record`.
#[derive(Default)]
pub struct Trial {
    /// Of its buffers.
    pub reads: Vec<Extent>,
    /// Of those and the library's data.
    pub writes: Vec<Extent>,
    pub indexed: BTreeSet<ObjectId>,
    pub rereads: bool,
    pub allows_branches: bool,
    /// The steps that summaries of its callees stood for.
    pub saved_steps: u64,
}

/// The summaries whose lookups, functions and assumptions a `Record` has, each under an export.
#[derive(Default)]
pub struct Applied(BTreeSet<(usize, std::rc::Rc<str>, bool)>);
