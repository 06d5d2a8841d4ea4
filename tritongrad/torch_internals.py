"""Every private torch API that tritongrad relies on, in one place."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import sympy
import torch
import torch.utils.checkpoint
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.autograd.function import FunctionMeta
from torch.autograd.function import _SingleLevelFunction as FunctionBase
from torch.fx import _symbolic_trace
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.sym_node import SymNode
from torch.utils import _pytree as pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode_stack,
)
from torch.utils._sympy.printers import PythonPrinter

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "FunctionBase",
    "FunctionMeta",
    "HigherOrderOperator",
    "OpOverload",
    "TorchDispatchMode",
    "decomposition_table",
    "pytree",
]

F = TypeVar("F", bound=Callable[..., Any])

_CPU = torch.device("cpu")
_unsafe_view = torch.ops.aten._unsafe_view.default._op

DATA_DEPENDENT = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
is_known_true = symbolic_shapes.statically_known_true  # it adds no guard
UNDECIDABLE = symbolic_shapes.GuardOnDataDependentSymNode
NO_FAKE_KERNEL = (
    fake_tensor.UnsupportedOperatorException,
    fake_tensor.UnsupportedFakeTensorException,
)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Suspend every dispatch mode, ours and the caller's."""
    with _disable_current_modes():
        yield


@contextlib.contextmanager
def plain_calls() -> Iterator[None]:
    """Suspend `__torch_function__`, modes included."""
    with torch._C.DisableTorchFunction():
        yield


@contextlib.contextmanager
def without_autocast() -> Iterator[None]:
    with torch._C._DisableAutocast():
        yield


@contextlib.contextmanager
def without_vendor_libraries() -> Iterator[None]:
    """Switch oneDNN and cuDNN off. Importing torch's test utilities locks the public flags."""
    with contextlib.ExitStack() as stack:
        for library in ("mkldnn", "cudnn"):
            switch = getattr(torch._C, f"_set_{library}_enabled")
            stack.callback(switch, getattr(torch.backends, library).enabled)
            switch(False)
        yield


@contextlib.contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """Fake tensors log a traceback for each error that they then raise."""
    logger = logging.getLogger(fake_tensor.__name__)
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def schema(op: OpOverload) -> Any:
    return op._schema


