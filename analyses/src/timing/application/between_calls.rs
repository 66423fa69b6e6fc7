//! What stays in memory from one call of the library to the next.

use std::collections::BTreeSet;

use super::{Application, Left};
use crate::timing::domain::Domain;
use crate::timing::domain::constraints::Constraints;
use crate::timing::domain::contents::{Inherited, Merge, Segment};
use crate::timing::domain::memory::{Extent, Memory, Reach};
use crate::timing::domain::objects::ObjectId;
use crate::timing::domain::pointers::{Certainty, Place, Provenance};
use crate::timing::domain::word::Word;
use crate::timing::facts::{Space, UNBOUNDED};

impl Application<'_, '_> {
    pub(super) fn reach(&self, memory: &Memory, roots: impl IntoIterator<Item = ObjectId>) -> Reach {
        let roots = roots.into_iter().map(Extent::whole).collect();
        memory.reach(&self.interpreter.domain, roots, |place| self.interpreter.extent_behind(place, false))
    }

    pub(super) fn objects_in(&self, word: &Word) -> Vec<ObjectId> {
        let places = self.interpreter.domain.sets.places(&word.provenance).into_iter();
        places.filter_map(|place| self.interpreter.extent_behind(place, false)).map(|extent| extent.object).collect()
    }

    /// The objects that the target can get to without a pointer from memory.
    pub(super) fn roots(&self) -> Vec<ObjectId> {
        let shared = self.objects.iter().filter(|((owner, _), _)| owner.is_none()).map(|(_, &object)| object);
        let created = self.created.values().flat_map(|word| self.objects_in(word));
        shared.chain(created).chain([ObjectId::DATA, ObjectId::THREAD, ObjectId::OUTSIDE]).collect()
    }

    /// Secrets and their ranges stay, and so do pointers. Functions that the policy does not list may change any public
    /// number, unless the verdict is for `fixed` ones only.
    pub(super) fn lasting(&mut self, Left { mut memory, result }: Left) -> Memory {
        self.age_kept_buffers(&mut memory);
        let keeps_numbers = self.keeps_numbers();
        let holders = self
            .earlier
            .iter()
            .flat_map(|function| function.creates.iter().map(|(_, place)| &place.argument))
            .collect::<Vec<_>>();
        let holders = self
            .objects
            .iter()
            .filter(|((_, name), _)| holders.iter().any(|holder| holder == name))
            .map(|(_, &object)| object);
        let roots = self.roots().into_iter().chain(holders).chain(self.objects_in(&result));
        let roots = roots.chain(self.interpreter.domain.escaped.iter().copied());
        let live: BTreeSet<ObjectId> = self.reach(&memory, roots).extents.iter().map(|extent| extent.object).collect();
        let (domain, shared) = (&self.interpreter.domain, self.held_in_several_places(&memory));
        let has_lost_pointer = domain.escaped.iter().any(|&object| domain[object].is_real);
        for object in memory.objects() {
            if !live.contains(&object) || domain[object].region.space == Space::Frame {
                memory.remove(object);
                continue;
            }
            let matters = |provenance: &Provenance| {
                let places = &domain.sets[provenance.set].places;
                let matters = |other: ObjectId| {
                    domain[other].is_real
                        || domain[other].is_written
                        || domain[other].parent.is_none() && domain[other].region.space != Space::Argument
                };
                places.iter().any(|place| {
                    matters(place.object)
                        || domain[place.object].secret.is_some()
                        || self.is_shared_by_several(&domain[place.object].region.name)
                        || self.is_kept_in_global(&domain[place.object].region.name)
                        || shared.contains(&place.object)
                        || self.interpreter.callables.contains_key(&place.object)
                })
            };
            memory.get_mut(domain, object).update(-UNBOUNDED, UNBOUNDED, |segment| {
                let word = &mut segment.word;
                let is_own_child = |place: &Place| domain[place.object].parent == Some((Some(segment.start), object));
                let is_unchanged = domain
                    .sets
                    .sole(&word.provenance)
                    .is_some_and(|place| is_own_child(&place) && place.offsets.exact() == Some(0));
                if matters(&word.provenance) && !is_unchanged {
                    word.provenance.certainty = word.provenance.certainty.max(Certainty::Nullable);
                } else if !word.is_secret() && (!keeps_numbers || segment.inherited.is_some() || is_unchanged) {
                    let inherited = segment.inherited.filter(|inherited| {
                        domain[inherited.object].secret.is_some()
                            || inherited.object == ObjectId::DATA
                            || !domain[inherited.object].children.is_empty()
                    });
                    // What the library itself wrote there may be pieces of a pointer.
                    let is_lost = domain.sets[word.provenance.set].escaped
                        || (segment.inherited.is_none()
                            && segment.size < 8
                            && word.number.span() > 0
                            && has_lost_pointer);
                    let provenance = if is_lost { Provenance::ESCAPED } else { Provenance::NONE };
                    *segment = Segment {
                        inherited: inherited.or(Some(Inherited { object, shift: 0 })),
                        ..Segment::bytes(segment.start, segment.end, Word { provenance, ..Word::any(8) })
                    };
                }
            });
        }
        memory
    }

