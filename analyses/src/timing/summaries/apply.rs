//! Decides whether a summary may stand in for a call, and does to the caller's state what it says.

use std::ops::Range;
use std::sync::Arc;

use lifter::Address;
use lifter::x86::registers::RAX;

use super::shapes::{Call, Overlaps, length_of};
use super::{Buffer, ExactAddress, Origin, Output, Summary, Write};
use crate::findings::LeakKind;
use crate::timing::calls::Arguments;
use crate::timing::domain::contents::Segment;
use crate::timing::domain::memory::Extent;
use crate::timing::domain::number::Number;
use crate::timing::domain::objects::ObjectId;
use crate::timing::domain::pointers::{Certainty, Offsets, Place, Provenance};
use crate::timing::domain::word::Word;
use crate::timing::explanations::trails::Trail;
use crate::timing::facts::UNBOUNDED;
use crate::timing::interpreter::{Interpreter, Lanes, Outcome, Site, State};

/// A shorter call is interpreted, which keeps all that is known of the values.
const CHEAPEST: u64 = 300;
/// A shorter call that may fail is interpreted too, so that its caller can tell the outcomes apart.
const LONG_CALL: u64 = 10_000;
const LARGEST_RECORD: i64 = 4096;
/// With fewer steps than this for each byte that it writes, a function may well be copying known values.
const STEPS_OF_MIXING: u64 = 24;

