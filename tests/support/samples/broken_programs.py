"""Programs with a graph break. Each `case_*` takes `xs` of shape [T, 3].

`LOOPS` says how many of a case's loops must be compiled, where that is not one.
"""

import contextlib
import functools
import itertools

import numpy as np
import torch
import torch.utils.checkpoint
from torch import nn

import tritongrad

LOOPS = {}
EVENTS = []  # the test compares these too
total_steps = 0
last_state = None


@tritongrad.disable
def note(event=None):
    EVENTS.append(event)


def loops(count):
    def mark(fn):
        LOOPS[fn.__name__] = count
        return fn

    return mark


def cell(h, x):
    return torch.tanh(0.5 * h + x)


def scan(xs, h=0):
    for x in xs:
        h = cell(h, x)
    return h


def seeded(make):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return make().double()


def case_numpy_after_the_loop(xs):
    return scan(xs) * float(np.abs(xs.detach().numpy()).max())


def case_temporaries_and_a_stack(xs):
    note("before")
    h, ys, gates = xs[0], [], []
    for t in range(len(xs)):
        gate = xs[t].sigmoid()
        h = gate * cell(h, xs[t])
        ys.append(h)
        gates.append(gate)
    ys = torch.stack(ys, dim=1)
    note(t)
    return ys, torch.cat(gates), h


def case_list_used_item_by_item(xs):
    note()
    h, ys = xs[0], [xs[1]]
    for x in xs:
        h = cell(h, x)
        ys.append(h)
    return ys[0], ys[3] * 2, len(ys)


def case_list_with_a_second_name(xs):
    note()
    h, ys = xs[0], []
    other = ys
    for x in xs:
        h = cell(h, x)
        ys.append(h)
    return torch.stack(other)


def case_while_with_else(xs):
    note()
    h, steps = xs[0], 0
    while h.abs().max() > 1e-2:
        h, steps = 0.5 * h, steps + 1
        if steps > len(xs) - 5:
            break
    else:
        note("converged")
    return h, steps


def case_return_from_a_nested_loop(xs):
    note()
    h = xs[0]
    for x in xs:
        for _ in range(len(xs)):
            h = 0.9 * h + 0.01 * x
            if h.abs().max() < 0.05:
                return h, 1
    note("ran out")
    return -h, 2


def case_variable_that_only_some_paths_set(xs, keeps=False):
    note()
    h = xs[0]
    for x in xs:
        h = cell(h, x)
        if keeps:
            kept = h
    return kept if keeps else h


def case_closure_reads_what_the_loop_assigns(xs):
    def step(x):
        return cell(h, x)

    note()
    h = xs[0]
    for x in xs:
        h = step(x)
    return step(xs[0])


def case_closure_assigns(xs):
    def step(x):
        nonlocal h, calls
        h, calls = cell(h, x), calls + 1

    h, calls = xs[0], 0
    note()
    for x in xs:
        step(x)
    return h, calls


def case_nonlocal_in_the_loop(xs):
    def run():
        nonlocal h
        for x in xs:
            h = cell(h, x)

    h = xs[0]
    note()
    run()
    return h


def case_globals(xs):
    global total_steps, last_state
    total_steps, last_state = 0, xs[0]
    for x in xs:
        last_state = cell(last_state, x)
        total_steps += 1
    note(total_steps)
    return last_state


class Stateful:
    def __init__(self, xs):
        self.__h, self.steps = xs[0], 0
        for x in xs:
            self.__h = cell(self.__h, x)
            self.steps += 1

    def state(self):
        return self.__h


def case_constructor_and_attributes(xs):
    note()
    made = Stateful(xs)
    return made.state(), made.steps


def case_refused_line_beside_a_call(xs):
    h = xs[0]
    for x in xs[:4]:
        h = scan(xs * x, h)
        note(np.round(h.detach().numpy(), 5).tolist())
    return h


def case_iterator_from_outside(xs):
    batches = iter([xs, -xs, 2 * xs])
    note()
    h = next(batches)[0]
    for batch in batches:
        h = scan(batch, h)
    return h, list(batches)


@loops(0)
def case_loop_advances_an_iterator(xs):
    counter, h = itertools.count(), xs[0]
    note()
    for x in xs:
        h = cell(h, x) * next(counter)
    return h, next(counter)


@loops(3)
def case_comprehensions(xs):
    note()
    rows = [x.sin() for x in xs]
    return rows[2], torch.stack([x.cos() * xs[0] for x in xs]), sum(x.exp() for x in xs)


def case_generator(xs):
    def states():
        for scale in (1, 2):
            h = 0
            for x in xs:
                h = cell(h, scale * x)
            note(scale)
            yield h

    return list(states())


def case_try_and_with(xs):
    h = xs[0]
    try:
        with torch.no_grad(), contextlib.suppress(KeyError):
            for x in xs:
                h = cell(h, x)
                last = h * 2
            raise KeyError
    finally:
        note(round(float(last.sum()), 6))
    return h * xs[1]


def case_error_inside_the_loop(xs):
    note()
    h, done = xs[0], 0
    index = torch.arange(len(xs)) + len(xs) - 10
    try:
        for i in index:
            h = cell(h, xs[i])
            done += 1
    except IndexError:
        note(done)
    return h


def case_writes_in_place(xs):
    note()
    out, h = torch.zeros_like(xs), xs[0].clone()
    first = out[0]
    for t, x in enumerate(xs):
        h += x
        out[t] = h
    return out, first, h


