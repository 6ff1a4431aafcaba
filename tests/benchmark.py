"""Times the fast path against the plain loop at COCO's shapes. Every figure is a ratio within one run.

python tests/benchmark.py [train] [closed] [jobs] [busy] [scn] [beam] [evaluate] [features] [vlm] [--precision ...]
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import benchmark_vlm
import numpy as np
import plain
import torch
from PIL import Image as PIL
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

import models
import train
from base import usable_cores
from data import SPECIALS, Image, Task
from fast import Replayed, choose
from models import search
from ratt_captioning.captioning.captioner import Captioner
from ratt_captioning.settings import configure
from ratt_captioning.vision import encoders, features
from ratt_captioning.vision.feature_files import Features
from train import TaskData

WIDTH, ALL_WORDS, TASK_WORDS, SHARED_WORDS = 2048, 6300, 2500, 1500
EPOCH = 14_000 * 5  # captions in a task of COCO's split, roughly
# Open input and hidden units, as at the end of a lite run's first and last task, and the A of the others. At their
# median, -1.6, a mask is exactly 0 only once s has passed 55, so part of each epoch is at full size.
CLOSED = [(48, 85, -1e6), (48, 85, -1.6), (164, 336, -1.6)]


def word(number):
    return "w" + "".join(chr(97 + number // 26**place % 26) for place in range(3))


def made_up_captions(rng, count, words):
    """Zipf's law for the words; lengths like COCO's: 11.3 on average, 23 for the longest of 128."""
    lengths = 7 + np.minimum(rng.lognormal(1.28, 0.58, count).round().astype(int), 48)
    chances = 1 / np.arange(1, len(words) + 1)
    drawn = np.array(words, object)[rng.choice(len(words), lengths.sum(), p=chances / chances.sum())]
    return [" ".join(caption) for caption in np.split(drawn, lengths.cumsum()[:-1])]


def second_task(hardware, captions, **flags):
    """A trainer about to learn a task of 2,500 words, in a model of 6,300."""
    rng = np.random.default_rng(0)
    words = [word(i) for i in range(ALL_WORDS - len(SPECIALS))]
    own = words[: TASK_WORDS - len(SPECIALS)]
    texts = made_up_captions(rng, captions, own)
    images = [Image(i, "", texts[i * 4 : i * 4 + 4]) for i in range(captions // 4)]
    found = Features({str(i.id): i.id for i in images}, rng.random((len(images), WIDTH)).astype("f2"))
    parts = {"train": images, "val": images[:9], "test": images[:9]}
    task = TaskData(Task("new", parts), lambda some: found.seen(some, hardware.device), min_count=1)
    task.vocabulary = [*SPECIALS, *own]
    model = Captioner(configure(dataset="coco", **flags), hardware, WIDTH)
    model.add_head("old", [*SPECIALS, *own[:SHARED_WORDS], *words[len(own) :]], [])
    models.TAGGER_EPOCHS = 1
    return train.Trainer(model, train.prepare(model, [task]))


def fast_epoch(trainer):
    step = Replayed(trainer.step)
    return lambda: trainer.epoch(0, step)


def plain_epoch(network, trainer):
    """The same captions, shuffled, padded and put on the device beforehand; fp32 and default Adam."""
    examples, device = trainer.lesson.sources[0].examples, trainer.model.hardware.device
    network.to(device)
    optimizer, batches = torch.optim.Adam(network.parameters(), 4e-4), []
    for captions in examples.shuffled(trainer.model.config.batch, np.random.default_rng(0)):
        captions = sorted(captions, key=lambda i: -examples.steps[i])
        rows = [torch.from_numpy(examples.stream[examples.starts[i] :][: examples.steps[i] + 1]) for i in captions]
        padded, lengths = (pad_sequence(rows, batch_first=True).long().to(device), examples.steps[captions].tolist())
        targets = pack_padded_sequence(padded[:, 1:], lengths, batch_first=True).data
        seen = [x[examples.images[captions]].float() for x in (examples.features, examples.tags)]
        batches.append((*seen, padded[:, :-1], lengths, targets))

    def epoch():
        for *inputs, targets in batches:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(*inputs), targets).backward()
            if clip := trainer.model.config.clip:
                torch.nn.utils.clip_grad_norm_(network.parameters(), clip)
            optimizer.step()

    return epoch


def race(jobs, rounds):
    """Median seconds of each job after a warm-up. They take turns, so that noise hits all alike."""
    times = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            began = time.perf_counter()
            job()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def time_training(hardware, rounds):
    on_gpu = hardware.device.type == "cuda"
    steps, side = (200, 8192) if on_gpu else (10, 2048)
    names = ("ft", "ratt", "ewc", "lwf", "ratt+")
    trainers = {name: second_task(hardware, steps * 128, strategy=name) for name in names}
    lesson = trainers["ewc"].lesson
    examples, square = lesson.sources[0].examples, torch.randn(side, side).to(*hardware)
    fisher_captions = 2000 if on_gpu else 50
    seconds = race(
        {"plain": plain_epoch(plain.PlainLSTM(WIDTH, 256, 512, ALL_WORDS), trainers["ft"])}
        | {name: fast_epoch(trainer) for name, trainer in trainers.items()}
        | {
            "fisher": lambda: trainers["ewc"].model.strategy.fisher(
                lesson.weights, examples, np.arange(fisher_captions)
            )
        }
        | {"matmul": lambda: [square @ square for _ in range(5)]},
        rounds,
    )
    # Two operations per multiply-add; the backward pass costs two forward ones. The state starts at zero.
    tokens, captions = int(examples.steps.sum()), len(examples)
    gates, classify = (tokens + captions) * 2048 * 256 + tokens * 2048 * 512, tokens * 512
    work = 6 * (gates + classify * TASK_WORDS) + 4 * captions * WIDTH * 256
    needed = work
    if hardware == (torch.device("cpu"), torch.float32):  # a batch's repeated words are read once each
        batches = map(examples.batch, examples.shuffled(128, np.random.default_rng(0)))
        repeats = tokens - sum(len(batch.inputs.unique()) for batch in batches)
        gates, work = gates - repeats * 2048 * 256, work - 6 * repeats * 2048 * 256
    old_words = ALL_WORDS - TASK_WORDS + SHARED_WORDS + len(SPECIALS)
    lwf_work = work + 6 * classify * (ALL_WORDS - TASK_WORDS) + 2 * (gates + classify * old_words)
    rate, ft = 5 * 2 * side**3 / seconds["matmul"], seconds["ft"]
    print(f"plain loop   {seconds['plain'] / steps * 1e3:8.2f} ms a step")
    print(f"ft           {ft / steps * 1e3:8.2f} ms a step, {seconds['plain'] / ft:.2f}× the plain loop's speed")
    print(f"matmul rate  {rate / 1e9:8.0f} GFLOP/s")
    for kind, flops in (("in the equations", needed), ("done", work)):
        print(f"             {flops / steps / 1e9:8.1f} GFLOP a step {kind}: {flops / ft / rate:.0%} of that rate")
    for name in names[1:]:
        print(
            f"{name:12} {seconds[name] / ft:8.2f}× the time of ft"
            + f" ({lwf_work / work:.2f}× its FLOPs)" * (name == "lwf")
        )
    fisher = seconds["fisher"] / fisher_captions * 2000 / (ft / captions * EPOCH)
    print(f"Fisher pass  {fisher:8.2f}× the time of a full-size epoch (2,000 captions against {EPOCH:,})")


def time_closed(hardware, rounds):
    """RATT at lite's batch, over an epoch's whole rise of s."""
    steps = 40
    trainers = {"ft": second_task(hardware, steps * 29, preset="lite", strategy="ft")}
    for *counts, value in CLOSED:
        trainer = second_task(hardware, steps * 29, preset="lite", masks="soft")
        by_kind = trainer.model.strategy.by_kind(trainer.lesson.head.own["attention"].detach())
        for attention, count in zip(by_kind.values(), counts, strict=True):
            attention[:count], attention[count:] = 1, value
        trainers[f"{counts[0]} + {counts[1]} units open and A = {value:g} for the others"] = trainer
    seconds = race({name: fast_epoch(trainer) for name, trainer in trainers.items()}, rounds)
    print(f"ft, batch 29 {seconds['ft'] / steps * 1e3:8.2f} ms a step")
    for name in list(trainers)[1:]:
        print(f"ratt         {seconds['ft'] / seconds[name]:8.2f}× its speed, with {name}")


def command(*words, **variables):
    """Run ratt.py in an empty folder, with no thread settings but these; return the seconds of its epochs."""
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_", "MKL_"))}
    with tempfile.TemporaryDirectory() as folder:
        program = [sys.executable, ROOT / "ratt.py", *words, "--device", "cpu"]
        subprocess.run(program, cwd=folder, env=plain | variables, check=True, capture_output=True)
        curves = [json.loads(path.read_text())["curves"] for path in Path(folder).glob("runs/*/results.json")]
    return sum(point["seconds"]["train"] for curve in curves for point in curve)


def time_jobs(hardware, rounds):
    """A whole grid, with start-up and report, at lite's sizes on the toy data. It is long, so it has one round."""
    grid = ["grid", "--preset", "lite", "--epochs", "3"]
    for name in ("ft", "ewc", "lwf", "ratt", "joint", "ratt+"):
        grid += ["--run", f"--strategy {name}"]
    seconds = []
    for jobs in ("1", "0"):
        began = time.perf_counter()
        command(*grid, "--jobs", jobs)
        seconds.append(time.perf_counter() - began)
    print(f"--jobs 0     {seconds[1]:8.0f} s, {seconds[0] / seconds[1]:.2f}× the speed of one worker on all cores")


