"""A tensor that goes through a loop or a branch keeps all that Python can see of it."""

import operator

import pytest
import torch
from fuzz.captures import watching
from torch import nn

import tritongrad
from support.oracle import agree

# How each program must be compiled, besides agreeing with eager.
LOOP, PEELED, UNROLLED, REFUSED = {}, {}, {}, {}


def among(table):
    return lambda fn: table.setdefault(fn.__name__, fn)


def calls():
    """A tensor decides differently in the two."""
    w = nn.Parameter(torch.rand(3) + 0.5)
    return [(sign * torch.randn(12, 4, 3), w) for sign in (1, -1)]


# Identity


@among(LOOP)
def the_next_value_is_an_argument(xs, w):
    h, now = xs[0], 1 - w
    for x in xs:
        h = torch.tanh(h * now + x)
        now = 1 - w if now is w else w
    return h


@among(LOOP)
def weights_alternate(xs, w):
    even, odd = w, 1 - w
    h, now = xs[0], even
    for x in xs:
        h = torch.tanh(h * now + x)
        now = odd if now is even else even
    return h


@among(LOOP)
def two_carries_start_as_one_tensor(xs, w):
    h = previous = torch.zeros(4, 3)
    for x in xs:
        h, previous = (x * w if h is previous else h - 0.5 * previous + x), h
    return h


@among(LOOP)
def two_carries_become_one_tensor(xs, w):
    a, b = xs[0], xs[1]
    for x in xs:
        y = a * w + (x if a is not b else -x)
        a, b = y, (y if x.sum() > 0 else b)
    return a + b


@among(LOOP)
def tensors_of_two_iterations_differ(xs, w):
    a, b, total = xs[0], xs[1], 0
    for x in xs:
        total = total + (w.sum() if operator.is_(a, b) else x.sum())
        a, b = x * w, a
    return total


@among(LOOP)
def result_is_the_start_if_nothing_replaced_it(xs, w):
    best = start = torch.zeros(4, 3)
    for x in xs:
        if x[0, 0] > 1.4:
            best = x * w
    return w * 2 if best is start else best.sum(0)


@among(LOOP)
def result_is_surely_not_the_start(xs, w):
    h = start = torch.zeros(4, 3)
    for x in xs:
        y = torch.tanh(h * w + x)
        assert y is not h
        h = y
    assert h is not start
    return h


@among(LOOP)
def identity_in_an_inner_loop(xs, w):
    total = 0
    for x in xs:
        h = first = x * w
        for t in range(len(xs)):
            h = h + 1 if h is first else 0.5 * h + t
        total = total + h
    return total


@among(LOOP)
def identity_in_a_scan(xs, w):
    start = torch.zeros(4, 3)
    return tritongrad.scan(lambda h, x: (x if h is start else h + x, h * w), start, xs)


@among(UNROLLED)
def carry_is_a_key(xs, w):
    other = 1 - w
    gains, h, now = {w: 0.5, other: 2.0}, xs[0], w
    for t, x in enumerate(xs):
        h = torch.tanh(h * now * gains[now] + x)
        now = other if t % 2 else w
    return h


@among(UNROLLED)
def id_of_a_carry_is_a_key(xs, w):
    h = xs[0] * 1
    gains = {id(h): 3.0}
    start = h
    for x in xs:
        h = torch.tanh(gains.get(id(h), 1.0) * h * w + x)
    return h + start


@among(UNROLLED)
def item_of_a_list_is_compared(xs, w):
    h, hs = xs[0], []
    for x in xs:
        h = torch.tanh(h * w + x)
        hs.append(h)
    return h if hs[11] is h else -h


@among(REFUSED)
def key_that_a_tensor_chooses(xs, w):
    other = 1 - w
    chosen = w if xs.sum() > 0 else other
    return chosen * {w: 1.0, other: 2.0}[chosen]


# History


@among(LOOP)
def start_needs_no_gradient(xs, w):
    h, penalty = torch.ones(4, 3), torch.zeros(())
    for x in xs:
        if (2 * h).requires_grad:
            penalty = penalty + h.square().sum()
        h = torch.tanh(h * w + x)
    return h, penalty


