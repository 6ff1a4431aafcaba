"""The GPU's path, on the stand-in. test_gpu_path.py runs this file in a process of its own."""

from pathlib import Path

import numpy as np
import pytest
import stand_in
import torch
from helpers import ROOT, as_flags, noise, save_tiny_vlm, seeded_weights, toy_rows, write_table
from torch.utils._python_dispatch import _disable_current_modes

import models
import ratt
import train
from config import METHODS, PAPER_DECODERS, PAPER_METHODS
from fast import CaptureFailed
from ratt_captioning.settings import configure
from ratt_captioning.vision import features
from ratt_captioning.vision.feature_files import Gathered

stand_in.install()
TINY = dict(embedding=8, hidden=8, factors=4, tags=4, epochs=2, batch=10, max_words=3, fisher_captions=3, memory=4)
RUNS = {
    **{name: dict(strategy=name) for name in METHODS},
    **{f"authors {name}": dict(recipe="authors", strategy=name) for name in PAPER_METHODS},
    **{name: dict(strategy="ratt", decoder=name) for name in list(PAPER_DECODERS)[1:]},
    "soft": dict(masks="soft", centre="task", clip=0.5, schedule="decay"),
    "own": dict(preset="own", strategy="ratt+", own_form="rounded", decoder="lstm-rt2", beam=2, dropout=0),
    "si": dict(strategy="si"),
    "der": dict(strategy="der++"),
    "packnet": dict(strategy="packnet"),
    "transformer": dict(decoder="transformer", strategy="ratt", layers=1, heads=2),
    "vlm": dict(strategy="ratt+", neighbours=2),
}


@pytest.fixture(autouse=True)
def device(registries, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(models, "TAGGER_EPOCHS", 1)
    rows = [(image, " ".join(text.split()[:4]), task) for image, text, task in toy_rows(["blocks", "curves"], 10)]
    write_table("t.csv", rows)
    stand_in.Graph.recording, stand_in.Graph.replays = None, 0
    with stand_in.Everything():
        yield


def flags_of(**flags):
    return dict(data="t.csv", encoder="pixels", preset="toy", strategy="ft", min_count=1) | flags | TINY


def losses(out, **flags):
    curves = ratt.fit(out, **flags_of(**flags))["curves"]
    return [value for point in curves for value in (point["loss"], *point["parts"].values())]


def recorded_and_not(monkeypatch, **flags):
    recorded = losses("recorded", **flags)
    with monkeypatch.context() as patch:
        patch.setenv("RATT_NO_GRAPHS", "1")
        return recorded, losses("direct", **flags)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", RUNS)
def test_recorded_steps_give_the_losses_of_unrecorded_ones(name, precision, example, tmp_path, monkeypatch):
    flags = RUNS[name] | dict(precision=precision)
    if (ROOT / "examples" / f"{name}.py").exists():
        example(name)
    if name == "vlm":
        with _disable_current_modes():
            flags |= save_tiny_vlm(tmp_path / "model")
    is_recorded = flags.get("decoder", "lstm") in PAPER_DECODERS
    if is_recorded:
        recorded, direct = recorded_and_not(monkeypatch, **flags)
        assert recorded == pytest.approx(direct, rel=1e-5) and stand_in.Graph.replays
    else:
        assert np.isfinite(losses("recorded", **flags)).all() and not stand_in.Graph.replays
    assert ratt.load("recorded").caption(toy_rows(["blocks"], 1)[0][0])[0]["task"] in ("blocks", "curves")


@pytest.mark.parametrize("decoder", ["lstm", "scn-lstm"])
def test_the_device_has_the_losses_of_the_cpu(decoder):
    flags = dict(strategy="lwf", decoder=decoder, precision="fp32")
    assert losses("device", **flags) == pytest.approx(losses("cpu", **flags, device="cpu"), rel=1e-3)


@pytest.mark.parametrize("strategy", ["ratt", "replay"])
def test_a_stopped_run_goes_on_to_the_same_losses(strategy):
    def stop(row):
        if row["task"] == "curves":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ratt.fit("stopped", stop, **flags_of(strategy=strategy))
    assert losses("stopped", strategy=strategy) == pytest.approx(losses("whole", strategy=strategy), rel=1e-5)


@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-3), ("bf16", 0.05)])
def test_a_resnets_features_are_those_of_the_cpu(precision, tolerance):
    from torchvision.models import resnet18

    seeded_weights(Path("w.safetensors"), resnet18)
    noise(0).save("x.png")
    found = []
    for place, flags in ((torch.device(stand_in.NAME, 0), precision), (torch.device("cpu"), "fp32")):
        encoder = features.make_encoder("w.safetensors", configure(precision=flags), place)
        found.append(features.of_photos(encoder, {"0": "x.png"}, Gathered(False), False).matrix.astype(float))
    assert np.linalg.norm(found[0] - found[1]) < tolerance * np.linalg.norm(found[1])


def planted(hook, body):
    def overriding(self, lesson, batch):
        return body(lesson, getattr(ratt.Strategy, hook)(self, lesson, batch))

    type("Planted", (ratt.Strategy,), {"method": ratt.Method("planted", "Planted"), hook: overriding})


@pytest.mark.parametrize(
    "body, message",
    [
        (lambda lesson, loss: loss + (lesson.weights["embed"] * torch.ones(8)).sum(), "two devices"),
        (lambda lesson, loss: loss if loss > 0 else -loss, "waits for the device"),
    ],
)
def test_a_planted_fault_is_refused(body, message):
    planted("loss", body)
    with pytest.raises((stand_in.Fault, CaptureFailed), match=message):
        losses("run", strategy="planted")
    assert stand_in.Graph.recording is None


def test_a_grid_begins_no_run_after_a_failed_capture(capsys):
    planted("loss", lambda lesson, loss: loss if loss > 0 else -loss)
    assert ratt.main(["grid", "--run=--strategy planted", "--seeds", "2", *as_flags(flags_of())]) == 1
    error = capsys.readouterr().err.splitlines()[-1]
    assert "RATT_NO_GRAPHS" in error and "not begun" in error


def test_a_planted_python_counter_gives_other_losses(monkeypatch):
    calls = []
    planted("loss", lambda lesson, loss: calls.append(1) or loss * (1 + len(calls) % 4))
    recorded, direct = recorded_and_not(monkeypatch, strategy="planted")
    assert recorded != pytest.approx(direct, rel=0.01)


def test_steps_that_are_not_recorded_anew_read_what_begin_epoch_has_freed(example, monkeypatch):
    example("packnet")
    monkeypatch.setattr(train.Trainer, "fastest_step", lambda trainer: trainer.recorded)
    with pytest.raises(stand_in.Fault, match="freed memory"):
        losses("run", strategy="packnet")
