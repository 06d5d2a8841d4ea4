"""`torch.autograd.grad` in a compiled function gives what it gives eagerly."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import grad

import tritongrad
from support.inner_gradients import REFERENCE, STEPS, arguments, energy, lost_loops, named
from support.targets import rand


def maml(w, xs):
    fast = [w, xs[0] * 2]
    for x in xs:
        loss = F.mse_loss(torch.tanh(x * fast[0]) * fast[1], x)
        grads = grad(loss, fast, create_graph=True)
        fast = [w - 0.1 * g for w, g in zip(fast, grads, strict=True)]
    return fast, grad((fast[0] * fast[1]).sum(), fast)


def first_order_maml(w, xs):
    fast = {"w": w, "b": xs[0] + 1}
    for x in xs:
        grads = grad(energy(fast["w"], x + fast["b"]), fast.values())
        fast = {k: p - 0.1 * g for (k, p), g in zip(fast.items(), grads, strict=True)}
    return fast


def hamiltonian(q, xs):
    p, path = torch.zeros_like(q), []
    for x in xs:
        (slope,) = grad(energy(q, x), q, create_graph=True)
        p = p - 0.1 * slope
        q = q + 0.1 * p
        path.append(q)
    return torch.stack(path)


def both_halves(q, xs):
    p = xs[0] * 1
    for x in xs:
        dq, dp = grad(energy(q, x) * (1 + p.square().sum()), (q, p), create_graph=True)
        q, p = q + 0.01 * dp, p - 0.01 * dq
    return q, p


def by_an_intermediate(w, xs):
    h = w
    for x in xs:
        a = torch.tanh(h + x)
        h = h + grad(a.sin() * w, a, grad_outputs=x, create_graph=True)[0]
    return h


def by_a_parameter_on_each_step(w, xs):
    total = 0
    for x in xs:
        total = total + grad(energy(w, x), w, create_graph=True)[0].square()
    return total


def nested(w, xs):
    for x in xs:
        (first,) = grad(energy(w, x), w, create_graph=True)
        (second,) = grad(first, w, torch.ones_like(w), create_graph=True)
        w = w - 0.1 * first / (1 + second.square())
    return w


def through_a_loop(w, xs):
    h = torch.zeros_like(w)
    for x in xs:
        h = torch.tanh(h * w + x)
    return grad([h.sum(), h], [w, xs], [None, xs[0]], create_graph=True)


def twice_by_one_graph(w, xs):
    for x in xs:
        y = (w * x).sin()
        a, b = grad(y[0], w, retain_graph=True)[0], grad(y[1], w)[0]
        w = w * 0.9 + a - b
    return w


def unused(w, xs):
    for x in xs:
        other = x * 2
        g, none = grad(energy(w, x), [w, other], allow_unused=True, create_graph=True)
        _, zeros = grad(energy(w, x), [w, other], materialize_grads=True)
        w = w - 0.1 * g + zeros + (1 if none is None else none)
    return w


def until_converged(w, xs):
    g = torch.ones_like(w)
    while g.abs().max() > 0.05:
        (g,) = grad((w - xs[0]).square().sum(), w, create_graph=True)
        w = w - 0.2 * g
    return w


def tasks_and_steps(w, xs):
    total = 0
    for x in xs:
        fast = w
        for _ in range(STEPS):
            fast = fast - 0.1 * grad(energy(fast, x), fast, create_graph=True)[0]
        total = total + energy(fast, -x)
    return total


def with_a_graph_under_no_grad(w, xs):
    for x in xs:
        loss = energy(w, x)
        with torch.no_grad():
            (g,) = grad(loss, w, create_graph=True)
        w = w - 0.1 * g
    return w


def near_the_start(w, xs):
    """On the first iteration `fast` is `w`, so the two cancel."""
    fast = w
    for x in xs:
        loss = energy(fast, x) + (fast - 0.5 * w).square().sum()
        fast = fast - 0.1 * grad(loss, fast, create_graph=True)[0]
    return fast


def from_a_copy_of_the_start(w, xs):
    fast, other = w, w * 2
    for x in xs:
        a, b = grad(energy(fast, x * other), [fast, other], create_graph=True)
        fast, other = fast - 0.1 * a, other - 0.1 * b
    return fast


def by_one_of_two_stacks(w, xs):
    hs = []
    for x in xs:
        hs.append(x * w)
    a, b = torch.stack(hs), torch.stack(hs)
    return grad((a * b).sum(), a)


@pytest.mark.parametrize(
    **named(
        *(first_order_maml, both_halves, by_an_intermediate, by_a_parameter_on_each_step, nested),
        *(through_a_loop, twice_by_one_graph, unused, until_converged, with_a_graph_under_no_grad),
        *(near_the_start, from_a_copy_of_the_start, by_one_of_two_stacks),
    )
)
def test_the_loop_stays_a_loop(fn):
    REFERENCE.agree(fn, arguments())
    assert not lost_loops(fn, *arguments())


@pytest.mark.slow
@pytest.mark.parametrize(**named(maml, hamiltonian, tasks_and_steps, near_the_start))
def test_other_lengths_and_second_derivatives(fn):
    REFERENCE.agree(fn, *map(arguments, (STEPS, 3, 1)), order=2)
    assert not lost_loops(fn, *arguments())


@pytest.mark.slow_kernels
@pytest.mark.parametrize(**named(maml, hamiltonian))
def test_one_kernel_each_way(target, fn):
    target.agree(fn, arguments())
    if target.name != "reference":
        plans = {(x.direction, x.schedule) for x in target.explain(fn, *arguments()).schedules}
        assert {way for way, _ in plans} == {"forward", "backward"}
        assert "stepped" not in {schedule for _, schedule in plans}


def one_carry_from_another(q, xs):
    p = xs[0] * 1
    for x in xs:
        (g,) = grad(energy(q, x * p), q, create_graph=True)
        q = q + 0.1 * p
        p = p - 0.1 * g * q
    return p


def by_a_parameter_through_time(w, xs):
    h, total = xs[0], 0
    for x in xs:
        h = torch.tanh(h * w + x)
        total = total + grad(h.sum(), w, retain_graph=True)[0]
    return total


def only_through_time(w, xs):
    h, total = xs[0] * 1, 0
    for x in xs:
        (g,) = grad(h.sin().sum(), w, allow_unused=True, retain_graph=True)
        total, h = total + (x if g is None else g), h * w
    return total


def by_the_last_item(w, xs):
    hs = []
    for x in xs:
        w = torch.tanh(w + x)
        hs.append(w)
    return grad(torch.stack(hs).square().sum() + w.sum(), w)


def by_an_earlier_item(w, xs):
    hs = []
    for x in xs:
        w = torch.tanh(w + x)
        hs.append(w)
    return grad(w.sum(), hs[1])


def by_each_piece(w, xs):
    rows, total = torch.cat([xs, xs, xs]).unbind(), 0
    outer = (rows[0] * rows[1] * w).sum()
    for row in rows:
        total = total + grad(outer + row.square().sum(), row, retain_graph=True)[0]
    return total


def by_the_previous_state(w, xs):
    h, previous, total = w * 2, w * 3, 0
    for x in xs:
        (g,) = grad((h + previous).sin().sum(), previous, retain_graph=True)
        previous, h, total = h, torch.tanh(h + x), total + g
    return total


@pytest.mark.parametrize(
    **named(
        *(one_carry_from_another, by_a_parameter_through_time, only_through_time),
        *(by_the_last_item, by_an_earlier_item, by_each_piece, by_the_previous_state),
    )
)
def test_a_path_through_an_earlier_iteration_unrolls_the_loop(fn):
    REFERENCE.agree(fn, arguments(3))
    assert lost_loops(fn, *arguments(6))


def by_a_result_that_may_be_its_source(w, xs):
    y = w if xs[0, 0] > 0 else w * 2
    return grad((y * w).sum(), y)


def none_on_one_path(w, xs):
    y = w * 2 if xs[0, 0] > 0 else xs[0]
    return grad(y.sum(), w, allow_unused=True)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (by_a_result_that_may_be_its_source, "also flows through what .* a branch passes on"),
        (none_on_one_path, "a tensor decides whether this gradient is None"),
        (lambda w, xs: grad(w * 2, w, xs, is_grads_batched=True), "is_grads_batched"),
    ],
)
def test_what_cannot_be_known_is_refused(fn, message):
    with pytest.raises(tritongrad.CaptureError, match=message):
        REFERENCE.compile(fn)(*arguments())


@pytest.mark.parametrize(
    "fn",
    [
        lambda w, xs: grad(w * 2, w),
        lambda w, xs: grad(w.sum(), xs),
        lambda w, xs: grad(w.sum(), w.detach()),
        lambda w, xs: grad(w.detach().sum(), w),
        lambda w, xs: grad(w * 2, w, xs),
    ],
)
def test_a_mistake_raises_what_it_does_eagerly(fn):
    with pytest.raises(RuntimeError) as eager:
        fn(*arguments())
    with pytest.raises(RuntimeError) as compiled:
        REFERENCE.compile(fn)(*arguments())
    assert type(compiled.value) is type(eager.value)
    assert str(compiled.value)[-40:] == str(eager.value)[-40:]


@pytest.mark.parametrize("is_leaf", [True, False])
@pytest.mark.parametrize("allow_unused", [False, True])
def test_a_path_outside_the_call_is_noticed_on_each_call(is_leaf, allow_unused):
    def fn(w, h):
        return grad((h * (1 if allow_unused else w)).sum(), w, allow_unused=allow_unused)[0]

    w, other = (rand(3).requires_grad_() for _ in range(2))
    w = w if is_leaf else w * 2
    compiled = tritongrad.compile(fn, target="reference")
    torch.testing.assert_close(compiled(w, other.sin()), fn(w, other.sin()))
    with pytest.warns(tritongrad.FallbackWarning, match="computed outside the call"):
        found = compiled(w, w.sin())
    torch.testing.assert_close(found, fn(w, w.sin()))


def step(q, p, is_from_the_new_q=True):
    (g,) = grad(energy(q.requires_grad_(), p), q, create_graph=True)
    new = q + 0.1 * p
    return new, p - g * (new if is_from_the_new_q else q)


def test_a_step_takes_its_own_results_if_they_are_independent():
    q, xs = arguments()
    compiled = tritongrad.compile(fn := lambda q, p: step(q, p, False), target="reference")
    torch.testing.assert_close(compiled(*compiled(q, xs[0])), fn(*fn(q, xs[0])))


def step_from_a_copy(q, p):
    return step(q if q.requires_grad else q.detach(), p)


@pytest.mark.parametrize(
    "fn, requires_grad", [(step, True), (step, False), (step_from_a_copy, False)]
)
def test_a_step_whose_results_depend_on_each_other_runs_in_python(fn, requires_grad):
    q, xs = arguments(requires_grad=requires_grad)
    compiled = tritongrad.compile(fn, target="reference")
    with pytest.warns(tritongrad.FallbackWarning, match="is given its own results"):
        found = compiled(*compiled(*compiled(q, xs[0])))
    torch.testing.assert_close(found, fn(*fn(*fn(q, xs[0]))))


def test_a_path_that_an_earlier_call_has_lost_is_named():
    q, xs = arguments()
    first = (whole := REFERENCE.compile(step))(q, xs[0])
    with pytest.raises(tritongrad.CaptureError, match="an earlier compiled call"):
        whole(*first)
    fn = lambda q, p: step(q, p)[1]  # noqa: E731
    with pytest.warns(tritongrad.FallbackWarning, match="an earlier compiled call"):
        torch.testing.assert_close(tritongrad.compile(fn, target="reference")(*first), fn(*first))


def test_a_gradient_hook_is_not_passed_over():
    w, compiled = rand(3).requires_grad_(), REFERENCE.compile(lambda w: grad(w.sin().sum(), w))
    compiled(w)
    w.register_hook(lambda g: 2 * g)
    with pytest.raises(tritongrad.CaptureError, match="gradient hook"):
        compiled(w)


@pytest.mark.slow
def test_by_the_parameters_of_a_module():
    class Penalty(torch.nn.Linear):
        def forward(self, x):
            loss = super().forward(x).tanh().sum()
            return sum(g.square().sum() for g in grad(loss, self.parameters(), create_graph=True))

    REFERENCE.agree(Penalty(3, 2).double(), [rand(4, 3)])
