"""`long_gate` with one row of 64 channels.

Each chunk of time finds its own map h -> a * h + b. A short loop chains the maps. Then every chunk
runs the ordinary loop from its true start. Backward is the same, in reverse.
"""

import triton
import triton.language as tl

from faster_kernels.device_functions import sigmoid


@triton.jit
def gate_chunks(
    gates,
    values,
    d_out,
    hs,
    maps,
    d_gates,
    d_values,
    L: tl.constexpr,
    BACK: tl.constexpr,
    FINAL: tl.constexpr,
):
    chunk, j = tl.program_id(0), tl.arange(0, 64)
    a = tl.full([64], 1.0, tl.float32)
    h = tl.load(maps + chunk * 128 + 64 + j) if FINAL else tl.zeros([64], tl.float32)
    for trip in tl.range(L, num_stages=8):
        t = chunk.to(tl.int64) * L + trip
        at = ((tl.num_programs(0) * L - 1 - t) if BACK else t) * 64 + j
        z = sigmoid(tl.load(gates + at))
        a *= 1 - z
        if BACK:
            h += tl.load(d_out + at)
            if FINAL:
                tl.store(d_gates + at, h * (tl.load(values + at) - tl.load(hs + at)) * z * (1 - z))
                tl.store(d_values + at, h * z)
            h *= 1 - z
        else:
            h = (1 - z) * h + z * tl.load(values + at)
            if FINAL:
                tl.store(hs + 64 + at, h)
    if not FINAL:
        tl.store(maps + chunk * 128 + j, a)
        tl.store(maps + chunk * 128 + 64 + j, h)


@triton.jit(do_not_specialize=["chunks"])
def gate_chain(maps, starts, chunks):
    j, h = tl.arange(0, 64), tl.zeros([64], tl.float32)
    for chunk in tl.range(chunks, num_stages=8):
        tl.store(starts + chunk * 128 + 64 + j, h)
        h = tl.load(maps + chunk * 128 + j) * h + tl.load(maps + chunk * 128 + 64 + j)


def long_gate(run, gates, values, d_out):
    length = 1 << (len(gates).bit_length() - 1) // 2
    chunks, hs = len(gates) // length, gates.new_zeros(len(gates) + 1, 1, 64)
    maps, starts, grads = (
        gates.new_empty(chunks, 128),
        gates.new_empty(chunks, 128),
        gates.new_empty(2, *gates.shape),
    )
    for back in (False, True):
        run(
            gate_chunks,
            chunks,
            gates,
            values,
            d_out,
            hs,
            maps,
            *grads,
            L=length,
            BACK=back,
            FINAL=False,
            num_warps=2,
        )
        run(gate_chain, 1, maps, starts, chunks, num_warps=2)
        run(
            gate_chunks,
            chunks,
            gates,
            values,
            d_out,
            hs,
            starts,
            *grads,
            L=length,
            BACK=back,
            FINAL=True,
            num_warps=2,
        )
    return hs[1:], *grads
