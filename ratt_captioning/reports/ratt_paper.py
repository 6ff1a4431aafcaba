"""The RATT paper's claims, tables and figures, numbered as in its supplement."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from base import read_json
from config import MASK_LAYERS, METHODS, PAPER_METHODS
from data import facts_of
from ratt_captioning.reports import figures
from ratt_captioning.reports.groups import SPREAD, Group, intervals_note, method_name, recipe_note, without_meteor
from ratt_captioning.reports.page import Item, Picture, Table
from ratt_captioning.reports.scores import LAST_TASKS_EXAMPLES, NAMES, Run, mean, number, with_mean
from ratt_captioning.reports.tables import Finding, betters, claims_table, judged, overview, together
from ratt_captioning.settings import INPUTS, varied_settings
from ratt_captioning.storage.layouts import Example

NO_FORGETTING = 2.0  # percent: our reading of "does not forget"
_AS_AUTHORS = "The references keep their punctuation, and their rare words become the unknown token."
PUBLISHED = read_json(INPUTS / "published.json")  # of both papers


def _published_ratt(groups: Sequence[Group]) -> Group | None:
    """Of the groups with soft masks, the nearest to the paper's settings."""
    soft = [group for group in groups if (group.config.strategy, group.config.masks) == ("ratt", "soft")]
    whole = [group for group in soft if group.config.mask_layers == "all"] or soft
    return max(whole, key=lambda g: (len(g.runs), g.config.s_max == g.first.defaults()["s_max"]), default=None)


def _ablation(groups: Sequence[Group], ratt: Group | None, setting: str) -> dict[Any, Group]:
    """The groups that differ from `ratt` in one setting at most, by its value."""
    alike = [g for g in groups if ratt and {setting} >= {*varied_settings([g.first.experiment, ratt.first.experiment])}]
    return {getattr(g.config, setting): g for g in alike}


def _papers_methods(groups: Sequence[Group]) -> dict[str, Group]:
    """A group for each of the paper's methods that is there. A baseline takes its best settings on validation data."""
    ranked = sorted(groups, key=lambda group: float(mean(group.validation[-1])))
    methods = {g.config.strategy: g for g in ranked if g.config.strategy in ("ft", "ewc", "lwf")}
    if ratt := _published_ratt(groups):
        methods["ratt"] = ratt
    return methods


def _short(group: Group) -> str:
    """The label, without the recipe and what only tells RATT from its ablations."""
    if group.named:
        return group.label
    details = [text for name, text in group.details.items() if name not in ("mask_layers", "s_max")]
    return ", ".join([method_name(replace(group.config, recipe="ours")), *details])


class Study:
    """Sorts groups of runs into the paper's comparisons.

    by_recipe             recipe -> strategy -> the group that stands for that method of the paper
    methods               those of our recipe or, if it has none, of the authors'
    by_layers, by_s_max   RATT's two ablations, by the value of their setting
    main                  all groups but the ablations, by label
    sequential            those of them that learned task after task
    """

    def __init__(self, groups: Sequence[Group]) -> None:
        self.run = groups[0].first
        self.tasks = self.run.tasks
        dataset = self.run.config.dataset
        split = self.run.config.split
        self.like_flickr = dataset == "flickr30k" or (dataset != "coco" and split == "incremental")
        is_comparable = self.tasks == list(facts_of(dataset).tasks) and any(group.has_learned for group in groups)
        self.published = PUBLISHED["ratt"].get(dataset, {}) if is_comparable else {}
        self.groups = groups
        self.top = max(np.nan_to_num(group.validation).max() for group in groups)  # of the heatmaps' scale

        stepwise = [g for g in groups if len(g.first.results["after"]) == len(self.tasks) and g.first.results["curves"]]
        self.by_recipe = {}
        for recipe in ("authors", "ours"):  # the published tables came from the first
            if methods := _papers_methods([group for group in stepwise if group.config.recipe == recipe]):
                self.by_recipe[recipe] = methods
        self.methods = self.by_recipe.get("ours") or self.by_recipe.get("authors", {})

        ratt = self.methods.get("ratt")
        self.by_layers = _ablation(groups, ratt, "mask_layers")
        self.by_s_max = _ablation(groups, ratt, "s_max")
        ablated = [*self.by_layers.values(), *self.by_s_max.values()]
        self.main = {}
        for group in sorted(groups, key=lambda group: group.config.recipe != "authors"):
            if group is ratt:
                note = "" if group.named else recipe_note(group.config.recipe)
                self.main[_short(group) + note] = group
            elif group not in ablated:
                self.main[group.label] = group
        self.sequential = {label: group for label, group in self.main.items() if group in stepwise}

    def is_the_papers(self, group: Group) -> bool:
        """Whether a group stands for one of the paper's methods, and may stand beside its published figures."""
        return group.has_learned and self.by_recipe.get(group.config.recipe, {}).get(group.config.strategy) is group

    def after_ft(self, groups: dict[str, Group]) -> dict[str, Group]:
        return ({"FT": self.methods["ft"]} if "ft" in self.methods else {}) | groups

    def heatmaps(self, name: str, title: str, groups: dict[str, Group]) -> Picture:
        panels = {label: group.validation for label, group in groups.items()}
        figure = figures.heatmaps(panels, self.tasks, self.top, f"validation {NAMES[self.run.main_key]}")
        note = f"{_seeds(groups)} Above the diagonal are tasks not yet learned. All heatmaps share one scale."
        return Picture(name, f"{title}, after each task", figure, note)

    def curves(self, name: str, title: str, groups: dict[str, Group]) -> Picture:
        looks = figures.looks({label: group.config for label, group in groups.items()})
        figure = figures.curves({label: stages(group) for label, group in groups.items()}, self.tasks, looks)
        note = f"{_seeds(groups)} Shaded: the panel's task is being learned. The next starts from its best epoch."
        return Picture(name, f"{title}, epoch by epoch", figure, note)


