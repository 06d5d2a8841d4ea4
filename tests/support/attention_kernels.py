"""CPU imitations of CUDA's three attention kernels, so that what calls them can run with no GPU.

Each computes the formula, and insists on what the real kernel needs: the strides and alignment of
its operands, and the shapes and dtypes of its side results, which come from torch's meta kernel.
"""

import contextlib
import math

import torch

aten = torch.ops.aten

FORWARD = {
    name: getattr(aten, f"_scaled_dot_product_{name}_attention").default
    for name in ("flash", "efficient", "cudnn")
}
BACKWARD = {
    name: getattr(aten, f"_scaled_dot_product_{name}_attention_backward").default
    for name in FORWARD
}
_STATE = {"flash": (6, 7), "efficient": (2, 3), "cudnn": (6, 7)}  # positions among the results


def _named(op, args, kwargs):
    parameters = op._schema.arguments
    given = {x.name: x.default_value for x in parameters}
    return given | dict(zip([x.name for x in parameters], args, strict=False)) | kwargs


def _check_layouts(name, given):
    for x in (given[key] for key in ("query", "key", "value")):
        assert x.stride(-1) == 1 and x.data_ptr() % 16 == 0
    if name == "efficient" and (bias := given["attn_bias"]) is not None:
        assert bias.shape == (*given["query"].shape[:3], given["key"].shape[2])
        assert bias.stride(-1) == 1 and all(stride % 8 == 0 for stride in bias.stride()[:3])


def _side_results(name, given):
    names = [x.name for x in FORWARD[name]._schema.arguments]
    given = {key: x for key, x in given.items() if key in names}
    given |= {"compute_log_sumexp": True} if name != "flash" else {}
    meta = {key: x.to("meta") if torch.is_tensor(x) else x for key, x in given.items()}
    return list(FORWARD[name](**meta))


def _weights(name, given, seed):
    """The softmax, what dropout multiplies it by, and its logsumexp."""
    q, k = given["query"], given["key"]
    scale = q.shape[-1] ** -0.5 if given["scale"] is None else given["scale"]
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * scale
    if given.get("attn_bias") is not None:
        scores = scores + given["attn_bias"]
    if given["is_causal"]:
        corner = k.shape[2] - q.shape[2] if name == "flash" else 0
        scores = scores.masked_fill(torch.ones_like(scores).tril(corner) == 0, -math.inf)
    factor = torch.ones_like(scores)
    if p := given["dropout_p"]:
        factor.bernoulli_(1 - p, generator=torch.Generator().manual_seed(int(seed))).div_(1 - p)
    return scores.softmax(-1), factor, scores.logsumexp(-1), scale


def _forward(name, *args, **kwargs):
    given = _named(FORWARD[name], args, kwargs)
    _check_layouts(name, given)
    seed = torch.randint(2**31, ()) if given["dropout_p"] else torch.tensor(0)
    weights, factor, logsumexp, _ = _weights(name, given, seed)
    v, results = given["value"], _side_results(name, given)
    results[0] = weights * factor @ v.repeat_interleave(weights.shape[1] // v.shape[1], 1)
    results[1] = logsumexp.new_full(results[1].shape, math.inf)
    results[1].flatten(2)[..., : logsumexp.shape[-1]] = logsumexp
    for i in _STATE[name]:
        results[i] = seed.expand(results[i].shape).to(results[i].dtype)
    return tuple(results)


def _backward(name, *args, **kwargs):
    given = _named(BACKWARD[name], args, kwargs)
    _check_layouts(name, given)
    grad, out, expected = args[0], given["out"], _side_results(name, given)
    assert out.transpose(1, 2).is_contiguous() and grad.stride() == out.stride()
    assert given["logsumexp"].shape == expected[1].shape and given["logsumexp"].is_contiguous()
    for x, i in zip((given["philox_seed"], given["philox_offset"]), _STATE[name], strict=True):
        assert (x.shape, x.dtype) == (expected[i].shape, expected[i].dtype)
    weights, factor, logsumexp, scale = _weights(name, given, given["philox_seed"].flatten()[0])
    torch.testing.assert_close(given["logsumexp"].flatten(2)[..., : out.shape[2]], logsumexp)
    q, k, v = given["query"], given["key"], given["value"]
    groups = q.shape[1] // k.shape[1]
    by_weights = grad @ v.repeat_interleave(groups, 1).mT * factor
    by_scores = weights * (by_weights - (grad * out).sum(-1, keepdim=True))
    shared = by_scores.mT @ q * scale, (weights * factor).mT @ grad
    gradients = (
        by_scores @ k.repeat_interleave(groups, 1) * scale,
        *(x.unflatten(1, (-1, groups)).sum(2) for x in shared),
    )
    if name != "efficient":
        return gradients
    return *gradients, by_scores if given["grad_input_mask"][3] else None


@contextlib.contextmanager
def imitated():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in FORWARD:
            library.impl(FORWARD[name], lambda *a, name=name, **k: _forward(name, *a, **k), "CPU")
            library.impl(BACKWARD[name], lambda *a, name=name, **k: _backward(name, *a, **k), "CPU")
        yield