def time_busy(hardware, rounds):
    """The README's toy run and a larger model, beside one busy process: as we set the threads, and as torch would."""
    settings = {"ours": {}, "torch's": {"GOMP_SPINCOUNT": "300000", "OMP_NUM_THREADS": str(usable_cores())}}
    for preset, epochs in (("toy", "2"), ("small", "1")):
        flags, seconds = ["--strategy", "lwf", "--lambda", "1", "--preset", preset, "--epochs", epochs], {}
        for _, load, name in itertools.product(range(rounds), ("pass", "while True: pass"), settings):
            with subprocess.Popen([sys.executable, "-c", load]) as other:
                try:
                    seconds.setdefault((name, load), []).append(command(*flags, **settings[name]))
                finally:
                    other.kill()
        for name in settings:
            idle, busy = (statistics.median(times) for (own, _), times in seconds.items() if own == name)
            print(f"busy machine {busy / idle:8.2f}× the time on an idle one ({idle:.1f} s): {preset}, {name} threads")


def time_scn(hardware, rounds):
    steps = 60 if hardware.device.type == "cuda" else 6
    trainer = second_task(hardware, steps * 64, strategy="ft", decoder="scn-lstm", preset="scn")
    network = plain.PlainSCN(WIDTH, 300, 512, 512, len(trainer.lesson.head.tags), TASK_WORDS)
    seconds = race({"plain": plain_epoch(network, trainer), "fast": fast_epoch(trainer)}, rounds)
    print(
        f"scn-lstm     {seconds['fast'] / steps * 1e3:8.2f} ms a step, "
        f"{seconds['plain'] / seconds['fast']:.2f}× the gate-by-gate loop's speed"
    )


