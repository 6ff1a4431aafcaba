"""The RATT paper's claims, tables and figures, numbered as in its supplement."""

import random
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

import figures
from compare import NAMES, SPREAD, Group, Run, mean, number, overview, with_mean
from config import MASK_LAYERS, differences, preset_values
from data import COCO_TASKS, FLICKR30K_TASKS
from evaluate import meteor_obstacle
from page import Item, Picture, Table

METHODS = ("ft", "ewc", "lwf", "ratt")
S_MAX = {"coco": (50, 250, 400, 1000), "flickr30k": (50, 400, 2000, 6000)}
NO_FORGETTING = 2.0  # percent: our reading of "does not forget"
# Test scores after the last task, a row per task: FT, EWC, LwF, RATT.
PUBLISHED = {
    "coco": {
        "Bleu_4_paper": [[.0928, .1559, .1277, .2126], [.0816, .1545, .1050, .2468], [.0980, .2182, .1491, .3161],
                         [.1510, .1416, .1623, .2169], [.2712, .2107, .2537, .2727]],
        "METEOR": [[.1472, .1919, .1708, .2169], [.1396, .1779, .1577, .2349], [.1639, .2209, .1918, .2707],
                   [.1768, .1597, .1962, .2110], [.2351, .1967, .2286, .2257]],
        "CIDEr": [[.2067, .4273, .3187, .6349], [.1480, .4043, .2158, .7249], [.1680, .5146, .3277, .8085],
                  [.2668, .2523, .3816, .5195], [.6979, .4878, .6554, .6536]],
        "forgetting": [[59.1, 31.2, 43.7, 0], [67.5, 33.8, 45.0, 0], [68.9, 23.6, 45.0, 0], [32.8, 14.6, 16.5, 0],
                       [np.nan] * 4],
    },
    "flickr30k": {
        "Bleu_4_paper": [[.1074, .1370, .1504, .1548], [.1255, .1381, .1384, .1921], [.1083, .1332, .1450, .1724],
                         [.1909, .2313, .1862, .2386]],
        "METEOR": [[.1570, .1722, .1851, .1710], [.2046, .1833, .1954, .2107], [.1625, .1770, .1847, .1750],
                   [.1933, .1714, .1876, .1782]],
        "CIDEr": [[.1222, .1688, .2402, .2766], [.2460, .2755, .2756, .4708], [.1586, .1315, .1748, .2988],
                  [.2525, .2611, .2822, .2329]],
        "forgetting": [[31.1, 11.3, 2.7, -2.5], [38.7, 19.2, -15.1, 0], [35.6, 4.9, -1.5, 0], [np.nan] * 4],
    },
}  # fmt: skip


class Study:
    """Sorts groups of runs into the paper's comparisons."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.run = groups[0].first
        self.tasks, config = self.run.tasks, self.run.config
        self.like_flickr = config.dataset == "flickr30k" or (config.dataset != "coco" and config.split == "incremental")
        soft = [g for g in groups if g.config.strategy == "ratt" and g.config.masks == "soft"]
        usual = preset_values(config.preset, config.dataset, "ratt").get("s_max", 400)
        ratt = max(
            soft, key=lambda g: (g.config.mask_layers == "all", len(g.runs), g.config.s_max == usual), default=None
        )

        def varying(setting: str) -> list[Group]:
            return [
                g for g in soft if ratt and differences(g.config, ratt.config).keys() <= {setting, "seed", "device"}
            ]

        self.by_layers = {g.config.mask_layers: g for g in varying("mask_layers")}
        self.by_s_max = {g.config.s_max: g for g in varying("s_max")}
        ablations = [g for g in (*self.by_layers.values(), *self.by_s_max.values()) if g is not ratt]
        self.main = {"RATT" if g is ratt else g.label: g for g in groups if all(g is not a for a in ablations)}
        self.sequential = {
            label: g for label, g in self.main.items() if len(g.first.results["after"]) == len(self.tasks)
        }
        self.methods = {"ratt": ratt} if ratt else {}
        for strategy in METHODS[:3]:
            if same := [g for g in self.sequential.values() if g.config.strategy == strategy]:
                self.methods[strategy] = max(
                    same, key=lambda g: float(g.average(lambda run: mean(run.final("Bleu_4", "val"))))
                )
        self.top = max(float(np.nanmax(g.average(validation))) for g in groups)
        published_tasks = {"coco": COCO_TASKS, "flickr30k": FLICKR30K_TASKS}.get(config.dataset, {})
        self.published = PUBLISHED[config.dataset] if self.tasks == list(published_tasks) else {}

    def first_seeds(self, groups: dict[str, Group]) -> dict[str, Group]:
        """An ablation's groups after FT, each cut to the one seed that all of them have."""
        baseline = {"FT": self.methods["ft"]} if "ft" in self.methods else {}
        return {label: Group([group.first]) for label, group in (baseline | groups).items()}


