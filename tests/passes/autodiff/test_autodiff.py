"""What the autodiff passes save, recompute and dump."""

import pytest
import torch

import tritongrad
from support.samples import programs
from support.targets import leaf, rand
from tritongrad import cond, recompute, scan, while_loop
from tritongrad.ir import Loop, parse
from tritongrad.ir.nodes import walk


def stage(name, fn, *args):
    return parse(tritongrad.explain(fn, *args).stages[name])


def names(ops):
    return [op.name for op in walk(ops)]


def test_a_while_becomes_a_taping_while_and_a_counted_scan():
    args = programs.arguments(programs.newton, 3, 2, 4)
    forward, linear = (
        op
        for op in stage("insert_accumulators", programs.newton, *args).ops
        if isinstance(op, Loop)
    )
    assert forward.name == "while" and linear.name == "scan" and linear.trips == forward.trips
    assert [x.whole for x in linear.xs] == [y.whole for y in forward.ys]
    (backward,) = (
        op for op in stage("transpose", programs.newton, *args).ops if isinstance(op, Loop)
    )
    assert backward.reverse


def test_only_what_varies_is_taped():
    def fn(h, xs, w):
        def step(h, x):
            return torch.sin(h * w.exp() * x.cos()), None

        return scan(step, h, xs)[0]

    # Not w, which is constant; nor exp(w), which is hoisted; nor x, which is read again.
    assert tritongrad.explain(fn, rand(3), rand(10, 3), rand(3)).saved_bytes == 10 * 3 * 8


def test_a_linear_loop_tapes_nothing():
    def fn(h, xs):
        return scan(lambda h, x: (0.5 * h + x, None), h, xs)[0]

    assert tritongrad.explain(fn, rand(3), rand(10, 3)).saved_bytes == 0


def test_a_value_with_no_gradient_is_not_differentiated():
    def fn(a, b, xs):
        return scan(lambda s, x: ((s[0].sin() * x, s[1].tanh()), None), (a, b), xs)[0]

    linear = stage("linear", fn, rand(3), torch.randn(3), torch.randn(4, 3).double())
    (loop,) = (op for op in linear.ops if isinstance(op, Loop))
    assert len(loop.carries) == 1 and "tanh" not in names(linear.ops)


def test_the_smaller_side_of_a_broadcast_is_taped():
    def fn(h, w):
        def step(h, _):
            return (h[:, None] * w).sin().sum(0), None

        return scan(step, h, None, length=5)[0]

    assert tritongrad.explain(fn, rand(8), rand(8, 8)).saved_bytes == 5 * 8 * 8


def test_a_ragged_inner_loop_is_replayed_for_its_taped_count():
    def fn(h, counts):
        def step(h, n):
            return while_loop(lambda i, h: i < n, lambda i, h: (i + 1, h.sin()), (0, h))[1], None

        return scan(step, h, counts)[0]

    backward = names(stage("transpose", fn, rand(3), torch.tensor([2, 0, 5])).ops)
    assert backward.count("scan") == 3 and "while" not in backward


def test_a_branch_makes_its_own_zeros():
    def fn(p, a, b):
        return cond(p, lambda: a.sin(), lambda: b.cos())

    backward = stage("transpose", fn, torch.tensor(True), rand(3), rand(3))
    (branching,) = (op for op in backward.ops if op.name == "cond")
    for branch in branching.regions:
        gradients = [x for x in branch.results if x.dtype.is_floating_point]
        assert sum(x.constant == 0 and x in branch.defined for x in gradients) == 1


def block(x, w):
    return ((x @ w).tanh() @ w).softmax(-1) @ w


def test_recompute_saves_only_its_inputs(target):
    args = rand(4, 8), rand(8, 8)
    target.agree(recompute(block), args, plain=block, order=2)
    assert tritongrad.explain(recompute(block), *args).saved_bytes == 0
    assert tritongrad.explain(block, *args).saved_bytes > 0
    assert names(stage("disconnect_recompute", recompute(block), *args).ops).count("recompute") == 2


