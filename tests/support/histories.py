"""Loops that read their own history, in the ways that people write them.

Each takes a sequence `xs` of shape [T, 3] and a weight `w` of shape [3].
"""

from collections import deque

import torch


def last_two(xs, w):
    ys = [xs[0], xs[1]]
    for x in xs[2:]:
        ys.append(torch.tanh(ys[-1] * w - 0.5 * ys[-2] + x))
    return torch.stack(ys)


def last_three_in_a_while(xs, w):
    ys = [xs[0], xs[1], xs[2]]
    while (ys[-1] - ys[-2]).abs().max() > 1e-2:
        ys.append(0.4 * ys[-1] + 0.1 * ys[-3] + w)
    return torch.stack(ys)


def by_the_counter(xs, w):
    hs = [w]
    for t in range(len(xs)):
        hs.append(torch.tanh(hs[t] * w + xs[t]))
    return torch.stack(hs[1:])


def delayed_once_there_are_enough(xs, w):
    hs = []
    for t, x in enumerate(xs):
        delayed = hs[t - 5] if t >= 5 else torch.zeros_like(x)
        hs.append(torch.tanh(delayed * w + x))
    return torch.stack(hs)


def guarded_by_the_length(xs, w):
    hs = []
    for x in xs:
        if len(hs) > 2:
            x = x + w * hs[-3]
        hs.append(x.sin())
    return torch.stack(hs)


def guarded_by_the_counter(xs, w):
    hs = []
    for t, x in enumerate(xs):
        if t >= 3:
            x = x + w * hs[-3]
        hs.append(x.sin())
    return torch.stack(hs)


def wraps_round_at_first(xs, w):
    hs = [w, w * 2]
    for t, x in enumerate(xs):
        hs.append(torch.tanh(hs[t - 2] + x))
    return torch.stack(hs)


def long_delay(xs, w):
    line = [w, w * 2, w * 3] * 6
    for x in xs:
        line.append(0.5 * (line[-18] + line[-17]) + x)
    return torch.stack(line)


def long_delay_in_a_while(xs, w):
    line, t = [w, w * 2, w * 3] * 6, 0
    while t < len(xs) and line[-1].sum() < 100:
        line.append(0.5 * line[-18] + xs[t])
        t += 1
    return torch.stack(line)


