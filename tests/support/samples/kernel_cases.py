"""Programs that Triton's interpreter gets right, and that compiled kernels once did not.

Each takes `compile` (function -> callable), and must run as compiled code to show anything: as
executed PTX, or on a GPU under `with torch.device("cuda")`. Those in `NEED_A_GPU` show nothing
without one.
"""

import torch
import torch.nn.functional as F

from support.oracle import agree


def _rand(*shape, scale=1.0, dtype=torch.float32):
    torch.manual_seed(sum(shape))
    return (torch.randn(shape) * scale).to(dtype)


# A state that starts as another does, and takes that one's value, is not carried


def case_second_order_recurrence_keeps_its_previous_state(compile):
    def fn(xs):
        y, previous = torch.zeros_like(xs[0]), torch.zeros_like(xs[0])
        for x in xs:
            y, previous = x + 0.5 * y - 0.3 * previous, y
        return y

    agree(compile, fn, (_rand(20, 8),))


def case_while_keeps_its_previous_state(compile):
    def fn(x):
        a = b = x
        while a.abs().sum() < 500:
            a, b = a + b, a
        return a

    agree(compile, fn, (_rand(8),))


def case_gradient_of_a_biquad_filter(compile):
    """Forward is right. In backward both cotangents start at zero, and one takes the other."""

    def fn(xs, k):
        s1 = s2 = torch.zeros_like(xs[0])
        ys = []
        for x in xs:
            y = k[0] * x + s1
            s1, s2 = k[1] * x - k[3] * y + s2, k[2] * x - k[4] * y
            ys.append(y)
        return torch.stack(ys)

    agree(compile, fn, (_rand(20, 8).requires_grad_(), _rand(5, scale=0.3)))


# OptimizeThreadLocality


def _over_row_sums(update, start):
    def fn(xs):
        s = xs.new_full(xs.shape[1:2], start)
        for x in xs:
            s = update(s, x.sum(-1))
        return s

    return fn


def case_subtracting_row_sums_keeps_the_sign(compile):
    agree(compile, _over_row_sums(lambda s, r: s - r, 0), (_rand(5, 8, 64),))


def case_product_of_row_sums_is_not_zero(compile):
    agree(compile, _over_row_sums(lambda s, r: s * r, 1), (_rand(5, 8, 64),))


def case_leaky_sum_of_row_sums_compiles(compile):
    agree(compile, _over_row_sums(lambda s, r: 0.9 * s + r, 0), (_rand(5, 8, 64),))


def case_previous_row_maximum_compiles(compile):
    def fn(xs):
        previous, rises = xs.new_zeros(xs.shape[1]), []
        for x in xs:
            rises.append(x[:, 0] - previous)
            previous = x.amax(-1)
        return torch.stack(rises)

    agree(compile, fn, (_rand(5, 8, 64),))


# AxisInfo takes every dividend to be positive


def case_parity_of_a_centred_range(compile):
    agree(compile, lambda x: x * ((torch.arange(1024) - 512) % 2), (_rand(1024),))


def case_index_that_wraps_from_below_zero(compile):
    agree(compile, lambda x: x[(torch.arange(4096) - 64) % 16], (_rand(4096),))


# A broadcast product and a sum are taken for a matmul


def case_sum_of_a_broadcast_product_keeps_its_axis(compile):
    def fn(xs, w):
        h = xs[0]
        for x in xs:
            h = torch.tanh((h[:, :, None] * w).sum(2) + x)
            h = h / h.abs().max()  # so that one program holds all of it
        return h

    agree(compile, fn, (_rand(4, 16, 16), _rand(16, 16, scale=0.2)))


def case_total_of_a_broadcast_product_is_not_tf32(compile):
    a, b = (_rand(16, 16).abs() + n for n in (1, 2))
    agree(compile, lambda a, b: (a[:, :, None] * b).sum(), (a, b), tol=1e-5)


# TF32 truncates


def case_tf32_rotation_keeps_its_norm(compile):
    def fn(h, w):
        for _ in range(1000):
            h = h @ w
        return h

    h, w = _rand(16, 32), torch.linalg.qr(_rand(32, 32)).Q.contiguous()
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        kept = float(compile(fn)(h, w).norm() / h.norm())
    finally:
        matmul.fp32_precision = before
    assert abs(kept - 1) < 0.05, f"{kept:.2f} of the norm is left"


