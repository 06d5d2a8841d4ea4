"""Python's rules for attributes and constructors, reimplemented.

Left to itself, Python would run a property, `__getattr__` or `__init__` without rewriting it, and
we would not know where it had looked. Here each lookup is reported to the guards, and each such
method is rewritten like any other callee.

    layer.scale      reports that neither the classes of `layer` nor its `__dict__` have "scale",
                     and calls callee(Module.__getattr__)(layer, "scale")
"""

from __future__ import annotations

import contextlib
import dataclasses
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongrad import source
from tritongrad.compat.cpython import python_library
from tritongrad.compat.torch import torch_patches
from tritongrad.compat.torch.torch_fakes import FakeTensor
from tritongrad.compat.torch.torch_nn import SUBMODULES
from tritongrad.frontend.python.objects import opaque_calls, side_effects
from tritongrad.frontend.python.values import choices
from tritongrad.frontend.python.values.choices import Choice
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.scalars.varying_numbers import passed_on
from tritongrad.frontend.state import value_kinds as kinds
from tritongrad.frontend.state.contents import EMPTY, cell_contents
from tritongrad.frontend.state.reads import Reads
from tritongrad.frontend.state.snapshot import read, will_change, will_load
from tritongrad.frontend.state.value_kinds import is_a, is_data
from tritongrad.frontend.trace.tracer import current

_SLOT = types.MemberDescriptorType


def called(function: Any) -> Any:
    """What rewritten code would call in the place of `function`."""
    return tracer.callee(function) if (tracer := current()) else function


def lookup(cls: type, name: str, after: type | None = None) -> Any:
    """Find `name` along the MRO of `cls`, or return EMPTY. With `after`, do as `super` does."""
    classes = cls.__mro__
    for base in classes[classes.index(after) + 1 :] if after else classes:
        if torch_patches.is_patched_member(base, name):
            continue  # it is there only during capture, so no guard would find it
        member = vars(base).get(name, EMPTY)
        if kinds.can_change(base):
            member = passed_on(member, Reads.class_member, base, name, member is not EMPTY)
        if member is not EMPTY:
            return member
    return EMPTY


def special(x: Any, name: str) -> Callable[..., Any] | None:
    """The special method `name` of `x`, bound and rewritten. None if it is missing or native."""
    if is_data(x) or not kinds.can_change(type(x)):
        return None
    member = lookup(type(x), name)
    if member is EMPTY or member is None:
        return None
    # `__getattr__ = dict.get` borrows a native method for another purpose.
    if is_a(member, kinds.NATIVE_FUNCTIONS) and member.__name__ == name != "__getattr__":
        return None
    return called(bind(member, x, type(x)))  # type: ignore[no-any-return]


def bind(member: Any, instance: Any, cls: type) -> Any:
    """Apply the descriptor protocol to a member of `cls`. `instance` may be None."""
    if not hasattr(kind := type(member), "__get__"):
        return member
    if get := special(member, "__get__"):
        return get(instance, cls)
    if is_a(member, property) and instance is not None and member.fget:
        return called(member.fget)(instance)
    return kind.__get__(member, instance, cls)


def _is_data_descriptor(member: Any) -> bool:
    return hasattr(type(member), "__set__") or hasattr(type(member), "__delete__")


def _has_no_state(x: Any, name: str) -> bool:
    """Whether reading `x.name` needs no guard. A real tensor may have attributes of the user's."""
    return is_data(x) and (not is_a(x, Tensor) or is_a(x, FakeTensor) or hasattr(Tensor, name))


def _note_tensor_member(x: Any, name: str) -> None:
    """Guard a member of `torch.Tensor`, since a program may patch that class like any other."""
    if is_a(x, Tensor):
        read(Reads.class_member, Tensor, name, name in vars(Tensor))


def _referent(x: Any) -> Any:
    return (side_effects.native_state(x) or [x])[0] if is_a(x, weakref.ProxyTypes) else x


def class_attribute(x: Any) -> Any:
    """`x.__class__`. For a placeholder, this is the class of the eager value."""
    return called(type)(x) if is_data(x) else get(x, "__class__")


def get(x: Any, name: str) -> Any:
    """`getattr(x, name)`."""
    if type(x) is Choice:
        return choices.distribute(get, x, name)
    if _has_no_state(x, name):
        _note_tensor_member(x, name)
        return getattr(x, name)
    x = _referent(x)
    try:
        custom = special(x, "__getattribute__")
        return custom(name) if custom else get_plainly(x, name)
    except AttributeError:
        if not (fallback := special(x, "__getattr__")):
            raise
    return fallback(name)


