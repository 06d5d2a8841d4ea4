"""`linear_attention` with heads of 64, in chunks of 16 steps that are each a few matmuls.

Only each chunk's first state is taped.
"""

import torch
import triton
import triton.language as tl

from faster_kernels.device_functions import exp


@triton.jit
def dot(a, b, start=None):
    return tl.dot(a, b, start, input_precision="ieee")


@triton.jit(do_not_specialize=["chunks"])
def attention(
    qs,
    ks,
    vs,
    logs,
    ys,
    tape,
    d_qs,
    d_ks,
    d_vs,
    d_logs,
    chunks,
    H: tl.constexpr,
    BACK: tl.constexpr,
):
    """`logs` are the logarithms of the decays. Backward, `ys` is the output's gradient, and the two
    programs of a head each write a part of `d_qs`, `d_ks` and `d_logs`."""
    head, half = tl.program_id(0) // 2, tl.program_id(0) % 2
    time, i, j = tl.arange(0, 16), tl.arange(0, 64), half * 32 + tl.arange(0, 32)
    state, is_past = tl.zeros([64, 32], tl.float32), time[:, None] >= time[None, :]
    for trip in tl.range(chunks, num_stages=2):
        chunk = tl.cast(chunks - 1 - trip if BACK else trip, tl.int64)
        at, saved = (
            (chunk * 16 + time) * H + head,
            tape + (chunk * H + head) * 4096 + i[:, None] * 64 + j[None, :],
        )
        keys, values = at[:, None] * 64 + i[None, :], at[:, None] * 64 + j[None, :]
        q, k, v, log = (
            tl.load(qs + keys),
            tl.load(ks + keys),
            tl.load(vs + values),
            tl.load(logs + at),
        )
        since, whole = tl.cumsum(log, 0), tl.sum(log, 0)
        between = tl.where(is_past, exp(since[:, None] - since[None, :]), 0.0)
        early, late = exp(since)[:, None], exp(whole - since)[:, None]
        scores = dot(q, tl.trans(k)) * between
        if BACK:
            start, d_y = tl.load(saved), tl.load(ys + values)
            d_scores = dot(d_y, tl.trans(v)) * between
            onward = dot(v * late, tl.trans(state))
            d_q = dot(d_scores, k, dot(d_y * early, tl.trans(start)))
            d_k = dot(tl.trans(d_scores), q, onward)
            d_v = dot(tl.trans(scores), d_y, dot(k, state) * late)
            d_since = tl.sum(d_q * q - d_k * k, 1)
            d_whole = tl.sum(onward * k) + exp(whole) * tl.sum(state * start)
            part = half * chunks * 16 * H
            tl.store(d_qs + part * 64 + keys, d_q)
            tl.store(d_ks + part * 64 + keys, d_k)
            tl.store(d_vs + values, d_v)
            tl.store(
                d_logs + part + at, tl.sum(tl.where(is_past, d_since[:, None], 0.0), 0) + d_whole
            )
            state = dot(tl.trans(q), d_y * early, state * exp(whole))
        else:
            tl.store(saved, state)
            tl.store(ys + values, dot(scores, v, dot(q, state) * early))
            state = dot(tl.trans(k), v * late, state * exp(whole))


def linear_attention(run, qs, ks, vs, decays, d_out):
    t, h, _ = qs.shape
    ys, d_vs, tape, logs = (
        torch.empty_like(vs),
        torch.empty_like(vs),
        qs.new_empty(t // 16, h, 64, 64),
        decays.sigmoid().log(),
    )
    (d_qs, d_ks), d_logs = qs.new_empty(2, 2, t, h, 64), qs.new_empty(2, t, h)
    for back, y in ((False, ys), (True, d_out)):
        run(
            attention,
            2 * h,
            qs,
            ks,
            vs,
            logs,
            y,
            tape,
            d_qs,
            d_ks,
            d_vs,
            d_logs,
            t // 16,
            H=h,
            BACK=back,
            num_warps=8,
        )
    return ys, d_qs.sum(0), d_ks.sum(0), d_vs, d_logs.sum(0) * (-decays).sigmoid()
