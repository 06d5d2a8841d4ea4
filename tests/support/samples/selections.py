"""Loops over selections: `x[mask]` and `x[:n]`. Each takes `xs` [T, B, H], `w` [H, H] and `n`."""

import torch
import torch.nn.functional as F

MASKED, SLICED, STRAIGHT = {}, {}, {}


def among(table):
    return lambda fn: table.setdefault(fn.__name__, fn)


def masked_loop(step):
    """Register a loop whose body is `step(h, x, on, w)`, which may write to `h`."""

    def loop(xs, w, n):
        h = torch.full_like(xs[0], 0.25)
        for x in xs:
            new = step(h, x, x[:, 0] > 0, w)
            h = h if new is None else new
        return h

    MASKED[step.__name__] = loop


@masked_loop
def elementwise(h, x, on, w):
    h[on] = torch.tanh(0.5 * h[on] + x[on] * w[0])


@masked_loop
def linear_layer(h, x, on, w):
    h[on] = torch.tanh(F.linear(h[on], w, w[0]) + x[on])


@masked_loop
def gru_cell(h, x, on, w):
    weight = torch.cat([w, w.T, -w])
    h[on] = torch.gru_cell(x[on], h[on], weight, weight.flip(0), weight[:, 0], weight[:, 1])


@masked_loop
def lstm_cell(h, x, on, w):
    weight = torch.cat([w, w.T, -w, w * w])
    a, b = torch.lstm_cell(x[on], (h[on], h[on] * 0.5), weight, weight.flip(0))
    h[on] = a + b


@masked_loop
def norm_and_softmax(h, x, on, w):
    h[on, :] = F.layer_norm(h[on, :] + x[on], x.shape[1:], w[0], w[1]).softmax(-1)


@masked_loop
def adds_in_place(h, x, on, w):
    h[~on] += x[~on] @ w
    h[on] *= 0.5


@masked_loop
def concatenates_features(h, x, on, w):
    a, b = torch.cat([h[on], x[on]], dim=1).chunk(2, dim=-1)
    h[on] = torch.tanh(a @ w) * b.sigmoid()


@masked_loop
def makes_nans_of_other_rows(h, x, on, w):
    first = x[on][:, :1]
    h[on] = torch.tanh((h[on] * first.log() + first.sqrt() / first) @ w)


@masked_loop
def mask_of_elements(h, x, on, w):
    h = h * w[0].tanh() + x
    h[h > 1] = h[h > 1].log() - w[0, 0]
    return h


@masked_loop
def mask_of_columns(h, x, on, w):
    h[:, x[0] > 0] = torch.sin(h[:, x[0] > 0] + x[:, x[0] > 0] * w[0, x[0] > 0])


@masked_loop
def by_nonzero(h, x, on, w):
    rows = on.nonzero().squeeze(1)
    h[rows] = torch.tanh(h[rows] @ w + x.index_select(0, rows))


@masked_loop
def by_where(h, x, on, w):
    (rows,) = torch.where(on)
    return h.index_add(0, rows, torch.tanh(x[rows] @ w)).index_copy(0, rows, h[rows].sin())


@masked_loop
def by_rows_and_columns(h, x, on, w):
    rows, columns = torch.nonzero(x > 0, as_tuple=True)
    h[rows, columns] = torch.tanh(h[rows, columns] * w[0, columns] + x[rows, columns])


@masked_loop
def selects_twice(h, x, on, w):
    rows = torch.arange(len(x))[on]
    keep = x[rows, 1] > 0
    h[rows[keep]] = torch.tanh(h[rows[keep]] @ w + x[on][keep])


@masked_loop
def writes_one_row_everywhere(h, x, on, w):
    h = h.sin() + x
    h[on] = w[0]
    return h


@masked_loop
def picks_a_column_of_each(h, x, on, w):
    column = x.argmax(1)
    h[on, column[on]] = torch.tanh(h[on, column[on]] + w[column[on], 0])


