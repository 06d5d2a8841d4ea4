"""Loops with an inner `while`, with lookups, and nested loops that fill a table."""

import torch
import torch.nn.functional as F

B, H = 3, 5


def _leaf(*shape, scale=1.0):
    return (scale * torch.randn(shape, dtype=torch.float64)).requires_grad_()


# An inner loop whose length the data decides. Each takes (xs, w).


def solver_arguments(length, rows=B, width=H):
    return _leaf(length, rows, width), _leaf(width, width, scale=0.4 / width**0.5)


def newton(xs, w):
    """An implicit Euler step of h' = x - h^3."""
    h, out = torch.zeros_like(xs[0]), []
    for x in xs:
        target, z = h + x * w[0], h
        while (z + z**3 - target).abs().max() > 1e-6:
            z = z - (z + z**3 - target) / (1 + 3 * z**2)
        h = z
        out.append(h)
    return torch.stack(out)


def fixed_point(xs, w):
    h = torch.zeros_like(xs[0])
    for x in xs:
        z = h
        while True:
            z, before = torch.tanh(z @ w + x + 0.5 * h), z
            if (z - before).norm() < 1e-3:
                break
        h = z
    return h


def adaptive_steps(xs, w):
    """Heun's method with rejected steps, up to each output time. Some times need no step."""
    y, t, dt = xs[0], xs.new_zeros(()), xs.new_full((), 0.5)
    solution = torch.zeros_like(xs)
    for i in range(len(xs)):
        while t < 0.3 * i:
            first = torch.tanh(y @ w) - y
            guess = y + dt * first
            second = torch.tanh(guess @ w) - guess
            error = (dt * (second - first)).square().mean().sqrt().detach() / 0.05
            if error <= 1:
                y, t = y + dt * (first + second) / 2, t + dt
            dt = dt * (0.9 / error.sqrt()).clamp(0.2, 3)
        solution[i] = y * xs[i]
    return solution


def dense_output(xs, w):
    """A fixed grid, and after each step all the output times that it has passed."""
    times = torch.arange(7, dtype=xs.dtype) ** 2 * (len(xs) / 40)
    solution, y, j = xs.new_zeros(7, *xs.shape[1:]), xs[0], 0
    for i, x in enumerate(xs):
        after = y + 0.1 * torch.tanh(y @ w + x)
        while j < len(times) and i + 1 >= times[j]:
            solution[j] = y + (times[j] - i) * (after - y)
            j += 1
        y = after
    return solution


def while_in_while(xs, w):
    h, total = xs[0], xs.new_zeros(())
    while total < len(xs):
        z = h * 3
        while z.abs().max() > 0.5:
            z = 0.7 * z.sin() * w[0].cos()
        h, total = z + xs[-1], total + 1 + z.abs().mean()
    return h


def while_in_branch(xs, w):
    h = xs[0]
    for x in xs:
        h = h + x
        if x.sum() > 0:
            while h.abs().max() > 0.6:
                h = torch.tanh(h * w[0].cos()) * 0.9
    return h


def two_whiles_in_two_loops(xs, w):
    h = xs[0]
    for x in reversed(xs):
        for k in range(len(w)):
            h = h + x * w[k]
            while h.abs().max() > 0.8:
                h = h.sin() * 0.9
        while h.abs().max() < 1:
            h = h * 1.3 + 0.1 * h.cos()
    return h


def three_deep(xs, w):
    """An implicit solve in each adaptive step, up to each output time."""
    h = xs[0]
    for x in xs:
        t = x.new_zeros(())
        while t < 1:
            z = h + x
            while z.abs().max() > 0.7:
                z = 0.8 * z.sin() * w[0].cos()
            h, t = z, t + 0.3 + z.abs().mean().detach()
    return h


def substeps_from_data(xs, w):
    h = xs[0]
    for x, count in zip(xs, (xs[:, 0, 0].abs() * 3).long(), strict=True):
        for _ in range(count):
            h = torch.sin(h * w[0] + x)
    return h


def triangle(xs, w):
    h = xs[0]
    for i in range(len(xs)):
        for _ in range(i):
            h = torch.sin(h * w[0] + xs[i])
    return h


