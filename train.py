"""The one training loop, for every strategy, decoder and recipe.

`learn_tasks` calls `learn` for each task. `prepare`, `Trainer` and `Progress` are the parts of that.
"""

import math
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from config import Config
from models import word_loss
from ratt_captioning.captioning import guarantee
from ratt_captioning.captioning.captioner import Captioner, stand_in_for, strategy_class
from ratt_captioning.captioning.strategy_memory import refilled, stored
from ratt_captioning.errors import UserError, say
from ratt_captioning.fast.batches import Shape, batch_size
from ratt_captioning.fast.decoder import Weights
from ratt_captioning.files import seed_for
from ratt_captioning.hardware import Replayed, threads_for
from ratt_captioning.hooks import Lesson, Strategy
from ratt_captioning.storage.folder import RunFolder
from ratt_captioning.storage.layouts import EpochState, Point
from ratt_captioning.text import PAD, UNKNOWN
from ratt_captioning.training import advice
from ratt_captioning.training.corpus import TaskData
from ratt_captioning.training.scorecard import Scorecard, current_task_bleu, log_line
from ratt_captioning.training.sources import new_source, tokens_of

_WARM_UP = 0.1
OnEpoch = Callable[[int, float], None]  # takes the number of captions in the epoch, and its seconds
Step = Callable[[Shape, Tensor], Tensor]


def learn_tasks(model: Captioner, card: Scorecard, on_epoch: OnEpoch) -> None:
    """Learn the tasks that the model lacks, one after another, and save it after each."""
    learned = {head.name for head in model.heads}
    if todo := [task for task in card.corpus.tasks if task.name not in learned]:
        advice.warn_of_schedule(model.config, todo)
        advice.warn_of_long_captions(model.config, todo)
        lessons = [todo] if model.strategy.all_at_once else [[task] for task in todo]
        for tasks in lessons:
            promised = guarantee.old_logits(model, len(model.heads)) if model.strategy.forgets_nothing else []
            learn(model, tasks, card, on_epoch)
            guarantee.check_unchanged(model, promised)
            advice.warn_if_starved(model)
            card.folder.save("checkpoint.pt", {"model": model.saved(), "others": [], "record": card.history})
    (card.folder.path / "epoch.pt").unlink(missing_ok=True)
    card.finish([model])


def learn(model: Captioner, tasks: Sequence[TaskData], card: Scorecard, on_epoch: OnEpoch) -> None:
    """Learn a task (under joint training, all at once), from the folder's last finished epoch on."""
    began = time.perf_counter()
    progress = Progress(card.folder, model)
    trainer = Trainer(model, prepare(model, tasks, progress.taggers))
    progress.resume(trainer)
    phases = model.strategy.phase_epochs(trainer.lesson, epochs_of(model.config, progress.position))
    trainer.epochs = sum(phases)
    preparing = time.perf_counter() - began

    for phase in range(progress.phase, len(phases)):
        if phase > progress.phase:
            progress.begin_phase(trainer, phase)
        while progress.goes_on(phases[phase]):
            point = _train_and_validate(trainer, progress, tasks, card)
            progress.add(trainer, point, merit(point, model.config), card.decoded)
            say(log_line(point, trainer.epochs))
            card.add_epoch(progress.curve)
            on_epoch(sum(len(task.train.tokens.lengths) for task in tasks), sum(point["seconds"].values()))

    began = time.perf_counter()
    del trainer.recorded  # which frees the graphs' memory now, and not when Python next collects cycles
    _end_on_best(trainer, progress, tasks, card)
    progress.curve[-1]["seconds"]["other"] = preparing + time.perf_counter() - began
    card.add_task(model, progress.best["task"], progress.curve, progress.best["epoch"])


def merit(point: Point, config: Config) -> float:
    """A task ends on the epoch where this is highest. It comes from that task's validation data alone.

    `Progress.add` keeps the best epoch so far, and `_end_on_best` restores it.
    """
    return -point["val_loss"] if config.select == "loss" else current_task_bleu(point)


def epochs_of(config: Config, position: int) -> int:
    return config.epochs if position or strategy_class(config.strategy).all_at_once else config.first_epochs