def validation(run: Run) -> np.ndarray:
    return run.matrix("Bleu_4", "val")


def measured(
    groups: dict[str, Group], measure: Callable[[Run], Any], digits: int
) -> tuple[dict[str, float], dict[str, str]]:
    """Each group's mean and its text. Means are rounded as they are printed, so a verdict agrees with its evidence."""
    values = {name: round(float(group.average(measure)), digits) for name, group in groups.items()}
    return values, {name: f"{NAMES.get(name, name)} {g.cells(measure, digits)[0]}" for name, g in groups.items()}


def claims(study: Study) -> Table:
    final, final_text = measured(study.methods, lambda run: mean(run.final("Bleu_4")), 3)
    lost, lost_text = measured(study.methods, lambda run: mean(run.forgetting()), 1)
    found: dict[str, tuple[bool, str] | None] = dict.fromkeys(
        [
            "RATT does not forget",
            "RATT has the best mean final score",
            "EWC forgets less than FT",
            "LwF forgets less than FT",
            "Each added mask helps",
        ]
    )
    if "ratt" in lost:
        worst = max((v for v in study.methods["ratt"].average(Run.forgetting) if np.isfinite(v)), default=np.nan)
        evidence = f"its worst task loses {number(worst, 1)}% of test BLEU-4; up to {NO_FORGETTING:g}% counts as none"
        found["RATT does not forget"] = (round(worst, 1) <= NO_FORGETTING, evidence) if np.isfinite(worst) else None
    if len(final) == len(METHODS):
        best = all(final["ratt"] > final[other] for other in METHODS[:3])
        found["RATT has the best mean final score"] = best, "test BLEU-4: " + ", ".join(final_text[s] for s in METHODS)
    for method in ("ewc", "lwf"):
        if np.isfinite([lost.get(method, np.nan), lost.get("ft", np.nan)]).all():
            evidence = f"mean forgetting in %: {lost_text[method]}, {lost_text['ft']}"
            found[f"{NAMES[method]} forgets less than FT"] = lost[method] < lost["ft"], evidence
    if "ft" in final and len(study.by_layers) == len(MASK_LAYERS):
        scores, texts = measured(study.first_seeds(study.by_layers), lambda run: mean(validation(run)[-1]), 3)
        chains = [("FT", "lstm", middle, "all") for middle in MASK_LAYERS[1:3]]
        rises = all(scores[a] < scores[b] for chain in chains for a, b in pairwise(chain))
        found["Each added mask helps"] = (
            rises,
            "mean final validation BLEU-4, first seed: " + ", ".join(texts[name] for name in ("FT", *MASK_LAYERS)),
        )
    rows = [
        [claim, "held" if result[0] else "NOT held", result[1]]
        if result
        else [claim, "not tested", "the runs for it are not here"]
        for claim, result in found.items()
    ]
    note = "RATT is the published method, --masks soft. Verdicts compare means, with no significance test;"
    note += " ± is the standard deviation over seeds."
    return Table(
        "table_claims", "The paper's claims, computed from these runs", ["claim", "verdict", "evidence"], rows, note
    )