SOLVERS = [
    *(newton, fixed_point, adaptive_steps, dense_output, while_in_while, while_in_branch),
    *(two_whiles_in_two_loops, three_deep, substeps_from_data, triangle),
]

# Lookups, whose gradients are scatters. Each takes (xs, w, labels).


def lookup_arguments(length, rows=B, width=H):
    return *solver_arguments(length, rows, width), torch.randint(width, (length, rows))


def by_row_and_label(xs, w, labels):
    total = 0
    for t in range(len(xs)):
        total = 0.9 * total + xs[t, torch.arange(xs.shape[1]), labels[t]]
    return total


def by_repeated_rows(xs, w, labels):
    total, rows = xs[0, :, 0], labels[0] % 2 - 1
    for t in range(len(xs)):
        total = total.sin() + xs[t, rows, labels[t]]
    return total


def by_gather(xs, w, labels):
    total = xs[0, :, :1]
    for t in range(len(xs)):
        total = total.sin() + xs[t].gather(1, labels[t, :, None])
    return total


def by_several_labels(xs, w, labels):
    """As in CTC, each row reads the scores of all its labels."""
    wanted = torch.stack([labels[0], labels[-1], labels[0]], 1)
    alpha = xs[0, :, :3]
    for x in xs:
        alpha = torch.logaddexp(alpha, alpha.roll(1, 1)) + x.log_softmax(1).gather(1, wanted)
    return alpha


def path_score(xs, w, labels):
    rows, mask = torch.arange(xs.shape[1]), (labels > 0).to(xs.dtype)
    score = xs[0, rows, labels[0]]
    for t in range(1, len(xs)):
        score += w[labels[t - 1], labels[t]] * mask[t]
        score += xs[t, rows, labels[t]] * mask[t]
    return score


def batch_first(xs, w, labels):
    xs, total = xs.transpose(0, 1), xs[0, :, 0]
    for t in range(xs.shape[1]):
        total = total.sin() + xs[torch.arange(len(xs)), t, labels[t]]
    return total


def language_model(xs, w, labels):
    h, loss = xs[0], 0
    for t in range(len(xs) - 1):
        h = torch.tanh(h @ w + F.embedding(labels[t], w))
        loss = loss + F.cross_entropy(h + xs[t], labels[t + 1], ignore_index=0, reduction="sum")
    return loss


def likelihood_of_state(xs, w, labels):
    h, losses = xs[0], []
    for x, label in zip(xs, labels, strict=True):
        h = torch.tanh(h * w[0] + x)
        picked = h[torch.arange(len(h)), label]
        losses.append(F.nll_loss(h.log_softmax(1), label, reduction="none") + picked)
    return torch.stack(losses)


def resampled(xs, w, labels):
    """As in a particle filter or a beam search, rows of the state replace each other."""
    h = xs[0]
    for x, parents in zip(xs, labels % xs.shape[1], strict=True):
        h = torch.tanh(h[parents] * w[0] + x)
    return h


def shuffled_columns(xs, w, labels):
    h = xs[0]
    for x, label in zip(xs, labels, strict=True):
        columns = (label[:, None] * torch.arange(h.shape[1])) % h.shape[1]
        h = torch.tanh(h.gather(1, columns) + x)
    return h


def binned_inputs(xs, w, labels):
    """Nothing but the scatter mixes the columns of the state."""
    h = xs[0]
    for x, label in zip(xs, labels, strict=True):
        h = torch.tanh(h + torch.zeros_like(h).index_add(1, label, x[:, : len(label)]))
    return h


def lookup_in_while(xs, w, labels):
    h, t = xs[0], 0
    while t < len(xs) and h.abs().max() < 50:
        h = h.sin() + xs[t, torch.arange(len(h)), labels[t]][:, None] * w[labels[t]]
        t += 1
    return h


def lookup_in_inner_while(xs, w, labels):
    h = xs[0]
    for x, label in zip(xs, labels, strict=True):
        h, k = h + x, 0
        while h.abs().max() > 0.7:
            h, k = 0.8 * torch.sin(h * w[(label + k) % len(w)]), k + 1
    return h


