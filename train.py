"""The one training loop, for every strategy and decoder."""

import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

import tagger
from batches import Shape
from captioner import Captioner, _captions_as, strategy_class
from config import Config
from corpus import Corpus, TaskData
from files import UserError, digest, say, seed_for, write_whole
from hardware import Hardware, Replayed, _threads_for, choose
from models import word_loss
from record import Record
from runs import RunFolder, _Checkpoint, _EpochState, _History, _Point, _Results
from strategies import Lesson, Source
from text import PAD


def prepare(model: Captioner, tasks: Sequence[TaskData], taggers: Sequence[dict[str, Tensor]] = ()) -> Lesson:
    """Give each task a head, and cut out the weights that they train."""
    config, strategy, earlier = model.config, model.strategy, list(model.heads)
    known = {kind: len(names) for kind, names in model.names.items()}
    sources = []
    for number, task in enumerate(tasks):
        torch.manual_seed(seed_for(config.seed, "weights", len(model.heads)))
        tags = task.train.tokens.tags(config.tags) if model.decoder.reads_tags else []
        head = model.add_head(task.name, task.vocabulary, tags)
        if config.centre != "none":
            own = config.centre == "task" or len(model.heads) == 1
            head.mean = task.train.features.mean(0, dtype=torch.float32) if own else model.heads[0].mean
        seen = tagger.detect({}, task.train.features)
        if model.decoder.reads_tags:
            labelled = [
                x for part in (task.train, task.val) for x in (part.features, tagger.labels(part.tokens, head.tags))
            ]
            head.tagger = taggers[number] if taggers else tagger.fit(*labelled)
            seen = tagger.detect(head.tagger, task.train.features)
            if config.tag_folds > 1:
                torch.manual_seed(seed_for(config.seed, "folds", len(model.heads)))
                seen = tagger.detect_unseen(config.tag_folds, *labelled)
        examples = model.decoder.examples(task.train.tokens, head.vocabulary, task.train.features, seen, model.hardware)
        sources.append(Source(head, examples, task.train.captions))
    sources += strategy.rehearsal(earlier)
    picks = {kind: torch.cat([source.head.picks[kind] for source in sources]).unique() for kind in known}
    picks["word"] = strategy.trained_words(picks["word"], known["word"])
    weights = {name: w.clone().requires_grad_() for name, w in model.decoder.cut(model.weights, picks).items()}
    lesson = Lesson(sources, earlier, picks, {kind: picks[kind] < known[kind] for kind in known}, weights)
    strategy.begin(lesson)
    return lesson


