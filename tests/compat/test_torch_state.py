"""Probes of torch's modes, tensors, fake tensors, pytrees and error messages."""

import collections
import logging
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from support.targets import NEEDS_TORCHSCRIPT, allowing_tf32
from tritongrad.compat.torch import (
    torch_errors,
    torch_fakes,
    torch_modes,
    torch_pytree,
    torch_tensors,
)


class Ops(torch_modes.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **kwargs or {})


class Calls(TorchFunctionMode):
    seen = ()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen += (func,)
        return func(*args, **kwargs or {})


# Modes


def test_dispatch_modes_are_counted_and_suspended():
    x = torch.ones(2)
    with Ops() as mode:
        assert isinstance(mode, torch_modes.TorchDispatchMode)
        assert torch_modes.dispatch_mode_count() == 1
        with torch_modes.without_modes():
            assert torch_modes.dispatch_mode_count() == 0
            x.sin()
        x.cos()
    assert mode.seen == [torch.ops.aten.cos.default]


def test_which_dispatch_modes_need_every_op():
    class Indifferent(Ops):
        @classmethod
        def ignore_compile_internals(cls):
            return True

    with Ops():
        assert torch_modes.dispatch_modes_need_every_op()
    with Indifferent():
        assert not torch_modes.dispatch_modes_need_every_op()
    assert checkpoint(
        lambda _: torch_modes.dispatch_modes_need_every_op(),
        torch.ones(1),
        use_reentrant=False,
        context_fn=lambda: create_selective_checkpoint_contexts([]),
    )


def test_function_modes_are_counted_and_suspended():
    x = torch.ones(2)
    with Calls() as mode:
        assert torch_modes.function_mode_count() == 1 and torch_modes.has_function_modes()
        with torch_modes.without_overrides():
            assert not torch_modes.has_function_modes()
            x.sin()
        x.cos()
    assert mode.seen == (torch.Tensor.cos,)


def test_the_default_device_is_a_function_mode_that_does_not_count():
    assert torch_modes.default_device() == torch.device("cpu")
    with torch.device("meta"):
        assert torch_modes.default_device() == torch.device("meta")
        assert not torch_modes.has_function_modes()


def test_autocast_is_seen_and_suspended():
    x = torch.ones(2, 2)
    assert not torch_modes.is_any_autocast_enabled()
    with torch.autocast("cpu"):
        assert torch_modes.is_any_autocast_enabled()
        with torch_modes.without_autocast():
            assert (x @ x).dtype == torch.float32
        assert (x @ x).dtype == torch.bfloat16


def test_global_switches_are_read():
    for is_on in (True, False):
        with allowing_tf32(is_on):
            assert torch_modes.allows_tf32() is is_on
        torch.use_deterministic_algorithms(is_on)
        assert torch_modes.is_deterministic() is is_on


def test_fx_tracing_is_seen():
    seen = [torch_modes.is_fx_tracing()]
    torch.fx.symbolic_trace(lambda x: seen.append(torch_modes.is_fx_tracing()) or x)
    assert seen == [False, True] and not torch_modes.is_jit_tracing()


@NEEDS_TORCHSCRIPT
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_jit_tracing_is_seen():
    seen = []
    torch.jit.trace(lambda x: seen.append(torch_modes.is_jit_tracing()) or x + 1, torch.ones(1))
    assert seen[0]


def test_the_queries_that_need_no_guard_exist():
    homes = [torch, torch._C, torch.jit, torch.compiler]
    missing = {x for x in torch_modes.NEED_NO_GUARD if not any(hasattr(m, x) for m in homes)}
    assert missing <= (set() if hasattr(torch.jit, "script") else {"is_scripting", "is_tracing"})


# Tensors


def test_the_version_counts_writes_through_any_view():
    x = torch.zeros(2)
    before = torch_tensors.version(x)
    x[:1].add_(1)
    assert torch_tensors.version(x) == before + 1
    with torch.inference_mode():
        assert torch_tensors.version(torch.zeros(1)) == torch_tensors.NO_VERSION
    assert torch_tensors.version(3) == torch_tensors.NO_VERSION


def test_views_share_a_storage_and_count_as_its_users():
    x = torch.zeros(2)
    storage = x.untyped_storage()
    assert torch_tensors.storage_users(storage) == 2
    view = x[1:]
    assert torch_tensors.storage_users(storage) == 3
    assert torch_tensors.storage_id(view) == torch_tensors.storage_id(x)
    assert torch_tensors.storage_id(x.clone()) != torch_tensors.storage_id(x)
    assert torch_tensors.is_view(view) and not torch_tensors.is_view(x)
    assert getattr(view, torch_tensors.IS_VIEW_METHOD)()
    version, base, address = (getattr(view, name) for name in torch_tensors.TENSOR_BOOKKEEPING)
    assert version == 0 and base is x and type(address) is int


