"""A pool of large CPU buffers.

The C library returns a large freed block to the system, and faulting its pages in again takes
several times as long as a kernel takes to fill them.
"""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import os
import threading
from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage

from tritongrad.compat.cpython.python_library import reference_count
from tritongrad.compat.torch import torch_tensors
from tritongrad.ir.dims import cdiv

_SMALL = 128 << 10  # the C library reuses smaller blocks by itself
_HUGE_PAGE = 2 << 20
_LIMIT = min(os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 32, 1 << 30)  # bytes, used or not
_CPU = torch.device("cpu")


class _Block:
    def __init__(self, nbytes: int) -> None:
        self.storage = UntypedStorage(nbytes, device=_CPU)
        self.address = self.storage.data_ptr()
        self.view([nbytes], torch.uint8)
        self.references = reference_count(self.storage)
        if nbytes >= 2 * _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            start = cdiv(self.address, mmap.PAGESIZE) * mmap.PAGESIZE
            length = (self.address + nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
            # Memory that the C library has used before must give up its small pages first.
            for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTNEED):
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)

    def view(self, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.type = shape, dtype
        with torch.inference_mode(False):
            self.tensor = torch.empty(0, dtype=dtype, device=_CPU).set_(self.storage, 0, shape, ())

    def is_free(self, nbytes: int) -> bool:
        """Whether no tensor uses this block, or has resized it or moved it to shared memory."""
        return (
            torch_tensors.storage_users(self.storage) == 2  # itself, and `tensor`
            and reference_count(self.storage) == self.references
            and (self.storage.data_ptr(), self.storage.nbytes()) == (self.address, nbytes)
            and self.storage.resizable()  # NumPy has not seen it
        )


class _Pool:
    def __init__(self) -> None:
        self.blocks: dict[int, list[_Block]] = {}  # by size. The least recently used come first.
        self.nbytes = 0
        self.lock = threading.Lock()

    def take(self, nbytes: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with self.lock:
            blocks = self.blocks[nbytes] = self.blocks.pop(nbytes, [])
            for block in reversed(blocks):
                if block.is_free(nbytes):
                    blocks.remove(block)
                    break
            else:
                block, self.nbytes = _Block(nbytes), self.nbytes + nbytes
            blocks.append(block)
            while self.nbytes > _LIMIT:
                size, oldest = next(iter(self.blocks.items()))
                self.nbytes -= size
                del oldest[0]
                if not oldest:
                    del self.blocks[size]
            if block.type != (shape, dtype):
                block.view(shape, dtype)
            return block.tensor.data  # no view: a new tensor, made without the dispatcher


_pool = _Pool()


def release() -> None:
    """Forget every buffer. Each is freed once no tensor uses it."""
    global _pool
    _pool = _Pool()


os.register_at_fork(after_in_child=release)  # another thread may hold the lock


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    sizes, strides, count = _dense(*shape)
    if (nbytes := count * dtype.itemsize) < _SMALL:
        return torch_tensors.empty_on_cpu(sizes, strides, dtype)
    return _pool.take(nbytes, shape, dtype)


@functools.lru_cache(maxsize=4096)
def _dense(*sizes: int) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """The sizes, their strides, and the number of elements."""
    steps = [max(size, 1) for size in sizes]
    return sizes, tuple(math.prod(steps[i + 1 :]) for i in range(len(sizes))), math.prod(sizes)
