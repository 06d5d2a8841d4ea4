"""Holds `tanh` and `sigmoid` to their bounds. The tests and `make gpu-check` both use this."""

import math

import torch

from tritongrad.codegen.triton.activations import MAX_ULPS

_SIGMOID_UNDERFLOWS = -88.72  # below this `exp(-x)` overflows, and torch's result is zero too


def both(x):
    return {"tanh": x.tanh(), "sigmoid": x.sigmoid()}


def inputs(count, device="cpu"):
    """Float32 numbers of every exponent, and more of those where the functions bend."""
    bits = torch.linspace(1, 0x7F7FFFFF, count // 4, dtype=torch.float64, device=device)
    every = bits.to(torch.int32).view(torch.float32)
    even = [torch.linspace(-end, end, count // 6, device=device) for end in (1.5, 20, 89)]
    return torch.cat([every, -every, *even])


def ulps(found, exact):
    """The error of each float32 result, in units of the last place of the float64 one."""
    exponent = torch.frexp(exact).exponent.clamp(min=-125).where(exact != 0, -125)
    return (found.double() - exact).abs() / torch.exp2(exponent.double() - 24)


def check_bounds(compiled, x):
    """`compiled` computes `both`. Returns each function's largest error."""
    found, exact = compiled(x), both(x.double())
    errors = {name: ulps(found[name], exact[name]) for name in exact}
    errors["sigmoid"][(x < _SIGMOID_UNDERFLOWS) & (found["sigmoid"] == 0)] = 0
    for name, error in errors.items():
        worst = error.nan_to_num(math.inf).argmax()
        assert error[worst] <= MAX_ULPS[name], f"{name}({x[worst]}) is {error[worst]:.1f} ulps off"
    return {name: error.max().item() for name, error in errors.items()}


def check_special_values(compiled, device="cpu", dtype=torch.float32):
    """These results are exact, down to the sign of zero."""
    info = torch.finfo(dtype)
    x = torch.tensor(
        [0, info.tiny * info.eps, info.tiny / 2, 1000, info.max, math.inf], dtype=dtype
    )
    x = torch.cat([x, -x, x.new_tensor([math.nan])])
    found = compiled(x.to(device))
    for name, exact in both(x.double()).items():
        result, expected = found[name].cpu(), exact.to(dtype)
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(result[:-1].signbit(), expected[:-1].signbit()), f"{name} loses a sign"
