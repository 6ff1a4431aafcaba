"""The tables that are in neither paper: verdicts, summaries, differences, costs, provenance and plain numbers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from base import UserError, digest
from config import PAPER_DECODERS, flag
from evaluate import percent
from ratt_captioning.files import csv_text
from ratt_captioning.reports.groups import Group, gap, intervals_note, with_interval
from ratt_captioning.reports.page import Item, Table
from ratt_captioning.reports.scores import NAMES, Run, mean, number, with_mean
from ratt_captioning.settings import shareable, shown, unread_settings
from ratt_captioning.storage.layouts import LOOKUP, MODEL_ALONE, NEIGHBOURS_ALONE

Columns = Mapping[str, Callable[..., Any]]  # a measure of a run, by its column's heading


def older_scores_note(groups: Sequence[Group]) -> str:
    """For a table of scores whose captions no run stores, so that they cannot be scored again."""
    older = [group.label for group in groups if any(run.has_older_scores for run in group.runs)]
    return f" Do not compare these with the others, as an older scorer made them: {'; '.join(older)}." if older else ""


def overview(groups: Sequence[Group]) -> Table:
    """One row a method: means over the tasks."""
    measures: dict[str, Callable[[Run], Any]] = {
        "BLEU-4 right after": lambda run: np.mean(run.fresh("Bleu_4")),
        "BLEU-4 at the end": lambda run: np.mean(run.final("Bleu_4")),
        "CIDEr right after": lambda run: np.mean(run.fresh("CIDEr")),
        "CIDEr at the end": lambda run: np.mean(run.final("CIDEr")),
    }
    rows = [
        [group.label, str(len({run.config.seed for run in group.runs}))]
        + [cell for measure in measures.values() for cell in group.cells(measure)]
        + group.cells(lambda run: [mean(run.points_lost()), mean(run.forgetting())], digits=1)
        for group in groups
    ]
    note = (
        "Test scores right after each task was learned and after the last. Points lost are 100 × the fall in "
        f"{NAMES[groups[0].first.main_key]}, on all tasks but the last, and forgetting is that in % of each task's "
        "score. ± is the standard deviation over seeds."
    )
    if any("–" in row[2:-2] for row in rows):
        note += " A dash: some task's data was not at hand, or it has too few images."
    header = ["method", "seeds", *measures, "points lost", "forgetting %"]
    best = dict.fromkeys(measures, "highest") | dict.fromkeys(["points lost", "forgetting %"], "lowest")
    if any(group.remark for group in groups):
        header.append("tuning")
        rows = [[*row, group.remark] for row, group in zip(rows, groups, strict=True)]
    return Table("table_overview", "Mean over the tasks", header, rows, note, best)


def task_by_task(run: Run) -> Table:
    afters = zip(run.results["after"], run.matrix(run.main_key), strict=True)
    rows = [[f"after {after}", *map(number, with_mean(scores))] for after, scores in afters]
    if len(rows) > 1:
        for label, lost in (("points lost", run.points_lost()), ("forgetting %", run.forgetting())):
            rows.append([label, *(number(value, digits=1) for value in with_mean(lost, mean))])
    [other] = NAMES.keys() - {run.main_key}
    rows.append([f"final {NAMES[other]}", *map(number, with_mean(run.final(other)))])
    if len(run.tasks) > 1:
        rows.append(["final CIDEr, task guessed", *map(number, with_mean(run.final("CIDEr", "test_auto")))])
        right = 100 * np.array(run.results["guessed_right"][-1], float)
        rows.append(["guessed right %", *(number(value, digits=1) for value in with_mean(right))])
    for rival in run.results["rivals"]:
        rows.append([f"CIDEr of {rival}", *map(number, with_mean(run.rival_draws(rival)[0]))])
    return Table("table_scores", "Task by task, first seed", [f"test {NAMES[run.main_key]}", *run.tasks, "mean"], rows)


def run_summary(run: Run) -> str:
    return f"{task_by_task(run).text()}\nrun folder: {run.path}"


def against(groups: Sequence[Group], wanted: str) -> Table:
    """`wanted` is a label, with or without "(ours)", or a strategy. Of RATT's two forms, that means the published."""
    name = wanted.casefold()
    labelled = [g for g in groups if name in (g.label.casefold(), g.label.replace(" (ours)", "").casefold())]
    of_strategy = [group for group in groups if group.config.strategy.casefold() == name]
    choices = labelled, of_strategy, [group for group in of_strategy if group.config.masks == "soft"]
    if not (baseline := next((found[0] for found in choices if len(found) == 1), None)):
        raise UserError(f"--against {wanted}: choose from {'; '.join(group.label for group in groups)}")
    measures = {"Bleu_4": 3, "CIDEr": 3, "points lost": 1}  # with their digits
    others = [group for group in groups if group is not baseline]
    rows = [[g.label, *(with_interval(gap(g, baseline, key), measures[key]) for key in measures)] for g in others]
    header = ["method", *(f"{NAMES.get(measure, measure)}, minus {baseline.label}'s" for measure in measures)]
    note = f"Means over the tasks' test data, after the last task. {intervals_note(groups)}"
    if any(group.orders != baseline.orders for group in groups):
        note += " Each difference is over the orders of tasks that both methods have."
    return Table("table_against", f"Differences from {baseline.label}", header, rows, note)


