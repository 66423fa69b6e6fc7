//! Which bytes an address may name, and whether a secret picks them.

use std::collections::BTreeSet;

use lifter::ir::OpId;
use smallvec::{SmallVec, smallvec};

use super::own_index::{Bounds, IndexedWrite};
use super::record::Touch;
use super::{Activation, Frame, Interpreter, Site, State};
use crate::assumptions::timing::{ALIGNED_ELEMENTS, FUNCTION_TABLES, INDEX_IN_BUFFER, POINTERS_OUTLAST_BUFFERS, SIZES};
use crate::findings::LeakKind;
use crate::timing::domain::linear::{Field, Form};
use crate::timing::domain::memory::Extent;
use crate::timing::domain::number::Number;
use crate::timing::domain::objects::{ObjectId, PAGE};
use crate::timing::domain::pointers::{Offsets, Place};
use crate::timing::domain::word::Word;
use crate::timing::explanations::trails::Trail;
use crate::timing::facts::{LINE, Space, UNBOUNDED};

/// A store with no more places to go than this is followed to each.
pub const FEW: i64 = 64;
/// An access that may reach further than this has no known end.
pub const FAR: i64 = 1 << 16;
/// At least this much of what precedes the variables is the loader's. A range that starts there is `variable[-1]` and on.
pub const LOADER_TABLES: i64 = 256;
/// Fewer bytes before an index are a header, and no buffer that it counts.
pub(super) const SMALLEST_BUFFER: i64 = 8;

/// How many bytes an access takes.
#[derive(Clone, Copy)]
pub struct Length {
    pub form: Option<Form>,
    pub least: i64,
    pub most: i64,
    pub secrecy: Option<Trail>,
}

impl Length {
    pub const UNKNOWN: Self = Self { form: None, least: 0, most: UNBOUNDED, secrecy: None };

    pub fn exactly(bytes: i64) -> Self {
        Self { form: Some(Form::constant(bytes as i128)), least: bytes, most: bytes, secrecy: None }
    }
}

/// Where in one object an access may fall.
#[derive(Clone)]
pub struct Stretch {
    pub object: ObjectId,
    pub starts: Offsets,
    pub end: i64,
    /// The fields that a store's index or length was read from, which it leaves alone.
    pub spared: SmallVec<[Field; 1]>,
    /// It has no known end but what is assumed of it.
    pub overruns: bool,
    /// Even so, the bytes before this are what it is meant for.
    pub meant_end: i64,
}

impl Stretch {
    pub fn extent(&self) -> Extent {
        Extent { object: self.object, start: self.starts.low, end: self.end }
    }
}

pub struct Located {
    pub address: Word,
    pub stretches: SmallVec<[Stretch; 1]>,
    /// It may also fall in anything that has escaped.
    pub escaped: bool,
}

pub fn saturated(offset: i64) -> i64 {
    if (1 << 44..1 << 48).contains(&offset) || offset >= 1 << 49 { UNBOUNDED } else { offset }
}

