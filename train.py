"""The one training loop, for every strategy and decoder.

Read it from `learn`, which trains one task. `prepare` and `Trainer` are its parts, and `run` calls it for each task.
"""

import math
import time
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

import guarantee
import tagger
from batches import Shape
from captioner import Captioner, captions_like, strategy_class, users_code
from config import DECODERS, Config, experiment_of
from corpus import Corpus, Part, TaskData
from evaluate import SCORER
from files import UserError, digest, say, seed_for, write_whole
from hardware import Hardware, Replayed, choose, threads_for
from models import Weights, word_loss
from progress import Progress
from record import Record, own_bleu
from runs import Checkpoint, History, Point, Results, RunFolder, default_folder
from strategies import Head, Lesson, Source
from text import PAD, UNKNOWN, Tokens

_WARM_UP = 0.1
OnEpoch = Callable[[int, float], None]  # takes the number of captions in the epoch, and its seconds
Step = Callable[[Shape, Tensor], Tensor]


def learn(model: Captioner, tasks: Sequence[TaskData], record: Record, on_epoch: OnEpoch) -> None:
    """Learn a task (under joint training, all at once), from the folder's last finished epoch on."""
    began = time.perf_counter()
    progress = Progress(record.folder, model)
    trainer = Trainer(model, prepare(model, tasks, progress.taggers))
    progress.resume(trainer)
    phases = model.strategy.phase_epochs(trainer.lesson, epochs_of(model.config, progress.position))
    trainer.epochs = sum(phases)
    preparing = time.perf_counter() - began

    for phase in range(progress.phase, len(phases)):
        if phase > progress.phase:
            progress.begin_phase(trainer, phase)
        step = Replayed(trainer.step) if model.strategy.graphs and model.decoder.graphs else trainer.step
        while progress.goes_on(phases[phase]):
            point = _train_and_validate(trainer, step, progress, tasks, record)
            progress.add(trainer, point, merit(point, model.config), record.decoded)
            say(_log_line(point, trainer.epochs))
            record.add_epoch(progress.curve)
            on_epoch(sum(len(task.train.tokens.lengths) for task in tasks), sum(point["seconds"].values()))

    began = time.perf_counter()
    _end_on_best(trainer, progress, tasks, record)
    progress.curve[-1]["seconds"]["other"] = preparing + time.perf_counter() - began
    record.add_task(model, progress.best["task"], progress.curve, progress.best["epoch"])


def merit(point: Point, config: Config) -> float:
    """A task ends on the epoch where this is highest. It comes from that task's validation data alone.

    `Progress.add` keeps the best epoch so far, and `_end_on_best` restores it.
    """
    return -point["val_loss"] if config.select == "loss" else own_bleu(point)


def epochs_of(config: Config, position: int) -> int:
    return config.epochs if position or strategy_class(config.strategy).all_at_once else config.first_epochs


def prepare(model: Captioner, tasks: Sequence[TaskData], taggers: Sequence[Weights] = ()) -> Lesson:
    """Give each task a head, and cut out the weights that they train."""
    strategy = model.strategy
    earlier = list(model.heads)
    known = {kind: len(names) for kind, names in model.names.items()}
    sources = [_new_source(model, task, taggers[number] if taggers else {}) for number, task in enumerate(tasks)]
    sources += strategy.rehearsal(earlier)
    picks = {kind: torch.cat([source.head.picks[kind] for source in sources]).unique() for kind in known}
    picks["word"] = strategy.trained_words(picks["word"], known["word"])
    old = {kind: picks[kind] < known[kind] for kind in known}
    weights = {name: w.clone().requires_grad_() for name, w in model.decoder.cut(model.weights, picks).items()}
    lesson = Lesson(sources, earlier, picks, old, weights)
    strategy.begin(lesson)
    return lesson


def _new_source(model: Captioner, task: TaskData, fitted: Weights) -> Source:
    """Add a task's head to the model. `fitted` is its tagger, if an interrupted run had one."""
    config = model.config
    train = task.train
    torch.manual_seed(seed_for(config.seed, "weights", len(model.heads)))
    tags = train.tokens.tags(config.tags) if model.decoder.reads_tags else []
    tokens = _tokens_of(model, train)
    vocabulary = tokens.vocabulary(min_count=1) if model.decoder.has_own_tokens else task.vocabulary
    head = model.add_head(task.name, vocabulary, tags)
    if config.centre == "first" and len(model.heads) > 1:
        head.mean = model.heads[0].mean
    elif config.centre != "none":
        head.mean = train.features.mean(0, dtype=torch.float32)
    seen = _fit_tagger(model, head, task, fitted) if model.decoder.reads_tags else tagger.detect({}, train.features)
    examples = model.decoder.examples(tokens, head.vocabulary, train.features, seen, model.hardware)
    return Source(head, examples, train.captions)


