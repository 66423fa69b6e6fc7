"""Repairs a library's timing leaks in rounds, each followed by a new analysis.

The analysis clears the accesses that linearising made unconditional, or else that branch is given up and the round is
done again. It also shows what a repair has newly made secret. Preloads come last, as any other edit may undo them.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from analyses.findings import Leak, LeakKind
from analyses.policy import FunctionPolicy
from analyses.timing.cache_state import Geometry
from analyses.timing.facts import Attacker, Sensitivity
from analyses.timing.repair.local import facts_for_any_caller
from analyses.timing.repair.preloads import Preload, PreloadPlanner
from analyses.timing.repair.safety import Risk, objection
from analyses.timing.repair.site import Subject, depends_on_caller, outsiders
from lifter.graphs import postorder
from lifter.library import Library
from lifter.listing import FIRST_LABEL, Function
from rewriter.timing.branches import with_tests_merged
from rewriter.timing.function import FunctionRepair, Repaired
from rewriter.timing.preload import add_preloads, offsets
from rewriter.timing.switches import with_switches_expanded

type Findings = tuple[Sensitivity, list[Leak]]

_MOST_ROUNDS = 4


@dataclass
class Work:
    """What was done to one function, for the summary."""

    scans: list[int] = field(default_factory=list)
    preloads: list[int] = field(default_factory=list)
    """As with `scans`, the number of accesses that each makes."""
    trusted: set[int] = field(default_factory=set)


class TimingRepair:
    def __init__(
        self,
        library: Library,
        listed: dict[int, FunctionPolicy],
        attacker: Attacker,
        geometry: Geometry,
        analyse: Callable[[Library], Findings],
    ) -> None:
        """`listed` has the policy functions that were analysed, and `analyse` does that again for an edited library."""
        self.library, self._listed, self.attacker, self.geometry = library, listed, attacker, geometry
        self._analyse = analyse
        self._outsiders = outsiders(library, self._listed)
        self.functions: dict[int, Function] = {}
        """Those that were edited."""
        self.work: dict[int, Work] = defaultdict(Work)
        self.reasons: dict[int, str] = {}
        """By the address in the input of an instruction whose leak stays open."""
        self._refused: dict[int, dict[int, str]] = defaultdict(dict)
        self._scanned: dict[int, set[int]] = defaultdict(set)

    def run(self, findings: Findings) -> None:
        preloads = self.attacker is Attacker.TOTAL_TIME
        findings = self._rounds(self._merge_tests(self._expand_switches(findings)), scan_all=not preloads)
        if preloads:
            self._preload_until_all_hit(findings)

    def _preload_until_all_hit(self, findings: Findings) -> None:
        """The planner does not know of the stack that its preloads use, which may tip a tight cache over."""
        for _ in range(2):
            if not self._preload(findings):
                return
            findings = self._analyse(self.library)
        self._analysed_with(self._round(findings[0], self._open(findings), scan_all=True), findings)

    def _expand_switches(self, findings: Findings) -> Findings:
        repairs: dict[int, Repaired] = {}
        for address, leaks in self._open(findings).items():
            function, secret = self.library.functions[address], {leak.address for leak in leaks}
            if any(table.jump in secret for table in function.tables) and address not in self._outsiders:
                expanded = with_switches_expanded(self._subject(address), findings[0].functions[address], secret)
                repairs |= {} if expanded is function else {address: Repaired(expanded)}
        return self._analysed_with(repairs, findings)

    def _merge_tests(self, findings: Findings) -> Findings:
        repairs = {}
        for address, leaks in self._open(findings).items():
            branches = {leak.address for leak in leaks if leak.kind is LeakKind.SECRET_BRANCH}
            function = self.library.functions[address]
            if len(branches) > 2 and (merged := with_tests_merged(self._subject(address), branches)) is not function:
                repairs[address] = Repaired(merged)
        return self._analysed_with(repairs, findings)

    def _analysed_with(self, repairs: dict[int, Repaired], findings: Findings) -> Findings:
        """For edits that carry no risk."""
        if not repairs:
            return findings
        self._accept(self.library.edited(each.function for each in repairs.values()), repairs)
        return self._analyse(self.library)

    def _subject(self, address: int) -> Subject:
        return Subject(self.library, self.library.functions[address], self._outsiders.get(address))

    def _open(self, findings: Findings) -> dict[int, list[Leak]]:
        """Scanning a scan would not help, and code that was not all recovered cannot be edited safely."""
        by_function = defaultdict(list)
        for leak in findings[1]:
            function = self.library.functions[leak.function]
            if function.unknown:
                self.reasons[leak.address] = f"its function cannot be edited: {function.unknown}"
            elif leak.accepted is None and leak.address not in self._refused[leak.function]:
                by_function[leak.function].append(leak)
        for address, leaks in by_function.items():
            origins = {each.address: each.origin for each in self.library.functions[address].instructions()}
            leaks[:] = [
                each
                for each in leaks
                if each.kind is not LeakKind.SECRET_ADDRESS
                or each.address < FIRST_LABEL
                or origins[each.address] not in self._scanned[address]
            ]
        return {address: leaks for address, leaks in by_function.items() if leaks}

    def _rounds(self, findings: Findings, scan_all: bool) -> Findings:
        done = 0
        while done < _MOST_ROUNDS and (repairs := self._round(findings[0], self._open(findings), scan_all)):
            library = self.library.edited(each.function for each in repairs.values())
            after = self._analyse(library)
            if self._are_safe(library, repairs, after[0], findings[0]):
                self._accept(library, repairs)
                findings, done = after, done + 1
        return findings

    def _round(self, found: Sensitivity, leaks: dict[int, list[Leak]], scan_all: bool) -> dict[int, Repaired]:
        """Callees first, so that a side which calls one gets its repaired code."""
        repairs: dict[int, Repaired] = {}
        for address in (each for each in postorder(sorted(leaks), self.library.called_by) if each in leaks):
            subject, callees = self._subject(address), {at: each.function for at, each in repairs.items()}
            repair = FunctionRepair(subject, found.functions[address], self.attacker, self._refused[address])
            result = repair.run(leaks[address], scan_all, callees, self._loop_bound(leaks[address]))
            self._refuse(address, result.refused)
            if result.function != subject.function:
                repairs[address] = result
        return repairs

    def _loop_bound(self, leaks: list[Leak]) -> int | None:
        entries = {entry for leak in leaks if leak.kind is LeakKind.SECRET_BRANCH for entry in leak.entry_points}
        bounds = [self._listed[entry].loop_bound if entry in self._listed else None for entry in entries]
        return None if not bounds or None in bounds else max(each or 0 for each in bounds)

    def _refuse(self, function: int, reasons: dict[int, str]) -> None:
        self._refused[function] |= reasons
        for each in self.library.functions[function].instructions():
            if each.address in reasons:
                self.reasons.setdefault(each.origin, reasons[each.address])

    def _are_safe(
        self, library: Library, repairs: dict[int, Repaired], found: Sensitivity, before: Sensitivity
    ) -> bool:
        lost = next((reason for address, reason in found.unknown.items() if address not in before.unknown), None)
        safe = True
        for address, repaired in repairs.items():
            reasons = self._objections(library, address, repaired.risks, found, lost or found.unknown.get(address))
            self._refuse(address, reasons)
            safe &= not reasons
        return safe

    def _objections(
        self, library: Library, address: int, risks: list[Risk], found: Sensitivity, lost: str | None
    ) -> dict[int, str]:
        """By branch."""
        if lost or address not in found.functions:
            return {risk.branch: f"running both sides is not proven safe: {lost}" for risk in risks}
        outsider = self._outsiders.get(address)
        general = facts_for_any_caller(library, address) if outsider and risks else None
        reasons = {}
        for risk in reversed(risks):
            if reason := objection(library.image, found.functions[address], risk):
                reasons[risk.branch] = reason
            elif outsider and (general is None or objection(library.image, general, risk)):
                reasons[risk.branch] = depends_on_caller(f"the safety of the code at {risk.origin:#x}", outsider)
        return reasons

    def _accept(self, library: Library, repairs: dict[int, Repaired]) -> None:
        for address, repaired in repairs.items():
            origins = {each.address: each.origin for each in self.library.functions[address].instructions()}
            self._scanned[address].update(origins[each] for each in repaired.scanned)
            self.functions[address] = repaired.function
            self.work[address].scans += repaired.scanned.values()
            self.work[address].trusted |= repaired.trusted
        self.library = library

    def _preload(self, findings: Findings) -> bool:
        """Whether it added any."""
        preloads, unserved = self._plan_preloads(findings)
        scans = self._round(findings[0], self._open((findings[0], unserved)), scan_all=True)
        if scans:  # they touch the cache too
            preloads, _ = self._plan_preloads(self._analysed_with(scans, findings))
        for address in sorted({each.site[0] for each in preloads}):
            own = [each for each in preloads if each.site[0] == address]
            self.functions[address] = add_preloads(self.library, self.library.functions[address], own)
            self.work[address].preloads += [len(offsets(each)) for each in own]
        self.library = self.library.edited(self.functions.values()) if preloads else self.library
        return bool(preloads)

    def _plan_preloads(self, findings: Findings) -> tuple[list[Preload], list[Leak]]:
        """With the lookups that none can serve."""
        leaks = (leak for each in self._open(findings).values() for leak in each)
        lookups = {(leak.function, leak.address): leak for leak in leaks if leak.kind is LeakKind.SECRET_ADDRESS}
        planner = PreloadPlanner(self.library, findings[0], self.geometry, cache(self._subject))
        preloads, unserved = planner.plan(lookups)
        return preloads, [lookups[site] for site in unserved]
