"""Lists, tuples and NumPy arrays of numbers, read at an index that is known only at run time.

    for t in range(n):              %rates = a tensor of the table's numbers
        h = h * rates[t]            scan %t { %rate = gather %rates[%t]; mul %h, %rate }

At first the tensor is a literal, under a guard on the table's contents. Once those have changed
between calls the table *varies*, and the guard copies it into a tensor on each call.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from tritongrad.frontend.python.values.abstract_values import RegionLocal
from tritongrad.frontend.scalars.symbolic_scalars import (
    DTYPES,
    SymbolicScalar,
    class_of,
    from_host,
    host_constant,
    is_on_host,
    known_class,
)
from tritongrad.frontend.scalars.varying_numbers import host_values
from tritongrad.frontend.state.getters import buffer_contents
from tritongrad.frontend.state.host_values import NUMBERS, common_class, plain_class
from tritongrad.frontend.state.paths import AccessPath
from tritongrad.frontend.state.reads import Reads
from tritongrad.frontend.state.snapshot import read
from tritongrad.frontend.trace.tracer import active

SHORT = 8  # a constant range or a list of up to this many items is unrolled
Layout = type | tuple[type, ...]  # the class of a list's numbers, or of each column of its tuples


def is_table(x: Any) -> bool:
    if type(x) is np.ndarray:
        return x.ndim > 0 and x.size > 0 and x.dtype.type in NUMBERS and x.dtype.isnative
    return type(x) in (list, tuple) and _layout(x) is not None


def _layout(items: Sequence[Any]) -> Layout | None:
    """None if the items are neither all numbers nor all tuples of as many numbers."""
    if not items or type(items[0]) is not tuple:
        return _common_class(items)
    if any(type(row) is not tuple or len(row) != len(items[0]) for row in items):
        return None
    classes = tuple(filter(None, map(_common_class, zip(*items, strict=True))))
    return classes if len(classes) == len(items[0]) > 0 else None


def _common_class(items: Sequence[Any]) -> type | None:
    classes = set(map(type, items))
    if SymbolicScalar in classes:
        classes = {known_class(x) if is_on_host(x) else type(x) for x in items}
    if int in classes and any(type(x) is int and abs(x) >= 2**53 for x in items):
        return int if classes == {int} and all(abs(x) < 2**63 for x in items) else None
    return common_class(classes)


def varying_path(x: Any) -> AccessPath | None:
    """The path to `x`, if it is a table from before the call whose contents vary."""
    host = host_values() if type(x) in (list, np.ndarray) else None
    if not host or not (path := host.reads.path_of(x)) or not is_table(x):
        return None
    if path not in host.tables and not host.reads.is_read_whole(x):
        contents = tuple(x) if type(x) is list else buffer_contents(x)
        if host.varies(path, contents):
            host.tables.add(path)
            if type(x) is list:
                host.reads.specialize(host.computed(_layout, path))
    # If the call may have changed it, its contents have been read.
    return path if path in host.tables and not host.reads.is_read_whole(x) else None


def subscript(x: Any, key: Any) -> Any:
    """`x[key]`, or NotImplemented if `x` is no table or ordinary Python can do this."""
    if type(x) not in (list, tuple, np.ndarray):
        return NotImplemented
    parts = key if type(key) is tuple and type(x) is np.ndarray else (key,)
    if type(key) is slice and (path := varying_path(x)):
        bounds = tuple(map(host_constant, (key.start, key.stop, key.step)))
        return _sliced(path, slice(*bounds)) if {*map(type, bounds)} <= _BOUNDS else NotImplemented
    if not all(class_of(part) is int or isinstance(part, np.integer) for part in parts):
        return NotImplemented
    if not any(type(part) is SymbolicScalar for part in parts):
        host = active().host  # one item has a history of its own, so the others are not compared
        is_varying = host.reads.path_of(x) in host.tables and varying_path(x)
        return item(x, key) if is_varying and type(key) is int else NotImplemented
    if not is_table(x):
        return NotImplemented
    for part in parts:
        x = x[part] if type(x) is SymbolicRow else item(x, part) if is_table(x) else x[part]
    return x


_BOUNDS = {int, type(None)}


def _sliced(path: AccessPath, span: slice) -> Any:
    if type(path.value) is np.ndarray:
        return _view(path, span)
    return [item(path.value, i) for i in range(length(path.value, may_vary=False))[span]]


def _view(path: AccessPath, key: Any) -> Any:
    host = active().host
    host.reads.make_known(view := host.computed(operator.getitem, path, key))
    host.tables.add(view)
    return view.value


def length(x: Any, may_vary: bool = True) -> Any:
    """The length of a table. If it has changed between calls, it may be a symbolic size."""
    if not (path := varying_path(x)):
        return len(x)
    if may_vary:
        return _tensor(x, None if type(x) is np.ndarray or type(x[0]) is not tuple else 0).shape[0]
    active().host.reads.specialize(active().host.computed(len, path))
    return len(x)


def item(x: Any, index: Any) -> Any:
    """The item of the table `x` at `index`, which is a plain or symbolic integer."""
    is_array, reads = type(x) is np.ndarray, active().host.reads
    has_rows = x.ndim > 1 if is_array else type(x[0]) is tuple
    if is_on_host(index) and not has_rows and type(x) is not tuple and not reads.is_read_whole(x):
        path = reads.path_of(x)  # the guard reads that one item, and compares none
    else:
        path = varying_path(x)
    if not path:
        read(Reads.buffer if is_array else Reads.contents, x)
    if type(index) is not SymbolicScalar and (not path or not -len(x) <= index < len(x)):
        length(x, may_vary=False)
        return x[index]
    if is_array and has_rows:
        return _view(path, index) if path and type(index) is int else _at(x, None, index)
    columns = range(len(x[0])) if has_rows else [None]
    if type(index) is int or is_on_host(index):
        numbers = () if path else _flattened(x)
        is_mixed = any(map(is_on_host, numbers))
        source = (_item_among, *numbers) if is_mixed else (_item_of, path or tuple(x))
        found = [from_host(*source, index, j, len(columns)) for j in columns]
    else:
        found = [_at(x, column, index) for column in columns]
    return tuple(found) if has_rows else found[0]


def _flattened(x: Any) -> list[Any]:
    return [number for row in x for number in (row if type(row) is tuple else [row])]


def _item_of(items: Any, index: int, column: int | None, _: int) -> Any:
    return items[index] if column is None else items[index][column]


def _item_among(*operands: Any) -> Any:
    *numbers, index, column, width = operands
    return numbers[column or 0 :: width][index]


def _at(x: Any, column: int | None, index: Any) -> Any:
    tracer = active()
    calls = tracer.torch_calls
    layout: Any = x.dtype.type if type(x) is np.ndarray else _layout(x)
    cls = layout if column is None else layout[column]
    found = item_or_row(_tensor(x, column)[index], cls, getattr(index, "sites", frozenset()))
    if len(x) <= SHORT:  # a look-up alone does not make a short loop worth staging
        tracer.torch_calls = calls
    return found


def item_or_row(tensor: Tensor, cls: type, sites: Any) -> Any:
    """The placeholder for the number or the array that `tensor` holds, of the class `cls`."""
    if tensor.ndim:
        return SymbolicRow(tensor, cls, sites)
    number = SymbolicScalar.lift(SymbolicScalar.of(tensor))
    return SymbolicScalar(number.value, sites, None if cls in DTYPES else cls)


def _tensor(x: Any, column: int | None) -> Tensor:
    """The numbers of an array, a list or one column of a list, as a fake tensor on the CPU."""
    tracer, path = active(), varying_path(x)
    if type(x) is np.ndarray:
        return tracer.fake(tracer.host.tensor(_copied, path)) if path else _copied(x)
    layout: Any = _layout(x)
    dtype = np.dtype(plain_class(layout if column is None else layout[column]))
    if path:
        return tracer.fake(tracer.host.tensor(_column, path, column, dtype))
    numbers = x if column is None else [row[column] for row in x]
    if not any(map(is_on_host, numbers)):
        return _gathered(dtype, *numbers)
    operands = (number.path if is_on_host(number) else number for number in numbers)
    return tracer.fake(tracer.host.tensor(_gathered, dtype, *operands))


def _copied(array: Any) -> Tensor:
    return torch.from_numpy(np.array(array, order="C"))


def _gathered(dtype: Any, *numbers: Any) -> Tensor:
    return torch.from_numpy(np.array(numbers, dtype))


def _column(items: list[Any], column: int | None, dtype: Any) -> Tensor:
    return _gathered(dtype, *(items if column is None else (row[column] for row in items)))


def as_tensor(function: Any, data: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`torch.tensor(data)` or the like, for a row or a table that varies. Else NotImplemented."""
    example: Any
    if type(data) is SymbolicRow:
        tensor, example = data.tensor, np.zeros(1, data.dtype)
    elif varying_path(data) and (type(data) is np.ndarray or type(data[0]) is not tuple):
        layout: Any = data.dtype if type(data) is np.ndarray else _layout(data)
        zeros = np.zeros(1, layout)
        tensor, example = _tensor(data, None), zeros if type(data) is np.ndarray else [layout(0)]
    else:
        return NotImplemented
    like = function(example, *args, **kwargs)
    copy = tensor.to(like.device, like.dtype, copy=True)
    return copy.requires_grad_() if like.requires_grad else copy


