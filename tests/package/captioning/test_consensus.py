"""Sampling, the lookup, the consensus of neighbours, and photos that fit no task."""

import math

import numpy as np
import pytest
import torch
from helpers import read, start

import ratt
import train
from data import UNKNOWN
from evaluate import References, words
from ratt_captioning.captioning.consensus import TEMPERATURE, Neighbours, ridge_weights, sample
from ratt_captioning.captioning.guesser import TaskGuesser


def test_samples_follow_the_models_probabilities_and_no_image_depends_on_another():
    model, tasks = start(strategy="ft")
    head = train.prepare(model, tasks[:1]).head
    model.weights["classifier"].zero_()
    model.weights["classifier_bias"].fill_(-99)[[UNKNOWN, 4, 5], 0] = torch.tensor([9, 0, math.log(3) * TEMPERATURE])
    drawn = sample([model.member(head, tasks[0].val.features[:3])], max_words=1, count=8)
    assert sorted(drawn[:8]) == [[4]] * 2 + [[5]] * 6 and drawn[:8] == drawn[8:16] == drawn[16:]


def made_up(count, seed=0):
    """Photos whose features say which words their captions tend to have. Words repeat, and lengths differ."""
    rng = np.random.default_rng(seed)
    features = rng.random((count, 12)) ** 3
    names = np.array(list("abcdefghijkl"))
    captions = [
        [" ".join(rng.choice(names, rng.integers(2, 12), p=row / row.sum())) for _ in range(rng.integers(1, 4))]
        for row in features
    ]
    return torch.tensor(features).float(), captions


def test_the_lookup_takes_the_training_caption_with_the_best_weighted_cider():
    features, captions = made_up(30)
    photos, _ = made_up(20, seed=1)
    every = [caption for group in captions for caption in group]
    cider = np.array([References.of(captions).cider([words(caption)] * 30) for caption in every])
    mean = features.mean(0)
    cosines = torch.cosine_similarity((photos - mean)[:, None], features - mean, dim=2).numpy()
    expected = [every[place] for place in (np.exp(cosines / 0.2) @ cider.T).argmax(1)]
    assert Neighbours(features, captions).lookup(photos) == expected and len(set(expected)) > 5


def test_the_judges_weights_predict_as_a_ridge_regression_does():
    torch.manual_seed(0)
    others, photo, values = torch.randn(9, 4), torch.randn(4), torch.randn(9)
    centred = others - others.mean(0)
    slope = torch.linalg.solve(centred.T @ centred + torch.eye(4), centred.T @ values)
    torch.testing.assert_close(ridge_weights(photo, others) @ values, values.mean() + (photo - others.mean(0)) @ slope)


def test_a_neighbours_caption_replaces_a_wrong_model_unless_that_is_trusted_or_it_is_too_long():
    captions = [[f"A {thing} in the sun.", f"The {thing}, in the sun"] for thing in ("bus", "dog", "pie")]
    neighbours = Neighbours(torch.eye(3), captions)
    written = [["a cat .", "a cat .", "a pie ."]]
    chosen = neighbours.by_trust(torch.eye(3)[[2]], written, count=1)
    assert chosen["it proposes"][0] in captions[2] and chosen["it judges all"] == ["a cat ."]
    assert neighbours.consensus(torch.eye(3)[[2]], written, count=1, max_words=3) == ["a pie ."]
    assert neighbours.has("a pie in the sun .") and not neighbours.has("a pie .")


def test_validation_data_trusts_a_model_only_if_it_is_clearly_better():
    neighbours = Neighbours(*made_up(40))
    photos, truth = made_up(40, seed=1)
    for written, is_trusted in (([[group[0]] * 3 for group in truth], True), ([["x y z"] * 3] * 40, False)):
        neighbours.choose_trust(photos, written, 12, 0, References.of(truth))
        assert neighbours.trust.startswith("it judges") == is_trusted


def test_validation_data_falls_back_on_the_lookup_where_that_is_clearly_better():
    neighbours = Neighbours(*made_up(40))
    photos, _ = made_up(40, seed=1)
    truth = neighbours.lookup(photos)
    neighbours.choose_trust(photos, [["x"]] * 40, 1, 0, References.of([[caption] for caption in truth]))
    assert Neighbours(*neighbours.saved()).consensus(photos, [["x"]] * 40, 1, 0) == truth


def test_a_photo_gets_the_same_caption_alone_as_in_the_runs_scores(trained):
    folder = trained(neighbours=4, strategy="ratt+", curves="own", epochs=3)
    photos = [image["photo"] for image in read(folder / "data.json")["tasks"]["blocks"]["test"]][:5]
    loaded = ratt.load(folder, precision="fp32")
    alone = [loaded.caption(photo, task="blocks")[0]["caption"] for photo in photos]
    stored = read(folder / "captions/signs/blocks.json")[:5]
    assert list(map(words, alone)) == [words(entry["caption"]) for entry in stored]


def test_about_one_own_photo_in_twenty_fits_no_task_and_every_far_one():
    torch.manual_seed(0)
    guesser = TaskGuesser.empty(16, torch.device("cpu"))
    for centre, spread in ((0, 1), (9, 2)):
        guesser.add(centre + spread * torch.randn(500, 16), centre + spread * torch.randn(900, 16))
    assert 0.02 < np.mean(guesser.fits_none(9 + 2 * torch.randn(2000, 16))) < 0.09
    assert all(guesser.fits_none(torch.randn(50, 16) - 9))


@pytest.mark.parametrize("photos", [20, 50, 90, 200])
def test_few_validation_photos_mark_no_more_of_a_tasks_own(photos):
    torch.manual_seed(0)
    shares = []
    for _ in range(40):
        guesser = TaskGuesser.empty(32, torch.device("cpu"))
        for centre in (0, 4, 8):
            guesser.add(centre + torch.randn(photos * 8 // 10, 32), centre + torch.randn(photos // 10, 32))
        shares += guesser.fits_none(torch.randn(100, 32))
    assert 0.01 < np.mean(shares) < 0.07 if photos >= 70 else not shares