def time_beam(hardware, rounds):
    trainer = second_task(hardware, 4 * 200, strategy="ft")
    member = trainer.model.member(trainer.lesson.head, trainer.lesson.sources[0].examples.features)
    member.weights["classifier_bias"][2] = -99  # no caption ends early, so both do all 12 steps
    one_by_one = lambda: [plain.beam_one_image(member, i, 12, 5) for i in range(200)]  # noqa: E731
    seconds = race({"plain": one_by_one, "fast": lambda: search([member], 12, 5)}, rounds)
    print(f"beam 5       {seconds['plain'] / seconds['fast']:8.2f}× the speed of a loop over single images")


PEER = """
import json, sys
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer
sides = [{}, {}]
for side, entries in zip(sides, (json.load(open(sys.argv[1]))["annotations"], json.load(open(sys.argv[2])))):
    for entry in entries:
        side.setdefault(entry["image_id"], []).append(entry)
sides = [PTBTokenizer().tokenize(side) for side in sides]
print([scorer.compute_score(*sides)[0] for scorer in (Bleu(4), Rouge(), Cider())])
"""


def time_evaluate(hardware, rounds):
    """On the sample's 5,000 real images where they are at hand, and on made-up captions otherwise."""
    from ratt_captioning.scoring import meteor_obstacle

    if meteor_obstacle():
        print("evaluate.py  not timed: the peer needs pycocoevalcap and Java")
        return
    with tempfile.TemporaryDirectory() as folder:
        real = Path(os.environ.get("RATT_DATA", ROOT.parent / "shared" / "data"), "scores")
        files = [real / "coco_references.json", real / "coco_scn_results.json"]
        if not real.exists():
            texts = made_up_captions(np.random.default_rng(0), 30_000, [word(i) for i in range(ALL_WORDS)])
            entries = [{"image_id": i % 5000, "caption": text} for i, text in enumerate(texts)]
            files = [Path(folder, name) for name in ("references.json", "results.json")]
            files[0].write_text(json.dumps({"annotations": entries[5000:]}))
            files[1].write_text(json.dumps(entries[:5000]))

        def process(*program):
            return lambda: subprocess.run([sys.executable, *program, *files], check=True, capture_output=True)

        seconds = race({"peer": process("-c", PEER), "ours": process(ROOT / "evaluate.py")}, rounds)
    print(f"evaluate.py  {seconds['ours']:8.2f} s, {seconds['peer'] / seconds['ours']:.2f}× pycocoevalcap's speed")


