"""Guards cover what a call really reads, however it reads it, and nothing else."""

import abc
import array
import builtins
import collections
import contextlib
import copy
import cProfile
import dataclasses
import datetime
import enum
import functools
import importlib
import inspect
import io
import itertools
import json
import logging
import math
import operator
import os
import random
import re
import secrets
import sys
import threading
import time
import types
import uuid
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import tritongrad
from tritongrad.driver.call_to_programs import take_snapshot
from tritongrad.errors import CaptureError
from tritongrad.frontend.capture import capture

compile = functools.partial(tritongrad.compile, target="reference", fullgraph=True)
X = torch.ones(2)
XS = torch.linspace(-1, 1, 30).reshape(10, 3)
STEP = 0


def compilations(compiled):
    return compiled._compiles


def captured(fn, *args):
    state = take_snapshot(fn, args, {})
    return state, capture(fn, args, {}, state, "auto")


def without_source(text, **names):
    return eval(text, names)


class Box:
    def __init__(self, gain):
        self.gain = gain


class Protocols:
    """Each of Python's protocols leads to one number."""

    __match_args__ = ("gain",)

    def __init__(self, box):
        self.box = box

    gain = property(lambda self: self.box.gain)
    __neg__ = __call__ = __enter__ = __len__ = __index__ = lambda self: self.gain
    __radd__ = __mul__ = __iadd__ = __getitem__ = __round__ = lambda self, _=None: self.gain

    def __exit__(self, *raised):
        pass

    def __iter__(self):
        yield self.gain

    def __contains__(self, n):
        return n == self.gain

    def __lt__(self, other):
        return self.gain < getattr(other, "gain", other)

    def __repr__(self):
        return str(self.gain)

    def __getattr__(self, name):
        if name != "missing":
            raise AttributeError(name)
        return self.gain


@dataclasses.dataclass(frozen=True)
class Doubled:
    box: Box
    twice: float = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "twice", 2 * self.box.gain)


def augmented(w):
    p = w.object
    p += 1
    return p


def entered(w):
    with w.object as gain:
        return gain


def nested_unpacking(w):
    _, (gain, *_) = 0, w.list
    return gain


def matched(w):
    match w.object, w.dict:
        case Protocols(a), {"a": b}:
            return a * 10 + b


def in_a_class_body(w):
    class Local:
        gain = w.box.gain

    return Local.gain


def in_a_default(w):
    def inner(gain=w.box.gain):
        return gain

    return inner()


def by_a_decorator(w):
    @(lambda _: w.box.gain)
    def gain():
        pass

    return gain


def in_a_generator(w):
    def gains():
        yield from w.list

    return next(gains())


def in_a_context_manager(w):
    @contextlib.contextmanager
    def scope():
        yield w.box.gain

    with contextlib.ExitStack() as stack:
        return stack.enter_context(scope())


def where_a_tensor_decides(w):
    return (w.list if X.sum() > 0 else [7, 7])[0]


def make_world():
    box, logger = Box(2), logging.getLogger("test_reads")
    logger.setLevel(20)
    return types.SimpleNamespace(
        box=box,
        object=Protocols(box),
        list=[2, 0],
        dict={"a": 2},
        set={2},
        deque=collections.deque([2]),
        array=np.array([2.0, 0.0]),
        bytes=bytearray([2]),
        typed=array.array("d", [2]),
        weak=weakref.WeakKeyDictionary({box: 2}),
        by_id={id(box): 2},
        proxy=weakref.proxy(box),
        local=type("Local", (threading.local,), {"gain": 2})(),
        member=enum.Enum("Mode", "A").A,
        cls=type("Child", (type("Base", (), {"gain": 2}),), {}),
        defaults=collections.defaultdict(lambda: box.gain),
        logger=logger,
        attributes=type("Attributes", (dict,), {"__getattr__": dict.__getitem__})(gain=2),
        view=memoryview(bytearray([2])),
        text=io.StringIO("2"),
        lock=threading.Lock(),
        generator=torch.Generator().manual_seed(2),
        dispatch=functools.singledispatch(lambda _: 2),
        function=lambda a: 0,
        abstract=abc.ABCMeta("Abstract", (), {"__module__": __name__}),
    )


