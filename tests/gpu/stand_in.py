"""A stand-in for a GPU: tensors that compute on the CPU, and keep the rules of a device.

- An operation may not mix them with CPU tensors.
- While a step is recorded, nothing may wait for the device.
- A replay repeats the recorded operations on the same memory, runs no Python, and may not read freed memory.

It knows nothing of kernels, streams or speed. It leans on private parts of torch, and `install` cannot be undone.
"""

import sys
import weakref
from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import fast

aten = torch.ops.aten
NAME = "standin"
WAITS = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "_unique2", "equal", "allclose", "masked_select"}


class Fault(RuntimeError):
    """What a real GPU would refuse, or get wrong in silence."""


class Memory:
    """Stands for one allocation, and lives as long as some tensor on the device uses it."""

    in_use = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, values):
        return cls.in_use.setdefault(values.untyped_storage().data_ptr(), cls())


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cuda = True

    @staticmethod
    def __new__(cls, values):
        layout = dict(strides=values.stride(), storage_offset=values.storage_offset(), dtype=values.dtype)
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, **layout, device=torch.device(NAME, 0))
        tensor.held, tensor.memory = values, Memory.of(values)
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), options=None):
        return compute(operation, args, options or {})

    def _set_data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.held, self.memory = other.held, other.memory

    data = property(torch.Tensor.detach, _set_data)

    def tolist(self):
        return self.cpu().tolist()

    def __reduce_ex__(self, protocol):
        return self.held.clone().__reduce_ex__(protocol)

    def __format__(self, form):
        return format(self.item(), form)

    def __repr__(self):
        return f"OnDevice({self.held})"


# The two kernels that only a GPU has, in plain form.


def lstm_step(gates, c):
    i, f, g, o = gates.chunk(4, 1)
    c = f * c + i * g
    return o * c.tanh(), c


def fused_cell(from_input, from_state, c):
    i, f, g, o = (from_input.float() + from_state.float()).chunk(4, 1)
    gates = torch.cat([i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()], 1)
    return tuple(x.to(c.dtype) for x in (*lstm_step(gates, c.float()), gates))


def fused_cell_backward(dh, dc, before, c, gates, has_bias):
    i, f, g, o = gates.float().chunk(4, 1)
    squashed = c.float().tanh()
    dc = dc + dh * o * (1 - squashed**2)
    slopes = [dc * g * i * (1 - i), dc * before * f * (1 - f), dc * i * (1 - g**2), dh * squashed * o * (1 - o)]
    return torch.cat(slopes, 1).to(dh.dtype), (dc * f).to(dh.dtype), None


KERNELS = {
    aten._thnn_fused_lstm_cell.default: fused_cell,
    aten._thnn_fused_lstm_cell_backward_impl.default: fused_cell_backward,
}


def compute(operation, args, options):
    tensors = [x for x in tree_leaves((args, options)) if isinstance(x, torch.Tensor)]
    on_device = [x for x in tensors if isinstance(x, OnDevice)]
    target = options.get("device")
    stays = bool(on_device) if target is None else torch.device(target).type == NAME
    if not on_device and not stays:
        return operation(*args, **options)
    check(operation, args, tensors, stays)

    kernel = KERNELS.get(operation, operation)
    on_cpu = options if target is None else options | {"device": torch.device("cpu")}
    call = tree_map_only(OnDevice, lambda x: x.held, (args, on_cpu))
    if Graph.recording and operation._schema.is_mutable:
        Graph.recording.before += [(x.held, x.held.clone()) for x in on_device if 0 not in x.held.stride()]
    result = kernel(*call[0], **call[1])
    changed = {id(getattr(x, "held", x)): x for x in tensors} if operation._schema.is_mutable else {}

    def placed(values):
        if id(values) in changed:
            return changed[id(values)]
        return OnDevice(values) if stays else values

    placed_result = tree_map_only(torch.Tensor, placed, result)
    if Graph.recording:
        Graph.recording.add(kernel, call, result, on_device, placed_result)
    return placed_result


