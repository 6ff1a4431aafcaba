"""Intervals do not call chance a difference. These tests read our records."""

from itertools import combinations

import numpy as np
import pytest
from helpers import ROOT

from ratt_captioning.reports.groups import Group, gap, group_runs, intervals_note, seed_spread
from ratt_captioning.reports.records import open_runs

MEASURES = ("Bleu_4", "CIDEr", "points lost")


def groups_of(folder):
    return group_runs(open_runs([ROOT / "results" / folder]))


def leaves_out_0(one, other, measure):
    """With one seed each, and no other run to learn the spread from."""
    low, high = np.percentile(gap(Group([one]), Group([other]), measure)[1:], [2.5, 97.5])
    return low > 0 or high < 0


@pytest.mark.parametrize("folder", ["small", "coco-third"])
def test_the_spread_that_one_seed_is_given_is_the_widest_that_its_presets_records_have(folder):
    groups = groups_of(folder)
    measured = max(seed_spread(groups, measure)[0] for measure in MEASURES)
    assert measured <= groups[0].usual_spread < measured + 0.01


def test_by_placebo_two_seeds_of_a_method_differ_at_most_one_time_in_ten():
    folders = [path.name for path in ROOT.glob("results/*") if not path.name.startswith("small")]
    pairs = [pair for folder in folders for group in groups_of(folder) for pair in combinations(group.runs, 2)]
    differ = [leaves_out_0(*pair, measure) for pair in pairs for measure in MEASURES]
    print(f"{sum(differ)} of {len(differ)}")
    assert len(differ) >= 30 and np.mean(differ) <= 0.1


@pytest.mark.parametrize("folder", ["lite", "small"])
def test_ratt_still_differs_from_fine_tuning_with_one_seed_each(folder):
    first = {group.label: group.first for group in groups_of(folder)}
    assert all(leaves_out_0(first["RATT soft"], first["FT"], measure) for measure in MEASURES)


def test_the_note_names_the_spread_of_each_preset_in_a_report():
    short, long = (Group([groups_of(folder)[0].first]) for folder in ("small", "coco-third"))
    assert "is 4% of a score" in intervals_note([short])
    assert "is 4% or 10% of a score" in intervals_note([long, short])