def change(w):
    w.box.gain = w.list[0] = w.dict["a"] = w.deque[0] = w.array[0] = w.bytes[0] = w.typed[0] = 3
    w.weak[w.box] = w.by_id[id(w.box)] = w.local.gain = w.member.gain = w.cls.gain = 3
    w.set.symmetric_difference_update({2, 3})
    w.defaults.clear()
    w.attributes["gain"] = w.view[0] = 3
    w.text.write("3")
    w.lock.acquire()
    w.generator.manual_seed(3)
    w.dispatch.register(torch.Tensor, lambda _: 3)
    w.function = lambda a, b: 0
    w.abstract.register(Box)
    w.logger.setLevel(30)


READS = [
    *(augmented, entered, nested_unpacking, matched, in_a_class_body, in_a_default),
    *(by_a_decorator, in_a_generator, in_a_context_manager, where_a_tensor_decides),
    lambda w: w.object.missing,
    lambda w: -w.object,
    lambda w: 1 + w.object,
    lambda w: w.object * 1,
    lambda w: w.object[0],
    lambda w: w.object(),
    lambda w: len(w.object),
    lambda w: round(w.object),
    lambda w: math.factorial(w.object),
    lambda w: [0, 1, 2, 3][w.object],
    lambda w: len(range(w.object)),
    lambda w: 2 in w.object,
    lambda w: w.object < 2.5,
    lambda w: int(f"{w.object}"),
    lambda w: int(f"{[w.object]!r}"[1]),
    lambda w: int("%s" % w.object),  # noqa: UP031
    lambda w: sum(w.object),
    lambda w: sum(x for x in [w.object]),
    lambda w: [*w.object][0],  # noqa: RUF015
    lambda w: next(itertools.chain.from_iterable([w.object])),
    lambda w: next(itertools.islice(w.object, 1)),
    lambda w: next(itertools.accumulate([w.box], lambda _, b: b.gain, initial=0)) + w.list[0],
    lambda w: sorted([w.object, Protocols(Box(2.5))])[0] is w.object,
    lambda w: max([w.box, Box(2.5)], key=operator.attrgetter("gain")) is w.box,
    lambda w: operator.methodcaller("get", "a")(w.dict),
    lambda w: Doubled(w.box).twice,
    lambda w: dataclasses.asdict(Doubled(w.box))["box"].gain,
    lambda w: copy.copy(w.box).gain,
    lambda w: copy.deepcopy(w.box).gain,
    lambda w: "{0.gain}".format(w.box) == "2",  # noqa: UP030, UP032
    lambda w: vars(w.box)["gain"],
    lambda w: eval("w.box.gain"),
    lambda w: (lambda a: a)(**w.dict),
    lambda w: {**w.dict}["a"],
    lambda w: dict(w.dict)["a"],
    lambda w: (w.dict | {})["a"],
    lambda w: len(json.dumps(w.dict).replace("2", "")),
    lambda w: w.list[:1][0],
    lambda w: w.list == [2, 0],
    lambda w: w.list.count(2),
    lambda w: int(re.compile(r"\d").search(str(w.list))[0]),
    lambda w: torch.tensor(w.list)[0],
    lambda w: torch.arange(4)[w.list][0],
    lambda w: next(a for a, _ in [w.list]),
    lambda w: next(zip(w.list, w.deque, strict=False))[1],
    lambda w: 2 in w.set,
    lambda w: max(w.set),
    lambda w: w.array[0],
    lambda w: w.array.T.sum(),
    lambda w: torch.as_tensor(w.array[:1]).float(),
    lambda w: w.bytes[0],
    lambda w: w.typed[0],
    lambda w: w.weak[w.box],
    lambda w: w.by_id[id(w.box)],
    lambda w: w.proxy.gain,
    lambda w: w.local.gain,
    lambda w: getattr(w.member, "gain", 2),
    lambda w: w.cls().gain,
    lambda w: w.cls.__dict__.get("gain", 2),
    lambda w: w.defaults["new"],
    lambda w: w.attributes.gain,
    lambda w: w.view[0],
    lambda w: int(w.text.getvalue()),
    lambda w: w.lock.locked(),
    lambda w: w.generator.initial_seed(),
    lambda w: w.dispatch(X + 1),
    lambda w: len(inspect.signature(w.function).parameters),
    lambda w: isinstance(w.box, w.abstract),
    lambda w: w.logger.level,
    lambda w: w.logger.isEnabledFor(20),
    lambda w: torch.utils._pytree.tree_map(lambda box: box.gain, [w.box])[0],
    *(
        without_source(f"lambda w: {text}")
        for text in ("w.object.missing", "w.dict['a']", "w.array[0]", "w.weak[w.box]")
    ),
    without_source("lambda w: getattr(w.box, 'ga' + 'in'.lower())"),
    without_source("lambda w: next(helper(w))", helper=lambda w: iter([w.cls.gain])),
]


