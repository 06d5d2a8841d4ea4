"""Views, in-place writes, gradient modes, custom gradients, externs and random numbers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import tritongrad
from support import oracle
from support.fake_cuda import needs_cuda_build
from support.targets import NEEDS_TORCHSCRIPT, Target, leaf, rand
from tritongrad.frontend.aten.rules import REPLACEMENTS


def test_writes_through_views(target):
    def fn(x, y):
        z = x * 1
        row, column = z[0], z.T[1]
        row.mul_(y)
        z.view(-1)[::4] = 5.0
        z.diagonal().add_(column.clone())
        z[:, None].squeeze(1).unsqueeze_(0)[0, 1:].relu_()
        return z, row * column

    target.agree(fn, (rand(3, 3), rand(3)))


def test_a_write_reads_only_old_values(target):
    def fn(grid):
        grid.add_(grid.flip(0) * 0.5)
        grid.copy_(grid.T * 0.75)
        grid[1:] = grid[:-1] - 0.25 * grid[1:]
        return grid.sum(1)

    target.agree(fn, (torch.randn(40, 40),))


def test_a_write_to_a_fresh_or_detached_tensor_keeps_its_gradient(target):
    def fn(x):
        total, y = torch.zeros_like(x), x * 3
        total += x
        cut = y.detach()
        cut.add_(x.sin())  # reaches y's values, and not its gradient
        return total, cut * 2, y * 2

    target.agree(fn, (rand(3),))


def test_writes_that_autograd_does_not_see(target):
    def fn(x):
        y = x * 2
        with torch.no_grad():
            y.clamp_(-1, 1)
            frozen = x * x
        y.data.mul_(3)
        return y * frozen

    target.agree(fn, (rand(5),))


def test_a_write_to_an_input_with_history(target):
    def outer(inner):
        def fn(x):
            y = x.cos()
            return inner(y), y

        return fn

    def inner(y):
        return y.mul_(2).sin()

    oracle.agree(lambda _: outer(target.compile(inner)), outer(inner), (rand(3),))


def test_a_write_through_an_op_that_may_alias(target):
    def fn(x):
        y = F.dropout(x.contiguous().float(), 0.3, training=False)
        y -= 2
        return x * y

    x = torch.randn(3, 3)
    target.agree(fn, (x,), (x.T,), (x.double(),))


def test_out_arguments(target):
    target.agree(
        lambda x, out: torch.add(x, x.exp(), out=out) * 2, (torch.randn(3), torch.zeros(3))
    )


def test_returned_tensors_alias_as_they_would_eagerly(target):
    x = torch.randn(2, 3)
    same, view, copy = target.compile(lambda x: (x, x.T[1:], x.clone()))(x)
    x.zero_()
    assert same is x and view.eq(0).all() and copy.ne(0).all()


@pytest.mark.parametrize("strides", [(0, 1), (1, 1)], ids=["expanded", "windows"])
def test_a_returned_view_of_an_input_that_overlaps_itself(target, strides):
    x = torch.randn(4).as_strided((2, 3), strides).requires_grad_()
    target.compile(lambda x: x[1])(x).sum().backward()
    assert x.grad.tolist() == [[0, 0, 0], [1, 1, 1]]


def test_a_result_may_be_written_in_place(target):
    x, w = rand(2, 2, 3), rand(3, 3)
    oracle.agree(
        lambda _: lambda x, w: target.compile(torch.matmul)(x, w).add_(1),
        lambda x, w: x @ w + 1,
        (x, w),
    )


def test_batch_norm_updates_its_buffers(target):
    target.agree(nn.BatchNorm1d(3).double(), (rand(5, 3),), (rand(5, 3),))


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, sharpness):
        ctx.save_for_backward(v)
        ctx.sharpness = sharpness
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, g):
        return g / (1 + ctx.sharpness * ctx.saved_tensors[0] ** 2), None


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.exp(), x > 0

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.save_for_backward(outputs[0])
        ctx.mark_non_differentiable(outputs[1])

    @staticmethod
    def backward(ctx, g, _):
        return 2 * g * ctx.saved_tensors[0]


spike = Spike.apply


def test_a_custom_backward_inside_a_loop(target):
    def fn(currents, decay):
        def step(v, current):
            fired = spike(v - 1, 4.0)
            return decay * v + current - fired, fired

        return tritongrad.scan(step, torch.zeros_like(decay), currents)

    args = rand(5, 3), rand(3)
    target.agree(fn, args, order=2)
    assert len(tritongrad.explain(fn, *args).launches) == 2


def test_a_custom_backward_that_saves_its_output(target):
    target.agree(lambda x: Exp.apply(x * 2), (rand(3),), order=2)


def test_a_custom_function_under_no_grad_has_no_gradient(target):
    def fn(x):
        with torch.no_grad():
            y = Spike.apply(x, 1.0)
        return x * y

    target.agree(fn, (rand(6),))


def test_a_once_differentiable_backward_refuses_a_second_derivative(target):
    class Once(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, g):
            return 2 * g * ctx.saved_tensors[0]

    target.agree(lambda x: Once.apply(x), (rand(3),))
    x = rand(3)
    with pytest.raises(RuntimeError, match="Once cannot be differentiated again") as raised:
        torch.autograd.grad(target.compile(lambda x: Once.apply(x))(x).sum(), x, create_graph=True)
    assert isinstance(raised.value, tritongrad.TritongradError)


EXTERNS = {
    "lgamma": lambda x: (x * x + 1).lgamma(),
    "median": lambda x: x.median(1),
    "solve": lambda x: torch.linalg.solve(x @ x.T + torch.eye(3), x),
    "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(x.sin()).conj(), 3),
    "conv": lambda x: F.conv1d(x[None], x.reshape(1, 3, 3), padding=1).sin().i0(),
}


@pytest.mark.parametrize("name", EXTERNS)
def test_an_extern_has_a_right_gradient(target, name):
    target.agree(EXTERNS[name], (rand(3, 3),), order=1 if name == "fft" else 2)
    target.gradcheck(EXTERNS[name], rand(3, 3))
    assert tritongrad.explain(EXTERNS[name], rand(3, 3)).externs


def test_an_externs_check_is_not_dropped(target):
    with pytest.raises(torch.linalg.LinAlgError):
        target.compile(torch.linalg.cholesky)(-torch.eye(2))


def test_random_draws_are_fresh_and_seedable(target):
    def fn(x):
        _, inside = tritongrad.scan(lambda c, _: (c, torch.rand_like(x)), x, None, length=3)
        return torch.cat([torch.rand_like(x)[None], torch.rand_like(x)[None], inside])

    compiled, x = target.compile(fn), torch.zeros(200, dtype=torch.float64)
    torch.manual_seed(1)
    rows = torch.cat([compiled(x), compiled(x)])
    assert rows.unique().numel() == 2000 and rows.min() >= 0 and rows.max() < 1
    assert abs(rows.mean() - 0.5) < 0.03
    torch.manual_seed(1)
    assert torch.equal(compiled(x), rows[:5])


def test_normal_draws(target):
    draws = target.compile(torch.randn_like)(torch.zeros(4000))
    assert abs(draws.mean()) < 0.06 and abs(draws.std() - 1) < 0.05


@pytest.mark.parametrize("checkpoint", ["auto", "state"])
def test_backward_sees_the_dropout_mask_of_each_trip(target, checkpoint):
    def fn(x):
        return tritongrad.scan(lambda h, _: (F.dropout(h, 0.25), None), x, None, length=3)[0]

    x = leaf([1.0] * 128)
    y = target.compile(fn, checkpoint=checkpoint)(x)
    assert 25 < y.count_nonzero() < 80
    oracle.assert_same(torch.autograd.grad(y.sum(), x)[0], y, "gradient")


def test_a_random_extern_follows_the_seed(target):
    compiled = target.compile(lambda p: (torch.multinomial(p, 8), torch.multinomial(p, 8)))
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(torch.stack(compiled(torch.ones(50))))
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])
    assert not torch.equal(*draws[0])


@needs_cuda_build
def test_fake_cuda_tensors():
    with FakeTensorMode(), torch.device("cuda"):
        lstm, gru, norm = nn.LSTMCell(16, 16), nn.GRUCell(16, 16), nn.BatchNorm1d(16)
        xs, padding = torch.randn(5, 4, 16), torch.zeros(5, 4, dtype=torch.bool)

    def cell(_, state, x):
        return lstm(F.dropout(gru(x, state[0]), 0.1), state), None

    def fn(xs, padding):
        start, stop = (xs.new_zeros(4, 16),) * 2, lambda t, theta, state: t > 3
        (hs, _), _ = tritongrad.recurrent(cell, None, start, xs, padding=padding, stop=stop)
        array = tritongrad.TensorArray.unstack(hs.cumsum(0))
        return norm(array.write(0, array.read(1)).read(0))

    report = tritongrad.explain(fn, xs, padding)
    assert [s.schedule for s in report.schedules] == ["resident"] * 2
    assert all("cumsum" in name for name in report.externs)


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell])
def test_the_cuda_cells_decompositions(cell):
    """On CUDA a cell is two matmuls and one fused op, which has no CPU kernel to compare with."""
    cell, x, h = cell(3, 4), torch.randn(2, 3), torch.randn(2, 4)
    is_lstm = isinstance(cell, nn.LSTMCell)
    fused = REPLACEMENTS[f"aten._thnn_fused_{'lstm' if is_lstm else 'gru'}_cell.default"]
    gates = x @ cell.weight_ih.T, h @ cell.weight_hh.T
    found = fused(*gates, h, cell.bias_ih, cell.bias_hh)
    expected = cell(x, (h, h)) if is_lstm else (cell(x, h),)
    torch.testing.assert_close(found[: len(expected)], expected)


def test_dropout_at_its_default_rate(target):
    kept = target.compile(nn.Dropout())(torch.ones(400))
    assert set(kept.tolist()) == {0, 2} and 160 < kept.count_nonzero() < 240


def test_results_keep_the_order_of_eagers_strides(target):
    def fn(x):
        return (x * 2).permute(2, 0, 1), x.contiguous(memory_format=torch.contiguous_format).sin()

    x = rand(2, 3, 4)
    target.agree(fn, (x,))
    assert [y.stride() for y in target.compile(fn)(x)] == [y.stride() for y in fn(x)]


def test_the_callers_autograd_settings_stay_out_of_compilation(target):
    def fn(x):
        return x.exp().median(0).values

    compiled = target.compile(fn)
    with torch.autograd.set_detect_anomaly(True):
        wrapped = lambda x: torch.utils.checkpoint.checkpoint(compiled, x, use_reentrant=False)  # noqa: E731
        oracle.agree(lambda _: wrapped, fn, (rand(3),))


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers_leave_vendor_libraries_on(layer):
    Target("reference").agree(layer(3, 4), (torch.randn(2, 2, 3),))
    assert torch.backends.mkldnn.enabled and torch.backends.cudnn.enabled


@NEEDS_TORCHSCRIPT
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_code_never_loses_its_gradient():
    def fn(xs, cell):
        h = xs[0]
        for x in xs:
            h = cell(h + x)
        return h

    plain, xs = nn.Sequential(nn.Sigmoid(), nn.Tanh()), rand(4, 3)
    scripted, compile = torch.jit.script(plain), Target("reference").compile
    actual, expected = (
        torch.autograd.grad(y.sum(), xs) for y in (compile(fn)(xs, scripted), fn(xs, plain))
    )
    torch.testing.assert_close(actual, expected)
    fn(xs, scripted := torch.jit.script(nn.Sequential(nn.Tanh(), nn.Sigmoid())))  # optimizes it
    with pytest.raises(tritongrad.CaptureError, match="TorchScript"):
        compile(fn)(xs, scripted)