# Small differences from eager


def case_subnormals_are_not_flushed(compile):
    x = torch.tensor([1e-40, 3e-39, -1e-40, 1.0])
    agree(compile, lambda x: (x.abs().rsqrt().log(), x.floor(), x.ceil()), (x,))


def case_negative_float_wraps_to_uint8(compile):
    agree(compile, lambda x: x.to(torch.uint8), (torch.tensor([-1.0, -2.0, 3.0, 200.0]),))


# These need CUDA tensors, or a GPU's own limits.


def case_half_precision_rnn_fits_in_shared_memory(compile):
    """Its first plan does not fit on a T4, where weights are held as float32."""

    def fn(xs, w):
        h = torch.zeros_like(xs[0])
        for x in xs:
            h = torch.tanh(x + h @ w)
        return h

    half = torch.float16
    agree(compile, fn, (_rand(5, 64, 128, dtype=half), _rand(128, 128, scale=0.05, dtype=half)))


def case_transposed_float64_state_fits_in_shared_memory(compile):
    """Its first plan does not fit on sm_86, sm_89 or sm_120."""

    def fn(xs):
        h = xs[0]
        for x in xs:
            h = torch.tanh(h + h.mT + x)
        return h

    agree(compile, fn, (_rand(5, 128, 128, dtype=torch.float64),))


def case_embedding_bag_has_a_gradient(compile):
    indices, table = torch.tensor([[0, 2], [1, 1], [9, 4]]), _rand(10, 4).requires_grad_()
    agree(compile, lambda i, w: F.embedding_bag(i, w, mode="sum"), (indices, table))


def case_matmul_takes_an_output_dtype(compile):
    x = _rand(16, 16, dtype=torch.bfloat16)
    agree(compile, lambda x: torch.mm(x, x, out_dtype=torch.float32), (x,), tol=1e-2)


def case_loop_over_python_numbers_fits_a_cuda_graph(compile):
    steps = [n / 100 for n in range(1, 18)]

    def fn(x):
        for dt in steps:
            x = x + dt * x.sin()
        return x

    compiled, x = compile(fn), _rand(8)
    compiled(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = compiled(x)
    graph.replay()
    torch.testing.assert_close(y, fn(x))


def case_lstm_under_autocast_has_eagers_dtype(compile):
    layer, xs = torch.nn.LSTM(16, 16), _rand(5, 3, 16)
    with torch.autocast("cuda"):
        assert compile(layer)(xs)[0].dtype == layer(xs)[0].dtype


def case_dots_of_64_rows_in_a_coupled_loop(compile):
    """With these, Triton would choose instructions that `ptxas` and Blackwell get wrong."""

    def fn(xs, w):
        h = xs[0]
        for x in xs:
            h = torch.tanh(x + (h - h.mean(0)) @ w)
        return h

    xs, w = _rand(50, 64, 64, dtype=torch.float16), _rand(64, 64, scale=0.05, dtype=torch.float16)
    agree(compile, fn, (xs.requires_grad_(), w.requires_grad_()), tol=1e-2)


def case_barriers_after_repeated_branches(compile):
    """LLVM's jump threading may leave a warp apart at a barrier, which only `ptxas` would show."""

    def fn(xs, w):
        h = xs[0]
        for x in xs:
            is_positive = x.sum() > 0
            if is_positive:
                h = h + x
            h = h.sin()
            if is_positive:
                h = h * 0.5
            h = (h @ w).tanh() - h.mean(0)
        return h

    agree(compile, fn, (_rand(9, 16, 32).requires_grad_(), _rand(32, 32, scale=0.1)))


CASES = {name.removeprefix("case_"): fn for name, fn in globals().items() if "case_" in name}
NEED_A_GPU = (
    "half_precision_rnn_fits_in_shared_memory",
    "transposed_float64_state_fits_in_shared_memory",
    "embedding_bag_has_a_gradient",
    "matmul_takes_an_output_dtype",
    "loop_over_python_numbers_fits_a_cuda_graph",
    "lstm_under_autocast_has_eagers_dtype",
)
