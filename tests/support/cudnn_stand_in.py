"""CPU kernels for the three operators through which torch calls cuDNN's recurrent layers.

They go by the operators' own schemas, and do what cuDNN does to its arguments.
"""

import collections
import contextlib
import threading
from unittest import mock

import torch

from tritongrad.compat.torch import torch_cudnn
from tritongrad.frontend.aten.rules.cells import BY_LAYER

_KINDS = "rnn_relu", "rnn_tanh", "lstm", "gru"
_FRESH, _USED = 7, 9  # each byte of the reserve


def _named(operator, args):
    names = [x.name for x in getattr(torch.ops.aten, operator).default._schema.arguments]
    for x in args:
        assert not isinstance(x, torch.Tensor) or (x.is_contiguous() and x.data_ptr() % 16 == 0)
    return dict(zip(names, args, strict=True))


def _layer(given, xs, state, weights):
    assert given["num_layers"] == 1 and not given["bidirectional"] and not given["batch_first"]
    assert given["weight_stride0"] == len(weights) and given["hidden_size"] == state[0].shape[2]
    assert torch.equal(given["weight_buf"], torch.cat([x.flatten() for x in weights]))
    state, ys = [x[0] for x in state], []
    for x in xs:
        parts = (torch.nn.functional.linear(y, *weights[i::2]) for i, y in enumerate((x, state[0])))
        state = BY_LAYER[_KINDS[given["mode"]]](*parts, state)
        ys.append(state[0])
    return torch.stack(ys), *(x[None] for x in state)


def _inputs(given):
    return given["input"], [x for x in (given["hx"], given["cx"]) if x is not None], given["weight"]


@contextlib.contextmanager
def installed(reserve_bytes=100):
    """CPU tensors count as cuDNN's. Yields how often "forward" and "backward" have been called."""
    calls = collections.Counter()

    def flatten(weights, *_):
        return torch.cat([x.flatten() for x in weights])

    def forward(*args):
        calls["forward"] += 1
        given = _named("_cudnn_rnn", args)
        ys, h, *c = _layer(given, *_inputs(given))
        reserve = torch.full([reserve_bytes * given["train"]], _FRESH, dtype=torch.uint8)
        return ys, h, c[0] if c else ys.new_empty(0), reserve, given["weight_buf"].clone()

    def backward(*args):
        calls["backward"] += 1
        given = _named("_cudnn_rnn_backward", args)
        assert given["train"] and given["reserve"].tolist() == [_FRESH] * reserve_bytes
        assert given["cx"] is not None or not given["output_mask"][2]
        given["reserve"].fill_(_USED)
        found = []
        # Autograd is switched off inside a kernel, but only for its own thread.
        (thread := threading.Thread(target=lambda: found.extend(_gradients(given)))).start()
        thread.join()
        xs, state, weights = found
        return xs, *(*state, xs.new_empty(0))[:2], weights if given["output_mask"][3] else []

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(torch_cudnn, "cudnn_takes_rnn", lambda x: torch.backends.cudnn.enabled),
    ):
        library.impl("_cudnn_rnn_flatten_weight", flatten, "CPU")
        library.impl("_cudnn_rnn", forward, "CPU")
        library.impl("_cudnn_rnn_backward", backward, "CPU")
        yield calls


def _gradients(given):
    results, pull = torch.func.vjp(lambda *inputs: _layer(given, *inputs), *_inputs(given))
    torch.testing.assert_close(results[0], given["output"])
    seeds = (given[name] for name in ("grad_output", "grad_hy", "grad_cy"))
    pairs = zip(results, seeds, strict=False)
    return pull(tuple(torch.zeros_like(y) if seed is None else seed for y, seed in pairs))