def prepare(model: Captioner, tasks: Sequence[TaskData], taggers: Sequence[Weights] = ()) -> Lesson:
    """Give each task a head, and cut out the weights that they train."""
    strategy = model.strategy
    earlier = list(model.heads)
    known = {kind: len(names) for kind, names in model.names.items()}
    sources = [new_source(model, task, taggers[number] if taggers else {}) for number, task in enumerate(tasks)]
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

    def __init__(self, model: Captioner, lesson: Lesson) -> None:
        self.model, self.lesson = model, lesson
        per_task = [w for head in model.heads[len(lesson.earlier) :] for w in head.own.values() if w.requires_grad]
        self.parameters = [*lesson.weights.values(), *per_task]
        self.moments = [[torch.zeros_like(w) for w in self.parameters] for _ in ("first", "second")]
        self.steps = [w.new_zeros(()) for w in self.parameters]
        self.epochs = epochs_of(model.config, len(lesson.earlier))  # the length of --schedule
        self.lr = self.parameters[0].new_tensor(model.config.lr)  # a tensor, so that recorded steps see it change
        model.strategy.logged_parts.clear()  # of the task before
        self.parts: dict[str, float] = {}  # of the last epoch's mean loss, as the strategy logged them
        self.recorded = Replayed(self.step)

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
            self.recorded = Replayed(self.step)
        return self.recorded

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
        size = batch_size(self.model.config, sum(len(s.examples) for s in self.lesson.sources if s.passes))
        batches = [
            (number, captions)
            for number, source in enumerate(self.lesson.sources)
            for _ in range(source.passes)
            for captions in source.examples.shuffled(size, rng)
        ]
        return [batches[place] for place in rng.permutation(len(batches))]

    def _check_finite(self, losses: Tensor, epoch: int) -> None:
        """A gradient that is not finite leaves NaN in Adam's update, even where it was masked, and NaN stays."""
        if losses.isfinite().all() and all(w.isfinite().all() for w in self.parameters):
            return
        bad_steps = (~losses.isfinite()).nonzero().flatten().tolist()
        step = min(bad_steps, default=len(losses) - 1)
        raise UserError(
            f"the loss or a gradient stopped being finite in task {self.lesson.head.name!r}, epoch {epoch + 1}, "
            f"by step {step + 1}; the last good epoch is kept; try a lower --lr or --lambda"
        )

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


class Progress:
    """A task's epochs so far, and the best of them. It is the content of epoch.pt, from which a stopped run goes on."""

    def __init__(self, folder: RunFolder, model: Captioner) -> None:
        self.folder, self.model = folder, model
        self.position = len(model.heads)
        self.state: EpochState = {
            "position": self.position,
            "phase": 0,
            "curve": [],
            "taggers": [],
            "best_merit": -math.inf,
        }
        if folder.has("epoch.pt"):
            saved: EpochState = folder.load("epoch.pt", model.hardware.device)
            if saved["position"] == self.position:  # otherwise it is left over from the task before
                self.state = saved
        self.curve = self.state["curve"]

    @property
    def taggers(self) -> list[Weights]:
        """Those that an interrupted task had fitted."""
        return self.state["taggers"]

    @property
    def phase(self) -> int:
        return self.state["phase"]

    @property
    def best(self) -> Point:
        return self.curve[self.state["best_epoch"]]

    @property
    def best_captions(self) -> dict[str, list[str]]:
        return self.state["best_captions"]

    def goes_on(self, epochs: int) -> bool:
        """Whether the phase has epochs left, and patience for them."""
        done = sum(point.get("phase", 0) == self.phase for point in self.curve)
        patience = self.model.config.patience
        stalled = patience and done and len(self.curve) - self.best["epoch"] >= patience
        return done < epochs and not stalled

    def begin_phase(self, trainer: Trainer, phase: int) -> None:
        """Start from the best epoch of the phase before, with a new Adam. None of its epochs can be chosen any more."""
        self.restore_best(trainer)
        trainer.reset_adam()
        self.state["phase"] = phase
        self.state["best_merit"] = -math.inf

    def resume(self, trainer: Trainer) -> None:
        """Bring a new trainer to the end of the last saved epoch, if there is one."""
        if not self.curve:
            return
        say(f"going on after epoch {len(self.curve)} of {self.curve[0]['task']}")
        trainer.restore(self.state["parameters"])
        trainer.moments, trainer.steps = self.state["adam"]
        if self.state["memory"] is not None:
            refilled(self.model.strategy.memory, self.state["memory"])

    def add(self, trainer: Trainer, point: Point, merit: float, captions: dict[str, list[str]]) -> None:
        """Save a finished epoch. If its merit is the highest so far, it becomes the epoch that the task will end on."""
        state = self.state
        self.curve.append(point)
        state["taggers"] = [head.tagger for head in self.model.heads[self.position :]]
        state["parameters"] = trainer.snapshot()
        state["adam"] = (trainer.moments, trainer.steps)
        state["memory"] = stored(self.model.strategy.memory)
        if merit > state["best_merit"]:
            state["best_merit"] = merit
            state["best_epoch"] = len(self.curve) - 1
            state["best"] = state["parameters"]
            state["best_memory"] = state["memory"]
            state["best_captions"] = captions
        self.folder.save("epoch.pt", state)

    def restore_best(self, trainer: Trainer) -> None:
        strategy = self.model.strategy
        trainer.restore(self.state["best"])
        if strategy.rolls_back and self.state["best_memory"] is not None:
            refilled(strategy.memory, self.state["best_memory"])