def time_features(hardware, rounds):
    """ResNet-50 with seeded weights, on JPEGs of COCO's size, against torchvision's network as it comes."""
    from safetensors.torch import save_file
    from torchvision.models import resnet50

    count = 4096 if hardware.device.type == "cuda" else 32
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        network, weights = resnet50().eval(), str(Path(folder, "weights.safetensors"))
        save_file(network.state_dict(), weights)
        network.fc = torch.nn.Identity()
        kinds = {name: encoders.ResNet(weights, hardware.device) for name in ("plain", "fp32", "bf16")}
        kinds["plain"].network = network.to(hardware.device, memory_format=torch.channels_last)
        kinds["bf16"].dtype = torch.bfloat16
        if hardware.dtype != torch.bfloat16:
            del kinds["bf16"]
        paths = [str(Path(folder, f"{i}.jpg")) for i in range(count)]
        noise = np.random.default_rng(0).integers(0, 256, (160, 213, 3), np.uint8)
        PIL.fromarray(noise).resize((640, 480)).save(paths[0], quality=90)
        for path in paths[1:]:
            os.link(paths[0], path)
        jobs = {name: lambda one=one: list(features.encode_all(one, paths, {})) for name, one in kinds.items()}
        seconds = race(jobs, rounds)
    for name, taken in seconds.items():
        print(
            f"features     {count / taken:8.1f} photos/s, {seconds['plain'] / taken:.2f}× the plain network's: {name}"
        )


def time_vlm(hardware, rounds):
    photos = benchmark_vlm.made_up_photos(made_up_captions)
    kinds = {"plain": benchmark_vlm.plain_steps, "ours": benchmark_vlm.our_steps}
    seconds = race({name: make(hardware, *photos) for name, make in kinds.items()}, rounds)
    for name, taken in seconds.items():
        ratio = seconds["plain"] / taken
        print(f"vlm          {taken / benchmark_vlm.STEPS:8.2f} s a step, {ratio:.2f}× the plain loop's speed: {name}")


PARTS = dict(train=time_training, closed=time_closed, jobs=time_jobs, busy=time_busy, scn=time_scn, beam=time_beam)
PARTS |= dict(evaluate=time_evaluate, features=time_features, vlm=time_vlm)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"some of {', '.join(PARTS)}; by default all")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    hardware = choose(args.device, args.precision)
    print(*hardware.describe().values(), sep=" | ")
    for part in args.parts or PARTS:
        PARTS[part](hardware, args.rounds)
