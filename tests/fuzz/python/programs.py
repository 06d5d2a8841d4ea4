"""Writes a script that defines a function, and trains it while changing the state around it.

A program has only a few of the grammar's habits, so that their pieces often meet. `worlds` gives
the script `compile`, `batch`, `weight`, `trained` and `learn`.
"""

import collections
import functools
import inspect
import itertools
import re
import textwrap

from fuzz.python import grammar, library, places
from fuzz.python.places import Link, Place

MOST_DEPTH = 4  # of pieces in pieces
STEPS = 4
LENGTH = 6  # of `xs`. A loop is left of it after its first iterations are peeled.

MODULES = "argparse array collections contextlib contextvars copy dataclasses enum functools io"
MODULES += " json logging math numbers operator os threading types typing torch tritongrad"
DEFINITIONS = {name: f"import {name}\n" for name in MODULES.split()}
DEFINITIONS |= {"np": "import numpy as np\n", "nn": "from torch import nn\n"}
DEFINITIONS |= {"F": "import torch.nn.functional as F\n"}
DEFINITIONS |= {
    name: f"\n{inspect.getsource(x)}\n"
    for name, x in vars(library).items()
    if getattr(x, "__module__", None) == library.__name__
}
DEFINITIONS["dispatched"] += "dispatched.register(int, lambda value: value + 1)\n"

LAYERS = "nn.Linear(3, 3)", "nn.Linear(3, 3)", "Average()", "Neuron()", "Remembers()"
LAYERS += "nn.BatchNorm1d(3, eps=0.1)", "nn.Sequential(nn.PReLU(), Average())"
HEADERS = (  # each with the iteration's number and its item
    *[("for {t}, {x} in enumerate(xs):", "{t}", "{x}")] * 3,
    *[("for {t} in range(len(xs)):", "{t}", "xs[{t}]")] * 2,
    ("for {t}, {x} in zip(range(len(xs)), reversed(xs)):", "{t}", "{x}"),
    ("{t} = -1\nfor {x} in xs:\n    {t} += 1", "{t}", "{x}"),
    ("{t} = -1\nwhile {t} < 4 + (xs.sum() > 0):\n    {t} += 1", "{t}", "xs[{t}]"),
)


def indented(text, width=4):
    return textwrap.indent(text, " " * width)


def variable(most):
    """Makes a method that declares a variable into one that often gives an old one."""

    def decorate(declare):
        @functools.wraps(declare)
        def some(self):
            known = self.variables[declare.__name__]
            if not known or (len(known) < most and self.one_in(3)):
                known.append(declare(self))
            return self.random.choice(known)

        return some

    return decorate


