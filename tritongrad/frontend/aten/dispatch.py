"""The dispatch mode that turns each ATen call into IR.

The call first runs on fake tensors, which gives the shapes, dtypes and strides of its results. Then
the first of these that applies gives their values:

    a rule             aten.relu(x)      select(x <= 0, 0, x)
    a decomposition    aten.silu(x)      simpler ATen calls, which come back here
    an extern          aten.linalg_eigh  an op that calls torch's kernel when the program runs

An in-place operator, such as `add_`, is its out-of-place variant followed by a write.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongrad.compat.torch import torch_fakes, torch_modes, torch_operators, torch_symbols
from tritongrad.compat.torch.torch_fakes import FakeTensor
from tritongrad.compat.torch.torch_modes import TorchDispatchMode
from tritongrad.compat.torch.torch_operators import OpOverload, schema
from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.compat.torch.torch_tensors import storage_id
from tritongrad.errors import CaptureError, InputError
from tritongrad.frontend.aten import argument_errors, empty_operands, preconditions, stand_in_sizes
from tritongrad.frontend.aten.guarded_tensors import guarded_value
from tritongrad.frontend.aten.rules import REPLACEMENTS, RULES, decomposition_for
from tritongrad.frontend.aten.rules.masks import BY_POSITIONS
from tritongrad.frontend.aten.rules.table import Rule, takes
from tritongrad.frontend.checks import emit, handlers, size_arithmetic
from tritongrad.frontend.selections import making, padding
from tritongrad.frontend.trace.sizes import SYMBOLIC
from tritongrad.frontend.trace.torch_settings import TORCH_GENERATOR
from tritongrad.frontend.trace.tracer import Tracer, type_of
from tritongrad.ir import Size, TensorType, Value, build, extern
from tritongrad.ir.dims import NotConstant
from tritongrad.ir.errors import TritongradError
from tritongrad.ir.types import PREDICATE

aten = torch.ops.aten

# Operators that write to their arguments although their schemas do not say so.
_HIDDEN_WRITERS = ("batch_norm", "instance_norm", "rrelu_with_noise")
# The out-of-place variants whose names are not just the in-place name without its underscore.
_IRREGULAR_IN_PLACE = {
    "normal_": "normal_functional",
    "__ilshift__": "__lshift__",
    "__irshift__": "__rshift__",
}


class _NoRule(Exception):
    """A decomposition reached a `prims` operator that has no rule.

    Torch has no gradients for those, so the original operator becomes the extern instead.
    """


def reads_values(what: str, remedy: str = "") -> CaptureError:
    """The refusal for `what`, which would read a tensor's values during capture."""
    return CaptureError(
        f"{what} needs a tensor's values, which are not known while compiling",
        remedy or "Use tritongrad.cond, tritongrad.while_loop or torch.where, or do this outside.",
    )