@among(LOOP)
def state_is_detached_now_and_then(xs, w):
    h = xs[0] * w
    for t, x in enumerate(xs):
        if t % 4 == 3:
            h = h.detach()
        h = torch.tanh(h * w + (x if h.requires_grad else -x))
    return h


@among(LOOP)
def state_never_needs_a_gradient(xs, w):
    h = xs[0]
    for x in xs:
        assert not h.requires_grad and h.is_leaf
        h = torch.tanh(h + x)
    assert not h.requires_grad
    return h * w


@among(LOOP)
def result_and_stack_need_a_gradient(xs, w):
    h, hs, buffer = xs[0], [], torch.zeros_like(xs)
    for t, x in enumerate(xs):
        buffer[t] = h = torch.tanh(h * w + x)
        hs.append(h)
    assert h.requires_grad and torch.stack(hs).requires_grad and buffer.requires_grad
    return h


@among(LOOP)
def history_written_in_place(xs, w):
    total = torch.zeros(4, 3)
    for x in xs:
        total += x * w if total.requires_grad else 3 * x * w
    return total


@among(LOOP)
def choice_under_no_grad_keeps_its_history(xs, w):
    candidates = xs[0] * w, xs[1] * w
    with torch.no_grad():
        best = candidates[0]
        for x in xs:
            if x[0, 0] > 1.4:
                best = candidates[1]
    return best * 2


@among(LOOP)
def gradient_is_enabled_inside_no_grad(xs, w):
    h = xs[0]
    with torch.no_grad():
        for x in xs:
            with torch.enable_grad():
                h = torch.tanh(h * w + x)
    return h


@among(LOOP)
def loop_under_no_grad_drops_the_history(xs, w):
    h = xs[0] * w
    with torch.no_grad():
        for x in xs:
            h = torch.tanh(h * w + x)
    assert not h.requires_grad
    return h, h * w


# Layout


@among(LOOP)
def state_stays_transposed(xs, w):
    h = xs[0].T
    for x in xs:
        h = 0.5 * h + (x * w).T
    copy = h.contiguous()
    copy[0, 0] = 0
    return h, copy, h.stride(), h.T.view(-1)


@among(LOOP)
def layout_changes_unnoticed(xs, w):
    h = w.expand(4, 3)
    for x in xs:
        h = torch.tanh(h.reshape(-1) + x.view(-1)).view(4, 3)
    return h


@among(PEELED)
def start_is_strided(xs, w):
    h = xs[:4, 0]
    for x in xs:
        h = torch.tanh(h * w + (x if h.is_contiguous() else -x))
    return h


@among(PEELED)
def write_reaches_the_state_from_the_second_iteration(xs, w):
    h = xs[:3, :, 0].clone().T
    for x in xs:
        h.reshape(-1)[0] = 0
        h = (x + h).contiguous() + w.detach()
    return h * w


@among(UNROLLED)
def layout_alternates(xs, w):
    h = torch.ones(3, 3)
    for x in xs:
        y = h * 2
        y.flatten()[1] = 0.0
        h = (y + x[0] * w).T
    return h


# Numbers that become tensors


@among(LOOP)
def number_is_only_broadcast(xs, w):
    h, total, best = 0.0, 0, -1e9
    for x in xs:
        h = torch.tanh(h * w + x)
        total += h
        best = max(best, h.sum())
    return total.mean(0), best


@among(LOOP)
def sum_is_a_tensor_after_the_loop(xs, w):
    total = 0
    for x in xs:
        total += (x * w).sum()
    return total if torch.is_tensor(total) and hasattr(total, "shape") else None


@among(LOOP)
def sum_of_chosen_items_is_reduced(xs, w):
    total = 0
    for x in xs:
        if x.sum() > 0:
            total = total + x * w
    return (total / 2).sum()


@among(PEELED)
def narrow_product_is_summed(xs, w):
    alive, cost = 1.0, 0
    for x in xs:
        cost = cost + (alive * w).sum()
        alive = alive * torch.sigmoid(x)
    return cost


@among(PEELED)
def two_taps_start_as_numbers(xs, w):
    last, before, cost = 1.0, 2.0, 0
    for x in xs:
        cost = cost + (before * w).softmax(0).square().sum()
        last, before = x * last, last
    return cost


