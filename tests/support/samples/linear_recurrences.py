"""Loops that can run parallel in time, each with a function from a length to its arguments."""

import torch

RECURRENCES = {}


def case(*shapes, directions=("forward", "backward")):
    """A shape has "T" for the length. `directions` are those in which the loop is linear."""

    def register(fn):
        def arguments(length, dtype=torch.float32):
            sizes = ([length if n == "T" else n for n in shape] for shape in shapes)
            return [torch.randn(size, dtype=dtype, requires_grad=True) for size in sizes]

        RECURRENCES[fn.__name__] = fn, arguments, set(directions)
        return fn

    return register


@case(("T", 2, 5), ("T", 2, 5))
def gated_average(gates, values):
    h, hs = torch.zeros_like(values[0]), []
    for gate, value in zip(gates, values, strict=True):
        z = gate.sigmoid()
        h = (1 - z) * h + z * value
        hs.append(h)
    return torch.stack(hs)


@case((3, "T"), (3, "T"), (3,))
def discounted_returns(rewards, ends, bootstrap):
    """Reversed, batch first, and with a reset."""
    total, totals = bootstrap, []
    for t in reversed(range(rewards.shape[1])):
        total = rewards[:, t] + 0.9 * torch.where(ends[:, t] > 1, 0.0, total)
        totals.append(total)
    return torch.stack(totals[::-1], 1)


@case(("T", 3), (5,))
def biquad(xs, weights):
    """Two taps of state and two of delayed input."""
    b0, b1, b2, a1, a2 = 0.4 * weights.tanh()
    x1 = x2 = y1 = y2 = torch.zeros_like(xs[0])
    ys = []
    for x in xs:
        y = b0 * x + b1 * x1 + b2 * x2 - a1 * y1 - a2 * y2
        x1, x2, y1, y2 = x, x1, y, y1
        ys.append(y)
    return torch.stack(ys)


@case(("T", 2), ("T", 2, 4))
def shift_register(xs, taps):
    past, ys = torch.zeros_like(taps[0]), []
    for x, tap in zip(xs, taps, strict=True):
        y = x - (0.2 * tap.tanh() * past).sum(1)
        past = torch.cat([past[:, 1:], y[:, None]], 1)
        ys.append(y)
    return torch.stack(ys)


@case(("T", 2, 3), (3, 3), (2, 3))
def state_space(us, w, h):
    """A matrix of state, a nonlinear output that sums over it, and the final state."""
    a, ys = 0.3 * w.tanh(), []
    for u in us:
        h = h @ a + u
        ys.append(h.tanh().sum(1))
    return torch.stack(ys), h


@case(("T", 2, 3), (2, 3))
def shared_level(xs, h):
    """Carries of different shapes, of which one is broadcast into the other, and totals."""
    level, loss, peak, count = h[:, 0], torch.zeros_like(h), h.detach(), (h > 0).long()
    for x in xs:
        level = 0.8 * level + x[:, 1]
        h = (level[:, None] - h) / (2 + x.softmax(1))
        loss, peak, count = loss + h * h, peak.maximum(h.detach()), count + (x > 0)
    return loss, level, peak, count


@case(("T", 4), (4,))
def counted_and_branching(xs, h):
    """A branch on the inputs, a counter, the loop's index, and a delayed input that multiplies."""
    count, before, hs = torch.zeros((), dtype=torch.int64), torch.ones_like(h), []
    for t in range(len(xs)):
        x, count = xs[t], count + 2
        h = h * before.sin() + x / count if x[0] > 0 else x * (t % 3) - 0.5 * h
        before = x
        hs.append(h)
    return torch.stack(hs), count


@case(("T", 4), ("T",), (4,))
def reset_by_a_branch(xs, resets, h):
    """Only the data says whether `h` gets a gradient, so a bit mask is part of the state."""
    hs = []
    for x, reset in zip(xs, resets, strict=True):
        h = x if reset > 1.5 else 0.9 * h + x
        hs.append(h)
    return torch.stack(hs)


@case(("T", 3), ("T",))
def latch(xs, switches):
    is_on, total = switches[0] > 0, torch.zeros_like(xs[0])
    states = []
    for x, switch in zip(xs, switches, strict=True):
        is_on, total = (switch > 1.5) | (is_on & (switch > -1.5)), total + x
        states.append(is_on)
    return total, torch.stack(states)


@case(("T", 3), (3,))
def substeps(xs, h):
    for x in xs:
        for _ in range(20):
            h = h + 0.001 * (x - h)
    return h


@case(("T", 2, 5), (5,), (5,), directions=["backward"])
def tanh_cell(xs, w, bias):
    h, hs = torch.zeros_like(xs[0]), []
    for x in xs:
        h = torch.tanh(w.sin() * h + x + bias)
        hs.append(h)
    return torch.stack(hs)


@case(("T", 6), (6,), directions=["backward"])
def cell_of_two_states(xs, w):
    h = c = torch.zeros_like(w)
    for x in xs:
        c = (w * h + x + 3).sigmoid() * c + 0.1 * (x - h).tanh()
        h = c.tanh()
    return h


@case(("T", 4), (4,), directions=["backward"])
def cell_with_a_branch(xs, w):
    h, total = torch.zeros_like(w), torch.zeros_like(w)
    for x in xs:
        if x.sum() > 0:
            h = (w.cos() * h + x).sin()
            total = total + h
    return total


@case(("T", 2, 5), ("T", 2, 5))
def states_and_peaks(gates, values):
    """Backward would not find the same maximum in the output before each state."""
    h, hs, peaks = torch.zeros_like(values[0]), [], []
    for gate, value in zip(gates, values, strict=True):
        peaks.append((h * value).amax(1))
        h = (3 + gate).sigmoid() * h + value
        hs.append(h)
    return torch.stack(hs), torch.stack(peaks)


@case(("T", 2, 5), ("T", 2, 5))
def states_above_floors(floors, values):
    """The program's own test of equality is between a state and an output."""
    h, hs, tops, wins = torch.zeros_like(values[0]), [], [], []
    for floor, value in zip(floors, values, strict=True):
        tops.append(top := torch.maximum(h, floor))
        wins.append(torch.where(top == h, value * h, 0.0))
        h = (3 + floor).sigmoid() * h + value
        hs.append(h)
    return torch.stack(hs), torch.stack(tops), torch.stack(wins)


@case(("T",), ())
def running_sum(xs, h):
    hs = []
    for x in xs:
        hs.append(h)
        h = h + x
    return torch.stack(hs)