def is_shared_eagerly(data: Any, made: Tensor) -> bool:
    """Whether `torch.as_tensor(data)`, which gave the copy `made`, would eagerly share memory with
    an array that may outlive the call."""
    if type(data) is SymbolicRow:
        is_old = bool(data.sites)  # a draw has none
    elif type(data) is np.ndarray:
        host = active().host
        paths = {host.reads.path_of(x) for x in (data, data.base) if x is not None} - {None}
        is_old = bool(paths) and not paths & host.arrays
    else:
        return False
    return is_old and made.is_cpu and str(made.dtype) == f"torch.{data.dtype.name}"


class VaryingItems:
    """What Python iterates over in the place of a table that varies."""

    def __init__(self, table: Any) -> None:
        self.table = table

    def __len__(self) -> int:
        return length(self.table, may_vary=False)  # type: ignore[no-any-return]

    def __getitem__(self, index: int) -> Any:
        return item(self.table, index) if is_table(self.table) else self.table[index]


class SymbolicRow(RegionLocal):
    """The placeholder for a row of a NumPy array, at an index that is known only at run time.

    It can be indexed, unpacked and made a tensor. Any other use unrolls the loop.
    """

    def __init__(self, tensor: Tensor, cls: type, sites: Any) -> None:
        self.tensor, self.sites, self.dtype = tensor, sites, np.dtype(cls)
        self.shape, self.ndim = tuple(tensor.shape), tensor.ndim

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    def __len__(self) -> int:
        return int(self.shape[0])

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        parts = key if type(key) is tuple else (key,)
        if not all(class_of(x) is int or type(x) is slice for x in parts):
            self.concretize()
        sites = self.sites.union(*(x.sites for x in parts if type(x) is SymbolicScalar))
        return item_or_row(self.tensor[key], self.dtype.type, sites)

    def concretize(self, *_: Any, **__: Any) -> NoReturn:
        SymbolicScalar(active().read(self.tensor), self.sites).concretize()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        self.concretize()

    __array__ = __bool__ = __eq__ = __ne__ = __repr__ = __reduce_ex__ = __setitem__ = concretize
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = concretize
    __truediv__ = __rtruediv__ = __pow__ = __matmul__ = __rmatmul__ = __contains__ = concretize
