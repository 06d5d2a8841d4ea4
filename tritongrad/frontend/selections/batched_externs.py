"""Calls to torch's own kernels that treat each row of a batch by itself, and so can take padding.

    aten.linalg_inv(%a : f32[%n, 3, 3])         select %mask, aten.linalg_inv(%a2 : f32[4, 3, 3]), 0

The padding of an operand is first filled with zeros, or for linear algebra with identity matrices,
at which no kernel fails.
"""

from __future__ import annotations

from collections.abc import Sequence

from tritongrad.frontend.selections.making import is_selected
from tritongrad.frontend.selections.padded_axes import PaddedAxes, Unpaddable
from tritongrad.ir import Op, Value, build

# The first axis of the first operand is a batch. Any other operand is a weight.
_ON_IMAGES = {
    *("convolution", "max_pool2d_with_indices", "max_pool3d_with_indices", "avg_pool2d"),
    *("avg_pool3d", "_adaptive_avg_pool2d", "upsample_nearest2d", "upsample_bilinear2d"),
}
# The first axis of every operand is a batch, if the first operand has three axes or more.
_ON_MATRICES = {
    *("linalg_inv_ex", "linalg_cholesky_ex", "_linalg_solve_ex", "linalg_solve_triangular"),
    *("cholesky_solve", "cholesky_inverse", "_linalg_det", "_linalg_slogdet", "linalg_matrix_exp"),
}
_CHECKS_MATRICES = "_linalg_check_errors"  # it takes a code for each, which is 0 if all is well
# These work along one axis, which is the argument at this position, or else the last.
_ALONG_AN_AXIS = {"cumsum": 1, "cumprod": 1, "logcumsumexp": 1, "sort": 1, "topk": 2}


def _name(op: Op) -> str:
    namespace, name, _ = str(op.attrs["target"]).split(".")
    return name if namespace == "aten" else ""


def is_batched(op: Op) -> bool:
    """Whether the only selection in the extern `op` is its batch."""
    name, values = _name(op), [*op.operands, *op.results]
    if not op.operands or any(is_selected(x.shape[1:]) for x in values):
        return False
    first, *others = op.operands
    if name in _ON_IMAGES:
        return not any(is_selected(x.shape) for x in others)
    if name in _ALONG_AN_AXIS:
        by_name = dict(op.attrs.get("kwargs", ())).get("dim", -1)
        given = [*op.attrs["args"][_ALONG_AN_AXIS[name] :], by_name]
        return bool(given[0] % first.rank)
    is_shared = all(x.shape[:1] == first.shape[:1] for x in others)
    return name == _CHECKS_MATRICES or (name in _ON_MATRICES and is_shared and first.rank > 2)


def call(padded: PaddedAxes, op: Op, operands: Sequence[Value]) -> Sequence[Value]:
    if not is_batched(op) or not padded.any_padded(op.operands[0].shape):
        raise Unpaddable
    given = []
    for x, old in zip(operands, op.operands, strict=True):
        if mask := padded.mask(old.shape):
            fill = build.zeros(x.type)
            if _name(op) in _ON_MATRICES and old.rank > 2:
                rows, columns = (build.iota(x.shape, x.rank - back) for back in (2, 1))
                fill = build.cast(build.equal(rows, columns), x.dtype)
            x = build.select(mask, x, fill)
        given.append(build.reshape(x, padded.flat(old.shape)))
    types = [x.type.with_shape(padded.flat(x.shape)) for x in op.results]
    results = zip(build.emit("extern", given, types, op.attrs), op.results, strict=True)
    return [
        padded.filled(build.reshape(x, padded.shape(old.shape)), old.shape) for x, old in results
    ]
