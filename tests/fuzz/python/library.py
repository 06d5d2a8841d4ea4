"""Classes and functions for the programs. Each program gets a copy of those that it names."""

import contextlib
import contextvars
import dataclasses
import enum
import functools
import threading
import types
import typing

import numpy as np
import torch
from torch import nn

# Things that hold a value.


class Box:
    def __init__(self, value):
        self.value = value

    def get(self):
        return self.value

    def get_by_kind(self, kind="plain"):
        return getattr(self, f"get_{kind}")()

    def get_plain(self):
        return self.value


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


@dataclasses.dataclass
class Record:
    value: object


class Pair(typing.NamedTuple):
    first: object
    second: object


class Guarded:
    def __init__(self, value):
        self._value = value

    @property
    def value(self):
        return self._value

    @value.setter
    def value(self, value):
        self._value = value


class Shelf:
    def __init__(self, value):
        self.items = [value]

    def __getitem__(self, i):
        return self.items[i]

    def __setitem__(self, i, value):
        self.items[i] = value


class Proxy:
    def __init__(self, value):
        self.entries = {"value": value}

    def __getattr__(self, name):
        if name not in vars(self).get("entries", ()):
            raise AttributeError(name)
        return self.entries[name]


def closure(value):
    return lambda: value


def halves(x):
    while True:
        x = x * 0.5
        yield x


def cached(value):
    getter = functools.lru_cache(lambda: types.SimpleNamespace(value=value))
    getter()
    return getter


def singleton(value):
    class Single:
        instance = None

        def __new__(cls):
            if cls.instance is None:
                cls.instance = super().__new__(cls)
            return cls.instance

    Single().value = value
    return Single


def reader(value):
    class Reader(nn.Module):
        source = types.SimpleNamespace(value=value)

        def __init__(self):
            super().__init__()
            self.found = [self.source.value]

    return Reader


def holding(owner, value):
    owner.value = value
    return owner


def objects(value):
    array = np.empty(1, dtype=object)
    array[0] = value
    return array


def context_variable(value):
    variable = contextvars.ContextVar("value")
    variable.set(value)
    return variable


def thread_local(value):
    return holding(threading.local(), value)


def member(value):
    found = enum.Enum("Kind", "ONLY").ONLY
    found.extra = value
    return found


def scheduler():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.9)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.step()
    return schedule


# Code that Python calls implicitly, and that looks at what it is given.


class Clock:
    def __init__(self, t):
        self.t = t
        self.checked = t if isinstance(t, int) else -1

    @property
    def phase(self):
        return self.t % 3 if isinstance(self.t, int | float) else -1

    def __add__(self, other):
        return self.t + other if type(other) is int else -1

    def __getitem__(self, i):
        return i + 1 if isinstance(i, int) else -1

    def __call__(self):
        match self.t:
            case int():
                return self.t
        return -1


@dataclasses.dataclass
class Tick:
    t: int

    def __post_init__(self):
        self.next = self.t + 1 if isinstance(self.t, int) else -1


@functools.singledispatch
def dispatched(value):
    return -1


class Path:
    def __init__(self, items):
        self.items, self.at_first = items, len(items)

    def __len__(self):
        return len(self.items)

    def count(self):
        return sum(1 for _ in self.items)

    @property
    def size(self):
        return self.__len__()


class Scaled:
    def __init__(self, x):
        self.x = x * 0.5 if type(x) is torch.Tensor else x

    def __mul__(self, other):
        return self.x * other if isinstance(other, torch.Tensor | int | float) else self.x


# Errors and modes.


class RejectedError(Exception):
    pass


def insist(is_fine):
    if not is_fine:
        raise RejectedError
    return 0.5


def attempt(action, otherwise):
    try:
        return action()
    except (ArithmeticError, LookupError, ValueError, RuntimeError):
        return otherwise


@contextlib.contextmanager
def frozen():
    with torch.no_grad():
        yield


@torch.no_grad()
def untracked(x):
    return x * 0.5


def product_width():
    """Two bytes under autocast, and otherwise four."""
    return (torch.ones(1, 1) @ torch.ones(1, 1)).element_size()


# Custom gradients.


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.gain = gain
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.gain * gradient, None


class Late(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, get_gain):
        ctx.get_gain = get_gain
        return x * 0.5

    @staticmethod
    def backward(ctx, gradient):
        return ctx.get_gain() * gradient, None


class OneSided(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(y)
        return x * y.mean()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].mean(), None


class Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        return x * 0.5, x.sin()

    @staticmethod
    def backward(ctx, first, second):
        return second if first is None else first * 2 if second is None else first + second


class Needy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return x + y.sum()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (0.5 if ctx.needs_input_grad[1] else 0.25), None


# Modules with state.


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.detach().mean(0), 0.25)
        return x - self.mean


class Neuron(nn.Module):
    def __init__(self):
        super().__init__()
        self.leak = nn.Parameter(torch.full((3,), 0.5))
        self.v = 0.0

    def forward(self, x):
        if isinstance(self.v, float):
            self.v = torch.full_like(x, self.v)
        self.v = self.leak * self.v + x
        return self.v.sigmoid()


class Remembers(nn.Module):
    def forward(self, x):
        self.last = x.sin()
        return self.last