@masked_loop
def looks_up_only_valid_labels(h, x, on, w):
    labels = torch.where(on, x.argmax(1), 1000)
    h[on] = torch.tanh(h[on] + w[labels[on]] + 6 // labels[on, None].add(1))


@masked_loop
def reduces(h, x, on, w):
    chosen = (h @ w + x)[on]
    return torch.tanh(h + chosen.sum(0) + chosen.logsumexp(0).clamp(min=0) + chosen.sin().prod())


@masked_loop
def counts(h, x, on, w):
    return torch.tanh(h @ w + x[on].shape[0] * x + len(x[on]) - x[~on].numel() / 10)


@masked_loop
def only_if_any(h, x, on, w):
    if on.any():
        chosen = h[on] + x[on] @ w
        h[on] = torch.tanh(chosen - chosen.mean(0) + chosen.max() + chosen[0] * chosen[-1])


@masked_loop
def only_if_not_empty(h, x, on, w):
    rows = torch.where(on)[0]
    if len(rows) > 0:
        h[rows] = torch.tanh(h[rows] @ w + F.cross_entropy(x[rows], h[rows].argmax(1)))


@masked_loop
def attends_among_the_chosen(h, x, on, w):
    q = h[on] + x[on]
    h[on] = (q @ w @ q.T).softmax(1) @ x[on]


@masked_loop
def masked_select_and_scatter(h, x, on, w):
    return h.masked_scatter(x > 0, torch.masked_select(h @ w + x, x > 0).tanh())


@masked_loop
def splits_into_heads(h, x, on, w):
    heads = (h[on] + x[on]).view(-1, w.shape[0] // 2, 2)
    h[on] = F.linear(heads, w[:2, :2]).tanh().flatten(1)


@masked_loop
def convolves_and_solves(h, x, on, w):
    a = x[on][:, :, None] * h[on][:, None] / 10 + 3 * torch.eye(len(w))
    h[on] = F.conv1d(torch.linalg.solve(a, x[on])[:, None], w[None, :1, :3], padding=1)[:, 0].tanh()


@masked_loop
def counts_for_a_size_and_checks_arguments(h, x, on, w):
    scale = torch.ones(on.sum(), len(w)) + w[0].square()
    h[on] = torch.distributions.Normal(h[on], scale).log_prob(x[on]).tanh()


@among(MASKED)
def halts_row_by_row(xs, w, n):
    h, spent = xs[0] * 1, torch.zeros_like(xs[0, :, 0])
    while (spent < 1).any():
        active = spent < 1
        h[active] = torch.tanh(h[active] @ w)
        spent[active] += 0.1 + h[active].sigmoid().mean(-1) / 4
    return h, spent


@among(MASKED)
def fills_a_buffer(xs, w, n):
    h, out = xs[0] * 1, torch.zeros_like(xs)
    for t in range(len(xs)):
        alive = torch.arange(xs.shape[1]) + n > t
        h[alive] = torch.tanh(h[alive] @ w + xs[t, alive])
        out[t, alive] = h[alive]
    return out


@among(MASKED)
def loops_on_a_selection(xs, w, n):
    on, h = xs[0, :, 0] > 0, xs[0] * 1
    state = h[on]
    for x in xs[:, on]:
        state = torch.tanh(state @ w + x)
    h[on] = state
    return h


@among(MASKED)
def loops_over_a_selection(xs, w, n):
    h = xs[0]
    for x in xs[xs[:, 0, 0] > 0]:
        h = torch.tanh(h @ w + x)
    return h


@among(SLICED)
def loops_over_a_slice(xs, w, n):
    h = xs[0]
    for x in xs[:n]:
        h = torch.tanh(h @ w + x)
    return h


@among(SLICED)
def lines_its_outputs_up_with_a_slice(xs, w, n):
    h, ys, n = xs[0], [], (xs[:, 0, 0] > n / 8).sum() + 1
    for x in xs[:n]:
        h = torch.tanh(h @ w + x)
        ys.append(h)
    return F.mse_loss(torch.stack(ys), xs.flip(0)[:n])


@among(SLICED)
def loops_over_two_slices(xs, w, n):
    h = xs[0]
    for i, (a, b) in enumerate(zip(xs[: n.item()] @ w, xs[1:n].flip(0), strict=False)):
        h = torch.tanh(h * a + b / (i + 1))
    return h


@among(SLICED)
def attends_to_the_past(xs, w, n):
    h = xs[0]
    for t in range(len(xs)):
        past = xs[: t + 1].transpose(0, 1)
        weights = torch.einsum("bh,bth->bt", h, F.linear(past, w)).softmax(-1)
        h = torch.bmm(weights[:, None], past)[:, 0]
    return h


@among(SLICED)
def fused_attention(xs, w, n):
    h = xs[0]
    for t in range(len(xs)):
        past = torch.cat([xs[:t], h[None]]).transpose(0, 1)
        is_seen = past[:, None, :, 0] > -1
        h = F.scaled_dot_product_attention((h @ w)[:, None], past, past.sin(), is_seen)[:, 0]
    return h


@among(SLICED)
def reads_its_own_buffer(xs, w, n):
    out = torch.zeros_like(xs)
    for t in range(len(xs)):
        out[t] = torch.tanh(out[:t].sum(0) @ w + xs[t:].mean(0))
    return out


@among(SLICED)
def convolves(xs, w, n):
    h, kernel = xs[0], torch.cat([xs, xs])[:, :1] @ w
    for t in range(1, len(xs)):
        h = torch.tanh(
            h + (xs[:t] * kernel[:t].flip(0)).sum(0) + (xs[:t] * xs[len(xs) - t :]).mean()
        )
    return h


@among(SLICED)
def moving_average(xs, w, n):
    h = xs[0]
    for t in range(len(xs)):
        h = torch.tanh(h @ w + xs[max(0, t - 3) : t + 1].mean(0) + xs[t : t + 3].amax(0))
    return h


@among(SLICED)
def writes_through_a_slice(xs, w, n):
    out = xs * 1
    for t in range(len(xs)):
        out[:t] *= 0.5
        out[t + 1 :] += torch.tanh(xs[t] @ w)
    return out


@among(STRAIGHT)
def masked_losses(xs, w, n):
    loss = (xs @ w).log()
    return loss[loss.isfinite()].sum().detach(), (xs @ w)[xs > 0].mean(), xs[xs[..., 0] > 0].var(0)


@among(STRAIGHT)
def reduces_a_slice(xs, w, n):
    return (xs[:n] @ w).sum(0), xs[:, :n].sum(1), xs[n:].sum(), xs[-n:].sum(0), xs[2:n].prod(0)


@among(STRAIGHT)
def differences(xs, w, n):
    ys = xs[:n] @ w
    return (ys[1:] - ys[:-1]).square().sum(), (xs[1 : n + 1] * torch.ones_like(xs[1 : n + 1])).sum()


@among(STRAIGHT)
def returns_selections(xs, w, n):
    return xs[:n] @ w, xs[xs > 0], xs[:, xs[0, :, 0] > 0].sin(), (xs[0] > 0).nonzero()


@among(STRAIGHT)
def sorts_a_selection(xs, w, n):
    ys, zs = xs * 1, xs[:n].cumsum(0)
    ys[xs > 0] = xs[xs > 0].sort().values
    return ys, (zs @ w).sum(0)


@among(STRAIGHT)
def concatenates_selections(xs, w, n):
    both = torch.cat([xs[0][xs[0, :, 0] > 0], w, xs[1][xs[1, :, 0] > 0]])
    return both.mean(0), both.argmax(0), both * torch.arange(len(both))[:, None]


@among(STRAIGHT)
def runs_a_layer_on_a_slice(xs, w, n):
    return torch.rnn_tanh(xs[: n.abs() + 1], xs[:1], [w, w.T], False, 1, 0.0, False, False, False)