@among(PEELED)
def number_meets_a_tensor_of_fewer_axes_first(xs, w):
    h, count = 0, 0
    for x in xs:
        count += (h + w).numel()
        h = h + x
    return h * count


@among(PEELED)
def number_is_the_carry_of_a_reversed_scan(xs, w):
    def step(alive, x):
        return alive * x.sigmoid(), (alive * w).sum()

    return tritongrad.scan(step, 1.0, xs, reverse=True)


@among(LOOP)
def number_is_the_carry_of_a_while_loop(xs, w):
    return tritongrad.while_loop(lambda i, _: i < 3, lambda i, s: (i + 1, s + xs[i] * w), (0, 0.0))


@among(LOOP)
def class_is_tested_after_a_branch(xs, w):
    h, bias = xs[0], 0
    for x in xs:
        if x.sum() > 1:
            bias = x * w
        h = torch.tanh(h + bias.sum(0) if torch.is_tensor(bias) else h * w - 1)
    return h * (2 if isinstance(bias, int) else 3)


@among(PEELED)
def class_is_tested(xs, w):
    v = -0.5
    for x in xs:
        v = torch.full_like(x, v) if isinstance(v, float) else 0.8 * v + x * w
    return v


@among(PEELED)
def number_has_two_names(xs, w):
    total, change = 0.0, torch.zeros(4, 3)
    for x in xs:
        before = total
        total += x
        change = change + (total - before) * w
    return change


@among(PEELED)
def number_in_a_loop_that_a_tensor_ends(xs, w):
    alive, cost, step = 1.0, torch.zeros(()), torch.zeros(())
    while step < xs.abs().max():
        cost = cost + (alive * w).sum()
        alive, step = alive * xs[0].sigmoid(), step + 0.5
    return cost


@among(PEELED)
def number_in_a_loop_that_a_tensor_counts(xs, w):
    alive, cost = 1.0, torch.zeros(())
    for t in range((xs[:, 0, 0] > 0).sum()):
        cost = cost + (alive * w).sum()
        alive = alive * xs[t].sigmoid()
    return cost


@among(UNROLLED)
def state_is_reset_to_a_number(xs, w):
    h, cost = xs[0], 0
    for t, x in enumerate(xs):
        cost = cost + (h * w).sum()
        h = 1.0 if t % 5 == 2 else h * x.sigmoid()
    return cost


@among(REFUSED)
def tensor_chooses_a_number(xs, w):
    gain = xs[0] if xs.sum() > 0 else 1.0
    return (gain * w).sum()


@among(UNROLLED)
def contiguous_is_the_same_tensor_in_turn(xs, w):
    h = xs[0, :3] * w
    for x in xs:
        h = torch.tanh(h * (0.5 if h.contiguous() is h else 2) + x[0]).T
    return h


# Attributes and classes


@among(LOOP)
def attribute_is_the_same_on_each_iteration(xs, w):
    h = xs[0] * 1
    h.gain = 0.5
    for x in xs:
        h = torch.tanh(h.gain * h * w + x)
        h.gain = 0.5
    return h * h.gain


@among(PEELED)
def attribute_is_missing_at_first(xs, w):
    h = xs[0]
    for x in xs:
        h = torch.tanh(getattr(h, "gain", 0.0) * h * w + x)
        h.gain = 0.5
    return h


@among(PEELED)
def start_is_a_parameter(xs, w):
    h = w
    for x in xs:
        h = torch.tanh(h + x[0]) * (2 if isinstance(h, nn.Parameter) or h.is_leaf else 1)
    return h


@among(UNROLLED)
def attribute_counts(xs, w):
    h = xs[0] * 1
    h.age = 1
    for x in xs:
        age = h.age
        h = torch.tanh(h * w / age + x)
        h.age = age + 1
    return h


@among(UNROLLED)
def attribute_is_set_on_one_iteration(xs, w):
    h = xs[0] * 1
    for t, x in enumerate(xs):
        if t == 2:
            h.gain = 0.7
        h = torch.tanh(h * w * getattr(h, "gain", 0.25) + x)
    return h


@among(UNROLLED)
def attribute_of_an_outer_tensor_counts(xs, w):
    h = scale = w * 1
    scale.uses = 0
    for x in xs:
        scale.uses += 1
        h = torch.tanh(h * scale + x[0])
    return h / scale.uses


