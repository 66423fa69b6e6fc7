//! Bounds a write whose index or length was read from the object that it goes into.
//!
//! All of this rests on one assumption, which the report prints: an array does not contain its own index.

use smallvec::SmallVec;

use super::access::{FAR, Length, SMALLEST_BUFFER};
use super::{Interpreter, State};
use crate::timing::domain::contents::Segment;
use crate::timing::domain::linear::{Field, Form, Symbol};
use crate::timing::domain::objects::ObjectId;
use crate::timing::domain::pointers::Place;
use crate::timing::facts::{Space, UNBOUNDED};

const FEWEST_ELEMENTS: i64 = 4;

pub(super) struct IndexedWrite<'a> {
    pub place: Place,
    /// From the start of the object.
    pub offset: Option<Form>,
    /// Where it goes for an index of zero.
    pub origin: i64,
    pub length: &'a Length,
    /// Its end is not known.
    pub overruns: bool,
}

/// The bytes that a write may change.
pub(super) struct Bounds {
    pub low: i64,
    pub end: i64,
    pub spared: SmallVec<[Field; 1]>,
}

impl IndexedWrite<'_> {
    fn terms(&self) -> impl Iterator<Item = (Symbol, i64)> + '_ {
        self.offset.iter().flat_map(|offset| offset.terms.iter())
    }

    fn stride(&self, index: Symbol) -> Option<i64> {
        self.terms().find(|term| term.0 == index).map(|term| term.1)
    }
}