@functools.cache
def composite_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """The implementation of `op`, if that only calls other ops."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    has_one = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    return functools.partial(op._op_dk, key) if has_one else None


NO_VERSION = -1
SET_GRAD_ENABLED = torch._C._set_grad_enabled
NODE_CLASS_ATTRIBUTE = "_backward_cls"


def custom_function_of(tensor: torch.Tensor) -> type | None:
    """The `autograd.Function` that made `tensor`, if one did."""
    return getattr(tensor.grad_fn, "_forward_cls", None)


def passes_gradient(fn: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    """Whether eager `fn` has a slope at zero. This works from inside a dispatch mode."""

    def probe() -> bool:
        x = torch.zeros((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(fn(x), x)[0])

    with ThreadPoolExecutor(1) as fresh_state:  # modes and dispatch keys belong to a thread
        return fresh_state.submit(probe).result()


def gradients_of_one_node(
    y: torch.Tensor, leaves: Sequence[torch.Tensor], seed: torch.Tensor
) -> list[torch.Tensor | None]:
    """`torch.autograd.grad`, for a `y` that one native operator made from the `leaves`.

    Autograd's engine would need a real GPU even for fake CUDA tensors, and would use a thread of
    its own.
    """
    node: Any = y.grad_fn
    edges = [edge for edge, _ in node.next_functions]
    if not callable(node) or not all(hasattr(edge, "variable") for edge in filter(None, edges)):
        raise RuntimeError(f"{node.name()} is not the only node, or is not a native one")
    found = node(*(seed if i == y.output_nr else None for i in range(len(node._input_metadata))))
    totals: dict[int, torch.Tensor] = {}
    for edge, gradient in zip(edges, found if isinstance(found, tuple) else [found], strict=True):
        if edge and gradient is not None:
            leaf = edge.variable
            gradient = gradient.sum_to_size(leaf.shape).to(leaf.dtype)
            totals[id(leaf)] = totals[id(leaf)] + gradient if id(leaf) in totals else gradient
    return [totals.get(id(leaf)) for leaf in leaves]


@contextlib.contextmanager
def diverted_on_cuda(op: OpOverload, handler: Callable[..., Any]) -> Iterator[None]:
    """Offer each call of a composite `op` on CUDA tensors to `handler`, which may decline it."""
    composite = composite_kernel(op)
    assert composite

    def divert(*args: Any, **kwargs: Any) -> Any:
        result = handler(*args, **kwargs)
        return composite(*args, **kwargs) if result is NotImplemented else result

    with torch.library._scoped_library(op.namespace, "IMPL") as library:
        library.impl(op, divert, "AutogradCUDA")
        yield


def cudnn_autocast_dtype(device: torch.device) -> torch.dtype:
    """What autocast makes of cuDNN's recurrent layers: in older versions of torch float16, whatever
    autocast's own dtype. Call it under a fake mode. Weights of float64 are left alone, and so the
    call does not need cuDNN itself."""
    x = torch.empty(1, 1, 1, dtype=torch.float32, device=device)
    weight = torch.empty(1, 1, dtype=torch.float64, device=device)
    one_relu_layer: Any = 0, 1, 0, 1, False, 0.0, False, False, [], None
    results = torch.ops.aten._cudnn_rnn(x, [weight] * 2, 2, weight, x, None, *one_relu_layer)
    return cast(torch.dtype, results[0].dtype)


def cudnn_takes_rnn(x: torch.Tensor) -> bool:
    """Whether eager would give a recurrent layer with this input to cuDNN."""
    if not torch.cudnn_is_acceptable(x):
        return False
    if x.dtype != torch.bfloat16:
        return True
    cudnn: Any = torch.backends.cudnn
    is_recent = torch.cuda.is_available() and torch.cuda.get_device_capability(x.device) >= (8, 0)
    return is_recent and cudnn.version() >= 91300


def outside_dynamo(fn: F) -> F:
    """Under `torch.compile`, `fn` is a graph break, and nothing that it calls is traced."""
    return cast(F, torch.compiler.disable(fn))


def unless_exporting(call: F) -> F:
    """`outside_dynamo` for a wrapper's `__call__`. A strict export traces what that wraps."""
    opaque, result = outside_dynamo(call), outside_dynamo(call)

    def traced(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_exporting():
            return self.__wrapped__(*args, **kwargs)
        return opaque(self, *args, **kwargs)

    vars(result)["_torchdynamo_inline"] = traced
    return result


@contextlib.contextmanager
def own_autograd(pack: Callable[[torch.Tensor], Any]) -> Iterator[None]:
    """Keep the caller's saved-tensor hooks, anomaly checks and tangents away from fake tensors."""
    with contextlib.ExitStack() as stack:
        autograd: Any = torch._C._autograd
        if autograd._saved_tensors_hooks_is_enabled():  # else there are none
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))
        stack.enter_context(torch.autograd.forward_ad._set_fwd_grad_enabled(False))
        yield


