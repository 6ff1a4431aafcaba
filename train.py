"""The one training loop, for every strategy, decoder and recipe, and the model that grows with each task.

`learn_tasks` is the loop. It trains a `Model` on some `TaskData`, and tells a `Scores` what has happened.
"""

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from base import UserError, nearest, say, seed_for
from config import Config
from data import PAD, PARTS, UNKNOWN, Image, Rules, Task, Tokens, written_tokens
from evaluate import Point, References, bleu, words
from fast import Examples, Hardware, Replayed, Shape, batch_size, threads_for
from models import Member, Weights, cast, detect_tags, detect_tags_unseen, fit_tagger, search, tag_labels, word_loss
from strategies import RECIPES, Head, Lesson, Source, Strategy, strategy_class, strategy_for

_WARM_UP = 0.1
Step = Callable[[Shape, Tensor], Tensor]


class Part:
    """The training, validation or test images of one task."""

    def __init__(self, images: list[Image], features: Tensor, rules: Rules) -> None:
        self.images, self.features, self.rules = images, features, rules
        self.rewritten: dict[int | None, References] = {}  # for `Bleu_4_paper`, by how many an image keeps

    @property
    def captions(self) -> list[Sequence[str]]:
        return [image.captions for image in self.images]

    @cached_property
    def tokens(self) -> Tokens:
        return Tokens.of(self.captions, self.rules)

    @cached_property
    def references(self) -> References:
        return References.of(self.captions)

    def bleu_4(self, captions: Sequence[str]) -> float:
        return float(bleu(self.references.bleu_counts([words(caption) for caption in captions]))[3])


class TaskData:
    """A task made ready for training: its features on the device, and its references counted once."""

    def __init__(self, task: Task, features_of: Callable[[list[Image]], Tensor], min_count: int) -> None:
        self.name, self.fingerprint = task.name, task.fingerprint
        parts = (task.parts[part] for part in PARTS)
        self.train, self.val, self.test = (Part(images, features_of(images), task.rules) for images in parts)
        self.train.tokens = task.tokens
        self.vocabulary = task.tokens.vocabulary(min_count)

    def paper_bleu_4(self, part: Part, captions: Sequence[str], recipe: str = "ours") -> float:
        """BLEU-4 as the RATT authors computed it."""
        count = RECIPES[recipe].references
        if count not in part.rewritten:
            kept = [group[:count] for group in part.captions]
            part.rewritten[count] = References.as_authors(kept, self.vocabulary, part.rules)
        results = [written_tokens(caption, part.rules) for caption in captions]
        return float(bleu(part.rewritten[count].bleu_counts(results))[3])

    def scores(self, part: Part, captions: Sequence[str], recipe: str = "ours") -> dict[str, float]:
        usual = part.references.scores([words(caption) for caption in captions])
        return usual | {"Bleu_4_paper": self.paper_bleu_4(part, captions, recipe)}


