"""Recurrent cells for the cooperative kernel. Each takes `xs` and `w`, and uses what it needs."""

import torch

from tritongrad.driver.compiled import CompiledFunction
from tritongrad.options import Options
from tritongrad.tuning import Tuning

EVERY_WIDTH = Tuning(gpu_min_cooperative_bytes=0)  # narrow cells get the plan, as wide ones do


def compile(fn, tuning=EVERY_WIDTH, **options):
    usual = {"target": "triton", "fullgraph": True, "mode": "reduce-overhead"}
    return CompiledFunction(fn, Options(**usual | options), tuning)


def arguments(steps, rows, width, dtype=torch.float32):
    xs, w = torch.randn(steps, rows, width), torch.randn(width, 4 * width) / width**0.5
    return [x.to(dtype).requires_grad_() for x in (xs, w)]


def rnn(xs, w):
    h, w = xs[0].cos(), w[:, : len(w)]
    for x in xs:
        h = torch.tanh(x + h @ w)
    return h


def lstm(xs, w):
    h, c, hs = torch.zeros_like(xs[0]), xs[0].sin(), []
    for x in xs:
        i, f, g, o = (h @ w + x.repeat(1, 4)).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        hs.append(h)
    return torch.stack(hs), c


def reversed_gru(xs, w):
    """It has three gates, a mask for each row, and a state that is no row's or unit's."""
    h, w, scale = xs[0].cos(), w[:, : 3 * len(w)], xs.new_ones(())
    for t in range(len(xs) - 1, -1, -1):
        r, z, n = (h @ w).view(len(h), 3, -1).unbind(1)
        new = torch.lerp((xs[t] + r.sigmoid() * n).tanh(), h, z.sigmoid())
        h, scale = torch.where(xs[t, :, :1].detach() > -0.5, scale * new, h), scale * 0.9
    return h, scale


def reset_first_gru(xs, w):
    """One matmul needs the result of two others, so there are two grid barriers."""
    h, (wr, wz, wn, _) = xs[0].cos(), w.chunk(4, 1)
    for x in xs:
        r, z = (x + h @ wr).sigmoid(), (h @ wz).sigmoid()
        h = z * h + (1 - z) * (x + (r * h) @ wn).tanh()
    return h


def projected(xs, w):
    """It has two widths."""
    h, up, down = xs[0].cos(), *w.chunk(2, 1)
    for x in xs:
        h = x + (h @ up).tanh() @ down.T
    return h


def columns(xs, w):
    """Its weights are on the left."""
    h, w = xs[0].T.cos(), w[:, : len(w)]
    for x in xs:
        h = torch.tanh(x.T + w @ h)
    return h


def vector(xs, w):
    """It has no batch."""
    h, w, hs = xs[0, 0].cos(), w[:, : len(w)], []
    for x in xs[:, 0]:
        h = torch.tanh(x + w @ h)
        hs.append(h)
    return torch.stack(hs)


def joined(xs, w):
    """It multiplies its input and its state at once, and their widths have no common factor."""
    h, w = xs[0].cos(), w.T[: len(w) + 3]
    for x in xs:
        h = torch.tanh(torch.cat([x[:, :3], h], 1) @ w)
    return h


def scored(xs, w):
    """It sums over its units, but no later iteration reads that."""
    h, w, scores = xs[0].cos(), w[:, : len(w)], []
    for x in xs:
        h = torch.tanh(x + h @ w)
        scores.append((h * x).sum(1))
    return torch.stack(scores)
