//! Finds the `Shape` of a call: what its arguments are, how its buffers overlap, and which of their bytes are secret.

use super::{Buffer, Input, SecretRun, Shape, Summary};
use crate::timing::calls::Arguments;
use crate::timing::domain::contents::Segment;
use crate::timing::domain::number::Number;
use crate::timing::domain::objects::{ObjectId, PAGE};
use crate::timing::domain::pointers::{Certainty, Offsets, Place};
use crate::timing::domain::word::{LONGEST, Word};
use crate::timing::explanations::trails::Trail;
use crate::timing::facts::{Space, UNBOUNDED};
use crate::timing::interpreter::access::{FAR, Length, Located};
use crate::timing::interpreter::{Interpreter, State};
use lifter::Address;
use lifter::x86::registers::{ZMM0, has};
use std::collections::BTreeSet;
use std::ops::Range;

const LARGEST_ALIGNMENT: u64 = 16;
/// A length below this needs no help from where it lies in a frame.
const LARGEST_LOCAL_BUFFER: u64 = 128;

/// A call's shape, and what stands behind that in the caller.
pub(super) struct Call {
    pub shape: Shape,
    /// By input.
    pub words: Vec<Word>,
    /// By buffer.
    pub pointers: Vec<Word>,
    /// By buffer, and then by input.
    pub trails: Vec<Trail>,
    /// Something is known of a public value that it reads.
    pub reads_known_values: bool,
    /// Buffers that may overlap at a distance that is not known.
    pub tangled: BTreeSet<usize>,
}

pub(super) enum Overlaps {
    None,
    /// For each buffer, the one that it is part of, and where.
    Known(Vec<(usize, i64)>),
    Unknown(BTreeSet<usize>),
}

impl Call {
    pub(super) fn move_buffers(&mut self, homes: &[(usize, i64)]) {
        for (_, input) in &mut self.shape.inputs {
            if let Input::Pointer { buffer, offset, .. } = input {
                (*buffer, *offset) = homes[*buffer];
            }
        }
    }
}

fn all_secret() -> Vec<SecretRun> {
    vec![SecretRun { bytes: -UNBOUNDED..UNBOUNDED, size: 1, number: Number::any(8, true) }]
}

/// Wide ranges come in few kinds, so that calls share a summary.
fn coarsened(word: &Word) -> Number {
    let (number, (low, high)) = (word.number, word.number.unsigned());
    if word.is_secret_data() {
        return Number::any(if number.maybe >> 32 == 0 { 32 } else { 64 }, true);
    }
    if number.is_secret() || number.span() < 1 << 20 || number.wraps_at().is_some() {
        return number;
    }
    let low = if low == 0 { 0 } else { 1 << low.min(128).ilog2() };
    let high = [i32::MAX as i128, u32::MAX as i128, LONGEST, u64::MAX as i128].into_iter().find(|&end| end >= high);
    Number::new(64, (low, high.unwrap_or(u64::MAX as i128)), 0, u64::MAX << number.maybe.trailing_zeros().min(7), 0)
}

/// Unless it `is_sure`, an access may stop short.
pub(super) fn length_of(bytes: &Range<i64>, is_sure: bool) -> Length {
    match bytes.end - bytes.start {
        _ if bytes.start <= -UNBOUNDED || bytes.end >= UNBOUNDED => Length::UNKNOWN,
        most if is_sure => Length::exactly(most),
        most => Length { most, ..Length::UNKNOWN },
    }
}

fn push_run(runs: &mut Vec<SecretRun>, next: SecretRun) {
    match runs.last_mut() {
        Some(last) if (last.bytes.end, last.size, last.number) == (next.bytes.start, next.size, next.number) => {
            last.bytes.end = next.bytes.end
        }
        _ => runs.push(next),
    }
}

impl Buffer {
    fn written(&self) -> impl Iterator<Item = &Range<i64>> {
        self.writes.iter().map(|write| &write.bytes)
    }

    /// From the first byte to the last.
    fn span<'r>(ranges: impl Iterator<Item = &'r Range<i64>>) -> Option<Range<i64>> {
        ranges.cloned().reduce(|all, one| all.start.min(one.start)..all.end.max(one.end))
    }
}