def test_an_unsafe_alias_shares_memory_and_gradient_but_holds_no_reference():
    leaf = torch.ones(2, requires_grad=True)
    alias, original = torch_tensors.unsafe_alias(x := leaf * 2), weakref.ref(x)
    assert alias.data_ptr() == x.data_ptr() and not torch_tensors.is_view(alias)
    del x
    assert original() is None
    assert torch.autograd.grad(alias.sum(), leaf)[0].tolist() == [2, 2]


def test_lazy_tensors_and_those_without_storage_are_known():
    z = torch.ones(2, dtype=torch.complex64)
    assert all(map(torch_tensors.is_lazy, [z.conj(), z.conj().imag, torch._efficientzerotensor(2)]))
    assert not torch_tensors.is_lazy(z)
    assert torch_tensors.has_storage(z) and not torch_tensors.has_storage(z.to_sparse())


def test_the_fast_allocation_skips_the_dispatcher():
    with Ops() as mode, torch.device("meta"):
        x = torch_tensors.empty_on_cpu((2, 3), (1, 2), torch.float64)
    assert (x.shape, x.stride(), x.dtype, x.is_cpu) == ((2, 3), (1, 2), torch.float64, True)
    assert mode.seen == []


def test_pytrees_flatten_and_unflatten():
    pytree, point = torch_pytree.pytree, collections.namedtuple("Point", "x y")
    leaves, spec = pytree.tree_flatten(tree := {"b": [1, None], "a": point(2, (3,))})
    assert leaves == [1, None, 2, 3] and spec.unflatten(leaves) == tree
    assert pytree.tree_leaves(tree, lambda x: type(x) is list) == [[1, None], 2, 3]
    assert pytree.tree_map_only(int, str, [1, 2.0]) == ["1", 2.0]
    assert dict in pytree.SUPPORTED_NODES


# Fake tensors


def test_fake_tensors_say_why_they_cannot_run_an_operator():
    with torch.library._scoped_library("probe", "FRAGMENT") as library:
        library.define("opaque(Tensor x) -> Tensor")
        library.impl("opaque", torch.clone, "CPU")
        with torch_fakes.FakeTensorMode():
            x = torch.ones(2)
            assert isinstance(x, torch_fakes.FakeTensor)
            for needs_values in (x.nonzero, x.sum().item):
                with pytest.raises(torch_fakes.DATA_DEPENDENT):
                    needs_values()
            with pytest.raises(torch_fakes.NO_FAKE_KERNEL):
                torch.ops.probe.opaque(x)
            assert torch_fakes.PARAMETER_MARK in vars(torch.nn.Parameter(x))


def test_fake_tensors_log_their_errors_unless_quiet(caplog, monkeypatch):
    logger = logging.getLogger(torch_fakes.FakeTensor.__module__)
    monkeypatch.setattr(logger, "handlers", [caplog.handler])

    def fail():
        with torch_fakes.FakeTensorMode(), pytest.raises(RuntimeError):
            torch.ones(2, 3) @ torch.ones(2, 3)

    with torch_fakes.quiet_fake_tensors():
        fail()
    assert not caplog.records
    fail()
    assert caplog.records


# Errors


def overwrite_a_saved_tensor():
    torch.ones(1, requires_grad=True).exp().add_(1).backward()


def read_fake_memory():
    with torch_fakes.FakeTensorMode():
        torch.ones(4).tensor_split(torch.arange(2) + 1)


def transform_under_hooks():
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        torch.func.grad(torch.sin)(torch.ones(()))


def test_each_error_is_told_from_the_others_by_its_text():
    x = torch.ones(2)
    causes = {
        torch_errors.is_modified_in_place: overwrite_a_saved_tensor,
        torch_errors.is_missing_kernel: lambda: torch.ops.aten._fused_dropout(x, 0.5),
        torch_errors.is_unsupported_dtype: lambda: x.long().softmax(0),
        torch_errors.is_scalar_overflow: lambda: x.half().fill_(1e9),
        torch_errors.is_not_broadcastable: lambda: x.sum_to_size(3),
        torch_errors.is_read_of_fake_memory: read_fake_memory,
        torch_errors.is_transform_under_hooks: transform_under_hooks,
    }
    for expected, cause in causes.items():
        with pytest.raises(RuntimeError) as raised:
            cause()
        assert [test for test in causes if test(raised.value)] == [expected], raised.value
    with pytest.raises(RuntimeError, match=torch_errors.MODIFIED_IN_PLACE):
        overwrite_a_saved_tensor()