class Model:
    """The shared weights, a head for each task, and the strategy that trains them."""

    def __init__(self, config: Config, hardware: Hardware, width: int, rows: int = 1) -> None:
        self.config, self.hardware, self.width = config, hardware, width
        self.decoder = RECIPES[config.recipe].make_decoder(config, width, rows)
        self.strategy = strategy_for(config)(config, self.decoder, hardware)
        self.names: dict[str, list[str]] = {"word": [], "tag": []}  # over all tasks, in order of arrival
        self.weights: Weights = {}
        self.heads: list[Head] = []

    @property
    def learned(self) -> list[str]:
        return [head.name for head in self.heads]

    def begin_task(self, task: TaskData, fitted: Weights) -> Source:
        """Give a task its head, and return its training captions. `fitted` is its tagger, if a stopped run had one."""
        config = self.config
        train = task.train
        torch.manual_seed(seed_for(config.seed, "weights", len(self.heads)))
        tags = train.tokens.tags(config.tags) if self.decoder.reads_tags else []
        tokens = self.tokens_of(train)
        in_captions = tokens.vocabulary(min_count=1) if self.decoder.has_own_tokens else task.vocabulary
        head = self.add_head(task.name, self.decoder.vocabulary or in_captions, tags)
        head.max_words = config.max_words or int(tokens.lengths.max())
        head.mean = self.mean_for(train.features)
        seen = self._add_tagger(head, task, fitted) if self.decoder.reads_tags else None
        return Source(head, self.examples(head, tokens, train.features, seen), train.captions)

    def mean_for(self, features: Tensor) -> Tensor | None:
        """What --centre subtracts from the features of the latest task."""
        if self.config.centre == "first" and len(self.heads) > 1:
            return self.heads[0].mean
        return None if self.config.centre == "none" else features.mean(0, dtype=torch.float32)

    def add_head(self, name: str, vocabulary: Sequence[str], tags: Sequence[str]) -> Head:
        """Make room in the shared weights for a task's new words and tags."""
        picks = {}
        own_names = {}
        for kind, wanted in (("word", vocabulary), ("tag", tags)):
            self.names[kind] = list(dict.fromkeys([*self.names[kind], *wanted]))
            mine = set(wanted)
            places = [place for place, known in enumerate(self.names[kind]) if known in mine]
            picks[kind] = torch.tensor(places, dtype=torch.long, device=self.hardware.device)
            own_names[kind] = [self.names[kind][place] for place in places]
        fresh = self.decoder.draw(len(self.names["word"]), len(self.names["tag"]))
        fresh = {name: weight.to(self.hardware.device) for name, weight in fresh.items()}
        for key, old in self.weights.items():
            fresh[key][..., : old.shape[-2], : old.shape[-1]] = old
        self.weights = fresh
        own = self.strategy.new_own(self.heads, self.weights, picks)
        self.heads.append(Head(name, own_names["word"], own_names["tag"], picks, tagger={}, own=own))
        return self.heads[-1]

    def _add_tagger(self, head: Head, task: TaskData, fitted: Weights) -> Tensor:
        """Return the training images' tags."""
        train, val = task.train, task.val
        labelled = train.features, tag_labels(train.tokens, head.tags), val.features, tag_labels(val.tokens, head.tags)
        head.tagger = fitted or fit_tagger(*labelled)
        if self.config.tag_folds == 1:
            return detect_tags(head.tagger, train.features)
        torch.manual_seed(seed_for(self.config.seed, "folds", len(self.heads)))
        return detect_tags_unseen(self.config.tag_folds, *labelled)

    def close_task(self, head: Head, task: TaskData) -> None:
        """Once a task is learned, its own parameters are fixed."""
        head.own = {key: value.detach() for key, value in head.own.items()}

    def tokens_of(self, part: Part) -> Tokens:
        return self.decoder.tokens(part.captions) if self.decoder.has_own_tokens else part.tokens

    def head(self, name: str) -> Head:
        for head in self.heads:
            if head.name == name:
                return head
        raise UserError(f"the run has no task {name!r}; the nearest are {nearest(name, self.learned)}")

    def head_or_latest(self, name: str) -> Head:
        """A task not yet learned is decoded as if it were the latest."""
        return next((head for head in self.heads if head.name == name), self.heads[-1])

    @torch.no_grad()
    def view(self, head: Head) -> Weights:
        """The weights that caption one task."""
        weights = self.strategy.personalise(self.decoder.cut(self.weights, head.picks), head)
        open_units = self.decoder.open_units(self.strategy.units(head))
        return cast(self.decoder.cut(weights, open_units), self.hardware.dtype)

    def member(self, head: Head, features: Tensor, tags: Tensor | None = None) -> Member:
        tags = detect_tags(head.tagger, features) if tags is None else tags
        dtype = self.hardware.dtype
        return Member(self.decoder, self.view(head), head.centred(features.contiguous()).to(dtype), tags.to(dtype))

    def examples(self, head: Head, tokens: Tokens, features: Tensor, tags: Tensor | None = None) -> Examples:
        tags = detect_tags(head.tagger, features) if tags is None else tags
        examples = self.decoder.examples(tokens, head.vocabulary, features, tags, self.hardware)
        examples.mean = head.mean
        return examples

    def caption(self, head: Head, features: Tensor, beam: int = 1) -> list[str]:
        found = search([self.member(head, features)], self.max_words(head), beam, self.config.unk)
        return self.text(head, found)

    def max_words(self, head: Head) -> int:
        return self.config.max_words or head.max_words

    def text(self, head: Head, captions: list[list[int]]) -> list[str]:
        return [self.decoder.text([head.vocabulary[place] for place in caption]) for caption in captions]


