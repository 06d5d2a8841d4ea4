"""Python's rules for attributes and constructors, followed by hand.

Python would call a property, `__getattr__` or `__init__` as it is, and tell nobody where it looked.
Here each place that is looked in is reported, and each such method is rewritten like any callee.

    layer.scale      the classes of `layer` have no "scale", and nor has its `__dict__`,
                     so this is callee(Module.__getattr__)(layer, "scale")
"""

from __future__ import annotations

import contextlib
import dataclasses
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tritongrad import source
from tritongrad.frontend import value_kinds as kinds
from tritongrad.frontend.containers import EMPTY
from tritongrad.frontend.python_state import read, will_change
from tritongrad.frontend.reads import Reads
from tritongrad.frontend.staging import effects, unseen
from tritongrad.frontend.tracer import current
from tritongrad.frontend.value_kinds import is_a, is_data
from tritongrad.torch_internals import FakeTensor, FunctionMeta

_SLOT = types.MemberDescriptorType


def called(function: Any) -> Any:
    """What rewritten code would call in the place of `function`."""
    return tracer.callee(function) if (tracer := current()) else function


def lookup(cls: type, name: str, after: type | None = None) -> Any:
    """The member of `cls`, or of the first of its bases that has one, or EMPTY."""
    classes = cls.__mro__
    for base in classes[classes.index(after) + 1 :] if after else classes:
        if base is FunctionMeta and name == "__getattribute__":
            continue  # custom_function.py puts one there during capture, and no guard would find it
        member = vars(base).get(name, EMPTY)
        if kinds.can_change(base):
            read(Reads.class_member, base, name, member is not EMPTY)
        if member is not EMPTY:
            return member
    return EMPTY


def special(x: Any, name: str) -> Callable[..., Any] | None:
    """The special method of `x` that Python would call, ready to run, unless it is native."""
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
    """What a member of `cls` gives when it is read from `instance`, which may be None."""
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
    """A real tensor may have attributes of the user's, beside torch's."""
    return is_data(x) and (not is_a(x, Tensor) or is_a(x, FakeTensor) or hasattr(Tensor, name))


def _note_tensor_member(x: Any, name: str) -> None:
    """A program may patch the class of tensors, like any other."""
    if is_a(x, Tensor):
        read(Reads.class_member, Tensor, name, name in vars(Tensor))


def _referent(x: Any) -> Any:
    return (effects.native_state(x) or [x])[0] if is_a(x, weakref.ProxyTypes) else x


def class_attribute(x: Any) -> Any:
    """`x.__class__`. That of a placeholder is the class of what it stands for."""
    return called(type)(x) if is_data(x) else get(x, "__class__")


def get(x: Any, name: str) -> Any:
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
        read(Reads.member, x, members, name)
        if name in members:
            return members[name]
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
        return (value := descriptor.__get__(x, type(x)))
    finally:
        if name == "__dict__" and type(value) is dict:
            read(Reads.namespace, x, value)
        elif is_a(x, kinds.BUFFERS) and not kinds.is_value(value):  # such as a view
            will_change(x)
        elif not is_a(x, tuple) and name != "__class__":
            read(Reads.field if type(descriptor) is _SLOT else Reads.computed_field, x, name, value)


def _native(cls: type, name: str) -> Any:
    found = (vars(base).get(name) for base in cls.__mro__)
    return next(x for x in found if type(x) is types.WrapperDescriptorType)


def put(x: Any, name: str, value: Any = EMPTY) -> None:
    """Assign to an attribute, or with no `value` delete it."""
    x, given = _referent(x), () if value is EMPTY else (value,)
    if _has_no_state(x, name):
        _refuse_uncarried(x, name, value)
        (setattr if given else delattr)(x, name, *given)
    elif custom := special(x, "__setattr__" if given else "__delattr__"):
        custom(name, *given)
    else:
        put_plainly(x, name, value)


def _refuse_uncarried(x: Any, name: str, value: Any) -> None:
    """No snapshot watches a traced tensor, so a body cannot carry or undo a change to one."""
    tracer = current()
    if not (tracer and tracer.staging.depth and tracer.is_traced(x)) or hasattr(Tensor, name):
        return
    if not tracer.is_made_here(x) and vars(x).get(name, EMPTY) is not value:
        cause = f"a loop or a branch sets `{name}` on a tensor from outside it"
        effects.refuse(cause, "Keep it in a variable of its own, beside the tensor.")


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
        effects.refuse_if_existing(x, name)
    elif is_a(x, type):
        read(Reads.class_member, x, name, True)
    elif (members := kinds.namespace_of(x)) is not None:
        read(Reads.member, x, members, name)
    will_change(x)
    _native(type(x), "__setattr__" if given else "__delattr__")(x, name, *given)


class _Attributes:
    """Stands for `x` in `x.name`. So Python still mangles the name, and keeps its order."""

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
    """Stands for `x` in `x.name = value`."""
    if is_data(x) and not is_a(x, Tensor):
        return x
    _set_target(proxy := _Attributes(), x)
    return proxy


def variable(names_it: types.FunctionType) -> None:
    """Report a read of the one global, or variable of a closure, that a lambda names."""
    if names_it.__closure__:
        read(Reads.variable, names_it.__closure__[0])
    else:
        read(Reads.global_variable, names_it.__globals__, names_it.__code__.co_names[0])


def tested(x: Any) -> Any:
    """Something that is true if `x` is."""
    if is_data(x):
        return x
    if method := special(x, "__bool__") or special(x, "__len__"):
        return method()
    if kinds.collection_class(x):
        read(Reads.emptiness, x)
    elif hasattr(type(x), "__bool__") or hasattr(type(x), "__len__"):
        unseen.reads(x)
    return x


def noted(x: Any) -> Any:
    """`x`, which Python is about to test."""
    tested(x)
    return x


def has_constructor(cls: type) -> bool:
    """Whether `construct` would see more of it than an ordinary call does."""
    if type(lookup(type(cls), "__call__")) is not types.WrapperDescriptorType:
        return False
    new, init = lookup(cls, "__new__"), lookup(cls, "__init__")
    methods = [x for x in (getattr(new, "__func__", new), init) if is_a(x, types.FunctionType)]
    return not issubclass(cls, Tensor) and any(
        not source.is_library(module := kinds.module_of(x)) or effects.is_seen_into(module)
        for x in methods
        if not hasattr(cls, "_fields") or x.__code__.co_filename != "<string>"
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


def is_generated_init(function: types.FunctionType) -> bool:
    """Whether it is one that `dataclass` wrote, which has no source."""
    code = function.__code__
    return code.co_qualname == "__create_fn__.<locals>.__init__" and code.co_filename[:1] == "<"


def initialize_dataclass(init: types.FunctionType, x: Any, /, *args: Any, **kwargs: Any) -> None:
    """Let `init` fill in a blank object, and then do to `x` what it did to that."""
    later: list[Any] = []

    class Blank:
        def __post_init__(self, *values: Any) -> None:
            later.append(values)

    blank, fields = Blank(), dataclasses.fields(x)
    has_factory = any(field.default_factory is not dataclasses.MISSING for field in fields)
    with unseen.watching(init) if has_factory else contextlib.nullcontext():
        init(blank, *args, **kwargs)
    for name, value in vars(blank).items():
        (put_plainly if x.__dataclass_params__.frozen else put)(x, name, value)
    for values in later:
        called(get(x, "__post_init__"))(*values)
