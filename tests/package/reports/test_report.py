"""Reports: verdicts, labels, tables and their files."""

import csv
import os
import re
import shutil
import subprocess
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from helpers import QUICK, ROOT, as_flags, command, contents, read, rows_of, toy_rows, write_table

import evaluate
import ratt
from base import UserError
from config import MASK_LAYERS, PAPER_ENCODER
from ratt_captioning.reports import figures, page, ratt_paper, report, scn_poster, scores, tables
from ratt_captioning.reports.groups import Group, group_runs
from ratt_captioning.reports.page import Picture, Table
from ratt_captioning.reports.records import open_runs
from ratt_captioning.reports.scores import Run
from ratt_captioning.reports.tables import task_by_task
from ratt_captioning.settings import configure

pytestmark = pytest.mark.usefixtures("no_meteor")


class Scripted(Run):
    """A run that writes a reference caption for a share of the test images, and nonsense for the rest.

    The share is 0.9 right after a task, and `last` for earlier tasks at the end. `draw` picks the images.
    """

    def __init__(self, folder, last, draw=0, **flags):
        super().__init__(folder)
        self.config, self.last, self.draw = configure(**flags), last, draw
        counts = [[self.scored(task, after)["counts"] for task in self.tasks] for after in self.tasks]
        scores = [[evaluate.bleu(np.transpose(one))[3] for one in row] for row in counts]
        self.results["val"]["Bleu_4"] = self.results["test"]["Bleu_4"] = scores

    def test_images(self, task):
        return [{"captions": [f"one two three four {i}"]} for i in range(200)]

    def captions(self, task, after=None):
        share = 0.9 if task == (after or self.tasks[-1]) else self.last
        good = np.random.default_rng(self.draw).permutation(200) < 200 * share
        return [f"one two three four {i}" if right else "a b c d e" for i, right in enumerate(good)]


def verdicts(runs):
    return [row[1] for row in ratt_paper.claims(ratt_paper.Study(group_runs(runs)))[0].rows]


@pytest.mark.parametrize(
    "change, others",
    [
        ({}, {}),
        ({"all": 0.8}, {0: "contradicted"}),
        ({"all": 0.885}, {0: "cannot tell"}),
        ({"lwf": 0.95}, {1: "cannot tell"}),
        ({"ewc": 0.0}, {2: "contradicted"}),
        ({"lwf": 0.2}, {3: "cannot tell"}),
        ({"lstm+classifier": 0.1}, {4: "contradicted"}),
    ],
)
def test_each_claim_is_computed_from_the_soft_runs_and_can_fail(trained, change, others):
    ends = dict(ft=0.2, ewc=0.5, lwf=0.4, lstm=0.4, all=0.9) | dict.fromkeys(MASK_LAYERS[1:3], 0.6) | change
    runs = [Scripted(trained(), ends[name], strategy=name) for name in ("ft", "ewc", "lwf")]
    runs += [Scripted(trained(), ends[name], masks="soft", mask_layers=name) for name in MASK_LAYERS]
    hard = Scripted(trained(), 0.1, masks="hard")
    assert verdicts([*runs, hard]) == [others.get(place, "held") for place in range(5)]
    assert verdicts(runs[:2]).count("not tested") == 4
    assert not ratt_paper.claims(ratt_paper.Study(group_runs([hard])))


def test_a_baselines_settings_are_chosen_on_validation_scores(trained):
    runs = [Scripted(trained(), last, strategy="ewc", lambda_=lambda_) for last, lambda_ in ((0.3, 1), (0.6, 2))]
    runs[0].results["val"]["Bleu_4"] = np.ones((3, 3))
    assert ratt_paper.Study(group_runs(runs)).methods["ewc"].config.lambda_ == 1


