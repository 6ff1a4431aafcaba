"""reproduce.sh and the grid of runs behind it: workers, the checks before, and the stored scores after."""

import os
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from filelock import FileLock
from helpers import QUICK, ROOT, as_flags, read, rows_of

import checks
import grid
import hardware
import ratt
import report
import strategies
from config import configure
from files import UserError

pytestmark = pytest.mark.usefixtures("no_meteor")


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(report, "write", lambda *_: "")


def reproduce(*words, launcher=(), python=sys.executable):
    done = subprocess.run(
        [*launcher, "bash", ROOT / "reproduce.sh", *map(str, words)],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHON": python},
    )
    assert done.returncode == 0, done.stderr
    return done


def test_smoke_makes_every_item_of_both_papers_and_matches_the_stored_scores(tmp_path, monkeypatch):
    (tmp_path / "java").symlink_to(shutil.which("false"))  # METEOR takes minutes, and the reports go on without it
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    done = reproduce("smoke", "--out", tmp_path)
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
    assert done.stdout.count("figures match the stored ones") == 4 and "Not compared" not in done.stdout
    assert done.stdout.splitlines()[-1].startswith("The install works") and "RATT does not forget" not in done.stdout
    assert "estimate: about" in done.stderr and "is finished" in done.stderr
    for page in tmp_path.glob("reports/*/index.html"):
        assert not re.search(r'(src|href)="(?!data:)', page.read_text("utf-8"))
    for path in tmp_path.glob("reports/*/table*"):
        assert "Not a reproduction" in path.read_text("utf-8")


def test_the_stored_scores_fail_without_ratts_gradient_masks(no_report, tmp_path, monkeypatch, capsys):
    words = ["grid", "--run", "--strategy ratt", "--preset", "toy", "--stored", str(ROOT / "docs/scores.json")]
    monkeypatch.setattr(strategies, "gradient_mask", lambda outputs, inputs: torch.ones_like(outputs).unsqueeze(-1))
    assert ratt.main([*words, "--out", str(tmp_path)]) == 1
    assert "RATT hard (ours): forgetting %" in capsys.readouterr().err.splitlines()[-1]
    assert ratt.main([*words, "--epochs", "1", "--out", str(tmp_path)]) == 0
    assert "Not compared: 1 run(s)" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags, ten",
    [("", 1), ("--seeds 3 --dataset coco", 1), ("--dataset flickr30k", 0), ("--dataset=toy", 0), ("--tasks a.json", 0)],
)
def test_beyond_adds_ten_tasks_only_to_cocos_own(flags, ten, monkeypatch):
    grids = []
    monkeypatch.setattr(grid, "run_all", lambda configs, *_: grids.append(configs[0].tasks))
    needs = f"--dataset coco --split disjoint --tasks {ROOT / 'docs/ten_tasks.json'}"
    assert ratt.main(["grid", "--needs", needs, "--run", "--strategy ft", *flags.split()]) == 0
    assert grids == [str(ROOT / "docs/ten_tasks.json")] * ten


def test_only_keeps_one_method(monkeypatch):
    kept = []
    monkeypatch.setattr(grid, "run_all", lambda configs, *_: kept.append([(c.strategy, c.masks) for c in configs]))
    for only in ("ratt-soft", "ft,ratt-hard"):
        ratt.main(["grid", "--run", "--strategy ft", "--run", "--masks soft", "--run", "--masks hard", "--only", only])
    assert kept == [[("ratt", "soft")], [("ft", "hard"), ("ratt", "hard")]]