def check(operation, args, tensors, stays):
    name = operation._schema.name.removeprefix("aten::")
    from_cpu = [x for x in tensors if not isinstance(x, OnDevice) and x.dim()]  # a single number may come from there
    is_indexing = name in ("index", "index_put", "index_put_", "_index_put_impl_") and isinstance(args[0], OnDevice)
    may_mix = is_indexing or name in ("copy_", "_has_compatible_shallow_copy_type")
    if from_cpu and any(isinstance(x, OnDevice) for x in tensors) and not may_mix:
        raise Fault(f"{name} has tensors on two devices")
    by_mask = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
    if Graph.recording and (name in WAITS or by_mask or from_cpu or not stays):
        raise Fault(f"{name} waits for the device while a step is recorded")


class Everything(TorchDispatchMode):
    """Also sees the operations that make a tensor on the device from none."""

    def __torch_dispatch__(self, operation, types, args=(), options=None):
        return compute(operation, args, options or {})


class Graph:
    """For `torch.cuda.CUDAGraph`. Recording has to compute here, so its end undoes all that it changed."""

    recording = None
    replays = 0

    def __init__(self):
        self.calls = []
        self.own = set()  # the memory that its operations made, which a graph keeps
        self.read = []  # other memory, which it does not
        self.before = []  # each tensor that was written to, with its values

    def capture_begin(self, pool):
        Graph.recording = self
        self.random = torch.get_rng_state()

    def capture_end(self):
        Graph.recording = None
        torch.set_rng_state(self.random)
        with torch.no_grad(), _disable_current_modes():
            while self.before:
                tensor, values = self.before.pop()
                tensor.data.copy_(values)

    def add(self, kernel, call, result, inputs, outputs):
        given = {x.memory for x in inputs}
        self.read += [weakref.ref(memory) for memory in given - self.own]
        self.own |= {x.memory for x in tree_leaves(outputs) if isinstance(x, OnDevice)} - given
        if not getattr(kernel, "is_view", False):
            self.calls.append((kernel, call, result))

    def replay(self):
        if any(memory() is None for memory in self.read):
            raise Fault("a replay reads freed memory")
        Graph.replays += 1
        with torch.no_grad(), _disable_current_modes():
            for kernel, (args, options), result in self.calls:
                for then, now in zip(tree_leaves(result), tree_leaves(kernel(*args, **options)), strict=True):
                    if isinstance(then, torch.Tensor) and then.data_ptr() != now.data_ptr():
                        then.copy_(now)


class Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass


def install():
    """From here on, within `Everything()`, all that does not ask for the CPU gets the stand-in."""
    _setup_privateuseone_for_python_backend(NAME)
    device = torch.device(NAME, 0)
    backend = getattr(torch, NAME)
    backend.manual_seed_all = lambda seed: None
    backend._is_in_bad_fork = lambda: False
    backend.get_amp_supported_dtype = lambda: [torch.bfloat16]
    backend.library = torch.library.Library("_", "IMPL")  # under autocast, operations keep their inputs' types
    backend.library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)

    torch.cuda.Stream = torch.cuda.current_stream = Stream
    torch.cuda.stream = nullcontext
    torch.cuda.CUDAGraph = Graph
    torch.cuda.graph_pool_handle = object
    torch.Tensor.pin_memory = lambda tensor: tensor
    load = torch.load

    def load_to(file, place="cpu", **options):
        return tree_map(lambda x: x.to(place) if isinstance(x, torch.Tensor) else x, load(file, "cpu", **options))

    torch.load = load_to
    choose = fast.choose

    def choose_stand_in(name="auto", precision="auto"):
        on_cpu = choose("cpu", precision)
        return on_cpu if name == "cpu" else on_cpu._replace(device=device)

    fast.has_bf16 = lambda device: True
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("choose") is choose:
            module.choose = choose_stand_in
