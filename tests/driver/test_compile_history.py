"""`compilations` says why each compilation was needed."""

import time

import pytest
import torch

import tritongrad
from support.targets import Target

compile = Target("reference").compile


def test_each_record_has_the_guard_and_both_values():
    compiled, x = compile(lambda x, kind: x * len(kind)), torch.ones(3)
    assert tritongrad.compilations(compiled) == []
    for args in [(x, "a"), (x, "a"), (x, "bb"), (x.double(), "bb")]:
        compiled(*args)
    with torch.no_grad():
        compiled(x, "a")
    records = tritongrad.compilations(compiled)
    assert [record[1:] for record in records] == [
        (None, None, None),
        ("kind", "'a'", "'bb'"),
        ("x", "float32[3] on cpu", "float64[3] on cpu"),
        ("grad mode", "True", "False"),
    ]
    assert {record.location.file for record in records} == {__file__}
    assert str(records[1]).endswith("the guard on `kind` failed: it was 'a', and is now 'bb'")


def test_a_module_and_a_method():
    class Net(torch.nn.Module):
        def forward(self, x):
            return x * 2 if self.training else x + 1

        @compile
        def other(self, x):
            return -x

    net = compile(Net())
    net(torch.ones(3)), net.eval()(torch.ones(3))
    assert tritongrad.compilations(net)[1][1:] == ("self.training", "True", "False")
    Net().other(torch.ones(3))
    assert len(tritongrad.compilations(Net().other)) == 1
    with pytest.raises(tritongrad.InputError, match="not compiled"):
        tritongrad.compilations(Net())


def test_the_loops_of_a_call_with_a_break():
    def fn(xs):
        h, _ = 0, time.time()
        for x in xs:
            h = torch.tanh(h + x)
        return h

    compiled = tritongrad.compile(fn, target="reference")
    with pytest.warns(tritongrad.FallbackWarning):
        compiled(torch.ones(9, 2)), compiled(torch.ones(9, 2).double())
    assert [record.guard for record in tritongrad.compilations(compiled)] == [None, "xs"]
