"""A progress bar, known by what it does, keeps its loop compiled and shows what it would."""

import time

import pytest
import torch

from support import events
from support.events import steps
from support.targets import Target

REFERENCE = Target("reference")


class Meter:
    """It reads a clock, so it could not be captured."""

    def __init__(self, iterable=None, label="", total=None):
        self.iterable, self.label, self.n, self.start = iterable, label, 0, time.time()
        self.total = len(iterable) if hasattr(iterable, "__len__") else total
        print("open", label, self.total)

    def __iter__(self):
        items = self.iterable
        if self.label == "off":
            yield from items
            return
        try:
            for item in items:
                yield item
                self.update()
        finally:
            self.close()

    def __enter__(self):
        return self

    def __exit__(self, *raised):
        self.close()

    def update(self, n=1):
        self.n += n
        print(self.label, self.n, "of", self.total, time.time() >= self.start)

    def describe(self, label, **values):
        self.label = f"{label} {values}"

    def close(self):
        print("close", self.label, self.n)

    @classmethod
    def write(cls, line):
        print(time.time() > 0, line)


class Loud(Meter):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, label="loud", **kwargs)


class Stepper:
    def __init__(self, items):
        self.inner, self.count = iter(items), 0

    def __iter__(self):
        return self

    def __next__(self):
        item = next(self.inner)
        self.count += time.time() > 0
        print(self.count, item)
        return item


def dots(items, every=5):
    for i, item in enumerate(items):
        if i % every == 0:
            print(".", time.time() > 0)
        yield item
    print("end")


def meter_range(*bounds, **options):
    return Meter(range(*bounds), **options)


def over(wrap):
    def fn(xs):
        h = xs[0]
        for t in wrap(range(len(xs))):
            h = h * 0.5 + xs[t]
        return h

    return fn


def described(xs):
    h, bar = xs[0], meter_range(1, len(xs), label="fit")
    for t in bar:
        h = h + xs[t]
        bar.describe(f"step {t}", loss=h.sum().item())
        if h.sum() > 9:
            Meter.write("large")
            break
    return h


def enumerated(xs):
    h = xs[0]
    for t, (x, y) in enumerate(zip(Meter(xs), xs.flip(0), strict=False)):
        h = h + x * y * t
    return h


def backwards(xs):
    h = xs[0]
    bar = Meter(enumerate(reversed(range(len(xs)))), total=len(xs))
    for _, t in bar:
        for row in Meter(iterable=xs[t], label="rows"):
            h = h * 0.5 + row
    return h


def by_hand(xs):
    h = xs.sum(0)
    with Meter(total=100) as bar:
        while h.abs().max() > 0.01:
            h = h / 2
            bar.update(2)
    return h


def comprehension(xs):
    return torch.stack([x * 2 for x in Meter(xs)])


PROGRAMS = {
    "a class": over(Meter),
    "switched off": over(lambda items: Meter(items, "off")),
    "a subclass": over(Loud),
    "an iterator": over(Stepper),
    "a generator": over(dots),
    **{fn.__name__: fn for fn in (described, enumerated, backwards, by_hand, comprehension)},
}


@pytest.mark.parametrize(
    "name", events.cases([*PROGRAMS][::3], [x for i, x in enumerate(PROGRAMS) if i % 3])
)
def test_a_bar_keeps_its_loop(name):
    seen = events.agree(REFERENCE, PROGRAMS[name], steps(), steps(5), loops=1)
    assert all(text for text, _ in seen)


@pytest.mark.slow_kernels
def test_a_loop_with_a_bar_is_a_kernel(target):
    events.agree(target, described, steps(), loops=1)


def test_an_error_closes_the_bars_of_its_loops():
    def fn(xs):
        for x in Meter(xs, "steps"):
            for row in Meter(x, "rows"):
                if row.isnan().any():
                    raise ValueError("a NaN")
        return xs * 2

    ((text, _),) = events.agree(REFERENCE, fn, steps(nan_at=3))
    assert text.endswith("close rows 1\nclose steps 3\n")


def test_a_bar_leaves_the_length_symbolic():
    compiled = REFERENCE.compile(described)
    for length in range(9, 14):
        compiled(*steps(length))
    assert compiled._compiles == 2


def test_a_bar_from_outside_is_advanced():
    def fn(xs, inner, outer):
        h = xs[0]
        for t in inner:
            h = h + xs[t]
            outer.update()
        return h

    compiled = REFERENCE.compile(fn)
    for _ in range(2):
        bars = Meter(range(12)), Meter(total=12)
        torch.testing.assert_close(compiled(*steps(), *bars), steps()[0].sum(0) + steps()[0][0])
        assert [bar.n for bar in bars] == [12, 12]
    assert compiled._compiles == 1 and not REFERENCE.explain(fn, *steps(), *bars).unrolled


class Counter:
    def __init__(self, items, sink=None):
        self.items, self.n, self.sink = items, 0, sink

    def __iter__(self):
        for item in self.items:
            self.n += 1
            if self.sink is not None:
                self.sink.append(self.n)
            yield item

    def count(self):
        return self.n


def skips(items):
    for i, item in enumerate(items):
        if i % 2:
            yield item


def stops(items):
    for i, item in enumerate(items):
        if i == 3:
            return
        yield item


def shifts(items):
    for item in items:
        item = item - 1
        yield item


def reorders(items):
    items = reversed(items)
    yield from items


def twice(items):
    yield from items
    yield from items


def reads_the_bar(xs):
    return sum(x * bar.n for bar in [Counter(xs)] for x in bar)


def asks_the_bar(xs):
    return sum(x * bar.count() for bar in [Counter(xs)] for x in bar)


def reads_its_list(xs):
    counts = []
    return sum(x * len(counts) for x in Counter(xs, counts))


def resumes(xs):
    bar = Counter(iter(xs))
    for x in bar:
        first = x
        break
    return sum(x * first for x in bar)


def asks_for_its_class(xs):
    return xs * isinstance(Counter(xs), Counter)


def reads_an_outer_list(xs, counts):
    return sum(x * len(counts) for x in Counter(xs, counts))


@pytest.mark.parametrize(
    "fn",
    [
        *map(over, (skips, stops, shifts, reorders, twice)),
        reads_the_bar,
        asks_the_bar,
        reads_its_list,
        resumes,
        asks_for_its_class,
    ],
)
def test_a_wrapper_that_the_result_depends_on_is_no_bar(fn):
    events.agree(REFERENCE, fn, steps(5))


def test_a_wrapper_that_changes_what_the_loop_reads_is_no_bar():
    events.agree(REFERENCE, reads_an_outer_list, (*steps(5), []))