@among(REFUSED)
def a_tensor_decides_whether_an_attribute_is_set(xs, w):
    h = xs[0] * w
    if xs.abs().sum() > 0:
        h.gain = 0.7
    return h * getattr(h, "gain", 0.25)


@among(UNROLLED)
def items_of_a_list_have_attributes(xs, w):
    ys = []
    for x in xs:
        y = x * w
        y.gain = 2.0
        ys.append(y)
    return ys[3] * getattr(ys[3], "gain", 1.0)


# Modes


@among(LOOP)
def grad_mode_is_switched_back(xs, w):
    h = xs[0]
    for t, x in enumerate(xs):
        if t % 2:
            torch.set_grad_enabled(False)
            x = x * w
            torch.set_grad_enabled(True)
        h = torch.tanh(h * w + x)
    return h


@among(UNROLLED)
def grad_mode_is_switched_on_late(xs, w):
    h = xs[0]
    with torch.no_grad():
        for t, x in enumerate(xs):
            if t == 8:
                torch.set_grad_enabled(True)
            h = torch.tanh(h * w + x)
    return h


@among(UNROLLED)
def default_dtype_is_switched_late(xs, w):
    total = 0
    for t, x in enumerate(xs):
        if t == 8:
            torch.set_default_dtype(torch.float64)
        total = total + (x * w).sum() * torch.ones(1).element_size()
    torch.set_default_dtype(torch.float32)
    return total


@among(REFUSED)
def tensor_switches_grad_mode(xs, w):
    with torch.enable_grad():
        if xs.abs().sum() > 0:
            torch.set_grad_enabled(False)
        return xs * w


@among(REFUSED)
def tensor_switches_autocast(xs, w):
    with torch.autocast("cpu", enabled=False):
        if xs.abs().sum() > 0:
            torch.set_autocast_enabled("cpu", True)
        return xs @ w


def captured(compile, fn):
    with watching() as seen:
        agree(compile, fn, *calls())
    return seen


@pytest.mark.parametrize("name", LOOP)
def test_the_loop_is_compiled_whole(target, name):
    seen = captured(target.compile, LOOP[name])
    assert all(seen.loops) and not seen.unrolled and not seen.downgrades


@pytest.mark.parametrize("name", PEELED)
def test_the_first_iterations_are_peeled(target, name):
    seen = captured(target.compile, PEELED[name])
    assert all(seen.loops) and not seen.unrolled
    assert "before the loop, as" in seen.downgrades[0]


def compile(fn):
    return tritongrad.compile(fn, target="reference", fullgraph=True)


@pytest.mark.parametrize("name", UNROLLED)
def test_a_loop_whose_state_never_settles_is_unrolled(name):
    assert captured(compile, UNROLLED[name]).unrolled


@pytest.mark.parametrize("name", REFUSED)
def test_what_a_tensor_decides_is_refused_with_its_line(name):
    with pytest.raises(tritongrad.CaptureError) as raised:
        compile(REFUSED[name])(*calls()[0])
    assert raised.value.location.file == __file__
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_a_guard_does_not_repeat_a_switch():
    def fn(x):
        with torch.autocast("cpu"):
            torch.set_autocast_enabled("cpu", False)
            return x @ x

    compiled = compile(fn)
    with torch.autocast("cpu"):
        for _ in range(2):
            assert compiled(torch.eye(2)).dtype == torch.float32
            assert torch.is_autocast_enabled("cpu")


def test_a_view_that_fails_on_a_later_iteration_fails_compiled():
    def fn(xs):
        h = xs[0, :3]
        for x in xs:
            h = (h.view(-1) + x[:3].flatten()).view(3, 3).T
        return h

    with pytest.raises(RuntimeError, match="view size is not compatible"):
        tritongrad.compile(fn, target="reference")(torch.ones(12, 4, 3))


def test_a_result_keeps_the_attributes_that_the_function_set():
    def fn(xs):
        h = xs[0]
        for x in xs:
            h = h + x
            h.unit = "m"
        h.peak, items = h.max(), [x * 2 for x in xs]
        return h, items

    h, _ = compile(fn)(torch.ones(12, 3))
    assert vars(h) == {"unit": "m", "peak": 13}
