"""The RATT paper's experiment on COCO, from the files at the top of the checkout alone: torch, numpy and nltk.

    python examples/papers_only.py COCO_DIR FEATURES.npz STRATEGY PRESET

It prints the matrix of test BLEU-4 as JSON: row i has each task's score after training on task i.
"""

import json
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # where the papers' files lie

from config import configure
from data import Image, read_dataset, read_features
from fast import choose
from train import Model, Scores, TaskData, learn_tasks


def main(coco: str, features_file: str, strategy: str, preset: str) -> None:
    config = configure(dataset="coco", data=coco, features=features_file, strategy=strategy, preset=preset)
    hardware = choose(config.device, config.precision)
    features = read_features(Path(features_file))

    def features_of(images: list[Image]) -> torch.Tensor:
        return torch.from_numpy(features.of(images)).to(hardware.device)

    tasks = [TaskData(task, features_of, config.min_count) for task in read_dataset(config).tasks]
    model = Model(config, hardware, width=features.matrix.shape[1])
    scores = Scores(tasks)
    learn_tasks(model, scores)
    print(json.dumps(scores.matrix("test", "Bleu_4")))


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