def _seeds(groups: dict[str, Group]) -> str:
    seeds = sorted({len(group.runs) for group in groups.values()})
    return "One seed." if seeds == [1] else f"Means over {' or '.join(map(str, seeds))} seeds."


def verdicts(study: Study, recipe: str = "") -> dict[str, Finding]:
    """On each of the paper's claims; by default for `study.methods`."""
    methods = study.by_recipe.get(recipe, study.methods)
    groups = {_short(group): group for group in methods.values()}
    ft, ewc, lwf, ratt = (_short(methods[name]) if name in methods else "" for name in PAPER_METHODS)
    keeps = []
    if ratt and groups[ratt].has_learned:
        worst_task = np.fmax.reduce(groups[ratt].draws("forgetting"), axis=-1)
        keeps.append(judged("forgetting, worst task", worst_task, digits=1, below=NO_FORGETTING))
    findings = {
        "RATT does not forget": keeps,
        "RATT has the best mean final score": betters(groups, "Bleu_4", [(ratt, ft), (ratt, ewc), (ratt, lwf)]),
        "EWC forgets less than FT": betters(groups, "forgetting", [(ewc, ft)]),
        "LwF forgets less than FT": betters(groups, "forgetting", [(lwf, ft)]),
    }
    if methods is study.methods:
        chains = [("all", middle, "lstm", "FT") for middle in ("lstm+classifier", "lstm+embedding")]
        steps = list(dict.fromkeys(pair for chain in chains for pair in pairwise(chain)))
        findings["Each added mask helps"] = betters(study.after_ft(study.by_layers), "Bleu_4", steps)
    return {claim: together(own) for claim, own in findings.items()}


def claims(study: Study) -> list[Item]:
    found = {recipe_note(recipe): verdicts(study, recipe) for recipe in study.by_recipe or ["ours"]}
    rows = [[claim + recipe, *finding] for recipe, own in found.items() for claim, finding in own.items()]
    note = f"Figures are means over the tasks' test data. Forgetting is in %, and up to {NO_FORGETTING:g} is none."
    return claims_table(rows, note, study.groups)


def task_sizes(run: Run) -> Table:
    whole = facts_of(run.config.dataset).full_size(run.config)
    header = ["task", "train", "val", "test", "words", *["train, in the full set"] * bool(whole)]
    rows = []
    for place, task in enumerate(run.tasks):
        counts = [*run.image_counts[task], run.shared_words[place][place], *whole.get(task, ())[:1]]
        rows.append([task, *(f"{count:,}" for count in counts)])
    return Table("table_tasks", "Images and vocabulary per task", header, rows, "Words include four special tokens.")


def task_tables(study: Study) -> list[Item]:
    run = study.run
    sources = {"": run.shared_words}
    if study.published is PUBLISHED["ratt"]["coco"]:
        sources[", published"] = PUBLISHED["words shared"]
    rows = [
        [task + source, *(f"{count:,} ({count / shared[place][place]:.1%})" for count in shared[place])]
        for place, task in enumerate(run.tasks)
        for source, shared in sources.items()
    ]
    title, note = "Table 1. Word overlap between tasks", "Percentages are of the row's task."
    items: list[Item] = [task_sizes(run), Table("table1_word_overlap", title, ["", *run.tasks], rows, note)]
    if pairs := run.data["together"]:
        items.append(Picture("fig1_cooccurrence", "Figure 1. Co-occurrence of categories", figures.cooccurrence(pairs)))
    return items


