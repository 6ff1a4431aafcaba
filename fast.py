"""What makes the decoders fast: the fused time loop, batches without padding, and the device with its precision.

The time loop is one autograd node. Only what depends on the previous step is done inside it. The inputs' share of the
gates arrives ready, and each weight's gradient is one large product after the loop.
"""

import math
import os
import platform
import re
import shutil
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from base import UserError, say, usable_cores, ways_out
from config import Config
from data import END, PAD, START, Tokens

aten = torch.ops.aten
_NONE = torch.zeros(0, dtype=torch.long)


def cell(from_input: Tensor, from_state: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One step of the LSTM, from W x + b and U h, each (captions, gates·hidden). With one gate it is the plain RNN.

    Returns h, c and the activated gates, and may overwrite `from_state`. `cell_backward` is its derivative.
    """
    n = c.shape[1]
    if from_state.shape[1] == n:
        h = from_state.add_(from_input).sigmoid_()  # SCN poster, eq. 9
        return h, c, h
    if c.is_cuda:  # the lines below as one kernel, the one behind nn.LSTMCell
        return aten._thnn_fused_lstm_cell(from_input, from_state, c)
    gates = from_state.add_(from_input)  # W x + b + U h
    i, f, g, o = gates.split(n, 1)
    g.mul_(2)  # tanh x = 2σ(2x) − 1, so one pass activates all four gates
    gates.sigmoid_()  # i, f, o = σ(·)
    g.mul_(2).sub_(1)  # g = tanh(·)
    c = (f * c).addcmul_(i, g)  # c = f ⊙ c + i ⊙ g
    h = c.tanh().mul_(o)  # h = o ⊙ tanh c
    return h, c, gates


def cell_backward(dh: Tensor, dc: Tensor, before: Tensor, c: Tensor, gates: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the gates' inputs and of the previous cell state, `before`."""
    n = c.shape[1]
    if gates.shape[1] == n:
        return aten.sigmoid_backward(dh, gates), dc
    if c.is_cuda:
        return aten._thnn_fused_lstm_cell_backward_impl(dh, dc, before, c, gates, False)[:2]
    i, f, g, o = gates.split(n, 1)
    squashed = c.tanh()
    dc = aten.tanh_backward(dh * o, squashed).add_(dc)
    d_gates = torch.empty_like(gates)
    di, df, dg, do = d_gates.split(n, 1)
    aten.sigmoid_backward(dc * g, i, grad_input=di)
    aten.sigmoid_backward(dc * before, f, grad_input=df)
    aten.tanh_backward(dc * i, g, grad_input=dg)
    aten.sigmoid_backward(dh * squashed, o, grad_input=do)
    return d_gates, dc.mul_(f)


def per_gate(x: Tensor, weight: Tensor) -> Tensor:
    """(rows, gates·a) times (gates, a, b), each gate by its own matrix: (rows, gates·b)."""
    return torch.bmm(by_gate(x, len(weight)), weight).transpose(0, 1).flatten(1)


def by_gate(x: Tensor, gates: int) -> Tensor:
    return x.unflatten(1, (gates, -1)).transpose(0, 1)  # (gates, rows, a)


class Plain:
    """The state's share of the gates, U h, and its gradients."""

    def __init__(self, u: Tensor) -> None:
        self.u = u  # (gates·hidden, hidden)

    def forward(self, h: Tensor) -> Tensor:
        return h @ self.u.T

    def backward(self, d_gates: Tensor, dh: Tensor) -> None:
        """Add to `dh`. Called once per `forward`, in reverse order."""
        dh.addmm_(d_gates, self.u)

    def gradients(self, d_gates: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        """Of the constructor's arguments, from all steps at once."""
        return (padded(d_gates).T @ padded(h),)


class Factored(Plain):
    """U_a (U_b s ⊙ U_c h), SCN poster eq. 8-9. `tagged` is U_b s."""

    def __init__(self, u_c: Tensor, tagged: Tensor, u_a: Tensor) -> None:
        super().__init__(u_c)  # (gates·factors, hidden)
        self.tagged, self.u_a = tagged, u_a  # (rows, gates·factors), (gates, hidden, factors)
        self.projected: list[Tensor] = []
        self.mixed: list[Tensor] = []
        self.d_projected: list[Tensor] = []
        self.d_tagged: Tensor

    def forward(self, h: Tensor) -> Tensor:
        self.projected.append(super().forward(h))
        self.mixed.append(self.projected[-1] * self.tagged[: len(h)])
        return per_gate(self.mixed[-1], self.u_a.mT)

    def backward(self, d_gates: Tensor, dh: Tensor) -> None:
        if not self.d_projected:
            self.d_tagged = torch.zeros_like(self.tagged, dtype=torch.promote_types(dh.dtype, torch.float32))
        d_mixed = per_gate(d_gates, self.u_a)
        self.d_tagged[: len(dh)].addcmul_(d_mixed, self.projected[-1 - len(self.d_projected)])
        self.d_projected.insert(0, d_mixed.mul_(self.tagged[: len(dh)]))
        super().backward(self.d_projected[0], dh)

    def gradients(self, d_gates: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        gates = len(self.u_a)
        d_u_a = by_gate(padded(d_gates), gates).mT @ by_gate(padded(torch.cat(self.mixed)), gates)
        d_projected = torch.cat(self.d_projected)
        self.d_projected = []  # ready for another backward pass
        return *super().gradients(d_projected, h), self.d_tagged.to(h.dtype), d_u_a


class Recurrence(torch.autograd.Function):
    """(slots, gates·hidden) inputs to (slots, hidden) outputs, from a zero state. Slots are as in `Batch`."""

    @staticmethod
    def forward(ctx: Any, from_input: Tensor, sizes: Sequence[int], kind: type[Plain], *weights: Tensor) -> Tensor:
        ctx.recurrent_map = kind(*weights)
        ctx.sizes = sizes
        ctx.weights = weights
        hs: list[Tensor] = []
        cs = [from_input.new_zeros(sizes[0], weights[0].shape[1])]
        ctx.gates = []
        for now in from_input.split(list(sizes)):
            from_state = ctx.recurrent_map.forward(hs[-1][: len(now)]) if hs else torch.zeros_like(now)
            h, c, gates = cell(now, from_state, cs[-1][: len(now)])
            hs.append(h)
            cs.append(c)
            ctx.gates.append(gates)
        ctx.hs, ctx.cs = hs, cs
        return torch.cat(hs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UserError("the decoders have no second derivatives; call backward or grad without create_graph")
        sizes = ctx.sizes
        cs = ctx.cs
        dhs = d_outputs[0].clone(memory_format=torch.contiguous_format).split(list(sizes))
        dc = torch.zeros_like(cs[-1])
        steps = []
        for t, n in reversed(list(enumerate(sizes))):
            if len(dc) < n:
                dc = pad(dc, (0, 0, 0, n - len(dc)))
            d_step, dc = cell_backward(dhs[t], dc, cs[t][:n], cs[t + 1], ctx.gates[t])
            steps.append(d_step)
            if t:
                ctx.recurrent_map.backward(d_step, dhs[t - 1][:n])
        d_gates = torch.cat(steps[::-1])
        if not any(ctx.needs_input_grad[3:]):  # a teacher's weights
            return d_gates, *[None] * len(ctx.needs_input_grad[1:])
        if len(sizes) == 1:  # a caption with no words: no step has read a state
            return d_gates, None, None, *map(torch.zeros_like, ctx.weights)
        previous = torch.cat([h[:n] for h, n in zip(ctx.hs, sizes[1:], strict=False)])
        return d_gates, None, None, *ctx.recurrent_map.gradients(d_gates[sizes[0] :], previous)


def padded(x: Tensor) -> Tensor:
    """Zero rows up to a multiple of 32 where oneDNN multiplies: it builds a kernel for each new shape, in 5 ms."""
    return pad(x, (0, 0, 0, -len(x) % 32)) if x.dtype == torch.bfloat16 and not x.is_cuda else x


# Batches, laid out time step by time step with no padding.


def batch_size(config: Config, captions: int) -> int:
    """Under --batch 0 a small task gets small batches: with a few steps an epoch, it stops before it has learned."""
    return config.batch or min(64, math.ceil(captions / 25))


class Batch(NamedTuple):
    """Captions are sorted longest first. A *slot* is one caption at one time step.

    Step t has the first `sizes[t]` captions, and the slots of all steps follow one another.
    """

    source: int  # which of a lesson's sets of examples it comes from
    sizes: tuple[int, ...]
    progress: Tensor  # () from 0 at an epoch's first step to 1 at its last, or only, step
    features: Tensor  # (captions, feature width), or (captions, rows, feature width) for a decoder that reads rows
    tags: Tensor  # (captions, tags)
    rows: Tensor  # (slots,) each slot's caption
    inputs: Tensor  # (slots,) the word read
    targets: Tensor  # (slots,) the word to predict; PAD in a slot that only fills a fixed shape
    times: Tensor = _NONE  # (slots,) each slot's time step
    captions: Tensor = _NONE  # (captions,) their numbers in their `Examples`, to look up what a strategy stored
    images: Tensor = _NONE  # (captions,) the numbers of their images there

    @property
    def real(self) -> Tensor:
        """(slots,) False where a slot only fills a fixed shape."""
        return self.targets != PAD

    def mean(self, losses: Tensor) -> Tensor:
        """The mean per token of a loss per slot."""
        real = self.real
        return (losses.float() * real).sum() / real.sum()


class Shape(NamedTuple):
    source: int
    sizes: tuple[int, ...]


class Examples:
    """One task's captions, with its images' features and tags on the device."""

    def __init__(
        self, tokens: Tokens, vocabulary: Sequence[str], features: Tensor, tags: Tensor, hardware: "Hardware"
    ) -> None:
        self.features, self.tags, self.hardware = features, tags, hardware
        self.mean: Tensor | None = None  # taken off the features of each batch; `Source` sets it under --centre
        self.source = 0  # their place in a lesson's sources, which `Lesson` sets
        self.images = tokens.images
        self.steps = tokens.lengths + 1  # the words, then END
        ends = np.cumsum(tokens.lengths + 2)
        self.starts = ends - tokens.lengths - 2
        self.stream = np.full(ends[-1], -1, np.int32)  # START words END START words END ...
        self.stream[self.starts], self.stream[ends - 1] = START, END
        self.stream[self.stream < 0] = tokens.encoded(vocabulary)

    def __len__(self) -> int:
        return len(self.steps)

    def shuffled(self, size: int, rng: np.random.Generator) -> list[np.ndarray]:
        """An epoch's batches. They mix lengths, so that every token weighs about the same."""
        return np.split(rng.permutation(len(self)), range(size, len(self), size))

    def sizes(self, steps: np.ndarray) -> np.ndarray:
        """Slots per time step. Only where each new shape has a price are they rounded up."""
        if self.hardware.device.type != "cpu":  # a graph per shape
            even_length = steps[0] + steps[0] % 2
            return np.full(even_length, len(steps))
        exact = (steps > np.arange(steps[0])[:, None]).sum(1)
        if self.hardware.dtype == torch.bfloat16:  # oneDNN builds and keeps a kernel per shape
            multiple = max(4, len(steps) // 8)
            return np.minimum(exact + -exact % multiple, len(steps))
        return exact

    def pack(self, captions: np.ndarray, step: int = 0, last: int = 1) -> tuple[Shape, Tensor]:
        """A batch's shape, and all its indices as one tensor, so that it takes one copy to the device.

        `step` is the batch's place in its epoch, and `last` that of the epoch's last batch. The captions "a red bus"
        and "dogs" are laid out like this, time step after time step:

            time     0              1              2       3
            sizes    2              2              1       1
            rows     0      1       0      1       0       0
            inputs   START  START   a      dogs    red     bus
            targets  a      dogs    red    END     bus     END

        The tensor is [step, last | each caption's image | rows | inputs | targets | time | the captions' numbers].
        """
        captions = captions[np.argsort(-self.steps[captions], kind="stable")]  # longest first
        steps = self.steps[captions]
        sizes = self.sizes(steps)
        time, rows = np.nonzero(np.arange(len(captions)) < sizes[:, None])  # (slots,) each
        real = time < steps[rows]  # the other slots only fill a rounded shape
        place = np.where(real, self.starts[captions][rows] + time, 0)  # in the stream
        inputs = np.where(real, self.stream[place], PAD)
        targets = np.where(real, self.stream[place + 1], PAD)
        data = np.concatenate([[step, last], self.images[captions], rows, inputs, targets, time, captions])
        return Shape(self.source, tuple(sizes.tolist())), self.hardware.put(data)

    def unpack(self, shape: Shape, data: Tensor) -> Batch:
        count = shape.sizes[0]
        slots = sum(shape.sizes)
        pieces = data.split([1, 1, count, slots, slots, slots, slots, count])
        step, last, images, rows, inputs, targets, times, captions = pieces
        features = self.features[images].contiguous()
        if self.mean is not None:
            features = features - self.mean
        tags = self.tags.index_select(0, images)
        progress = torch.where(last > 0, step / last, 1)[0]
        features, tags = features.to(self.hardware.dtype), tags.to(self.hardware.dtype)
        return Batch(*shape, progress, features, tags, rows, inputs, targets, times, captions, images)

    def batch(self, captions: np.ndarray) -> Batch:
        return self.unpack(*self.pack(captions))


# The device and the precision, and the one thing that only a GPU needs: replaying captured steps.

_OTHER_BUILD = "install the build that https://pytorch.org/get-started/locally/ gives for it, or give --device cpu"
_THREAD_SETTINGS = {"OMP_NUM_THREADS", "MKL_NUM_THREADS"}
_TINY = 200_000  # weights; the toy model has 90,000 and `small` about a million


class Hardware(NamedTuple):
    device: torch.device
    dtype: torch.dtype

    def put(self, array: np.ndarray) -> Tensor:
        """Copy to the device without waiting for it."""
        tensor = torch.from_numpy(array)
        return tensor if self.device.type == "cpu" else tensor.pin_memory().to(self.device, non_blocking=True)

    def describe(self) -> dict[str, Any]:
        if self.device.type == "cuda":
            name = torch.cuda.get_device_name(self.device)
        else:
            name = f"{processor()}, {torch.get_num_threads()} thread(s)"
        return {
            "device": name,
            "precision": "bf16" if self.dtype == torch.bfloat16 else "fp32",
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "numpy": np.__version__,
        }


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.machine())


def has_bf16(device: torch.device) -> bool:
    """Whether there are instructions for it. Emulated, bf16 is far slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def unused_gpu() -> str:
    """Why torch cannot use an NVIDIA GPU that this machine has; empty if that is not so."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or torch.cuda.is_available() or not shutil.which("nvidia-smi"):
        return ""
    built_for = f"CUDA {torch.version.cuda}, which may need a newer driver" if torch.version.cuda else "the CPU alone"
    return f"torch cannot use this machine's GPU, as it is built for {built_for}; {_OTHER_BUILD}"


@cache
def _settle(device: str) -> None:
    """Once in a process."""
    if not _THREAD_SETTINGS & os.environ.keys() and usable_cores() < (os.cpu_count() or 1):
        torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))  # torch does not see a container's quota
    if device == "auto" and (why := unused_gpu()):
        say(f"warning: {why}")


@contextmanager
def threads_for(weights: int) -> Iterator[None]:
    """A tiny model trains on one thread: more gain nothing, and on a busy machine they wait for one another."""
    threads = torch.get_num_threads()
    if weights >= _TINY or _THREAD_SETTINGS & os.environ.keys():
        yield
        return
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def choose(device: str = "auto", precision: str = "auto") -> Hardware:
    Config(device=device, precision=precision)  # refuses a misspelt one
    # Closed masks make denormal numbers, which a CPU handles slowly. Worker threads take this setting
    # from the thread that starts them, so it comes before any other work.
    torch.set_flush_denormal(True)
    _settle(device)
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError(f"--device cuda: {unused_gpu() or 'torch sees no GPU here; use --device cpu'}")
    place = torch.device("cpu")
    if device != "cpu" and torch.cuda.is_available():
        worker = int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID") or 0)
        place = torch.device("cuda", worker % torch.cuda.device_count())
        built = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
        if built and torch.cuda.get_device_capability(place) < divmod(min(built), 10):
            name = torch.cuda.get_device_name(place)
            raise UserError(f"this torch has no code for a GPU as old as the {name}; {_OTHER_BUILD}")
        torch.cuda.set_device(place)
    if precision == "bf16" and not has_bf16(place):
        raise UserError(f"this {place.type} has no instructions for the precision bf16; use fp32 or auto")
    return Hardware(place, torch.bfloat16 if precision != "fp32" and has_bf16(place) else torch.float32)


@cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class CaptureFailed(UserError):
    """torch's allocator and generator may still be recording then, so the process must start no further run."""


class Replayed:
    """Calls `work(shape, data)`; on a GPU, through one CUDA graph per shape.

    A step is hundreds of kernels of a few microseconds, so launching them one by one from Python takes
    far longer than running them. `work` may depend only on `shape` and on tensors that stay in place.
    """

    def __init__(self, work: Callable[[Any, Tensor], Tensor], largest: Sequence[tuple[Hashable, Tensor]] = ()) -> None:
        self.work = work
        self.largest = largest  # captured first. The others then fit into their memory, where each would add its own
        self.pool: Any = None
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def __call__(self, shape: Hashable, data: Tensor) -> Tensor:
        if not data.is_cuda or os.environ.get("RATT_NO_GRAPHS"):
            return self.work(shape, data)
        if shape not in self.graphs:
            main, side = torch.cuda.current_stream(), side_stream(data.device)
            side.wait_stream(main)
            with torch.cuda.stream(side):
                if self.pool is None:  # the first call makes Adam's state and the libraries' workspaces
                    torch.cuda.empty_cache()  # what earlier tasks' graphs held
                    self.pool = torch.cuda.graph_pool_handle()
                    result = self.work(shape, data)
                    self.graphs = {one: self._captured(one, its) for one, its in self.largest}
                    main.wait_stream(side)
                    return result
                self.graphs[shape] = self._captured(shape, data.clone())
            main.wait_stream(side)
        graph, held, result = self.graphs[shape]
        held.copy_(data)
        graph.replay()
        return result.clone()

    def _captured(self, shape: Hashable, held: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self.pool)
        try:
            try:
                result = self.work(shape, held)
            finally:
                graph.capture_end()
        except Exception as error:
            cause = error.__context__ or error
            how = "set RATT_NO_GRAPHS=1, or `graphs = False` in your own strategy"
            if "out of memory" in str(cause):
                how = ways_out("lower --jobs", "lower --batch", "set RATT_NO_GRAPHS=1")
            raise CaptureFailed(f"a step could not be recorded as a CUDA graph ({cause}); {how}") from error
        return graph, held, result
