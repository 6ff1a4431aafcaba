"""A task's entry into a model: its head, its tagger and its examples."""

import torch
from torch import Tensor

from models import detect_tags, fit_tagger, tag_labels
from ratt_captioning.captioning.captioner import Captioner
from ratt_captioning.captioning.spelling import Spelling
from ratt_captioning.fast.decoder import Weights
from ratt_captioning.files import seed_for
from ratt_captioning.hooks import Head, Source
from ratt_captioning.text import Tokens
from ratt_captioning.training.corpus import Part, TaskData


def new_source(model: Captioner, task: TaskData, fitted: Weights) -> Source:
    """Add a task's head to the model. `fitted` is its tagger, if an interrupted run had one."""
    config = model.config
    train = task.train
    torch.manual_seed(seed_for(config.seed, "weights", len(model.heads)))
    tags = train.tokens.tags(config.tags) if model.decoder.reads_tags else []
    tokens = tokens_of(model, train)
    in_captions = tokens.vocabulary(min_count=1) if model.decoder.has_own_tokens else task.vocabulary
    head = model.add_head(task.name, model.decoder.vocabulary or in_captions, tags)
    model.spellings[head.name] = Spelling.learned(train.captions, train.tokens, set(task.vocabulary))
    head.max_words = config.max_words or int(tokens.lengths.max())
    if config.centre == "first" and len(model.heads) > 1:
        head.mean = model.heads[0].mean
    elif config.centre != "none":
        head.mean = train.means.mean(0, dtype=torch.float32)
    seen = _add_tagger(model, head, task, fitted) if model.decoder.reads_tags else None
    return Source(head, model.examples(head, tokens, train.features, seen), train.captions)


def tokens_of(model: Captioner, part: Part) -> Tokens:
    return model.decoder.tokens(part.captions) if model.decoder.has_own_tokens else part.tokens


def _add_tagger(model: Captioner, head: Head, task: TaskData, fitted: Weights) -> Tensor:
    """Give the head its tagger; return the training images' tags."""
    train, val = task.train, task.val
    train_labels = tag_labels(train.tokens, head.tags)
    val_labels = tag_labels(val.tokens, head.tags)
    labelled = train.means, train_labels, val.means, val_labels
    head.tagger = fitted or fit_tagger(*labelled)
    if model.config.tag_folds == 1:
        return detect_tags(head.tagger, train.means)
    torch.manual_seed(seed_for(model.config.seed, "folds", len(model.heads)))
    return detect_tags_unseen(model.config.tag_folds, *labelled)


def detect_tags_unseen(folds: int, features: Tensor, truth: Tensor, val_features: Tensor, val_truth: Tensor) -> Tensor:
    """Each training image's tags by a tagger fitted on the other folds: as blunt as a new image's."""
    fold = torch.arange(len(features)) % folds
    tags = torch.empty(truth.shape, device=features.device)
    for k in fold.unique():
        tags[fold == k] = detect_tags(
            fit_tagger(features[fold != k], truth[fold != k], val_features, val_truth), features[fold == k]
        )
    return tags