class Trainer:
    """Adam on one lesson."""

    def __init__(self, model: Captioner, lesson: Lesson) -> None:
        self.model, self.lesson = model, lesson
        own = [w for head in model.heads[len(lesson.earlier) :] for w in head.own.values() if w.requires_grad]
        self.parameters = [*lesson.weights.values(), *own]
        self.moments = [[torch.zeros_like(w) for w in self.parameters] for _ in range(2)]
        self.steps = [w.new_zeros(()) for w in self.parameters]

    def step(self, shape: Shape, data: Tensor) -> Tensor:
        strategy, lesson = self.model.strategy, self.lesson
        batch = lesson.sources[shape.source].examples.unpack(shape, data)
        loss = strategy.loss(lesson, batch)
        loss.backward()
        strategy.adjust(lesson, batch)
        if self.model.config.clip:
            torch.nn.utils.clip_grad_norm_(self.parameters, self.model.config.clip)
        self.update()
        return loss.detach()

    @torch.no_grad()
    def update(self) -> None:
        """torch's fused Adam with its usual settings, as a function: the class takes seconds to import."""
        gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in self.parameters]
        adam(
            self.parameters, gradients, self.moments[0], self.moments[1], [], self.steps, fused=True,
            lr=self.model.config.lr, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0, amsgrad=False, maximize=False,
        )  # fmt: skip
        self.model.strategy.stepped(self.lesson)
        for w in self.parameters:
            w.grad = None

    def epoch(self, number: int, step: Callable[[Shape, Tensor], Tensor]) -> float:
        """Train for an epoch without once waiting for the device; return the mean loss."""
        config, sources = self.model.config, self.lesson.sources
        seed = seed_for(config.seed, "epoch", len(self.lesson.earlier), number)
        torch.manual_seed(seed)
        rng = np.random.default_rng(seed)
        batches = [
            (i, captions)
            for i, source in enumerate(sources)
            for _ in range(source.passes)
            for captions in source.examples.shuffled(config.batch, rng)
        ]
        last = len(batches) - 1
        logged = self.model.strategy.logged
        for total in logged.values():
            total.zero_()  # in place, since recorded steps go on adding to it
        losses = torch.empty(len(batches), device=self.model.hardware.device)
        with _threads_for(sum(w.numel() for w in self.parameters)):
            for place, (i, captions) in enumerate(batches[k] for k in rng.permutation(len(batches))):
                losses[place] = step(*sources[i].examples.pack(captions, i, place, last))
        # A gradient that is not finite leaves NaN in Adam's update, even where it was masked, and NaN stays.
        if not (losses.isfinite().all() and all(w.isfinite().all() for w in self.parameters)):
            place = min((~losses.isfinite()).nonzero().flatten().tolist(), default=last)
            raise UserError(
                f"the loss or a gradient stopped being finite in task {self.lesson.head.name!r}, epoch "
                f"{number + 1}, by step {place + 1}; the last good epoch is kept; try a lower --lr or --lambda"
            )
        self.parts = {name: total.item() / len(batches) for name, total in logged.items()}
        return losses.mean().item()

    def snapshot(self) -> list[Tensor]:
        return [w.detach().clone() for w in self.parameters]

    @torch.no_grad()
    def restore(self, values: Sequence[Tensor]) -> None:
        torch._foreach_copy_(self.parameters, list(values))

    def publish(self) -> None:
        """Write the lesson's weights back into the shared ones."""
        self.model.weights = self.model.decoder.paste(self.model.weights, self.lesson.weights, self.lesson.picks)


@torch.no_grad()
def validation_loss(model: Captioner, task: TaskData) -> float:
    head = model.head(task.name)
    member = model.member(head, task.val.features)
    examples = model.decoder.examples(task.val.tokens, head.vocabulary, member.features, member.tags, model.hardware)
    total, slots = 0.0, 0
    for captions in examples.shuffled(256, np.random.default_rng(0)):
        batch = examples.batch(captions)
        count = int((batch.targets != PAD).sum())
        total += count * float(word_loss(model.decoder.logits(member.weights, batch), batch))
        slots += count
    return total / slots


def epochs_of(config: Config, position: int) -> int:
    return config.epochs if position or strategy_class(config.strategy).all_at_once else config.first_epochs


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_copied, value))
    return value.detach().clone() if isinstance(value, Tensor) else value


def _refilled(now: Any, saved: Any) -> Any:
    """`saved`, in the tensors and containers of `now` where they fit, since a strategy may hold on to those."""
    if isinstance(now, Tensor) and isinstance(saved, Tensor) and (now.shape, now.dtype) == (saved.shape, saved.dtype):
        now.detach().copy_(saved)
    elif isinstance(now, dict) and isinstance(saved, dict):
        items = {key: _refilled(now.get(key), value) for key, value in saved.items()}
        now.clear()
        now.update(items)
    elif isinstance(now, list) and isinstance(saved, list):
        now[:] = map(_refilled, now + [None] * len(saved), saved)
    else:
        return saved
    return now


def _begin(model: Captioner, tasks: Sequence[TaskData], folder: RunFolder) -> tuple[Trainer, _EpochState]:
    """A trainer at the start of the tasks or, if they were interrupted, after their last finished epoch."""
    position = len(model.heads)
    state: _EpochState = folder.load("epoch.pt", model.hardware.device) if folder.has("epoch.pt") else {}
    if state.get("position") != position:
        state = {"position": position, "curve": [], "best_merit": -math.inf}
    trainer = Trainer(model, prepare(model, tasks, state.get("taggers", ())))
    state["taggers"] = [head.tagger for head in model.heads[position:]]
    if curve := state["curve"]:
        say(f"going on after epoch {len(curve)} of {curve[0]['task']}")
        trainer.restore(state["parameters"])
        trainer.moments, trainer.steps = state["adam"]
        _refilled(model.strategy.memory, state.get("memory", model.strategy.memory))
    return trainer, state