impl Interpreter<'_> {
    /// How a call comes back, if a summary can say. The state is then taken.
    pub fn summarised(
        &mut self,
        site: Site,
        function: Address,
        arguments: &Arguments,
        is_tested: bool,
        state: &mut State,
    ) -> Option<Outcome> {
        let subject = self.subject;
        (!self.record.in_detail && subject.traits(function).is_worth_summarising).then_some(())?;
        let mut call = self.shape_of(function, arguments, state)?;
        let mut worst = subject.summaries.get(subject, &call.shape).filter(|worst| worst.cost >= CHEAPEST)?;
        (self.threads.is_empty() && self.knows_no_tighter_bound(&call, &worst)).then_some(())?;
        // Keeping its paths apart may show that an index stays clear of a field. A leaf only writes its blocks.
        let is_in_record = |buffer: &Buffer| {
            let is_near = |write: &Write| write.bytes.start > -LARGEST_RECORD && write.bytes.end < LARGEST_RECORD;
            buffer.is_indexed && buffer.writes.iter().all(is_near) && worst.functions.len() > 1
        };
        if self.trial.is_none() && worst.buffers.iter().any(is_in_record) {
            self.record.refinement.split.insert(function);
            (!self.refinement.split.contains(&function)).then_some(())?;
        }
        match self.overlaps(&call, &worst) {
            Overlaps::None => {}
            Overlaps::Known(homes) => {
                call.move_buffers(&homes);
                worst = subject.summaries.get(subject, &call.shape)?;
            }
            Overlaps::Unknown(buffers) => call.tangled = Some(buffers).filter(|_| !worst.rereads)?,
        }
        self.read_buffers(&mut call, &worst, state)?;
        let summary = subject.summaries.get(subject, &call.shape)?;
        (self.loses_little(&call, &worst, &summary) && self.has_plain_globals(&summary, state)).then_some(())?;
        let may_fail = |(location, lanes): &(_, Vec<Output>)| {
            *location == RAX && lanes[0].number.span() > 0 && !lanes[0].number.is_secret()
        };
        (!is_tested || summary.cost > LONG_CALL || !summary.results.iter().any(may_fail)).then_some(())?;
        // A test of what it is given may have come out the other way with the secrets.
        let is_allowed_for = |(own, worst): (&Buffer, &Buffer)| {
            own.reads.iter().all(|read| worst.reads.iter().any(|wide| wide.start <= read.start && read.end <= wide.end))
        };
        summary.buffers.iter().zip(&worst.buffers).all(is_allowed_for).then_some(())?;
        (!self.names_own_buffer(&call, &summary)).then_some(())?;
        self.note_throw(&state.memory);
        self.write_buffers(&call, &summary, state);
        self.write_globals(&summary, state);
        self.note_throw(&state.memory);
        self.record_summary(site, &call, &summary);
        self.steps += 40;
        self.trial.iter_mut().for_each(|trial| trial.saved_steps = trial.saved_steps.saturating_add(summary.cost));
        Some(Outcome { results: self.results_of(&call, &summary), state: std::mem::take(state) })
    }

    fn loses_little(&self, call: &Call, worst: &Summary, summary: &Summary) -> bool {
        let writes = || summary.buffers.iter().flat_map(|buffer| &buffer.writes);
        let written: i64 = writes().map(|write| (write.bytes.end - write.bytes.start).min(1 << 12)).sum();
        let is_vague = |number: &Number| !number.is_secret() && number.span() > 0;
        let is_safe_to_forget = summary.lookups.is_empty() || !worst.branches;
        let mixes = self.subject.traits(call.shape.function).mixes || summary.cost >= STEPS_OF_MIXING * written as u64;
        let has_no_use_for_them = written > 0 && (mixes || !writes().any(|write| is_vague(&write.number)));
        !call.reads_known_values || (is_safe_to_forget && has_no_use_for_them)
    }

    /// Whether the caller knows nothing of the variables that the summary took for any public value, and they lead to no
    /// secret.
    fn has_plain_globals(&self, summary: &Summary, state: &State) -> bool {
        if summary.global_reads.is_empty() {
            return true;
        }
        let reads = summary.global_reads.iter().copied().collect();
        let behind = state.memory.reach(&self.domain, reads, |place| self.extent_behind(place, false));
        behind.secrecy.is_none()
            && !behind.escaped
            && summary.global_reads.iter().all(|read| {
                let segments = state.memory.get(&self.domain, read.object).between(read.start, read.end);
                segments.iter().all(|segment| {
                    let word = &segment.word;
                    !word.is_secret() && word.number.span() > 0 && !self.domain.is_real(&word.provenance)
                })
            })
    }

    /// Whether a buffer is a variable that the function also uses by name. The summary took them for different memory.
    fn names_own_buffer(&self, call: &Call, summary: &Summary) -> bool {
        let written = || {
            summary.global_writes.iter().map(|write| Extent {
                object: ObjectId::DATA,
                start: write.bytes.start,
                end: write.bytes.end,
            })
        };
        summary.buffers.iter().zip(&call.pointers).any(|(buffer, pointer)| {
            self.domain.sets.places(&pointer.provenance).iter().any(|place| {
                let at = |bytes: &Range<i64>| Extent {
                    object: place.object,
                    start: place.offsets.low + bytes.start,
                    end: place.offsets.high + bytes.end,
                };
                let is_read = |bytes: Extent| summary.global_reads.iter().any(|read| read.overlaps(&bytes));
                let is_written = |bytes: Extent| written().any(|write| write.overlaps(&bytes));
                buffer.reads.iter().map(at).any(is_written)
                    || buffer
                        .writes
                        .iter()
                        .map(|write| at(&write.bytes))
                        .any(|bytes| is_read(bytes) || is_written(bytes))
            })
        })
    }

    fn word_from(&mut self, call: &Call, number: Number, origin: &Origin) -> Word {
        let mut word = Word::from(number);
        if number.is_secret() {
            word.trail = self.trail_from(call, origin);
        }
        word
    }

    fn trail_from(&mut self, call: &Call, origin: &Origin) -> Trail {
        origin.trace.iter().fold(call.trails[origin.source], |trail, &at| self.trails.through(trail, at))
    }

    fn write_buffers(&mut self, call: &Call, summary: &Summary, state: &mut State) {
        for (index, (buffer, pointer)) in summary.buffers.iter().zip(&call.pointers).enumerate() {
            if buffer.escapes {
                self.domain.escape(&pointer.provenance);
            }
            let adjoining = |one: &Write, two: &Write| one.bytes.end == two.bytes.start && one.is_sure == two.is_sure;
            for block in buffer.writes.chunk_by(adjoining) {
                let bytes = block[0].bytes.start..block[block.len() - 1].bytes.end;
                let segment = |write: &Write| {
                    let word = self.word_from(call, write.number, &write.origin);
                    Segment::elements(write.bytes.start, write.bytes.end, write.size, word)
                };
                let mut pattern: Vec<Segment> = block.iter().map(segment).collect();
                if bytes.start <= -UNBOUNDED {
                    pattern = vec![Segment::bytes(0, UNBOUNDED, self.blur(&pattern))];
                } else {
                    pattern.iter_mut().for_each(|segment| *segment = segment.moved(-bytes.start));
                }
                let length = length_of(&bytes, block[0].is_sure && !call.tangled.contains(&index));
                let located = self.locate_in(pointer, &bytes, &length, true, state);
                self.write_block(&located, &pattern, &length, None, state);
            }
        }
    }

    fn write_globals(&mut self, summary: &Summary, state: &mut State) {
        for write in &summary.global_writes {
            let mut word = Word::from(write.number);
            if !write.pointees.is_empty() {
                let places = write.pointees.iter().map(|&offsets| Place { object: ObjectId::DATA, offsets });
                word.provenance = self.domain.provenance_of(places.collect(), false, write.certainty);
            }
            let (address, length) =
                (self.domain.library_address(write.bytes.start as u64), length_of(&write.bytes, write.is_sure));
            let located = self.locate(None, &address, &length, true, state);
            self.write_block(&located, &[Segment::elements(0, length.most, write.size, word)], &length, None, state);
        }
    }

    fn results_of(&mut self, call: &Call, summary: &Summary) -> Vec<(lifter::x86::registers::Location, Lanes)> {
        let mut results = vec![];
        for (location, outputs) in &summary.results {
            results.push((*location, outputs.iter().map(|output| self.result_of(call, output)).collect()));
        }
        results
    }

    fn result_of(&mut self, call: &Call, output: &Output) -> Word {
        match output.exact {
            Some(ExactAddress::InBuffer { buffer, offset }) => return self.offset(&call.pointers[buffer], offset),
            Some(ExactAddress::Constant(address)) => return self.domain.library_address(address),
            None => {}
        }
        let mut word = self.word_from(call, output.number, &output.origin);
        let moved = |&(buffer, offsets): &(usize, Offsets)| call.pointers[buffer].provenance.moved_by(&offsets);
        let all = output.pointees.iter().map(moved).fold(Provenance::NONE, |all, one| self.domain.unite(&all, &one));
        if !all.is_none() {
            word.provenance = all.with(if output.pointees.len() > 1 { Certainty::Distance } else { Certainty::Either });
        }
        word
    }

    /// The functions in a summary all count as called from the one site.
    fn record_summary(&mut self, site: Site, call: &Call, summary: &Arc<Summary>) {
        let export =
            self.subject.name_of(call.shape.function).map_or(self.contexts[site.context].export.clone(), Into::into);
        if !self.applied.0.insert((Arc::as_ptr(summary) as usize, export.clone(), self.record.is_on)) {
            return;
        }
        self.record.global_reads.extend(&summary.global_reads);
        for (assumption, sites) in &summary.assumptions {
            self.record.assumptions.entry(*assumption).or_default().extend(sites);
        }
        for &function in &summary.functions {
            let context = self.context_for(Some(site), function, None);
            self.record.contexts.extend(self.record.is_on.then_some(context));
        }
        for lookup in summary.lookups.iter().filter(|_| self.record.is_on).collect::<Vec<_>>() {
            let (context, trail) =
                (self.context_for(Some(site), lookup.function, None), self.trail_from(call, &lookup.origin));
            let sink = self.record.sink((lookup.function, lookup.instruction, LeakKind::SecretAddress), trail);
            sink.exports.extend(lookup.exports.iter().map(|name| name.as_deref().map_or(export.clone(), Into::into)));
            let site = Site { context, instruction: lookup.instruction };
            self.record.touches.entry((site, false)).or_default().include(&lookup.touch);
        }
    }
}
