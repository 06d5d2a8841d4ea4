"""Run one generated module eagerly and compiled, and compare all that can be seen."""

import contextlib
import dataclasses
import runpy
from unittest import mock

import torch
from torch.autograd import forward_ad

import tritongrad
from fuzz import captures, structure
from support import fake_graphs, kernel_audit, time_chunks
from support.oracle import TOLERANCE
from support.targets import allowing_tf32
from tritongrad.driver.compiled import CompiledFunction
from tritongrad.ir import parse, to_text
from tritongrad.options import Options
from tritongrad.passes.lower.scheduling import candidates
from tritongrad.passes.lower.scheduling.host_plan import host_plan
from tritongrad.passes.manager import PassManager
from tritongrad.tuning import Tuning

_LARGEST = 1e4  # a program that gives more has blown up
_NUDGES = 8


class Unsuitable(Exception):
    """Eager PyTorch's own result is missing, is not finite or hangs on a rounding, or the program
    is one that the compiler may refuse, and it did, or it met a difference in docs/limits.md."""


class Mismatch(AssertionError):
    pass


class Module:
    def __init__(self, path, target):
        self.source, self.names = path.read_text(), runpy.run_path(str(path))
        options = {"target": target, "fullgraph": True, **self.names["OPTIONS"]}
        tuning = Tuning(**self.names.get("TUNING", {}))
        self.compiled = CompiledFunction(self.names["program"], Options(**options), tuning)
        self.plain = runpy.run_path(str(path))["program"]
        self.plain.__globals__["recompute"] = lambda fn: fn
        dtypes = [self.names[dtype] for _, dtype, *_ in self.names["INPUTS"].values()]
        dtypes += [self.names[name] for name in self.plain.__code__.co_names if name in self.names]
        self.tolerance = max(TOLERANCE[d] for d in dtypes if d in list(TOLERANCE))

    def arguments(self, call, nudge=0):
        generator, sizes = torch.Generator().manual_seed(call), self.names["SIZES"][call]
        noise, found = torch.Generator().manual_seed(nudge), []
        for shape, dtype, layout, requires_grad in self.names["INPUTS"].values():
            shape = [sizes[axis] for axis in shape]
            x = torch.randn(shape, generator=generator, dtype=torch.float64)
            if dtype == "i64":
                x = (x * 1000).abs() % 5
            elif nudge:
                x *= 1 + self.tolerance / 4 * torch.randn(shape, generator=noise, dtype=x.dtype)
            found.append(_laid_out(x.to(self.names[dtype]), layout).requires_grad_(requires_grad))
        return found

    def eager(self, observe, call, nudge=0):
        """Eager saves copies here, so that a later write does not make its backward raise."""
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
            return observe(self.plain, self.arguments(call, nudge))

    def compare(self, observe, call):
        try:
            expected = self.eager(observe, call)
        except RuntimeError as error:
            if observe is _second_order:  # torch's fails for an `embedding` of no tokens
                raise Unsuitable from error
            raise
        if not all(_size(x) < _LARGEST for x in expected.values()):
            raise Unsuitable
        try:
            with time_chunks.forced(self.names.get("CHUNKS")):
                actual = observe(self.compiled, self.arguments(call))
        except tritongrad.InternalError:
            raise
        except tritongrad.CaptureError as error:
            raise (Unsuitable if "MAY_BE_REFUSED" in self.names else AssertionError) from error
        assert actual.keys() == expected.keys()
        for name, value in expected.items():
            if (error := _distance(actual[name], value)) <= self.tolerance * max(_size(value), 1):
                continue
            if value is None and "TensorArray." in self.source and _size(actual[name]) == 0:
                raise Unsuitable  # an input that only an unread slot holds gets zeros
            nudged = (self.eager(observe, call, nudge)[name] for nudge in range(1, _NUDGES + 1))
            if error < float("inf") and any(_distance(x, value) > error / 4 for x in nudged):
                raise Unsuitable
            raise Mismatch(f"call {call}, {name}:\n{actual[name]}\nbut eager gives\n{value}")
        return actual

    def check_structure(self, seen):
        if "MAY_BE_REFUSED" in self.names:
            return
        structure.check_loops(self.source, self.arguments(0), seen)
        if self.names["OPTIONS"]["dynamic"]:
            axes = {name: shape for name, (shape, *_) in self.names["INPUTS"].items()}
            structure.check_sizes(self.source, axes, seen)

    def check_adjoint(self, gradients):
        """<u, J v> by forward mode equals <J'u, v> by reverse mode."""
        args = [x.detach() if x.requires_grad else x for x in self.arguments(0)]
        wrt = [i for i, x in enumerate(self.arguments(0)) if x.requires_grad]
        tangents = [_noise(args[i], i) for i in wrt]
        with forward_ad.dual_level():
            for i, tangent in zip(wrt, tangents, strict=True):
                args[i] = forward_ad.make_dual(args[i], tangent)
            results = [
                (i, forward_ad.unpack_dual(y).tangent) for i, y in _pulled(self.compiled(*args))
            ]
        left = [(_noise(y, i).double() * y) for i, y in results if y is not None]
        pairs = ((gradients[f"gradient {i}"], v) for i, v in enumerate(tangents))
        right = [g.double() * v for g, v in pairs if g is not None]
        gap = abs(sum(x.sum() for x in left) - sum(x.sum() for x in right))
        if not gap <= self.tolerance * (1 + sum(x.abs().sum() for x in left + right)):
            raise Mismatch(f"forward and reverse mode differ by {gap}")