def test_the_bootstrap_is_paired_and_covers_seeds(trained):
    def ewc_against_ft(*shares, draw=0):
        runs = [Scripted(trained(), 0.5, strategy="ft", seed=seed) for seed in range(len(shares))]
        return verdicts(runs + [Scripted(trained(), x, draw, strategy="ewc", seed=i) for i, x in enumerate(shares)])[2]

    assert ewc_against_ft(0.8) == ewc_against_ft(0.7, 0.65, 0.7) == ewc_against_ft(0.53, 0.53, 0.53) == "held"
    assert ewc_against_ft(0.53) == "cannot tell"  # the same gap may be one seed's luck
    assert ewc_against_ft(0.53, 0.53, 0.53, draw=1) == "cannot tell"  # or that of the images, where they are others
    assert ewc_against_ft(0.9, 0.3, 0.6) == "cannot tell"


def test_labels_name_all_that_differs_and_only_seeds_are_pooled(trained, tmp_path):
    assert ratt.main(["features", "--out", str(tmp_path / "f.npz")]) == 0
    stored = dict(np.load(tmp_path / "f.npz"))
    np.savez(tmp_path / "g.npz", **stored | {"features": -stored["features"]})

    def labels(*folders):
        return [group.label for group in group_runs([Run(folder) for folder in folders])]

    assert labels(trained(), trained(seed=1)) == ["RATT hard (ours)"]
    assert labels(trained(strategy="ft"), trained(epochs=6)) == ["FT, epochs 2", "RATT hard (ours), epochs 6"]
    files = [trained(dataset="toy", features=tmp_path / name, seed=i) for i, name in enumerate(["f.npz", "g.npz"])]
    assert labels(*files) == ["RATT hard (ours), features f.npz", "RATT hard (ours), features g.npz"]
    assert ratt.main(["ensemble", str(trained()), str(trained(strategy="ft")), "--out", str(tmp_path / "e")]) == 0
    assert "strategy ratt + ft, ensemble of 2" in labels(tmp_path / "e")[0]


def test_a_report_over_orders_with_transfer_costs_and_variety(trained, tmp_path):
    folders = [trained(strategy="replay"), trained(strategy="replay", order="signs,blocks,curves")]
    report.write(folders, tmp_path)
    scores = []
    for results in (read(folder / "results.json") for folder in folders):  # a last row has the untrained model's
        untrained = [results["untrained"].get(task, {}).get("CIDEr", np.nan) for task in results["tasks"]]
        scores.append(np.array([*results["test"]["CIDEr"], untrained]))

    def over_orders(measure):
        values = list(map(measure, scores))
        return f"{np.mean(values):.3f} ± {np.std(values, ddof=1):.3f}"

    final = over_orders(lambda r: r[2].mean())
    assert rows_of(tmp_path / "table_overview.csv")[1][1:7:5] == ["1 2", final]
    assert rows_of(tmp_path / "table_transfer.csv")[1][4:7] == [
        final,
        over_orders(lambda r: (r[2, 0] - r[0, 0] + r[2, 1] - r[1, 1]) / 2),
        over_orders(lambda r: (r[0, 1] + r[1, 2] - r[3, 1] - r[3, 2]) / 2),
    ]
    assert (tmp_path / "table_overview_order2.md").exists()
    run = Run(folders[0])
    width, (shared, _, memory, _, guesser, _, _) = run.data["width"], run.kept_bytes
    held_out = sum(task["images"]["val"] for task in run.data["tasks"].values())
    assert shared == 4 * run.results["parameters"]["shared"]
    assert guesser == pytest.approx(4 * (width**2 / 3 + width + 1) + 2 * width * held_out / 3)
    assert 20 * 2 * width < memory < 20 * (2 * width + 5 * 100)  # half-precision features, and five captions each
    run.captions = lambda task: ["a <unk> .", "a dog", "a dog", "a dog"]
    assert tables.variety([Group([run])]).rows[0][1:] == ["50.0", "25.0"]


def test_a_report_replaces_its_own_files_and_no_others(tmp_path):
    one, other = (Table(name, "", ["a"], [["1"]]) for name in ("table_one", "table_other"))
    (tmp_path / "table_mine.csv").write_text("mine")
    for table in (one, other):
        page.write_page(tmp_path, "", "", [table])
    assert {path.stem for path in tmp_path.iterdir()} == {"index", "table_mine", "table_other"}
    with pytest.raises(UserError, match="table_mine.csv is in the way"):
        page.write_page(tmp_path, "", "", [Table("table_mine", "", ["a"], [["1"]])])
    (tmp_path / "index.html").write_text("<!doctype html>My thesis")
    with pytest.raises(UserError, match="index.html was not written by this command"):
        page.write_page(tmp_path, "", "", [one])


