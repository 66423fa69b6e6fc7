//! Marks the places that the policy calls secret or public, and notices a policy that cannot be meant as it stands.

use super::{Application, Left};
use crate::policy::{Depth, FunctionPolicy, Place};
use crate::timing::domain::contents::{Inherited, Segment};
use crate::timing::domain::memory::{Extent, Memory};
use crate::timing::domain::objects::ObjectId;
use crate::timing::domain::word::Word;
use crate::timing::explanations::trails::Trail;
use crate::timing::facts::{Space, UNBOUNDED};
use crate::timing::interpreter::State;

impl<'a> Application<'_, 'a> {
    pub(super) fn source(&mut self, function: &FunctionPolicy, place: &str) -> Trail {
        let name =
            if function.name == self.target.name { place.to_owned() } else { format!("{place} of {}", function.name) };
        self.interpreter.trails.source(&name)
    }

    pub(super) fn mark_places(&mut self, function: &'a FunctionPolicy, words: &[Word], state: &mut State) {
        let marks =
            function.secret.iter().map(|place| (place, true)).chain(function.public.iter().map(|place| (place, false)));
        let mut marks: Vec<(&Place, bool)> = marks.filter(|(place, _)| place.depth != Depth::Value).collect();
        marks.sort_by_key(|(place, _)| place.depth);
        for (place, is_secret) in marks {
            let Some(position) = function.position(&place.argument) else { continue };
            let (mut pointer, mut span) = (words[position], place.span);
            if place.depth == Depth::Pointee {
                for extent in self.extents(&pointer, span) {
                    self.interpreter.reveal(&mut state.memory, extent);
                }
                (pointer, span) = (self.stored_at(&pointer, place, &state.memory), None);
            }
            for extent in self.extents(&pointer, span) {
                self.interpreter.domain[extent.object].is_real = true;
                let trail = self.source(function, &place.to_string());
                match (is_secret, span) {
                    (true, None) => self.mark_deeply(extent, trail, &mut state.memory),
                    (true, Some(_)) => self.mark(extent, trail, &mut state.memory),
                    (false, _) => self.interpreter.reveal(&mut state.memory, extent),
                }
            }
        }
    }

    fn extents(&self, pointer: &Word, span: Option<(i64, i64)>) -> Vec<Extent> {
        let places = self.interpreter.domain.sets.places(&pointer.provenance).into_iter();
        let extent = |place: crate::timing::domain::pointers::Place| match span {
            Some((start, end)) => Some(Extent {
                object: place.object,
                start: place.offsets.low + start,
                end: (place.offsets.high + end).min(UNBOUNDED),
            }),
            None => self.interpreter.extent_behind(place, false),
        };
        places.filter_map(extent).collect()
    }

    /// Pointers that the library itself put there stay what they are.
    pub(super) fn mark(&mut self, extent: Extent, trail: Trail, memory: &mut Memory) {
        let domain = &self.interpreter.domain;
        let kept = memory.get(domain, extent.object).slice(extent.start, extent.end);
        let inherited = Some(Inherited { object: extent.object, shift: 0 });
        let contents = memory.get_mut(domain, extent.object);
        contents.replace(
            extent.start,
            extent.end,
            &[Segment { inherited, ..Segment::bytes(extent.start, extent.end, Word::secret(8, trail)) }],
        );
        for pointer in kept.iter().filter(|segment| segment.size == 8 && segment.word.provenance.is_pointer()) {
            contents.replace(pointer.start, pointer.end, &[*pointer]);
        }
    }

    fn mark_deeply(&mut self, extent: Extent, trail: Trail, memory: &mut Memory) {
        let interpreter = &*self.interpreter;
        let reach = memory.reach(&interpreter.domain, vec![extent], |place| interpreter.extent_behind(place, false));
        for extent in reach.extents {
            let object = extent.object;
            if self.interpreter.domain[object].region.space == Space::Argument {
                self.interpreter.domain.make_secret(object, trail);
            }
            if memory.changed(object).is_some() || self.interpreter.domain[object].secret != Some(trail) {
                self.mark(extent, trail, memory);
            }
        }
    }

    /// Whether the `after` functions leave a secret where the target can get to it.
    pub(super) fn is_handed_a_secret(&mut self, memory: &Memory) -> bool {
        let target = self.target;
        let words: Vec<Word> = (0..target.args.len()).map(|position| self.argument(target, position)).collect();
        let holder = target.via.as_ref().and_then(|via| self.pointer_named(&via.argument));
        let roots: Vec<ObjectId> = words.iter().chain(&holder).flat_map(|word| self.objects_in(word)).collect();
        self.reach(memory, roots.into_iter().chain([ObjectId::DATA, ObjectId::THREAD, ObjectId::OUTSIDE]))
            .secrecy
            .is_some()
    }

    pub(super) fn find_mistake(&mut self, is_handed_a_secret: bool, left: Option<&Left>) -> Option<String> {
        let target = self.target;
        if let Some(reason) =
            self.find_useless_after(is_handed_a_secret).or_else(|| self.find_missing_after(is_handed_a_secret))
        {
            return Some(reason);
        }
        let (record, domain) = (&self.interpreter.record, &self.interpreter.domain);
        if target.secret.is_empty() || record.uses_secret {
            return None;
        }
        let has_secret_part = |object: &ObjectId| {
            let mut parts = target.secret.iter().filter(|place| place.span.is_some() && place.depth != Depth::Pointee);
            parts.any(|place| self.objects.get(&(None, place.argument.as_str())) == Some(object))
        };
        let is_secret = |object: &ObjectId| domain[*object].secret.is_some() || has_secret_part(object);
        let only_wipes = record.handled.iter().any(is_secret)
            && record.given_reads.iter().all(|&object| domain[object].region.space != Space::Argument);
        let keeps_pointer = left.is_some_and(|left| {
            let roots =
                self.roots().into_iter().chain(self.objects_in(&left.result)).filter(|object| !is_secret(object));
            let kept = self.reach(&left.memory, roots).pointers;
            kept.iter().any(|place| is_secret(&place.object)) || self.objects_in(&left.result).iter().any(is_secret)
        });
        let places: Vec<String> = target.secret.iter().map(Place::to_string).collect();
        (!only_wipes && !keeps_pointer)
            .then(|| format!("the policy calls {} secret, but {} never reads that", places.join(" and "), target.name))
    }

    fn find_useless_after(&self, is_handed_a_secret: bool) -> Option<String> {
        let target = self.target;
        let is_linked = |function: &&FunctionPolicy| {
            let names = function.args.iter().chain(function.creates.iter().map(|(name, _)| name));
            let is_taken = |name: &String| {
                self.everyone().any(|other| {
                    other.name != function.name
                        && (other.position(name).is_some()
                            || other.via.as_ref().is_some_and(|via| via.argument == *name))
                })
            };
            names.filter(|name| self.created.contains_key(name.as_str()) || self.is_written(name)).any(is_taken)
        };
        let with_secrets = self.earlier.iter().copied().filter(|function| !function.secret.is_empty());
        let has_global_secret = self.has_global_secret || self.interpreter.domain[ObjectId::OUTSIDE].is_written;
        let lost = with_secrets.into_iter().find(|function| {
            !has_global_secret && !(is_linked(function) && (is_handed_a_secret || !target.secret.is_empty()))
        })?;
        let advice = "give the context the same name in both, or say what it `creates`";
        Some(format!("the policy has {} after {}, which hands no secret on to it; {advice}", target.name, lost.name))
    }

    /// The target gets no secret at all, in a context that another function takes together with one.
    fn find_missing_after(&self, is_handed_a_secret: bool) -> Option<String> {
        let (target, policy) = (self.target, self.interpreter.subject.policy);
        let is_idle = target.secret.is_empty() && !is_handed_a_secret && !self.interpreter.record.uses_secret;
        (is_idle && policy.followers(target).next().is_none()).then_some(())?;
        let is_context = |name: &&String| self.created.contains_key(name.as_str()) || self.is_shared_by_several(name);
        let is_sibling = |other: &&FunctionPolicy| {
            !other.secret.is_empty() && other.after.iter().any(|name| target.after.contains(name))
        };
        let (other, context) = policy.functions.values().filter(is_sibling).find_map(|other| {
            Some((other, target.args.iter().filter(is_context).find(|name| other.position(name).is_some())?))
        })?;
        Some(format!(
            "the policy hands no secret on to {}, though {} may leave one in {context}; add that to its `after`",
            target.name, other.name
        ))
    }

    fn is_written(&self, name: &str) -> bool {
        let is_changed = |object: ObjectId| {
            let object = &self.interpreter.domain[object];
            object.is_written || object.secret.is_some() || !object.children.is_empty()
        };
        self.objects.get(&(None, name)).is_some_and(|&object| is_changed(object))
    }
}
