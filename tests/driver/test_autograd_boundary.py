"""A compiled call joins autograd's graph by the edges that eager's would have, and no others."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tritongrad
from support import oracle
from support.targets import Target, leaf, rand

REFERENCE, CPU = Target("reference"), Target("cpu")
LENGTH = 12


def alike(target, fn, scenario, **options):
    """`scenario(fn)` gives the same list for the compiled `fn`, whose loops stay loops."""
    found = []
    for call in (fn, target.compile(fn, **options)):
        torch.manual_seed(0)
        found.append(scenario(call))
    for i, (expected, actual) in enumerate(zip(*found, strict=True)):
        oracle.assert_same(actual, expected, f"item {i}")
    assert not any(entry.graph.captured.unrolled for entry in call._entries)


def roll(h, xs, w):
    for x in xs:
        h = torch.tanh(h * w + x)
    return h


def overwritten(h, xs, w):
    for x in xs:
        h = x * w
    return h


def reset_once(h, xs, w):
    for t, x in enumerate(xs):
        if t == 3:
            h = h.detach()
        h = torch.tanh(h * w + x)
    return h


def reset_by_data(h, xs, w):
    for x in xs:
        if x.abs().sum() > 1:
            h = torch.zeros_like(h)
        h = torch.tanh(h * w + x)
    return h


def overwritten_in_a_while(h, xs, w):
    size = xs.abs().sum()
    while size > 1:
        h, size = w * size, size / 2
    return h


def burn_in(h, xs, w):
    with torch.no_grad():
        h = roll(h, xs, w)
    return roll(h, xs, w)


def filled(h, xs, w):
    h = h.clone()
    return roll(h.detach().zero_(), xs, w)


FORGETS_ITS_STATE = {
    "detached": lambda h, xs, w: roll(h.detach(), xs, w),
    "data": lambda h, xs, w: roll(h.data, xs, w),
    "zeros_like": lambda h, xs, w: roll(torch.zeros_like(h), xs, w),
    "compared": lambda h, xs, w: roll((h > 0).double(), xs, w),
    "untaken": lambda h, xs, w: roll(h if xs.sum() > 100 else xs[0], xs, w),
    **{fn.__name__: fn for fn in (overwritten, reset_once, reset_by_data, overwritten_in_a_while)},
    **{fn.__name__: fn for fn in (burn_in, filled)},
}


@pytest.mark.parametrize("name", FORGETS_ITS_STATE)
def test_a_state_that_gets_no_gradient_ties_no_step_to_the_last(target, name):
    def train(call):
        h, w, batches = torch.ones(3).double(), rand(3), []
        for length in (LENGTH, LENGTH, LENGTH + 1, LENGTH + 2):
            xs = rand(length, 3)
            h = call(h.sin(), xs, w)
            h.sum().backward()
            batches.append(weakref.ref(xs))
        del xs
        gc.collect()
        return h, w.grad, [batch() is None for batch in batches]

    alike(target, FORGETS_ITS_STATE[name], train)


def halve(x, w, b):
    while x.abs().sum() > 1:
        x = x * w
    return x + b


def experts(x, w, b):
    for _ in range(LENGTH):
        x = x.sin() * w if x.sum() > 1 else x * 0.5
        if x.sum() < -1:
            x = x + b
    return x


def first_rows(x, w, b):
    for _ in range(int(x[0])):
        x, w = w, b * 2
    return x * 1


@pytest.mark.parametrize("fn", [halve, experts, first_rows])
@pytest.mark.parametrize("policy", ["auto", "sqrt", 2])
def test_what_did_not_run_gives_none(fn, policy):
    calls = [(leaf([x, 0.1]), leaf([0.5, 0.4]), rand(2)) for x in (0.2, 1.5, -9.0, 2.5, 0.0)]
    oracle.agree(lambda fn: REFERENCE.compile(fn, checkpoint=policy), fn, *calls, order=2)


def test_more_inputs_in_doubt_than_an_integer_has_bits():
    def fn(gates, weights):
        total = 0 * gates.sum()
        for i, w in weights.items():
            total = total + w if gates[i] > 0 else total
        return total

    REFERENCE.agree(fn, *[(rand(70), {i: rand() for i in range(70)}) for _ in range(2)])


def test_a_result_reaches_only_its_own_inputs(target):
    def fn(total, xs, w):
        loss = roll(xs[0], xs, w).sum()
        return loss, total + loss

    def train(call):
        total, w = torch.zeros(()).double(), rand(3)
        for _ in range(3):
            loss, total = call(total.sin(), rand(LENGTH, 3), w)
            loss.backward()
        return total, w.grad

    alike(target, fn, train)


@pytest.mark.parametrize("used", [(0,), (1,), (2,), (0, 1), (0, 2), (0, 1, 2)])
@pytest.mark.parametrize("has_common_input", [False, True])
def test_hooks_run_only_behind_the_results_that_are_used(used, has_common_input):
    def fn(a, b, c):
        ys = a.sin(), a * b, b.exp()
        return (ys[0] * c, ys[1] * c, ys[2] * c) if has_common_input else ys

    def scenario(call):
        leaves, seen = [rand(2) for _ in range(3)], []
        inputs = [x.cos() for x in leaves]
        for i, x in enumerate(inputs):
            x.register_hook(lambda _, i=i: seen.append(i))
        ys = call(*inputs)
        loss = sum(ys[j].square().sum() for j in used)
        first = torch.autograd.grad(loss, leaves, create_graph=True, allow_unused=True)
        hooks = sorted(seen)
        (loss + sum(g.square().sum() for g in first if g is not None)).backward()
        return hooks, *first, *(x.grad for x in leaves)

    alike(REFERENCE, fn, scenario)


def test_results_that_share_nothing_each_have_a_backward(target):
    def scenario(call):
        w, v = rand(3), rand(3)
        first, second = call(torch.randn(LENGTH, 3).double(), w, v)
        first.sum().backward()
        second.sum().backward()
        with pytest.raises(RuntimeError, match="second time"):
            first.sum().backward()
        return w.grad, v.grad

    alike(target, lambda xs, w, v: (roll(xs[0], xs, w), roll(xs[1], xs, v)), scenario)


def roots(xs, w):
    ys = []
    for x in xs:
        ys.append((x * w).sqrt())
    return ys


def large_roots(xs, w):
    total = 0
    for y in roots(xs, w):
        if y.min() > 0:
            total = total + y
    return total


def last_root(xs, w):
    y = xs[0]
    for x in xs:
        y = (x * w).sqrt()
    return y


def blows_up(xs, w):
    h, ys = xs[1], []
    for x in xs:
        h = (h @ torch.outer(w, w) + x).exp()
        ys.append(h)
    return ys[1]


def special(xs, w):
    ys = []
    for x in xs:
        ys.append(torch.lgamma(x * w))
    return ys[2]


LEAVES_VALUES_UNUSED = {
    "an item": lambda xs, w: roots(xs, w)[3],
    "the last item": lambda xs, w: roots(xs, w)[-1],
    "a slice": lambda xs, w: torch.stack(roots(xs, w)[1:]),
    "a returned list": roots,
    **{fn.__name__: fn for fn in (large_roots, last_root, blows_up, special)},
}


@pytest.mark.parametrize("name", LEAVES_VALUES_UNUSED)
@pytest.mark.parametrize("policy", ["auto", "sqrt", 2])
def test_an_unused_value_makes_no_nan(target, name, policy):
    def scenario(call):
        xs, w = leaf([[t / 9, t / 7] for t in range(LENGTH)]), leaf([0.5, 0.7])
        y = call(xs, w)
        gradients = torch.autograd.grad((y[5] if type(y) is list else y).sum(), (xs, w))
        assert all(g.isfinite().all() for g in gradients)
        return gradients

    alike(target, LEAVES_VALUES_UNUSED[name], scenario, checkpoint=policy)


def test_a_cotangent_that_happens_to_be_zero_keeps_its_derivative():
    """This `jvp` differentiates backward at a cotangent of zeros."""

    def scenario(call):
        args = rand(LENGTH, 2).exp(), rand(2).exp()
        return torch.autograd.functional.jvp(call, args, args)

    alike(REFERENCE, LEAVES_VALUES_UNUSED["an item"], scenario)


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (0, 2)])
def test_an_item_of_a_returned_list_can_be_written(shape):
    def fn(xs):
        h, ys = xs[0], []
        for x in xs:
            h = (h + x).sin()
            ys.append(h)
        return ys

    def scenario(call):
        ys = call(xs := rand(LENGTH, *shape))
        loss = ys[4].square().sum()
        ys[3] *= 2
        (loss + sum(ys).sum()).backward()
        return *ys, xs.grad

    alike(CPU, fn, scenario)


def test_what_eager_does_not_save_may_be_written_before_backward(target):
    def fn(xs, shift, w):
        h, ys = xs[0], []
        for x in xs:
            h = torch.tanh((h * w + shift).sin() + x)
            ys.append(h)
        return torch.stack(ys)

    def scenario(call):
        shift, w = torch.randn(3).double(), rand(3)
        ys = call(torch.randn(LENGTH, 3).double(), shift, w)
        shift += 1
        first = torch.autograd.grad(ys.sum(), w)
        ys = call(torch.randn(LENGTH, 3).double(), shift, w)
        return *first, *torch.autograd.grad(ys.relu_().sum(), w)

    alike(target, fn, scenario)


def test_statistics_are_those_of_the_call_and_not_of_backward():
    norm, x = nn.BatchNorm1d(3).double(), rand(5, 3)
    compiled = CPU.compile(norm)
    expected = torch.autograd.grad(norm.eval()(x).square().sum(), x)
    loss = compiled.eval()(x).square().sum()
    compiled.train()(x)
    torch.testing.assert_close(torch.autograd.grad(loss, x), expected)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_under_torchs_checkpoint(use_reentrant):
    def scenario(call):
        h, xs, w = rand(3), rand(LENGTH, 3), rand(3)
        ys = checkpoint(call, h.sin(), xs, w, use_reentrant=use_reentrant)
        sum(ys).sum().backward()
        return h.grad, xs.grad, w.grad

    alike(CPU, lambda h, xs, w: (y := roll(xs[0], xs, w), y * h), scenario)


def test_complex_state_at_a_second_batch_size(target):
    def fn(xs):
        h, ys = torch.complex(xs[0], xs[0]), []
        for x in xs:
            h = h * 0.5 + x
            ys.append(h.real)
        return torch.stack(ys)

    target.agree(fn, (rand(3, 3),), (rand(3, 4),))


def test_a_branch_that_decides_an_edge_is_listed_as_a_wait():
    def waits(fn):
        report = tritongrad.explain(Target("triton").compile(fn), rand(3), rand(3))
        return [wait.what for wait in report.waits]

    assert waits(lambda x, w: x * w if x[0] > 0 else x) == ["which inputs get a gradient"]
    assert waits(lambda x, w: x * w if x[0] > 0 else x + w) == []


def test_the_oracle_tells_none_from_zeros():
    cut, flat = (lambda x, w: x + w.detach().floor()), (lambda x, w: x + w.floor())
    for one, other in ((cut, flat), (flat, cut)):
        with pytest.raises(AssertionError, match="gradient of argument 1"):
            oracle.agree(lambda _, one=one: one, other, (rand(2), rand(2)))


IGNORING = {
    "addmm": lambda ignored, x: torch.addmm(ignored, x, x, beta=0),
    "addmv": lambda ignored, x: torch.addmv(ignored[0], x, x[0], beta=0),
    "addr": lambda ignored, x: torch.addr(ignored, x[0], x[1], beta=0),
    "baddbmm": lambda ignored, x: torch.baddbmm(ignored, x[None], x[None], beta=0),
    "uniform_": lambda ignored, x: (ignored * 2).uniform_(1, 1) * x,
    "normal_": lambda ignored, x: (ignored * 2).normal_(1, 0) * x,
    "exponential_": lambda ignored, x: (ignored * 2).exponential_().sign() * x,
}


@pytest.mark.parametrize("name", IGNORING)
def test_an_operand_whose_values_are_ignored_gets_zeros(name):
    REFERENCE.agree(IGNORING[name], (torch.full((3, 3), torch.nan).double(), rand(3, 3)), order=1)


def test_a_result_requires_grad_only_if_this_run_makes_it(target):
    def scenario(call):
        return [call(torch.tensor([x]).double(), rand(1)).requires_grad for x in (1, -1)]

    alike(target, lambda x, w: x * w if x > 0 else x * 2, scenario)


def best_so_far(best, xs, w):
    h = xs[0]
    for x in xs:
        h = torch.tanh(h * w + x)
        if h.sum() > 100:
            best = h
    return h, best


def test_a_state_that_a_run_leaves_alone_is_the_same_tensor(target):
    def scenario(call):
        best = rand(3).sin()
        return [call(best, rand(LENGTH + n, 3), rand(3))[1] is best for n in range(3)]

    alike(target, best_so_far, scenario)


def cleared_without_grad(h, xs, w):
    with torch.no_grad():
        h.zero_()
    return (roll(xs[0], xs, w) * 2,) * 2


def compared_with_the_last(h, xs, w):
    new = roll(xs[0], xs, w)
    return new, (new * h).sum()


@pytest.mark.parametrize("fn", [cleared_without_grad, compared_with_the_last])
def test_a_state_keeps_no_call_alive_that_it_does_not_come_from(fn):
    def scenario(call):
        h, w, batches = rand(3).sin(), rand(3), []
        for _ in range(5):
            h, _ = call(h, xs := rand(LENGTH, 3), w)
            batches.append(weakref.ref(xs))
        return [batch() is None for batch in batches]

    alike(CPU, fn, scenario)


def test_a_view_of_a_parameter_can_be_written_without_grad():
    def fn(row):
        with torch.no_grad():
            row.mul_(2)
        return row.sin()

    def scenario(call):
        call((w := rand(3, 2))[0]).sum().backward()
        return w, w.grad

    alike(CPU, fn, scenario)


def test_a_detached_result_shares_its_memory():
    def scenario(call):
        y, *detached = call(x := rand(3))
        for tensor in detached:
            tensor.zero_()
        return x, y, *(tensor.requires_grad for tensor in detached)

    alike(CPU, lambda x: (y := x * 2, y.detach(), x.detach()[1:]), scenario)


def test_an_untaken_branch_sends_nothing_under_a_transform():
    def scenario(call):
        def loss(x):
            return call(x, x.square().sum().sqrt()).sum()

        return [torch.func.grad(loss)(torch.full((3,), x).double()) for x in (0.0, 1.0)]

    alike(CPU, lambda x, norm: x / norm if norm > 0 else x * 1, scenario)


class IgnoresItsState(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w, h):
        return w + h

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def test_a_none_from_a_custom_backward_depends_on_the_run():
    def fn(h, xs, w):
        for x in xs:
            if x.sum() > 0:
                h = x + IgnoresItsState.apply(w, h)
        return h * 2

    signs = [(LENGTH, 1), (LENGTH, -1), (LENGTH + 1, 1), (LENGTH + 2, -1)]
    calls = [(rand(3), sign * torch.ones(n, 3).double(), rand(3)) for n, sign in signs]
    REFERENCE.agree(fn, *calls)


def states(h, xs, w):
    ys = [h]
    for t, x in enumerate(xs):
        if t == 4:
            h = h.detach()
        h = torch.tanh(h * w + x)
        ys.append(h)
    return ys


PICKS = {
    "the last": lambda ys: ys[-1],
    "near the end": lambda ys: ys[-3],
    "the first without": lambda ys: ys[5],
    "the last with": lambda ys: ys[4],
    "after the cut": lambda ys: torch.stack(ys[5:]),
    "across the cut": lambda ys: torch.stack(ys[4:-2]),
    "a tail": lambda ys: sum(ys[-2:]),
    "of a stack": lambda ys: torch.stack(ys)[-1],
}


@pytest.mark.parametrize("name", PICKS)
def test_only_the_items_that_are_picked_reach_an_input(name):
    calls = [(rand(3), rand(LENGTH + n, 3), rand(3)) for n in range(3)]
    REFERENCE.agree(lambda *args: PICKS[name](states(*args)), *calls)


def test_each_row_of_a_scan_reaches_what_any_does():
    def fn(xs, w):
        def step(t, x):
            return t + 1, tritongrad.cond(t < 2, lambda: x * w, lambda: x * 2)

        return tritongrad.scan(step, torch.tensor(0), xs)[1][-1]

    REFERENCE.agree(fn, (rand(4, 3), rand(3)))


def test_a_hook_that_misses_a_gradient_warns(recwarn):
    def fn(xs, w):
        h, total = xs[0], 0
        for x in xs:
            h = torch.tanh(h * w + x)
            total = total + h.sum()
        return h, total

    def warned(watched, used):
        results = REFERENCE.compile(fn)(rand(LENGTH, 3), rand(3))
        results[watched].retain_grad()
        recwarn.clear()
        results[used].sum().backward()
        return any("retain_grad" in str(warning.message) for warning in recwarn)

    assert [warned(0, 1), warned(0, 0), warned(1, 0)] == [True, False, False]


def test_an_unused_value_makes_no_nan_in_a_second_derivative():
    xs = leaf([[t / 9, t / 7] for t in range(LENGTH)])
    REFERENCE.agree(LEAVES_VALUES_UNUSED["an item"], (xs, leaf([0.5, 0.7])), order=2)


def test_a_function_that_turns_gradients_on_has_its_writes_recorded():
    def fn(total, w):
        unrecorded = w[1:]
        with torch.enable_grad():
            return total.add_(w.sin())[1:], unrecorded

    def scenario(call):
        with torch.no_grad():
            tail, unrecorded = call(total := torch.ones(3).double(), w := rand(3))
        return unrecorded.grad_fn is None, *torch.autograd.grad(total.sum() + tail.sum(), w)

    alike(REFERENCE, fn, scenario)


def test_a_view_made_under_no_grad_requires_grad_but_sends_none():
    def scenario(call):
        xs = rand(3, 2)
        with torch.no_grad():
            row = call(xs)
        return row.requires_grad, torch.autograd.grad(row.sin().sum(), xs, allow_unused=True)[0]

    alike(REFERENCE, lambda xs: xs[0], scenario)
