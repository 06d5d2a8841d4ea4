"""The calls that capture must intercept, but that neither a mode nor the dispatcher sees.

Both `autograd.Function.apply` and `torch.utils.checkpoint.checkpoint` are bound early by users, as
in `spike = Spike.apply`, so replacing them would not help. Instead we patch something that each
looks up on every call. A patch is in place only while some thread is inside its block, and it
passes every other thread's calls on unchanged.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch.utils.checkpoint
from torch.autograd.function import FunctionMeta

from tritongrad.compat.torch.torch_autograd import NODE_CLASS_ATTRIBUTE

_ABSENT = object()


class _Patch:
    """Keeps `owner.name` replaced for as long as any thread has a handler."""

    def __init__(self, owner: Any, name: str, replacement: Any) -> None:
        self._owner, self._name, self._replacement = owner, name, replacement
        self._original: Any = _ABSENT
        self._handlers: dict[int, list[Callable[..., Any]]] = {}  # by thread, innermost last
        self._lock = threading.Lock()

    def handler(self) -> Callable[..., Any] | None:
        """The calling thread's handler."""
        handlers = self._handlers.get(threading.get_ident())
        return handlers[-1] if handlers else None

    @contextlib.contextmanager
    def handled_by(self, handler: Callable[..., Any]) -> Iterator[None]:
        thread = threading.get_ident()
        with self._lock:
            if not self._handlers:
                self._original = vars(self._owner).get(self._name, _ABSENT)
                setattr(self._owner, self._name, self._replacement)
            self._handlers.setdefault(thread, []).append(handler)
        try:
            yield
        finally:
            with self._lock:
                self._handlers[thread].pop()
                if not self._handlers[thread]:
                    del self._handlers[thread]
                if not self._handlers and self._original is _ABSENT:
                    delattr(self._owner, self._name)
                elif not self._handlers:
                    setattr(self._owner, self._name, self._original)


# autograd.Function


class _Applying(threading.local):
    call: tuple[type, bool] | None = None  # the class whose `apply` has begun, and grad mode then


def _look_up(cls: Any, name: str) -> Any:
    """`cls.name`, for any `autograd.Function`.

    The native `apply` first looks up the class of the node, while grad mode is still the caller's.
    Then it turns grad mode off, and looks up `forward`.
    """
    found = type.__getattribute__(cls, name)
    if handler := _apply.handler():
        if name == NODE_CLASS_ATTRIBUTE:
            _applying.call = cls, torch.is_grad_enabled()
        elif name == "forward" and _applying.call and _applying.call[0] is cls:
            (_, is_grad_enabled), _applying.call = _applying.call, None
            return handler(cls, is_grad_enabled) or found
    return found


_applying = _Applying()
_apply = _Patch(FunctionMeta, "__getattribute__", _look_up)


@contextlib.contextmanager
def apply_diverted(handler: Callable[[Any, bool], Callable[..., Any] | None]) -> Iterator[None]:
    """On this thread, let `handler` choose what each `Function.apply` runs in place of `forward`.

    `handler` gets the class and the caller's grad mode. If it returns None, `forward` runs.
    """
    with _apply.handled_by(handler):
        try:
            yield
        finally:
            _applying.call = None


def is_patched_member(cls: type, name: str) -> bool:
    """Whether `name` in the class `cls` is a patch of ours, which is gone after capture."""
    return cls is FunctionMeta and name == "__getattribute__"


# torch.utils.checkpoint

_CHECKPOINT = inspect.unwrap(torch.utils.checkpoint.checkpoint)
_CHECKPOINT_OPTIONS = inspect.getfullargspec(_CHECKPOINT).kwonlyargs
_checkpoint_outside_dynamo = torch.compiler.disable(_CHECKPOINT)


def _divert_checkpoint(*args: Any, **kwargs: Any) -> Any:
    if not (handler := _checkpoint.handler()):
        return _checkpoint_outside_dynamo(*args, **kwargs)
    passed_on = {name: value for name, value in kwargs.items() if name not in _CHECKPOINT_OPTIONS}
    result = handler(args[0], args[1:], passed_on) if args else NotImplemented
    return _CHECKPOINT(*args, **kwargs) if result is NotImplemented else result


# The public `checkpoint` is a wrapper, which calls whatever it finds cached under this name.
_checkpoint = _Patch(_CHECKPOINT, "__dynamo_disable", _divert_checkpoint)


def checkpoint_diverted(
    handler: Callable[[Any, Any, Any], Any],
) -> contextlib.AbstractContextManager[None]:
    """On this thread, give each `checkpoint` call to `handler(function, args, kwargs)`.

    If `handler` returns NotImplemented, the call goes to torch.
    """
    return _checkpoint.handled_by(handler)


# Imaginary GPUs

_imagine_gpus = torch._C._ensureCUDADeviceGuardSet


def _divert_imagining() -> None:
    (_gpus.handler() or _imagine_gpus)()


_gpus = _Patch(torch._C, "_ensureCUDADeviceGuardSet", _divert_imagining)


def no_imaginary_gpus() -> contextlib.AbstractContextManager[None]:
    """On this thread, keep a fake mode from registering eight GPUs on a machine that has none.

    They would stay for the life of the process. Autograd would start a thread for each, and then
    refuse to run in a forked child. Whoever made a fake CUDA tensor has registered them already.
    """
    return _gpus.handled_by(lambda: None)
