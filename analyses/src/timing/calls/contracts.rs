//! What the policy says of a function, applied to one call of it: `size`, `declassify` and `public_random`.

use lifter::Address;
use lifter::x86::registers::RAX;

use super::Arguments;
use crate::assumptions::timing::{BOOKKEEPING, DECLASSIFIED_BUFFERS, PUBLIC_RANDOM};
use crate::policy::{Depth, FunctionPolicy, RETURN, Size};
use crate::timing::domain::memory::{Extent, Memory};
use crate::timing::domain::pointers::Place;
use crate::timing::domain::word::Word;
use crate::timing::explanations::trails::Trail;
use crate::timing::facts::{Space, UNBOUNDED};
use crate::timing::interpreter::program::Demand;
use crate::timing::interpreter::{Interpreter, Outcome, Site, State};

type Buffer = (Word, (i64, i64));

/// What must be remembered from the start of a call.
pub struct Terms<'a> {
    contract: &'a FunctionPolicy,
    limits: usize,
    /// Only if something is declassified: the arguments, each with its least and greatest size, and memory.
    before: Option<(Vec<Buffer>, Memory)>,
}

impl<'a> Interpreter<'a> {
    fn size_range(&mut self, size: &Size, arguments: &Arguments, state: &mut State) -> (i64, i64) {
        let (mut least, mut most) = (0i128, 0i128);
        for (number, lengths) in size {
            let mut term = (*number as i128, *number as i128);
            for &position in lengths {
                let length = self.argument(arguments, position, state);
                let (low, high) = self.domain.refined(&length, &state.known).number.unsigned();
                // If the argument is an `int`, the upper half of its register means nothing.
                term = (term.0.saturating_mul(if high >> 32 == 0 { low } else { 0 }), term.1.saturating_mul(high));
            }
            (least, most) = (least.saturating_add(term.0), most.saturating_add(term.1));
        }
        (least.min(1 << 32) as i64, if most >= 1 << 32 { UNBOUNDED } else { most as i64 })
    }

