"""Programs of about `n` ops, in each shape that could make compiling slower than linear.

Each takes a float32 matrix of 4 x 8. `itertools.repeat` has no length, so its loops are unrolled.
"""

from itertools import repeat

import torch

from tritongrad import cond, scan


def chain(x, n):
    for _ in repeat(None, n // 2):
        x = (x * 1.001).sin()
    return x


def fan(x, n):
    return torch.stack([(x * (1 + i / n)).sin() for i, _ in enumerate(repeat(None, n // 2))]).sum(0)


def running_sum(x, n):
    return sum((x * (1 + i / n)).sin() for i, _ in enumerate(repeat(None, n // 3)))


def views(x, n):
    for _ in repeat(None, n // 3):
        x = x.flip(0).T.reshape(4, 8)
    return x * 2


def writes(x, n):
    x = x.clone()
    for i, _ in enumerate(repeat(None, n // 5)):
        x[i % 4] = x[(i + 1) % 4].sin()
    return x


def unrolled_cell(x, n):
    h, states = x, []
    for _ in repeat(None, n // 5):
        h = torch.tanh(h @ x.T @ x * 0.01 + h)
        states.append(h)
    return torch.cat(states)


def reductions(x, n):
    for _ in repeat(None, n // 4):
        x = (x - 0.1 * x.sum(1, keepdim=True)).sin()
    return x


def growing(x, n):
    rows = x
    for _ in repeat(None, n // 3):
        x = x.sin()
        rows = torch.cat([rows, x])
    return rows


def two_layers(x, n):
    return torch.stack([row.sin() for row in unrolled_cell(x, n // 2).reshape(-1, 4, 8).unbind()])


def integers(x, n):
    def step(h, i):
        for _ in repeat(None, n // 2):
            i = (i + 1) * -1
        return h * x[i % 4], None

    return scan(step, x[0], torch.arange(3))[0]


def stencil_body(x, n):
    def step(u, row):
        for _ in repeat(None, n // 5):
            u = (u.roll(1) + u.roll(-1)).sin() * row
        return u, None

    return scan(step, x[0], x)[0]


def shared_weight(x, n):
    def step(h, row):
        for _ in repeat(None, n // 2):
            h = (h + x).sin()
        return h * row, None

    return scan(step, x, x)[0]


def long_body(x, n):
    return scan(lambda h, row: (chain(h + row, n), h), x[0], x)[1]


def many_loops(x, n):
    for _ in repeat(None, n // 10):
        x = scan(lambda h, row: ((h * 0.1 + row).sin(),) * 2, x[0], x)[1]
    return x


def many_branches(x, n):
    for _ in repeat(None, n // 10):
        x = cond(x[0, 0] > 0, lambda x: x.sin(), lambda x: x.tanh(), (x,))
    return x


ALL = [
    *(chain, fan, running_sum, views, writes, unrolled_cell, reductions),
    *(growing, two_layers, integers, stencil_body, shared_weight),
    *(long_body, many_loops, many_branches),
]