def _close_epoch(trainer: Trainer, state: _EpochState, merit: float, record: Record) -> None:
    """Save the epoch, also as the best if it is."""
    memory = trainer.model.strategy.memory
    state |= {"parameters": trainer.snapshot(), "adam": (trainer.moments, trainer.steps), "memory": memory}
    if merit > state["best_merit"]:
        state |= {"best": state["parameters"], "best_memory": _copied(memory), "best_captions": record._decoded}
        state |= {"best_merit": merit, "best_epoch": len(state["curve"]) - 1}
    record.folder.save("epoch.pt", state)


def _end_on_best(trainer: Trainer, state: _EpochState, tasks: Sequence[TaskData], record: Record) -> None:
    model, strategy = trainer.model, trainer.model.strategy
    if model.config.select == "bleu" and state["best_merit"] < 1e-3:
        name = state["curve"][0]["task"]
        say(f"warning: validation BLEU-4 of {name} stayed at 0, so the epoch kept is arbitrary; try --select loss")
    trainer.restore(state["best"])
    trainer.publish()
    if strategy.rolls_back:
        _refilled(strategy.memory, state.get("best_memory", strategy.memory))
    torch.manual_seed(seed_for(model.config.seed, "end", state["position"]))
    before = [w.clone() for w in (*model.weights.values(), *trainer.parameters)]
    strategy.end(trainer.lesson, model.weights)
    unchanged = all(map(torch.equal, before, (*model.weights.values(), *trainer.parameters)))
    reusable = unchanged and model.config.beam == 1 and _captions_as(type(strategy))
    record._decoded = state.get("best_captions", {}) if reusable else {}
    for head, task in zip(model.heads[state["position"] :], tasks, strict=True):
        head.own = {key: value.detach() for key, value in head.own.items()}
        model.guesser.add(task.train.features)


def learn(model: Captioner, tasks: Sequence[TaskData], record: Record, on_epoch: Callable[[int, float], None]) -> None:
    """Learn some tasks together, going on from the folder's last finished epoch, and end on the best."""
    config, name = model.config, "all" if model.strategy.all_at_once else tasks[0].name
    called = time.perf_counter()
    trainer, state = _begin(model, tasks, record.folder)
    preparing = time.perf_counter() - called
    step = Replayed(trainer.step) if model.strategy.graphs else trainer.step
    epochs = epochs_of(config, state["position"])
    for epoch in range(len(state["curve"]), epochs):
        if config.patience and epoch and epoch - state["best_epoch"] > config.patience:
            break
        began = time.perf_counter()
        loss = trainer.epoch(epoch, step)
        trainer.publish()
        trained = time.perf_counter()
        point = _Point(task=name, epoch=epoch + 1, loss=loss, Bleu_4=record.validate(model), seconds={})
        bleu = float(np.mean([point["Bleu_4"][task.name] for task in tasks]))
        point["parts"] = trainer.parts
        if config.recipe == "authors":
            bleu = point["Bleu_4_paper"] = tasks[0].paper_bleu_4(tasks[0].val, record._decoded[name], "authors")
        if config.select == "loss":
            point["val_loss"] = float(np.mean([validation_loss(model, task) for task in tasks]))
        point["seconds"] = {"train": trained - began, "validate": time.perf_counter() - trained}
        state["curve"].append(point)
        _close_epoch(trainer, state, bleu if config.select == "bleu" else -point["val_loss"], record)
        seconds = time.perf_counter() - began
        losses = ", ".join(f"{part} {value:.3f}" for part, value in (trainer.parts or {"loss": loss}).items())
        say(f"{name} {epoch + 1}/{epochs}: {losses}, validation BLEU-4 {bleu:.3f}, {seconds:.1f} s")
        on_epoch(sum(len(source.examples) for source in trainer.lesson.sources[: len(tasks)]), seconds)
    ended = time.perf_counter()
    _end_on_best(trainer, state, tasks, record)
    state["curve"][-1]["seconds"]["other"] = preparing + time.perf_counter() - ended
    record.add_task(model, name, state["curve"], state["best_epoch"] + 1)