def main_tables(study: Study) -> list[Item]:
    raw = "Against the raw references. The paper's scores are other quantities, and have tables of their own."
    lost = "100 × (1 - BLEU-4 at the end / BLEU-4 right after the task). The authors' recipe takes their BLEU-4 for it."
    theirs = {f"{k}_paper": f"{NAMES.get(k, k)} as the authors computed it" for k in ("Bleu_4", "METEOR", "CIDEr")}
    titles = NAMES | theirs | {"forgetting": "Forgetting in %"}
    notes = dict.fromkeys(NAMES, raw) | dict.fromkeys(theirs, _AS_AUTHORS) | {"forgetting": lost}
    tables: list[Item] = []
    for key, title in titles.items():
        if key == "METEOR_paper" and (why := without_meteor(study.main.values(), as_authors=True)):
            notes["CIDEr_paper"] += f" {why}"
            continue
        header = ["method", *study.tasks, "mean"]
        best = dict.fromkeys(header[1:], "lowest" if key == "forgetting" else "highest")
        title += ", on test data after the last task"
        name = "meteor" if key == "METEOR_paper" else key.lower()
        note = f"{notes[key]} {SPREAD} {intervals_note(study.groups) * (key in NAMES)}"
        tables.append(Table(f"table_main_{name}", title, header, _main_rows(study, key), note, best))
    return tables


def _published(study: Study, key: str, strategy: str) -> list[str]:
    """A method's published figure on each task, and their mean."""
    theirs = with_mean(np.array(study.published[key], float)[:, PAPER_METHODS.index(strategy)], mean)
    return [number(value, digits=1 if key == "forgetting" else 3) for value in theirs]


def beside_published(study: Study) -> list[Item]:
    if not study.published:
        return []
    names = {"Bleu_4_paper": "BLEU-4", "CIDEr_paper": "CIDEr", "forgetting": "forgetting %"}
    rows = []
    for label, group in ((label, group) for label, group in study.main.items() if group.has_learned):
        row = [label, str(len(group.runs))]
        for key in names:
            theirs = _published(study, key, group.config.strategy)[-1] if study.is_the_papers(group) else "–"
            row += [_main_cells(group, key)[-1], theirs]
        rows.append(row)
    header = ["method", "seeds"]
    for key, name in names.items():
        header += [name if key == "forgetting" else f"{name}, their way", f"published {name}"]
    note = f"Means over the tasks' test data, with BLEU-4 and CIDEr as the authors computed them. {_AS_AUTHORS}"
    return [Table("table_published", "Beside the published figures", header, rows, note)]


def _main_cells(group: Group, key: str) -> list[str]:
    if key == "forgetting":
        return group.cells(lambda run: with_mean(run.forgetting(), mean), digits=1)
    return group.score_cells(key)


def _main_rows(study: Study, key: str) -> list[list[str]]:
    """Each method's rows together: under the authors' recipe, under ours, and as published."""
    by_method: dict[str, list[list[str]]] = {}
    for label, group in study.main.items():
        method = group.config.strategy if study.is_the_papers(group) else f"other {label}"
        by_method.setdefault(method, []).append([label, *_main_cells(group, key)])
    for strategy in PAPER_METHODS:
        if strategy in by_method and key in study.published:
            by_method[strategy].append([f"{METHODS[strategy].label}, published", *_published(study, key, strategy)])
    return [row for rows in by_method.values() for row in rows]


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


def ablations(study: Study) -> list[Item]:
    items: list[Item] = []
    if len(study.by_layers) > 1:
        groups = {f"masks: {layers}": study.by_layers[layers] for layers in MASK_LAYERS if layers in study.by_layers}
        items.append(study.heatmaps("fig2_masks_heatmaps", "Figure 2. Which layers are masked", study.after_ft(groups)))
    if len(study.by_s_max) > 1:
        groups = study.after_ft({f"s_max {s_max:g}": study.by_s_max[s_max] for s_max in sorted(study.by_s_max)})
        figure = 5 if study.like_flickr else 4
        items.append(study.heatmaps("fig3_s_max_heatmaps", "Figure 3. The masks' steepness", groups))
        items.append(study.curves(f"fig{figure}_s_max_curves", f"Figure {figure}. The masks' steepness", groups))
    return items


