"""Loops of the kinds that users write."""

import math

import torch
import torch.nn.functional as F

from support.targets import rand
from tritongrad import cond, scan, while_loop


def gated(xs, decay, gain):
    def step(h, x):
        gate = torch.sigmoid(x * gain + h)
        h = gate * h * decay + (1 - gate) * torch.tanh(x)
        return h, h

    return scan(step, torch.zeros_like(xs[0]), xs)[1]


def lstm(xs, wx, wh, bias):
    def step(state, x):
        h, c = state
        i, f, g, o = (x @ wx + h @ wh + bias).chunk(4, dim=-1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return (h, c), h

    zeros = xs.new_zeros(xs.shape[1], wh.shape[0])
    return scan(step, (zeros, zeros), xs)[1]


def norm_gru(xs, wx, wh, gain):
    def step(h, x):
        xr, xz, xn = (x @ wx).chunk(3, dim=-1)
        hr, hz, hn = F.layer_norm(h @ wh + 0.1, gain.shape, gain).chunk(3, dim=-1)
        z = (xz + hz).sigmoid()
        h = z * h + (1 - z) * (xn + (xr + hr).sigmoid() * hn).tanh()
        return h, h

    return scan(step, xs.new_zeros(xs.shape[1], wh.shape[0]), xs)[1]


def joined_rnn(xs, w, skip):
    """A cell on `cat([x, h])`, under a branch that the whole batch takes."""

    def step(h, inputs):
        x, skipped = inputs
        return cond(skipped, lambda: h, lambda: F.linear(torch.cat([x, h], 1), w).tanh()), None

    return scan(step, xs.new_zeros(xs.shape[1], w.shape[0]), (xs, skip))[0]


def token_rnn(tokens, table, wh):
    def step(h, token):
        return torch.tanh(F.embedding(token, table) + h @ wh), None

    return scan(step, table.new_zeros(tokens.shape[1], wh.shape[0]), tokens)[0]


def crf(emissions, transitions):
    def step(alpha, emission):
        return torch.logsumexp(alpha[:, :, None] + transitions, dim=1) + emission, None

    return scan(step, emissions[0], emissions[1:])[0].logsumexp(1)


def selective_scan(us, a, bs):
    def step(h, inputs):
        u, b = inputs
        h = torch.exp(-F.softplus(u)[..., None] * a.exp()) * h + u[..., None] * b[:, None, :]
        return h, (h * b[:, None, :]).sum(-1)

    return scan(step, us.new_zeros(us.shape[1], *a.shape), (us, bs))[1]


def newton(a, steps):
    return while_loop(
        lambda i, x: i < steps, lambda i, x: (i + 1, (x + a * a / x) / 2), (0, a * a + 1)
    )[1]


def adaptive_ode(x, v, mu, t_end):
    def body(x, v, t, dt):
        a1 = mu * (1 - x * x) * v - x
        x1, v1 = x + dt * v, v + dt * a1
        a2 = mu * (1 - x1 * x1) * v1 - x1
        error = (dt * (a2 - a1)).abs().max().detach() / 1e-2
        accept = lambda: (x + dt / 2 * (v + v1), v + dt / 2 * (a1 + a2), t + dt)  # noqa: E731
        return *cond(error <= 1, accept, lambda: (x, v, t)), dt * (0.9 * error.rsqrt()).clamp(
            0.2, 2
        )

    start = x, v, x.new_zeros(()), x.new_full((), 0.01)
    return while_loop(lambda x, v, t, dt: t < t_end, body, start)[0]


def sinkhorn(cost, tolerance):
    scores = -cost.abs()

    def body(previous, g, change):
        f = -torch.logsumexp(scores + g, dim=1) - math.log(cost.shape[0])
        g = -torch.logsumexp(scores + f[:, None], dim=0) - math.log(cost.shape[1])
        return f, g, (f - previous).abs().max().detach()

    start = cost.new_zeros(cost.shape[0]), cost.new_zeros(cost.shape[1]), cost.new_ones(())
    f, g, _ = while_loop(lambda f, g, change: change > tolerance, body, start)
    return (torch.exp(scores + f[:, None] + g) * cost).sum()


def wave(speed, pulse):
    def step(state, amplitude):
        u, previous = state
        around = u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1)
        return (2 * u - previous + 0.1 * speed * (around - 4 * u) + amplitude * speed, u), None

    return scan(step, (torch.zeros_like(speed), torch.zeros_like(speed)), pulse)[0][0]


def substeps(h, dts):
    """A scan in a scan, with a step size that all rows share."""

    def step(h, dt):
        return scan(lambda h, _: (h + dt * h.sin(), None), h, None, length=3)[0], h.sum()

    return scan(step, h, dts)


def arguments(program, steps, batch, width, dtype=torch.float64):
    def r(*shape, scale=1.0):
        return (rand(*shape, dtype=dtype) * scale).detach().requires_grad_()

    def cell(gates):
        weights = (r(width, gates * width, scale=width**-0.5) for _ in range(2))
        return r(steps, batch, width), *weights, r(gates * width)

    return {
        gated: lambda: (r(steps, batch, width), r(width), r(width)),
        lstm: lambda: cell(4),
        norm_gru: lambda: cell(3),
        joined_rnn: lambda: (
            r(steps, batch, 5),
            r(width, 5 + width, scale=0.2),
            torch.arange(steps) % 3 == 1,
        ),
        token_rnn: lambda: (
            torch.randint(50, (steps, batch)),
            r(50, width),
            r(width, width, scale=0.2),
        ),
        crf: lambda: (r(steps, batch, width), r(width, width)),
        selective_scan: lambda: (r(steps, batch, width), r(width, 4), r(steps, batch, 4)),
        newton: lambda: (r(batch, width), torch.tensor(steps)),
        adaptive_ode: lambda: (r(width), r(width), r(width, scale=0.3), torch.tensor(steps / 20)),
        sinkhorn: lambda: (r(batch, width), torch.tensor(2.0**-steps)),
        wave: lambda: (r(batch, width), r(steps)),
        substeps: lambda: (r(batch, width), r(steps, scale=0.1)),
    }[program]()


ROW_WISE = [gated, lstm, norm_gru, joined_rnn, token_rnn, crf, selective_scan, newton]
ALL = [*ROW_WISE, adaptive_ode, sinkhorn, wave, substeps]
