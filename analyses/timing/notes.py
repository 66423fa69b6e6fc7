"""The facts about a function in words, to print beside its instructions."""

from analyses.timing.facts import UNBOUNDED, Access, FunctionFacts, Space, Target


def sensitivity_notes(facts: FunctionFacts) -> dict[int, str]:
    """By instruction: what it may touch, and which secret reaches it."""
    notes = {address: [_access(each) for each in accesses] for address, accesses in facts.accesses.items()}
    for (address, kind), witness in sorted(facts.witnesses.items()):
        notes.setdefault(address, []).append(f"{kind} from {witness.source}")
    return {address: "; ".join(parts) for address, parts in notes.items()}


def _access(access: Access) -> str:
    places = " or ".join(dict.fromkeys(_target(target, access.size) for target in access.targets))
    bits = f", address bits {access.secret:#x} secret" if access.secret else ""
    return f"{'writes' if access.store else 'reads'} {places}{bits}"


def _target(target: Target, size: int) -> str:
    region = target.region
    if region.space is Space.UNKNOWN:
        return "unknown memory"
    start, end = (f"{at:#x}" if abs(at) < UNBOUNDED // 2 else "" for at in (target.low, target.high + size))
    return f"{region.name or region.space.name.lower()}[{start}:{end}]"