def check(path, target, first_order_only=False):
    """Triton's kernels are executed as PTX."""
    module = Module(path, target)
    watch = kernel_audit.watch if target == "triton" else contextlib.nullcontext
    with _round_trips(), watch():
        with captures.watching() as seen:
            gradients = module.compare(_first_order, 0)
            module.compare(_first_order, 1)
        module.check_structure(seen)
        if not first_order_only:
            module.compare(_second_order, 0)
            module.check_adjoint(gradients)


def check_kernels(path, arch):
    """Only values and gradients on one set of inputs, as PTX for `arch`. Returns the launches."""
    module = Module(path, f"triton:{arch}")
    if uses_tf32 := module.names.get("TF32", False):
        module.tolerance = TOLERANCE[torch.float16]  # it has as many digits
    with allowing_tf32(uses_tf32), kernel_audit.executing(arch) as launches:
        module.compare(_first_order, 0)
    return launches


def check_replayed(path, arch):
    """The same with every loop on the host, and replayed as short CUDA graphs where it can be."""
    module = Module(path, f"triton:{arch}")
    options = dataclasses.replace(module.compiled.options, mode="reduce-overhead")
    tuning = Tuning(gpu_min_graph_launches=1, gpu_max_graph_launches=16)
    module.compiled = CompiledFunction(module.names["program"], options, tuning)
    with (
        mock.patch.object(candidates, "SOURCES", [host_plan]),
        kernel_audit.executing(arch) as launches,
        fake_graphs.installed(),
    ):
        for _ in range(2):  # the second call has the first one's graphs, and other addresses
            module.compare(_first_order, 0)
    return launches


@contextlib.contextmanager
def _round_trips():
    """The pass manager verifies what each pass makes. Its text must also parse back to itself."""
    recorded, seen = PassManager.record, set()

    def record(self, name, function):
        recorded(self, name, function)
        text = to_text(function)
        assert text in seen or to_text(parse(text)) == text, f"{name}'s IR does not parse back"
        seen.add(text)

    with mock.patch.object(PassManager, "record", record):
        yield


def _first_order(fn, args):
    results = fn(*args)
    seen = {f"result {i}": y for i, y in enumerate(results)}
    return seen | {f"gradient {i}": g for i, g in enumerate(_pull(_pulled(results), args))}


def _second_order(fn, args):
    """Whether a flat derivative is zeros or None varies among torch's own formulas."""
    gradients = _pull(_pulled(fn(*args)), args, create_graph=True)
    seconds = _pull([(i, g) for i, g in enumerate(gradients) if g is not None], args)
    pairs = zip(seconds, (x for x in args if x.requires_grad), strict=True)
    seconds = [torch.zeros_like(x) if g is None else g for g, x in pairs]
    return {f"second derivative {i}": g for i, g in enumerate(seconds)}


def _pulled(results):
    """The results that get a cotangent. The third gets none."""
    tensors = [(i, y) for i, y in enumerate(results) if torch.is_tensor(y)]
    return [(i, y) for i, y in tensors if y.is_floating_point() and i != 2]


def _pull(results, args, create_graph=False):
    xs, live = [x for x in args if x.requires_grad], [(i, y) for i, y in results if y.requires_grad]
    if not live:
        return [None] * len(xs)
    ys, cotangents = [y for _, y in live], [_noise(y, i) for i, y in live]
    return torch.autograd.grad(ys, xs, cotangents, create_graph=create_graph, allow_unused=True)


def _noise(like, seed):
    generator = torch.Generator().manual_seed(100 + seed)
    return torch.randn(like.shape, generator=generator).to(like.dtype)


def _laid_out(x, layout):
    if layout == "transposed":
        return x.transpose(0, -1).contiguous().transpose(0, -1)
    return torch.stack([x, x], -1)[..., 1] if layout == "sliced" else x


def _size(x):
    x = torch.as_tensor(0 if x is None else x).detach().double()
    return float(x.abs().max()) if x.numel() else 0.0


def _distance(x, y):
    """Infinite where they differ in type, as None and zeros do."""
    if y is None:
        return 0.0 if x is None else float("inf")
    if not torch.is_tensor(y):
        return abs(x - y) if type(x) is type(y) else float("inf")
    if not torch.is_tensor(x) or (x.shape, x.dtype) != (y.shape, y.dtype):
        return float("inf")
    return _size(x.double() - y.double())