def _by_method(name: str, title: str, groups: Sequence[Group], columns: Columns, note: str) -> Table:
    """A row for each method. Columns in % get one digit, and LaTeX marks the highest of the others."""
    rows = [[g.label, *(g.cells(of, digits=1 if "%" in key else 3)[0] for key, of in columns.items())] for g in groups]
    best = {key: "highest" for key in columns if "%" not in key}
    return Table(f"table_{name}", title, ["method", *columns], rows, note, best)


def validation(groups: Sequence[Group]) -> Table:
    columns: Columns = {name: lambda run, key=key: run.final(key, "val").mean() for key, name in NAMES.items()}
    note = "Means over the tasks, after the last. Choose settings by this table, not by the test scores."
    return _by_method("validation", "Validation scores", groups, columns, note + older_scores_note(groups))


def transfer(groups: Sequence[Group]) -> Table:
    def forward(run: Run, key: str) -> float:
        unmeasured = 0 if run.config.decoder in PAPER_DECODERS else np.nan  # by a run of an earlier version
        untrained = [run.results["untrained"].get(task, {}).get(key, unmeasured) for task in run.tasks[1:]]
        return np.mean(run.matrix(key).diagonal(1) - untrained) if len(run.results["after"]) > 1 else np.nan

    measures: Columns = {
        "ACC": lambda run, key: run.final(key).mean(),
        "BWT": lambda run, key: mean((run.final(key) - run.fresh(key)) * run.followed),
        "FWT": forward,
    }
    columns = {f"{NAMES[key]} {name}": partial(measures[name], key=key) for key, name in product(NAMES, measures)}
    note = (
        "As Lopez-Paz and Ranzato (2017) define them, with R[i, j] the test score on task j after task i, and T tasks. "
        "ACC is the mean of R[T, j], BWT of R[T, j] - R[j, j] for j < T, and FWT of R[j - 1, j] minus "
        "the untrained model's score for j > 1."
    )
    return _by_method("transfer", "Final average, backward and forward transfer", groups, columns, note)


def costs(groups: Sequence[Group]) -> Table:
    def minutes(run: Run) -> float:
        return sum(sum(point["seconds"].values()) for point in run.results["curves"]) / 60 or np.nan

    rows = []
    for group in groups:
        kilobytes = [number(count / 1e3, digits=0) for count in np.array(group.first.kept_bytes, float)]
        rows.append([group.label, *group.cells(minutes, digits=1), *kilobytes])
    header = ["method", "minutes", "shared weights", "own", "memory", "tagger", "guesser", "words", "all, per task"]
    note = (
        "Minutes of training and validation. The rest is kB, for the first seed; after the shared weights, it is per "
        "task. Own: masks and changes to weights. Memory: the Fisher information, stored images' "
        "features and captions, and the like."
    )
    return Table("table_costs", "Time, and all the bytes kept", header, rows, note)


def variety(groups: Sequence[Group]) -> Table:
    columns = {"% distinct": lambda run: run.variety[0], "% with <unk>": lambda run: run.variety[1]}
    return _by_method("variety", "The final test captions", groups, columns, "Means over the tasks.")


