"""Probes of how the Python kernel of an operator is found."""

import sys

import torch

from tritongrad.compat.torch import torch_library


def test_the_kernel_is_found_and_does_not_run():
    ran, x, hook = [], torch.ones(2), sys.getprofile()

    def kernel(x, scale, *, dims):
        ran.append(x)

    with torch.library._scoped_library("kernel_probe", "DEF") as library:
        library.define("op(Tensor x, float scale, *, int[] dims) -> Tensor")
        library.impl("op", kernel, "CompositeImplicitAutograd")
        for op in (packet := torch.ops.kernel_probe.op, packet.default):
            found = torch_library.first_python_call(op, [x, 2], {"dims": (0,)})
            assert found == (kernel, [x, 2.0], {"dims": [0]}) and type(found.args[1]) is float
            assert torch_library.name_of(op) == "kernel_probe::op"
            assert torch_library.is_custom_operator(op) and not torch_library.has_autocast_rule(op)
        library.impl("op", kernel, "AutocastCPU")
        assert torch_library.has_autocast_rule(packet) and not torch_library.has_key_set(found)
    assert not ran and sys.getprofile() is hook
    assert not torch_library.is_custom_operator(torch.ops.aten.add)
