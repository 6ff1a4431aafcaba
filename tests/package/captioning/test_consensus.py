"""Sampling, the consensus of neighbours, and photos that fit no task."""

import math

import numpy as np
import torch
from helpers import read, start

import ratt
import train
from ratt_captioning.captioning.consensus import Neighbours
from ratt_captioning.captioning.guesser import TaskGuesser
from ratt_captioning.captioning.search import sample
from ratt_captioning.text import UNKNOWN, readable


def test_samples_follow_the_models_probabilities_and_no_image_depends_on_another():
    model, tasks = start(strategy="ft")
    head = train.prepare(model, tasks[:1]).head
    model.weights["classifier"].zero_()
    model.weights["classifier_bias"].fill_(-99)[[UNKNOWN, 4, 5], 0] = torch.tensor([9, 0, math.log(3) / 2])
    drawn = sample([model.member(head, tasks[0].val.features[:3])], max_words=1, count=8, temperature=0.5)
    assert sorted(drawn[:8]) == [[4]] * 2 + [[5]] * 6 and drawn[:8] == drawn[8:16] == drawn[16:]


def test_the_nearest_photos_captions_choose_among_the_candidates():
    neighbours = Neighbours(torch.eye(3), [["A red bus on a road."], ["A dog in a park."], ["A pizza on a plate."]])
    candidates = ["a dog on a road .", "a red bus .", "a pizza ."]
    chosen = neighbours.consensus(torch.eye(3)[[2, 1]], [candidates, candidates], count=1)
    assert chosen == ["a pizza .", "a dog on a road ."]


def test_a_photo_gets_the_same_caption_alone_as_in_the_runs_scores(trained):
    folder = trained(neighbours=4, strategy="ratt+", curves="own", epochs=3)
    photos = [image["photo"] for image in read(folder / "data.json")["tasks"]["blocks"]["test"]][:5]
    loaded = ratt.load(folder, precision="fp32")
    alone = [loaded.caption(photo, task="blocks")[0]["caption"] for photo in photos]
    assert alone == [readable(entry["caption"]) for entry in read(folder / "captions/signs/blocks.json")[:5]]


def test_about_one_own_photo_in_twenty_fits_no_task_and_every_far_one():
    torch.manual_seed(0)
    guesser = TaskGuesser.empty(16, torch.device("cpu"))
    for centre, spread in ((0, 1), (9, 2)):
        guesser.add(centre + spread * torch.randn(500, 16), centre + spread * torch.randn(900, 16))
    assert 0.02 < np.mean(guesser.fits_none(9 + 2 * torch.randn(2000, 16))) < 0.09
    assert all(guesser.fits_none(torch.randn(50, 16) - 9))
