"""`gradients` inside a compiled function, against torch.autograd.grad run eagerly."""

import pytest
import torch

import tritongrad
from support.samples import programs
from support.targets import leaf, rand
from tritongrad import cond, gradients, scan, while_loop
from tritongrad.ir import parse


def autograd(ys, xs, grad_ys=None):
    return torch.autograd.grad(ys, xs, grad_ys, create_graph=True, allow_unused=True)


def agree_with_autograd(target, program, *args, order=2):
    """`program(grad)` makes the function, from either way to take a gradient."""
    target.agree(program(gradients), args, plain=program(autograd), order=order)
    torch.testing.assert_close(program(gradients)(*args), program(autograd)(*args))


def test_forces_from_an_energy(target):
    def program(grad):
        def forces(x, w):
            energy = (x[:, None] - x).square().sum(-1).add(1).rsqrt().sum() + (x @ w).tanh().sum()
            return -grad([energy], [x])[0]

        return forces

    agree_with_autograd(target, program, rand(4, 3), rand(3, 3))


def test_intermediates_seeds_and_unreached_values(target):
    def program(grad):
        def fn(x, seed, other):
            a = x.sin()
            twin = a.clone()
            b = (a * twin).exp()
            found = grad([b * a, b.sum()], [x, a, twin, b, other], [seed, None])
            assert found[-1] is None
            return list(found[:-1])

        return fn

    agree_with_autograd(target, program, rand(3), rand(3), rand(3))


def test_a_gradient_of_a_gradient_by_an_intermediate(target):
    def program(grad):
        def fn(x):
            middle = x.sin()
            (first,) = grad([(middle**3).sum()], [x])
            return list(grad([first.sum()], [x, middle]))

        return fn

    agree_with_autograd(target, program, rand(3))


@pytest.mark.slow_kernels
@pytest.mark.parametrize("name", ["newton", "gated", "joined_rnn"])
def test_through_loops_and_branches_twice_over(target, name):
    loop = getattr(programs, name)

    def program(grad):
        def fn(x, *rest):
            y = loop(x, *rest)
            (first,), (other,) = grad([y.sum()], [x]), grad([y.square().sum()], [x])
            return first, other, grad([first.square().sum()], [x])[0]

        return fn

    agree_with_autograd(target, program, *programs.arguments(loop, 3, 2, 2), order=1)


def test_an_inner_optimisation_loop(target):
    def program(grad):
        def fit(w, x, rate, n):
            def descend(i, w):
                loss = cond(i % 2 == 0, lambda: (x @ w).tanh().square().sum(), lambda: w.dot(w))
                return i + 1, w - rate * grad([loss], [w])[0]

            return while_loop(lambda i, w: i < n, descend, (0, w))[1]

        return fit

    agree_with_autograd(target, program, rand(3), rand(4, 3), leaf(0.1), torch.tensor(3), order=1)


def test_nothing_flows_through_stop_grads(target):
    def fn(x):
        a = x * 2
        b = a * a
        return gradients((a + b) * x, [x, a, b], stop_grads=[a])

    def by_hand(x):
        a = x * 2
        return [a + a * a, (1 + 2 * a) * x, x * 1]

    target.agree(fn, (rand(3),), plain=by_hand, order=2)
    x = rand(3)
    torch.testing.assert_close(fn(x), by_hand(x))


def test_a_tensor_made_to_require_grad(target):
    def fn(x, w):
        z = (x * 2).detach().requires_grad_()
        return gradients((z * w).sin() + x.requires_grad_().cos(), [z, x])

    x, w = torch.randn(3, dtype=torch.float64), rand(3)
    torch.testing.assert_close(target.compile(fn)(x, w), fn(x.detach(), w))
    assert x.requires_grad


def test_a_gradient_through_earlier_trips_is_refused():
    def fn(w, xs):
        def step(h, x):
            h = (h * w + x).sin()
            return h, gradients(h, w)[0]

        return scan(step, torch.ones_like(w), xs)

    with pytest.raises(tritongrad.CaptureError, match="stop_grads"):
        tritongrad.compile(fn, fullgraph=True)(rand(2), rand(3, 2))


@pytest.mark.parametrize(
    ("options", "error", "phrase"),
    [
        ({"group_aggregations": 0}, ValueError, "1 to 8"),
        ({"group_aggregations": 9}, ValueError, "1 to 8"),
        ({"grad_ys": [None, None]}, tritongrad.InputError, "gradients got 2 grad_ys for 1 ys"),
        ({"grad_ys": torch.ones(2)}, tritongrad.InputError, r"float32\[2\].*float64\[3\]"),
    ],
)
@pytest.mark.parametrize("wrap", [tritongrad.compile, lambda fn: fn])
def test_bad_arguments(wrap, options, error, phrase):
    with pytest.raises(error, match=phrase):
        wrap(lambda x: gradients(x.sin(), x, **options))(rand(3))


def test_a_custom_backward_of_the_wrong_shape_is_named():
    class Wrong(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, g):
            return g[:2]

    with pytest.raises(tritongrad.CaptureError, match=r"Wrong.backward returned f64\[2\]"):
        tritongrad.compile(lambda x: gradients(Wrong.apply(x), x), fullgraph=True)(rand(3))


def fan_out(group):
    def fn(x, ws):
        return gradients([x @ w for w in ws], x, group_aggregations=group)[0]

    return fn


@pytest.mark.parametrize(("group", "sums"), [(1, 7), (2, 4), (4, 2), (8, 1)])
def test_each_group_is_summed_as_soon_as_it_is_complete(target, group, sums):
    args = rand(2, 3), [rand(3, 3).detach() for _ in range(8)]
    target.agree(fan_out(group), args)
    host = tritongrad.explain(fan_out(group), *args).host["forward"].splitlines()
    order = "".join(
        "m" if "matmul" in line else "s" for line in host if "matmul" in line or "_map_" in line
    )
    assert order.count("s") >= sums and "m" * (max(group, 2) + 1) not in order


def test_half_contributions_are_summed_in_float32(target):
    def fn(x, scales):
        return gradients([x * scale for scale in scales], x)[0]

    scales = [torch.tensor([s], dtype=torch.bfloat16) for s in (1, 1, 1, 1, 256, 1, 1, 1, 1)]
    assert target.compile(fn)(leaf([1.0], torch.bfloat16), scales) == 264


@pytest.mark.parametrize("weights_first", [True, False])
@pytest.mark.parametrize("on_the_left", [True, False])
def test_the_order_of_a_matmuls_gradients(weights_first, on_the_left):
    def fn(x, w):
        y = w.T @ x.sin().T if on_the_left else x.sin() @ w
        return gradients(y, [x, w], custom_matmul_grad=weights_first)

    expanded = parse(tritongrad.explain(fn, rand(2, 3), rand(3, 5)).stages["expand_gradients"])
    sizes = [op.result.type.numel for op in expanded.ops if op.name == "dot"][1:]
    assert sizes == ([15, 6] if weights_first else [6, 15])


def test_a_carry_is_not_the_tensor_that_it_started_as(target):
    def fn(x):
        return scan(lambda c, _: (c - 0.1 * gradients(c * x, c)[0], None), x, None, length=1)[0]

    x = leaf([1.0])
    assert fn(x).item() == target.compile(fn)(x).item() == 0.9


def test_torch_func_inside_gives_the_same():
    def fn(x):
        return torch.func.grad(torch.sin)(x), gradients(x.sin(), x)[0]

    ours, theirs = tritongrad.compile(fn, fullgraph=True, target="reference")(leaf(0.0))
    assert ours == theirs == 1
