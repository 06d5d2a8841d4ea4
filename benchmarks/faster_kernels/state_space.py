"""`selective_scan` with 16 states a channel.

An iteration takes 8 steps as a tile [8, 4, 32, 4], with time in each thread's registers. Only every
eighth state is taped. Whatever is no part of the recurrence is done once for all 8.
"""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from faster_kernels.device_functions import exp, lanes, sigmoid


@triton.jit
def compose(a, b, later_a, later_b):
    return a * later_a, b * later_a + later_b


@triton.jit
def pick(x, t: tl.constexpr):
    """Step `t` of a tile. Within one thread this costs no instruction."""
    return tl.sum(tl.where(lanes(8)[:, None, None, None] == t, x, -0.0), 0, keep_dims=True)


@triton.jit
def softplus(x):
    return tl.where(x > 20, x, libdevice.log1p(exp(x)))


@triton.jit(do_not_specialize=["chunks"])
def ssm(
    us,
    dts,
    a,
    bs,
    cs,
    ys,
    tape,
    d_us,
    d_dts,
    d_a,
    d_bs,
    d_cs,
    chunks,
    B: tl.constexpr,
    D: tl.constexpr,
    BACK: tl.constexpr,
):
    """Backward, `ys` is the output's gradient."""
    row, part = tl.program_id(0) // (D // 32), tl.program_id(0) % (D // 32)
    time, d = lanes(8)[:, None, None, None], part * 32 + lanes(32)[None, None, :, None]
    n = lanes(4)[None, None, None, :] * 4 + lanes(4)[None, :, None, None]
    rate = -exp(tl.load(a + d * 16 + n))
    state, d_rate = tl.zeros([1, 4, 32, 4], tl.float32), tl.zeros([1, 4, 32, 4], tl.float32)
    for trip in tl.range(chunks, num_stages=3):
        chunk = tl.cast(chunks - 1 - trip if BACK else trip, tl.int64)
        at = (chunk * 8 + time) * B + row
        saved = (
            tape
            + (chunk * tl.num_programs(0) + tl.program_id(0)) * 512
            + n % 4 * 128
            + d % 32 * 4
            + n // 4
        )
        u, dt, b, c = (
            tl.load(us + at * D + d),
            tl.load(dts + at * D + d),
            tl.load(bs + at * 16 + n),
            tl.load(cs + at * 16 + n),
        )
        step = softplus(dt)
        decay, push = tl.exp2(step * (rate * 1.4426950408889634)), step * u * b
        start = tl.load(saved) if BACK else state
        _, hs = tl.associative_scan(
            (decay, tl.where(time == 0, decay * start + push, push)), 0, compose
        )
        if BACK:
            d_y = tl.load(ys + at * D + d)
            d_hs = d_y * c
            for t in tl.static_range(7, -1, -1):
                state += pick(d_hs, t)
                d_hs = tl.where(time == t, state, d_hs)
                state *= pick(decay, t)
            d_push = tl.sum(tl.sum(d_hs * b, 1, keep_dims=True), 3, keep_dims=True)
            d_log = d_hs * (hs - push)
            d_rate += tl.sum(d_log * step, 0, keep_dims=True)
            d_step = tl.sum(tl.sum(d_log * rate, 1, keep_dims=True), 3, keep_dims=True) + d_push * u
            tl.store(d_us + at * D + d, d_push * step)
            tl.store(d_dts + at * D + d, d_step * sigmoid(dt))
            tl.store(
                d_bs + (at * (D // 32) + part) * 16 + n,
                tl.sum(d_hs * (step * u), 2, keep_dims=True),
            )
            tl.store(d_cs + (at * (D // 32) + part) * 16 + n, tl.sum(hs * d_y, 2, keep_dims=True))
        else:
            tl.store(saved, state)
            tl.store(ys + at * D + d, tl.sum(tl.sum(hs * c, 1, keep_dims=True), 3, keep_dims=True))
            state = pick(hs, 7)
    if BACK:
        tl.store(d_a + (row * D + d) * 16 + n, d_rate * rate)


def selective_scan(run, us, dts, a, bs, cs, d_out):
    t, b, d = us.shape
    ys, tape, (d_us, d_dts) = (
        torch.empty_like(us),
        us.new_empty(t // 8, b, d, 16),
        us.new_empty(2, t, b, d),
    )
    d_a, (d_bs, d_cs) = us.new_empty(b, d, 16), us.new_empty(2, t, b, d // 32, 16)
    for back, y in ((False, ys), (True, d_out)):
        run(
            ssm,
            b * d // 32,
            us,
            dts,
            a,
            bs,
            cs,
            y,
            tape,
            d_us,
            d_dts,
            d_a,
            d_bs,
            d_cs,
            t // 8,
            B=b,
            D=d,
            BACK=back,
            num_warps=4,
        )
    return ys, d_us, d_dts, d_a.sum(0), d_bs.sum(2), d_cs.sum(2)