@loops(0)
def case_later_write_reaches_the_list(xs):
    note()
    h, ys = xs[0], []
    for x in xs:
        h = h + x
        ys.append(h)
    h += 1
    return torch.stack(ys)


@loops(0)
def case_gradient_of_a_state(xs):
    note()
    h, states = xs[0], []
    for x in xs:
        h = cell(h, x)
        states.append(h)
    return torch.autograd.grad(h.sum(), states[2])


def case_gradient_of_an_argument(xs):
    note()
    return torch.autograd.grad(scan(xs).sum(), xs, create_graph=True)


def case_locals(xs):
    note()
    h = xs[0]
    for x in xs:
        h = cell(h, x)
    return h, sorted(locals())


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def step(self, h, x):
        return cell(self.linear(h), x)


class Layer(Base):
    def forward(self, xs):
        h, ys = xs[0], []
        for x in xs.unbind(0):
            h = super().step(h, x)
            ys.append(h)
        return torch.stack(ys)


LAYERS = seeded(lambda: nn.ModuleList([Layer(), nn.Sequential(nn.Tanh(), Layer()), Layer()]))
LAYERS[0].register_forward_hook(lambda module, args, y: note("hook") or y * 2)
RECURRENT = seeded(lambda: nn.ModuleList([nn.LSTM(3, 3), nn.GRU(3, 3)]))


def case_layers_with_a_hook(xs):
    for layer in LAYERS:
        xs = layer(xs)
    return xs


@loops(2)
def case_recurrent_layers(xs):
    ys, (_, c) = RECURRENT[0](xs)
    note()
    return RECURRENT[1](ys), c


@loops(2)
def case_combinators(xs):
    note()
    h, ys = tritongrad.scan(lambda h, x: (cell(h, x), h), xs[0], xs)
    return ys, tritongrad.while_loop(lambda h: h.abs().max() > 0.1, lambda h: h / 2, h)


def case_loop_inside_a_refused_combinator(xs):
    return tritongrad.scan(lambda h, x: (scan(xs * x, h), note() or h), xs[0], xs[:4])


def case_decorators_and_partials(xs):
    note()
    return torch.enable_grad()(functools.partial(scan, h=xs[1]))(xs)


def case_checkpoint(xs):
    note()
    return torch.utils.checkpoint.checkpoint(scan, xs, use_reentrant=False)


class Decay(torch.autograd.Function):
    @staticmethod
    def forward(ctx, xs):
        note("forward")
        ctx.length, h = len(xs), 0
        for x in xs:
            h = 0.5 * h + x
        return h

    @staticmethod
    def backward(ctx, gradient):
        note("backward")
        rows = []
        for _ in range(ctx.length):
            rows.append(gradient)
            gradient = 0.5 * gradient
        return torch.stack(rows).flip(0)


@loops(2)
def case_custom_function(xs):
    y = Decay.apply(xs)
    return y, type(y.grad_fn).__name__


def case_recursion(xs, depth=2):
    note(depth)
    h = xs[0] if depth == 0 else case_recursion(xs, depth - 1)
    for x in xs:
        h = cell(h, x)
    return h


@loops(0)
def case_disabled_loop(xs):
    return tritongrad.disable(scan)(xs)


@loops(0)
def case_loops_that_gain_nothing(xs):
    note()
    total = 0
    for i in range(10_000):
        total += i
    for x in xs[:2]:
        xs = xs + x
    for scale in (1.0, 2.0):
        xs = xs * scale
    return xs, total


def case_refused_header(xs):
    h = xs[0]
    for t, x in enumerate(note("once") or xs.sin()):
        h = cell(h, t * x)
    else:
        note("else")
    return h


def case_generator_in_a_header_is_closed_at_the_break(xs):
    def rows():
        try:
            yield from xs
        finally:
            note("closed")

    for x in rows():
        h = scan(xs, x)
        break
    note("after")
    return h


@loops(0)
def case_loops_that_pick_tensors(xs):
    note()
    rows, kept = [*xs.clone()], []
    large = [x for x in rows if x.abs().sum() > 0]
    for x in rows:
        if x.abs().sum() > 0:
            kept.append(x)
    return large[3] is rows[3], kept[2] is rows[2]


@loops(0)
def case_later_write_through_a_view(xs):
    note()
    xs = xs.detach().clone()
    for x in xs:
        last, total = x.view(-1), x.sum()
    last.reshape(-1)[0] = 1
    return xs, total


def case_numbers_that_change_between_visits(xs):
    h = xs[0]
    for epoch in range(9):
        rate = 0.9**epoch
        for x in xs:
            h = cell(h, x * rate * (1 + epoch))
        note(epoch)
    return h


def case_chunks_of_time(xs):
    h, ys = xs[0], []
    for start in range(0, len(xs) - 4, 2):
        note(start)
        for t in range(start, start + 5):
            h = cell(h, xs[t])
            ys.append(h)
    return torch.stack(ys)


def case_list_named_again_by_an_outer_loop(xs):
    ys, seen, h = [], [], xs[0]
    for _ in range(2):
        note()
        for x in xs:
            h = cell(h, x) * (1 + len(seen) % 2)
            ys.append(h)
        seen = ys
    return torch.stack(ys)


class Counting(nn.Module):
    evaluations = 0

    def forward(self, h, x):
        self.evaluations += 1
        return cell(h, x)


def case_counter_in_a_module(xs):
    field, h = Counting(), xs[0]
    field.evaluations = 0
    for _ in range(8):
        note(field.evaluations)
        for x in xs:
            h = field(h, x)
    return h