# The loop.


def learn_tasks(model: Model, scores: "Scores") -> None:
    """Learn the tasks that the model lacks: one after another or, under joint training, all at once."""
    todo = [task for task in scores.tasks if task.name not in model.learned]
    for tasks in [todo] if todo and model.strategy.all_at_once else [[task] for task in todo]:
        learn(model, tasks, scores)


def learn(model: Model, tasks: Sequence[TaskData], scores: "Scores") -> None:
    began = time.perf_counter()
    progress = scores.task_begins(model)
    trainer = Trainer(model, prepare(model, tasks, progress.taggers))
    scores.head_added(model)
    progress.resume(trainer)
    phases = model.strategy.phase_epochs(trainer.lesson, epochs_of(model.config, progress.position))
    trainer.epochs = sum(phases)
    preparing = time.perf_counter() - began

    for phase in range(progress.phase, len(phases)):
        if phase > progress.phase:
            progress.begin_phase(trainer, phase)
        while progress.goes_on(phases[phase], model.config.patience):
            progress.add(trainer, _train_and_validate(trainer, progress, tasks, scores))
            scores.epoch_ended(progress)
            say(log_line(progress.curve[-1], trainer.epochs))

    began = time.perf_counter()
    del trainer.recorded  # which frees the graphs' memory now, and not when Python next collects cycles
    _end_on_best(trainer, progress, tasks)
    progress.curve[-1]["seconds"]["other"] = preparing + time.perf_counter() - began
    scores.task_ended(model, progress)


def epochs_of(config: Config, position: int) -> int:
    return config.epochs if position or strategy_class(config.strategy).all_at_once else config.first_epochs


def prepare(model: Model, tasks: Sequence[TaskData], taggers: Sequence[Weights] = ()) -> Lesson:
    """Give each task a head, and cut out the weights that they train."""
    strategy = model.strategy
    earlier = list(model.heads)
    known = {kind: len(names) for kind, names in model.names.items()}
    sources = [model.begin_task(task, taggers[number] if taggers else {}) for number, task in enumerate(tasks)]
    sources += strategy.rehearsal(earlier)
    picks = {kind: torch.cat([source.head.picks[kind] for source in sources]).unique() for kind in known}
    picks["word"] = strategy.trained_words(picks["word"], known["word"])
    old = {kind: picks[kind] < known[kind] for kind in known}
    weights = {name: w.clone().requires_grad_() for name, w in model.decoder.cut(model.weights, picks).items()}
    lesson = Lesson(sources, earlier, picks, old, weights)
    strategy.begin(lesson)
    return lesson


def warm_up_and_decay(done: float) -> float:
    """The learning rate's factor once a share of a task is done: up to 1 in the first tenth, and then down to 0."""
    return max(0.0, min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP)))