def task_tables(run: Run) -> list[Item]:
    about = run.data["tasks"]
    known = {task: set(about[task]["vocabulary"]) for task in run.tasks}
    counts = [[task, *(f"{n:,}" for n in (*about[task]["images"].values(), len(known[task])))] for task in run.tasks]
    overlaps = [
        [a, *(f"{len(known[a] & known[b]):,} ({len(known[a] & known[b]) / len(known[a]):.1%})" for b in known)]
        for a in known
    ]
    items: list[Item] = [
        Table(
            "table_tasks",
            "Images and vocabulary per task",
            ["task", "train", "val", "test", "words"],
            counts,
            "Words include the four special tokens.",
        ),
        Table(
            "table1_word_overlap",
            "Table 1. Word overlap between tasks",
            ["", *known],
            overlaps,
            "Percentages are of the row's task.",
        ),
    ]
    if together := run.data["together"]:
        items.append(
            Picture("fig1_cooccurrence", "Figure 1. Co-occurrence of categories", figures.cooccurrence(together))
        )
    return items


def main_tables(study: Study) -> list[Item]:
    titles = {
        "Bleu_4": "BLEU-4",
        "Bleu_4_paper": "BLEU-4 as the authors computed it",
        "METEOR": "METEOR",
        "CIDEr": "CIDEr",
        "forgetting": "Forgetting in %",
    }
    notes = {
        "Bleu_4": "Against the raw references. The paper's BLEU-4 is another quantity: see the next table.",
        "Bleu_4_paper": "The references keep their punctuation, and their rare words become the unknown token.",
        "forgetting": "100 × (1 - BLEU-4 after the last task / BLEU-4 right after learning the task).",
    }
    tables: list[Item] = []
    for key, title in titles.items():
        if key == "METEOR" and meteor_obstacle():
            notes["CIDEr"] = "METEOR is left out: it needs Java and pycocoevalcap."
            continue
        rows = []
        for label, group in study.main.items():
            lost = key == "forgetting"
            rows.append(
                [
                    label,
                    *(
                        group.cells(lambda run: with_mean(run.forgetting(), mean), 1)
                        if lost
                        else group.score_cells(key)
                    ),
                ]
            )
            if key in study.published and study.methods.get(group.config.strategy) is group:
                theirs = np.array(study.published[key])[:, METHODS.index(group.config.strategy)]
                rows.append(
                    [
                        f"{NAMES[group.config.strategy]}, published",
                        *(number(v, 1 if lost else 3) for v in with_mean(theirs, mean)),
                    ]
                )
        note = f"{notes.get(key, '')} {SPREAD}".strip()
        tables.append(
            Table(
                f"table_main_{key.lower()}",
                f"{title}, on test data after the last task",
                ["method", *study.tasks, "mean"],
                rows,
                note,
            )
        )
    return tables


def stages(group: Group) -> list[np.ndarray]:
    """Per task trained on: validation BLEU-4 as [epoch, task scored], averaged over the epochs that all seeds ran."""
    found = []
    for trained in group.first.tasks:
        each = [
            [[p["Bleu_4"].get(t, np.nan) for t in run.tasks] for p in run.results["curves"] if p["task"] == trained]
            for run in group.runs
        ]
        found.append(np.mean([points[: min(map(len, each))] for points in each], 0))
    return found


def comparison(study: Study, groups: dict[str, Group], what: str, curves: int, heatmaps: int, name: str) -> list[Item]:
    """Some groups as curves and as heatmaps, under the paper's figure numbers; 0 leaves one out."""
    seeds = sorted({len(group.runs) for group in groups.values()})
    note = "One seed." if seeds == [1] else f"Means over {' or '.join(map(str, seeds))} seeds."
    maps = figures.heatmaps(
        {label: group.average(validation) for label, group in groups.items()}, study.tasks, study.top
    )
    pictures = {
        heatmaps: Picture(
            f"fig{heatmaps}_{name}_heatmaps",
            f"Figure {heatmaps}. {what}, after each task",
            maps,
            f"{note} Above the diagonal are tasks not yet learned. All heatmaps share one scale.",
        )
    }
    if curves:
        lines = figures.curves({label: stages(group) for label, group in groups.items()}, study.tasks)
        pictures[curves] = Picture(
            f"fig{curves}_{name}_curves",
            f"Figure {curves}. {what}, epoch by epoch",
            lines,
            f"{note} Shaded: the panel's task is being learned. The next starts from its best epoch.",
        )
    return [pictures[place] for place in sorted(pictures)]