@pytest.mark.parametrize("way", ["recompute", "loop option", "compile option"])
def test_recompute_in_a_loop_tapes_only_the_state(target, way):
    def fn(h, w):
        body = recompute(block) if way == "recompute" else block
        policy = "state" if way == "loop option" else None
        return scan(lambda h, _: (body(h, w), None), h, None, length=5, checkpoint=policy)[0]

    compiled = target.compile(fn, checkpoint="state" if way == "compile option" else "auto")
    args = rand(4, 8), rand(8, 8)
    target.agree(compiled, args, plain=fn)
    assert tritongrad.explain(compiled, *args).saved_bytes == 5 * 4 * 8 * 8


def test_a_loop_inside_recompute(target):
    args = programs.arguments(programs.newton, 4, 2, 3)
    target.agree(recompute(programs.newton), args, plain=programs.newton, order=2)
    assert tritongrad.explain(recompute(programs.newton), *args).saved_bytes == 0


def test_gradgradcheck_through_an_unbounded_while(target):
    compiled = target.compile(programs.newton)
    assert torch.autograd.gradgradcheck(compiled, (rand(2), torch.tensor(3)))


def test_a_third_derivative(target):
    target.agree(programs.newton, (rand(2), torch.tensor(3)), order=3)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, ignored):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g.clamp(-1, 1), None


def test_a_users_backward_gets_each_trips_gradient_and_not_their_sum(target):
    def fn(w, xs):
        return sum([Clipped.apply(w, None) * x for x in xs])

    target.agree(fn, (rand(3), 100 * rand(20, 3).detach()))


def test_a_gradient_of_none_meets_no_derivative(target):
    target.agree(lambda x, s: Clipped.apply(x, s.sqrt()) + s, (rand(2), leaf([0.0, 1.0])))


@pytest.mark.parametrize("trips", [1, 3])
@pytest.mark.parametrize("op", [lambda a, b: a @ b.log(), lambda a, b: a * torch.inf])
def test_an_untaken_branch_makes_no_nan_through_an_infinite_factor(target, op, trips):
    def fn(a, bs):
        total = a.sum()
        for b in bs:
            if (y := op(a, b)).isfinite().all():
                total = total + y.sum()
        return total

    bs = torch.rand(trips, 20, 20, dtype=torch.float64)
    bs[0, 0, 0] = 0
    target.agree(fn, (rand(20, 20), bs))


def test_rows_that_no_trip_reads_make_no_nan(target):
    def fn(x, flags):
        roots, total = x.sqrt(), x.sum()
        for t in range(len(x)):
            if flags[t] > 0:
                total = total + roots[t]
        return total

    target.agree(fn, (leaf([0.0] * 9), -torch.ones(9)))


def test_a_float32_total_of_float16_sums_does_not_overflow(target):
    def fn(xs):
        total = torch.zeros(())
        for x in xs:
            total = total + x.sum().float()
        return total

    target.agree(fn, [torch.full((40, 4), 1000.0, dtype=torch.float16)])


def test_a_remainder_by_zero_stays_in_a_loop_that_does_not_run(target):
    def fn(a, b, n):
        while n > 0:
            n = n - 1 - a % b
        return n

    target.agree(fn, [torch.tensor(n) for n in (5, 0, 0)])


def test_two_gradients_never_share_memory(target):
    a, b, x = rand(1, 1, 4), rand(1, 4), rand(2, 3, 4).detach()

    def fn(a, b):
        return (x + a + b).tanh().sum()

    for _ in range(2):
        target.compile(fn)(a, b).backward()
    once = torch.autograd.grad(fn(a, b), (a, b))
    torch.testing.assert_close((a.grad, b.grad), (2 * once[0], 2 * once[1]))