class Trainer:
    """Adam on one lesson."""

    def __init__(self, model: Model, lesson: Lesson) -> None:
        self.model, self.lesson = model, lesson
        per_task = [w for head in model.heads[len(lesson.earlier) :] for w in head.own.values() if w.requires_grad]
        self.parameters = [*lesson.weights.values(), *per_task]
        self.moments = [[torch.zeros_like(w) for w in self.parameters] for _ in ("first", "second")]
        self.steps = [w.new_zeros(()) for w in self.parameters]
        self.epochs = epochs_of(model.config, len(lesson.earlier))  # the length of --schedule
        self.lr = self.parameters[0].new_tensor(model.config.lr)  # a tensor, so that recorded steps see it change
        model.strategy.logged_parts.clear()  # of the task before
        self.parts: dict[str, float] = {}  # of the last epoch's mean loss, as the strategy logged them
        self.size = batch_size(model.config, sum(len(source.examples) for source in lesson.sources if source.passes))
        self.recorded = self._recording()

    def step(self, shape: Shape, data: Tensor) -> Tensor:
        strategy = self.model.strategy
        lesson = self.lesson
        batch = lesson.sources[shape.source].examples.unpack(shape, data)
        loss = strategy.loss(lesson, batch)
        loss.backward()
        strategy.adjust(lesson, batch)
        if self.model.config.clip:
            torch.nn.utils.clip_grad_norm_(self.parameters, self.model.config.clip)
        self.update()
        return loss.detach()

    def fastest_step(self) -> Step:
        """For one epoch. `begin_epoch` may replace what a recorded step reads, so then steps are recorded anew."""
        strategy = self.model.strategy
        if not (strategy.graphs and self.model.decoder.graphs):
            return self.step
        if type(strategy).begin_epoch is not Strategy.begin_epoch:
            self.recorded = self._recording()
        return self.recorded

    def _recording(self) -> Replayed:
        trained = [source.examples for source in self.lesson.sources if source.passes]
        longest = [examples.pack(np.argsort(-examples.steps)[: self.size]) for examples in trained]
        return Replayed(self.step, sorted(longest, key=lambda packed: -sum(packed[0].sizes)))

    @torch.no_grad()
    def update(self) -> None:
        """torch's fused Adam with its usual settings, as a function: the class takes seconds to import."""
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in self.parameters]
        first, second = self.moments
        lr = self.model.config.lr if self.model.config.schedule == "constant" else self.lr
        adam(
            self.parameters, gradients, first, second, max_exp_avg_sqs=[], state_steps=self.steps, fused=True,
            lr=lr, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0, amsgrad=False, maximize=False,
        )  # fmt: skip
        self.model.strategy.stepped(self.lesson)
        for w in self.parameters:
            w.grad = None

    def epoch(self, number: int, step: Step) -> float:
        """Train for an epoch without once waiting for the device; return the mean loss."""
        seed = seed_for(self.model.config.seed, "epoch", len(self.lesson.earlier), number)
        torch.manual_seed(seed)
        batches = self._batches(np.random.default_rng(seed))
        strategy = self.model.strategy
        strategy.logged_sums.zero_()  # in place, since recorded steps go on adding to it
        losses = torch.empty(len(batches), device=self.model.hardware.device)
        with threads_for(sum(w.numel() for w in self.parameters)):
            for place, (source, captions) in enumerate(batches):
                if self.model.config.schedule == "decay":
                    done = (number + (place + 0.5) / len(batches)) / self.epochs
                    self.lr.fill_(self.model.config.lr * warm_up_and_decay(done))
                examples = self.lesson.sources[source].examples
                losses[place] = step(*examples.pack(captions, step=place, last=len(batches) - 1))
        self._check_finite(losses, number)
        totals = zip(strategy.logged_parts, strategy.logged_sums.tolist(), strict=False)
        self.parts = {name: total / len(batches) for name, total in totals}
        return losses.mean().item()

    def _batches(self, rng: np.random.Generator) -> list[tuple[int, np.ndarray]]:
        """Each batch's source and captions, with the sources interleaved."""
        batches = [
            (number, captions)
            for number, source in enumerate(self.lesson.sources)
            for _ in range(source.passes)
            for captions in source.examples.shuffled(self.size, rng)
        ]
        return [batches[place] for place in rng.permutation(len(batches))]

    def _check_finite(self, losses: Tensor, epoch: int) -> None:
        """A gradient that is not finite leaves NaN in Adam's update, even where it was masked, and NaN stays."""
        if losses.isfinite().all() and all(w.isfinite().all() for w in self.parameters):
            return
        bad_steps = (~losses.isfinite()).nonzero().flatten().tolist()
        step = min(bad_steps, default=len(losses) - 1)
        where = f"in task {self.lesson.head.name!r}, epoch {epoch + 1}, by step {step + 1}; the last good epoch is kept"
        raise UserError(f"the loss or a gradient stopped being finite {where}; try a lower --lr or --lambda")

    def reset_adam(self) -> None:
        torch._foreach_zero_([*self.moments[0], *self.moments[1], *self.steps])

    def snapshot(self) -> list[Tensor]:
        return [w.detach().clone() for w in self.parameters]

    @torch.no_grad()
    def restore(self, values: Sequence[Tensor]) -> None:
        torch._foreach_copy_(self.parameters, list(values))

    def write_back(self) -> None:
        """Write the lesson's weights back into the shared ones."""
        self.model.weights = self.model.decoder.paste(self.model.weights, self.lesson.weights, self.lesson.picks)