def with_photos(name: str, title: str, rows: Sequence[figures.Example], note: str, run: Run) -> Picture:
    """A figure of examples. A public dataset's references are credited, and its photos linked."""
    facts = facts_of(run.config.dataset)
    links = {f"image {row.image}": facts.page.format(row.image) for row in rows if facts.page and not row.photo}
    credit = f" The references are by {facts.credit}." if facts.credit else ""
    return Picture(name, title, figures.examples(rows), note + credit, links)


def written(run: Run, task: str, image: object, after: str) -> str:
    example = run.example(task, image)
    return (example["written"].get(after, "(not at hand)") or "(empty)") if example else "(not at hand)"


def caption_examples(study: Study, with_figure_12: bool = False) -> list[Item]:
    shown = {label: group.with_captions for label, group in study.sequential.items() if group.with_captions}
    theirs = study.by_recipe.get("authors", {})
    if len(theirs) == len(PAPER_METHODS) and with_figure_12:  # these stand for the paper's, and ours would crowd them
        shown = {label: run for label, run in shown.items() if run.config.recipe == "authors"}
    if not shown:
        return []
    first = next(iter(shown.values()))
    last = study.tasks[-1]

    def row(task: str, image: Example, afters: Sequence[str]) -> figures.Example:
        columns = [[("Reference", ""), *(("", caption) for caption in image["captions"][:5])]]
        for after in afters:
            lines = [(label, written(run, task, image["id"], after)) for label, run in shown.items()]
            columns.append([(f"After {after}", ""), *lines])
        return figures.Example(image["id"], image["photo"], columns)

    items: list[Item] = []
    if rows := [row(task, image, [task, last]) for task in study.tasks[:-1] for image in first.examples[task][:1]]:
        figure = 11 if study.like_flickr else 10
        note = "One test image a task, drawn by a fixed rule."
        if left_out := [label for label, g in study.main.items() if not g.with_captions or g.first.is_joint]:
            note += f" Left out, as they have no captions after each task: {'; '.join(left_out)}."
        title = f"Figure {figure}. Captions right after each task, and at the end"
        items.append(with_photos(f"fig{figure}_captions", title, rows, note, first))
    methods = theirs if len(theirs) == len(PAPER_METHODS) else study.methods
    rivals = [methods[name].with_captions for name in ("ft", "ratt") if name in methods]
    scored = [np.array(own["cider"]) for run in rivals if run and (own := run.per_image[-1])]
    if with_figure_12 and len(scored) == 2 and (drawn := first.examples[last][:LAST_TASKS_EXAMPLES]):
        gap = scored[0] - scored[1]
        widest = sorted(drawn, key=lambda image: -gap[image["place"]])[:2]
        note = (
            f"Of {len(drawn)} test images of the last task, drawn by a fixed rule, those where FT's CIDEr leads most. "
            f"FT wins on {sum(gap > 0)} of all {len(gap)}, and RATT on {sum(gap < 0)}."
        )
        rows = [row(last, image, [last]) for image in widest]
        items.append(with_photos("fig12_ft_beats_ratt", "Figure 12. Where fine-tuning beats RATT", rows, note, first))
    return items


def units_taken(groups: dict[str, Group]) -> list[Item]:
    rows = []
    for label, run in ((label, group.first) for label, group in groups.items()):
        for kind, masks in run.results["units"].items():
            used = np.array(masks)
            total = np.maximum.accumulate(used).sum(1)
            taken = np.diff(total, prepend=0)
            cells = [f"{new} + {own - new}" for new, own in zip(taken, used.sum(1), strict=True)]
            rows.append([label, kind, *cells, f"{used.shape[1] - total[-1]} of {used.shape[1]}"])
    note = "First seed. x is the LSTM's input and h its output; a unit counts as used where its mask is above a half."
    title = "Units that each task took + shares with earlier ones (ours)"
    return [Table("table_units", title, ["method", "units", *run.tasks, "left free"], rows, note)] if rows else []


def items(groups: Sequence[Group]) -> list[Item]:
    study = Study(groups)
    found = claims(study)
    found.append(overview([replace(group, label=label) for label, group in study.main.items()]))
    found += beside_published(study) + main_tables(study) + task_tables(study) + ablations(study)
    if study.sequential:
        figure = 8 if study.like_flickr else 6  # the paper's
        found.append(study.curves(f"fig{figure}_methods_curves", f"Figure {figure}. All methods", study.sequential))
        figure += 1
        found.append(study.heatmaps(f"fig{figure}_methods_heatmaps", f"Figure {figure}. All methods", study.sequential))
        found += caption_examples(study, with_figure_12=True)
    return found + units_taken(study.main)