def any_earlier_item(xs, w):
    hs = [w]
    for t, x in enumerate(xs):
        hs.append(torch.tanh(hs[t // 2] + hs[-1] * x))
    return torch.stack(hs)


def distance_from_the_data(xs, w):
    hs = [w, w + 1, w + 2]
    for x in xs:
        hs.append(torch.tanh(hs[-1 - x.argmax()] + x))
    return torch.stack(hs)


def taps_in_an_inner_loop(xs, w):
    ys = [w * 0] * 10
    for x in xs:
        for k in range(1, 11):
            x = x + 0.1 * w * ys[-k] / k
        ys.append(x.tanh())
    return torch.stack(ys)


def tuples(xs, w):
    states = [(w, w * 2), (w * 3, xs[0])]
    for x in xs:
        (h, c), (old, _) = states[-1], states[-2]
        states.append((torch.tanh(h * c + x), old + x))
    hs, cs = zip(*states, strict=True)
    return torch.stack(hs), torch.stack(cs)


def zipped_into_map(xs, w):
    h, steps = w, []
    for t, x in enumerate(xs):
        h = torch.tanh(h + x)
        steps.append((h, h.sum(), h * t))
    return [*map(torch.stack, zip(*steps, strict=True))]


def two_appends_an_iteration(xs, w):
    ys = [w, w * 2]
    for t, x in enumerate(xs):
        ys.append(ys[-2] * x)
        ys.append((ys[2 * t] + ys[-1] + ys[-2]).sin())
    return torch.stack(ys)


def appended_by_a_branch(xs, w):
    kept = [w, w * 2]
    for x in xs:
        if x.sum() > 0:
            kept.append((kept[-1] - kept[-2]).sin() + x * len(kept))
    return torch.stack(kept)


def continued_by_a_second_loop(xs, w):
    ys = [w, w * 2]
    for x in xs:
        ys.append((ys[-2] + x).sin())
    for x in xs:
        ys.append((ys[-3] * x).cos())
    return torch.stack(ys)


def filled_by_nested_loops(xs, w):
    ys = [w, w * 2]
    for x in xs:
        for k in range(9):
            ys.append((ys[-2] + x * k).sin())
    return torch.stack(ys)


def with_a_break(xs, w):
    ys = [w, w * 2]
    for t, x in enumerate(xs):
        ys.append((ys[t] - ys[t + 1] + x).sin())
        if t > 5 and ys[-1].sum() > ys[-3].sum():
            break
    return torch.stack(ys)


def padded_after_a_break(xs, w):
    h, errors = w, []
    for k in range(len(xs)):
        errors.append((h := 0.5 * h).abs().max())
        if errors[-1] < 1e-2:
            for _ in range(len(xs) - 1 - k):
                errors.append(errors[-1])
            break
    return torch.stack(errors)


def preallocated(xs, w):
    hs, h = [None] * len(xs), w
    for t in range(len(xs)):
        hs[t] = h = torch.tanh(h + xs[t])
    return torch.stack(hs)


def preallocated_and_read(xs, w):
    hs = [torch.zeros_like(w)] * (len(xs) + 1)
    for t in range(len(xs)):
        hs[t + 1] = torch.tanh(hs[t] * w + xs[t])
    return torch.stack(hs[1:]), hs[-1]


def preallocated_backwards(xs, w):
    betas = [None] * len(xs)
    betas[-1] = w
    for t in range(len(xs) - 2, -1, -1):
        betas[t] = torch.tanh(betas[t + 1] + xs[t])
    return betas


def preallocated_with_a_test_for_none(xs, w):
    hs = [None] * len(xs)
    for t, x in enumerate(xs):
        hs[t] = x if hs[t - 1] is None else torch.tanh(hs[t - 1] * w + x)
    return torch.stack(hs)


def preallocated_with_a_gap(xs, w):
    hs = [None] * (len(xs) + 1)
    for t, x in enumerate(xs, 1):
        hs[t] = x * w
    return torch.stack(hs[1:])


def assigned_by_a_branch(xs, w):
    best = [w] * len(xs)
    for t, x in enumerate(xs):
        old = best[t]
        if x.sum() > 0:
            best[t] = x * best[t - 1]
        w = w + old
    return torch.stack(best), w


def smoother(xs, w):
    h, means, gains = w, [], []
    for x in xs:
        h = torch.tanh(h + x)
        means.append(h)
        gains.append(h.sigmoid())
    for t in reversed(range(len(xs) - 1)):
        means[t] = means[t] + gains[t] * (means[t + 1] - means[t])
    return torch.stack(means)


def backtrace(xs, w):
    score, pointers = w, []
    for x in xs:
        score, best = (score[:, None] + torch.outer(x, w)).max(0)
        pointers.append(best)
    path = [score.argmax()]
    for t in range(len(pointers) - 1, -1, -1):
        path.insert(0, pointers[t][path[0]])
    return score, torch.stack(path)


def plain_list_by_the_counter(xs, w):
    frames, h = list(xs.split(1)), w[None]
    for t in reversed(range(len(frames))):
        h = torch.tanh(h * w + frames[t])
    return h


def plain_list_itself(xs, w):
    h = w
    for x in list(xs.unbind()):
        h = torch.tanh(h * w + x)
    return h


def alternating_weights(xs, w):
    weights, h = [w, -2 * w], w
    for t, x in enumerate(xs):
        h = torch.tanh(h * weights[t % 2] + x)
    return h


def inserted_at_the_front(xs, w):
    total, returns = 0, []
    for r in reversed(xs * w):
        total = r + 0.9 * total
        returns.insert(0, total)
    return torch.stack(returns)


def read_at_the_front(xs, w):
    values = [w, w * 2]
    for x in xs:
        values.insert(0, x + 0.5 * values[0] - 0.2 * values[1] + values[-1])
    return torch.stack(values[:-1])


def longer_lists_and_tuples(xs, w):
    back, front, states = [w], [], ()
    for x in xs:
        back = [*back, (back[-1] + x).sin()]
        front = [x * w] + front  # noqa: RUF005
        states += (back[-1] * 2,)
    return torch.stack(back), torch.stack(front), states


def longer_tuple_before_a_break(xs, w):
    states = (w,)
    for t, x in enumerate(xs):
        if t > 8 and x.sum() > 0:
            break
        states = (*states, x * w)
    return torch.stack(states)


def deque_without_a_limit(xs, w):
    back, front = deque([w, w]), deque()
    for x in xs:
        back.append((back[-2] + x).sin())
        front.appendleft(back[-1] * 2)
    return torch.stack(list(back)), torch.stack(tuple(front))


def deque_that_fills_up(xs, w):
    recent, ys = deque(maxlen=5), []
    for x in xs:
        recent.appendleft(x * w)
        ys.append(sum(recent) / len(recent))
    return torch.stack(ys)


def deque_as_a_queue(xs, w):
    line, ys = deque([w, w * 2, w * 3]), []
    for x in xs:
        line.append((line.popleft() + x).sin())
        ys.append(line[1])
    return torch.stack(ys)


def window_that_pops(xs, w):
    window, ys = [], []
    for x in xs:
        window.append(x * w)
        if len(window) > 3:
            window.pop(0)
        ys.append(torch.stack(window).mean(0))
    return torch.stack(ys)


def window_of_the_last(xs, w):
    ys = [w]
    for x in xs:
        ys.append(torch.stack(ys[-3:]).mean(0).sin() + x)
    return torch.stack(ys)


def window_by_the_counter(xs, w):
    ys = [w, w * 2, w * 3]
    for t, x in enumerate(xs):
        ys.append((torch.stack(ys[t : t + 3]) * xs[:3]).sum(0).sin() + x)
    return torch.stack(ys)


def wide_window(xs, w):
    ys = [w, w * 2, w * 3] * 6
    for x in xs:
        ys.append(torch.stack(ys[-18:]).mean(0).sin() + x)
    return torch.stack(ys)


def last_one_popped(xs, w):
    ys = [w]
    for x in xs:
        ys.append((ys[-1] + x).sin())
    last = ys.pop()
    del ys[0]
    return torch.stack(ys), last


def by_its_own_counter_in_a_while(xs, w):
    ys, k = [w, xs[0]], 1
    while (ys[k] - ys[k - 1]).abs().max() > 1e-2:
        ys.append(0.4 * ys[k] + w)
        k += 1
    return torch.stack(ys)


def returned_with_gaps(xs, w):
    hs = [None] * (len(xs) + 2)
    for t, x in enumerate(xs):
        hs[t + 1] = x * w
    return hs


def while_it_is_short(xs, w):
    ys = [w, xs[0]]
    while len(ys) < len(xs):
        ys.append(torch.tanh(ys[-1] - ys[-2] * w))
    return torch.stack(ys) * xs


def while_a_counter_runs(xs, w):
    ys, k, t = [w], 0, len(xs) - 1
    while t >= 0:
        ys.append(torch.tanh(ys[k] + xs[t]))
        k, t = k + 1, t - 2
    return torch.stack(ys)


def by_a_counter_that_falls_behind(xs, w):
    ys, k = [w], 0
    for x in xs:
        ys += [torch.tanh(ys[k] + x), x]
        k += 1  # noqa: SIM113
    return torch.stack(ys)


def read_where_it_is_known_to_be_empty(xs, w):
    ys = []
    for x in xs:
        if not ys:
            x = ys[len(ys) // 2] if ys else x + 1
        ys.append(x * w)
    return torch.stack(ys)