def test_a_report_goes_on_where_meteor_fails(trained, monkeypatch, capsys):
    def stopped(*_):
        raise UserError("Java stopped")

    monkeypatch.setattr(scores, "meteor_obstacle", lambda: None)
    monkeypatch.setattr(scores, "meteor", stopped)
    run = Run(trained())
    run.config = configure(dataset="coco")  # the toy data gets no METEOR
    assert Group([run]).score_cells("METEOR_paper") == ["–"] * 4
    assert "going on without METEOR" in capsys.readouterr().err


def test_a_single_run_gets_a_bootstrap_interval_as_wide_as_the_standard_error_says(trained):
    run = Run(trained())
    score, low, high = map(float, re.findall(r"[\d.]+", Group([run]).score_cells("CIDEr")[0]))
    each = np.array(run.per_image[0]["cider"])
    assert low < score < high and score == pytest.approx(each.mean(), abs=1e-3)
    assert high - low == pytest.approx(2 * 1.96 * each.std() / len(each) ** 0.5, rel=0.15)


def test_only_a_run_with_the_papers_data_and_settings_goes_unlabelled(trained):
    run = Run(trained())
    run.config = configure(dataset="coco", masks="soft", s_max=50)
    assert report.departures(run, "paper") == [
        "only 435 training images",
        "features from pixels, not known to be ResNet-152's",
    ]
    run.data["encoder"], run.data["tasks"]["blocks"]["images"]["train"] = PAPER_ENCODER, 59_000
    assert report.departures(run, "paper") == []
    run.config = configure(dataset="coco", lambda_=3)
    assert report.departures(run, "paper") == ["--lambda 3"]


def test_runs_on_different_tasks_are_not_compared(trained, tmp_path):
    for split in ("incremental", "karpathy"):
        with pytest.raises(UserError, match="different tasks"):
            report.write([trained(), trained(split=split)], tmp_path)


def test_cells_stay_text_in_every_format():
    table = Table("t", "a_b", ["=A1", "n"], [["<b>$5 & 9%|\\x\n[y]", "-2.5"], ["@x", "1"]])
    assert "=A1 & n" in table.latex("") and "-{}-lr" in replace(table, title="--lr").latex("")
    assert r"\textless{}b\textgreater{}\$5 \& 9\%\textbar{}\textbackslash{}x {[}y{]} & $-$2.5" in table.latex("")
    assert r"| \<b\>\$5 \& 9%\|\\x \[y\] | -2.5 |" in table.markdown("")
    assert table.csv("").splitlines() == ["'=A1,n", "<b>$5 & 9%|\\x [y],-2.5", "'@x,1"]


def test_odd_names_and_captions_stay_text_and_stay_in_their_folders(tmp_path):
    names = {"blocks": "=A1", "curves": "../../x", "signs": "a/b <b>$\\x^$ 5%_"}
    rows = [(image, f"<b>$\\frac$ 5% a_b {caption}", names[task]) for image, caption, task in toy_rows()]
    flags = QUICK | dict(
        dataset="table", data=write_table(tmp_path / "t.csv", rows), encoder="pixels", out=tmp_path / "run"
    )
    assert ratt.main(as_flags(flags)) == 0
    assert ratt.main(["report", str(tmp_path / "run"), "--kind", "paper", "--out", str(tmp_path / "report")]) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"t.csv", "run", "report"}
    assert len(list(tmp_path.glob("run/captions/*/*.json"))) == 6
    html = (tmp_path / "report/index.html").read_text("utf-8")
    assert "<b>" not in html and "a/b &lt;b&gt;" in html
    assert [row[0] for row in rows_of(tmp_path / "report/table_tasks.csv")] == [
        "task",
        "'=A1",
        *list(names.values())[1:],
    ]
    assert {row[5] for row in rows_of(tmp_path / "report/scores.csv")[1:]} == {"'=A1", *list(names.values())[1:]}
    if shutil.which("pdflatex"):
        assert "Overfull \\hbox" not in compiled(tmp_path / "report")