def ablations(study: Study) -> list[Item]:
    items = []
    if len(study.by_layers) > 1:
        groups = {f"masks: {layers}": study.by_layers[layers] for layers in MASK_LAYERS if layers in study.by_layers}
        items += comparison(study, study.first_seeds(groups), "Which layers are masked", 0, 2, "masks")
    if len(study.by_s_max) > 1:
        groups = {f"s_max {s_max:g}": study.by_s_max[s_max] for s_max in sorted(study.by_s_max)}
        items += comparison(
            study, study.first_seeds(groups), "The masks' steepness", 5 if study.like_flickr else 4, 3, "s_max"
        )
    return items


def caption_examples(study: Study) -> list[Item]:
    shown = {NAMES[s]: study.methods[s].first for s in METHODS if s in study.methods}
    shown = shown or {label: group.first for label, group in study.sequential.items()}
    last = study.tasks[-1]

    def example(task: str, place: int, afters: Sequence[str]) -> figures.Example:
        image = study.run.test_images(task)[place]
        columns = [[("References", ""), *(("", caption) for caption in image["captions"][:5])]]
        for after in afters:
            written = {label: run.captions(task, after) for label, run in shown.items()}
            lines = [(label, (c[place] or "(empty)") if c else "(not at hand)") for label, c in written.items()]
            columns.append([(f"After {after}", ""), *lines])
        return figures.Example(image["id"], image["photo"], columns)

    items: list[Item] = []
    rows = []
    for task in study.tasks[:-1]:
        images = study.run.test_images(task)
        with_photo = [place for place, image in enumerate(images) if image["photo"]]
        rows.append(example(task, random.Random(task).choice(with_photo or range(len(images))), [task, last]))
    if rows:
        figure = 11 if study.like_flickr else 10
        note = "One test image a task, by a seeded draw (among those whose photo is at hand, if any is)."
        items.append(
            Picture(
                f"fig{figure}_captions",
                f"Figure {figure}. Captions right after each task, and at the end",
                figures.examples(rows),
                note,
            )
        )
    if {"FT", "RATT"} <= shown.keys() and (ft := shown["FT"].per_image[-1]) and (ratt := shown["RATT"].per_image[-1]):
        gap = ft[1] - ratt[1]
        worst = figures.examples([example(last, int(place), [last]) for place in np.argsort(-gap, kind="stable")[:3]])
        note = f"The last task's test images with the largest gap in CIDEr. FT wins on {(gap > 0).sum()} of {len(gap)}."
        items.append(Picture("fig12_ft_beats_ratt", "Figure 12. Where fine-tuning beats RATT most", worst, note))
    return items


def units_taken(groups: dict[str, Group]) -> list[Item]:
    masked = {label: group.first for label, group in groups.items() if group.first.results["units"]}
    if not masked:
        return []
    rows = []
    for label, run in masked.items():
        for kind, masks in run.results["units"].items():
            used = np.array(masks)
            total = np.maximum.accumulate(used).sum(1)
            taken = np.diff(total, prepend=0)
            cells = [f"{new} + {own - new}" for new, own in zip(taken, used.sum(1), strict=True)]
            rows.append([label, kind, *cells, f"{used.shape[1] - total[-1]} of {used.shape[1]}"])
    label, run = next(iter(masked.items()))
    panels = {f"{label}, {kind}": np.array(masks) for kind, masks in run.results["units"].items()}
    note = "First seed. x is the LSTM's input and h its output; a unit counts as used where its mask is above a half."
    return [
        Table(
            "table_units",
            "Units that each task took + shares with earlier ones (ours)",
            ["method", "units", *run.tasks, "left free"],
            rows,
            note,
        ),
        Picture("fig_units", "The units of each task (ours)", figures.unit_use(panels, run.tasks), note),
    ]


def items(groups: Sequence[Group]) -> list[Item]:
    study = Study(groups)
    found = [claims(study), overview([Group(g.runs, label) for label, g in study.main.items()]), *main_tables(study)]
    found += task_tables(study.run) + ablations(study)
    if study.sequential:
        found += comparison(
            study, study.sequential, "All methods", *((8, 9) if study.like_flickr else (6, 7)), "methods"
        )
        found += caption_examples(study)
    return found + units_taken(study.main)