def test_two_workers_under_torchrun_share_the_runs_and_one_report_comes_out(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = reproduce("beyond", *as_flags(QUICK | dict(dataset="toy", epochs=1, out=tmp_path)), launcher=torchrun)
    assert len(re.findall(r"\] (blocks|all) 1/1", done.stderr)) == len(list(tmp_path.glob("*/results.json"))) == 5
    [overview] = tmp_path.glob("reports/*/table_overview.csv")
    assert len(rows_of(overview)) == 1 + 5


def test_ctrl_c_stops_all_workers(tmp_path):
    words = ["grid", "--run=", "--seeds", "2", "--jobs", "2", *as_flags(QUICK | dict(epochs=9999, out=tmp_path))]
    with subprocess.Popen([sys.executable, ROOT / "ratt.py", *words], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "blocks 2/" in line)
        process.send_signal(signal.SIGINT)
        rest = process.communicate(timeout=120)[1]  # it ends when no worker has the pipe open
    assert process.returncode == 130 and "interrupted" in rest.splitlines()[-1]


def test_a_run_that_another_worker_holds_is_passed_over_and_the_last_worker_reports(tmp_path, monkeypatch, capsys):
    for name, value in dict(ARRAY_TASK_ID=5, ARRAY_TASK_MIN=4, ARRAY_TASK_COUNT=2, PROCID=1, STEP_NUM_TASKS=3).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert grid.worker() == (4, 6)
    words = ["grid", "--run", "--strategy ft", "--seeds", "3", *as_flags(QUICK), "--out", str(tmp_path)]
    (held := tmp_path / configure(**QUICK, strategy="ft", seed=1).name()).mkdir()
    with FileLock(held / "lock"):
        assert ratt.main(words) == 0 and len(list(tmp_path.glob("*/results.json"))) == 2
    assert f"delete {held / 'lock'}" in capsys.readouterr().err and not (tmp_path / "reports").exists()
    assert ratt.main(words) == 0
    scores = [np.mean(read(path)["test"]["CIDEr"][-1]) for path in tmp_path.glob("*/results.json")]
    [overview] = tmp_path.glob("reports/*/table_overview.csv")
    assert rows_of(overview)[1][5] == f"{np.mean(scores):.3f} ± {np.std(scores, ddof=1):.3f}"


def test_the_longest_run_goes_first_and_a_failed_one_is_named_after_the_others_finish(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(strategies.LwF, "end", lambda *_: 1 / 0)
    assert ratt.main(["grid", "--run=", "--run", "--strategy lwf", *as_flags(QUICK), "--out", str(tmp_path)]) == 1
    said = capsys.readouterr().err
    assert said.index("LwF] blocks 1/") < said.index("(ours)] blocks 1/") and "for the 2 run(s) left" in said
    assert re.fullmatch(r"error: 1 run\(s\) failed.*-lwf-.*ZeroDivisionError.*", said.splitlines()[-1])
    assert len(list(tmp_path.glob("*-ratt-*/results.json"))) == 1


def test_what_would_fail_late_fails_before_any_download(tmp_path, monkeypatch):
    monkeypatch.setattr(grid.download, "ensure", lambda config: pytest.fail("downloading"))
    (tmp_path / "w.safetensors").write_text("not weights")

    def begin(encoder):
        grid.run_all([configure(dataset="coco", encoder=encoder)], [], "paper", tmp_path / "runs")

    with pytest.raises(UserError, match="not a readable .safetensors"):
        begin(tmp_path / "w.safetensors")
    monkeypatch.setattr(checks, "Replayed", lambda step: lambda *_: torch.zeros(()))
    with pytest.raises(UserError, match="RATT_NO_GRAPHS"):
        begin("boxes")
    little = shutil.disk_usage(tmp_path)._replace(free=10**8)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: little)
    with pytest.raises(UserError, match="0.1 GB free"):
        begin("boxes")


def test_an_old_driver_or_card_is_named_with_the_install_line(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="driver 580.*whl/cu126"):
        hardware.choose("cuda")
    card = dict(is_available=True, device_count=1, get_arch_list=["sm_75"], get_device_capability=(7, 0))
    for name, value in (card | dict(get_device_name="V100")).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    with pytest.raises(UserError, match="as old as the V100.*whl/cu126"):
        hardware.choose("cuda")
