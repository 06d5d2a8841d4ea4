"""cond, while_loop and scan against the plain Python that they stand for."""

import itertools

import pytest
import torch
from torch import nn

import tritongrad
from support.targets import leaf, rand
from tritongrad import cond, scan, while_loop


def plain_cond(pred, true_fn, false_fn, operands=()):
    return true_fn(*operands) if pred else false_fn(*operands)


def plain_while(cond_fn, body_fn, carries):
    while cond_fn(*carries):
        carries = body_fn(*carries)
    return carries


def plain_scan(step, carry, xs):
    ys = []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


PLAIN = {"cond": plain_cond, "while": plain_while, "scan": plain_scan}
OURS = {"cond": cond, "while": while_loop, "scan": scan}


def nested(kinds, ops):
    """A program with a construct for each of `kinds`. `n` steers them, and varies by iteration."""

    def run(kinds, h, w, xs, n):
        if not kinds:
            return torch.tanh(h @ w) + 0.3 * h

        def inner(h, n):
            return run(kinds[1:], h, w, xs, n)

        if kinds[0] == "cond":
            return ops["cond"](n % 2 == 1, lambda h: inner(h * w[0], n), lambda h: h.sin(), (h,))
        if kinds[0] == "while":
            start = torch.zeros_like(n)
            _, h = ops["while"](
                lambda i, h: i < n, lambda i, h: (i + 1, inner(h + xs[i], i)), (start, h)
            )
            return h

        def step(state, x):
            i, h = state
            h = inner(h * x.cos(), i)
            return (i + 1, h), h * x

        (_, h), ys = ops["scan"](step, (n - n // 2 * 2, h), xs[:2])
        return h + ys.sum(0)

    return lambda h, w, xs, n: run(kinds, h, w, xs, n)


def nesting_arguments(n):
    return rand(2, 2), rand(2, 2), rand(3, 2), torch.tensor(n)


NESTINGS = [*itertools.product(OURS), *itertools.product(OURS, repeat=2)]


@pytest.mark.parametrize("kinds", NESTINGS, ids="-".join)
def test_every_nesting_of_two(target, kinds):
    fn = nested(kinds, OURS)
    target.agree(fn, *map(nesting_arguments, (3, 0, 2, 1)), plain=nested(kinds, PLAIN))
    target.gradcheck(fn, *nesting_arguments(3))


@pytest.mark.parametrize("kinds", list(itertools.product(OURS, repeat=3)), ids="-".join)
def test_every_nesting_of_three(target, kinds):
    target.agree(nested(kinds, OURS), *map(nesting_arguments, (3, 0)), plain=nested(kinds, PLAIN))


@pytest.mark.parametrize("kinds", NESTINGS, ids="-".join)
def test_second_derivatives(target, kinds):
    target.agree(nested(kinds, OURS), nesting_arguments(3), plain=nested(kinds, PLAIN), order=2)


@pytest.mark.parametrize("kinds", NESTINGS, ids="-".join)
def test_eager_combinators_are_the_plain_python(kinds):
    args = nesting_arguments(3)
    assert torch.equal(nested(kinds, OURS)(*args), nested(kinds, PLAIN)(*args))


def power(x, n):
    return while_loop(lambda i, y: i < n, lambda i, y: (i + 1, y * x), (0, torch.ones_like(x)))[1]


def test_a_constant_initial_carry_still_gets_the_whole_gradient(target):
    x = leaf(2.0)
    assert torch.autograd.grad(target.compile(power)(x, torch.tensor(3)), x)[0] == 12


def test_a_loop_of_no_trips_is_the_identity(target):
    def fn(x, w):
        return while_loop(lambda y: y < 0, lambda y: y * 3 * w.log(), (x,))[0]

    x, w = leaf(2.0), leaf(0.0)
    assert torch.autograd.grad(target.compile(fn)(x, w), (x, w), allow_unused=True) == (1, None)


def test_a_tape_outgrows_its_first_capacity(target):
    calls = [(leaf([1.001, 0.999]), torch.tensor(n)) for n in (3, 64, 65, 200, 5)]
    target.agree(power, *calls, plain=lambda x, n: x**n)


def test_an_untaken_branch_leaks_no_nan(target):
    def fn(rows, w):
        def step(total, row):
            return total + cond(
                row.min() > 0, lambda: (w * row.log()) @ w.outer(w), lambda: w * row
            ), None

        return scan(step, torch.zeros_like(w), rows)[0]

    args = leaf([[1.0, 2.0], [0.0, 0.0], [-1.0, 3.0]]), rand(2)
    target.agree(fn, args)
    assert all(
        g.isfinite().all() for g in torch.autograd.grad(target.compile(fn)(*args).sum(), args)
    )


def test_a_branch_gives_no_gradient_to_what_it_does_not_use(target):
    def fn(p, a, b):
        return cond(p, lambda: a.sin(), lambda: torch.ones_like(b) * b.sum())

    for p in (True, False):
        a, b = rand(3), rand(3)
        target.compile(fn)(torch.tensor(p), a, b).sum().backward()
        assert (a, b)[p].grad is None and (b, a)[p].grad.ne(0).all()


def test_an_untaken_branch_does_not_fault(target):
    def fn(xs, i):
        return cond(i < len(xs), lambda: xs[i], lambda: xs[0] * 2)

    target.agree(fn, (rand(3, 2), torch.tensor(7)), (rand(3, 2), torch.tensor(1)))


def test_pytrees_and_integer_and_boolean_carries(target):
    def fn(xs, w):
        def step(state, x):
            hot = state["flags"][0] | (x["a"] > 0)
            h = torch.where(hot, state["h"] * w + x["b"][0], state["h"])
            new = {"count": state["count"] + hot.sum(), "flags": [hot], "h": h, "tag": "same"}
            return new, {"h": h, "hot": hot, "none": None}

        flags = [torch.zeros(3, dtype=torch.bool)]
        return scan(step, {"h": w.exp(), "flags": flags, "count": 0, "tag": "same"}, xs)

    target.agree(fn, ({"a": rand(4, 3), "b": (rand(4, 3),)}, rand(3)))


def test_python_numbers_as_carries_take_the_type_the_body_gives(target):
    def fn(xs):
        return scan(lambda s, x: ((s[0] + s[1], s[1] + x, True), None), (0, 0.0, False), xs)[0]

    target.agree(fn, (rand(4, 3),))


@pytest.mark.parametrize("length", [0, 1, 4])
@pytest.mark.parametrize("reverse", [False, True])
def test_scan_lengths_and_direction(target, length, reverse):
    def fn(h, xs):
        return scan(lambda h, x: (h.sin() * x, h + x), h, xs, reverse=reverse)

    target.agree(fn, (rand(2), rand(length, 2)))


def test_reverse_scan_keeps_each_y_at_its_x():
    total, ys = scan(lambda s, x: (s + x, s + x), torch.zeros(()), torch.arange(3.0), reverse=True)
    assert total == 3 and ys.tolist() == [3, 3, 2]


def test_scan_with_a_length_and_no_xs(target):
    target.agree(lambda h: scan(lambda h, _: (h.cos(), h), h, None, length=3), (rand(2),))


def test_carries_that_swap_or_pass_through(target):
    def fn(a, b, c, xs):
        return scan(lambda s, x: ((s[1], s[0] * x, s[2]), (x, s[2], c)), (a, b, c), xs)

    target.agree(fn, (rand(2), rand(2), rand(2), rand(3, 2)))


def test_max_iterations_stops_before_the_condition_can_fault(target):
    def fn(xs):
        body = lambda i, s: (i + 1, s * xs[i])  # noqa: E731
        return while_loop(lambda i, s: xs[i] > 0, body, (0, xs.sum()), max_iterations=len(xs))

    target.agree(fn, (leaf([1.0, 2.0, 3.0]),), (leaf([1.0, -2.0, 3.0]),))
    assert target.compile(fn)(leaf([1.0, 2.0, 3.0])) == (3, 36)


def test_a_data_dependent_predicate(target):
    def fn(x, decay):
        return while_loop(lambda h: h.abs().max() > 1, lambda h: h * decay, x * 2)

    decay = leaf([0.5, 0.4, 0.6])
    target.agree(fn, (leaf([3.0, -5.0, 0.7]), decay), (leaf([0.1, 0.2, 0.3]), decay))


@pytest.mark.slow_kernels
def test_a_module_with_closures_over_its_parameters(target):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.cell = nn.Embedding(7, 3, padding_idx=0), nn.GRUCell(3, 4)
            self.other, self.norm = nn.LSTMCell(4, 4), nn.LayerNorm(4)

        def forward(self, tokens):
            def step(state, token):
                h = self.norm(self.cell(self.table(token), state[0]))
                return self.other(h, state), h

            zeros = self.norm.weight.new_zeros(tokens.shape[1], 4)
            return scan(step, (zeros, zeros), tokens)

    target.agree(Net().double(), (torch.randint(7, (4, 5)),))


def test_writes_to_outer_tensors_from_a_body(target):
    def fn(xs, log):
        total = torch.zeros_like(xs[0])

        def step(i, x):
            total.add_(x * (2 * total).cos())
            cond(x.sum() > 0, lambda: log[i].copy_(total.detach()), lambda: log[i])
            return i + 1, total.sum()

        return scan(step, torch.tensor(0), xs)[1], total

    target.agree(fn, (rand(4, 2), torch.zeros(4, 2, dtype=torch.float64)))


@pytest.mark.parametrize("replace", [False, True])
def test_a_body_that_writes_to_its_carry(target, replace):
    def program(scan):
        def fn(h, xs):
            def step(h, x):
                h[0] += x[1]
                h.mul_(0.5)
                return (h.sin() if replace else h), h.sum()

            start = h * 2
            return *scan(step, start, xs), start

        return fn

    target.agree(program(scan), (rand(2), rand(3, 2)), plain=program(plain_scan))


def test_an_extern_inside_a_loop(target):
    def fn(h, xs):
        return scan(lambda h, x: ((h * x).i0().sin(), h.median()), h, xs)

    target.agree(fn, (rand(3), rand(4, 3)), order=2)
    report = tritongrad.explain(fn, rand(3), rand(4, 3))
    assert report.schedules[0].schedule == "stepped" and "i0" in report.schedules[0].reason


def test_an_extern_inside_a_while(target):
    def fn(h, n):
        return while_loop(lambda i, h: i < n, lambda i, h: (i + 1, h.i0().sin()), (0, h))

    target.agree(fn, *[(rand(3), torch.tensor(n)) for n in (9, 0, 1)])


def test_each_call_owns_its_tape(target):
    compiled, x = target.compile(power), leaf(2.0)
    cube, square = compiled(x, torch.tensor(3)), compiled(x, torch.tensor(2))
    gradients = [torch.autograd.grad(y, x, retain_graph=True)[0] for y in (cube, square, cube)]
    assert gradients == [12, 4, 12]


NO_GRADIENT_ARRIVES = {
    "untaken operand": lambda ops, x: ops["cond"](
        x[0] > 0, lambda a: a, lambda a: x * 3, (x.log(),)
    ),
    "no trips": lambda ops, x: (
        lambda r: ops["while"](lambda h: h[0] > 0, lambda h: (h * r,), (x,))[0]
    )(x.sqrt()),
    "unused last carry": lambda ops, x: ops["scan"](
        lambda h, v: ((h * v).sqrt(), h), x[1], x.flip(0)
    )[1],
    "overwritten carry": lambda ops, x: ops["scan"](lambda h, v: (v.sqrt(), v), x[1], x)[0],
}


@pytest.mark.parametrize("name", NO_GRADIENT_ARRIVES)
def test_an_infinite_derivative_that_no_gradient_reaches(target, name):
    fn, x = NO_GRADIENT_ARRIVES[name], leaf([0.0, 4.0])
    assert torch.autograd.grad(fn(PLAIN, x).sum(), x)[0].isfinite().all()
    target.agree(lambda x: fn(OURS, x), (x,), plain=lambda x: fn(PLAIN, x))


def test_numbers_from_branches_keep_double_precision(target):
    target.agree(lambda x: x * cond(x[0] > 0, lambda: 0.1, lambda: 0.3), (rand(2),), tol=1e-14)


def test_an_eager_scan_of_no_steps_writes_nothing():
    total = torch.ones(2)

    def step(h, x):
        total.add_(h)
        return h, {"y": (x * h).double(), "n": 1}

    _, ys = scan(step, torch.ones(2), torch.ones(0, 2))
    assert total.tolist() == [1, 1]
    assert (ys["y"].shape, ys["y"].dtype, ys["n"].shape) == ((0, 2), torch.float64, (0,))
