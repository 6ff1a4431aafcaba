"""A grid of runs: its plan, its workers, and the checks before it."""

import re
import shutil
import signal
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import QUICK, ROOT, as_flags, read, rows_of, run_all

import fast
import ratt
import strategies
from base import UserError
from ratt_captioning.commands import grid, preflight, workers
from ratt_captioning.commands.plan import repeated
from ratt_captioning.commands.workers import usable_memory
from ratt_captioning.files import locked
from ratt_captioning.reports.scores import Run
from ratt_captioning.settings import configure
from ratt_captioning.storage.folder import run_name
from ratt_captioning.training import corpus

pytestmark = pytest.mark.usefixtures("no_meteor")


@pytest.mark.parametrize(
    "flags, ten",
    [("", 1), ("--seeds 3 --dataset coco", 1), ("--dataset flickr30k", 0), ("--dataset=toy", 0), ("--tasks a.json", 0)],
)
def test_beyond_adds_ten_tasks_only_to_cocos_own(flags, ten, monkeypatch):
    grids = []
    monkeypatch.setattr(grid, "run_plan", lambda plan, _: grids.append(plan.configs[0].tasks))
    needs = f"--dataset coco --split disjoint --tasks {ROOT / 'inputs/ten_tasks.json'}"
    assert ratt.main(["grid", "--needs", needs, "--run", "--strategy ft", *flags.split()]) == 0
    assert grids == [str(ROOT / "inputs/ten_tasks.json")] * ten


def test_only_keeps_one_method(monkeypatch):
    kept = []
    monkeypatch.setattr(grid, "run_plan", lambda plan, _: kept.append([(c.strategy, c.masks) for c in plan.configs]))
    for only in ("ratt-soft", "ft,ratt-hard"):
        ratt.main(["grid", "--run", "--strategy ft", "--run", "--masks soft", "--run", "--masks hard", "--only", only])
    assert kept == [[("ratt", "soft")], [("ft", "hard"), ("ratt", "hard")]]