@pytest.mark.parametrize("read", READS, ids=lambda f: f"{f.__name__}:{f.__code__.co_firstlineno}")
def test_a_read_is_guarded(read):
    world = make_world()
    compiled = compile(lambda x: x * read(world))
    before = compiled(X)
    torch.testing.assert_close(before, X * read(world))
    change(world)
    after = compiled(X)
    torch.testing.assert_close(after, X * read(world))
    assert not torch.equal(after, before)


def test_what_is_not_read_costs_nothing_and_refuses_nothing(monkeypatch):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = {f"w{i}": [i] for i in range(50_000)}
            self.rng, self.batches, self.noisy = np.random.default_rng(), iter([]), False
            self.table = np.zeros(50_000)

        def forward(self, xs):
            h = xs[0] * self.words["w7"][0] * self.table[3] * ("w8" in self.words)
            for x in xs:
                h = h + x / len(self.words) / len(self.table)
                if self.noisy:
                    h = h + self.rng.normal() + next(self.batches) + STEP
            return h

    compiled = compile(model := Model())
    state, result = captured(model, XS)
    assert len(state.paths) < 200 and not result.unrolled
    compiled(XS)
    model.words["w8"], model.rng, model.table[4] = None, np.random.default_rng(), 1
    monkeypatch.setitem(globals(), "STEP", 1)
    torch.testing.assert_close(compiled(XS), model(XS))
    assert compilations(compiled._tritongrad_call) == 1


LIBRARY = """
import itertools, numpy, sympy, types
MODE, SETTINGS, IDS = "a", types.SimpleNamespace(mode="a"), itertools.count()
WORDS, RNG, CALLS, TABLES = {i: [i] for i in range(50_000)}, numpy.random.default_rng(), 0, {}

def scale(x, exact=False):
    return x * (sympy.simplify(RNG.normal()) if exact else WORDS[2][0])

def counted(x):
    global CALLS
    CALLS += 1
    return x * CALLS

def noisy(x):
    return x * RNG.permutation(3)[0]

def with_table(x):
    if len(x) not in TABLES:
        TABLES[len(x)] = x.new_full((len(x),), 3.0)
    return x * TABLES[len(x)]
"""