def storage_users(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def version(tensor: torch.Tensor | int) -> int:
    """Integers and inference tensors have none, and give `NO_VERSION`."""
    try:
        return tensor._version  # type: ignore[union-attr]
    except (AttributeError, RuntimeError):
        return NO_VERSION


def twin(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory and gradient. Unlike a view, it holds no reference to `tensor`.

    Gradients must be on.
    """
    same: torch.Tensor = _unsafe_view(tensor, tensor.shape)
    return same


def backward_pass() -> int:
    """A number for the call of backward that this thread is serving, or -1 if there is none."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], Any]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_backward_work(tensor: torch.Tensor) -> bool:
    """Whether backward would do anything on reaching `tensor`, even with no gradient for it."""
    return not tensor.is_leaf or bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return tensor.retains_grad or bool(tensor._backward_hooks)


def native_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, without the microseconds that it spends on looking for `torch.func`.

    Its nodes are also made to call its `backward` directly.
    """
    function._backward_cls.apply = function.backward
    apply: Callable[..., Any] = vars(torch._C._FunctionBase)["apply"].__get__(None, function)
    if inspect.isbuiltin(function.apply):
        return apply
    # Older versions of torch do this step in Python. Without it, such an input gets no gradient.
    return lambda *args: apply(
        *[unwrapped_if_dead(x) if isinstance(x, torch.Tensor) else x for x in args]
    )


has_storage = torch._C._has_storage
is_view = torch.Tensor._is_view
# Given sizes, strides and a dtype. It does without the dispatcher, unlike `torch.empty`.
empty_on_cpu: Callable[..., torch.Tensor] = vars(torch._C._dynamo.guards)["_empty_strided_cpu"]
backward_retains_graph = torch._C._autograd._get_current_graph_task_keep_graph
under_functorch = torch._C._are_functorch_transforms_active
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_deterministic = torch._C._get_deterministic_algorithms
unwrapped_if_dead = torch._C._functorch.unwrap_if_dead  # for one that has outlived its transform
is_legacy_batched = torch._C._functorch.is_legacy_batchedtensor
is_jit_tracing = torch._C._is_tracing
is_fx_tracing = _symbolic_trace.is_fx_symbolic_tracing
dispatch_mode_count = torch._C._len_torch_dispatch_stack
function_mode_count = torch._C._len_torch_function_stack


def legacy_batch(tensor: torch.Tensor) -> tuple[int, int] | None:
    """The level and size of the innermost batch that `is_grads_batched=True` has hidden in it."""
    found, level = None, 0
    while is_legacy_batched(tensor):
        tensor = without_legacy_batch(tensor, level := level + 1, 1)
        found = level, len(tensor)
    return found


def without_legacy_batch(tensor: torch.Tensor, level: int, size: int) -> torch.Tensor:
    """The batch becomes the first axis. A tensor that lacks it is repeated `size` times."""
    return torch._remove_batch_dim(tensor, level, size, 0)


def with_legacy_batch(tensor: torch.Tensor, level: int) -> torch.Tensor:
    return torch._add_batch_dim(tensor, 0, level)


def dispatch_modes_need_every_op() -> bool:
    """A mode can do without, by `ignore_compile_internals`.

    Those of selective checkpointing say so, but would keep buffers that kernels write to later.
    """
    return any(
        mode.is_infra_mode()
        or not mode.ignore_compile_internals()
        or type(mode).__module__ == torch.utils.checkpoint.__name__
        for mode in _get_current_dispatch_mode_stack()
    )


def has_function_modes() -> bool:
    """Other than that of `with torch.device(...)`."""
    modes = torch.overrides._get_current_function_mode_stack()
    is_enabled = torch._C._is_torch_function_mode_enabled()
    return is_enabled and any(type(mode) is not DeviceContext for mode in modes)


def is_functionalizing() -> bool:
    """Whether `torch.func.functionalize` is among the transforms in effect."""
    functorch = torch._C._functorch
    kinds = (interpreter.key() for interpreter in functorch.get_interpreter_stack() or ())
    return functorch.TransformType.Functionalize in kinds


def under_transform() -> bool:
    """Whether a `torch.func` transform or forward-mode autograd is in effect."""
    return under_functorch() or torch.autograd.forward_ad._current_level >= 0


@contextlib.contextmanager
def without_functorch() -> Iterator[None]:
    with temporarily_clear_interpreter_stack():
        yield


@contextlib.contextmanager
def checkpoint_diverted(handler: Callable[[Any, Any, Any], Any]) -> Iterator[None]:
    """Offer each `checkpoint` call to `handler(function, args, kwargs)`, which may decline it.

    Users import `checkpoint` by name, so this replaces what its wrapper looks up on each call.
    """
    inner = inspect.unwrap(torch.utils.checkpoint.checkpoint)
    options = inspect.getfullargspec(inner).kwonlyargs

    def divert(*args: Any, **kwargs: Any) -> Any:
        passed_on = {name: value for name, value in kwargs.items() if name not in options}
        result = handler(args[0], args[1:], passed_on) if args else NotImplemented
        return inner(*args, **kwargs) if result is NotImplemented else result

    before = vars(inner).get("__dynamo_disable")
    vars(inner)["__dynamo_disable"] = divert
    try:
        yield
    finally:
        vars(inner)["__dynamo_disable"] = before


def global_module_hooks() -> list[dict[int, Callable[..., Any]]]:
    module = torch.nn.modules.module
    return [
        module._global_forward_hooks,
        module._global_forward_pre_hooks,
        module._global_backward_hooks,
        module._global_backward_pre_hooks,
    ]


# The parts of an nn.Module's private state that decide what a call does.
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
REPLICATE_METHOD = "_replicate_for_data_parallel"
TENSOR_BOOKKEEPING = ("_version", "_base", "_cdata")
IS_VIEW_METHOD = "_is_view"


# The objects of these modules are operators and their like, and have no state that a call reads.
OPERATOR_MODULES = "torch._ops", "torch._VF", "torch._C", "torch._library", "torch.utils._pytree"
# These are constant during capture, or are among the `Settings` that every guard compares.
NEED_NO_GUARD = {
    *("_get_tracing_state", "is_scripting", "is_tracing", "is_compiling", "is_dynamo_compiling"),
    *("is_grad_enabled", "is_inference_mode_enabled", "is_autocast_enabled", "get_default_dtype"),
}


def awaits_first_call(module: Any) -> bool:
    """Whether `module` is a lazy one, which its first call will initialise."""
    return "_initialize_hook" in vars(module)


# Shortcuts in torch's layers that read a tensor on the host, and what always takes the long way.
WITHOUT_SHORTCUTS: dict[Any, Callable[..., Any]] = {
    torch.nn.modules.transformer._detect_is_causal_mask: (
        lambda mask, is_causal=None, size=None: is_causal is True
    )
}


CHECKS: dict[Any, type[Exception]] = {  # each takes a condition and a message
    torch._check: RuntimeError,
    torch._check_index: IndexError,
    torch._check_value: ValueError,
    torch._check_type: TypeError,
    torch._check_not_implemented: NotImplementedError,
}
check_tensor_all: Callable[..., None] = torch._check_tensor_all
assert_true: Callable[..., None] = torch._assert


def default_device() -> torch.device:
    """`torch.get_default_device` takes microseconds, and makes a tensor that capture would see."""
    if not function_mode_count():
        return _CPU
    modes = torch.overrides._get_current_function_mode_stack()
    device = next((x.device for x in reversed(modes) if type(x) is DeviceContext), _CPU)
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return device


def allows_tf32() -> bool:
    """Unlike `get_float32_matmul_precision`, this works whichever of torch's APIs set it."""
    return bool(torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32")


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether the tensor's values are not simply those in its memory."""
    return tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor()


def shape_environment() -> Any:
    """Where torch keeps symbolic sizes, and the guards that its comparisons of them add."""
    return symbolic_shapes.ShapeEnv(
        allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False, duck_shape=False
    )


def symbolic_kernels(enabled: bool) -> contextlib.AbstractContextManager[Any]:
    """Use Python's rules for shapes, where the native ones would make each size a constant."""
    return enable_python_dispatcher() if enabled else contextlib.nullcontext()


def data_dependent_symbols(expression: Any) -> Any:
    return symbolic_shapes.free_unbacked_symbols(expression)


def data_dependent_int(env: Any, least: int) -> torch.SymInt:
    with env.ignore_fresh_unbacked_symbols():
        size: torch.SymInt = env.create_unbacked_symint()
    symbolic_shapes.constrain_range(size, min=least)
    return size


def symbolic_int(env: Any, expression: Any) -> Any:
    hint = None if data_dependent_symbols(expression) else int(expression.xreplace(_hints(env)))
    return torch.SymInt(SymNode(expression, env, int, hint))


def _hints(env: Any) -> Any:
    return env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val


def input_size(env: Any, value: int, name: str) -> Any:
    symbol = env.create_symbol(value, ConstantSource(name), symbolic_shapes.DimDynamic.DYNAMIC)
    return env.create_symintnode(symbol, hint=value)


def size_hint(env: Any, name: str) -> int:
    return next(int(value) for symbol, value in _hints(env).items() if str(symbol) == name)


def size_guards(env: Any) -> list[Any]:
    """All that torch has assumed of the inputs' sizes, as sympy expressions."""
    guards = [sympy.Eq(*pair, evaluate=False) for pair in env.replacements.items()]
    for symbol in _hints(env):
        bounds = env.var_to_range[symbol]
        guards += [sympy.Ge(symbol, bounds.lower, evaluate=False)] * bounds.lower.is_Integer
        guards += [sympy.Le(symbol, bounds.upper, evaluate=False)] * bounds.upper.is_Integer
    return [*guards, *(guard.expr for guard in env.guards)]


def spell_size(size: Any) -> str:
    """A symbolic number or a guard as Python, which may call the `SIZE_FUNCTIONS`."""
    expression = size.node.expr if hasattr(size, "node") else size
    return str(PythonPrinter().doprint(sympy.sympify(expression)))


SIZE_FUNCTIONS: dict[str, Any] = symbolic_shapes.SYMPY_INTERP
