//! Interprets a function on the inputs of a `Shape`, apart from any caller, and notes what it does.

use std::collections::BTreeSet;

use lifter::x86::registers::{Location, RAX};

use super::{Buffer, ExactAddress, Input, Lookup, Origin, Output, Shape, Summary, Trial, Write};
use crate::findings::LeakKind;
use crate::timing::Subject;
use crate::timing::domain::contents::Segment;
use crate::timing::domain::memory::Extent;
use crate::timing::domain::objects::ObjectId;
use crate::timing::domain::pointers::{Certainty, Offsets, Place};
use crate::timing::domain::word::Word;
use crate::timing::explanations::trails::Trail;
use crate::timing::facts::{Region, Space};
use crate::timing::interpreter::record::{Record, Touch};
use crate::timing::interpreter::walk::compacted;
use crate::timing::interpreter::{Interpreter, Lanes, Outcome, Refinement, State};

const BUDGET: u64 = 4_000_000;

pub(super) fn summarise(subject: &Subject, shape: &Shape) -> Option<Summary> {
    let record = Record { is_on: true, ..Record::default() };
    let mut interpreter = Box::new(Interpreter::new(subject, Refinement::default(), record));
    (interpreter.trial, interpreter.budget) =
        (Some(Trial { allows_branches: shape.is_worst, ..Trial::default() }), BUDGET.min(subject.settings.budget));
    let buffers: Vec<ObjectId> = (0..shape.secrets.len()).map(|index| interpreter.add_buffer(shape, index)).collect();
    let outcome = interpreter.try_out(shape, &buffers);
    let outcome = outcome?;
    interpreter.only_mixed_data(&buffers, &outcome).then_some(())?;
    interpreter.into_summary(&buffers, &outcome)
}

