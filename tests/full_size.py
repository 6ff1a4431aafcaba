"""Made-up annotations and features of COCO's real size, and what a run costs on them.

    python tests/full_size.py DIR [--scale 0.1] [--train] [flags for the run]

Start-up is the time until the first training step has ended, as a whole process. The memory is the peak
after three steps on each task, with all of its scoring and saving; --train runs the whole schedule.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

IMAGES = {"train2014": 82_783, "val2014": 40_504}
TASK_SHARES = [0.173, 0.113, 0.121, 0.095, 0.215]  # of COCO's images; the rest are in no task


def generate(root, scale):
    import numpy as np
    from benchmark import made_up_captions, word

    from data import COCO_TASKS

    rng, first = np.random.default_rng(0), 0
    names = ["person", *(own[0] for own in COCO_TASKS.values())]
    categories = [
        {"id": i, "name": name} for i, name in enumerate([*names, *(n for own in COCO_TASKS.values() for n in own[1:])])
    ]
    # The tasks share their 1,500 most frequent words, and have 1,000 each of their own.
    vocabularies = [[word(i) for i in (*range(1500), *range(1500 + 1000 * t, 2500 + 1000 * t))] for t in range(6)]
    (root / "annotations").mkdir(parents=True, exist_ok=True)
    for part, count in IMAGES.items():
        ids = np.arange(first, first := first + int(count * scale))
        kinds = rng.choice(6, len(ids), p=[1 - sum(TASK_SHARES), *TASK_SHARES])
        images = [
            {"id": i, "file_name": f"COCO_{part}_{i:012d}.jpg", "license": 1, "height": 480, "width": 640}
            | dict.fromkeys(["coco_url", "flickr_url", "date_captured"], "x" * 60)
            for i in ids.tolist()
        ]
        captions = []
        for kind, words in enumerate(vocabularies):
            own = ids[kinds == kind].repeat(5).tolist()
            for image, text in zip(own, made_up_captions(rng, len(own), words), strict=True):
                end = " dog's." if len(captions) % 50 == 0 else "."  # real captions need NLTK about this often
                captions.append(
                    {"image_id": image, "id": len(captions), "caption": text.rsplit(" ", 1)[0].capitalize() + end}
                )
        polygons = (rng.random((1000, 1, 56)) * 600).round(2).tolist()
        boxes = [
            {"segmentation": polygons[n % 1000], "area": 2765.14865, "iscrowd": 0, "image_id": image}
            | {"bbox": polygons[n % 1000][0][:4], "category_id": kind * (n % 7 < 3), "id": n}
            for n, (image, kind) in enumerate(zip(ids.repeat(7).tolist(), kinds.repeat(7).tolist(), strict=True))
        ]
        for name, annotations in (("captions", captions), ("instances", boxes)):
            content = {"images": images, "annotations": annotations, "categories": categories}
            (root / "annotations" / f"{name}_{part}.json").write_text(json.dumps(content))
    np.savez(
        root / "features.npz", ids=np.arange(first).astype(str), features=rng.random((first, 2048), "f4").astype("f2")
    )


def child(mode, flags):
    """The real command, cut short."""
    import ratt
    import train
    from fast import Examples

    step, shuffled = train.Trainer.step, Examples.shuffled
    if mode == "start":
        train.Trainer.step = lambda *args: (step(*args).item(), os._exit(0))
    if mode == "short":
        Examples.shuffled = lambda *args: shuffled(*args)[:3]
        flags += ["--epochs", "1", "--max-words", "2"]
    status = ratt.main(flags)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"peak memory {peak / 1e9:.2f} GB")
    sys.exit(status)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        child(sys.argv[2], sys.argv[3:])
    if sys.argv[1:2] == ["--generate"]:
        sys.exit(generate(Path(sys.argv[2]), float(sys.argv[3])))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("folder", type=Path, help="where the data is generated: 1.1 GB at full size")
    parser.add_argument("--scale", type=float, default=1)
    parser.add_argument("--train", action="store_true")
    args, flags = parser.parse_known_args()
    data = args.folder / f"scale-{args.scale:g}"
    if not (data / "features.npz").exists():  # in a process of its own, whose memory nobody inherits
        subprocess.run([sys.executable, __file__, "--generate", data, str(args.scale)], check=True)
    flags += ["--dataset", "coco", "--data", data, "--features", data / "features.npz"]
    with tempfile.TemporaryDirectory() as scratch:
        stages = [("first start-up", "start", "a"), ("later start-up", "start", "a")]
        for name, mode, cache in [*stages, ("whole run", "whole", "a") if args.train else ("short run", "short", "b")]:
            began, out = time.perf_counter(), Path(scratch, name)
            program = [sys.executable, __file__, "--child", mode, *flags, "--out", out]
            done = subprocess.run(
                program,
                env=os.environ | {"RATT_CACHE": f"{scratch}/{cache}"},
                stdout=subprocess.PIPE,
                text=True,
                check=True,
            )
            print(f"{name}: {time.perf_counter() - began:.1f} s", *done.stdout.splitlines()[-1:], sep=", ", flush=True)
        if args.train:
            results = json.loads((out / "results.json").read_text())
            print(
                {kind: round(sum(p["seconds"][kind] for p in results["curves"]), 1) for kind in ("train", "validate")}
            )
            print("units used per task:", {kind: list(map(sum, masks)) for kind, masks in results["units"].items()})