def get_plainly(x: Any, name: str) -> Any:
    """`object.__getattribute__`, or that of a class, a module or `super()`."""
    cls = type(x)
    if cls is super:
        return _get_inherited(x, name)
    member = lookup(cls, name)
    if _is_data_descriptor(member) and hasattr(type(member), "__get__"):
        is_native = not is_a(member, property) and not kinds.can_change(type(member))
        return _get_field(x, name, member) if is_native else bind(member, x, cls)
    if is_a(x, type):
        if (own := lookup(x, name)) is not EMPTY:
            return bind(own, None, x)
    elif (members := kinds.namespace_of(x)) is not None:
        will_load(members, name)
        own = passed_on(members.get(name, EMPTY), Reads.member, x, members, name)
        if own is not EMPTY:
            return own
    if member is not EMPTY:
        return bind(member, x, cls)
    value = _native(cls, "__getattribute__")(x, name)  # such as a method's, from its function
    read(Reads.computed_field, x, name, value)
    return value


def _get_inherited(parent: Any, name: str) -> Any:
    x, cls = parent.__self__, parent.__self_class__
    member = EMPTY if name == "__class__" else lookup(cls, name, after=parent.__thisclass__)
    return getattr(parent, name) if member is EMPTY else bind(member, None if x is cls else x, cls)


def _get_field(x: Any, name: str, descriptor: Any) -> Any:
    value = EMPTY
    try:
        value = descriptor.__get__(x, type(x))
    finally:
        if name == "__dict__" and type(value) is dict:
            read(Reads.namespace, x, value)
        elif is_a(x, kinds.BUFFERS) and not kinds.is_value(value):  # such as a view
            will_change(x)
        elif not is_a(x, tuple) and name != "__class__":
            note = Reads.field if type(descriptor) is _SLOT else Reads.computed_field
            value = passed_on(value, note, x, name, value)
    return value


def _native(cls: type, name: str) -> Any:
    found = (vars(base).get(name) for base in cls.__mro__)
    return next(x for x in found if type(x) is types.WrapperDescriptorType)


def put(x: Any, name: str, value: Any = EMPTY) -> None:
    """Assign to an attribute, or with no `value` delete it."""
    x, given = _referent(x), () if value is EMPTY else (value,)
    if type(x) is Choice:
        choices.distribute(put, x, name, value)
    elif type(value) is Choice and is_a(x, torch.nn.Module):
        _put_in_module(x, name, value)
    elif _has_no_state(x, name):
        _refuse_uncarried(x, name, value)
        (setattr if given else delattr)(x, name, *given)
    elif custom := special(x, "__setattr__" if given else "__delattr__"):
        custom(name, *given)
    else:
        put_plainly(x, name, value)


def _put_in_module(module: Any, name: str, value: Choice) -> None:
    """A module files an attribute by its class. A choice counts as a submodule if it may be one."""
    layers = [x for x in value.alternatives if is_a(x, torch.nn.Module)]
    assign = called(bind(lookup(type(module), "__setattr__"), module, type(module)))
    assign(name, layers[0] if layers else value)
    if layers:
        will_change(submodules := get(module, SUBMODULES))
        submodules[name] = value


def _refuse_uncarried(x: Any, name: str, value: Any) -> None:
    """Refuse to set an attribute of an outer tensor in a loop or branch.

    No snapshot watches a traced tensor, so the change could be neither carried nor undone.
    """
    tracer = current()
    if not (tracer and tracer.staging.depth and tracer.is_traced(x)) or hasattr(Tensor, name):
        return
    if not tracer.is_made_here(x) and vars(x).get(name, EMPTY) is not value:
        cause = f"a loop or a branch sets `{name}` on a tensor from outside it"
        side_effects.refuse(cause, "Keep it in a variable of its own, beside the tensor.")


def is_sure_to_change(value: Any) -> bool:
    """Whether an assignment of `value` is replayed whatever the old value was, and needs no carry
    that starts from it. Then a number such as `state.step` can go on varying."""
    tracer = current()
    return type(value) is SymbolicScalar and tracer is not None and not tracer.staging.depth


