"""Plain Python control flow. Each takes (xs: [6, 3], w: [3]), and notes the loops it must have."""

import dataclasses
import itertools
import math

import torch
from torch import nn

PROGRAMS = {}


def loops(count):
    def register(fn):
        PROGRAMS[fn.__name__] = fn, count
        return fn

    return register


@loops(0)
def elif_chain_with_early_returns(xs, w):
    if xs[0, 0] > 0.5:
        return xs[1] * w
    if xs[0, 0] < -0.5:
        y = xs[2].sin()
    else:
        if w.sum() > 0:
            return w.exp()
        y = xs[3]
    y = y[:, None] * w
    return y.sum(0)


@loops(0)
def one_arm_returns_early_what_the_other_writes(xs, w):
    buffer = xs[0] * w
    if xs[1, 0] > 0:
        if xs[2, 0] > 0:
            return w, buffer
        w = w.sin()
    else:
        buffer.tanh_()
    return w * 2, buffer


@loops(1)
def a_peeled_trip_may_break_or_return(xs, w):
    h = None
    for x in xs:
        h = x if h is None else (h * w + x).sin()
        if x[0] > 0:
            break
        if x[1] > 0:
            return h
    return h + 100


@loops(1)
def a_peeled_while_returns_what_it_writes(xs, w):
    buffer, h, k = xs[0] * w, None, 0
    while k < 4:
        k += 1
        h = w if h is None else h * xs[k]
        if xs[k, 0] > 0.5:
            return h, buffer
        buffer.mul_(h)
    return h, buffer


@loops(2)
def a_loop_appends_and_returns_what_it_writes(xs, w):
    buffer, items = xs[0] * w, [w]
    for x in xs:
        if x[0] > 0.5:
            return buffer
        buffer.mul_(x)
        items.append(buffer * 2)
    return buffer + torch.stack(items).sum(0)


@loops(0)
def conditional_expressions_and_logic(xs, w):
    a, b = xs[0, 0], xs[1, 1]
    y = w * a if a > 0 and not b > 0 else w + b
    z = 2.5 if -0.5 < a < 0.5 or b > 1 else -1
    return y * z, (a > 0) and (b > 0), a.relu() or b, max(a, b), min(a, 0.25)


@loops(1)
def while_true_with_a_result_set_at_the_break(xs, w):
    h = xs[0].abs() + 1
    while True:
        h = h * w.sigmoid()
        if h.max() < 0.3:
            result = h.sin()
            break
    return result


@loops(1)
def while_true_with_a_return(xs, w):
    h, n = xs[0].abs() + 1, 0
    while True:
        n += 1
        if h.max() < 0.3:
            return h * n, n
        h = h * w.sigmoid()


@loops(1)
def while_that_starts_on_python_values(xs, w):
    h, error, trips = xs[0], math.inf, 0
    while trips < 20 and error > 1e-2:
        new = torch.cos(h * w.tanh())
        error, h = (new - h).abs().max().item(), new
        trips += 1
    return h / trips


@loops(1)
def while_else_with_a_walrus(xs, w):
    h = xs[0].abs() + 1
    while (size := h.sum()) > 0.5:
        if h[0] < 0.2:
            break
        h = h * w.sigmoid()
    else:
        h = -h
    return h * size


@loops(1)
def python_clock_in_double_precision(xs, w):
    h, t = xs[0], 0.0
    while t < 1.0:  # ten tenths are just under one
        h = h + 0.1 * (w * math.sin(t) - h)
        t += 0.1
    return h, t


@loops(1)
def search_with_for_else(xs, w):
    for i, x in enumerate(xs):
        if x.sum() > 1:
            found, where = x * w, i
            break
    else:
        found, where = w, -1
    return found * where


@loops(1)
def continue_before_a_variable_is_set(xs, w):
    total, y = 0, None
    for x in xs:
        if x[0] > 0:
            continue
        y = x * w
        total += y.sin()
    return total + w


@loops(2)
def return_from_nested_loops(xs, w):
    h = w
    for x in xs:
        for v in x:
            if v > 1.2:
                return h * v
            if v < -1:
                break
            h = torch.tanh(h + v)
        else:
            h = h * 2
    return h


@loops(2)
def triangular_ranges(xs, w):
    h = w
    for i in range(xs.shape[0]):
        for j in range(i):
            h = torch.tanh(h + xs[i] * xs[j])
    return h


@loops(1)
def endless_count(xs, w):
    h = xs[0].abs() + 1
    for k in itertools.count(1):
        h = h * w.sigmoid() + 0.01 / k
        if h.max() < 0.5:
            break
    return h * k


