"""A write in a loop that another name could see is refused, and the message names the cause."""

import pytest
import torch

import tritongrad


def writes_its_slice(xs, h):
    return tritongrad.scan(lambda h, x: (h + x.mul_(2), None), h, xs.clone())[0]


def two_carries_are_one_tensor(xs, h):
    def step(carry, x):
        return {"a": carry["a"].add_(x) * 2, "b": carry["b"] * 3}, None

    h = h.clone()
    return tritongrad.scan(step, {"a": h, "b": h}, xs)[0]


def a_carry_is_a_row_of_xs(xs, h):
    xs = xs.clone()
    return tritongrad.scan(lambda h, x: (h.add_(x) * 2, None), xs[1], xs)[0]


def writes_xs_by_its_own_name(xs, h):
    xs = xs.clone()
    return tritongrad.scan(lambda h, x: (h + x + xs.mul_(2)[0], None), h, xs)[0]


def a_carry_becomes_an_outer_tensor(xs, h):
    other = h + 1
    return tritongrad.scan(lambda h, x: (other, h.add_(x).clone()), h.clone(), xs)[1]


def a_variable_is_also_read_by_another_name(xs, h):
    h = h.clone()
    start = h
    return tritongrad.scan(lambda h, x: (h.add_(x) * start, None), h, xs)[0]


CAUSES = {
    writes_its_slice: "to its slice of xs",
    two_carries_are_one_tensor: "`carry['a']`, which may be the same tensor as `carry['b']`",
    a_carry_is_a_row_of_xs: "`carry`, which may be a part of what the loop runs over",
    writes_xs_by_its_own_name: "a tensor that the loop also runs over",
    a_carry_becomes_an_outer_tensor: "`carry`, which may be a tensor from outside the loop",
    a_variable_is_also_read_by_another_name: "a tensor that the body also uses by another name",
}


@pytest.mark.parametrize("fn", CAUSES)
def test_the_message_names_the_carry_and_the_cause(fn):
    compiled = tritongrad.compile(fn, target="reference", fullgraph=True)
    with pytest.raises(tritongrad.CaptureError) as caught:
        compiled(torch.ones(4, 2), torch.ones(2))
    assert CAUSES[fn] in str(caught.value)


def test_a_python_loop_names_its_variables():
    def fn(xs):
        a, b = xs[0] * 1, xs[1] * 1
        while a.sum() < 100:
            a += 1
            a = b = a * b
        return a

    with pytest.raises(tritongrad.CaptureError, match="`a`, which may be the same tensor as `b`"):
        tritongrad.compile(fn, target="reference", fullgraph=True)(torch.ones(4, 2))