impl Interpreter<'_> {
    /// With one buffer for each pointer, and all of them secret.
    pub(super) fn shape_of(&mut self, function: Address, arguments: &Arguments, state: &State) -> Option<Call> {
        let (used, shape) =
            (self.subject.traits(function).inputs, Shape { function, inputs: vec![], secrets: vec![], is_worst: true });
        let mut call = Call {
            shape,
            words: vec![],
            pointers: vec![],
            trails: vec![],
            reads_known_values: false,
            tangled: BTreeSet::new(),
        };
        for &(location, lanes) in arguments.registers.iter().filter(|entry| has(used, entry.0)) {
            // A register that is left out holds anything public. What a wipe left in one needs no summary of its own.
            let says_nothing = |word: &Word| word.number.maybe == 0 || *word == Word::any(64);
            if location >= ZMM0 && lanes.iter().all(says_nothing) {
                continue;
            }
            for word in lanes {
                let word = self.domain.refined(word, &state.known);
                let input = self.input_for(&word, &mut call)?;
                call.shape.inputs.push((location, input));
                call.words.push(word);
            }
        }
        call.shape.secrets = vec![all_secret(); call.pointers.len()];
        Some(call)
    }

    fn input_for(&mut self, word: &Word, call: &mut Call) -> Option<Input> {
        if word.provenance.is_none() {
            return Some(Input::Number(coarsened(word)));
        }
        let is_sure = word.provenance.is_pointer() || self.domain.is_real(&word.provenance);
        (!word.is_secret() && word.provenance.certainty != Certainty::Distance).then_some(())?;
        let place = self.domain.sets.sole(&word.provenance).filter(|_| word.provenance.certainty == Certainty::Pointer);
        let address = place.filter(|place| place.object == ObjectId::DATA).and_then(|place| place.offsets.exact());
        if let Some(address) = address.filter(|&address| self.is_constant(address, address + 1)) {
            return Some(Input::Constant(address as Address));
        }
        let is_ours =
            place.is_some_and(|place| matches!(self.domain[place.object].region.space, Space::Frame | Space::Data));
        let range = if is_ours { (PAGE as i128, 1 << 56) } else { (0, u64::MAX as i128) };
        let alignment = if self.subject.traits(call.shape.function).may_test_alignment { LARGEST_ALIGNMENT } else { 1 };
        let known = word.number.stride().clamp(1, alignment) - 1;
        let number = Number::new(64, range, 0, !known | word.number.ones, word.number.ones & known);
        call.pointers.push(*word);
        Some(Input::Pointer { buffer: call.pointers.len() - 1, offset: 0, number, is_sure })
    }

    /// A caller may know how a length relates to the room in a buffer, as with `buffer + used` and `64 - used`.
    pub(super) fn knows_no_tighter_bound(&self, call: &Call, worst: &Summary) -> bool {
        let lengths = || call.words.iter().filter(|word| !word.provenance.is_pointer() && word.number.span() > 0);
        let is_bounded = |word: &Word| word.number.maybe < LARGEST_LOCAL_BUFFER;
        let field_of = |word: &Word| self.domain.field_of(word).filter(|field| !(field.is_local && is_bounded(word)));
        let fields = || lengths().filter_map(field_of);
        let is_short = |word: &Word| {
            word.number.nearest_zero(64).1 < FAR as i128 || field_of(word).is_some_and(|field| !field.is_local)
        };
        let has_length =
            lengths().any(|word| !word.is_secret() && !self.domain.is_real(&word.provenance) && is_short(word));
        let is_plain = |place: &Place| {
            (place.offsets.stride == 0 || place.offsets.high >= UNBOUNDED || !has_length)
                && fields().all(|field| field.object != place.object)
        };
        let mut indexed = worst.buffers.iter().zip(&call.pointers).filter(|(buffer, _)| buffer.is_indexed);
        indexed.all(|(_, pointer)| self.domain.sets.places(&pointer.provenance).iter().all(is_plain))
    }

    /// Of buffers where one is written, as in `multiply(x, x, y)`.
    pub(super) fn overlaps(&self, call: &Call, worst: &Summary) -> Overlaps {
        let touched = |buffer: &Buffer| Buffer::span(buffer.reads.iter().chain(buffer.written()));
        let (mut involved, mut is_known) = (BTreeSet::new(), true);
        let mut homes: Vec<(usize, i64)> = (0..call.pointers.len()).map(|buffer| (buffer, 0)).collect();
        for (second, later) in worst.buffers.iter().enumerate() {
            for (first, earlier) in worst.buffers[..second].iter().enumerate() {
                let pair = [call.pointers[first], call.pointers[second]];
                let spans = [
                    Buffer::span(earlier.written()).zip(touched(later)),
                    touched(earlier).zip(Buffer::span(later.written())),
                ];
                if spans.into_iter().flatten().any(|(one, two)| self.may_overlap(&pair, [one, two])) {
                    let (home, offset) = homes[first];
                    let joined = self.distance_between(&pair).map(|distance| (home, offset + distance));
                    is_known &= joined.is_some_and(|joined| homes[second].0 == second || homes[second] == joined);
                    homes[second] = joined.unwrap_or(homes[second]);
                    involved.extend([first, second]);
                }
            }
        }
        match (involved.is_empty(), is_known) {
            (true, _) => Overlaps::None,
            (false, true) => Overlaps::Known(homes),
            (false, false) => Overlaps::Unknown(involved),
        }
    }

    fn may_overlap(&self, pointers: &[Word; 2], [one, two]: [Range<i64>; 2]) -> bool {
        let domain = &self.domain;
        let [firsts, seconds] = pointers.each_ref().map(|pointer| domain.sets.places(&pointer.provenance));
        let is_lost = |pointer: &Word| domain.sets[pointer.provenance.set].escaped;
        pointers.iter().any(is_lost)
            || firsts.iter().any(|first| {
                seconds.iter().any(|second| {
                    (first.object == second.object || domain.may_be_same(first.object, second.object))
                        && first.offsets.low + one.start < second.offsets.high + two.end
                        && second.offsets.low + two.start < first.offsets.high + one.end
                })
            })
    }

    fn distance_between(&self, [one, two]: &[Word; 2]) -> Option<i64> {
        if one.linear.bits == 64 && (one.linear.terms, 64) == (two.linear.terms, two.linear.bits) {
            return Some(two.linear.constant.wrapping_sub(one.linear.constant)).filter(|apart| apart.abs() < 1 << 32);
        }
        let (first, second) = (self.domain.sets.sole(&one.provenance)?, self.domain.sets.sole(&two.provenance)?);
        (first.object == second.object && self.domain[first.object].is_single).then_some(())?;
        Some(second.offsets.exact()? - first.offsets.exact()?)
    }

    pub(super) fn locate_in(
        &mut self,
        pointer: &Word,
        bytes: &Range<i64>,
        length: &Length,
        store: bool,
        state: &State,
    ) -> Located {
        if bytes.start <= -UNBOUNDED {
            let anywhere = Word { provenance: pointer.provenance.moved_by(&Offsets::ANY), ..Word::any(64) };
            return self.locate(None, &anywhere, &Length::UNKNOWN, store, state);
        }
        let start = self.offset(pointer, bytes.start);
        self.locate(None, &start, length, store, state)
    }

    /// Notes which of the bytes that the call may read are secret. None if there is a pointer among them.
    pub(super) fn read_buffers(&mut self, call: &mut Call, worst: &Summary, state: &State) -> Option<()> {
        for (index, buffer) in worst.buffers.iter().enumerate() {
            let (mut runs, mut trail) = (vec![], None);
            for bytes in &buffer.reads {
                let located = self.locate_in(&call.pointers[index], bytes, &length_of(bytes, true), false, state);
                let start = match (&located.stretches[..], located.escaped) {
                    ([only], false) if bytes.start > -UNBOUNDED && bytes.end < UNBOUNDED => only.starts.exact(),
                    _ => None,
                };
                let mut is_blurred = false;
                for segment in self.all_segments(&located, state) {
                    call.reads_known_values |= self.take_as_data(&segment)?;
                    trail = trail.or(segment.word.secrecy());
                    is_blurred |= segment.word.is_secret() && start.is_none();
                    if let Some(start) = start.filter(|_| segment.word.is_secret()) {
                        let Segment { start, end, size, word, .. } = segment.as_data().moved(bytes.start - start);
                        push_run(&mut runs, SecretRun { bytes: start..end, size, number: word.number });
                    }
                }
                if is_blurred {
                    push_run(&mut runs, SecretRun { bytes: bytes.clone(), size: 1, number: Number::any(8, true) });
                }
            }
            self.record.uses_secret |= self.record.is_on && trail.is_some();
            call.shape.secrets[index] = runs;
            call.trails.push(trail.unwrap_or_default());
        }
        call.trails.extend(call.words.iter().map(|word| word.trail));
        call.shape.is_worst = false;
        // Through the overlap, any secret may get into any of their bytes.
        let in_buffer = call.shape.secrets.iter().position(|runs| !runs.is_empty()).map(|buffer| call.trails[buffer]);
        if let Some(trail) = in_buffer.or(call.words.iter().find_map(Word::secrecy)) {
            for &buffer in &call.tangled {
                (call.shape.secrets[buffer], call.trails[buffer]) = (all_secret(), trail);
            }
        }
        Some(())
    }

    /// What may be a pointer escapes, since a summary does not follow it. None if it is known to be one, and otherwise
    /// whether something is known of a public value.
    fn take_as_data(&mut self, segment: &Segment) -> Option<bool> {
        let word = &segment.word;
        (!self.domain.is_real(&word.provenance)).then_some(())?;
        self.domain.escape(&word.provenance);
        if let Some(inherited) = segment.inherited.filter(|_| !word.is_secret() || word.is_public_pointer) {
            self.lose_pointers_left_in(inherited.extent_of(segment));
        }
        Some(!word.is_secret() && (word.has_form() || word.number != Number::any(8 * segment.size as u32, false)))
    }
}