@pytest.fixture(params=["site-packages", "vendored"])
def library(request, tmp_path, monkeypatch):
    (folder := tmp_path / request.param).mkdir()
    (folder / "some_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("some_library")
    del sys.modules["some_library"]


def test_a_library_is_guarded_by_its_reads_in_any_folder(library):
    compiled = compile(fn := lambda x: library.scale(x))
    assert len(captured(fn, X)[0].paths) < 50 and compiled(X).tolist() == [2, 2]
    library.WORDS[2][0] = 5
    assert compiled(X).tolist() == [5, 5]


def test_what_a_library_changes_is_replayed_or_refused(library):
    compiled = compile(lambda x: library.with_table(x))
    assert compiled(X).tolist() == compiled(X).tolist() == library.TABLES[2].tolist() == [3, 3]
    with pytest.raises(CaptureError, match=r"changes `some_library\.CALLS`"):
        compile(lambda x: library.counted(x))(X)
    with pytest.raises(CaptureError, match="random generator"):
        compile(lambda x: library.noisy(x))(X)
    assert library.CALLS == 0


def test_what_the_user_changes_in_a_library_is_replayed_or_refused(library):
    def replayed(x):
        library.SETTINGS.mode = library.TABLES["mode"] = "b"

    def refused(x):
        library.MODE = "b"

    compiled = compile(replayed)
    for _ in range(3):
        library.SETTINGS.mode = library.TABLES["mode"] = "a"
        compiled(X)
        assert library.SETTINGS.mode == library.TABLES["mode"] == "b"
    with pytest.raises(CaptureError, match=r"changes `some_library\.MODE`"):
        compile(refused)(X)
    with pytest.raises(CaptureError, match="is an iterator"):
        compile(lambda x: x * next(library.IDS))(X)


@pytest.mark.parametrize(
    "ask",
    [
        lambda: np.random.default_rng().normal(),
        lambda: np.random.RandomState().rand(),
        lambda: np.random.Generator(np.random.PCG64()).random(),
        lambda: random.Random().random(),
        lambda: random.SystemRandom().random(),
        lambda: secrets.randbelow(5),
        lambda: uuid.uuid4().int % 5,
        lambda: datetime.datetime.now().second,
        lambda: datetime.date.today().day,
        lambda: time.localtime().tm_sec,
        lambda: os.stat(__file__).st_size,
        lambda: os.getloadavg()[0],
    ],
)
def test_a_call_that_reads_the_world_is_refused_at_its_line(ask):
    with pytest.raises(CaptureError, match="only once") as caught:
        compile(lambda x: x * ask())(X)
    assert caught.value.location.line == ask.__code__.co_firstlineno


@pytest.mark.parametrize(
    "text", ["datetime.datetime.now().second", "np.random.default_rng().random()"]
)
def test_so_it_is_in_code_with_no_source(text):
    with pytest.raises(CaptureError, match="only once"):
        compile(without_source(f"lambda x: x * {text}", datetime=datetime, np=np))(X)


def test_a_seeded_generator_is_pure():
    def fn(x):
        return x * np.random.default_rng(0).normal() * random.Random(1).gauss()

    torch.testing.assert_close(compile(fn)(X), fn(X))


def test_a_question_about_the_world_is_asked_again(tmp_path):
    compiled = compile(lambda x: x * (tmp_path / "flag").exists())
    assert compiled(X).tolist() == compiled(X).tolist() == [0, 0] and compilations(compiled) == 1
    (tmp_path / "flag").touch()
    assert compiled(X).tolist() == [1, 1]


def test_a_setting_of_torch_is_asked_again(monkeypatch):
    compiled = compile(lambda x: x * torch.backends.cudnn.benchmark)
    assert compiled(X).tolist() == [0, 0]
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert compiled(X).tolist() == [1, 1]


@pytest.mark.parametrize("name", ["sin", "brand_new"])
def test_a_patched_method_of_tensors(monkeypatch, name):
    compiled, box = compile(lambda x: (x + 1).sin() + getattr(x, "brand_new", x.cos)()), Box(2)
    compiled(X)
    monkeypatch.setattr(torch.Tensor, name, lambda x: x * box.gain, raising=False)
    for box.gain in (2, 3):
        torch.testing.assert_close(compiled(X), compiled.__wrapped__(X))


def test_a_name_that_was_added_to_the_builtins(monkeypatch):
    compiled = compile(lambda x: x * GAIN)  # noqa: F821
    for gain in (2, 3):
        monkeypatch.setattr(builtins, "GAIN", gain, raising=False)
        assert compiled(X).tolist() == [gain, gain]


def test_a_weak_dictionary_is_filled_as_it_would_be_eagerly():
    def fn(x, box):
        table[box] = x + 1

    table, box = weakref.WeakKeyDictionary(), Box(2)
    compile(fn)(X, box)
    assert table[box].tolist() == [2, 2]


def test_logging_that_is_switched_on_later_is_noticed(caplog):
    logger = make_world().logger
    compiled = compile(lambda x: (logger.debug("called"), x + 1)[1])
    compiled(X)
    logger.setLevel(logging.DEBUG)
    compiled(X)
    compiled(X)
    assert caplog.messages == ["called"] * 2


def test_a_cache_is_filled_as_it_would_be_eagerly():
    settings = functools.cache(lambda name: Box(2))
    compiled = compile(lambda x: x * settings(name="a").gain)
    compiled(X)
    settings(name="a").gain = 3
    assert compiled(X).tolist() == [3, 3]
    settings.cache_clear()
    assert compiled(X).tolist() == [2, 2]


def test_a_cached_tensor_is_the_one_that_eager_code_has_changed():
    weights = functools.cache(lambda: torch.ones(2))
    compiled = compile(lambda x: x * weights())
    compiled(X)
    weights().mul_(3)
    assert compiled(X).tolist() == [3, 3]
    with pytest.raises(CaptureError, match="random draw"):
        mask = functools.cache(lambda: torch.rand(2))
        compile(lambda x: x * torch.rand(2) * mask())(X)


@pytest.mark.parametrize("key", [lambda p: p, id, lambda p: (id(p), "mean")])
def test_one_graph_serves_every_key_that_is_an_argument(key):
    parameters = [torch.zeros(2) for _ in range(3)]
    state = {key(p): torch.full((2,), float(i)) for i, p in enumerate(parameters)}
    compiled = compile(lambda p: p + state[key(p)])
    assert [compiled(p)[0].item() for p in parameters] == [0, 1, 2] and compilations(compiled) == 1


@pytest.mark.parametrize("key", [lambda p: p, id])
def test_a_write_goes_to_this_calls_key(key):
    def fn(p):
        state[key(p)] = p + 1

    state, parameters, compiled = {}, [torch.full((2,), float(i)) for i in range(3)], compile(fn)
    for p in parameters:
        compiled(p)
    assert [state[key(p)][0].item() for p in parameters] == [1, 2, 3]


def test_two_objects_that_become_one():
    def fn(x, a, b):
        a.gain = "set"
        return x * len(b.gain)

    compiled = compile(fn)
    assert compiled(X, Box("a"), Box("a")).tolist() == [1, 1]
    assert compiled(X, same := Box("a"), same).tolist() == [3, 3]


def test_an_assignment_that_changed_nothing_is_made_on_a_later_call():
    def fn(x):
        box.gain = "on"
        return x + 1

    box, compiled = Box("on"), compile(fn)
    compiled(X)
    box.gain = "off"
    compiled(X)
    assert box.gain == "on"


def test_a_scheduler_from_outside_is_stepped_as_in_eager():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.step()

    def fn(xs):
        h = xs[0]
        for x in xs:
            h = h + scheduler.get_last_lr()[0] * x
            scheduler.step()
        return h

    def after_three_calls(call):
        scheduler.load_state_dict(copy.deepcopy(before))
        optimizer.param_groups[0]["lr"] = 1.0
        results = [call(XS) for _ in range(3)]
        return results, copy.deepcopy(scheduler.state_dict()), optimizer.param_groups[0]["lr"]

    before = copy.deepcopy(scheduler.state_dict())
    actual, expected = after_three_calls(compile(fn)), after_three_calls(fn)
    torch.testing.assert_close(actual[0], expected[0])
    assert actual[1:] == expected[1:]


@pytest.mark.parametrize("where", ["outside", "around", "inside"])
def test_a_loop_under_cached_parametrizations_stays_a_loop(where):
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))

    def cached(here):
        return parametrize.cached() if here == where else contextlib.nullcontext()

    def fn(xs):
        h = xs[0]
        with cached("around"):
            for x in xs:
                with cached("inside"):
                    h = torch.tanh(layer(layer(h)) + x)
        return h

    compiled = compile(fn)
    for _ in range(2):
        found = []
        for run in (compiled, fn):
            with cached("outside"):
                y = run(XS)
            found.append([y, torch.autograd.grad(y.sum(), [*layer.parameters()])])
        torch.testing.assert_close(*found)
        with torch.no_grad():
            layer.parametrizations.weight.original0.mul_(2)
    with cached("outside"):
        assert not captured(fn, XS)[1].unrolled
    assert compilations(compiled) == 1 and not parametrize._cache


