"""`lstm` at a width of 64, and `crf` with 32 tags.

The LSTM's weights are tiles [16, 64, 4]: a thread sums 16 terms alone, and then with 3 neighbours.
The CRF's transitions are a tile [8, 32, 4], which is reduced in the same way.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from faster_kernels.device_functions import exp, lanes, pack, sigmoid, spread, tanh, total


@triton.jit(do_not_specialize=["steps"])
def lstm_forward(xs, w, bias, states, gates, steps, B: tl.constexpr):
    row, j, q = tl.program_id(0), lanes(64), lanes(4)
    w += (q[None, None, :] * 16 + lanes(16)[:, None, None]) * 256 + j[None, :, None]
    wi, wf, wg, wo = tl.load(w), tl.load(w + 64), tl.load(w + 128), tl.load(w + 192)
    bi, bf, bg, bo = (
        tl.load(bias + j),
        tl.load(bias + 64 + j),
        tl.load(bias + 128 + j),
        tl.load(bias + 192 + j),
    )
    h, c, four = (
        tl.zeros([64], tl.float32),
        tl.zeros([64], tl.float32),
        q[None, :] * 64 + j[:, None],
    )
    for t in tl.range(steps, num_stages=4):
        at = tl.cast(t, tl.int64) * B + row
        x, wide = xs + at * 256 + j, spread(h)
        i = sigmoid(tl.load(x) + bi + total(wide * wi))
        f = sigmoid(tl.load(x + 64) + bf + total(wide * wf))
        g = tanh(tl.load(x + 128) + bg + total(wide * wg))
        o = sigmoid(tl.load(x + 192) + bo + total(wide * wo))
        before, c = c, f * c + i * g
        squashed = tanh(c)
        h = o * squashed
        tl.store(gates + at * 256 + four, pack(i, f, g, o))
        tl.store(states + at * 192 + four, pack(h, before, squashed, h), mask=q[None, :] < 3)


@triton.jit(do_not_specialize=["steps"])
def lstm_backward(w, states, gates, d_out, d_gates, steps, B: tl.constexpr):
    """The four gates' gradients cross between threads together, as one tile."""
    row, j, q = tl.program_id(0), lanes(64), lanes(4)
    w = tl.load(w + j[None, :, None] * 256 + q[None, None, :] * 64 + j[:, None, None])
    d_h, d_c = tl.zeros([64], tl.float32), tl.zeros([64], tl.float32)
    for t in tl.range(steps, num_stages=4):
        at = tl.cast(steps - 1 - t, tl.int64) * B + row
        x = gates + at * 256 + j
        i, f, g, o = tl.load(x), tl.load(x + 64), tl.load(x + 128), tl.load(x + 192)
        before, squashed = tl.load(states + at * 192 + 64 + j), tl.load(states + at * 192 + 128 + j)
        d_h += tl.load(d_out + at * 64 + j)
        d_c += d_h * (o * (1 - squashed * squashed))
        d = pack(
            d_c * (g * i * (1 - i)),
            d_c * (before * f * (1 - f)),
            d_c * (i * (1 - g * g)),
            d_h * (squashed * o * (1 - o)),
        )
        tl.store(d_gates + at * 256 + q[None, :] * 64 + j[:, None], d)
        d_c *= f
        d_h = total(d[:, None, :] * w)


def lstm(run, xs, wx, wh, bias, d_out):
    t, b, _ = xs.shape
    states, gates, d_gates = (
        xs.new_empty(t, b, 192),
        xs.new_empty(t, b, 256),
        xs.new_empty(t, b, 256),
    )
    run(lstm_forward, b, xs @ wx, wh, bias, states, gates, t, B=b, num_warps=8)
    run(lstm_backward, b, wh, states, gates, d_out, d_gates, t, B=b, num_warps=8)
    hs = states[..., :64]
    d_wh = hs[:-1].flatten(0, 1).T @ d_gates[1:].flatten(0, 1)  # the output is its own tape
    return hs, d_gates @ wx.T, xs.flatten(0, 1).T @ d_gates.flatten(0, 1), d_wh, d_gates.sum((0, 1))


@triton.jit
def max_or_nan(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["steps"])
def crf_forward(emissions, transitions, tape, last, steps, B: tl.constexpr):
    row, j, q = tl.program_id(0), lanes(32), lanes(4)
    w = tl.load(
        transitions + (q[None, None, :] * 8 + lanes(8)[:, None, None]) * 32 + j[None, :, None]
    )
    alpha = tl.load(emissions + row * 32 + j)
    for t in tl.range(steps, num_stages=4):
        at = tl.cast(t, tl.int64) * B + row
        scores = spread(alpha) + w
        top = tl.reduce(tl.reduce(scores, 0, max_or_nan), 1, max_or_nan)
        top = tl.where(tl.abs(top) == float("inf"), 0.0, top)
        sums = total(exp(scores - top[None, :, None]))
        tl.store(
            tape + at * 96 + q[None, :] * 32 + j[:, None],
            pack(alpha, top, sums, sums),
            mask=q[None, :] < 3,
        )
        alpha = tl.log(sums) + top + tl.load(emissions + (at + B) * 32 + j)
    tl.store(last + row * 32 + j, alpha)


@triton.jit(do_not_specialize=["steps"])
def crf_backward(transitions, tape, d_last, d_emissions, d_transitions, steps, B: tl.constexpr):
    row, i, q = tl.program_id(0), lanes(32), lanes(4)
    square = i[None, :, None] * 32 + q[None, None, :] * 8 + lanes(8)[:, None, None]
    w, d_w, d = (
        tl.load(transitions + square),
        tl.zeros([8, 32, 4], tl.float32),
        tl.load(d_last + row * 32 + i),
    )
    for t in tl.range(steps, num_stages=4):
        at = tl.cast(steps - 1 - t, tl.int64) * B + row
        tl.store(
            d_emissions + (at + B) * 32 + i[:, None] + 0 * q[None, :],
            d[:, None],
            mask=q[None, :] == 0,
        )
        alpha, top, sums = (
            tl.load(tape + at * 96 + i),
            tl.load(tape + at * 96 + 32 + i),
            tl.load(tape + at * 96 + 64 + i),
        )
        flow = spread(libdevice.fast_dividef(d, sums)) * exp(alpha[None, :, None] + w - spread(top))
        d_w += flow
        d = total(flow)
    tl.store(d_emissions + row * 32 + i, d)
    tl.store(d_transitions + row * 1024 + square, d_w)


def crf(run, emissions, transitions, d_out):
    t, b, k = emissions.shape
    tape, last, parts = (
        emissions.new_empty(t - 1, b, 3 * k),
        emissions.new_empty(b, k),
        emissions.new_empty(b, k, k),
    )
    run(crf_forward, b, emissions, transitions, tape, last, t - 1, B=b, num_warps=4)
    d_last, d_emissions = last.softmax(1) * d_out[:, None], torch.empty_like(emissions)
    run(crf_backward, b, transitions, tape, d_last, d_emissions, parts, t - 1, B=b, num_warps=4)
    return last.logsumexp(1), d_emissions, parts.sum(0)