LOOKUPS = [
    *(by_row_and_label, by_repeated_rows, by_gather, by_several_labels, path_score, batch_first),
    *(language_model, likelihood_of_state, resampled, shuffled_columns, lookup_in_while),
    *(binned_inputs, lookup_in_inner_while),
]

# Tables that are filled from neighbouring cells. Each takes the costs of [B, N, M] cells.


def table_arguments(length, rows=B):
    return (_leaf(rows, length, length + 1),)


def _bordered(cost):
    rows, n, m = cost.shape
    table = cost.new_full((rows, n + 1, m + 1), 20.0)
    table[:, 0, 0] = 0
    return table, n, m


def soft_dtw(cost):
    r, n, m = _bordered(cost)
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            near = torch.stack([r[:, i - 1, j - 1], r[:, i - 1, j], r[:, i, j - 1]])
            r[:, i, j] = cost[:, i - 1, j - 1] - torch.logsumexp(-near, 0)
    return r[:, -1, -1]


def by_columns(cost):
    r, n, m = _bordered(cost)
    for j in range(m):
        for i in range(n):
            r[:, i + 1, j + 1] = cost[:, i, j] + torch.minimum(r[:, i, j] + 0.1, r[:, i, j + 1] + 0)
    return r


def banded(cost):
    r, n, m = _bordered(cost)
    for i in range(1, n + 1):
        for j in range(1, m + 1):
            if abs(i - j) > 2:
                continue
            r[:, i, j] = cost[:, i - 1, j - 1] - (-r[:, i - 1, j]).logaddexp(-r[:, i - 1, j - 1])
    return r


def one_pair(cost):
    """No batch, and a row is indexed apart."""
    d = cost[0].clone()
    for i in range(1, d.shape[0]):
        d[i][0] += d[i - 1][0]
        for j in range(1, d.shape[1]):
            d[i][j] += torch.tanh(d[i - 1][j] + d[i][j - 1])
    return d


def pair_by_pair(cost):
    d = torch.zeros_like(cost)
    for b in range(len(d)):
        for i in reversed(range(d.shape[1] - 1)):
            for j in reversed(range(d.shape[2] - 1)):
                d[b, i, j] = torch.sin(cost[b, i, j] + d[b, i + 1, j] - d[b, i, j + 1])
    return d


def two_tables(cost):
    """An alignment with affine gaps."""
    match, gap = torch.zeros_like(cost), torch.zeros_like(cost)
    for i in range(1, cost.shape[1]):
        for j in range(1, cost.shape[2]):
            gap[..., i, j] = torch.logaddexp(match[..., i - 1, j] - 1, gap[..., i - 1, j] - 0.1)
            match[..., i, j] = cost[..., i, j] + torch.tanh(match[..., i, j - 1] + gap[..., i, j])
    return match + gap


def two_rows(cost):
    before = cost[:, 0]
    for i in range(1, cost.shape[1]):
        row = torch.zeros_like(before)
        for j in range(1, cost.shape[2]):
            row[:, j] = cost[:, i, j] + torch.tanh(before[:, j] + before[:, j - 1] - row[:, j - 1])
        before = row
    return before


def copied_row(cost):
    """The copy keeps the values that the row had before the inner loop."""
    d = cost.clone()
    for i in range(d.shape[1]):
        old = d[:, i].clone()
        for j in range(1, d.shape[2]):
            d[:, i, j] = torch.tanh(old[:, j - 1] - d[:, i, j - 1] + d[:, i - 1, j])
    return d


def spans(cost):
    """The inside algorithm, which sums over the ways to split each span."""
    n, chart = cost.shape[1], torch.zeros_like(cost)
    for width in range(1, n):
        for i in range(n - width):
            j, total = i + width, cost[:, i, i + width]
            for k in range(i, j):
                total = torch.logaddexp(total, chart[:, i, k] + chart[:, k + 1, j])
            chart[:, i, j] = total
    return chart[:, 0, n - 1]


TABLES = [
    *(soft_dtw, by_columns, banded, one_pair, pair_by_pair, two_tables, two_rows),
    *(copied_row, spans),
]
