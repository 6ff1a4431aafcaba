"""`--strategy replay`, which is in neither paper."""

import torch

from config import METHODS
from models import Weights, detect_tags
from strategies import Head, Lesson, Source, Strategy


class Replay(Strategy):
    """Stores a few images of each task, and interleaves their batches with later tasks'."""

    method = METHODS["replay"]

    def rehearsal(self, earlier: list[Head]) -> list[Source]:
        sources = super().rehearsal(earlier)
        for head in earlier:
            features, captions = self.memory[head.name]
            tags = detect_tags(head.tagger, features)
            tokens = self.decoder.tokens(captions)
            examples = self.decoder.examples(tokens, head.vocabulary, features, tags, self.hardware)
            sources.append(Source(head, examples, captions, self.config.rehearsals))
        return sources

    def end(self, lesson: Lesson, weights: Weights) -> None:
        super().end(lesson, weights)
        source = lesson.sources[0]
        kept = torch.randperm(len(source.captions))[: self.config.memory].tolist()
        features = source.examples.features[kept].contiguous()
        self.memory[source.head.name] = (features, [list(source.captions[i]) for i in kept])