    /// The next call may get another buffer under the same name, and overwrite that. So a pointer to a secret one that is
    /// kept may also lead to a copy, which stands for the buffers of all earlier calls.
    fn age_kept_buffers(&mut self, memory: &mut Memory) {
        let nothing = Constraints::default();
        for buffer in self.objects.values().copied().collect::<Vec<_>>() {
            let domain = &mut self.interpreter.domain;
            let contents = memory.get(domain, buffer).clone();
            let is_plain = contents.segments().iter().all(|segment| !domain.is_real(&segment.word.provenance));
            let Some(trail) = contents.secrecy(-UNBOUNDED, UNBOUNDED).filter(|_| is_plain) else { continue };
            let leads_there = |domain: &Domain, segment: &Segment| {
                segment.size == 8
                    && domain.sets[segment.word.provenance.set].places.iter().any(|at| at.object == buffer)
            };
            let mut holders = memory.objects();
            holders.retain(|&holder| {
                memory.get(domain, holder).segments().iter().any(|segment| leads_there(domain, segment))
            });
            if holders.is_empty() {
                continue;
            }
            let older = *self.older_buffers.entry(buffer).or_insert_with(|| {
                let older = domain.add_object(domain[buffer].region.clone());
                domain[older].is_single = false;
                older
            });
            let is_secret = |segment: &&Segment| segment.word.is_secret();
            let secrets = contents.segments().iter().filter(is_secret).map(|segment| {
                let word = Word { trail, ..segment.word.without_form() };
                Segment { word, inherited: None, ..*segment }
            });
            memory.write_weakly(domain, older, &secrets.collect::<Vec<_>>(), Merge::Join(&nothing, &nothing));
            for holder in holders {
                let mut fields = (**memory.get(domain, holder)).clone();
                fields.update(-UNBOUNDED, UNBOUNDED, |field| {
                    let mut places = domain.sets.places(&field.word.provenance);
                    if leads_there(domain, field) {
                        places.retain(|place| place.object == buffer);
                        places.iter_mut().for_each(|place| place.object = older);
                        let old = domain.provenance_of(places, false, field.word.provenance.certainty);
                        field.word.provenance = domain.unite(&field.word.provenance, &old);
                    }
                });
                *memory.get_mut(domain, holder) = fields;
            }
        }
    }

    /// The objects that two fields may point to, as a buffer's start and a cursor do.
    fn held_in_several_places(&self, memory: &Memory) -> BTreeSet<ObjectId> {
        let (domain, mut seen, mut several) = (&self.interpreter.domain, BTreeSet::new(), BTreeSet::new());
        for object in memory.objects() {
            for segment in memory.get(domain, object).segments().iter().filter(|segment| segment.size == 8) {
                for held in domain.sets[segment.word.provenance.set].places.iter().map(|place| place.object) {
                    let was_moved = domain[held].parent.is_some_and(|parent| parent != (Some(segment.start), object));
                    if !seen.insert(held) || segment.end - segment.start > 8 || was_moved {
                        several.insert(held);
                    }
                }
            }
        }
        several
    }

    /// An argument that two functions take may be a pointer that one of them keeps and the other writes through.
    pub(super) fn is_shared_by_several(&self, name: &str) -> bool {
        self.everyone().filter(|function| function.position(name).is_some()).count() > 1
    }

    /// Whether a second call may find anything that the first did not.
    pub(super) fn would_read_changes(&self, before: &Memory, after: &Memory) -> bool {
        let record = &self.interpreter.record;
        after.changes_since(&self.interpreter.domain, before).into_iter().any(|(object, segments)| {
            let is_read = |segment: &Segment| {
                let overlaps =
                    |read: &Extent| read.overlaps(&Extent { object, start: segment.start, end: segment.end });
                record.given_reads.contains(&object)
                    || record.global_reads.iter().any(overlaps)
                    || self.interpreter.domain[object].escaped_from.is_some()
            };
            // A load leaves a name for what it found, which changes nothing.
            let is_written = self.interpreter.domain[object].is_written;
            let domain = &self.interpreter.domain;
            // The first read of a variable allows for every address of its own that the library puts there.
            let is_foreseen = |word: &Word| {
                let root = |object| std::iter::successors(Some(object), |&child| Some(domain[child].parent?.1)).last();
                let is_global = |place: &Place| root(place.object) == Some(ObjectId::DATA) && place.offsets.stride == 0;
                let set = &domain.sets[word.provenance.set];
                object == ObjectId::DATA && !set.escaped && domain.sets.places(&word.provenance).iter().all(is_global)
            };
            let matters =
                |word: &Word| word.is_secret() || (is_written && !word.provenance.is_none() && !is_foreseen(word));
            segments.iter().any(|segment| matters(&segment.word) && is_read(segment))
        })
    }

    /// Whether a call has made bytes secret in an object that was there before it.
    pub(super) fn spreads_secret(&self, before: &Memory, after: &Memory) -> bool {
        let domain = &self.interpreter.domain;
        let is_old = |object: ObjectId| domain[object].region.space != Space::Heap || before.changed(object).is_some();
        let mut changes = after.changes_since(domain, before).into_iter().filter(|change| is_old(change.0));
        changes.any(|(object, segments)| {
            let was_public = |new: &Segment| {
                before.get(domain, object).between(new.start, new.end).iter().any(|old| !old.word.is_secret())
            };
            domain[object].secret.is_none() && segments.iter().any(|new| new.word.is_secret() && was_public(new))
        })
    }

    /// Whether a call has left a secret or a pointer of its own in a variable that it reads first.
    pub(super) fn would_read_own_globals(&self, before: &Memory, after: &Memory) -> bool {
        let (domain, reads) = (&self.interpreter.domain, &self.interpreter.record.global_reads);
        let is_new = |word: &Word| {
            word.is_secret() || self.objects_in(word).iter().any(|&object| domain[object].parent.is_none())
        };
        after.changes_since(domain, before).into_iter().any(|(object, segments)| {
            let is_read = |segment: &Segment| {
                reads.iter().any(|read| read.overlaps(&Extent { object, start: segment.start, end: segment.end }))
            };
            domain[object].is_written && segments.iter().any(|segment| is_read(segment) && is_new(&segment.word))
        })
    }
}