@loops(4)
def zip_enumerate_reversed_and_strides(xs, w):
    h = w
    for t, (a, b) in enumerate(zip(xs, xs[1:].cos(), strict=False), start=2):
        h = torch.tanh(h * a + b / t)
    for t in reversed(range(1, len(xs))):
        h = torch.tanh(h * xs[t] + xs[-t])
    for t in range(len(xs) - 1, 0, -2):
        h = h * xs[t].sin() + t % 4
    for x in reversed(xs):
        h = h.sin() + x
    return h


@loops(3)
def columns(xs, w):
    out, parts, h = xs.new_zeros(6, 3), [], 0
    for t in range(xs.size(1)):
        out[:, t] = h = torch.tanh(xs[:, t] * w[t] + h)
    for column in xs.unbind(1):
        parts.append((column * h)[:, None])
    for pair in xs.split(2):
        w = w * pair.sum(0)
    return out, torch.cat(parts, dim=1), w


@loops(3)
def windows_that_move_with_the_index(xs, w):
    out, parts = xs.clone(), []
    for i in range(len(xs) // 2):
        w = torch.tanh(xs[2 * i : 2 * (i + 1)].prod(0) + w)
        out[i * 2 : i * 2 + 2] = w
    for t in range(xs.shape[1]):
        parts.append(xs[:, t : t + 1] * w)
    for t in range(len(xs)):  # the last of these is cut short
        w = w + xs[t : t + 2].mean(0)
    return out, torch.cat(parts, 1), w


@loops(2)
def slots_written_in_part_and_read_back(xs, w):
    out, state = xs * 2, xs.clone()
    for t in range(len(xs) - 2, 0, -1):
        out[t] = xs[t + 1] * w
    for t in range(1, len(xs)):
        state[t] += torch.tanh(state[t - 1] + w)
    return out, state


@loops(2)
def list_with_a_first_item_and_a_second_loop(xs, w):
    hs = [w]
    for x in xs:
        hs.append(torch.tanh(hs[-1] * x + w))
    ys, g = [], w
    for h in reversed(hs):
        g = g.sin() + h
        ys += [g, -g]
    return torch.stack(hs, 1), torch.stack(ys[::-1]), hs[-1], hs[2], len(ys), sum(ys[::2])


@loops(2)
def appends_that_a_tensor_decides(xs, w):
    kept, sizes = [w], []
    for t, x in enumerate(xs):
        if x.sum() > 0:
            kept.append(x * w)
        else:
            sizes.append(t)
    return torch.stack(kept).sin(), len(sizes)


@loops(1)
def trajectory_of_a_while(xs, w):
    h, t, states, times = xs[0].abs() + 1, 0.0, [xs[0]], []
    while h.max() > 0.3:
        h, t = h * w.sigmoid(), t + 0.5
        states.append(h)
        times.append(t)
    path = torch.stack(states)
    return path, path.mean(0), path[-1], torch.tensor(times), times


@loops(1)
def returned_list_of_pairs(xs, w):
    pairs = []
    for x in xs:
        w = torch.tanh(w + x)
        pairs.append((w, w.sum()))
    return pairs


@loops(1)
def comprehension(xs, w):
    return torch.stack([torch.tanh(x * w) * i for i, x in enumerate(xs)])


@dataclasses.dataclass(frozen=True)
class State:
    h: torch.Tensor
    steps: int


class Holder:
    def __init__(self, value):
        self.__value = value

    def update(self, x):
        if x.sum() > 0:
            self.__value = self.__value * x.cos()
        return self.__value


@loops(1)
def state_in_containers_and_callees(xs, w):
    layers, named, holder, state, calls = [w, w * 2], {"h": w}, Holder(w), State(w, 0), 0

    def count():
        nonlocal calls
        calls += 1

    for x in xs:
        for depth in range(len(layers)):
            x = layers[depth] = torch.tanh(layers[depth] + x)
        named["h"] = named["h"].sin() + holder.update(x)
        state = State(state.h * x, state.steps + 1)
        count()
    return layers, named, state.h * state.steps, calls


@loops(1)
def state_that_starts_as_none(xs, w):
    h = None
    for x in xs:
        h = x if h is None else torch.tanh(h * w + x)
    return h


@loops(1)
def state_that_broadcasts_on_the_first_trip(xs, w):
    h = xs.new_zeros(1)
    for x in xs:
        h = torch.tanh(h * w + x)
    return h


@loops(1)
def previous_item_under_a_test_of_the_index(xs, w):
    total = w
    for t, x in enumerate(xs):
        if t > 0:
            total = total + (x * previous).sin()  # noqa: F821
        previous = x * w
    return total + previous


@loops(1)
def numbers_keep_their_weak_types(xs, w):
    h, flag, scale, seen = xs[0, 0].float(), False, 1, []
    for t, x in enumerate(xs):
        flag = not flag
        scale = scale / 2 + t // 2 - (-t) % 3 + abs(t - 3) ** 2
        h = h * 0.5 + scale * x[0].float() * flag
        seen.append(torch.full((2,), t) * scale + torch.tensor([t, 1.5]) + isinstance(t, int))
    return h, flag, scale, torch.stack(seen)


@loops(1)
def jumps_inside_with_and_try(xs, w):
    h = w
    for x in xs:
        try:
            with torch.enable_grad():
                if x[0] > 0.5:
                    continue
                h = h * x.cos()
        except KeyError:
            h = h * 0
        else:
            h = h + 1
        finally:
            h = h.tanh()
    return h


@loops(0)
def index_that_python_needs(xs, w):
    functions, total = [torch.sin, torch.cos] * 3, w
    for t in range(len(xs)):
        total = functions[t](total) + xs[: t + 1].sum(0)
    for t in range(len(xs)):
        total = total * xs[t].cos()
    return total * len(str(t))


@loops(1)
def list_that_python_needs(xs, w):
    hs = []
    for x in xs[:3]:
        w = torch.tanh(w + x)
        hs.append(w)
    first, _, last = hs
    grown = w
    for x in xs:
        grown = torch.cat([grown, x * grown[-3:]])
    return first * last, grown


@loops(0)
def unrolled_with_a_tensor_break(xs, w):
    for function in (torch.sin, torch.exp, torch.tanh, torch.cos):
        w = function(w + xs[0])
        if w.sum() > 1:
            break
    return w


@loops(0)
def appended_tensor_is_written_in_place(xs, w):
    h, hs = w.clone(), []
    for x in xs:
        h += x
        hs.append(h)
    return torch.stack(hs)


@loops(0)
def two_names_for_one_result(xs, w):
    for x in xs:
        w = alias = torch.tanh(w + x) * 2
    alias += 1
    return w


@loops(1)
def until_a_list_is_full_or_two_are_close(xs, w):
    path = [w]
    while len(path) < 9:
        path += [w * len(path), w := torch.cos(w + xs[0] / 8)]
        if torch.allclose(path[-1], xs[1], atol=1.5) and not torch.equal(w, xs[2]):
            break
    return torch.stack(path)


@loops(2)
def lists_of_numbers(xs, w):
    rates, rows = [0.1 * i for i in range(10)], (0, 1, 2, 3, 4, 5, 4, 3, 2)
    for rate, row in zip(rates, rows, strict=False):
        w = torch.tanh(w + rate * xs[row])
    for t in range(10):
        w = w.sin() * rates[-1 - t] + xs[0]
    return w


@loops(0)
def list_of_numbers_that_its_loop_changes(xs, w):
    rates = [0.1 * i for i in range(10)]
    for rate in rates:
        w = torch.tanh(w + rate * xs[0])
        rates[-1] += 1
    return w


@loops(3)
def pieces_kept_in_a_variable(xs, w):
    flat = xs.flatten()
    items, pairs = flat.unbind(), torch.chunk(flat, 9)
    for t in range(len(items)):
        w = torch.tanh(w + items[t])
    for pair in reversed(pairs):
        w = w.sin() + pair.prod()
    for t in range(len(xs) - 1):
        w = w * xs.narrow(0, t, 2).sum(0).cos()
    return w


@loops(1)
def returns_a_buffer_early_or_goes_on_writing(xs, w):
    out = torch.zeros_like(xs)
    if w.sum() > 1:
        return out
    for t in range(len(xs)):
        if w.sum() < -1:
            return out
        out[t] = w = torch.tanh(w + xs[t])
    return out * 2


@loops(1)
def double_buffering(xs, w):
    old, new = w.clone(), torch.zeros_like(w)
    for x in xs:
        new[1:] = (old[:-1] + x[1:]).sin()
        old, new = new, old
    return old


@loops(0)
def double_buffering_with_a_third_name(xs, w):
    first = old = w.clone()
    new = torch.zeros_like(w)
    for x in xs:
        new[1:] = (old[:-1] + x[1:]).sin()
        old, new = new, old
    return first


class Gate(nn.Module):
    def forward(self, x):
        return x.sin() if x.sum() > 0 else x


class Repeated(nn.Sequential):
    @torch.enable_grad()
    def forward(self, x):
        while x.abs().max() > 0.2:
            x = super().forward(x) * 0.5
        return x


_NESTED = nn.Sequential(nn.Tanh(), Repeated(Gate(), nn.Tanh()))


@loops(1)
def control_flow_in_submodules(xs, w):
    return _NESTED(xs[0] * w)
