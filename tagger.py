"""SCN's tagger: an MLP from an image's feature to a probability per tag (poster, eq. 1)."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from models import Weights
from text import Tokens

HIDDEN = 512
BATCH = 128
LEARNING_RATE = 1e-3
MOST_EPOCHS = 60
PATIENCE = 3  # epochs with no lower validation loss


def labels(tokens: Tokens, tags: Sequence[str]) -> Tensor:
    """(images, tags): whether any caption of the image has the tag."""
    present = np.zeros((tokens.images[-1] + 1, len(tags) + 1), bool)
    present[np.repeat(tokens.images, tokens.lengths), tokens.encoded(tags, unknown=len(tags))] = True
    return torch.from_numpy(present[:, :-1])


def tag_logits(tagger: Weights, features: Tensor) -> Tensor:
    hidden = F.linear(features.float(), tagger["hidden"], tagger["hidden_bias"]).tanh()
    return F.linear(hidden, tagger["output"], tagger["output_bias"])


@torch.no_grad()
def detect(tagger: Weights, features: Tensor) -> Tensor:
    """(images, tags) probabilities; no columns for a decoder that has no tagger."""
    if not tagger:
        return features.new_zeros(len(features), 0)
    return torch.cat([tag_logits(tagger, some).sigmoid() for some in features.split(4096)])


def fit(features: Tensor, truth: Tensor, val_features: Tensor, val_truth: Tensor) -> Weights:
    """Minimise eq. 1, and keep the epoch where it is lowest on validation data.

    −1/N Σ_i Σ_k y_ik log s_ik + (1 − y_ik) log(1 − s_ik), with labels y and s = σ(MLP(v)), both (N images, tags).
    """
    first, second = torch.nn.Linear(features.shape[1], HIDDEN), torch.nn.Linear(HIDDEN, truth.shape[1])
    prior = (truth.sum(0) / len(truth)).logit(1e-4)
    tagger = {"hidden": first.weight, "hidden_bias": first.bias, "output": second.weight, "output_bias": prior}
    tagger = {name: weight.detach().to(features.device).requires_grad_() for name, weight in tagger.items()}
    truth, val_truth = truth.to(features.device), val_truth.to(features.device).float()
    optimizer = torch.optim.Adam(tagger.values(), LEARNING_RATE, fused=True)
    best, best_loss, best_epoch = tagger, math.inf, 0
    for epoch in range(MOST_EPOCHS):
        for images in torch.randperm(len(features)).to(features.device).split(BATCH):
            logits = tag_logits(tagger, features[images])
            loss = F.binary_cross_entropy_with_logits(logits, truth[images].float(), reduction="sum")
            (loss / len(images)).backward()
            optimizer.step()
            optimizer.zero_grad()
        now = {name: weight.detach().clone() for name, weight in tagger.items()}
        val_loss = F.binary_cross_entropy_with_logits(tag_logits(now, val_features), val_truth).item()
        if val_loss < best_loss:
            best, best_loss, best_epoch = now, val_loss, epoch
        if epoch - best_epoch >= PATIENCE:
            break
    return best


def detect_unseen(folds: int, features: Tensor, truth: Tensor, val_features: Tensor, val_truth: Tensor) -> Tensor:
    """Each training image's tags by a tagger fitted on the other folds: as blunt as a new image's."""
    fold = torch.arange(len(features)) % folds
    tags = torch.empty(truth.shape, device=features.device)
    for k in fold.unique():
        tags[fold == k] = detect(
            fit(features[fold != k], truth[fold != k], val_features, val_truth), features[fold == k]
        )
    return tags


def quality(probabilities: Tensor, truth: Tensor) -> dict[str, float]:
    """Precision and recall at 0.5 over all pairs, and mean average precision over the tags that occur."""
    probabilities = probabilities.cpu()
    chosen = probabilities > 0.5
    right = int((chosen & truth).sum())
    ranked = truth.gather(0, probabilities.argsort(dim=0, descending=True, stable=True)).float()
    precision_at = ranked.cumsum(0) / torch.arange(1, len(ranked) + 1)[:, None]
    average = (precision_at * ranked).sum(0) / ranked.sum(0)  # NaN for a tag that never occurs
    return {
        "precision": right / max(int(chosen.sum()), 1),
        "recall": right / max(int(truth.sum()), 1),
        "mean_ap": float(average.nanmean().nan_to_num()),
    }