def current_task_bleu(point: Point) -> float:
    """Validation BLEU-4 of the task in training, or under joint training the mean over all; by the run's recipe."""
    scores = point["Bleu_4"]
    is_joint = point.get("is_joint", point["task"] not in scores)
    return point.get("Bleu_4_paper", float(np.mean(list(scores.values()))) if is_joint else scores[point["task"]])


@dataclass
class Progress:
    """A task's epochs so far, and the best of them. That is all that a stopped task needs to go on."""

    position: int  # of the task
    phase: int = 0
    curve: list[Point] = field(default_factory=list)
    taggers: list[Weights] = field(default_factory=list)
    parameters: list[Tensor] = field(default_factory=list)  # after the last epoch, as are the next two
    adam: tuple[list[list[Tensor]], list[Tensor]] = ([], [])  # moments and steps
    memory: dict[str, Any] | None = None  # the strategy's
    best: list[Tensor] = field(default_factory=list)
    best_memory: dict[str, Any] | None = None
    best_merit: float = -math.inf
    best_epoch: int = 0  # a place in `curve`

    def goes_on(self, epochs: int, patience: int) -> bool:
        """Whether the phase has epochs left, and patience for them."""
        done = sum(point.get("phase", 0) == self.phase for point in self.curve)
        stalled = patience and done and len(self.curve) - 1 - self.best_epoch >= patience
        return done < epochs and not stalled

    def add(self, trainer: Trainer, point: Point) -> None:
        """A task ends on its epoch with the highest merit, which comes from that task's validation data alone."""
        model = trainer.model
        self.curve.append(point)
        self.taggers = [head.tagger for head in model.heads[self.position :]]
        self.parameters = trainer.snapshot()
        self.adam = trainer.moments, trainer.steps
        self.memory = refilled(None, model.strategy.memory)
        merit = -point["val_loss"] if model.config.select == "loss" else current_task_bleu(point)
        if merit > self.best_merit:
            self.best, self.best_memory = self.parameters, self.memory
            self.best_merit, self.best_epoch = merit, len(self.curve) - 1

    def begin_phase(self, trainer: Trainer, phase: int) -> None:
        """Start from the best epoch of the phase before, with a new Adam. None of its epochs can be chosen any more."""
        self.restore_best(trainer)
        trainer.reset_adam()
        self.phase, self.best_merit = phase, -math.inf

    def restore_best(self, trainer: Trainer) -> None:
        strategy = trainer.model.strategy
        trainer.restore(self.best)
        if strategy.rolls_back and self.best_memory is not None:
            refilled(strategy.memory, self.best_memory)

    def resume(self, trainer: Trainer) -> None:
        """Bring a new trainer to the end of the last epoch, if there is one."""
        if not self.curve:
            return
        say(f"going on after epoch {len(self.curve)} of {self.curve[0]['task']}")
        trainer.restore(self.parameters)
        trainer.moments, trainer.steps = self.adam
        if self.memory is not None:
            refilled(trainer.model.strategy.memory, self.memory)


