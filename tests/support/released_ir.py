"""Makes the files in tests/released/ir/, when run with version 0.1.0 as it was first released.

It dumps every stage of a few programs, and keeps the smallest dumps that together hold every op,
attribute and stage. `values.pt` has arguments for each, and what that release's interpreter gave.
"""

import contextlib
import math
import re
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

import tritongrad
from tritongrad import ir
from tritongrad.ir.nodes import sizes_of, walk

UNARY = """abs exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sigmoid sin cos tan asin acos atan
sinh cosh tanh asinh atanh erf erfc floor ceil trunc round neg""".split()  # noqa: SIM905


def arithmetic(x, y, i):
    floats = [getattr(torch, name)(x) for name in UNARY]
    floats += [(x + 1).acosh(), x.atan2(y), x**y, x.fmod(y), x.maximum(y), x.minimum(y), x / y]
    integers = [(i << 2) ^ (i >> 1), ~i | (i & 5), (i + 7).div(2, rounding_mode="trunc")]
    tests = [x == y, x != y, x < y, x <= y]
    return torch.stack(floats), torch.stack(integers), torch.stack(tests), x * torch.rand_like(x)


def shapes(x, y, i):
    rows = F.embedding(i, x, sparse=True).flip(1) @ y.T
    windows = y.unfold(1, 2, 1).prod(2).amin(1)
    return (
        rows.amax(0) + torch.arange(2) * x.shape[0],
        windows,
        y[:, ::2].index_put((i[:1],), x[0, :2]),
    )


def calls(x, y, i):
    spectrum = torch.fft.fft(x, norm="ortho").mul(1 + 2j).abs()
    return spectrum + torch.poisson(y.detach() * 0) + torch.linalg.pinv(y.detach(), rtol=1e-6).T


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)
        return x**3

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        return gradient * 3 * ctx.saved_tensors[0] ** 2

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * 3 * ctx.saved_tensors[0] ** 2


def markers(x, y, i):
    with torch.no_grad():
        scale = y.sum()
    return tritongrad.recompute(Cube.apply)(x) * scale


def request(x, y, i):
    return tritongrad.gradients((x * y).sin() * x * x, [x, y], stop_grads=[y], group_aggregations=1)


def unset(x, y, i):
    if x.sum() > 0:
        z = x * y
    return z


def segments(x, y, i):
    return tritongrad.scan(
        lambda h, row: ((h * row).sin(), h), y[0], x.repeat(3, 1), checkpoint="sqrt"
    )


def slots(x, y, i):
    def step(h, row):
        return (h @ y.T @ y + row).sin(), None

    return tritongrad.scan(step, x, x.repeat(3, 1), reverse=True, checkpoint=2)[0]


def halving(x, y, i):
    return tritongrad.while_loop(
        lambda h: h.sum() > 0.3, lambda h: h * y / 2, (x,), max_iterations=4
    )


def column_sums(x, y, i):
    """Without gradients, whose tapes would be large."""
    x, start = x.detach(), y[0].detach() * torch.arange(50_000)[:, None] / 50_000
    return tritongrad.scan(lambda h, row: ((h * row).sin(), h.sum(0)), start, x.repeat(3, 1))[1]


PROGRAMS = arithmetic, shapes, calls, markers, request, unset, segments, slots, halving, column_sums


def arguments_for(function):
    """Sizes are 2, flags are true, indices count from 0, and floats lie between 0.1 and 0.9."""
    sizes = {*sizes_of(function.params), *(x for op in walk(function.ops) for x in op.sizes)}
    generator = torch.Generator().manual_seed(0)

    def sample(x):
        shape = [ir.dims.evaluate(dim, lambda size: 2) for dim in x.shape]
        if x in sizes or x.dtype == torch.bool:
            return torch.full(shape, 2)
        if x.dtype == torch.int64:
            return torch.arange(math.prod(shape)).reshape(shape) % 2
        return torch.rand(shape, generator=generator, dtype=torch.float64) * 0.8 + 0.1

    return [sample(x).to(x.dtype) for x in function.params]


def dumps_of(program):
    x, y = (torch.full((2, 3), 0.5, dtype=torch.float64, requires_grad=True) for _ in range(2))
    compiled = tritongrad.compile(program, target="triton:sm_90", dynamic=program is shapes or None)
    for stage, text in tritongrad.explain(compiled, x, y, torch.tensor([1, 0])).stages.items():
        yield f"{program.__name__}.{stage}", stage, re.sub(r'(?m)^(#\d+ = ").*/', r"\1", text)


def features(function, stage):
    found = {stage.rpartition(".")[2]}
    for op in walk(function.ops):
        found |= {op.name, (op.name, len(op.regions)), (op.name, getattr(op, "reverse", False))}
        found |= {(op.name, key) for key in op.attrs}
        found |= {(key, op.attrs.get(key)) for key in ("kind", "mode", "against", "policy")}
    return found


def values_of(text):
    """Arguments and results. No release can run `gradients` or `linear_call` as they are."""
    ir.verify(function := ir.parse(text))
    args = arguments_for(function)
    if any(op.name in ("gradients", "linear_call") for op in walk(function.ops)):
        return args, None
    return args, [x.clone() for x in ir.interpret(function, args)]


def every_dump():
    """Maps a name to (text, features, values)."""
    dumps = {}
    for program in PROGRAMS:
        for name, stage, text in dumps_of(program):
            with contextlib.suppress(IndexError):  # made-up arguments may fail its checks
                dumps[name] = text, features(ir.parse(text), stage), values_of(text)
    return dumps


def main(folder):
    dumps, values = every_dump(), {"by_hand": values_of((folder / "by_hand.ir").read_text())}
    missing = set().union(*(found for _, found, _ in dumps.values()))
    while missing:
        name = max(dumps, key=lambda name: len(dumps[name][1] & missing) / len(dumps[name][0]))
        text, found, values[name] = dumps[name]
        (folder / f"{name}.ir").write_text(text)
        missing -= found
    torch.save(values, folder / "values.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