def _tokens_of(model: Captioner, part: Part) -> Tokens:
    return model.decoder.tokens(part.captions) if model.decoder.has_own_tokens else part.tokens


def _fit_tagger(model: Captioner, head: Head, task: TaskData, fitted: Weights) -> Tensor:
    """Give the head its tagger; return the training images' tags."""
    train, val = task.train, task.val
    train_labels = tagger.labels(train.tokens, head.tags)
    val_labels = tagger.labels(val.tokens, head.tags)
    labelled = train.features, train_labels, val.features, val_labels
    head.tagger = fitted or tagger.fit(*labelled)
    if model.config.tag_folds == 1:
        return tagger.detect(head.tagger, train.features)
    torch.manual_seed(seed_for(model.config.seed, "folds", len(model.heads)))
    return tagger.detect_unseen(model.config.tag_folds, *labelled)


def warm_up_and_decay(done: float) -> float:
    """The learning rate's factor once a share of a task is done: up to 1 in the first tenth, and then down to 0."""
    return max(0.0, min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP)))


class Trainer:
    """Adam on one lesson."""

    def __init__(self, model: Captioner, lesson: Lesson) -> None:
        self.model, self.lesson = model, lesson
        own = [w for head in model.heads[len(lesson.earlier) :] for w in head.own.values() if w.requires_grad]
        self.parameters = [*lesson.weights.values(), *own]
        self.moments = [[torch.zeros_like(w) for w in self.parameters] for _ in ("first", "second")]
        self.steps = [w.new_zeros(()) for w in self.parameters]
        self.epochs = epochs_of(model.config, len(lesson.earlier))  # the length of --schedule
        self.lr = self.parameters[0].new_tensor(model.config.lr)  # a tensor, so that recorded steps see it change
        model.strategy.logged_parts.clear()  # of the task before
        self.parts: dict[str, float] = {}  # of the last epoch's mean loss, as the strategy logged them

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
        logged = self.model.strategy.logged_parts
        for total in logged.values():
            total.zero_()  # in place, since recorded steps go on adding to it
        losses = torch.empty(len(batches), device=self.model.hardware.device)
        with threads_for(sum(w.numel() for w in self.parameters)):
            for place, (source, captions) in enumerate(batches):
                if self.model.config.schedule == "decay":
                    done = (number + (place + 0.5) / len(batches)) / self.epochs
                    self.lr.fill_(self.model.config.lr * warm_up_and_decay(done))
                examples = self.lesson.sources[source].examples
                losses[place] = step(*examples.pack(captions, source, step=place, last=len(batches) - 1))
        self._check_finite(losses, number)
        self.parts = {name: total.item() / len(batches) for name, total in logged.items()}
        return losses.mean().item()

    def _batches(self, rng: np.random.Generator) -> list[tuple[int, np.ndarray]]:
        """Each batch's source and captions, with the sources interleaved."""
        batches = [
            (number, captions)
            for number, source in enumerate(self.lesson.sources)
            for _ in range(source.passes)
            for captions in source.examples.shuffled(self.model.config.batch, rng)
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

    def publish(self) -> None:
        """Write the lesson's weights back into the shared ones."""
        self.model.weights = self.model.decoder.paste(self.model.weights, self.lesson.weights, self.lesson.picks)


def _train_and_validate(
    trainer: Trainer, step: Step, progress: Progress, tasks: Sequence[TaskData], record: Record
) -> Point:
    model = trainer.model
    config = trainer.model.config
    epoch = len(progress.curve)
    began = time.perf_counter()
    torch.manual_seed(seed_for(config.seed, "begin", progress.position, epoch))
    model.strategy.begin_epoch(trainer.lesson, epoch, progress.phase)
    loss = trainer.epoch(epoch, step)
    trainer.publish()
    trained = time.perf_counter()
    name = "all" if model.strategy.all_at_once else tasks[0].name
    point = Point(task=name, epoch=epoch + 1, loss=loss, parts=trainer.parts, Bleu_4=record.validate(model), seconds={})
    if progress.phase:
        point["phase"] = progress.phase
    if config.recipe == "authors":
        point["Bleu_4_paper"] = tasks[0].paper_bleu_4(tasks[0].val, record.decoded[name], config.recipe)
    if config.select == "loss":
        point["val_loss"] = float(np.mean([validation_loss(model, task) for task in tasks]))
    point["seconds"] = {"train": trained - began, "validate": time.perf_counter() - trained}
    return point


@torch.no_grad()
def validation_loss(model: Captioner, task: TaskData) -> float:
    head = model.head(task.name)
    member = model.member(head, task.val.features)
    tokens = _tokens_of(model, task.val)
    examples = model.decoder.examples(tokens, head.vocabulary, member.features, member.tags, model.hardware)
    total = 0.0
    slots = 0
    for captions in examples.shuffled(size=256, rng=np.random.default_rng(0)):
        batch = examples.batch(captions)
        if model.decoder.has_own_tokens:  # it never learns to write <unk>, so the task's unseen pieces are left out
            batch = batch._replace(targets=batch.targets.masked_fill(batch.targets == UNKNOWN, PAD))
        count = int(batch.real.sum())
        total += count * float(word_loss(model.decoder.logits(member.weights, batch), batch))
        slots += count
    return total / slots


def _log_line(point: Point, epochs: int) -> str:
    losses = dict(point["parts"])
    rest = point["loss"] - sum(losses.values())  # what a strategy added to the loss without logging it
    if abs(rest) > 0.01 * abs(point["loss"]):
        losses["other terms" if losses else "loss"] = rest
    listed = ", ".join(f"{name} {value:.3f}" for name, value in losses.items())
    seconds = sum(point["seconds"].values())
    where = f"{point['task']} {point['epoch']}/{epochs}"
    return f"{where}: {listed}, validation BLEU-4 {own_bleu(point):.3f}, {seconds:.1f} s"


def _call_end(trainer: Trainer) -> None:
    """The strategy's last hook. It may change the shared weights or the lesson's, and either change is kept."""
    model = trainer.model
    lesson = trainer.lesson
    before = {name: w.detach().clone() for name, w in lesson.weights.items()}
    model.strategy.end(lesson, model.weights)
    shared = model.decoder.cut(model.weights, lesson.picks)  # these stand wherever the lesson's did not change
    merged = {name: torch.where(w == before[name], shared[name], w) for name, w in lesson.weights.items()}
    model.weights = model.decoder.paste(model.weights, merged, lesson.picks)


def _end_on_best(trainer: Trainer, progress: Progress, tasks: Sequence[TaskData], record: Record) -> None:
    model = trainer.model
    strategy = trainer.model.strategy
    if model.config.select == "bleu" and own_bleu(progress.best) < 1e-3:
        name = progress.best["task"]
        say(f"warning: validation BLEU-4 of {name} stayed at 0, so the epoch kept is arbitrary; try --select loss")
    progress.restore_best(trainer)
    trainer.publish()

    torch.manual_seed(seed_for(model.config.seed, "end", progress.position))
    before = [w.clone() for w in (*model.weights.values(), *trainer.parameters)]
    _call_end(trainer)
    unchanged = all(map(torch.equal, before, (*model.weights.values(), *trainer.parameters)))
    # The best epoch's validation captions need no second decoding, unless something can have changed them.
    reusable = unchanged and model.config.beam == 1 and captions_like(type(strategy))
    record.decoded = progress.best_captions if reusable else {}

    for head, task in zip(model.heads[progress.position :], tasks, strict=True):
        head.own = {key: value.detach() for key, value in head.own.items()}
        model.guesser.add(task.train.features)


def run(
    config: Config,
    out: str | Path | None = None,
    corpus: Corpus | None = None,
    on_epoch: OnEpoch = lambda captions, seconds: None,
    listener: Callable[[dict[str, Any]], object] | None = None,
    fresh: bool = False,
) -> Results:
    """Train, or go on training, into a run folder; return the content of its results.json.

    After each epoch, `on_epoch` is told its pace and `listener` is given its row of curves.csv.
    `fresh` first sets aside a run that the folder holds.
    """
    folder = RunFolder(out or default_folder(config, Path("runs")))
    code = users_code(config)
    if fresh:
        folder.set_aside(config)
    asked = config
    config = folder.settings_for(asked)
    folder.check(config, code=code)
    hardware = choose(config.device, config.precision)
    if corpus is None or config.tokens != asked.tokens:
        corpus = Corpus(config, hardware.device)

    identity = corpus.identity()
    history: History | None = None
    if config.from_:
        model, history = go_on_from(config, corpus, hardware)
        identity["--from run"] = digest(history)
    else:
        model = Captioner(config, hardware, corpus.width, corpus.encoder)
        model.encoder_checksum = corpus.encoder_checksum

    if folder.finished:
        folder.check(config, identity)
        if folder.has("checkpoint.pt"):
            folder.intact("checkpoint.pt")
        say(f"{folder.path} is finished")
        return folder.results()
    with folder.claimed(config, identity, code):
        if folder.has("checkpoint.pt"):
            saved: Checkpoint = folder.load("checkpoint.pt", hardware.device)
            model = Captioner.from_saved(saved["model"], hardware, config)
            history = saved["record"]
        elif history:
            _inherit(history, config, folder)
        record = Record(folder, corpus, hardware, history)
        record.listener = listener
        if record.history.get("scorer") != SCORER:
            record.rescore()
        _learn_the_rest(model, record, on_epoch)
    return folder.results()


def _learn_the_rest(model: Captioner, record: Record, on_epoch: OnEpoch) -> None:
    learned = {head.name for head in model.heads}
    if todo := [task for task in record.corpus.tasks if task.name not in learned]:
        _warn_of_schedule(model.config, todo)
        _warn_of_long_captions(model.config, todo)
        lessons = [todo] if model.strategy.all_at_once else [[task] for task in todo]
        for tasks in lessons:
            promised = guarantee.old_logits(model, len(model.heads)) if model.strategy.forgets_nothing else []
            learn(model, tasks, record, on_epoch)
            guarantee.check_unchanged(model, promised)
            record.folder.save("checkpoint.pt", {"model": model.saved(), "others": [], "record": record.history})
    (record.folder.path / "epoch.pt").unlink(missing_ok=True)
    record.finish(model)


def _warn_of_schedule(config: Config, tasks: Sequence[TaskData]) -> None:
    smallest = min(tasks, key=lambda task: len(task.train.tokens.lengths))
    steps = config.epochs * math.ceil(len(smallest.train.tokens.lengths) / config.batch)
    # Adam moves a weight by about lr a step, and a decoder that has moved less than 0.4 writes one caption for all.
    if steps * config.lr < 0.4 and config.preset not in ("few", "toy") and config.decoder in DECODERS:
        name = smallest.name
        say(f"warning: task {name!r} gets {steps} steps, too few for --preset {config.preset}; try --preset few")
    if (config.recipe, config.strategy) == ("authors", "ewc") and config.preset not in ("paper", "lite"):
        say("warning: the authors' F grows with the steps in an epoch, so their λ suits only --preset paper and lite")


def _warn_of_long_captions(config: Config, tasks: Sequence[TaskData]) -> None:
    for task in tasks:
        lengths = task.train.tokens.lengths
        if (share := np.mean(lengths > config.max_words)) > 0.02:  # COCO and Flickr30k have fewer at the paper's limits
            say(
                f"warning: {share:.0%} of the captions of task {task.name!r} are longer than the {config.max_words} "
                f"words at which decoding stops, which lowers the scores; --max-words {lengths.max()} fits them all"
            )


def go_on_from(config: Config, corpus: Corpus, hardware: Hardware) -> tuple[Captioner, History]:
    """The model and record of the run that --from names, checked against the new data."""
    earlier = RunFolder(config.from_)
    earlier.results()  # refuses an unfinished run
    saved: Checkpoint = earlier.load("checkpoint.pt", hardware.device)
    if saved["others"]:
        raise UserError(f"{earlier.path} is an ensemble; go on from its members instead")
    model = Captioner.from_saved(saved["model"], hardware, config)
    model.check_features(earlier.path, corpus.width, corpus.encoder, corpus.encoder_checksum)
    learned = [head.name for head in model.heads]
    new = [task.name for task in corpus.tasks if task.name not in learned]
    if not new:
        raise UserError(
            f"{earlier.path} has learned all of these tasks already, and a task takes no more photos later; "
            "give the new rows a new task name, or train on the whole table again without --from"
        )
    for name, old in product(new, learned):
        if name.casefold() == old.casefold():
            say(
                f"warning: task {name!r} will be learned as a new one beside {old!r}; if they are one, spell them alike"
            )
    return model, saved["record"]


def _inherit(history: History, config: Config, folder: RunFolder) -> None:
    """Take over the earlier run's captions, and note what a report must know of that run."""
    for file in Path(config.from_).glob("captions/*/*.json"):
        write_whole(folder.path / file.relative_to(config.from_), file.read_bytes())
    begun = RunFolder(config.from_).read("run.json")
    earlier = Config.from_saved(begun["config"])
    history["lineage"] = digest(history.get("lineage", ""), experiment_of(earlier), begun["data"].get("features"))
    for row in history["rows"]:
        row.setdefault("decoding", [earlier.beam, earlier.max_words])
    if (earlier.beam, earlier.max_words) != (config.beam, config.max_words):
        say(f"warning: {config.from_} has another --beam or --max-words, so its tasks' forgetting will be left out")