impl Interpreter<'_> {
    /// Says whether the assumption was used.
    pub(super) fn bound_by_own_fields(&mut self, write: &IndexedWrite, bounds: &mut Bounds, state: &State) -> bool {
        let (object, mut is_assumed) = (write.place.object, false);
        for (symbol, _) in write.terms().chain(write.length.form.iter().flat_map(|length| length.terms.iter())) {
            let is_usable = |field: &Field| {
                field.object == object
                    && field.start != write.origin
                    && state.memory.get(&self.domain, object).secrecy(field.start, field.end).is_none()
            };
            if let Some(field) = self.domain.symbols[symbol].field.filter(is_usable) {
                is_assumed |= self.bound_by_field(write, (symbol, field), bounds, state);
            }
        }
        is_assumed
    }

    fn bound_by_field(
        &mut self,
        write: &IndexedWrite,
        (symbol, field): (Symbol, Field),
        Bounds { low, end, spared }: &mut Bounds,
        state: &State,
    ) -> bool {
        let (origin, stride, least) = (write.origin, write.stride(symbol), write.length.least);
        let (room, last_start) = (self.room_before_field(write, field), self.last_buffer(write, state));
        if self.may_pass_field(write, (symbol, field), room, last_start) {
            spared.push(field);
            return true;
        }
        let known = &mut self.domain[field.object].index_fields;
        if stride.is_some() && !field.is_local && !known.contains(&field.start) {
            known.push(field.start);
        }
        // The top of an empty stack is -1.
        let first =
            origin - stride.filter(|&stride| field.end - field.start < 8 || stride == origin).unwrap_or(0).max(0);
        let counts_up = write.offset.is_some() && write.terms().all(|(_, factor)| factor > 0);
        let starts_later = counts_up && room >= SMALLEST_BUFFER && *low < first;
        *low = if starts_later { first } else { *low };
        let (follows_buffer, precedes_buffer) = (room >= SMALLEST_BUFFER.max(least), field.end <= origin);
        if write.overruns && (follows_buffer || precedes_buffer) {
            *low = if counts_up { first.max(*low) } else { *low };
            *low = if precedes_buffer { field.end.max(*low) } else { *low };
            let counts_bytes = stride.map(|stride| self.domain.symbols.counts_bytes((symbol, stride)));
            if follows_buffer {
                // Each record of an array may have an index of its own.
                let is_array = counts_bytes == Some(false);
                *end = if is_array { field.start } else { self.end_before_index(last_start, field, state) }.min(*end);
            }
            if counts_bytes == Some(true) {
                *end = self.end_before_method(field.object, last_start, state).min(*end);
            }
        } else if follows_buffer && (*low + least..*end).contains(&field.start) {
            *end = field.start;
        } else if field.end > *low && field.start < *end {
            spared.push(field);
        } else {
            return starts_later;
        }
        true
    }

    /// The size of the buffer, if the field follows it.
    fn room_before_field(&self, write: &IndexedWrite, field: Field) -> i64 {
        // A test may have shown that the index is near the end of its buffer.
        let constant = write.offset.filter(|_| write.origin < field.start).map(|offset| offset.constant);
        let start =
            constant.map_or(write.origin, |constant| constant.max(-FAR as i128).min(write.origin as i128) as i64);
        // `ctx->bytes[ctx->used - 16]` seems to start before the context.
        let is_record = !matches!(self.domain[field.object].region.space, Space::Frame | Space::Thread);
        field.start - if is_record { start.max(0) } else { start }
    }

    /// Whether the write may be meant for bytes beyond a field that lies after its origin.
    fn may_pass_field(&self, write: &IndexedWrite, (symbol, field): (Symbol, Field), room: i64, last: i64) -> bool {
        let (origin, stride) = (write.origin, write.stride(symbol));
        let steps_to_next_record = write.terms().any(|(_, factor)| origin.saturating_add(factor) >= field.end);
        let may_copy_whole_record = stride.is_none() && origin == 0 && room < 2 * SMALLEST_BUFFER;
        // With room for so few elements, it is more likely `words[count - 2]` of an array behind the count.
        let counts_back = stride.is_some_and(|stride| {
            (1..FEWEST_ELEMENTS * stride).contains(&room) && !self.domain.symbols.counts_bytes((symbol, stride))
        });
        may_copy_whole_record || counts_back || (origin < field.start && (steps_to_next_record || last >= field.end))
    }

    /// The greatest offset that does not come from a field, as `sending ? ctx->tx : ctx->rx` gives two. If there is
    /// none, the origin.
    fn last_buffer(&self, write: &IndexedWrite, state: &State) -> i64 {
        let mut indices = write.terms().filter(|&(symbol, _)| self.domain.symbols[symbol].field.is_some());
        let rest = write.offset.and_then(|offset| {
            indices.try_fold(offset, |rest, (symbol, factor)| rest.plus(&Form::of(symbol), -factor))
        });
        let high = rest.map_or(UNBOUNDED as i128, |rest| state.known.bounds(&self.domain.symbols, &rest).1);
        let high = high.clamp(write.origin as i128, write.place.offsets.high.max(write.origin) as i128) as i64;
        if high - write.origin < FAR { high } else { write.origin }
    }

    /// Where a buffer ends at the latest: at its own index or length, or at that of a buffer between the two.
    fn end_before_index(&self, start: i64, own: Field, state: &State) -> i64 {
        let contents = state.memory.get(&self.domain, own.object);
        let is_between = |&at: &i64| at >= start + 2 * SMALLEST_BUFFER && contents.secrecy(at, at + 1).is_none();
        self.domain[own.object].index_fields.iter().copied().filter(is_between).fold(own.start, i64::min)
    }

    /// A buffer of bytes does not contain a pointer to one of the library's functions.
    fn end_before_method(&self, object: ObjectId, start: i64, state: &State) -> i64 {
        let fields = state.memory.get(&self.domain, object).between(start + 2 * SMALLEST_BUFFER, UNBOUNDED);
        let is_method = |field: &&Segment| {
            (field.size, field.end - field.start) == (8, 8)
                && field.word.provenance.is_pointer()
                && !self.functions_in(&field.word).is_empty()
        };
        fields.iter().find(is_method).map_or(UNBOUNDED, |field| field.start)
    }
}