impl Interpreter<'_> {
    pub fn locate(
        &mut self,
        site: Option<Site>,
        address: &Word,
        length: &Length,
        store: bool,
        state: &State,
    ) -> Located {
        let only =
            self.domain.sets.sole(&address.provenance).filter(|place| {
                place.offsets.stride == 0 && length.least == length.most && place.object != ObjectId::NULL
            });
        let mut located = match only.filter(|place| {
            (place.offsets.low < 8 || self.domain[place.object].region.space != Space::Frame)
                && !self.may_be_in_alloca(place)
        }) {
            Some(Place { object, offsets }) => {
                let stretch = Stretch {
                    object,
                    starts: offsets,
                    end: offsets.low + length.most,
                    spared: smallvec![],
                    overruns: false,
                    meant_end: -UNBOUNDED,
                };
                Located { address: *address, stretches: smallvec![stretch], escaped: false }
            }
            None => self.locate_indexed(site, address, length, store, state),
        };
        if let ([stretch], false) = (&located.stretches[..], located.escaped) {
            self.domain[stretch.object].is_real = true;
        }
        for index in 0..if store { 0 } else { located.stretches.len() } {
            if self.domain[located.stretches[index].object].parent.is_some() {
                let own = located.stretches[index].clone();
                located.stretches.extend(
                    self.domain.aliases(own.object).into_iter().map(|object| Stretch { object, ..own.clone() }),
                );
            }
        }
        for stretch in &located.stretches {
            self.keep_to_sketch(stretch.extent());
        }
        if let Some(trial) = self.trial.as_mut().filter(|_| !store) {
            let is_buffer = |stretch: &&Stretch| self.domain[stretch.object].region.space == Space::Argument;
            for bytes in located.stretches.iter().filter(is_buffer).map(Stretch::extent) {
                let found = state.memory.get(&self.domain, bytes.object).between(bytes.start, bytes.end);
                trial.rereads |=
                    found.iter().any(|segment| segment.word.number != Number::any(8 * segment.size as u32, true));
                trial.reads.push(bytes);
            }
        }
        if let Some(site) = site.filter(|_| self.record.in_detail || located.address.is_secret()) {
            self.touch(site, &located, length.most, store);
        }
        located
    }

    /// With a known size, code may get to an `alloca` at a known distance from the older stack pointer.
    #[inline]
    fn may_be_in_alloca(&self, place: &Place) -> bool {
        let is_below = |frame: &Frame| frame.allocas.iter().any(|&(_, top)| place.offsets.low < top);
        self.has_allocas && self.frames.get(&place.object).is_some_and(is_below)
    }

    fn locate_indexed(
        &mut self,
        site: Option<Site>,
        address: &Word,
        length: &Length,
        store: bool,
        state: &State,
    ) -> Located {
        self.steps += 8;
        let address = self.domain.refined(address, &state.known);
        let is_null = address.provenance.is_none() && address.number.maybe < PAGE;
        let escaped = !is_null && (address.provenance.is_none() || self.domain.sets[address.provenance.set].escaped);
        let form = (address.linear.bits == 64).then(|| self.domain.form(&address, 64, &state.known)).flatten();
        let bases = form.and_then(|form| self.domain.bases(&form)).unwrap_or_default();
        let mut pending: SmallVec<[(Place, Option<Form>); 2]> = smallvec![];
        for place in
            self.domain.sets.places(&address.provenance).into_iter().filter(|place| place.object != ObjectId::NULL)
        {
            let from_base = |&base: &_| {
                let start = self
                    .domain
                    .sets
                    .sole(&self.domain.symbols[base].provenance)
                    .filter(|start| start.object == place.object)?;
                Some(form?.minus(&Form::of(base))?.shifted(start.offsets.exact()? as i128))
            };
            pending.push((place, bases.iter().find_map(from_base)));
        }
        let (mut stretches, mut allocas) = (smallvec![], BTreeSet::new());
        while let Some((place, offset)) = pending.pop() {
            // Where it points for an index of zero, or else the end that it does not run away from.
            let ends = [place.offsets.low, place.offsets.high].into_iter().find(|end| end.abs() < UNBOUNDED);
            let origin = offset
                .map(|offset| offset.constant.clamp(place.offsets.low as i128, place.offsets.high as i128) as i64)
                .or(ends);
            if let Some(frame) = self.frames.get(&place.object) {
                let below =
                    frame.allocas.iter().filter(|&&(object, top)| place.offsets.low < top && allocas.insert(object));
                pending.extend(below.map(|&(object, _)| (Place { object, offsets: Offsets::ANY }, None)));
                if let Some(link) = frame.link.filter(|_| origin.is_some_and(|origin| origin >= 8)) {
                    let callers = self.domain.sets.places(&link.provenance).into_iter();
                    let moved = |top: Place| {
                        (
                            Place { offsets: top.offsets.plus(&place.offsets), ..top },
                            offset.zip(top.offsets.exact()).map(|(offset, top)| offset.shifted(top as i128)),
                        )
                    };
                    pending.extend(callers.filter(|top| top.object != place.object).map(moved));
                    if place.offsets.low >= 0 {
                        continue;
                    }
                }
            }
            if site.is_some() && self.missing_caller == Some(place.object) {
                self.stop_at_missing_caller();
            }
            stretches.extend(self.stretch(site, place, (offset, origin), length, store, state));
        }
        Located { address, stretches, escaped }
    }

    fn stretch(
        &mut self,
        site: Option<Site>,
        place: Place,
        (offset, origin): (Option<Form>, Option<i64>),
        length: &Length,
        store: bool,
        state: &State,
    ) -> Option<Stretch> {
        let (object, mut low, mut end) = (place.object, place.offsets.low, saturated(place.offsets.high + length.most));
        let beyond = offset
            .zip(length.form)
            .filter(|_| length.least < length.most && low > -UNBOUNDED)
            .and_then(|(offset, length)| offset.plus(&length, 1));
        if let Some(beyond) = beyond {
            end = end.min(saturated(
                state.known.bounds(&self.domain.symbols, &beyond).1.clamp(low as i128, UNBOUNDED as i128) as i64,
            ));
        }
        let (overruns, spared) = (end - low > FAR, smallvec![]);
        let mut assumed = None;
        let is_method = overruns && object == ObjectId::DATA && !store && (length.least, length.most) == (8, 8);
        if let Some(starts) = origin.filter(|_| is_method).and_then(|origin| self.function_table_at(origin)) {
            site.inspect(|&site| self.assume(FUNCTION_TABLES, site));
            return Some(Stretch {
                object,
                starts,
                end: starts.high + 8,
                spared,
                overruns: false,
                meant_end: -UNBOUNDED,
            });
        }
        if let Some(origin) = origin.filter(|_| overruns) {
            if let Some(limit) = self
                .limits
                .iter()
                .rev()
                .find(|limit| store && limit.object == object && (limit.start..limit.end).contains(&origin))
            {
                (low, end, assumed) = (low.max(limit.start), end.min(limit.end), Some(SIZES));
            }
            if object == ObjectId::DATA {
                let (start, stop) = self.data_around(origin);
                (low, end) = (low.max(start), end.min(stop));
            }
        }
        let mut bounds = Bounds { low, end, spared };
        let write = origin.filter(|_| store).map(|origin| IndexedWrite { place, offset, origin, length, overruns });
        if write.is_some_and(|write| self.bound_by_own_fields(&write, &mut bounds, state)) {
            assumed = Some(INDEX_IN_BUFFER);
        }
        let Bounds { low, end, spared } = bounds;
        if let Some((assumption, site)) = assumed.zip(site) {
            self.assume(assumption, site);
        }
        let starts = place
            .offsets
            .between(low, if end >= UNBOUNDED { end } else { end - length.least })
            .unwrap_or(place.offsets);
        let end = end.min(saturated(starts.high + length.most)).max(starts.low + length.least);
        let is_plain = overruns && assumed.is_none() && origin == Some(starts.low);
        let meant_end = if is_plain { starts.low + 2 * SMALLEST_BUFFER } else { -UNBOUNDED };
        Some(Stretch { object, starts, end, spared, overruns, meant_end })
    }

    /// The entries of a constant table that holds only functions. It ends where the library names the next address.
    fn function_table_at(&self, start: i64) -> Option<Offsets> {
        let library = self.subject.library;
        let starts = &library.points_to().starts;
        let next = starts.get(starts.binary_search(&(start as u64)).ok()? + 1).map_or(UNBOUNDED, |&next| next as i64);
        let end = next.min(self.data_around(start).1);
        let holds_function = |cell: &i64| {
            let target = library.image.relocations.get(&(*cell as u64)).and_then(|relocation| relocation.target);
            target.is_some_and(|target| library.functions.contains_key(&target))
        };
        let last = (start..end).step_by(8).take_while(holds_function).last().filter(|&last| last > start)?;
        let mut rest = library.image.relocations.range(last as u64 + 8..end.max(last + 8) as u64);
        let is_padded = rest.all(|(_, relocation)| relocation.is_slot);
        (is_padded && self.is_constant(start, last + 8)).then(|| Offsets::new(start, last, 8))
    }

    /// An index stays in the segment where it starts, and among either the constants or the variables there.
    fn data_around(&self, origin: i64) -> (i64, i64) {
        let Some(segment) = self.subject.library.image.segment_at(origin as u64) else {
            return (-UNBOUNDED, UNBOUNDED);
        };
        let (start, end, variables) = (segment.address as i64, segment.end() as i64, self.domain.sets.variables_from);
        match (start..end).contains(&variables) {
            true if origin < variables - LOADER_TABLES => (start, variables),
            true if origin < variables => (origin, end),
            true => (variables, end),
            false => (start, end),
        }
    }

    fn touch(&mut self, site: Site, located: &Located, size: i64, store: bool) {
        if !self.record.is_on {
            return;
        }
        let address = &located.address;
        let secret = if address.is_public_pointer { 0 } else { address.number.secret };
        if secret != address.number.secret {
            self.assume(POINTERS_OUTLAST_BUFFERS, site);
        }
        let mut line_is_secret = false;
        if secret != 0 {
            self.leak(site, LeakKind::SecretAddress, address.trail);
            let is_table = |stretch: &Stretch| {
                stretch.object == ObjectId::DATA && self.is_constant(stretch.starts.low, stretch.end)
            };
            if self.trial.is_some() && (store || !located.stretches.iter().all(is_table)) {
                self.fail_trial();
            }
            let is_one_line = |stretch: &Stretch| {
                stretch.object == ObjectId::DATA && stretch.starts.low / LINE == (stretch.end - 1) / LINE
            };
            let straddles = |last_start: u64| (last_start % LINE as u64) as i64 + size > LINE;
            let aligned = if size <= 8 && size.count_ones() == 1 {
                -size as u64 | secret | address.number.ones
            } else {
                u64::MAX
            };
            let is_confined = !located.escaped && matches!(&located.stretches[..], [only] if is_one_line(only));
            line_is_secret = !is_confined && (secret >= LINE as u64 || straddles(address.number.maybe & aligned));
            if !line_is_secret && !is_confined && straddles(address.number.maybe) {
                self.assume(ALIGNED_ELEMENTS, site);
            }
        }
        let places = located.stretches.iter().map(|stretch| Place { object: stretch.object, offsets: stretch.starts });
        let touch = Touch { places: places.collect(), escaped: located.escaped, size, secret, line_is_secret };
        self.record.touches.entry((site, store)).or_default().include(&touch);
    }

    pub(super) fn address_of(&mut self, activation: &Activation, access: OpId) -> Word {
        match activation.program.body.slot(access) {
            Some(slot) => self.place(activation, slot),
            None => *activation.value(activation.program.body.arg(access, 0)),
        }
    }
}
