"""Reports, and the grid of runs behind them."""

import csv
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import QUICK, ROOT, as_flags, read, toy_rows, write_table

import compare
import evaluate
import figures
import grid
import ratt
import report
import report_beyond
import report_ratt
from config import MASK_LAYERS, PAPER_ENCODER, configure
from files import UserError
from page import Table


@pytest.fixture(autouse=True)
def no_meteor(monkeypatch):
    """METEOR is slow to start, and has a test of its own."""
    monkeypatch.setattr(evaluate, "find_spec", lambda name: None)


def rows_of(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def reproduce(*words, launcher=(), python=sys.executable):
    done = subprocess.run(
        [*launcher, "bash", ROOT / "reproduce.sh", *map(str, words)],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHON": python},
    )
    assert done.returncode == 0, done.stderr
    return done


def test_smoke_makes_every_item_of_both_papers(tmp_path):
    done = reproduce("smoke", *as_flags(QUICK | dict(epochs=1, out=tmp_path)))
    made = {path.name for path in tmp_path.glob("reports/*/*")}
    assert {int(re.match(r"fig(\d*)", name)[1] or 0) for name in made if name.endswith(".png")} == set(range(13))
    assert {
        "table1_word_overlap.tex",
        "table_tasks.md",
        "table_units.csv",
        "table_poster.md",
        "table_task_auto.md",
    } <= made
    assert {"fig_tag_editing.pdf", "fig_tags_and_features.pdf", "fig_position.pdf", "test_server.zip"} <= made
    assert "RATT does not forget" in done.stdout and "estimate: about" in done.stderr and "is finished" in done.stderr
    for page in tmp_path.glob("reports/*/index.html"):
        assert not re.search(r'(src|href)="(?!data:)', page.read_text("utf-8"))
    for path in tmp_path.glob("reports/*/table*"):
        assert "Not a reproduction" in path.read_text("utf-8")


@pytest.mark.parametrize(
    "flags, ten",
    [("", 1), ("--seeds 3 --dataset coco", 1), ("--dataset flickr30k", 0), ("--dataset=toy", 0), ("--tasks a.json", 0)],
)
def test_beyond_adds_ten_tasks_only_to_cocos_own(flags, ten):
    commands = reproduce("beyond", *flags.split(), python="echo").stdout
    assert commands.count("--kind beyond") == 1 + ten and commands.count("ten_tasks.json") == ten


def test_two_workers_under_torchrun_share_the_runs_and_one_report_comes_out(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = reproduce("beyond", *as_flags(QUICK | dict(dataset="toy", epochs=1, out=tmp_path)), launcher=torchrun)
    assert "3 of them for worker 0 of 2" in done.stderr and "2 of them for worker 1 of 2" in done.stderr
    assert len(set(re.findall(r"run \d of \d: (\S+)", done.stderr))) == len(list(tmp_path.glob("*/results.json"))) == 5
    [overview] = tmp_path.glob("reports/*/table_overview.csv")
    assert len(rows_of(overview)) == 1 + 5


def test_a_slurm_array_shares_the_seeds_and_its_last_worker_reports(tmp_path, monkeypatch):
    for name, value in dict(MIN=4, MAX=5, COUNT=2).items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    flags = [
        "grid",
        "--run",
        "--strategy ft",
        "--once",
        "--strategy ft --s-max 9",
        "--seeds",
        "3",
        *as_flags(QUICK),
        "--out",
        str(tmp_path),
    ]
    for job, finished in ((5, 1), (4, 3)):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(job))
        assert not (tmp_path / "reports").exists()
        assert ratt.main(flags) == 0 and len(list(tmp_path.glob("*/results.json"))) == finished
    scores = [np.mean(read(path)["test"]["CIDEr"][-1]) for path in tmp_path.glob("*/results.json")]
    [overview] = tmp_path.glob("reports/*/table_overview.csv")
    assert rows_of(overview)[1][5] == f"{np.mean(scores):.3f} ± {np.std(scores, ddof=1):.3f}"
    monkeypatch.setenv("SLURM_ARRAY_TASK_MAX", "9")
    with pytest.raises(UserError, match="gaps"):
        grid.worker()


def scripted(folder, first, last, **flags):
    """A run whose three tasks score `first` when learned; the two earlier ones end at `last`."""
    run = compare.Run(folder)
    run.config = configure(**flags)
    for part in ("val", "test"):
        run.results[part]["Bleu_4"] = [[first, 0, 0], [last, first, 0], [last, last, first]]
    return run


@pytest.mark.parametrize(
    "change, failing",
    [
        ({}, []),
        ({"all": 0.38}, [0]),
        ({"lwf": 0.45}, [1]),
        ({"ewc": 0.05}, [2]),
        ({"lwf": 0.1}, [3]),
        ({"lwf": 0.1001}, [3]),  # 75.0% forgotten, as under FT
        ({"lstm+classifier": 0.15}, [4]),
    ],
)
def test_each_claim_is_computed_from_the_soft_runs_and_can_fail(trained, change, failing):
    ends = {
        "ft": 0.1,
        "ewc": 0.2,
        "lwf": 0.3,
        "lstm": 0.2,
        "lstm+classifier": 0.25,
        "lstm+embedding": 0.3,
        "all": 0.4,
    } | change
    runs = [scripted(trained(), 0.4, ends[name], strategy=name) for name in ("ft", "ewc", "lwf")]
    runs += [scripted(trained(), 0.4, ends[name], masks="soft", mask_layers=name) for name in MASK_LAYERS]
    runs.append(scripted(trained(), 0.9, 0.9, masks="hard"))
    verdicts = [row[1] for row in report_ratt.claims(report_ratt.Study(compare.group_runs(runs))).rows]
    assert verdicts == ["NOT held" if place in failing else "held" for place in range(5)]
    assert {row[1] for row in report_ratt.claims(report_ratt.Study(compare.group_runs(runs[-1:]))).rows} == {
        "not tested"
    }


def test_a_single_run_gets_a_bootstrap_interval_as_wide_as_the_standard_error_says(trained):
    run = compare.Run(trained())
    score, low, high = map(float, re.findall(r"[\d.]+", compare.Group([run]).score_cells("CIDEr")[0]))
    each = run.per_image[0][1]
    assert low < score < high and score == pytest.approx(each.mean(), abs=1e-3)
    assert high - low == pytest.approx(2 * 1.96 * each.std() / len(each) ** 0.5, rel=0.15)


def test_only_a_run_with_the_papers_data_and_settings_goes_unlabelled(trained):
    run = compare.Run(trained())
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
    assert "=A1 & n" in table.latex(
        ""
    ) and r"\textless{}b\textgreater{}\$5 \& 9\%\textbar{}\textbackslash{}x {[}y{]} & -2.5" in table.latex("")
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
    assert len(list(tmp_path.glob("run/captions/*/*.json"))) == 9
    page = (tmp_path / "report/index.html").read_text("utf-8")
    assert "<b>" not in page and "a/b &lt;b&gt;" in page
    assert [row[0] for row in rows_of(tmp_path / "report/table_tasks.csv")] == [
        "task",
        "'=A1",
        *list(names.values())[1:],
    ]
    if pdflatex := shutil.which("pdflatex"):
        tables = "".join(rf"\input{{{path.name}}}\clearpage" for path in (tmp_path / "report").glob("*.tex"))
        source = rf"\documentclass{{article}}\begin{{document}}{tables}\end{{document}}"
        done = subprocess.run(
            [pdflatex, "-halt-on-error", source], cwd=tmp_path / "report", capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout


def test_no_percentage_is_taken_of_a_score_that_is_0_but_for_smoothing(trained):
    run = compare.Run(trained())
    run.results["test"]["Bleu_4"] = [[1e-140, 0, 0], [0.1, 0.2, 0], [0.1, 0.05, 0.3]]
    assert compare.task_by_task(run).rows[3] == ["forgetting %", "–", "75.0", "–", "75.0"]
    group = compare.Group([run])
    relative, _ = report_beyond.against_fine_tuning(group, [group])
    assert relative.rows[0][2:5] == ["–", "25", "100"]


def test_wrapped_captions_stay_in_their_columns_and_keep_their_full_stops():
    captions = [f"{'A MAN and WOMAN ' * 3}{'a ' * more}<unk> ." for more in range(30)]
    column = [("", caption) for caption in captions]
    figure = figures.examples([figures.Example(1, None, [column, [("FT", "a dog .")], [("FT", "a cat .")]])])
    *lines, label, _, _, _ = [text for text in figure.texts if text.get_text()]
    assert max(line.get_window_extent().x1 for line in lines) < label.get_window_extent().x0
    assert "." not in [line.get_text().strip() for line in lines]
    assert " ".join(line.get_text() for line in lines).split() == " ".join(captions).split()
