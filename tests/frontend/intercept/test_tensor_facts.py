"""What the program asks about a tensor's memory and history is eager's answer, or is refused."""

import functools

import pytest
import torch

import tritongrad
from tritongrad.errors import CaptureError

compile = functools.partial(tritongrad.compile, target="reference", fullgraph=True)


def inference_tensor():
    with torch.inference_mode():
        return torch.ones(3)


def with_history(retains=False, position=0):
    x = (torch.ones(2, 3, requires_grad=True) * 1).unbind()[position]
    if retains:
        x.retain_grad()
    return x


def ones(dtype=None):
    return torch.ones(3, dtype=dtype)


# Each question, with a tensor of the usual kind and one that differs only in the answer.
FACTS = {
    "is_conj": (lambda x: x.is_conj(), ones(torch.cfloat), ones(torch.cfloat).conj()),
    "is_shared": (lambda x: x.is_shared(), ones(), ones().share_memory_()),
    "is_inference": (lambda x: torch.is_inference(x), ones(), inference_tensor()),
    "storage_offset": (lambda x: x.storage_offset(), ones(), torch.ones(5)[2:]),
    "is_view": (lambda x: x._is_view(), ones(), torch.ones(5)[:3]),
    "retains_grad": (lambda x: x.retains_grad, with_history(), with_history(retains=True)),
    "output_nr": (lambda x: x.output_nr, with_history(), with_history(position=1)),
}


@pytest.mark.parametrize("name", FACTS)
def test_an_argument_answers_for_itself_on_every_call(name):
    ask, usual, unusual = FACTS[name]
    compiled = compile(lambda x: (x * 2, ask(x))[1])
    assert ask(usual) != ask(unusual)
    for x in (usual, unusual, usual):
        assert compiled(x) == ask(x)


@pytest.mark.parametrize("view", [lambda x: x[1:], lambda x: x.detach()[1:]])
def test_a_view_answers_only_while_its_argument_is_of_the_usual_kind(view):
    compiled = compile(lambda x: view(x).storage_offset())
    assert compiled(ones()) == 1
    with pytest.raises(CaptureError, match="`storage_offset` of this view"):
        compiled(torch.ones(5)[2:])


def test_a_carried_tensor_answers_for_each_iteration():
    def fn(h, xs):
        for x in xs:
            h = h * (1 + h.is_shared()) + x
        return h

    args = ones().share_memory_(), torch.randn(12, 3)
    torch.testing.assert_close(compile(fn)(*args), fn(*args))


def test_the_offset_of_a_loops_row_is_not_that_of_the_first():
    def fn(xs):
        total = torch.zeros(3)
        for x in xs:
            total = total + x * x.storage_offset()
        return total

    xs = torch.randn(12, 3)
    torch.testing.assert_close(compile(fn)(xs), fn(xs))


@pytest.mark.parametrize(
    "ask", [lambda x: x._version, lambda x: x._base, lambda x: x.is_set_to(x[:])]
)
def test_bookkeeping_is_refused(ask):
    with pytest.raises(CaptureError, match="cannot tell a tensor's"):
        compile(ask)(ones())
