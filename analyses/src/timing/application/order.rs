//! The first calls of the `after` functions.
//!
//! A constructor is not called again later, so it must see now all that the others may leave.

use std::collections::BTreeSet;

use super::globals::GlobalSecret;
use super::{Application, MOST_ROUNDS};
use crate::policy::FunctionPolicy;
use crate::timing::domain::constraints::Constraints;
use crate::timing::domain::contents::Merge;
use crate::timing::domain::memory::Memory;
use crate::timing::facts::Space;
use crate::timing::interpreter::BudgetSpent;

impl<'a> Application<'_, 'a> {
    pub(super) fn run_earlier(
        &mut self,
        mut memory: Memory,
        globals: &BTreeSet<GlobalSecret>,
    ) -> Result<Memory, BudgetSpent> {
        let (order, mut just_created) = (self.constructors_last(), vec![]);
        for (position, &function) in order.iter().enumerate() {
            if !function.creates.is_empty() {
                self.repeat_calls(&order[..position], &mut memory)?;
            }
            memory = self.set_up(function, memory)?;
            self.add_global_secrets(globals, &mut memory);
            if !function.creates.is_empty() && self.target.after.contains(&function.name) {
                just_created.push(memory.clone());
            }
        }
        // If the target lists a constructor itself, a setter need not have run since.
        for mut earlier in just_created {
            let (domain, nothing) = (&mut self.interpreter.domain, Constraints::default());
            for object in memory.objects() {
                if domain[object].region.space == Space::Heap && earlier.changed(object).is_some() {
                    let (old, new) = (earlier.get_mut(domain, object).clone(), memory.get(domain, object).clone());
                    let both = domain.merge(new.segments(), old.segments(), Merge::Join(&nothing, &nothing)).0;
                    *memory.get_mut(domain, object) = both.into();
                }
            }
        }
        Ok(memory)
    }

    /// The `after` functions, with each constructor behind all that do not need it.
    fn constructors_last(&self) -> Vec<&'a FunctionPolicy> {
        let (mut order, mut pending) = (vec![], self.earlier.clone());
        while !pending.is_empty() {
            let needs = |function: &FunctionPolicy, other: &FunctionPolicy| {
                function.after.contains(&other.name)
                    || other.creates.iter().any(|made| function.position(&made.0).is_some())
            };
            let can_run = |&index: &usize| {
                pending[index].creates.is_empty() && !pending[..index].iter().any(|other| needs(pending[index], other))
            };
            order.push(pending.remove((0..pending.len()).find(can_run).unwrap_or(0)));
        }
        order
    }

    /// Calls those that are no constructors again, until no more bytes turn secret.
    fn repeat_calls(&mut self, functions: &[&'a FunctionPolicy], memory: &mut Memory) -> Result<(), BudgetSpent> {
        let repeated: Vec<_> = functions.iter().copied().filter(|function| function.creates.is_empty()).collect();
        if repeated.is_empty() || self.reach(memory, self.roots()).secrecy.is_none() {
            return Ok(());
        }
        for _ in 0..MOST_ROUNDS {
            let before = memory.clone();
            for function in &repeated {
                if let Some(left) = self.invoke(function, memory)? {
                    let (lasting, nothing) = (self.lasting(left.without_result()), Constraints::default());
                    memory.merge(&mut self.interpreter.domain, &lasting, Merge::Join(&nothing, &nothing));
                }
            }
            if !self.spreads_secret(&before, memory) {
                return Ok(());
            }
        }
        Err(BudgetSpent)
    }

    fn set_up(&mut self, function: &'a FunctionPolicy, memory: Memory) -> Result<Memory, BudgetSpent> {
        let Some(mut left) = self.initialise(function, &memory)? else { return Ok(memory) };
        let (earlier_mistake, is_constructor) = (self.mistake.clone(), !function.creates.is_empty());
        // It may hand out what an earlier call of its own has made.
        let follows_itself = is_constructor
            && (function.after.contains(&function.name)
                || self.would_read_own_globals(&memory, &left.memory)
                || self.spreads_secret(&memory, &left.memory));
        let mut is_needed = !self.bind_created(function, &left) || follows_itself;
        for round in 0.. {
            if !is_needed {
                break;
            } else if round == MOST_ROUNDS {
                return Err(BudgetSpent);
            }
            let (before, nothing) = (self.lasting(left.clone()), Constraints::default());
            is_needed = false;
            if let Some(again) = self.invoke(function, &before)? {
                let lasting = self.lasting(again.clone());
                is_needed = self.spreads_secret(&before, &lasting);
                left.memory.merge(&mut self.interpreter.domain, &again.memory, Merge::Join(&nothing, &nothing));
                left.result = self.interpreter.domain.join(&left.result, &again.result);
            }
            self.mistake = earlier_mistake.clone();
            self.bind_created(function, &left);
        }
        self.complete_initialisation(&mut left.memory);
        Ok(self.lasting(left.without_result()))
    }
}
