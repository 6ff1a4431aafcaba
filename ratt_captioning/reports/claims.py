"""A verdict on a paper's claim, from the intervals of its comparisons."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ratt_captioning.reports.groups import Group, gap, intervals_note, with_interval
from ratt_captioning.reports.page import Item, Table
from ratt_captioning.reports.scores import NAMES


class Finding(NamedTuple):
    verdict: str
    evidence: str


def judged(what: str, draws: np.ndarray, *, digits: int, above: float = -np.inf, below: float = np.inf) -> Finding:
    """Whether a figure lies above or below a bound. `draws` is its value, then those that it might have had."""
    if not np.isfinite(draws[0]) or np.isnan(draws).mean() > 0.025:
        return Finding("cannot tell", f"{what}: undefined, as a score is 0 or missing")
    low, high = np.nanpercentile(draws[1:], [2.5, 97.5])
    verdict = (
        "held" if above < low and high < below else "contradicted" if high < above or below < low else "cannot tell"
    )
    return Finding(verdict, f"{what} {with_interval(draws, digits)}")


def betters(groups: Mapping[str, Group], measure: str, pairs: Sequence[tuple[str, str]]) -> list[Finding]:
    """Whether the first of each pair has the higher score, or the lower forgetting. Empty if a group is lacking."""
    if not all(name in groups and groups[name].has_learned for pair in pairs for name in pair):
        return []
    name = NAMES.get(measure, measure)
    gaps = {f"{name}, {one} minus {other}": gap(groups[one], groups[other], measure) for one, other in pairs}
    if measure == "forgetting":
        return [judged(what, draws, digits=1, below=0) for what, draws in gaps.items()]
    return [judged(what, draws, digits=3, above=0) for what, draws in gaps.items()]


def together(findings: Sequence[Finding]) -> Finding:
    """A claim is as weak as the weakest of its comparisons."""
    if not findings:
        return Finding("not tested", "the runs for it are not here, or have learned nothing")
    weakest = min((finding.verdict for finding in findings), key=["contradicted", "cannot tell", "held"].index)
    return Finding(weakest, "; ".join(finding.evidence for finding in findings))


def claims_table(rows: list[list[str]], note: str, groups: Sequence[Group]) -> list[Item]:
    """Each row is a claim with its `Finding`. There is no table if none was tested."""
    note = f"{note} {intervals_note(groups)} A claim holds if all its intervals lie on its side."
    table = Table("table_claims", "The paper's claims", ["claim", "verdict", "evidence"], rows, note)
    return [table] if any(verdict != "not tested" for _, verdict, _ in rows) else []
