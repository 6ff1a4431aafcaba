"""The time loop of every decoder, fused into one autograd node.

Only what depends on the previous step is done inside the loop. The inputs' share of the gates arrives
ready, and each weight's gradient is one large product after the loop. Gates are in torch's order: input,
forget, candidate, output. A cell with one gate is the plain RNN.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ratt_captioning.errors import UserError

aten = torch.ops.aten


def padded(x: Tensor) -> Tensor:
    """Zero rows up to a multiple of 32 where oneDNN multiplies: it builds a kernel for each new shape, in 5 ms."""
    return pad(x, (0, 0, 0, -len(x) % 32)) if x.dtype == torch.bfloat16 and not x.is_cuda else x


def cell(from_input: Tensor, from_state: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One step. Returns h, c and the activated gates; may overwrite `from_state`."""
    n = c.shape[1]
    if from_state.shape[1] == n:
        h = from_state.add_(from_input).sigmoid_()  # SCN poster, eq. 9
        return h, c, h
    if c.is_cuda:  # the lines below as one kernel, the one behind nn.LSTMCell
        return aten._thnn_fused_lstm_cell(from_input, from_state, c)
    gates = from_state.add_(from_input)
    i, f, g, o = gates.split(n, 1)
    gates[:, 2 * n : 3 * n].mul_(2)  # tanh x = 2σ(2x) − 1, so one pass activates all four gates
    gates.sigmoid_()
    g.mul_(2).sub_(1)
    c = (f * c).addcmul_(i, g)
    return c.tanh().mul_(o), c, gates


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