class Recorder:
    """A profiler or a debugger that is written in Python."""

    def __init__(self, get, put):
        self.get, self.put, self.seen = get, put, set()

    def __call__(self, frame, event, _):
        self.seen.add(frame.f_code)

    def __enter__(self):
        self.before = self.get()
        self.put(self)
        return self

    def __exit__(self, *raised):
        self.put(self.before)


PROFILERS = {
    "python": lambda: Recorder(sys.getprofile, sys.setprofile),
    "cProfile": cProfile.Profile,
    "torch": lambda: torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], with_stack=True
    ),
}


@pytest.mark.parametrize("name", PROFILERS)
def test_a_debugger_and_a_profiler_stay_in_place(name):
    compiled = compile(fn := without_source("lambda x: x * box.gain", box=(box := Box(2))))
    clock = compile(without_source("lambda x: x * time.time()", time=time))
    with PROFILERS[name]() as profiler, Recorder(sys.gettrace, sys.settrace) as debugger:
        before = sys.getprofile()
        compiled(X)
        with pytest.raises(CaptureError, match="`time` only once"):
            clock(X)
        assert sys.gettrace() is debugger and sys.getprofile() is before
    assert all(fn.__code__ in x.seen for x in (profiler, debugger) if isinstance(x, Recorder))
    box.gain = 3
    assert compiled(X).tolist() == [3, 3]


def test_a_call_at_a_debuggers_prompt_is_guarded():
    compiled = compile(without_source("lambda x: x * box.gain", box=(box := Box(2))))

    def prompt(*_):
        sys.settrace(before)
        compiled(X)

    before = sys.gettrace()
    sys.settrace(prompt)
    Box(0)
    box.gain = 3
    assert compilations(compiled) == 1 and compiled(X).tolist() == [3, 3]