    pub(super) fn begin_contract(
        &mut self,
        contract: &'a FunctionPolicy,
        arguments: &Arguments,
        state: &mut State,
    ) -> Terms<'a> {
        let mut terms = Terms { contract, limits: self.limits.len(), before: None };
        let mut sizes = vec![(0, UNBOUNDED); contract.args.len()];
        for (position, size) in &contract.sizes {
            sizes[*position] = self.size_range(size, arguments, state);
            let pointer = self.argument(arguments, *position, state);
            let place = self
                .domain
                .sets
                .sole(&pointer.provenance)
                .filter(|place| place.offsets.high + sizes[*position].1 < UNBOUNDED);
            self.limits.extend(place.map(|place| Extent {
                object: place.object,
                start: place.offsets.low,
                end: place.offsets.high + sizes[*position].1,
            }));
        }
        if !contract.declassify.is_empty() {
            let given = sizes
                .into_iter()
                .enumerate()
                .map(|(position, size)| (self.argument(arguments, position, state), size))
                .collect();
            terms.before = Some((given, state.memory.clone()));
        }
        self.contracts.push(contract);
        terms
    }

    pub(super) fn end_contract(&mut self, terms: Terms, outcome: Option<&mut Outcome>) {
        self.contracts.pop();
        self.limits.truncate(terms.limits);
        let (Some((given, before)), Some(Outcome { state, results })) = (terms.before, outcome) else { return };
        for place in &terms.contract.declassify {
            let result = results
                .iter_mut()
                .find(|result| result.0 == RAX)
                .map(|result| &mut result.1[0])
                .filter(|_| place.argument == RETURN);
            let (mut pointer, mut size) = match (result, terms.contract.position(&place.argument)) {
                (Some(result), _) if place.depth == Depth::Value => {
                    *result = self.domain.refined(result, &state.known).revealed();
                    continue;
                }
                (Some(result), _) => (*result, (0, UNBOUNDED)),
                (None, Some(position)) if place.depth != Depth::Value => given[position],
                _ => continue,
            };
            if let Some((start, end)) = place.span {
                (pointer, size) = (self.offset(&pointer, start), (end - start, end - start));
            }
            if place.depth == Depth::Pointee {
                (pointer, size) = (self.load_quietly(&pointer, 8, Demand::Kept, state), (0, UNBOUNDED));
            }
            let words: Vec<Word> = given.iter().map(|buffer| buffer.0).collect();
            self.declassify(&pointer, size, (&words, &before), state);
        }
    }

    /// Where a buffer of unknown length ends at the latest: before whatever else the call may have written there.
    fn end_of_buffer(&mut self, buffer: &Place, given: &[Word], state: &State) -> i64 {
        let Place { object, offsets } = *buffer;
        let mut others = self.reach_of(given, state).pointers;
        others.extend(given.iter().flat_map(|word| self.domain.sets.places(&word.provenance)));
        others.retain(|other| other.object == object && other != buffer);
        let next = others.iter().map(|other| other.offsets.low).filter(|&start| start > offsets.high).min();
        let end = match self.domain[object].region.space {
            Space::Data => {
                let starts = &self.subject.library.points_to().starts;
                starts
                    .get(starts.partition_point(|&start| start as i64 <= offsets.high))
                    .map_or(offsets.low, |&next| next as i64)
            }
            Space::Frame => UNBOUNDED,
            // It is a field of a record that the call was given too.
            _ if others.iter().any(|other| other.offsets.low < offsets.low) => offsets.low,
            _ => UNBOUNDED,
        };
        end.min(next.unwrap_or(UNBOUNDED))
    }

    /// Bytes that the buffer may not reach stay as secret as they were before the call.
    fn declassify(
        &mut self,
        pointer: &Word,
        (least, most): (i64, i64),
        (given, before): (&[Word], &Memory),
        state: &mut State,
    ) {
        let places = self.domain.sets.places(&pointer.provenance);
        for place in &places {
            // Another output may lie among the places that this one may have, as in an array of key pairs.
            let is_beside = |other: &Word| {
                !other.is_same_value(pointer)
                    && self.domain.sets.places(&other.provenance).iter().any(|other| {
                        let (own, theirs) = (place.offsets, other.offsets);
                        other.object == place.object && theirs.low < own.high + least.max(1) && own.low <= theirs.high
                    })
            };
            if (places.len() > 1 || place.offsets.stride > 0) && given.iter().any(is_beside) {
                continue;
            }
            let (object, mut end) = (place.object, (place.offsets.high + most).min(UNBOUNDED));
            if least < most {
                end = end.min(self.end_of_buffer(place, given, state).max(place.offsets.low + least));
                if self.domain[object].region.space != Space::Argument {
                    self.record.assumptions.entry(DECLASSIFIED_BUFFERS).or_default();
                }
            }
            let is_sure = places.len() == 1 && self.domain[object].is_single;
            let sure = place.offsets.high..if is_sure { place.offsets.low + least } else { -UNBOUNDED };
            let earlier = before.get(&self.domain, object).clone();
            let kept = earlier.between(place.offsets.low, end).iter().filter(|segment| segment.word.is_secret());
            let mut ranges = vec![(sure.start, sure.end)];
            let mut start = place.offsets.low;
            for segment in kept {
                ranges.push((start, segment.start));
                start = segment.end;
            }
            ranges.push((start, end));
            for (start, end) in ranges.into_iter().filter(|(start, end)| start < end) {
                self.reveal(&mut state.memory, Extent { object, start, end });
            }
        }
    }

    pub fn reveal(&mut self, memory: &mut Memory, extent: Extent) {
        if memory.get(&self.domain, extent.object).secrecy(extent.start, extent.end).is_some() {
            memory
                .get_mut(&self.domain, extent.object)
                .update(extent.start, extent.end, |segment| segment.word = segment.word.revealed());
        }
    }

    /// Whether a call need not be followed. What it is given may then hold anything public.
    pub(super) fn is_bookkeeping(
        &mut self,
        site: Site,
        function: Address,
        arguments: &Arguments,
        state: &mut State,
    ) -> bool {
        let Some(&count) = self.subject.bookkeeping.get(&function) else { return false };
        let given: Vec<Word> = (0..count).map(|position| self.argument(arguments, position, state)).collect();
        if self.secrecy_in_reach(&given, state).or_else(|| self.global_secrecy(state)).is_some() {
            return false;
        }
        self.fail_trial();
        self.assume(BOOKKEEPING, site);
        self.overwrite_reach(&given, Word::any(8), state);
        true
    }

    pub fn has_public_random(&self) -> bool {
        self.bulk.has_public_random() || self.contracts.iter().any(|contract| contract.public_random)
    }

    /// The trail of random bytes that are drawn now, unless the policy calls them public.
    pub fn randomness(&mut self) -> Option<Trail> {
        if self.has_public_random() {
            self.record.assumptions.entry(PUBLIC_RANDOM).or_default();
            return None;
        }
        self.self_tests.running.clear();
        Some(self.trails.source("random bytes"))
    }
}
