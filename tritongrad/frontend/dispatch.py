"""Turns each ATen call into IR: by a rule, by a decomposition, or else as an `extern`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad import torch_internals
from tritongrad.errors import CaptureError, InputError
from tritongrad.frontend import checks, handlers, preconditions, rehearsal, size_arithmetic
from tritongrad.frontend.global_state import TORCH_GENERATOR
from tritongrad.frontend.lowering import REPLACEMENTS, RULES, decomposition_for
from tritongrad.frontend.lowering.table import Rule, takes
from tritongrad.frontend.sizes import SYMBOLIC
from tritongrad.frontend.tracer import Tracer, type_of
from tritongrad.ir import Size, TensorType, Value, build, extern
from tritongrad.ir.dims import NotConstant
from tritongrad.ir.errors import TritongradError
from tritongrad.ir.types import PREDICATE
from tritongrad.torch_internals import (
    FakeTensor,
    OpOverload,
    TorchDispatchMode,
    pytree,
    schema,
    storage_id,
)

aten = torch.ops.aten

# Their schemas do not say that they write to their arguments.
_HIDDEN_WRITERS = ("batch_norm", "instance_norm", "rrelu_with_noise")
_IRREGULAR_IN_PLACE = {
    "normal_": "normal_functional",
    "__ilshift__": "__lshift__",
    "__irshift__": "__rshift__",
}


class _NoLowering(Exception):
    """A decomposition reached a prim with no rule. Those have no gradient, so cannot be externs."""


def reads_values(what: str) -> CaptureError:
    return CaptureError(
        f"{what} needs a tensor's values, which are not known while compiling",
        "Use tritongrad.cond, tritongrad.while_loop or torch.where, or do this outside.",
    )


class DispatchCapture(TorchDispatchMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tracer = tracer
        # Eager code would not make the calls of a decomposition, nor those of a pass.
        self.is_users_call = tracer.global_state is not None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, kwargs = self.tracer, kwargs or {}
        if not tracer.is_recording or func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        with tracer.at_user_line(), torch_internals.plain_calls():
            if func is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
                return self.literal(args[0])
            return self.dispatch(func, *tracer.fakes((args, kwargs)))

    def literal(self, real: Tensor) -> Tensor:
        """The result of `torch.tensor(...)`. It is made anew on each call, so it may be written."""
        tensor = torch.empty(real.shape, dtype=real.dtype, device=real.device)
        if real.numel() == 1 and not real.is_complex():
            with torch_internals.without_modes():
                number = real.item()
            self.tracer.bind(tensor, build.constant(number, type_of(real)))
        else:
            with torch_internals.without_modes():
                real = real.clone()  # it may lie in the memory of an array, which can change
            self.tracer.bind(tensor, self.tracer.read(real))
            self.tracer.literals.add(id(real))
        return tensor

    def dispatch(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        if func is aten._local_scalar_dense.default:
            if (number := self.tracer.read(args[0]).constant) is None:
                raise reads_values("a Python `if`, `while`, number or index from a tensor")
            with torch_internals.without_modes():
                return torch.tensor(number, dtype=args[0].dtype, device="cpu").item()
        if composite := REPLACEMENTS.get(str(func)) or torch_internals.composite_kernel(func):
            # These arrive whole under inference_mode, and from decompositions.
            with self.substituting() if str(func) in REPLACEMENTS else self:
                return composite(*args, **kwargs)
        if schema(func).is_mutable and not decomposition_for(func):
            return self.mutation(func, args, kwargs)
        result = self.run_fake(func, args, kwargs)
        if func is aten.detach.default:
            self.tracer.bind_detached(result, args[0])
            return result
        outputs = extern.tensors(result)
        if result is not None and not isinstance(result, Tensor) and not outputs:
            return result  # a fact about shapes or types
        if self.is_rejected(func, args, kwargs, result):
            values: Sequence[Value | None] = [None] * len(outputs)
        else:
            values = self.lower(func, args, kwargs, outputs)
        for tensor, value in zip(outputs, values, strict=False):
            value = value or build.zeros(type_of(tensor))
            assert value.type == type_of(tensor), f"{func}: {value.type} != {type_of(tensor)}"
            if args and isinstance(args[0], Tensor) and storage_id(args[0]) == storage_id(tensor):
                self.tracer.bind_view(tensor, args[0], value)
            else:
                self.tracer.bind(tensor, value)
        return result

    @contextlib.contextmanager
    def substituting(self) -> Iterator[None]:
        """Record the calls that stand in for one of the user's."""
        was, self.is_users_call = self.is_users_call, False
        try:
            with self:
                yield
        finally:
            self.is_users_call = was

    def is_rejected(self, func: OpOverload, args: Any, kwargs: Any, result: Any) -> bool:
        """If torch's kernel would raise, do so: now, or in a loop or branch if that is reached."""
        tracer, sizes = self.tracer, self.tracer.sizes
        if not self.is_users_call or not (_name(func) in RULES or decomposition_for(func)):
            return False
        if not (error := rehearsal.real_error(func, args, kwargs, result, sizes)):
            return False
        shapes = [n for x in extern.tensors([*args, *kwargs.values(), result]) for n in x.shape]
        pytree.tree_map_only(SYMBOLIC, _guarded, (args, kwargs, shapes))  # other sizes may do
        sizes.check()
        if tracer.scope is tracer.root or handlers.catcher(type(error)):
            raise error
        checks.require(build.constant(False, PREDICATE), type(error), str(error), frozenset())
        return True

    def run_fake(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        sizes = self.tracer.sizes
        try:
            with torch_internals.symbolic_kernels(sizes.has_symbols):
                result = func(*args, **kwargs)
            sizes.check()
            return result
        except torch_internals.DATA_DEPENDENT:
            raise reads_values(f"the result of {_name(func)}") from None
        except (*torch_internals.NO_FAKE_KERNEL, NotImplementedError) as error:
            real = self.is_users_call and rehearsal.real_error(func, args, kwargs, None, sizes)
            if real and str(real)[:30] == str(error)[:30]:  # both object to the arguments
                raise real from None
            cause = f"torch cannot tell the shape of {_name(func)} without running it"
            raise CaptureError(
                cause, "Register a fake kernel for it, or call it outside."
            ) from None
        except Exception as error:
            if isinstance(error, TritongradError | torch_internals.UNDECIDABLE):
                raise
            devices = {
                str(x.device): x for x in extern.tensors([*args, *kwargs.values()]) if x.ndim
            }
            if len(devices) > 1 and isinstance(error, RuntimeError):
                cause = f"{_name(func)} got tensors on both {' and '.join(devices)}"
                raise InputError(cause, "Move them to one device with .to().") from None
            real = self.is_users_call and rehearsal.real_error(func, args, kwargs, None, sizes)
            if self.is_users_call and func is aten.view.default and type(error) is ValueError:
                real = real or RuntimeError(str(error))  # a miniature's strides always fit
            if real and not isinstance(error, type(real)):
                raise real from None
            raise

    def lower(
        self, func: OpOverload, args: Any, kwargs: Any, outputs: list[Tensor]
    ) -> Sequence[Value | None]:
        if kwargs.get("generator") is not None:
            cause = "draws from an explicit torch.Generator cannot be compiled"
            raise CaptureError(cause, "Seed with torch.manual_seed, or pass the draws in.")
        is_random = _draws(func, args)
        state = is_random and not decomposition_for(func) and self.tracer.global_state
        if state and state.has_changed(TORCH_GENERATOR):
            cause = f"{_name(func)} draws from a generator that the function has seeded"
            raise CaptureError(cause, "Seed outside the function.")
        is_real = not any(x.is_complex() for x in extern.tensors([args, outputs]))
        values, keywords = pytree.tree_map_only(Tensor, self.tracer.read, (args, kwargs))
        values, keywords = pytree.tree_map_only(SYMBOLIC, self.symbolic, (values, keywords))
        name = _name(func)
        # A `_copy` op differs from its view only in memory, which rules know nothing of.
        rule = RULES.get(name) or (
            torch.Tag.view_copy in func.tags and RULES.get(name.removesuffix("_copy"))
        )
        if rule and (is_real or func in (aten.clone.default, aten.alias.default)):
            preconditions.check(name, outputs[0], values, keywords)
            results = self.apply_rule(rule, type_of(outputs[0]), values, keywords)
            if results is not NotImplemented:
                given = [x for x in pytree.tree_leaves(values) if isinstance(x, Value)]
                found = results if isinstance(results, list) else [results]
                return [build.identity(x) if x in given else x for x in found]
        if (is_real or func is aten.copy.default) and (
            results := self.decompose(func, args, kwargs, outputs)
        ):
            return list(results)
        if func.namespace == "prims":
            raise _NoLowering(name)
        if name.startswith("aten.as_strided") or (name.endswith(_HIDDEN_WRITERS) and outputs):
            raise CaptureError(f"{name} works on raw memory", "Use views such as slices, or clone.")
        seed = self.extern_seed() if is_random else None
        # An extern's numbers are constants.
        if any(isinstance(x, SYMBOLIC) for x in pytree.tree_leaves((args, kwargs))):
            constants = pytree.tree_map_only(SYMBOLIC, _guarded, (args, kwargs))
            self.tracer.sizes.check()
            values, keywords = pytree.tree_map_only(Tensor, self.tracer.read, constants)
        try:
            with build.block() as ops:
                results = extern.emit(str(func), values, keywords, [*map(type_of, outputs)], seed)
        except extern.ArgumentError as error:
            raise CaptureError(str(error), "Call it outside the function.") from None
        build.insert(*ops)
        checks.note_extern(*ops)
        return list(results)

    def symbolic(self, number: Any) -> Any:
        size_arithmetic.check(number)
        return self.tracer.sizes.argument(number)

    def extern_seed(self) -> Value:
        return self.tracer.random_bits()

    def apply_rule(self, rule: Rule, out: TensorType, values: Any, keywords: Any) -> Any:
        """A rule that does more with a symbolic size than add and multiply gets a constant."""
        try:
            with build.block() as ops:
                results = rule(out, *values, **keywords)
        except NotConstant:
            leaves = pytree.tree_leaves((values, keywords))
            shapes = [size for x in leaves if isinstance(x, Value) for size in x.shape]
            for sizes in ([x for x in leaves if isinstance(x, Size)], shapes):
                self.tracer.sizes.specialize(sizes, "an operator here needs its value")
            return NotImplemented  # the data decides it
        except TypeError:
            if takes(rule, values, keywords):
                raise
            return NotImplemented  # an overload with more arguments than the rule knows
        build.insert(*ops)
        return results

    def decompose(
        self, func: OpOverload, args: Any, kwargs: Any, outputs: list[Tensor]
    ) -> list[Value | None]:
        decomposition = decomposition_for(func)
        if decomposition is None:
            return []
        try:
            with self.substituting():
                results = decomposition(*args, **kwargs)
        except _NoLowering:
            return []
        if results is NotImplemented:
            return []
        # Side results that only torch's own backward reads may differ in type, or be left out.
        values = [self.tracer.read(x) for x in extern.tensors(results)]
        return [
            build.cast(value, tensor.dtype) if value.shape == type_of(tensor).shape else None
            for value, tensor in zip(values, outputs, strict=False)
        ]

    def mutation(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        tracer, functional = self.tracer, _functional_variant(func)
        outs = [arg.name for arg in schema(func).arguments if arg.is_out]
        targets = [kwargs[name] for name in outs] or [args[0]]
        changes_view = torch.Tag.inplace_view in func.tags
        if functional is None or not all(isinstance(x, Tensor) for x in targets):
            cause = f"{_name(func)} writes to its arguments, and has no out-of-place form"
            raise CaptureError(cause, "Call it outside the function.")
        if changes_view and (not functional.is_view or tracer.alias(args[0]).storage.is_input):
            cause = f"{_name(func)} changes a tensor's shape or storage in place"
            raise CaptureError(cause, "Use the out-of-place form.")
        if self.is_users_call and (torch.Tag.pointwise in func.tags or func is aten.copy_.default):
            for source in extern.tensors(args):
                preconditions.require_no_overlap(targets[0], source)
        # The dispatcher leaves out trailing defaults, which the other overload may not have.
        omitted = [arg for arg in schema(func).arguments[len(args) :] if not arg.kwarg_only]
        args = (*args, *(kwargs.pop(arg.name, arg.default_value) for arg in omitted))
        pure = self.dispatch(functional, args, {k: v for k, v in kwargs.items() if k not in outs})
        for target, result in zip(targets, extern.tensors(pure), strict=True):
            if changes_view:
                tracer.bind_view(target, result, tracer.alias(result).read())
            elif outs and target.shape != result.shape:
                cause = f"out= has shape {list(target.shape)}, but the result {list(result.shape)}"
                raise CaptureError(cause, "Use the result, or pass a tensor of its shape.")
            else:
                tracer.write(target, build.cast(tracer.read(result), target.dtype))
        return self.run_fake(func, args, kwargs)


def _draws(func: OpOverload, args: Sequence[Any]) -> bool:
    """Attention is tagged as random, but is not without dropout."""
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    given = zip(schema(func).arguments, args, strict=False)
    return not any(parameter.name == "dropout_p" and x == 0 for parameter, x in given)


def _guarded(x: Any) -> Any:
    return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(x)](x)


def _name(func: OpOverload) -> str:
    return f"{func.namespace}.{func.overloadpacket.__name__}"


@functools.cache
def _functional_variant(func: OpOverload) -> OpOverload | None:
    """The overload that takes the same inputs and returns what `func` writes."""

    def inputs(op: OpOverload) -> list[str]:
        return [str(arg.type) for arg in schema(op).arguments if not arg.is_out]

    name = func.overloadpacket.__name__
    name = _IRREGULAR_IN_PLACE.get(name, name.removesuffix("_"))
    packet = getattr(getattr(torch.ops, func.namespace), name, None)
    candidates = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    pure = (op for op in candidates if not schema(op).is_mutable and inputs(op) == inputs(func))
    return next(pure, None)