@pytest.mark.whole
def test_ctrl_c_stops_all_workers(tmp_path):
    words = ["grid", "--run=", "--seeds", "2", "--jobs", "2", *as_flags(QUICK | dict(epochs=9999, out=tmp_path))]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    program = [sys.executable, ROOT / "ratt.py", *words]
    with subprocess.Popen(program, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        next(line for line in process.stderr if "blocks 2/" in line)
        process.send_signal(signal.SIGINT)
        rest = process.communicate(timeout=120)[1]  # it ends when no worker has the pipe open
    assert process.returncode == 130 and "interrupted" in rest.splitlines()[-1]


@pytest.mark.whole
def test_a_run_that_another_worker_holds_is_passed_over_and_the_last_worker_reports(tmp_path, monkeypatch, capsys):
    for name, value in dict(ARRAY_TASK_ID=5, ARRAY_TASK_MIN=4, ARRAY_TASK_COUNT=2, PROCID=1, STEP_NUM_TASKS=3).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert workers.worker() == (4, 6)
    words = ["grid", "--run", "--strategy ft", "--seeds", "3", *as_flags(QUICK), "--out", str(tmp_path)]
    (held := tmp_path / run_name(configure(**QUICK, strategy="ft", seed=1))).mkdir()
    with locked(held / "lock"):
        assert ratt.main(words) == 0 and len(list(tmp_path.glob("*/results.json"))) == 2
    assert f"another process is writing {held}" in capsys.readouterr().err and not (tmp_path / "reports").exists()
    assert ratt.main(words) == 0
    scores = [np.mean(read(path)["test"]["CIDEr"][-1]) for path in tmp_path.glob("*/results.json")]
    [overview] = tmp_path.glob("reports/*/table_overview.csv")
    assert rows_of(overview)[1][5] == f"{np.mean(scores):.3f} ± {np.std(scores, ddof=1):.3f}"


def test_the_longest_run_goes_first_and_a_failed_one_is_named_after_the_others_finish(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(strategies.LwF, "end", lambda _, lesson, weights: 1 / (lesson.head.name != "blocks"))
    assert ratt.main(["grid", "--run=", "--run", "--strategy lwf", *as_flags(QUICK), "--out", str(tmp_path)]) == 1
    said = capsys.readouterr().err
    assert said.index("LwF] blocks 1/") < said.index("(ours)] blocks 1/")
    assert re.fullmatch(r"error: 1 run\(s\) failed.*-lwf-.*ZeroDivisionError.*", said.splitlines()[-1])
    assert len(list(tmp_path.glob("*-ratt-*/results.json"))) == 1


def test_what_would_fail_late_fails_before_any_download(tmp_path, monkeypatch):
    monkeypatch.setattr(grid, "fetch", lambda config: pytest.fail("downloading"))
    (tmp_path / "w.safetensors").write_text("not weights")

    def begin(encoder):
        run_all([configure(dataset="coco", encoder=encoder, hidden=32)], "paper", tmp_path / "runs")

    with pytest.raises(UserError, match="not a readable .safetensors"):
        begin(tmp_path / "w.safetensors")
    monkeypatch.setattr(strategies.RATT, "end", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        begin("boxes")
    little = shutil.disk_usage(tmp_path)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: little)
    with pytest.raises(UserError, match="0.0 GB free"):
        begin("boxes")


def test_an_old_driver_or_card_is_named_with_the_install_line(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="CUDA 13.0.*pytorch.org"):
        fast.choose("cuda")
    card = dict(is_available=True, device_count=1, get_arch_list=["sm_75"], get_device_capability=(7, 0))
    for name, value in (card | dict(get_device_name="V100")).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    with pytest.raises(UserError, match="as old as the V100.*pytorch.org"):
        fast.choose("cuda")


def test_runs_that_differ_in_their_rules_for_tokens_alone_stay_apart(no_report, tmp_path):
    words = ["grid", *as_flags(QUICK | dict(epochs=1, strategy="ft", out=tmp_path))]
    for rules in ([1, 2], [2], [1]):  # whichever of them is asked for again is found
        assert ratt.main([*words, *(f"--run=--tokens {number}" for number in rules)]) == 0
        assert sorted(read(path)["config"]["tokens"] for path in tmp_path.glob("*/run.json")) == [1, 2]


def test_a_grid_sets_its_runs_against_records_and_leaves_records_of_its_own(trained, tmp_path, capsys):
    assert ratt.main(["record", str(trained(strategy="ft")), "--out", str(tmp_path / "ours")]) == 0
    words = ["grid", str(tmp_path / "ours"), "--run=", "--against", "ft", *as_flags(QUICK | dict(out=tmp_path))]
    assert ratt.main(words) == 0
    [report] = tmp_path.glob("reports/*/")
    assert [row[0] for row in rows_of(report / "table_against.csv")] == ["method", "RATT hard (ours)"]
    assert ratt.main(["report", str(report / "records"), str(tmp_path / "ours"), "--out", str(tmp_path / "again")]) == 0
    assert rows_of(tmp_path / "again/table_overview.csv") == rows_of(report / "table_overview.csv")
    capsys.readouterr()
    assert ratt.main([*words, "--split", "incremental"]) == 1
    said = capsys.readouterr().err
    assert "scored on other test images" in said and "1/2" not in said


@pytest.mark.whole
def test_a_sweep_chooses_on_validation_data_and_gives_only_the_winner_seeds_and_test_scores(
    tmp_path, monkeypatch, capsys
):
    scores = corpus.TaskData.scores
    on_test = []

    def opposed(self, part, captions, *recipe):
        """What is best on test data is worst on validation data."""
        found = scores(self, part, captions, *recipe)
        if part is self.test:
            on_test.append(found)
        return {key: 1 - value for key, value in on_test[-1].items()} if part is self.val else found

    monkeypatch.setattr(corpus.TaskData, "scores", opposed)
    words = ["grid", "--run", "--strategy ft", "--run", "--strategy lwf", "--sweep", "--lambda 100,0.1", "--seeds", "2"]
    words += as_flags(QUICK | dict(lr=0.05, out=tmp_path))
    assert ratt.main([*words, "--dry-run"]) == 0
    assert capsys.readouterr().out.count("lstm-") == 2 + 2 and not list(tmp_path.iterdir())

    assert ratt.main(words) == 0
    runs = {(run.config.lambda_, run.config.seed): run for run in map(Run, tmp_path.glob("*-lwf-*"))}
    winner, loser = sorted([0.1, 100], key=lambda value: -runs[value, 0].final("Bleu_4", "val").mean())
    assert runs.keys() == {(winner, 0), (winner, 1), (loser, 0)}
    assert runs[winner, 0].final("Bleu_4").mean() < runs[loser, 0].final("Bleu_4").mean()
    assert "best --lambda lies at an end of the range" in capsys.readouterr().err
    [report] = tmp_path.glob("reports/*/")
    _, *rows = rows_of(report / "table_overview.csv")
    assert [[*row[:2], row[8]] for row in rows] == [["FT", "2", ""], ["LwF", "2", "lambda at an end of its range"]]
    assert runs[loser, 0].folder.path.name not in (report / "scores.csv").read_text("utf-8")
    assert len(rows_of(report / "table_sweep.csv")) == 1 + 2


def test_a_sweep_goes_to_the_runs_that_read_its_setting(capsys):
    runs = ["--run=--strategy ft", "--run=--strategy ewc", "--run=--strategy lwf", "--run=--strategy lwf --lambda 7"]
    sweeps = [
        "--sweep=--strategy ewc --lambda 10,100",
        "--sweep=--strategy lwf --lambda=1,2",
        "--sweep=--temperature 1,4",
    ]
    assert ratt.main(["grid", *runs, *sweeps, "--dry-run"]) == 0
    found = re.findall(r"lstm-(.*)-seed", capsys.readouterr().out)
    assert found == ["ft", "ewc-lambda10", "ewc-lambda100", *(f"lwf-lambda{x}" for x in (1, 1, 2, 2, 7, 7))]
    for sweep in ("--memory 1,2", "--lambda 1", "--lambda 1,x", "--seed 1,2", "1,2", "--lambda 1,-1"):
        assert ratt.main(["grid", *runs, f"--sweep={sweep}", "--dry-run"]) == 1


@pytest.mark.whole
def test_workers_stop_when_their_parent_is_killed(tmp_path):
    words = ["grid", "--run=", "--seeds", "2", "--jobs", "2", *as_flags(QUICK | dict(epochs=9999, out=tmp_path))]
    with subprocess.Popen([sys.executable, ROOT / "ratt.py", *words], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "blocks 2/" in line)
        process.kill()
        rest = process.communicate(timeout=120)[1]  # it ends when no worker has the pipe open
    assert rest.count("run it again to go on") == 2


@pytest.mark.parametrize(
    "order, bad", [(1, "--features nowhere.npz"), (-1, "--features nowhere.npz"), (1, "--encoder nowhere.safetensors")]
)
def test_one_runs_bad_data_stops_no_other_run(order, bad, tmp_path, capsys):
    runs = [f"--run=--strategy lwf --dataset toy {bad}", "--run=--strategy ft"][::order]
    assert ratt.main(["grid", *runs, *as_flags(QUICK | dict(epochs=1, out=tmp_path))]) == 1
    assert re.fullmatch(r"error: 1 run.s. failed.*-lwf-.*nowhere.*", capsys.readouterr().err.splitlines()[-1])
    assert len(list(tmp_path.glob("*-ft-*/results.json"))) == 1


def test_the_parent_does_what_its_dead_workers_left(no_report, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OMP_NUM_THREADS", "2,1")
    monkeypatch.setattr(workers, "usable_cores", lambda: 4)
    monkeypatch.setattr(workers, "usable_memory", lambda: 1e12)
    configs = repeated(configure(**QUICK | dict(epochs=1)), 2)
    run_all(configs, "scores", tmp_path, jobs=0, command=["-c", "import os; exit(int(os.environ['RANK']) + 7)"])
    said = capsys.readouterr().err
    assert "2 workers" in said and re.findall(r"ended with status (\d)", said) == ["7", "8"]
    assert len(list(tmp_path.glob("*/results.json"))) == 2


@pytest.mark.parametrize(
    "group, file",
    [
        ("0::/job/step", "job/memory.max"),
        ("4:cpu,memory:/job", "memory/job/memory.limit_in_bytes"),
        ("0::/", "memory.max"),
    ],
)
def test_the_memory_for_jobs_is_the_containers_or_the_slurm_jobs(group, file, tmp_path, monkeypatch):
    for path, content in {"proc/self/cgroup": group, f"sys/fs/cgroup/{file}": str(3 * 2**20)}.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(content + "\n")
    assert usable_memory(tmp_path) == 3 * 2**20
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2")
    assert usable_memory(tmp_path) == 2 * 2**20


def test_a_target_that_needs_a_gpu_says_so_before_any_download(tmp_path, monkeypatch, capsys):
    def fetch(config):
        raise UserError("downloading")

    def last_lines(*flags):
        assert ratt.main(["grid", "--run=", "--dataset", "coco", "--encoder", "boxes", "--out", str(tmp_path), *flags])
        return capsys.readouterr().err

    monkeypatch.setattr(grid, "fetch", fetch)
    monkeypatch.setattr(preflight, "costs", lambda *_: [])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    assert re.search("need a GPU, and there is none.*downloading", last_lines(), re.S)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    assert re.search("error: these runs need a GPU.*built for the CPU alone", last_lines())
    assert "error: downloading" in last_lines("--device", "cpu")


@pytest.mark.parametrize("device, gpus, minutes", [("cpu", 0, 21), ("cuda", 1, 81), ("cuda", 2, 41), ("cuda", 8, 21)])
def test_workers_share_the_cores_but_take_turns_on_a_gpu(device, gpus, minutes, tmp_path, monkeypatch):
    hardware = SimpleNamespace(device=torch.device(device), describe=lambda: dict(device=device, precision="fp32"))
    monkeypatch.setattr(preflight, "choose", lambda *_: hardware)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(preflight, "_seconds", lambda *_: 600)
    lines = preflight.costs(repeated(configure(), 8), tmp_path, jobs=4)
    assert lines[-1].startswith(f"time: about {minutes} min for 8 run(s), 4 at a time")
