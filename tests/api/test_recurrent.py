"""`recurrent` against the plain Python loop."""

import functools

import pytest
import torch

import tritongrad
from support import oracle
from support.targets import rand
from tritongrad import InputError, recurrent

PADDING = torch.tensor([[1, 1], [0, 1], [0, 0], [1, 1], [1, 0], [1, 1]]).bool()
EITHER_WAY = pytest.mark.parametrize(
    "wrap", [tritongrad.compile, lambda fn: fn], ids=["compiled", "eager"]
)


def cell(theta, state, x):
    h = torch.tanh(state["h"] @ theta["w"] + x)
    return {"h": h, "sum": state["sum"] + h.sum(1)}, h


def cell_grad(theta, state, x, h, d_next):
    d = (d_next["h"] + d_next["sum"][:, None]) * (1 - h * h)
    return {"w": state["h"].T @ d, "unused": None}, {"h": d @ theta["w"].T, "sum": d_next["sum"]}, d


def plain(cell, theta, state, inputs, *, cell_grad=None, padding=None, stop=None):
    states, stopped = [], False
    for t, x in enumerate(inputs):
        stopped = stopped or (stop and stop(t, theta, state))
        new = state if stopped else cell(theta, state, x)[0]
        if padding is not None:
            new = {
                k: torch.where(padding[t].view(-1, *[1] * (v.ndim - 1)), state[k], v)
                for k, v in new.items()
            }
        states.append(state := new)
    return {key: torch.stack([s[key] for s in states]) for key in state}, state


def arguments(batch=2, width=3):
    theta = {"w": rand(width, width), "unused": rand(1)}
    return theta, {"h": rand(batch, width), "sum": rand(batch)}, rand(6, batch, width)


OPTIONS = {
    "default": {},
    "padding": {"padding": PADDING},
    "stop": {"stop": lambda t, theta, state: (t >= 2) & (state["sum"].abs().sum() > 0)},
    "both": {"padding": PADDING.float(), "stop": lambda t, theta, state: t == 4},
}


@pytest.mark.parametrize("own_gradient", [None, cell_grad], ids=["recomputed", "cell_grad"])
@pytest.mark.parametrize("name", OPTIONS)
def test_states_and_gradients(target, name, own_gradient):
    options = {
        k: v.to(torch.get_default_device()) if torch.is_tensor(v) else v
        for k, v in OPTIONS[name].items()
    }

    def fn(*args):
        return recurrent(cell, *args, cell_grad=own_gradient, **options)

    def expected(*args):
        return plain(
            cell, *args, **{k: v.bool() if k == "padding" else v for k, v in options.items()}
        )

    target.agree(fn, arguments(), plain=expected)
    oracle.agree(lambda _: fn, expected, arguments())


@pytest.mark.parametrize("own_gradient", [None, cell_grad], ids=["recomputed", "cell_grad"])
def test_it_is_one_kernel_each_way(own_gradient):
    padding = torch.rand(6, 64) < 0.3
    report = tritongrad.explain(
        recurrent, cell, *arguments(64, 16), cell_grad=own_gradient, padding=padding
    )
    assert [s.schedule for s in report.schedules] == ["resident"] * 2


def test_only_the_states_are_saved():
    assert tritongrad.explain(recurrent, cell, *arguments()).saved_bytes <= 6 * (2 * 3 + 2) * 8


def test_a_step_that_is_all_padding_does_not_run(target):
    def fn(table, tokens, padding):
        return recurrent(
            lambda table, h, i: (h * table[i].log(), None),
            table,
            table[:2],
            tokens,
            padding=padding,
        )

    padding = PADDING.to(torch.get_default_device())
    tokens = torch.where(padding.all(1), 99, 1)[:, None].expand(6, 2)  # out of range where skipped
    target.agree(fn, (rand(3).detach().abs().requires_grad_(), tokens, padding))


@pytest.mark.slow_kernels
def test_a_cell_may_close_over_parameters(target):
    def program(recurrent):
        return lambda theta, *rest: recurrent(lambda _, s, x: cell(theta, s, x), None, *rest)

    target.agree(program(recurrent), arguments(), plain=program(plain), order=2)


@EITHER_WAY
def test_not_with_a_cell_grad(wrap):
    def fn(theta, *rest):
        return recurrent(lambda _, s, x: cell(theta, s, x), None, *rest, cell_grad=cell_grad)

    with pytest.raises(InputError, match="Move it to theta"):
        wrap(fn)(*arguments())


@EITHER_WAY
@pytest.mark.parametrize(
    ("wrong", "phrase"),
    [
        (lambda theta, state, x, h, d: (None, d), "must return"),
        (
            lambda theta, state, x, h, d: (None, d, h[0]),
            r"float64\[3\] in d_x, for float64\[2, 3\]",
        ),
        (lambda theta, state, x, h, d: (None, d, h.float()), "float32"),
        (lambda theta, state, x, h, d: ({"v": None}, d, None), "in d_theta"),
    ],
)
def test_a_cell_grad_that_does_not_match(wrap, wrong, phrase):
    with pytest.raises(InputError, match=phrase):
        wrap(lambda *args: recurrent(cell, *args, cell_grad=wrong))(*arguments())[1][
            "h"
        ].sum().backward()


def test_padding_of_the_wrong_shape():
    with pytest.raises(InputError, match=r"bool\[2, 6\], but there are 6 steps"):
        recurrent(cell, *arguments(), padding=PADDING.T)


@pytest.mark.slow_kernels
def test_a_second_derivative_sees_how_the_extras_vary(target):
    def fn(*args):
        return recurrent(cell, *args, cell_grad=cell_grad)

    target.agree(fn, arguments(), plain=functools.partial(plain, cell), order=2)
    oracle.agree(lambda _: fn, functools.partial(plain, cell), arguments(), order=2)


def test_a_float64_matmul_behind_a_mask(target):
    """Triton cannot compile that as a tl.dot."""
    padding = torch.rand(6, 20) < 0.3
    target.agree(lambda *args: recurrent(cell, *args, padding=padding), arguments(20, 16))