def put_plainly(x: Any, name: str, value: Any = EMPTY) -> None:
    given, member = () if value is EMPTY else (value,), lookup(type(x), name)
    if custom := _is_data_descriptor(member) and special(
        member, "__set__" if given else "__delete__"
    ):
        custom(x, *given)
        return
    if is_a(member, property) and (method := member.fset if given else member.fdel):
        called(method)(x, *given)
        return
    # An assignment that changes nothing is not replayed, so the old value counts as read.
    if type(member) is _SLOT:
        read(Reads.field, x, name, getattr(x, name, EMPTY))
    elif type(member) is types.GetSetDescriptorType:
        side_effects.refuse_if_existing(x, name)
    elif is_a(x, type):
        read(Reads.class_member, x, name, True)
    elif (members := kinds.namespace_of(x)) is not None and not is_sure_to_change(value):
        read(Reads.member, x, members, name)
    will_change(x, is_direct=True)
    _native(type(x), "__setattr__" if given else "__delattr__")(x, name, *given)


class _Attributes:
    """A proxy for `x` in `x.name`, so that name mangling and evaluation order stay Python's."""

    __slots__ = ("target",)

    def __getattribute__(self, name: str) -> Any:
        return get(_target(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        put(_target(self), name, value)

    def __delattr__(self, name: str) -> None:
        put(_target(self), name)


_target, _set_target = vars(_Attributes)["target"].__get__, vars(_Attributes)["target"].__set__


def attributes(x: Any, name: str) -> Any:
    _note_tensor_member(x, name)
    return x if is_a(x, FakeTensor) else assigned_to(x)


def assigned_to(x: Any) -> Any:
    """A proxy for `x` in `x.name = value`."""
    if is_data(x) and not is_a(x, (Tensor, Choice)):
        return x
    _set_target(proxy := _Attributes(), x)
    return proxy


def variable(reader: types.FunctionType) -> list[Any]:
    """Report a read of the one global or closure variable that the lambda `reader` names.

    Returns a list of what to use in the place of its value, if anything.
    """
    if reader.__closure__:
        value = cell_contents(cell := reader.__closure__[0])
        used = passed_on(value, Reads.variable, cell)
    else:
        members, name = reader.__globals__, reader.__code__.co_names[0]
        will_load(members, name)
        used = passed_on(value := members.get(name), Reads.global_variable, members, name)
    return [] if used is value else [used]


def tested(x: Any) -> Any:
    """Report a truth test of `x`, and return a value that has the same truth."""
    if is_data(x):
        return x
    if method := special(x, "__bool__") or special(x, "__len__"):
        return method()
    if kinds.collection_class(x):
        read(Reads.emptiness, x)
    elif hasattr(type(x), "__bool__") or hasattr(type(x), "__len__"):
        opaque_calls.reads(x)
    return x


def noted(x: Any) -> Any:
    """Report a truth test of `x`, and return `x` for Python to test."""
    tested(x)
    return x


def has_constructor(cls: type) -> bool:
    """Whether `cls` has a `__new__` or an `__init__` that `construct` could rewrite."""
    if type(lookup(type(cls), "__call__")) is not types.WrapperDescriptorType:
        return False
    new, init = lookup(cls, "__new__"), lookup(cls, "__init__")
    methods = [x for x in (getattr(new, "__func__", new), init) if is_a(x, types.FunctionType)]
    return not issubclass(cls, Tensor) and any(
        not source.is_library(module := kinds.module_of(x))
        or side_effects.is_rewritten_library(module)
        for x in methods
        if not python_library.is_namedtuple_new(cls, x)
    )


def construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`type.__call__`."""
    new, init = bind(lookup(cls, "__new__"), None, cls), lookup(cls, "__init__")
    if new is object.__new__ and init is not object.__init__:
        made = new(cls)
    else:
        made = called(new)(cls, *args, **kwargs)
    if is_a(made, cls) and (init := lookup(type(made), "__init__")) is not object.__init__:
        result = called(bind(init, made, type(made)))(*args, **kwargs)
        if result is not None:
            raise TypeError(f"__init__() should return None, not '{type(result).__name__}'")
    return made


def initialize_dataclass(init: types.FunctionType, x: Any, /, *args: Any, **kwargs: Any) -> None:
    """Run a dataclass's generated `__init__`, which has no source.

    It fills in a blank object, and its assignments are then repeated on `x` through `put`.
    """
    later: list[Any] = []

    class Blank:
        def __post_init__(self, *values: Any) -> None:
            later.append(values)

    blank, fields = Blank(), dataclasses.fields(x)
    has_factory = any(field.default_factory is not dataclasses.MISSING for field in fields)
    with opaque_calls.watching(init) if has_factory else contextlib.nullcontext():
        init(blank, *args, **kwargs)
    for name, value in vars(blank).items():
        (put_plainly if python_library.is_frozen_dataclass(x) else put)(x, name, value)
    for values in later:
        called(get(x, "__post_init__"))(*values)
