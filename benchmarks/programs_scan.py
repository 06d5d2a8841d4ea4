"""The programs of `programs.py` over torch's own `scan`, step for step, for Inductor to compile.

torch's `while_loop` gives wrong gradients, so the two `while` programs run as a `scan` of `trips`
steps, the exact count, which a real user could not know.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._higher_order_ops.scan import scan as torch_scan
from torch.utils._pytree import tree_map

from programs import gated_norm as gated_norm


def scan(step, init, xs, tracked: Tensor):
    """torch 2.11 drops the gradient of a carry that starts with none, so each is tied to
    `tracked`. It also refuses a step whose results alias anything."""
    zero = tracked.flatten()[0] * 0
    return torch_scan(
        lambda *args: tree_map(torch.clone, step(*args)), tree_map(lambda x: x + zero, init), xs
    )


def lstm(xs: Tensor, wx: Tensor, wh: Tensor, bias: Tensor) -> Tensor:
    def step(state, x):
        h, c = state
        i, f, g, o = (x @ wx + h @ wh + bias).chunk(4, dim=-1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return (h, c), h

    zeros = xs.new_zeros(xs.shape[1], wh.shape[0])
    return scan(step, (zeros, zeros), xs, wh)[1]


def norm_gru(xs: Tensor, wx: Tensor, wh: Tensor, gain: Tensor) -> Tensor:
    def step(h, x):
        xr, xz, xn = (x @ wx).chunk(3, dim=-1)
        hr, hz, hn = F.layer_norm(h @ wh + 0.1, gain.shape, gain).chunk(3, dim=-1)
        z = (xz + hz).sigmoid()
        h = z * h + (1 - z) * (xn + (xr + hr).sigmoid() * hn).tanh()
        return h, h

    return scan(step, xs.new_zeros(xs.shape[1], wh.shape[0]), xs, wh)[1]


def spiking(currents: Tensor, decay: Tensor) -> Tensor:
    def step(v, current):
        v = decay.sigmoid() * v + current
        soft = (4 * (v - 1)).sigmoid()
        spike = (v > 1).to(v.dtype) + (soft - soft.detach())
        return v - spike.detach(), spike

    return scan(step, torch.zeros_like(currents[0]), currents, decay)[1]


def selective_scan(us: Tensor, dts: Tensor, a: Tensor, bs: Tensor, cs: Tensor) -> Tensor:
    def step(h, inputs):
        u, dt, b, c = inputs
        dt = F.softplus(dt)[..., None]
        h = torch.exp(-dt * a.exp()) * h + dt * u[..., None] * b[:, None, :]
        return h, (h * c[:, None, :]).sum(-1)

    return scan(step, us.new_zeros(us.shape[1], *a.shape), (us, dts, bs, cs), a)[1]


def crf(emissions: Tensor, transitions: Tensor) -> Tensor:
    def step(alpha, emission):
        alpha = torch.logsumexp(alpha[:, :, None] + transitions, dim=1) + emission
        return alpha, alpha.new_zeros(())

    return scan(step, emissions[0], emissions[1:], transitions)[0].logsumexp(1)


def token_rnn(tokens: Tensor, table: Tensor, wh: Tensor) -> Tensor:
    def step(h, token):
        return torch.tanh(F.embedding(token, table) + h @ wh), h.new_zeros(())

    return scan(step, table.new_zeros(tokens.shape[1], wh.shape[0]), tokens, wh)[0]


def adaptive_ode(x: Tensor, v: Tensor, mu: Tensor, t_end: Tensor, *, trips: int) -> Tensor:
    def step(state, zero):
        x, v, dt = state
        dt = dt.detach() + dt * zero  # torch 2.11 fails on a step's unused argument
        a1 = mu * (1 - x * x) * v - x
        x1, v1 = x + dt * v, v + dt * a1
        a2 = mu * (1 - x1 * x1) * v1 - x1
        error = (dt * (a2 - a1)).abs().max().detach() / 1e-2
        x = torch.where(error <= 1, x + dt / 2 * (v + v1), x)
        v = torch.where(error <= 1, v + dt / 2 * (a1 + a2), v)
        return (x, v, dt * (0.9 * error.rsqrt()).clamp(0.2, 2.0)), x.new_zeros(())

    return scan(step, (x, v, x.new_full((), 0.01)), x.new_zeros(trips), x)[0][0]


def sinkhorn(cost: Tensor, tolerance: Tensor, *, trips: int) -> Tensor:
    scores = -cost / 0.02

    def step(g, zero):
        f = -torch.logsumexp(scores + g + zero, dim=1)
        return -torch.logsumexp(scores + f[:, None], dim=0), f

    g, fs = scan(step, cost.new_zeros(cost.shape[1]), cost.new_zeros(trips), cost)
    f = fs[-1]
    return (torch.exp(scores + f[:, None] + g) * cost).sum()


def wave(speed: Tensor, source: Tensor, pulse: Tensor) -> Tensor:
    def step(state, amplitude):
        u, previous = state
        around = u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1)
        following = 2 * u - previous + speed * (around - 4 * u) + amplitude * source
        return (following, u), u.new_zeros(())

    return scan(step, (torch.zeros_like(speed), torch.zeros_like(speed)), pulse, speed)[0][0]