def refilled(now: Any, saved: Any) -> Any:
    """A copy of `saved`, in the tensors and containers of `now` where they fit: a strategy may hold on to those."""
    if isinstance(saved, Tensor):
        if not isinstance(now, Tensor) or (now.shape, now.dtype) != (saved.shape, saved.dtype):
            return saved.detach().clone()
        now.detach().copy_(saved)
    elif isinstance(saved, np.ndarray):
        if not isinstance(now, np.ndarray) or (now.shape, now.dtype) != (saved.shape, saved.dtype):
            return saved.copy()
        now[...] = saved
    elif isinstance(saved, dict):
        now = now if isinstance(now, dict) else type(saved)()
        items = {key: refilled(now.get(key), item) for key, item in saved.items()}
        now.clear()
        now.update(items)
    elif isinstance(saved, list):
        now = now if isinstance(now, list) else []
        now[:] = [refilled(now[place] if place < len(now) else None, item) for place, item in enumerate(saved)]
    elif isinstance(saved, tuple):
        parts = refilled(list(now) if isinstance(now, tuple) else None, list(saved))
        return getattr(saved, "_make", type(saved))(parts)
    else:
        return set(saved) if isinstance(saved, set) else saved
    return now


def _train_and_validate(trainer: Trainer, progress: Progress, tasks: Sequence[TaskData], scores: "Scores") -> Point:
    model = trainer.model
    config = model.config
    epoch = len(progress.curve)
    began = time.perf_counter()
    torch.manual_seed(seed_for(config.seed, "begin", progress.position, epoch))
    model.strategy.begin_epoch(trainer.lesson, epoch, progress.phase)
    loss = trainer.epoch(epoch, trainer.fastest_step())
    trainer.write_back()
    trained = time.perf_counter()

    watched = scores.watched(model, needed=[task.name for task in tasks])
    written = {task.name: model.caption(model.head_or_latest(task.name), task.val.features) for task in watched}
    bleu_4 = {task.name: task.val.bleu_4(written[task.name]) for task in watched}
    point = Point(task=tasks[0].name, epoch=epoch + 1, loss=loss, parts=trainer.parts, Bleu_4=bleu_4, seconds={})
    if model.strategy.all_at_once:
        point["task"], point["is_joint"] = "all", True
    if RECIPES[config.recipe].picks_by_paper_bleu:
        [task] = tasks
        point["Bleu_4_paper"] = task.paper_bleu_4(task.val, written[task.name], config.recipe)
    if progress.phase:
        point["phase"] = progress.phase
    if config.select == "loss":
        point["val_loss"] = float(np.mean([validation_loss(model, task) for task in tasks]))
    point["seconds"] = {"train": trained - began, "validate": time.perf_counter() - trained}
    return point


@torch.no_grad()
def validation_loss(model: Model, task: TaskData) -> float:
    head = model.head(task.name)
    weights = model.view(head)
    tokens = model.tokens_of(task.val)
    examples = model.examples(head, tokens, task.val.features)
    total = 0.0
    slots = 0
    size = min(256, math.ceil(model.decoder.slots_at_once / int(tokens.lengths.mean() + 1)))
    for captions in examples.shuffled(size, rng=np.random.default_rng(0)):
        batch = examples.batch(captions)
        if model.decoder.has_own_tokens:  # it never learns to write <unk>, so the task's unseen pieces are left out
            batch = batch._replace(targets=batch.targets.masked_fill(batch.targets == UNKNOWN, PAD))
        count = int(batch.real.sum())
        total += count * float(word_loss(model.decoder.logits(weights, batch), batch))
        slots += count
    return total / slots


