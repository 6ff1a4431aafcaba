"""`--strategy replay`, which is in neither paper."""

import torch

from config import METHODS
from models import detect_tags
from ratt_captioning.fast.batches import Examples
from ratt_captioning.fast.decoder import Weights
from ratt_captioning.hooks import Head, Lesson, Source, Strategy


class Replay(Strategy):
    """Stores a few images of each task, and interleaves their batches with later tasks'."""

    method = METHODS["replay"]

    def rehearsal(self, earlier: list[Head]) -> list[Source]:
        sources = super().rehearsal(earlier)
        for head in earlier:
            features, captions = self.memory[head.name]
            tags = detect_tags(head.tagger, features)
            examples = Examples(self.decoder.tokens(captions), head.vocabulary, features, tags, self.hardware)
            sources.append(Source(head, examples, captions, self.config.rehearsals))
        return sources

    def end(self, lesson: Lesson, weights: Weights) -> None:
        super().end(lesson, weights)
        source = lesson.sources[0]
        kept = torch.randperm(len(source.captions))[: self.config.memory].tolist()
        self.memory[source.head.name] = (source.examples.features[kept], [list(source.captions[i]) for i in kept])