class DispatchCapture(TorchDispatchMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tracer = tracer
        # Whether eager code would make the current call too, and so raise its errors. It would not
        # make the calls inside a decomposition, nor those that a pass traces.
        self.is_users_call = tracer.global_state is not None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, kwargs = self.tracer, kwargs or {}
        if not tracer.is_recording or func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        with tracer.at_user_line(), torch_modes.without_overrides():
            if func is aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
                return self.literal(args[0])
            return self.dispatch(func, *tracer.fakes((args, kwargs)))

    def literal(self, real: Tensor) -> Tensor:
        """The result of `torch.tensor(...)`, as a constant or as a copy of a hidden input.

        Eager makes a new tensor on each call, so the program may write to it.
        """
        tensor = torch.empty(real.shape, dtype=real.dtype, device=real.device)
        if real.numel() == 1 and not real.is_complex():
            with torch_modes.without_modes():
                number = real.item()
            self.tracer.bind(tensor, build.constant(number, type_of(real)))
        else:
            with torch_modes.without_modes():
                real = real.clone()  # it may share memory with a NumPy array, which can change
            self.tracer.bind(tensor, self.tracer.read(real))
            self.tracer.literals.add(id(real))
        return tensor

    def dispatch(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        """Run one call on fake tensors, emit its IR, and bind its results."""
        if func is aten._local_scalar_dense.default:
            scalar = self.tracer.read(args[0])
            if (number := scalar.constant) is None and (number := guarded_value(scalar)) is None:
                if self.tracer.global_state and (size := making.size_of(scalar)) is not None:
                    return size
                raise reads_values(
                    "making a Python number, index or condition from a tensor",
                    "Torch needs this argument while compiling, so it cannot come from a tensor "
                    "that the call computes. Index with a tensor, or mask with torch.where.",
                )
            with torch_modes.without_modes():
                return torch.tensor(number, dtype=args[0].dtype, device="cpu").item()
        if composite := REPLACEMENTS.get(str(func)) or torch_operators.composite_kernel(func):
            # Torch usually expands a composite operator before it gets here, but not under
            # inference_mode, nor inside a decomposition.
            with self.substituting() if str(func) in REPLACEMENTS else self:
                return composite(*args, **kwargs)
        if (empty := empty_operands.result_of(func, args, kwargs)) is not None:
            for tensor in extern.tensors(empty):
                self.tracer.bind(tensor, build.zeros(type_of(tensor)))
            return empty
        # What a pass traces, such as an extern's gradient, would not be padded.
        if self.tracer.global_state and (by_positions := BY_POSITIONS.get(func)):
            with self.substituting():
                if (selected := by_positions(*args, **kwargs)) is not NotImplemented:
                    return selected
        if schema(func).is_mutable and not decomposition_for(func):
            return self.mutation(func, args, kwargs)
        result = self.run_fake(func, args, kwargs)
        if func is aten.detach.default:
            self.tracer.bind_detached(result, args[0])
            return result
        outputs = extern.tensors(result)
        if result is not None and not isinstance(result, Tensor) and not outputs:
            return result  # a query about shapes or dtypes, which needs no IR
        if self.raises_in_eager(func, args, kwargs, result):
            values: Sequence[Value | None] = [None] * len(outputs)
        else:
            values = self.translate(func, args, kwargs, outputs)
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
        """Capture the torch calls in the block, which replace one call of the user's."""
        was, self.is_users_call = self.is_users_call, False
        try:
            with self:
                yield
        finally:
            self.is_users_call = was

    def raises_in_eager(self, func: OpOverload, args: Any, kwargs: Any, result: Any) -> bool:
        """Whether torch's real kernel would raise for these arguments, whatever their data.

        At the top level, or under a handler, the error is raised now. Inside a loop or branch, a
        check is emitted that raises it if that point is reached.
        """
        tracer, sizes = self.tracer, self.tracer.sizes
        if not self.is_users_call or not (_name(func) in RULES or decomposition_for(func)):
            return False
        if not (error := argument_errors.real_error(func, args, kwargs, result, sizes)):
            return False
        shapes = [n for x in extern.tensors([*args, *kwargs.values(), result]) for n in x.shape]
        # Other sizes may not raise.
        pytree.tree_map_only(SYMBOLIC, _guard_on_value, (args, kwargs, shapes))
        sizes.check()
        if tracer.scope is tracer.root or handlers.catcher(type(error)):
            raise error
        emit.require(build.constant(False, PREDICATE), type(error), str(error), frozenset())
        return True

    def run_fake(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        """Run `func` on fake tensors. If that fails, raise what eager would, or else a refusal."""
        sizes = self.tracer.sizes
        try:
            with torch_symbols.symbolic_kernels(sizes.has_symbols):
                try:
                    result = func(*args, **kwargs)
                except torch_symbols.UNDECIDABLE:
                    if (result := stand_in_sizes.results(func, args, kwargs, sizes)) is None:
                        raise
            sizes.check()
            return result
        except torch_fakes.DATA_DEPENDENT:
            raise reads_values(f"the result of {_name(func)}") from None
        except (*torch_fakes.NO_FAKE_KERNEL, NotImplementedError) as error:
            real = self.is_users_call and argument_errors.real_error(
                func, args, kwargs, None, sizes
            )
            if real and str(real)[:30] == str(error)[:30]:  # both kernels reject the arguments
                raise real from None
            cause = f"torch cannot tell the shape of {_name(func)} without running it"
            raise CaptureError(
                cause, "Register a fake kernel for it, or call it outside."
            ) from None
        except Exception as error:
            if isinstance(error, TritongradError | torch_symbols.UNDECIDABLE):
                raise
            devices = {
                str(x.device): x for x in extern.tensors([*args, *kwargs.values()]) if x.ndim
            }
            if len(devices) > 1 and isinstance(error, RuntimeError):
                cause = f"{_name(func)} got tensors on both {' and '.join(devices)}"
                raise InputError(cause, "Move them to one device with .to().") from None
            real = self.is_users_call and argument_errors.real_error(
                func, args, kwargs, None, sizes
            )
            if self.is_users_call and func is aten.view.default and type(error) is ValueError:
                # The real kernel was tried on contiguous tensors, which can always be viewed.
                real = real or RuntimeError(str(error))
            if real and not isinstance(error, type(real)):
                raise real from None
            raise

    def translate(
        self, func: OpOverload, args: Any, kwargs: Any, outputs: list[Tensor]
    ) -> Sequence[Value | None]:
        """The IR values for `outputs`, from a rule, a decomposition or an extern.

        None stands for a side result that nothing reads.
        """
        if kwargs.get("generator") is not None:
            cause = "draws from an explicit torch.Generator cannot be compiled"
            raise CaptureError(
                cause, "Seed with torch.manual_seed before the call, or pass the numbers in."
            )
        is_random = _draws(func, args)
        state = is_random and not decomposition_for(func) and self.tracer.global_state
        if state and state.has_changed(TORCH_GENERATOR):
            cause = f"{_name(func)} draws from a generator that the function has seeded"
            raise CaptureError(cause, "Set the seed before the call.")
        has_no_complex = not any(x.is_complex() for x in extern.tensors([args, outputs]))
        values, keywords = pytree.tree_map_only(Tensor, self.tracer.read, (args, kwargs))
        values, keywords = pytree.tree_map_only(SYMBOLIC, self.symbolic, (values, keywords))
        name = _name(func)
        # An operator such as `view_copy` differs from `view` only in memory, so it shares its rule.
        rule = RULES.get(name) or (
            torch.Tag.view_copy in func.tags and RULES.get(name.removesuffix("_copy"))
        )
        if rule and (has_no_complex or func in (aten.clone.default, aten.alias.default)):
            preconditions.check(name, outputs[0], values, keywords)
            results = self.apply_rule(rule, type_of(outputs[0]), values, keywords)
            if results is not NotImplemented:
                given = [x for x in pytree.tree_leaves(values) if isinstance(x, Value)]
                found = results if isinstance(results, list) else [results]
                return [build.identity(x) if x in given else x for x in found]
        if (has_no_complex or func is aten.copy.default) and (
            results := self.decompose(func, args, kwargs, outputs)
        ):
            return list(results)
        if func.namespace == "prims":
            raise _NoRule(name)
        if name.startswith("aten.as_strided") or (name.endswith(_HIDDEN_WRITERS) and outputs):
            raise CaptureError(
                f"{name} reads or writes a tensor's memory directly",
                "Use slices or other views, or a clone.",
            )
        seed = self.extern_seed() if is_random else None
        # An extern's number arguments are attributes of the op, so they must be constants.
        if any(isinstance(x, SYMBOLIC) for x in pytree.tree_leaves((args, kwargs))):
            constants = pytree.tree_map_only(SYMBOLIC, _guard_on_value, (args, kwargs))
            self.tracer.sizes.check()
            values, keywords = pytree.tree_map_only(Tensor, self.tracer.read, constants)
        try:
            with build.block() as ops:
                results = extern.emit(str(func), values, keywords, [*map(type_of, outputs)], seed)
        except extern.ArgumentError as error:
            raise CaptureError(str(error), "Call it outside the compiled function.") from None
        build.insert(*ops)
        emit.note_extern(*ops)
        padding.require_padded_form(*ops)
        return list(results)

    def symbolic(self, number: Any) -> Any:
        size_arithmetic.check(number)
        return self.tracer.sizes.argument(number)

    def extern_seed(self) -> Value:
        return self.tracer.random_bits()

    def apply_rule(self, rule: Rule, out: TensorType, values: Any, keywords: Any) -> Any:
        """Call `rule`, and keep the ops that it emits only if it does not raise.

        Sizes support only addition and multiplication. If the rule needs more, they are
        specialized.
        """
        try:
            with build.block() as ops:
                results = rule(out, *values, **keywords)
        except NotConstant:
            leaves = pytree.tree_leaves((values, keywords))
            shapes = [size for x in leaves if isinstance(x, Value) for size in x.shape]
            for sizes in ([x for x in leaves if isinstance(x, Size)], shapes):
                self.tracer.sizes.specialize(sizes, "an operator here needs its value")
            return NotImplemented  # the size is data-dependent, so leave the call to torch
        except TypeError:
            if takes(rule, values, keywords):
                raise
            return NotImplemented  # an overload with more arguments than the rule knows
        build.insert(*ops)
        return results

    def decompose(
        self, func: OpOverload, args: Any, kwargs: Any, outputs: list[Tensor]
    ) -> list[Value | None]:
        """The values for `outputs` from the operator's decomposition, or [] if none can be used."""
        decomposition = decomposition_for(func)
        if decomposition is None:
            return []
        try:
            with self.substituting():
                results = decomposition(*args, **kwargs)
        except _NoRule:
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
        """Translate an in-place or `out=` call as its out-of-place variant and a write."""
        tracer, functional = self.tracer, _functional_variant(func)
        outs = [arg.name for arg in schema(func).arguments if arg.is_out]
        targets = [kwargs[name] for name in outs] or [args[0]]
        changes_view = torch.Tag.inplace_view in func.tags
        if functional is None or not all(isinstance(x, Tensor) for x in targets):
            cause = f"{_name(func)} writes to its arguments, and has no out-of-place form"
            raise CaptureError(cause, "Call it outside the compiled function.")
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
                cause = (
                    f"out= has shape {list(target.shape)}, but the result has {list(result.shape)}"
                )
                raise CaptureError(cause, "Drop out=, or pass a tensor of the result's shape.")
            else:
                tracer.write(target, build.cast(tracer.read(result), target.dtype))
        return self.run_fake(func, args, kwargs)


def _draws(func: OpOverload, args: Sequence[Any]) -> bool:
    """Whether this call draws random numbers. Attention is tagged so, but needs dropout to draw."""
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    given = zip(schema(func).arguments, args, strict=False)
    return not any(parameter.name == "dropout_p" and x == 0 for parameter, x in given)


def _guard_on_value(x: Any) -> Any:
    """The value of the symbolic number `x`. Torch adds a guard on it."""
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
