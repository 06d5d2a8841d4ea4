"""The torch function mode of capture, and the context in which torch calls are recorded.

Most ops are recorded lower down, at the dispatcher (aten/dispatch.py). This mode handles what never
gets there, or would get there too late: it swaps real tensors for fakes, applies indices that are
known only at run time, and refuses autograd's own API.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tritongrad.compat.torch import (
    torch_autograd,
    torch_errors,
    torch_fakes,
    torch_modes,
    torch_operators,
    torch_patches,
    torch_symbols,
    torch_transforms,
)
from tritongrad.errors import CaptureError
from tritongrad.frontend.aten import empty_operands
from tritongrad.frontend.aten.dispatch import DispatchCapture, reads_values
from tritongrad.frontend.custom_gradients import custom_function
from tritongrad.frontend.events import shown_values
from tritongrad.frontend.inner_gradients import accumulation, autograd_calls, leaves
from tritongrad.frontend.intercept import (
    dynamic_indexing,
    host_arguments,
    number_formulas,
    phi_queries,
    squeezes,
    tensor_facts,
    torchscript,
)
from tritongrad.frontend.intercept.overrides import OVERRIDES
from tritongrad.frontend.python import hooks
from tritongrad.frontend.python.histories import growing_tensors
from tritongrad.frontend.python.values import iterables
from tritongrad.frontend.regions import branches
from tritongrad.frontend.scalars import sizes_as_ints
from tritongrad.frontend.trace import caught_errors
from tritongrad.frontend.trace.sizes import depends_on_data
from tritongrad.frontend.trace.tracer import Tracer, active, current
from tritongrad.ir import Location, extern

_TENSOR: Any = Tensor
_READS_VALUES = {
    Tensor.tolist: ".tolist()",
    Tensor.numpy: ".numpy()",
    Tensor.__array__: "converting to NumPy",
    Tensor.__repr__: "printing",
    Tensor.__format__: "formatting",
    Tensor.data_ptr: ".data_ptr()",
    Tensor.untyped_storage: ".untyped_storage()",
    Tensor.storage: ".storage()",
    Tensor.__reduce_ex__: "pickling or `copy.copy`",
}
_AUTOGRAD_API = {
    Tensor.register_hook: "a gradient hook",
    Tensor.retain_grad: ".retain_grad()",
    _TENSOR.grad_fn.__get__: "reading .grad_fn",
}
_AUTOGRAD_CALLS: dict[Any, Callable[..., Any]] = {
    torch.autograd.grad: autograd_calls.grad,
    torch.autograd.backward: accumulation.backward,
    Tensor.backward: accumulation.backward,
    _TENSOR.grad.__get__: accumulation.get_grad,
    _TENSOR.grad.__set__: accumulation.set_grad,
}
# These change a tensor's history in place.
_HISTORY_SETTERS: dict[Any, Callable[..., None]] = {
    Tensor.requires_grad_: leaves.set_requires_grad,
    _TENSOR.requires_grad.__set__: leaves.set_requires_grad,
    Tensor.detach_: leaves.detach,
    torch.detach_: leaves.detach,
    _TENSOR.data.__set__: leaves.set_data,
}


@contextlib.contextmanager
def recording(tracer: Tracer) -> Iterator[None]:
    """Record every torch call that this thread makes."""
    tracer.hooks, tracer.callee = hooks, hooks.callee
    with contextlib.ExitStack() as stack:
        stack.enter_context(caught_errors.raising_fatal_errors(tracer))
        # Autocast's cache would carry a cast out of the branch that made it.
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        stack.enter_context(torch_autograd.own_autograd(pack=_pack))
        stack.enter_context(torch_fakes.quiet_fake_tensors())
        stack.enter_context(custom_function.intercepted())
        stack.enter_context(torch_patches.checkpoint_diverted(_checkpoint))
        stack.enter_context(torchscript.unoptimized(tracer))
        stack.enter_context(tracer.activate())
        stack.enter_context(DispatchCapture(tracer))
        stack.enter_context(_FunctionCapture(tracer))
        yield


def _pack(tensor: Tensor) -> None:
    """The saved-tensor hook. Autograd keeps a reference to it, so it must not hold the tracer."""
    if (tracer := current()) and tracer.is_recording and tracer.is_visible(tensor):
        with torch_modes.without_overrides():
            tracer.saved.note_saved(tensor, tracer.alias(tensor))


def _checkpoint(function: Any, args: Any, kwargs: Any) -> Any:
    """Capture `torch.utils.checkpoint` as `recompute`, on the capturing thread only."""
    tracer = current()
    if tracer is None:
        return NotImplemented
    with tracer.at_user_line():
        return branches.recompute(tracer, function, args, kwargs)


class _FunctionCapture(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if self.tracer.selections.sizes and func in squeezes.SQUEEZES:
                squeezes.note_squeeze(*args, **kwargs or {})
            result = self.record(func, args, kwargs)
            if self.tracer.selections.squeezed:
                with self.tracer.at_user_line():
                    squeezes.note_call(self.tracer, func, args, kwargs or {}, result)
            return result
        except BaseException as error:
            caught_errors.note_fatal_error(self.tracer, error)
            raise

    def record(self, func: Any, args: Any, kwargs: Any) -> Any:
        with self.tracer.at_user_line():
            if func is Tensor.tolist and empty_operands.is_empty(args[0]):
                return empty_operands.listed(args[0])
            if func in (Tensor.tolist, Tensor.numpy) and shown_values.is_possible():
                refusal = reads_values(_READS_VALUES[func])
                return shown_values.later(refusal, functools.partial(func, **kwargs or {}), *args)
            _refuse_unsupported(func)
            if self.tracer.staging.loops:
                growing_tensors.note_cat(func, args, kwargs or {})
                if growing_tensors.is_given_one(func, args, kwargs):
                    with self:
                        return growing_tensors.intercept(func, args, kwargs or {})
            if args and tensor_facts.is_asked(func):
                fact = tensor_facts.answer(self.tracer, func, args[0])
                if fact is not NotImplemented:
                    return fact
            # Autograd must never see a real tensor here: it would write fake history into it.
            fake_args, fake_kwargs = self.tracer.fakes((args, kwargs or {}))
            self.tracer.torch_calls += 1
            self.tracer.host.end_any_trial()
            if (result := number_formulas.call(func, fake_args, fake_kwargs)) is not NotImplemented:
                return args[0] if args and result is fake_args[0] else result
            fake_args, fake_kwargs = host_arguments.settled(func, fake_args, fake_kwargs)
            override = OVERRIDES.get(func)
            if override and (result := override(*fake_args, **fake_kwargs)) is not NotImplemented:
                return result
            if func in (Tensor.__getitem__, Tensor.__setitem__):
                fake_args = (*dynamic_indexing.apply(*fake_args[:2]), *fake_args[2:])
            if replacement := _AUTOGRAD_CALLS.get(func):
                return replacement(self.tracer, *fake_args, **fake_kwargs)
            if setter := _HISTORY_SETTERS.get(func):
                setter(self.tracer, *fake_args, **fake_kwargs)
                return args[0]
            try:
                result = self.call_on_any_sizes(func, fake_args, fake_kwargs)
            except CaptureError as error:
                error.args = (f"{error}\nThis was inside `{getattr(func, '__name__', func)}`.",)
                raise
            except torch_symbols.UNDECIDABLE:
                name = getattr(func, "__name__", func)
                raise depends_on_data(f"what torch does in `{name}`") from None
            except RuntimeError as error:
                if torch_errors.is_read_of_fake_memory(error):
                    raise reads_values(getattr(func, "__name__", "this call")) from None
                raise
            if func in iterables.SPLITS and args:
                iterables.note_pieces(func, result, *fake_args, **fake_kwargs)
            if fake_kwargs.get("requires_grad"):
                leaves.note_leaf(self.tracer, result)
        is_self = args and isinstance(args[0], Tensor) and result is fake_args[0]
        if is_self and func is not Tensor.__getitem__:
            return args[0]
        return sizes_as_ints.disguised(result)

    def call_on_any_sizes(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Where torch's native code needs a selection's size, its Python version may not."""
        if not self.tracer.selections.sizes:
            return self.call(func, args, kwargs)
        tensors = extern.tensors([*args, *kwargs.values()])
        before = {storage: storage.value for storage in map(self.tracer.storage, tensors)}
        try:
            return self.call(func, args, kwargs)
        except torch_symbols.UNDECIDABLE:
            if any(storage.value is not value for storage, value in before.items()):
                raise  # it would write a second time
        with torch_symbols.symbolic_kernels(True):
            return self.call(func, args, kwargs)

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Call torch, and record which results need the tensors that it saves (saved_values.py)."""
        tracer, is_data = self.tracer, func == _TENSOR.data.__get__
        with tracer.saved.call(func, args, kwargs) as results:
            result = phi_queries.call(tracer, Tensor.detach if is_data else func, args, kwargs)
        made = args[:1] if result is None else result if isinstance(result, tuple) else [result]
        storages = [tracer.storage(x) for x in made if tracer.is_traced(x)]
        results += (storage.value for storage in storages)
        if is_data or (
            func is Tensor.detach and tracer.storage(args[0]) in tracer.saved.through_data
        ):
            tracer.saved.through_data.update(storages)
        return result


def unsupported_transform(location: Location | None = None) -> CaptureError:
    return CaptureError(
        "a compiled function cannot make dual tensors, or use a torch.func transform other than "
        "grad, grad_and_value, vjp and jvp",
        "Use one of those, or transform the compiled function from outside.",
        location,
    )


def _refuse_unsupported(func: Any) -> None:
    if func in _READS_VALUES:
        raise active().staging.note_unavoidable(reads_values(_READS_VALUES[func]))
    what = _AUTOGRAD_API.get(func)
    if (
        torch_transforms.under_functorch()
        or getattr(func, "__name__", "") == torch_transforms.MAKE_DUAL
    ):
        raise unsupported_transform()
    if what:
        error = CaptureError(f"{what} is not supported in a compiled function", "Do it outside.")
        raise active().staging.note_unavoidable(error)
    if isinstance(func, torch_operators.HigherOrderOperator):
        cause = f"torch's {func.name()} operator is compiled only through torch.compile"
        raise CaptureError(cause, "Use tritongrad.cond, while_loop or scan.")
