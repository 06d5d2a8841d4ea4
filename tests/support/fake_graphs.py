"""CUDA's graphs and streams, imitated for CPU tensors, with kernels executed as PTX.

    with kernel_audit.watch(), fake_graphs.installed() as driver:
        compiled(x)
    assert driver.replays == 1

As on a GPU, a capture runs nothing, and a replay has only the addresses and the numbers that were
captured. It fails where a GPU would, or would be silently wrong: if a capture reads a value or
compiles a kernel, or a replay reaches memory that has been freed, or two streams share a pool.
"""

import contextlib
import functools
import threading
import weakref
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ptx_run import launch
from tritongrad.runtime import cuda_graphs
from tritongrad.runtime.launch import Launcher


class Stream:
    def __init__(self, priority=0):
        self.graph = None  # the one that is capturing it
        self.is_in_order = False  # whether it has waited for another since its last capture
        self.awaited = None  # the stream that has waited for it since then

    def wait_stream(self, other):
        assert self.graph is None and other.graph is None, "a capture would take in both streams"
        self.is_in_order, other.awaited = True, self


_DEFAULT_STREAM = Stream()


class _PerThread(threading.local):
    stream = _DEFAULT_STREAM
    moved = ()  # the tensors of the call in progress. They only bound what a kernel may reach.


_thread = _PerThread()


@contextlib.contextmanager
def _setting(name, value):
    before = getattr(_thread, name)
    setattr(_thread, name, value)
    try:
        yield
    finally:
        setattr(_thread, name, before)


class _Pointer:
    """Where a tensor was. It does not keep the memory."""

    def __init__(self, x):
        self.address, self.storage = x.data_ptr(), weakref.ref(x.untyped_storage())
        self.dtype, self.geometry = x.dtype, (x.storage_offset(), x.shape, x.stride())

    def tensor(self):
        storage = self.storage()
        assert storage is not None, "a graph uses memory that has been freed"
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.geometry)


@dataclass
class _Pool:
    stream: Stream | None = None  # the one that replays its graphs


class _Recorder(TorchDispatchMode):
    """Torch's operators, while a graph is captured."""

    def __init__(self, graph):
        super().__init__()
        self.graph = graph

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        call = args, kwargs or {}
        assert "_local_scalar_dense" not in func.name(), "a capture cannot wait for the device"
        with self:  # under inference_mode, operators arrive whole
            if (result := func.decompose(*args, **call[1])) is not NotImplemented:
                return result
        if func.is_view or "_unsafe_view" in func.name():
            return func(*args, **call[1])
        with _disable_current_modes():
            if func._schema.is_mutable:
                result, made = args[0], []
            else:  # it is run for the shapes of its results
                result = func(*args, **call[1])
                made = [x for x in tree_leaves(result) if x is not None]
                self.graph.memory += (x.untyped_storage().fill_(0xFF) for x in made)
        if "empty" not in func.name():
            pointers = tree_map_only(torch.Tensor, _Pointer, (call, made))
            self.graph.nodes.append(functools.partial(_run_operator, func, *pointers))
        return result


def _run_operator(func, call, made):
    (args, kwargs), made = tree_map_only(_Pointer, _Pointer.tensor, (call, made))
    results = [x for x in tree_leaves(func(*args, **kwargs)) if x is not None]
    for target, x in zip(made, results, strict=False):
        target.copy_(x)


def _run_kernel(binary, programs, pointers, numbers):
    live = [x.tensor() for x in pointers if x.storage() is not None]
    run = functools.partial(launch.run, reachable=[*live, *_thread.moved])
    with mock.patch.object(launch, "run", run):
        binary[programs, 1, 1](*(x.address for x in pointers), *numbers)


class Graph:
    def __init__(self, driver):
        self.driver, self.nodes, self.memory = driver, [], []

    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert _thread.stream is not _DEFAULT_STREAM, "the default stream cannot be captured"
        assert _thread.stream.graph is None, "the stream is being captured already"
        assert _thread.stream.is_in_order, "it resets the random state under a running graph"
        _thread.stream.is_in_order, _thread.stream.awaited = False, None
        _thread.stream.graph, self._pool = self, pool or _Pool()
        self._stream = _thread.stream
        self._recorder = _Recorder(self).__enter__()

    def capture_end(self):
        assert _thread.stream.graph is self
        self._recorder.__exit__(None, None, None)
        _thread.stream.graph = self._recorder = None
        self.driver.captures += 1
        self.driver.graphs.add(self)

    def pool(self):
        return self._pool

    def replay(self):
        assert _thread.stream.graph is None, "torch cannot replay a graph into a capture"
        self._pool.stream = self._pool.stream or _thread.stream
        assert self._pool.stream is _thread.stream, "two streams could use one pool at once"
        assert self._stream.awaited or self._stream.graph, "the capture's reset may come late"
        self.driver.before_replay()
        self.driver.replays += 1
        with _disable_current_modes(), torch.no_grad():
            for storage in self.memory:  # other graphs of the pool have used it meanwhile
                storage.fill_(0xFF)
            for node in self.nodes:
                node()


@dataclass
class Driver:
    captures: int = 0
    replays: int = 0
    launches: int = 0  # from Python, whether captured or run
    graphs: weakref.WeakSet = field(default_factory=weakref.WeakSet)  # those that still exist

    def before_launch(self):
        """For a test to replace."""

    def before_replay(self):
        """For a test to replace."""


@contextlib.contextmanager
def installed():
    driver, dispatch, call = Driver(), Launcher.dispatch, cuda_graphs.ReplayedLoop.__call__

    def dispatch_or_record(launcher, programs, args):
        driver.before_launch()
        driver.launches += 1
        if not (graph := _thread.stream.graph):
            return dispatch(launcher, programs, args)
        binary = launcher.binaries.get(launcher._specialization(args))
        assert binary, "a kernel is compiled during a capture"
        pointers, numbers = [*map(_Pointer, args[: launcher.pointers])], args[launcher.pointers :]
        return graph.nodes.append(
            functools.partial(_run_kernel, binary, programs, pointers, numbers)
        )

    def call_noting_tensors(*args, moved=(), **kwargs):
        with _setting("moved", moved):
            return call(*args, moved=moved, **kwargs)

    with (
        mock.patch.multiple(
            torch.cuda,
            CUDAGraph=functools.partial(Graph, driver),
            Stream=Stream,
            stream=functools.partial(_setting, "stream"),
            current_stream=lambda: _thread.stream,
            is_current_stream_capturing=lambda: _thread.stream.graph is not None,
            device=lambda device: contextlib.nullcontext(),
        ),
        mock.patch.object(torch.Tensor, "pin_memory", lambda x: x),
        mock.patch.multiple(cuda_graphs, _has_graphs=lambda device: True, _pools={}),
        mock.patch.object(cuda_graphs.ReplayedLoop, "__call__", call_noting_tensors),
        mock.patch.object(Launcher, "dispatch", dispatch_or_record),
    ):
        yield driver
