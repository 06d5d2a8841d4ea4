"""Holds the Triton printer's own formulas to their bounds, for the tests and `make gpu-check`."""

import math

import torch

from tritongrad.codegen.triton.formulas import HALF_POWERS, MAX_ULPS

_SIGMOID_UNDERFLOWS = -88.72  # below this `exp(-x)` overflows, and torch's result is zero too
_EXPONENTS = [*HALF_POWERS]


def formulas(x):
    powers = {f"pow {exponent}": x**exponent for exponent in _EXPONENTS}
    return {"tanh": x.tanh(), "sigmoid": x.sigmoid(), "log1p": x.log1p(), **powers}


def inputs(count, device="cpu"):
    """Float32 numbers of every exponent, and more of those where the functions bend."""
    bits = torch.linspace(1, 0x7F7FFFFF, count // 4, dtype=torch.float64, device=device)
    every = bits.to(torch.int32).view(torch.float32)
    even = [torch.linspace(-end, end, count // 6, device=device) for end in (1.5, 20, 89)]
    return torch.cat([every, -every, *even])


def ulps(found, exact):
    """The error of each float32 result, in units of the last place of the float64 one.

    An overflow counts as 2^128, and a NaN is infinitely far from any number.
    """
    found, exact = (x.double().clamp(-(2.0**128), 2.0**128) for x in (found, exact))
    exponent = torch.frexp(exact).exponent.clamp(min=-125).where(exact != 0, -125)
    error = (found - exact).abs() / torch.exp2(exponent.double() - 24)
    return error.nan_to_num(math.inf).where(~(found.isnan() & exact.isnan()), 0)


def check_bounds(compiled, x):
    """`compiled` computes `formulas`. Returns each one's largest error."""
    found, exact = compiled(x), formulas(x.double())
    errors = {name: ulps(found[name], exact[name]) for name in exact}
    errors["sigmoid"][(x < _SIGMOID_UNDERFLOWS) & (found["sigmoid"] == 0)] = 0
    for name, error in errors.items():
        worst, bound = error.argmax(), MAX_ULPS[name.split()[0]]
        assert error[worst] <= bound, f"{name} of {x[worst]} is {error[worst]:.1f} ulps off"
    return {name: error.max().item() for name, error in errors.items()}


def check_special_values(compiled, device="cpu", dtype=torch.float32):
    """Every result that is no normal number is exact, down to the sign of zero, as are the
    limits of `tanh` and `sigmoid`."""
    info = torch.finfo(dtype)
    subnormals = 2 * info.tiny * info.eps, info.tiny / 2  # torch's own log1p loses the least
    huge = min(info.max, torch.finfo(torch.float32).max)  # and it overflows at 1e308
    x = torch.tensor([0, *subnormals, 1000, huge, math.inf], dtype=dtype)
    x = torch.cat([x, -x, x.new_tensor([-1, math.nan])])
    found = compiled(x.to(device))
    for name, exact in formulas(x.double()).items():
        result, expected = found[name].cpu(), exact.to(dtype)
        is_special = (expected.abs() < info.tiny) | ~expected.isfinite() | (expected.abs() == 1)
        torch.testing.assert_close(
            result[is_special], expected[is_special], rtol=0, atol=0, equal_nan=True, msg=name
        )
        has_sign = ~expected.isnan()
        assert torch.equal(result[has_sign].signbit(), expected[has_sign].signbit()), name
