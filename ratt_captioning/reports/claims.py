"""A verdict on a paper's claim, from a paired bootstrap."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ratt_captioning.reports.groups import Group
from ratt_captioning.reports.page import Item, Table
from ratt_captioning.reports.scores import mean, number


class Finding(NamedTuple):
    verdict: str
    evidence: str


def judged(what: str, draws: np.ndarray, *, digits: int, above: float = -np.inf, below: float = np.inf) -> Finding:
    """Whether a figure lies above or below a bound. `draws` is its value, then its values under the bootstrap."""
    if not np.isfinite(draws[0]) or np.isnan(draws).mean() > 0.025:
        return Finding("cannot tell", f"{what}: undefined, as a score is 0 or missing")
    low, high = np.nanpercentile(draws[1:], [2.5, 97.5])
    evidence = f"{what} {number(draws[0], digits)} [{number(low, digits)}, {number(high, digits)}]"
    if above < low and high < below:
        return Finding("held", evidence)
    if high < above or below < low:
        return Finding("contradicted", evidence)
    return Finding("cannot tell", evidence)


def betters(groups: Mapping[str, Group], measure: str, pairs: Sequence[tuple[str, str]]) -> list[Finding]:
    """Whether the first of each pair has the higher score, or the lower forgetting. Empty if a group is lacking."""
    names = {name for pair in pairs for name in pair}
    if not names <= groups.keys():
        return []
    draws = {name: mean(groups[name].draws(measure)) for name in names}
    gaps = {f"{measure}, {one} - {other}": draws[one] - draws[other] for one, other in pairs}
    if measure == "forgetting":
        return [judged(what, gap, digits=1, below=0) for what, gap in gaps.items()]
    return [judged(what, gap, digits=3, above=0) for what, gap in gaps.items()]


def together(findings: Sequence[Finding]) -> Finding:
    """A claim is as weak as the weakest of its comparisons."""
    if not findings:
        return Finding("not tested", "the runs for it are not here")
    weakest = min((finding.verdict for finding in findings), key=["contradicted", "cannot tell", "held"].index)
    return Finding(weakest, "; ".join(finding.evidence for finding in findings))


def claims_table(rows: list[list[str]], note: str) -> list[Item]:
    """Each row is a claim with its `Finding`. There is no table if none was tested."""
    note += (
        " The 95% intervals are from a paired bootstrap over test images and seeds; with one seed, they lack the "
        "spread over seeds. A claim holds if all its intervals lie on its side."
    )
    table = Table(
        "table_claims", "The paper's claims, computed from these runs", ["claim", "verdict", "evidence"], rows, note
    )
    return [table] if any(verdict != "not tested" for _, verdict, _ in rows) else []