def _train_and_validate(trainer: Trainer, progress: Progress, tasks: Sequence[TaskData], card: Scorecard) -> Point:
    model = trainer.model
    config = trainer.model.config
    epoch = len(progress.curve)
    began = time.perf_counter()
    torch.manual_seed(seed_for(config.seed, "begin", progress.position, epoch))
    model.strategy.begin_epoch(trainer.lesson, epoch, progress.phase)
    loss = trainer.epoch(epoch, trainer.fastest_step())
    trainer.write_back()
    trained = time.perf_counter()
    name = "all" if model.strategy.all_at_once else tasks[0].name
    point = Point(task=name, epoch=epoch + 1, loss=loss, parts=trainer.parts, Bleu_4={}, seconds={})
    card.validate_into(point, model, tasks)
    if progress.phase:
        point["phase"] = progress.phase
    if config.select == "loss":
        point["val_loss"] = float(np.mean([validation_loss(model, task) for task in tasks]))
    point["seconds"] = {"train": trained - began, "validate": time.perf_counter() - trained}
    return point


@torch.no_grad()
def validation_loss(model: Captioner, task: TaskData) -> float:
    head = model.head(task.name)
    weights = model.view(head)
    tokens = tokens_of(model, task.val)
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


def _call_end(trainer: Trainer) -> None:
    """The strategy's last hook. It may change the shared weights or the lesson's, and either change is kept."""
    model = trainer.model
    lesson = trainer.lesson
    before = {name: w.detach().clone() for name, w in lesson.weights.items()}
    model.strategy.end(lesson, model.weights)
    shared = model.decoder.cut(model.weights, lesson.picks)  # these stand wherever the lesson's did not change
    merged = {name: torch.where(w == before[name], shared[name], w) for name, w in lesson.weights.items()}
    model.weights = model.decoder.paste(model.weights, merged, lesson.picks)


def _end_on_best(trainer: Trainer, progress: Progress, tasks: Sequence[TaskData], card: Scorecard) -> None:
    model = trainer.model
    strategy = trainer.model.strategy
    if model.config.select == "bleu" and current_task_bleu(progress.best) < 1e-3:
        name = progress.best["task"]
        say(f"warning: validation BLEU-4 of {name} stayed at 0, so the epoch kept is arbitrary; try --select loss")
    progress.restore_best(trainer)
    trainer.write_back()

    torch.manual_seed(seed_for(model.config.seed, "end", progress.position))
    before = [w.clone() for w in (*model.weights.values(), *trainer.parameters)]
    _call_end(trainer)
    unchanged = all(map(torch.equal, before, (*model.weights.values(), *trainer.parameters)))
    is_greedy = model.config.beam == 1 and not model.config.neighbours
    # The best epoch's validation captions need no second decoding, unless something can have changed them.
    reusable = unchanged and is_greedy and stand_in_for(type(strategy))
    card.decoded = progress.best_captions if reusable else {}

    for head, task in zip(model.heads[progress.position :], tasks, strict=True):
        model.close_task(head, task.train.features, task.train.captions, task.val.features, task.val.captions)
