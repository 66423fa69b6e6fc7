//! The ways in which the library may be set up and called, each of which is analysed on its own.

use std::collections::{BTreeMap, BTreeSet};

use lifter::Address;

use crate::policy::{FunctionPolicy, Policy};
use crate::timing::interpreter::Refinement;

const MOST_SCENARIOS: usize = 16;
const MOST_CHOICES: usize = 256;

#[derive(Clone, Default)]
pub struct Scenario {
    /// Global pointers, each with its table of functions.
    pub tables: Vec<(Address, Option<Address>)>,
    /// The pairs of `in_place` that are one buffer.
    pub in_place: Vec<(String, String)>,
    /// Functions that do not run, since another `creates` the same object.
    pub left_out: Vec<String>,
    /// By function and argument, which of its `choices` it has.
    pub numbers: BTreeMap<(String, String), u64>,
}

/// Each set of `after` functions that create the same object, as the getters of several curves do.
fn rival_creators<'a>(policy: &'a Policy, function: &FunctionPolicy) -> BTreeSet<Vec<&'a str>> {
    let mut creators = BTreeMap::<&str, Vec<&str>>::new();
    for earlier in policy.earlier(function).into_iter().filter(|earlier| earlier.name != function.name) {
        // One that takes over from another, as a copy does, is no rival of it.
        let makes = |other: &FunctionPolicy, name: &str| other.creates.iter().any(|made| made.0 == name);
        let before = policy.earlier(earlier);
        for (name, _) in &earlier.creates {
            if !before.iter().any(|other| other.name != earlier.name && makes(other, name)) {
                creators.entry(name).or_default().push(&earlier.name);
            }
        }
    }
    creators.into_values().filter(|rivals| rivals.len() > 1).collect()
}

/// All pairs of `in_place` at once, and each alone that shares an argument with another.
fn overlaps(policy: &Policy, function: &FunctionPolicy) -> BTreeSet<Vec<(String, String)>> {
    let everyone = || policy.earlier(function).into_iter().chain([function]);
    let mut found = BTreeSet::from([everyone().flat_map(|one| one.in_place.clone()).collect::<Vec<_>>()]);
    for pairs in everyone().map(|one| &one.in_place) {
        let uses = |name: &String| pairs.iter().filter(|pair| pair.0 == *name || pair.1 == *name).count();
        found.extend(pairs.iter().filter(|pair| uses(&pair.0) + uses(&pair.1) > 2).map(|pair| vec![pair.clone()]));
    }
    found.retain(|pairs| !pairs.is_empty());
    found
}

/// None if there are too many.
pub fn scenarios(policy: &Policy, function: &FunctionPolicy, refinement: &Refinement) -> Option<Vec<Scenario>> {
    let mut all = vec![Scenario::default()];
    all.extend(overlaps(policy, function).into_iter().map(|in_place| Scenario { in_place, ..Scenario::default() }));
    for rivals in rival_creators(policy, function) {
        let with = |scenario: &Scenario, chosen: &str| {
            let others = rivals.iter().filter(|&&name| name != chosen).map(|&name| name.to_owned());
            Scenario { left_out: scenario.left_out.iter().cloned().chain(others).collect(), ..scenario.clone() }
        };
        all = all.iter().flat_map(|scenario| rivals.iter().map(|chosen| with(scenario, chosen))).collect();
        if all.len() > MOST_CHOICES {
            return None;
        }
    }
    let everyone = policy.earlier(function).into_iter().filter(|other| other.name != function.name).chain([function]);
    for (owner, (argument, numbers)) in
        everyone.flat_map(|owner| owner.choices.iter().map(move |choice| (owner, choice)))
    {
        let with = |scenario: &Scenario, number: u64| {
            let mut chosen = scenario.clone();
            chosen.numbers.insert((owner.name.clone(), argument.clone()), number);
            chosen
        };
        all = all.iter().flat_map(|scenario| numbers.iter().map(|&number| with(scenario, number))).collect();
        if all.len() > MOST_CHOICES {
            return None;
        }
    }
    for (&cell, tables) in &refinement.tables {
        if all.len() * tables.len() <= MOST_SCENARIOS {
            let with = |scenario: &Scenario, table| Scenario {
                tables: [&scenario.tables[..], &[(cell, table)]].concat(),
                ..scenario.clone()
            };
            all = all.iter().flat_map(|scenario| tables.iter().map(move |&table| with(scenario, table))).collect();
        }
    }
    Some(all)
}