def without_labels(groups: Sequence[Group]) -> Table:
    columns = {
        "CIDEr, task given": (given := lambda run: run.results["pooled"]["test"]["CIDEr"]),
        "CIDEr, task guessed": (guessed := lambda run: run.results["pooled"]["test_auto"]["CIDEr"]),
        "% kept": lambda run: percent(guessed(run), given(run)),
        "% guessed right": lambda run: 100 * run.results["pooled"]["guessed_right"],
    }
    note = "All tasks' test images are scored together." + older_scores_note(groups)
    return _by_method("task_auto", "Without the task label", groups, columns, note)


def parameters(groups: Sequence[Group]) -> Table:
    rows = []
    for group in groups:
        shared, own = group.first.results["parameters"].values()
        rows.append([group.label, f"{shared:,}", f"{max(own):,}", f"{100 * max(own) / shared:.1f}"])
    note = "Sixteen weights of two bits count as one parameter. The table of costs counts all else that a run keeps."
    return Table("table_parameters", "Parameters", ["method", "shared", "most for one task", "% of shared"], rows, note)


# For a user's own data: what tells whether its scores can be trusted.


def lookup_row(groups: Sequence[Group], key: str) -> list[list[str]]:
    """The score with no model, which a model should beat. Runs that find the same neighbours share a row."""
    runs = {digest(lookup): group for group in groups if (lookup := group.first.results["rivals"].get(LOOKUP))}
    labels = {f"{LOOKUP}, on the features of {g.label}" if len(runs) > 1 else LOOKUP: g for g in runs.values()}
    return [[label, *map(number, with_mean(_lookup_scores(group, key)))] for label, group in labels.items()]


def _lookup_scores(group: Group, key: str) -> np.ndarray:
    """By task. Seeds differ in it only if their photos were encoded in different precisions."""
    scores = []
    for run in group.runs:
        if by_task := run.results["rivals"].get(LOOKUP):
            bleu = [by_task[task]["Bleu_4"] if task in by_task else np.nan for task in run.tasks]
            scores.append(dict(zip(run.tasks, bleu if key == "Bleu_4" else run.rival_draws(LOOKUP)[0], strict=True)))
    return np.array([np.mean([own[task] for own in scores]) for task in group.first.tasks])


def against_lookup(groups: Sequence[Group]) -> list[Item]:
    """Each method's CIDEr beside its rivals'. Runs of versions before 0.4 have none."""
    measured = [group for group in groups if all(LOOKUP in run.results["rivals"] for run in group.runs)]
    rows = list(map(_beside_rivals, measured))
    header = ["method", "CIDEr", LOOKUP, "lead over it", MODEL_ALONE, NEIGHBOURS_ALONE, "% copied"]
    note = (
        "Mean test CIDEr. The lookup has no model: it copies the training caption that agrees most with those of the "
        "nearest training photos. "
        f"{intervals_note(groups)} "
        "Under --neighbours, the last columns give each half of the consensus alone, and the share of its captions "
        "that a training photo has, word for word."
    )
    return [Table("table_lookup", "Against the lookup", header, rows, note)] if rows else []


def _beside_rivals(group: Group) -> list[str]:
    lead = group.draws("CIDEr") - group.average(lambda run: run.rival_draws(LOOKUP))
    return [
        group.label,
        *group.cells(lambda run: run.final("CIDEr").mean()),
        number(_lookup_scores(group, "CIDEr").mean()),
        with_interval(lead.mean(1)),
        *group.cells(lambda run: [run.rival_draws(half)[0].mean() for half in (MODEL_ALONE, NEIGHBOURS_ALONE)]),
        *group.cells(lambda run: 100 * mean(np.array([t["copied"] for t in run.results["consensus"].values()])), 0),
    ]


def guessed_rows(groups: Sequence[Group], key: str) -> list[list[str]]:
    """The scores as `caption` gives them by default."""
    several = groups if len(groups[0].first.tasks) > 1 else []
    return [[f"{g.label}, task guessed", *g.cells(lambda run: with_mean(run.final(key, "test_auto")))] for g in several]