class Writer:
    def __init__(self, random, habits):
        self.random = random
        self.habits = habits or random.sample(grammar.HABITS, self.pick(1, 2, 2, 3, 3))
        self.numbers, self.depth = itertools.count(), 0
        self.variables = collections.defaultdict(list)  # their texts, by the hole that they fill
        self.setup, self.entry, self.locals, self.results = [], [], [], []
        self.upkeep = []  # statements that the main loop needs, for its variables to change
        self.changes = []  # what may happen between two calls
        self.late_changes = []  # and between a call and its backward
        self.arguments = []  # globals that the function is also passed
        self.trip, self.item, self.jumps = "(len(xs) - 1)", "xs[0]", ()

    def pick(self, *choices):
        return self.random.choice(choices)

    def one_in(self, n):
        return self.random.randrange(n) == 0

    def name(self, prefix):
        return f"{prefix}{next(self.numbers)}"

    def expand(self, piece):
        shared = {}

        def fill(line, match):
            if not match[2] or match[0] not in shared:
                shared[match[0]] = self.hole(match[1])
            return shared[match[0]].replace("\n", "\n" + re.match(" *", line)[0])

        lines = piece.split("\n")
        return "\n".join(re.sub(r"\$([a-z_]+)(\d?)", functools.partial(fill, x), x) for x in lines)

    def hole(self, name):
        if name not in grammar.TABLES:
            return getattr(self, name)()
        table = grammar.TABLES[name]
        habits = [habit for habit in self.habits if habit in table]
        piece = self.pick(*table[self.pick("", *habits, *habits)])
        if name not in grammar.LEAVES:
            return self.expand(piece)
        self.depth += 1
        text = self.expand(piece if self.depth < MOST_DEPTH else grammar.LEAVES[name])
        self.depth -= 1
        return text

    # Where values are kept.

    def links(self, choices, habit):
        count = self.pick(0, 1, 1, 1, 2) if habit in self.habits else 0
        return [self.pick(*choices) for _ in range(count)]

    def outside(self, value, changed=None):
        """A place that the function only reads."""
        name, links = self.name("g"), self.links(places.READABLE, "settings")
        roots = [Link("", name), Link("", f"self.{name}"), Link("", f"self.{name}")]
        if "settings" in self.habits:
            roots += [Link("", f"type(self).{name}"), Link("", f"globals()['{name}'.lower()]")]
        place = Place((root := self.pick(*roots), *links))
        self.arguments += [name] * (root.read == name and self.one_in(2))
        self.setup.append(place.write(value, 0))
        if changed:
            self.changes.append(place.write(changed, self.pick(-1, -1, -1, 0, 1)))
        return place

    def inside(self, prefix, value):
        """A place that the function sets on entry, and may then assign to."""
        name, links = self.name(prefix), self.links(places.ASSIGNABLE, "objects")
        is_local = not ({"objects", "modules"} & {*self.habits} and self.one_in(3))
        place = Place((Link("", name if is_local else f"self.{name}"), *links))
        self.entry.append(place.write(value, 0))
        self.locals += [name] * is_local
        self.results.append(place.read)
        return place.read

    def lasting(self, value):
        """A place that the function assigns to, and that outlasts the call."""
        links = self.links(places.ASSIGNABLE, "objects")
        name = self.name("kept")
        place = Place((Link("", name if links and self.one_in(2) else f"self.{name}"), *links))
        self.setup.append(place.write(value, 0))
        return place.read

    # What the function reads from outside.

    @variable(most=3)
    def weight(self):
        place = self.outside("weight(3)", "weight(3)" * self.one_in(4))
        self.changes += [f"{place.read}.requires_grad_(False)"] * self.one_in(3)
        return place.read

    @variable(most=2)
    def setting(self):
        if not self.one_in(4):
            return self.outside("0.4", "0.9").read
        source = self.pick(*places.SOURCES)
        owner = self.outside(source.make).read
        self.changes.append(places.fill(source.write, owner))
        return places.fill(source.read, owner)

    def late(self):
        place = self.outside("0.4")
        self.late_changes.append(place.write("0.9"))
        return place.read

    def activation(self):
        if self.one_in(3):
            self.changes.append("F.softsign = torch.sin")
            return "F.softsign"
        return self.outside("torch.tanh", self.pick("torch.sin", "(lambda v: v * 0.5)")).read

    def constant(self):
        place = self.outside("batch(3)", self.pick("batch(3)", "batch(1)", "weight(3)"))
        self.changes.append(f"{place.read}.mul_(0.5)")
        return place.read

    def ndarray(self):
        place = self.outside("np.ones(3)", "np.full(3, 0.5)")
        self.changes.append(f"{place.read}[1] = 0.25")
        return place.read

    def keyed(self):
        """A table by tensor, as optimizers keep their state."""
        keys, table = self.name("keys"), self.name("table")
        self.setup.append(f"{keys} = [batch(3), batch(3)]")
        self.setup.append(f"{table} = {{key: batch(3) for key in {keys}}}")
        return f"{table}[{self.outside(f'{keys}[0]', f'{keys}[1]').read}]"

    @variable(most=2)
    def module(self):
        layer = self.pick(*LAYERS)
        name = self.outside(f"trained({layer})").read
        hook = "register_forward_hook(lambda module, args, y: y * 0.5)"
        self.changes.append(f"{name}.{self.pick('eval()', 'requires_grad_(False)', hook)}")
        self.entry += [f"{name}.v = 0.25"] * (layer == "Neuron()")
        return name

    # What it changes.

    @variable(most=2)
    def state(self):
        if {"cuts", "objects", "modules"} & {*self.habits} and self.one_in(3):
            name = self.lasting("batch(2, 3)")
            start = self.pick(f"{name}.detach()", f"{name}.detach()", f"torch.zeros_like({name})")
            self.entry.append(f"{name} = {start}")
            self.results.append(name)
            return name
        start = self.pick("h", "h", "xs[0]", "torch.zeros_like(h)", "h * $weight")
        return self.inside("s", self.expand(start))

    def unmoved(self):
        state, start = self.state(), self.name("start")
        self.entry.append(f"{start} = {state}")
        return f"{state} is {start}"

    @variable(most=1)
    def even(self):
        return self.outside("weight(3)").read

    @variable(most=1)
    def alias(self):
        name, even, odd = self.name("w"), self.even(), self.outside("weight(3)").read
        self.entry.append(f"{name} = {even}")
        swap = f"{name} = {odd} if {name} is {even} else {even}"
        self.upkeep.append(self.pick(swap, swap, f"{name} = {odd}", f"if $test:\n    {swap}"))
        return name

    @variable(most=1)
    def matrix(self):
        name = self.inside("m", "h.new_ones(3, 3)" + self.pick("", ".t()"))
        self.upkeep.append(f"{name} = ({name} * 0.5 + $x[0]){self.pick('', '.t()', '.t()')}")
        return name

    @variable(most=1)
    def marked(self):
        name = self.inside("a", "h * 0.5")
        self.entry += [f"{name}.gain = 0.6"] * self.one_in(3)
        mark = self.pick("", f"\n{name}.gain = 0.5", f"\n{name}.gain = $number")
        self.upkeep.append(f"{name} = {name} * getattr({name}, 'gain', 0.25) + $x{mark}")
        return name

    @variable(most=1)
    def loose(self):
        name = self.inside("n", self.pick("1.0", "1.0", "0"))
        self.upkeep.append(f"{name} = {name} {self.pick('* $x.sigmoid()', '+ $x.sum()', '+ $x')}")
        return name

    @variable(most=1)
    def optional(self):
        name = self.inside("o", "None")
        self.upkeep.append(f"{name} = $x if {name} is None else {name} * $weight")
        return name

    @variable(most=1)
    def counter(self):
        name = self.inside("k", self.pick("1", "1", "2**62"))
        growth = self.pick("+ 1", "+ 2**61", "* ($t + 2)", "* 1000003", "* 1000003 % (2**61 - 1)")
        self.upkeep.append(f"{name} = {name} {growth}")
        return name

    @variable(most=1)
    def list(self):
        name = self.inside("items", self.pick("[]", "[]", "[h]"))
        uses = "{}", "{}[-1:]", "sum({})", "Path({}).size", "torch.stack([h, *{}]).mean(0)"
        self.results[-1] = self.pick(*uses).format(name)
        self.upkeep.append(f"{name}.append({self.pick('$state', '$x * $weight')})")
        return name

    @variable(most=2)
    def box(self):
        """The second may be the first under another name."""
        first = self.variables["box"][:1] * self.one_in(2)
        return self.inside("b", self.pick(*first or ["Box(h)", "Record(xs[0])"]))

    @variable(most=1)
    def table(self):
        return self.inside("d", self.pick("{'a': h}", "{'a': h, 'b': xs[0]}"))

    @variable(most=1)
    def window(self):
        return self.inside("q", f"collections.deque([h] * {self.pick(1, 2, 2)}, maxlen=2)")

    @variable(most=1)
    def pair(self):
        return self.inside("p", "Pair(h, xs[0])")

    @variable(most=1)
    def getter(self):
        self.locals.append(name := self.name("get"))
        self.entry.append(f"{name} = lambda: h")
        return name

    @variable(most=1)
    def flag(self):
        return self.inside("f", self.pick("True", "False"))

    @variable(most=1)
    def word(self):
        return self.inside("u", "'up'")

    @variable(most=1)
    def level(self):
        name = self.inside("v", self.pick("1", "0.5"))
        self.results[-1] = f"float({name})"  # docs/limits.md: an int may come out as a float
        return name

    @variable(most=1)
    def note(self):
        """It is only ever overwritten."""
        return self.lasting(self.pick("None", "batch(2, 3)"))

    # Control flow.

    def t(self):
        return self.trip

    def x(self):
        return self.item

    def jump(self):
        if not self.jumps:
            return self.expand("$update")
        return self.expand(f"if $test:\n    {self.pick(*self.jumps)}")

    def inner_function(self):
        name, outer, self.jumps = self.name("part"), self.jumps, ()
        body = self.expand("$statement")
        self.jumps = outer
        shared = f"nonlocal {', '.join(self.locals)}\n" * bool(self.locals)
        return f"def {name}():\n{indented(shared + body)}\n{name}()"

    def loop(self, *first):
        outer, is_main = (self.trip, self.item, self.jumps), self.depth == 0
        names = {"t": self.name("t"), "x": self.name("x")}
        header, self.trip, self.item = (x.format(**names) for x in self.pick(*HEADERS))
        self.jumps = "break", "continue", *["return RESULTS"] * is_main
        body = [self.expand("$statement") for _ in range(self.pick(1, 1, 2) if is_main else 0)]
        body.insert(self.random.randint(0, len(body)), self.expand("$update"))
        while is_main and self.upkeep:
            body.insert(self.pick(0, len(body), len(body)), self.expand(self.upkeep.pop()))
        text = "\n".join([header, *map(indented, [*map(self.expand, first), *body])])
        self.trip, self.item, self.jumps = outer
        return text

    def switching_loop(self):
        return self.loop("if $test:\n    torch.set_grad_enabled(True)")

    # The script.

    def script(self, has_break=False):
        self.state()
        body = [self.expand("$main"), *[self.expand("$statement") for _ in range(self.one_in(4))]]
        source = self.pick("batch", "batch", "upstream", "fed back" * ("cuts" in self.habits))
        lines = ["h = h.detach()"] * (source == "fed back") + [*self.entry, *body, "return RESULTS"]
        lines[:0] = ["tritongrad.disable(len)(xs)"] * has_break
        text = "\n".join(lines).replace("RESULTS", f"({', '.join(self.results)},)")
        parameters = ", ".join(["xs", "h", *self.arguments])
        base, method, callee = self.pick(
            *[("(nn.Module)", "forward", "self")] * 2, ("", "run", "self.run"), ("", "", "run")
        )
        if method:
            head = f"class Model{base}:\n    def {method}(self, {parameters}):\n{indented(text, 8)}"
        else:
            head = f"class Model:\n    pass\n\ndef run({parameters}):\n{indented(text)}"
        steps = self.training(callee, source)
        return "\n".join([head, "", "self = Model()", *self.setup, *steps, ""])

    def training(self, callee, source):
        """Most changes cost a compilation, and one change would hide another. So there are few."""
        sizes, options = [(LENGTH, 2)] * STEPS, ""
        if "shapes" in self.habits:
            is_batch_free = source != "fed back" and not any("kept" in x for x in self.setup)
            rows = self.pick(2, 3) if is_batch_free else 2
            sizes[1:3] = (LENGTH + 1, rows), (LENGTH + 2, 2)
            options = ", dynamic=True" * self.one_in(2)
        yield f"call = compile({callee}{options})"
        yield {"upstream": "u = weight(3)", "fed back": "y = [batch(2, 3)]"}.get(source, "")
        tracked = ", requires_grad=True" * self.one_in(4)
        learn = self.pick("learn(y)", "learn(y)", "learn(y[0])", "learn(y[-1])")
        changes = self.changes * ("settings" in self.habits or self.one_in(4))
        special = {self.random.randint(1, 2): self.pick(*changes)} if changes else {}
        for step, (length, rows) in enumerate(sizes):
            h = {"upstream": f"batch({rows}, 3) * u", "fed back": "y[0]"}
            xs = f"batch({length}, {rows}, 3{tracked})"
            call = (
                f"y = call({', '.join([xs, h.get(source, f'batch({rows}, 3)'), *self.arguments])})"
            )
            if step in special:
                yield special[step]
            if step == 2 and "modes" in self.habits and self.one_in(4):
                yield f"with torch.{self.pick('no_grad()', 'autocast(CPU)')}:".replace(
                    "CPU", "'cpu'"
                )
                call = indented(call)
            yield from [call, *self.late_changes * (step == 2), learn]


def with_definitions(script):
    """Puts before `script` the imports and the library's definitions that it needs."""
    needed, pending = set(), [script]
    while pending:
        names = set(re.findall(r"(?<![.\w])\w+", pending.pop())) & DEFINITIONS.keys() - needed
        needed |= names
        pending += (DEFINITIONS[name] for name in names)
    return "".join(text for name, text in DEFINITIONS.items() if name in needed) + "\n" + script


def write_script(random, habits=(), has_break=False):
    """With no `habits`, it picks a few. A break leaves each loop to be compiled on its own."""
    writer = Writer(random, habits)
    return f"# {', '.join(writer.habits)}\n" + with_definitions(writer.script(has_break))