def go_on_from(config: Config, corpus: Corpus, hardware: Hardware) -> tuple[Captioner, _History]:
    """The model and record of the run that --from names, checked against the new data."""
    earlier = RunFolder(config.from_)
    earlier.results()
    saved: _Checkpoint = earlier.load("checkpoint.pt", hardware.device)
    if saved["others"]:
        raise UserError(f"{earlier.path} is an ensemble; go on from its members instead")
    model = Captioner.from_saved(saved["model"], hardware, config)
    model._check_features(earlier.path, corpus.width, corpus.encoder, corpus._encoder_checksum)
    if {task.name for task in corpus.tasks} <= {head.name for head in model.heads}:
        raise UserError(f"{earlier.path} has learned all of these tasks already; a new task needs a new name")
    return model, saved["record"]


def _inherit(history: _History, config: Config, folder: RunFolder) -> None:
    """Take over the earlier run's captions, and note what a report must know of that run."""
    for file in Path(config.from_).glob("captions/*/*.json"):
        write_whole(folder.path / file.relative_to(config.from_), file.read_bytes())
    begun = RunFolder(config.from_).read("run.json")
    earlier = Config.from_saved(begun["config"])
    history["lineage"] = digest(history.get("lineage", ""), earlier._experiment(), begun["data"].get("features"))
    for row in history["rows"]:
        row.setdefault("decoding", [earlier.beam, earlier.max_words])
    if (earlier.beam, earlier.max_words) != (config.beam, config.max_words):
        say(f"warning: {config.from_} has another --beam or --max-words, so its tasks' forgetting will be left out")


def _warn_if_brief(config: Config, tasks: Sequence[TaskData]) -> None:
    """Adam moves a weight by about lr a step, and a decoder that has moved less than 0.4 writes one caption for all."""
    task = min(tasks, key=lambda task: len(task.train.tokens.lengths))
    steps = config.epochs * math.ceil(len(task.train.tokens.lengths) / config.batch)
    if steps * config.lr < 0.4 and config.preset not in ("few", "toy"):
        say(f"warning: task {task.name!r} gets {steps} steps, too few for --preset {config.preset}; try --preset few")


def run(
    config: Config,
    out: str | Path | None = None,
    corpus: Corpus | None = None,
    on_epoch: Callable[[int, float], None] = lambda captions, seconds: None,
) -> _Results:
    """Train, or go on training, into a run folder; return the content of its results.json."""
    folder = RunFolder(out or Path("runs", config.name()))
    asked, config = config, folder.settings_for(config)
    strategy_class(config.strategy)
    folder.check(config)
    hardware = choose(config.device, config.precision)
    corpus = corpus if corpus and asked.tokens == config.tokens else Corpus(config, hardware.device)

    identity, history = corpus.identity(), None
    model = Captioner(config, hardware, corpus.width, corpus.encoder)
    model.encoder_checksum = corpus._encoder_checksum
    if config.from_:
        model, history = go_on_from(config, corpus, hardware)
        identity["--from run"] = digest(history)

    if folder.finished:
        folder.check(config, identity)
        if folder.has("checkpoint.pt"):
            folder._intact("checkpoint.pt")
        say(f"{folder.path} is finished")
    else:
        with folder.claimed(config, identity):
            if folder.has("checkpoint.pt"):
                saved: _Checkpoint = folder.load("checkpoint.pt", hardware.device)
                model, history = Captioner.from_saved(saved["model"], hardware, config), saved["record"]
            elif history:
                _inherit(history, config, folder)
            _learn_the_rest(model, Record(folder, corpus, hardware, history), on_epoch)
    return folder.results()


def _learn_the_rest(model: Captioner, record: Record, on_epoch: Callable[[int, float], None]) -> None:
    if todo := [task for task in record.corpus.tasks if task.name not in {head.name for head in model.heads}]:
        _warn_if_brief(model.config, todo)
        for tasks in [todo] if model.strategy.all_at_once else [[task] for task in todo]:
            learn(model, tasks, record, on_epoch)
            record.folder.save("checkpoint.pt", {"model": model.saved(), "others": [], "record": record.history})
    (record.folder.path / "epoch.pt").unlink(missing_ok=True)
    record.finish(model)
