"""Long attention keeps torch's fused kernels, and takes higher derivatives from the formula."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import tritongrad
from support import attention_kernels, oracle
from support.oracle import assert_same
from support.targets import Target, rand
from tritongrad.frontend.aten.rules import attention

REFERENCE = Target("reference")
KERNELS = "flash_for_cpu", "flash", "efficient", "cudnn"


@pytest.fixture
def all_is_long(monkeypatch):
    """Any attention counts as long, and CPU tensors can take the path of CUDA's kernels."""
    monkeypatch.setattr(attention, "_MOST_SCORES", 1)
    with attention_kernels.imitated():
        yield


def formula(*args, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*args, enable_gqa=True, **options)


def through(kernel, dropout_p=0.0, is_causal=False, scale=None):
    """What `scaled_dot_product_attention` does once it has picked this kernel."""
    op = attention_kernels.FORWARD.get(kernel)

    def fn(q, k, v, bias=None):
        if kernel == "flash_for_cpu":
            return F.scaled_dot_product_attention(
                q, k, v, bias, dropout_p, is_causal, scale=scale, enable_gqa=True
            )
        if kernel == "flash":
            return op(q, k, v, dropout_p, is_causal, scale=scale)[0]
        if kernel == "efficient" and bias is not None:
            bias = bias.expand(*q.shape[:3], k.shape[2])
        return op(q, k, v, bias, True, dropout_p, is_causal, scale=scale)[0]

    return fn


def qkv(rows=5, columns=7, heads=2, shared_heads=2):
    return (
        rand(2, heads, rows, 4),
        rand(2, shared_heads, columns, 4),
        rand(2, shared_heads, columns, 4),
    )


def agree(fn, plain, args):
    """The first derivative alone is another program than the first of two."""
    for order in (1, 2):
        REFERENCE.agree(fn, args, plain=plain, order=order)


def test_it_holds_no_scores_and_has_every_derivative_on_the_cpu():
    fn, args = F.scaled_dot_product_attention, tuple(rand(1, 1, 520, 4) for _ in range(3))
    report = tritongrad.explain(REFERENCE.compile(fn), *args)
    assert [name.rpartition(".")[2] for name in report.externs] == ["flash_for_cpu"] * 2
    assert not any("520, 520" in text for text in report.stages.values())
    agree(fn, formula, args)
    tangents = tuple(map(torch.randn_like, args))
    found, expected = (torch.func.jvp(f, args, tangents) for f in (REFERENCE.compile(fn), formula))
    assert_same(found[1], expected[1], "the tangent")


@pytest.mark.usefixtures("all_is_long")
class TestEachKernel:
    def test_on_each_target(self, target):
        fn, args = through("flash_for_cpu"), [x.detach().float().requires_grad_() for x in qkv()]
        target.agree(fn, args, plain=formula)

    @pytest.mark.parametrize("kernel", KERNELS)
    def test_causal_with_shared_heads_and_a_scale(self, kernel):
        options = {"is_causal": True, "scale": 0.3}
        plain = lambda *args: formula(*args, **options)  # noqa: E731
        agree(through(kernel, **options), plain, qkv(5, 5, heads=4))

    @pytest.mark.parametrize(
        ("kernel", "is_learned"),
        [("flash_for_cpu", False), ("cudnn", False), ("efficient", False), ("efficient", True)],
    )
    def test_a_bias_that_is_broadcast_and_not_aligned(self, kernel, is_learned):
        agree(through(kernel), formula, (*qkv(), rand(1, 2, 5, 7).requires_grad_(is_learned)))

    def test_each_copy_of_an_expanded_bias_has_its_own_gradient(self):
        bias = rand(5, 7).detach().expand(2, 2, 5, 7).requires_grad_()
        agree(through("efficient"), formula, (*qkv(), bias))

    def test_the_flash_kernel_lines_up_the_last_query_and_key(self):
        mask = torch.ones(5, 7, dtype=torch.bool).tril(2)
        agree(through("flash", is_causal=True), lambda *args: formula(*args, mask), qkv())

    @pytest.mark.parametrize("kernel", KERNELS[1:])
    def test_every_derivative_drops_the_same_weights(self, kernel):
        compiled, args = REFERENCE.compile(through(kernel, dropout_p=0.4)), qkv(3, 6, 1, 1)

        def seeded(*args):
            torch.manual_seed(0)
            return compiled(*args)

        assert not torch.allclose(seeded(*args), compiled(*args))
        assert torch.autograd.gradcheck(seeded, args, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(seeded, args, fast_mode=True)

    def test_without_dropout_nothing_is_drawn(self):
        compiled, args = REFERENCE.compile(through("flash")), qkv()
        state = torch.get_rng_state()
        compiled(*args).sum().backward()
        assert torch.equal(state, torch.get_rng_state())

    @pytest.mark.parametrize("kernel", ["flash_for_cpu", "efficient"])
    @pytest.mark.parametrize("heads", [2, 4])
    def test_symbolic_lengths(self, kernel, heads):
        compiled = REFERENCE.compile(through(kernel), dynamic=True)
        calls = [(*qkv(n, n + 3, heads), rand(n, n + 3).detach()) for n in (5, 9, 37)]
        oracle.agree(lambda _: compiled, formula, *calls, order=2)
        assert compiled._compiles == 1

    def test_torch_func_and_a_third_derivative(self):
        fn, (q, k, v) = through("flash_for_cpu"), qkv(2, 3)
        REFERENCE.agree(fn, (q, k, v), plain=formula, order=3)
        hessians = [
            torch.func.jacfwd(torch.func.grad(lambda q, f=f: f(q, k, v).square().sum()))(q)
            for f in (REFERENCE.compile(fn), formula)
        ]
        assert_same(*hessians, "the Hessian")

    def test_in_a_loop_with_a_gradient_inside(self):
        def around(attend):
            def fn(q, k, v):
                step = lambda h, _: (attend(h, k, v).tanh(), None)  # noqa: E731
                h = tritongrad.scan(step, q, torch.zeros(3))[0]
                return tritongrad.gradients(h.square().sum(), k)[0]

            return fn

        REFERENCE.agree(around(through("efficient")), qkv(), plain=around(formula))


def test_a_symbolic_length_is_compiled_once_on_each_side_of_the_limit():
    compiled = REFERENCE.compile(lambda x: F.scaled_dot_product_attention(x, x, x), dynamic=True)
    for length in (8, 600, 12, 700):
        report = tritongrad.explain(compiled, x := rand(1, 1, length, 4))
        assert bool(report.externs) == (length > 512)
        compiled(x)
    assert compiled._compiles == 2