def data_tables(groups: Sequence[Group]) -> list[Item]:
    run = groups[0].first
    rows = [
        [task, f"{about['images']['test']:,}", number(100 * about.get("seen", np.nan), digits=1)]
        for task, about in run.data["tasks"].items()
    ]
    note = "A score from a few images is mostly chance, and a test caption that training holds can be copied."
    header = ["task", "test images", "% of test captions that occur in training"]
    tables: list[Item] = []
    if any("seen" in about for about in run.data["tasks"].values()):  # a user's own data
        tables.append(Table("table_trust", "How far the scores can be trusted", header, rows, note))
    if said := dict.fromkeys(line for group in groups for one in group.runs for line in one.warnings):
        lines = [[line.removeprefix("warning: ")] for line in said]
        tables.append(Table("table_warnings", "What the runs said about their data", ["message"], lines))
    return tables


# What made the runs, and their plain numbers.


def provenance(groups: Sequence[Group]) -> list[Item]:
    runs = [run for group in groups for run in group.runs]
    special = unread_settings("ft")
    special |= {name for run in runs for name, _ in run.config.added}
    facts = [
        run.results["environment"]
        | {"our version": run.origin["version"], "edited files": run.origin["edits"]}
        | {"encoder": shareable(run.data["encoder"]), "feature width": run.data["width"]}
        for run in runs
    ]
    settings = [{flag(name): value for name, value in run.settings.items() if name not in special} for run in runs]
    rows = [
        [name, ", ".join(dict.fromkeys(shown(one[name]) for one in table))]
        for table in (facts, settings)
        for name in table[0]
        if any(one[name] != "" for one in table)
    ]
    listed = []
    for group in groups:
        read = [name for name in group.first.settings if name in special - group.first.unread]
        flags = " ".join(f"{flag(name)} {shown(group.first.settings[name])}" for name in read)
        listed += [[group.label, flags, run.name] for run in group.runs]
    made_with = Table("table_settings", "Hardware, versions, data and settings", ["what", "value"], rows)
    return [Table("table_runs", "The runs", ["method", "its settings", "folder or record"], listed), made_with]


def scores_csv(groups: Sequence[Group]) -> str:
    rows: list[Sequence[object]] = [["run", "method", "seed", "part", "after", "task", "metric", "value"]]
    for label, run in ((group.label, run) for group in groups for run in group.runs):
        for part, metric in product(("val", "test", "test_auto"), run.results["test"]):
            for (row, column), value in np.ndenumerate(run.matrix(metric, part)):
                where = [part, run.results["after"][row], run.tasks[column], metric]
                rows += [[run.name, label, run.config.seed, *where, float(value)]] if np.isfinite(value) else []
    return csv_text(rows)


def cider_by_image_csv(groups: Sequence[Group]) -> str:
    """Each test image's final CIDEr. `number` counts within the task; `image` is its id, where the run has that."""
    rows: list[Sequence[object]] = [["run", "method", "seed", "task", "number", "image", "CIDEr"]]
    for group in groups:
        for run in group.runs:
            for task, scored in zip(run.tasks, run.per_image, strict=True):
                if not scored or len(scored["cider"]) == 1:  # a single image has no CIDEr
                    continue
                ids = run.test_set["ids"].get(task, [""] * len(scored["cider"]))
                for place, (image, cider) in enumerate(zip(ids, scored["cider"], strict=True), 1):
                    rows.append([run.name, group.label, run.config.seed, task, place, image, cider])
    return csv_text(rows)


# A verdict on a paper's claim, from the intervals of its comparisons.


class Finding(NamedTuple):
    verdict: str
    evidence: str


def judged(what: str, draws: np.ndarray, *, digits: int, above: float = -np.inf, below: float = np.inf) -> Finding:
    """Whether a figure lies above or below a bound. `draws` is its value, then those that it might have had."""
    if not np.isfinite(draws[0]) or np.isnan(draws).mean() > 0.025:
        return Finding("cannot tell", f"{what}: undefined, as a score is 0 or missing")
    low, high = np.nanpercentile(draws[1:], [2.5, 97.5])
    verdict = "contradicted" if high < above or below < low else "cannot tell"
    verdict = "held" if above < low and high < below else verdict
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