def compiled(folder):
    """pdflatex's log of all a report's tables, on a page that is 5.5 inches wide."""
    inputs = "".join(rf"\input{{{path.name}}}\clearpage" for path in folder.glob("*.tex"))
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\setlength{\textwidth}{5.5in}"
    source = rf"{preamble}\begin{{document}}{inputs}\end{{document}}"
    done = subprocess.run(["pdflatex", "-halt-on-error", source], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def test_no_percentage_is_taken_of_a_score_that_is_0_but_for_smoothing(trained):
    run = Run(trained())
    run.results["test"]["Bleu_4"] = [[1e-140, 0, 0], [0.1, 0.2, 0], [0.1, 0.05, 0.3]]
    assert task_by_task(run).rows[3:5] == [
        ["points lost", "-10.0", "15.0", "–", "2.5"],
        ["forgetting %", "–", "75.0", "–", "75.0"],
    ]
    group = Group([run])
    relative = report.against_fine_tuning(group, [group])
    assert relative.rows[0][2:5] == ["–", "25", "100"]


def test_wrapped_captions_stay_in_their_columns_and_keep_their_full_stops():
    captions = [f"{'A MAN and WOMAN ' * 3}{'a ' * more}<unk> ." for more in range(30)]
    column = [("", caption) for caption in captions]
    figure = figures.examples([figures.Example(1, None, [column, [("FT", "a dog .")], [("FT", "a cat .")]])])
    [_, text], [label, _] = figure.axes[1].texts, figure.axes[2].texts
    assert text.get_window_extent().x1 < label.get_window_extent().x0
    assert "." not in map(str.strip, text.get_text().splitlines())
    assert text.get_text().split() == " ".join(captions).split()


def test_latex_compiles_alone_and_neither_a_bound_nor_a_published_value_takes_the_bold(tmp_path):
    rows = [["λ, 猫 é", "0.2 ± 0.1", "3.0"], ["b", "0.5 [0.4, 0.6]", "9.0"], ["b, published", "0.9", "1.0"]]
    best = {"score": "highest", "lost": "lowest"}
    table = Table("table_x", "X", ["method", "score", "lost"], [*rows, ["Joint", "1", "0"]], "Long.", best, ("Joint",))
    assert re.findall(r"textbf\{(.*?)\}", table.latex("")) == ["3.0", "0.5"]
    assert r"\caption{X}" in table.latex("") and r"\label{tab:x}" in table.latex("")
    table.save(tmp_path, "")
    if shutil.which("pdflatex"):
        subprocess.run(["pdflatex", "-halt-on-error", "table_x.tex"], cwd=tmp_path, check=True, capture_output=True)


def test_the_disclaimer_stands_once_in_each_file_and_plain_leaves_it_out(trained, tmp_path):
    folders = [str(trained(strategy=name)) for name in ("ft", "ratt", "joint")]
    assert ratt.main(["report", *folders, "--out", str(tmp_path)]) == 0
    for path in [tmp_path / "index.html", *tmp_path.glob("table*")]:
        assert path.read_text("utf-8").count("Not a reproduction") == 1, path.name
    page = (tmp_path / "index.html").read_text("utf-8")
    assert "not tested" not in page and "no captions after each task: Joint" in page

    flags = ["--plain", "--label", f"{folders[0]}=λ=0 & $5", "--against", "λ=0 & $5"]
    assert ratt.main(["report", *folders, "--out", str(tmp_path), *flags]) == 0
    for path in [tmp_path / "index.html", tmp_path / "scores.csv", *tmp_path.glob("table*")]:
        assert not re.search(r"Not a reproduction|\(ours\)", path.read_text("utf-8")), path.name
    assert [row[0] for row in rows_of(tmp_path / "table_overview.csv")] == ["method", "λ=0 & $5", "RATT hard", "Joint"]
    assert [row[0] for row in rows_of(tmp_path / "table_against.csv")] == ["method", "RATT hard", "Joint"]

    with open(tmp_path / "scores.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["run", "method", "seed", "part", "after", "task", "metric", "value"]
    wanted = dict(method="RATT hard", part="test", after="curves", task="blocks", metric="CIDEr").items()
    [value] = [float(row["value"]) for row in rows if wanted <= row.items()]
    assert value == read(f"{folders[1]}/results.json")["test"]["CIDEr"][1][0]
    assert len(rows) == 3 * 7 * (9 + 9 + 3)


def test_differences_from_a_baseline_are_paired(trained):
    def interval(draw):
        runs = [Scripted(trained(), 0.5, strategy="ft", seed=seed) for seed in range(3)]
        runs += [Scripted(trained(), 0.53, draw, strategy="ewc", seed=seed) for seed in range(3)]
        [[_, cell, *_]] = tables.against(group_runs(runs), "ft").rows
        gap, low, high = map(float, re.findall(r"-?[\d.]+", cell))
        assert gap == pytest.approx(runs[3].final("Bleu_4").mean() - runs[0].final("Bleu_4").mean(), abs=1e-3)
        return low, high

    assert interval(draw=0)[0] > 0 > interval(draw=1)[0]  # the same gap, on the same images and on others
    whole, partial = (Group([Run(trained())], label) for label in ("whole", "partial"))
    partial.first.results["test"]["Bleu_4"][-1][0] = None  # as --from leaves a task whose rows were not at hand
    assert tables.against([whole, partial], "whole").rows == [["partial", "–", "–", "–"]]
    with pytest.raises(UserError, match="--against EWC: choose from RATT hard"):
        tables.against(group_runs([Run(trained())]), "EWC")


def test_the_usual_figure_is_the_mean_over_the_tasks_seen_so_far(trained):
    run = Run(trained())
    run.results["test"]["Bleu_4"] = [[0.4, 9, 9], [0.2, 0.6, 9], [0.1, 0.2, 0.6]]
    figure = report.seen_so_far([Group([run], "x")]).figure
    assert figure.axes[0].lines[0].get_ydata() == pytest.approx([0.4, 0.4, 0.3])


def test_a_report_that_fails_leaves_the_one_before(tmp_path, monkeypatch):
    page.write_page(tmp_path, "", "", [Table("table_one", "", ["a"], [["1"]])])
    before = contents(tmp_path)
    monkeypatch.setattr(Table, "latex", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        page.write_page(tmp_path, "", "", [Table("table_one", "", ["a"], [["2"]])])
    assert contents(tmp_path) == before


def test_an_ensemble_on_one_task_has_a_report_of_the_kind_paper(trained, tmp_path):
    runs = [str(trained(split="karpathy", strategy="ft", seed=seed)) for seed in (0, 1)]
    assert ratt.main(["ensemble", *runs, "--out", str(tmp_path / "both"), "--device", "cpu"]) == 0
    assert "ensemble of 2" in report.write([tmp_path / "both"], tmp_path / "report", "paper").headlines


def test_a_method_has_one_colour_in_all_figures_and_meteors_absence_is_explained(trained):
    groups = group_runs([Run(trained(strategy=name)) for name in ("joint", "ft", "ewc")])
    items = report._items("paper", groups, "", [])
    seen = defaultdict(set)
    for legend in (legend for item in items if isinstance(item, Picture) for legend in item.figure.legends):
        for text, line in zip(legend.texts, legend.legend_handles, strict=True):
            seen[text.get_text()].add(line.get_color())
    assert seen == {label: {figures.COLOURS[label.lower()]} for label in ["Joint", "FT", "EWC"]}
    for kind in ("paper", "scores", "beyond"):
        assert any("METEOR is left out: it" in item.note for item in report._items(kind, groups, "", []))


@pytest.mark.parametrize("kind", ["paper", "scores", "beyond"])
def test_a_page_opens_with_the_scores_and_heatmaps_and_toy_data_gets_no_verdicts(kind, trained, tmp_path):
    report.write([trained(strategy="ft"), trained(masks="soft")], tmp_path, kind)
    opening, rest = (tmp_path / "index.html").read_text("utf-8").split("<nav>")
    assert re.fullmatch(r"table_overview fig7?_methods_heatmaps", " ".join(re.findall(r'section id="(\w+)', opening)))
    assert re.findall(r'href="#(\w+)', rest) == re.findall(r'section id="(\w+)', rest)
    assert "table_claims" not in rest and rest.count("bootstrap interval") <= 1


def test_the_posters_claims_get_verdicts_that_can_fail(trained):
    def group(decoder, cider, members=1):
        run = Run(trained(strategy="ft", split="karpathy"))
        run.config, run.results["members"], run.results["test"]["Bleu_4"] = configure(decoder=decoder), members, [[1]]
        run.at_stake = lambda measure: np.zeros(1)
        run.draws = lambda measure: cider + np.linspace(-1, 1, 1001)[:, None] * (decoder == "scn-lstm-t")
        return Group([run])

    groups = [group("lstm", 0.4), group("lstm-rt2", 0.6), group("scn-lstm", 0.5), group("scn-lstm-t", 0.45)]
    [table] = scn_poster.claims(groups)
    assert [row[1] for row in table.rows] == ["held", "contradicted", "cannot tell", "not tested"]
    assert scn_poster.claims([*groups, group("scn-lstm", 0.7, members=5)])[0].rows[3][1] == "held"


def test_different_labels_make_different_rows_and_one_label_names_all_seeds(trained):
    runs = [Run(trained()), Run(trained(seed=1))]

    def rows(*labels):
        return [
            (g.label, len(g.runs)) for g in group_runs(runs, dict(zip([r.path for r in runs], labels, strict=False)))
        ]

    assert rows("a", "b") == [("a", 1), ("b", 1)]
    assert rows("a") == rows("a", "a") == [("a", 2)]


def test_methods_are_compared_on_the_orders_that_they_share(trained):
    other = dict(order="signs,blocks,curves")
    ft, ft_other, ewc = (
        Run(trained(**flags)) for flags in (dict(strategy="ft"), dict(strategy="ft", **other), dict(strategy="ewc"))
    )
    [[_, alone, *_]] = tables.against(group_runs([ft, ewc]), "ft").rows
    [[_, beside, *_]] = tables.against(group_runs([ft, ft_other, ewc]), "ft").rows
    assert alone == beside
    assert tables.against(group_runs([ft_other, ewc]), "ft").rows == [["EWC", "–", "–", "–"]]


def test_a_rehearsal_gets_no_verdict_and_stands_beside_no_published_figure(tmp_path):
    runs = open_runs(sorted(ROOT.glob("results/lite/*-[fe][tw]*")))

    def said():
        items = ratt_paper.items(group_runs(runs))
        return "".join(item.name + item.text() for item in items if isinstance(item, Table))

    assert "table_claims" in said() and "FT, published" in said()
    for run in runs:
        run.results["test"]["Bleu_4"] = np.full((5, 5), 0.009)
    assert "table_claims" not in said() and "published" not in said()


def test_a_task_that_scored_only_the_authors_way_has_no_forgetting():
    [run] = open_runs([min(ROOT.glob("results/coco-third/*-ft-authors-*"))])
    run.results["test"]["Bleu_4"][0][0] = 0
    assert np.isnan(run.forgetting()).tolist() == [True, False, False, False, True]


@pytest.mark.filterwarnings("error")
def test_a_long_legend_leaves_the_panels_their_room():
    labels = [f"RATT soft, mask-layers lstm+classifier, number {number}" for number in range(16)]
    lines, looks = dict.fromkeys(labels, [[0.5, 0.4]]), dict.fromkeys(labels, {"color": "k", "marker": ""})
    figure = figures.bands({"BLEU-4": lines, "CIDEr": lines}, looks)
    figure.draw_without_rendering()
    assert figure.axes[0].get_position().height * figure.get_figheight() > 1.5


def test_figures_are_drawn_under_a_notebooks_backend(trained, tmp_path):
    notebook = os.environ | {"MPLBACKEND": "module://matplotlib_inline.backend_inline"}
    assert command("report", trained(), "--out", tmp_path, env=notebook).returncode == 0