impl Interpreter<'_> {
    /// Ends a trial that has shown the function to do more than mix data.
    pub fn fail_trial(&mut self) {
        if self.trial.is_some() {
            self.budget = 0;
        }
    }

    fn numbered_source(&mut self, source: usize) -> Trail {
        self.trails.source(&source.to_string())
    }

    fn origin(&self, trail: Trail) -> Origin {
        let (source, mut trace) = self.trails.explain(trail, 0);
        trace.pop();
        Origin { source: source.parse().unwrap_or(0), trace }
    }

    /// Its first contents are `inherited`, so that bytes which a store may have missed can be told from the rest.
    fn add_buffer(&mut self, shape: &Shape, index: usize) -> ObjectId {
        let object = self.domain.add_given_object(Region::named(Space::Argument, ""));
        let (trail, mut contents) = (self.numbered_source(index), (*self.domain[object].initial).clone());
        let inherited = contents.segments()[0].inherited;
        for run in &shape.secrets[index] {
            let (start, end, word) = (run.bytes.start, run.bytes.end, Word { trail, ..run.number.into() });
            contents.replace(start, end, &[Segment { start, end, size: run.size, word, inherited }]);
        }
        self.domain[object].initial = contents.into();
        object
    }

    fn input_word(&mut self, input: Input, source: usize, buffers: &[ObjectId]) -> Word {
        match input {
            Input::Number(number) => Word { trail: self.numbered_source(source), ..number.into() },
            Input::Constant(address) => self.domain.library_address(address),
            Input::Pointer { buffer, offset, number, is_sure } => {
                self.domain[buffers[buffer]].is_real |= is_sure;
                let mut word = Word { number, ..self.domain.perhaps_pointer_to(buffers[buffer]) };
                word.provenance = word.provenance.moved_by(&Offsets::exactly(offset));
                word.provenance.certainty = if is_sure { Certainty::Pointer } else { Certainty::Either };
                self.domain.named(word)
            }
        }
    }

    fn try_out(&mut self, shape: &Shape, buffers: &[ObjectId]) -> Option<Outcome> {
        let mut registers: Vec<(Location, Lanes)> = vec![];
        for (index, &(location, input)) in shape.inputs.iter().enumerate() {
            let word = self.input_word(input, buffers.len() + index, buffers);
            match registers.last_mut().filter(|last| last.0 == location) {
                Some((_, lanes)) => lanes.push(word),
                None => registers.push((location, Lanes::from_elem(word, 1))),
            }
        }
        let passed: Vec<(Location, &[Word])> =
            registers.iter().map(|(location, lanes)| (*location, &lanes[..])).collect();
        self.run_alone(shape.function, &passed, true).ok()?
    }

    fn only_mixed_data(&self, buffers: &[ObjectId], outcome: &Outcome) -> bool {
        let (record, domain) = (&self.record, &self.domain);
        let is_described = |object: ObjectId| object == ObjectId::DATA || buffers.contains(&object);
        self.budget > 0
            && record.unknown.is_empty()
            && record.refinement.tables.is_empty()
            && outcome
                .state
                .memory
                .objects()
                .into_iter()
                .all(|object| is_described(object) || !domain[object].is_written)
            && domain[ObjectId::DATA].escaped_from.is_none()
    }

    fn into_summary(mut self: Box<Self>, buffers: &[ObjectId], outcome: &Outcome) -> Option<Summary> {
        let trial = self.trial.take()?;
        let (reads, written) = (compacted(trial.reads), compacted(trial.writes));
        let mut described = vec![];
        for &object in buffers {
            let own = reads.iter().filter(|read| read.object == object);
            described.push(Buffer {
                reads: own.map(|read| read.start..read.end).collect(),
                writes: self.writes_to(
                    written.iter().filter(|write| write.object == object),
                    buffers,
                    &outcome.state,
                )?,
                escapes: self.domain[object].escaped_from.is_some(),
                is_indexed: trial.indexed.contains(&object),
            });
        }
        let globals = written.iter().filter(|write| write.object == ObjectId::DATA);
        let global_writes = self.writes_to(globals, buffers, &outcome.state)?;
        global_writes
            .iter()
            .all(|write| !write.number.is_secret() && write.bytes.end - write.bytes.start <= 64)
            .then_some(())?;
        // The result of a search through a table says which algorithm runs.
        let is_search = described.iter().all(|buffer| buffer.writes.is_empty());
        let is_found = |result: &(Location, Lanes)| {
            self.domain.sets.places(&result.1[0].provenance).iter().any(|place| place.object == ObjectId::DATA)
        };
        (!is_search || !outcome.results.iter().filter(|result| result.0 == RAX).any(is_found)).then_some(())?;
        let mut results = vec![];
        for (location, lanes) in &outcome.results {
            let lanes = lanes.iter().map(|word| self.output(word, buffers, &outcome.state));
            results.push((*location, lanes.collect::<Option<_>>()?));
        }
        Some(Summary {
            buffers: described,
            global_writes,
            branches: self.record.sinks.keys().any(|sink| sink.2 == LeakKind::SecretBranch),
            rereads: trial.rereads,
            results,
            lookups: self.lookups(),
            functions: self.contexts.iter().map(|context| context.function).collect(),
            cost: self.steps.saturating_add(trial.saved_steps),
            global_reads: self.record.global_reads,
            assumptions: self.record.assumptions,
        })
    }

    /// None if it stores a pointer, other than one to the library in a global variable.
    fn writes_to<'e>(
        &mut self,
        written: impl Iterator<Item = &'e Extent>,
        buffers: &[ObjectId],
        state: &State,
    ) -> Option<Vec<Write>> {
        let mut writes = vec![];
        for &Extent { object, start, end } in written {
            for segment in state.memory.get(&self.domain, object).slice(start, end) {
                let word = self.domain.refined(&segment.word, &state.known);
                let places = self.domain.sets.places(&word.provenance);
                let is_pointer = |object: ObjectId| self.domain[object].is_real || buffers.contains(&object);
                let is_kept = |place: &&Place| object == ObjectId::DATA && place.object == ObjectId::DATA;
                places.iter().all(|place| is_kept(&place) || !is_pointer(place.object)).then_some(())?;
                // A variable that may keep what it held is described by the write's being weak.
                let is_sure = segment.inherited.is_none();
                let is_whole =
                    places.iter().all(|place| is_kept(&place)) && !self.domain.sets[word.provenance.set].escaped;
                (object != ObjectId::DATA || is_whole || !places.iter().any(|place| is_kept(&place))).then_some(())?;
                writes.push(Write {
                    bytes: segment.start..segment.end,
                    size: segment.size,
                    number: word.number,
                    origin: word.secrecy().map(|trail| self.origin(trail)).unwrap_or_default(),
                    is_sure,
                    pointees: places.iter().filter(is_kept).map(|place| place.offsets).collect(),
                    certainty: word.provenance.certainty,
                });
            }
        }
        Some(writes)
    }

    /// None if it surely points elsewhere than into a buffer, and so is likely to be meant as a result.
    fn output(&mut self, word: &Word, buffers: &[ObjectId], state: &State) -> Option<Output> {
        let word = self.domain.refined(word, &state.known);
        let mut pointees = vec![];
        for place in self.domain.sets.places(&word.provenance) {
            match buffers.iter().position(|&buffer| buffer == place.object) {
                Some(buffer) => pointees.push((buffer, place.offsets)),
                None => self.extent_behind(place, false).is_none_or(|_| place.object != ObjectId::DATA).then_some(())?,
            }
        }
        let origin = word.secrecy().map(|trail| self.origin(trail)).unwrap_or_default();
        let is_sure = word.provenance.certainty == Certainty::Pointer && !word.is_secret();
        let exact = self.domain.sets.sole(&word.provenance).filter(|_| is_sure).and_then(|place| {
            let offset = place.offsets.exact()?;
            match pointees[..] {
                [(buffer, _)] => Some(ExactAddress::InBuffer { buffer, offset }),
                _ => (place.object == ObjectId::DATA).then_some(ExactAddress::Constant(offset as u64)),
            }
        });
        Some(Output { number: word.number, origin, pointees, exact })
    }

    fn lookups(&self) -> Vec<Lookup> {
        let mut lookups = vec![];
        for (&(function, instruction, _), sink) in
            self.record.sinks.iter().filter(|sink| sink.0.2 == LeakKind::SecretAddress)
        {
            let named = |name: &std::rc::Rc<str>| (!name.is_empty()).then(|| name.to_string());
            let exports: BTreeSet<Option<String>> = sink.exports.iter().map(named).collect();
            lookups.push(Lookup {
                function,
                instruction,
                origin: self.origin(sink.trail),
                exports,
                touch: Touch::default(),
            });
        }
        for ((site, _), touch) in &self.record.touches {
            let place = (self.function_at(*site), site.instruction);
            if let Ok(index) = lookups.binary_search_by_key(&place, |lookup| (lookup.function, lookup.instruction)) {
                lookups[index].touch.include(touch);
            }
        }
        lookups
    }
}