def _end_on_best(trainer: Trainer, progress: Progress, tasks: Sequence[TaskData]) -> None:
    """The strategy's last hook may change the shared weights or the lesson's, and either change is kept."""
    model, lesson = trainer.model, trainer.lesson
    if model.config.select == "bleu" and progress.best_merit < 1e-3:
        name = progress.curve[0]["task"]
        say(f"warning: validation BLEU-4 of {name} stayed at 0, so the epoch kept is arbitrary; try --select loss")
    progress.restore_best(trainer)
    trainer.write_back()
    torch.manual_seed(seed_for(model.config.seed, "end", progress.position))
    before = {name: w.detach().clone() for name, w in lesson.weights.items()}
    model.strategy.end(lesson, model.weights)
    shared = model.decoder.cut(model.weights, lesson.picks)  # these stand wherever the lesson's did not change
    merged = {name: torch.where(w == before[name], shared[name], w) for name, w in lesson.weights.items()}
    model.weights = model.decoder.paste(model.weights, merged, lesson.picks)
    for head, task in zip(model.heads[progress.position :], tasks, strict=True):
        model.close_task(head, task)


def log_line(point: Point, epochs: int) -> str:
    losses = dict(point["parts"])
    rest = point["loss"] - sum(losses.values())  # what a strategy added to the loss without logging it
    if abs(rest) > 0.01 * abs(point["loss"]):
        losses["other terms" if losses else "loss"] = rest
    listed = ", ".join(f"{name} {value:.3f}" for name, value in losses.items())
    seconds = sum(point["seconds"].values())
    where = f"{point['task']} {point['epoch']}/{epochs}"
    return f"{where}: {listed}, validation BLEU-4 {current_task_bleu(point):.3f}, {seconds:.1f} s"


class Scores:
    """The loop tells this what has happened, and it keeps the scores in memory. A subclass may store them too."""

    def __init__(self, tasks: Sequence[TaskData]) -> None:
        self.tasks = tasks
        self.curves: list[Point] = []
        self.rows: list[dict[str, Any]] = []  # after each task: "val" and "test", by task and then by metric

    def task_begins(self, model: Model) -> Progress:
        return Progress(position=len(model.heads))

    def head_added(self, model: Model) -> None:
        """Before the task's first step."""

    def watched(self, model: Model, needed: Collection[str]) -> Sequence[TaskData]:
        """The tasks to score, with those that are `needed` among them. The paper scores all at every point."""
        return self.tasks

    def epoch_ended(self, progress: Progress) -> None:
        """Its point is the last of `progress.curve`."""

    def task_ended(self, model: Model, progress: Progress) -> None:
        self.curves += progress.curve
        self.add_row(model, after=progress.curve[0]["task"], best_epoch=progress.best_epoch + 1)

    def add_row(self, model: Model, after: str, best_epoch: int | None = None) -> None:
        row: dict[str, Any] = {"after": after, "best_epoch": best_epoch, "val": {}, "test": {}}
        for task in self.watched(model, needed=model.learned):
            for name, part in (("test", task.test), ("val", task.val)):
                captions = self.captions(model, model.head_or_latest(task.name), part)
                row[name][task.name] = task.scores(part, captions, model.config.recipe)
        self.rows.append(row)

    def captions(self, model: Model, head: Head, part: Part) -> list[str]:
        return model.caption(head, part.features, model.config.beam)

    def matrix(self, part: str, metric: str, names: Sequence[str] = ()) -> list[list[float | None]]:
        """[after task i][on task j]; None where task j was not scored."""
        names = names or [task.name for task in self.tasks]
        return [[row[part].get(name, {}).get(metric) for name in names] for row in self.rows]
