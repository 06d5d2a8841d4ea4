"""Loops that make a tensor longer with `cat`, or attend to all that they have made so far.

Each takes a sequence `xs` of shape [T, 3] and a weight `w` of shape [3].
"""

import types

import torch
import torch.nn.functional as F


def from_no_rows(xs, w):
    h, out = w, xs.new_empty(0, 3)
    for x in xs:
        h = torch.tanh(h * w + x)
        out = torch.cat([out, h[None]])
    return out


def from_an_empty_tensor(xs, w):
    out = torch.tensor([], dtype=xs.dtype)
    for x in xs:
        out = torch.cat((out, (x * w).unsqueeze(1)), dim=1)
    return out


def from_none(xs, w):
    out = None
    for x in xs:
        y = torch.outer(x, w)[:, None]
        out = y if out is None else torch.cat([out, y], -2)
    return out


def reading_the_last_rows(xs, w):
    out = xs[:2].T
    for x in xs[2:]:
        y = torch.tanh(out[:, -1] * w - out[..., -2] + x) / out.size(1)
        out = torch.hstack([out, y[:, None]])
    return out


def reading_a_window(xs, w):
    out = xs[:1]
    for t in range(1, len(xs)):
        y = out[-3:].mean(0) * w + out[t - 1] + xs[t]
        out = torch.vstack([out, y.sin()[None]])
    return out[1:]


def at_the_front(xs, w):
    out = w[None]
    for x in xs:
        out = torch.cat([(out[0] * 0.9 + x)[None], out])
    return out


def several_rows_at_a_time(xs, w):
    out = w
    for x in xs:
        out = torch.cat([out, (out[-3:] * x).sin()])
    return out


def until_a_tensor_says_so(xs, w):
    out = torch.stack([w, xs[0]])
    while (out[-1] - out[-2]).abs().max() > 1e-2:
        out = torch.cat([out, (0.3 * out[-1] + 0.2 * out[-2] + w)[None]])
    return out


def after_a_break(xs, w):
    out = w[None]
    for t, x in enumerate(xs):
        y = torch.tanh(out[-1] + x)
        if t > 5 and y.sum() > 0:
            break
        out = torch.cat([out, y[None]])
    return out


def of_a_tensor_that_is_written(xs, w):
    h, out = w.clone(), xs[:0]
    for x in xs:
        h += x
        out = torch.cat([out, h[None]])
    return out


def in_nested_loops(xs, w):
    out = w[None]
    for x in xs:
        for k in range(9):
            out = torch.cat([out, (out[-1] * k + x).sin()[None]])
    return out


def window_that_is_cut(xs, w):
    window, ys = xs[:1], []
    for x in xs:
        window = torch.cat([window, (x * w)[None]])
        if len(window) > 3:
            window = window[1:]
        ys.append(window.sum(0))
    return torch.stack(ys)


def attention_over_a_stack(xs, w):
    h, past = w, [w]
    for x in xs:
        memory = torch.stack(past)
        h = torch.tanh(torch.softmax(memory @ h, 0) @ memory + x)
        past.append(h)
    return torch.stack(past)


def attention_that_includes_this_step(xs, w):
    keys, values, ys = [], [], []
    for x in xs:
        keys.append(x * w)
        values.append(x.sin())
        scores = torch.einsum("dt,d->t", torch.stack(keys, 1), x) / len(keys)
        ys.append((scores.softmax(-1)[:, None] * torch.stack(values)).sum(0))
    return torch.stack(ys)


def cache_in_a_tuple(xs, w):
    cache, h = None, w
    for x in xs:
        k, v = (h * x)[None, None], (h + x)[None, None]
        if cache is not None:
            k, v = torch.cat([cache[0], k], 1), torch.cat([cache[1], v], 1)
        cache = k, v
        h = F.scaled_dot_product_attention(h[None, None], k, v)[0, 0]
    return h, cache


def cache_on_an_object(xs, w):
    cache, h = types.SimpleNamespace(keys=w[None]), w
    for x in xs:
        cache.keys = torch.cat([cache.keys, (h + x)[None]])
        h = (cache.keys @ h).softmax(0) @ cache.keys
    return h


def statistics_of_the_past(xs, w):
    ys = [w]
    for x in xs:
        seen = torch.stack(ys)
        ys.append((seen.mean(0) + seen.amax(0) - seen.exp().sum(0).log() + sum(ys) * 0.1 + x).sin())
    return torch.stack(ys)


def long_window_that_fills_up(xs, w):
    ys = [w]
    for x in xs:
        ys.append(torch.stack(ys[-18:]).mean(0).sin() + x)
    return torch.stack(ys)


def all_but_the_last(xs, w):
    ys = [w, w * 2]
    for x in xs:
        ys.append((torch.cat(ys[:-1]).sum() + ys[-1] + x).sin())
    return torch.stack(ys)


def while_there_are_few_rows(xs, w):
    out = w[:, None]
    while out.size(1) < len(xs):
        out = torch.cat([out, (out[:, -1:] + xs[out.shape[1], :, None]).sin()], 1)
    return out * xs.T


def causal_attention_over_all_of_it(xs, w):
    tokens = w[None]
    for x in xs:
        future = torch.ones(len(tokens), len(tokens), dtype=torch.bool).triu(1)
        weights = (tokens @ tokens.T).masked_fill(future, -torch.inf).softmax(-1)
        tokens = torch.cat([tokens, ((weights @ tokens)[-1:] + x).tanh()])
    return tokens
