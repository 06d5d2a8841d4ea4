"""Random loops that alias, detach and differentiate: each is refused, or agrees with eager.

`SEEDS=500 pytest ...` tries more of them.
"""

import linecache
import os
import random

import pytest
import torch

import tritongrad
from support.inner_gradients import REFERENCE, arguments

NAMES = "a", "b", "c"
STATEMENTS = (
    *("{0} = {1}", "{0} = ({1} * {2} + x).sin()", "{0} = {1} * 0.5 + w", "{0} = {1}.detach()"),
    *("{0}.requires_grad_()", "{0} = {1}.detach().requires_grad_()", "{0} = {1}.clone()"),
    *("{0} = {1} * 1; {0}.detach_()", "{0}.detach_()", "{0} = no_grad(torch.cos)({1})"),
    "{0} = {1} + grad(({1} * {2}).sin().sum(), {1}.requires_grad_(), **KEEP)[0]",
    "{0} = {0} + grad(({1} * {2} * w).sum(), {0}.requires_grad_(), **GRAPH)[0].sin()",
    "{0}.requires_grad_(); {2} = {2} - grad(({0} * {1}).sin().sum(), {0}, **GRAPH)[0]",
    "{0} = func.grad(lambda v: (v * {1}).sin().sum())({2})",
)


def source(seed):
    rng = random.Random(seed)

    def lines(count, indent):
        for _ in range(count):
            line = rng.choice(STATEMENTS).format(*rng.choices(NAMES, k=3))
            is_guarded = indent > 1 and rng.random() < 0.15
            yield "    " * indent + ("if x[0] > 0: " if is_guarded else "") + line + "\n"

    return [
        "def program(w, xs):\n",
        "    a, b, c, x = w * 2, xs[0].detach() * 1, w.detach() * 3, xs[1]\n",
        *lines(rng.randrange(3), 1),
        "    for x in xs:\n",
        *lines(rng.randrange(1, 5), 2),
        *lines(rng.randrange(2), 1),
        "    return a * 1, b * 1, c * 1\n",
    ]


@pytest.mark.slow
def test_none_is_wrong(monkeypatch):
    agreed, seeds = 0, range(int(os.environ.get("SEEDS", 16)))
    for seed in seeds:
        lines, file = source(seed), f"<inner gradients {seed}>"
        monkeypatch.setitem(linecache.cache, file, (0, None, lines, file))
        names = {"torch": torch, "func": torch.func, "grad": torch.autograd.grad}
        names |= {"no_grad": torch.no_grad(), "KEEP": {"retain_graph": True}, "__name__": "random_"}
        names |= {"GRAPH": {"create_graph": True, "materialize_grads": True}}
        exec(compile("".join(lines), file, "exec"), names)
        program, args = names["program"], arguments(4)
        try:
            total = sum(y.sum() for y in program(*args)) + args[0].sum()
            torch.autograd.grad(total, args, allow_unused=True)
        except RuntimeError:  # it is no program for eager either
            continue
        try:
            REFERENCE.agree(program, args)
            agreed += 1
        except tritongrad.CaptureError as error:
            assert not isinstance(error, tritongrad.InternalError), "".join(lines)
        except (AssertionError, RuntimeError) as error:
            error.add_note("".join(lines))
            raise
    assert agreed >= len(seeds) // 2
