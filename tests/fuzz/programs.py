"""Random well-typed programs, as the source of a module that `differential.check` can run."""

import contextlib
import itertools
import re
from dataclasses import dataclass, field

from fuzz.expressions import FLOATS, ROWS, SHAPES, Expressions, Variable

POLICIES = "auto", "auto", "state", "sqrt", 2, 3
SIZES = {
    "B": (3, 2, 2, 3, 5, 1, 0, 17),
    "H": (4, 3, 2, 5, 7, 16, 1, 0, 33),
    "T": (3, 2, 4, 5, 7, 1, 0),
}
DTYPES = [["f64"]] * 6 + [["f32", "f64"]] * 3 + [["f32"], ["f16", "f32"], ["bf16", "f32"]]
# These take several warps, and several programs.
WIDE_SIZES = {"B": (3, 16, 19, 33, 70), "H": (5, 16, 24, 32, 33, 64), "T": (3, 4, 5)}
WIDE_DTYPES = [["f32"]] * 4 + [["f64"], ["f32", "f64"], ["f16", "f32"], ["bf16", "f32"]]
INPUTS = {"w": "HH", "table": "RH", "bias": "H", "xs": "TBH", "x": "BH"}
LAYOUTS = "dense", "dense", "dense", "dense", "transposed", "sliced"
BUDGETS = 2, 2, 3, 3, 4, 5, 7  # of statements. A large program takes as long as many small ones.
MOST_DEPTH = 3

HEADER = """\
import torch
import torch.nn.functional as F
from torch import bfloat16 as bf16, float16 as f16, float32 as f32, float64 as f64, int64 as i64

from tritongrad import TensorArray, cond, gradients, recompute, scan, while_loop
"""


@dataclass
class Statements(Expressions):
    budget: int = 0  # of statements
    lines: list = field(default_factory=list)
    depth: int = 0
    jumps: tuple = ()  # the statements that may leave this block early
    names: object = field(default_factory=itertools.count)

    def emit(self, line):
        self.lines.append("    " * (self.depth + 1) + line)

    def fresh(self, shape=None, dtype=None, role="constant"):
        shape = self.pick(*SHAPES) if shape is None else shape
        dtype = dtype or self.pick(*self.dtypes)
        prefix = "k" if dtype == "int" else role[0]
        return Variable(f"{prefix}{next(self.names)}", shape, dtype, role)

    def define(self, variable, text):
        self.emit(f"{variable.name} = {text}")
        self.variables.append(variable)
        return variable

    def value(self, like):
        """Never a view of a buffer: a write to what a branch may have passed on is refused."""
        text = self.tensor(like.shape, like.dtype)
        buffers = {v.name for v in self.variables if v.role == "buffer"}
        return text if buffers.isdisjoint(re.findall(r"\w+", text)) else f"{text}.clone()"

    @contextlib.contextmanager
    def block(self, header, *variables, jumps=None):
        self.emit(f"{header}:")
        outer = self.variables, self.jumps
        self.variables = [*self.variables]
        if header.startswith("def"):
            self.enter_function()
        self.variables += variables
        self.jumps = self.jumps if jumps is None else jumps
        self.depth += 1
        yield
        self.depth -= 1
        self.variables, self.jumps = outer

    def statements(self, most=2):
        """The last changes some state, so that the others matter."""
        for _ in range(self.random.randint(0, most)):
            self.statement()
        self.assign()

    def statement(self):
        if self.budget <= 0:
            return None
        self.budget -= 1
        if self.depth < MOST_DEPTH and self.one_in(2 + self.depth):
            return self.compound()
        forms = [self.assign, self.declare, self.write, self.write, self.count, self.store]
        return self.pick(*forms, *[self.jump] * 3 * bool(self.jumps and self.depth))()

    def compound(self):
        self.budget -= 1
        python = (
            self.branch,
            self.branch,
            self.for_loop,
            self.for_loop,
            self.for_loop,
            self.while_loop,
        )
        combinators = self.scan, self.scan, self.bounded_while, self.function
        known = len(self.variables)
        self.pick(*python, *combinators)()
        for result in self.variables[known:]:
            if result.role == "constant" and result.dtype in FLOATS:
                self.absorb(result)

    def absorb(self, result):
        """A result that no state depends on would be dead code, and test nothing."""
        state = self.some(lambda v: v.role == "state" and v.dtype in FLOATS)
        term = self.fit(result.name, result.shape, state.shape, self.reduced)
        self.emit(f"{state.name} = {state.name} + {term}.sin().to({state.dtype})")

    def declare(self):
        variable = (
            self.fresh(role="state") if not self.one_in(5) else self.fresh("B", "i64", "state")
        )
        return self.define(variable, self.value(variable))

    def assign(self):
        target = self.some(lambda v: v.role == "state" and v.dtype != "int") or self.declare()
        twin = self.some(
            lambda v: (
                v != target and (v.shape, v.dtype, v.role) == (target.shape, target.dtype, "state")
            )
        )
        name, value = target.name, self.value(target)
        if twin and self.one_in(3):
            self.emit(f"{name}, {twin.name} = {twin.name}, {value}")
        elif target.dtype == "i64":
            self.emit(f"{name} = ({name} + {value}) % 11")
        else:
            forms = f"({name} + {value}).tanh()", f"0.5 * {name} + {value}.sin()"
            self.emit(f"{name} = {self.pick(*forms, *forms, value)}")

    def count(self):
        if counter := self.some(lambda v: v.dtype == "int" and v.role == "state"):
            self.emit(f"{counter.name} = ({counter.name} + {self.number()} + 1) % 9")
        else:
            self.define(self.fresh("", "int", "state"), "0")

    def write(self):
        target = self.some(lambda v: v.role == "buffer")
        if not target:
            target = self.fresh(self.pick("RH", "RH", "BH", "TBH"), role="buffer")
            self.define(target, f"{self.leaf(target.shape, target.dtype)}.clone()")
        name, shape, dtype = target.name, target.shape, target.dtype
        if len(shape) > 1 and self.one_in(5):  # a view, which later writes go through
            views = [(shape[::-1], f"{name}.transpose(0, -1)")]
            views += [(shape[1:], f"{name}[-1]")] * bool(self.sizes[shape[0]])
            shape, text = self.pick(*views)
            name = (target := self.define(self.fresh(shape, dtype, "buffer"), text)).name
        if shape[0] == "R" and not self.one_in(4):
            row = self.value(Variable("", shape[1:], dtype))
            rows = self.value(Variable("", "B" + shape[1:], dtype))
            forms = [f"{name}[{self.index()}] {op} {row}" for op in ("=", "=", "+=")]
            return self.emit(self.pick(*forms, f"{name}.index_add_(0, {self.rows('B')}, {rows})"))
        value = self.value(target)
        return self.emit(
            self.pick(
                f"{name}.add_({value}.sin())",
                f"{name}.mul_({value}.cos())",
                f"{name}.copy_({value})",
                f"{name}.tanh_()",
                f"{name}[..., 1:] = {value}[..., :-1]",
                f"{name}[::2].mul_(0.5)",
                f"{name}.masked_fill_({self.mask(shape, 0)}, 0.75)",
            )
        )

    def store(self):
        array = self.some(lambda v: v.role == "array")
        if not array:
            array = self.fresh("RH", role="array")
            self.define(array, f"TensorArray.unstack({self.value(array)})")
        row = self.value(Variable("", "H", array.dtype))
        self.emit(f"{array.name} = {array.name}.write({self.index()}, {row})")

    def jump(self):
        with self.block(f"if {self.condition()}"):
            if self.one_in(3):
                self.assign()
            self.emit(self.pick(*self.jumps))

    def branch(self):
        with self.block(f"if {self.condition()}"):
            self.statements()
        if self.one_in(4):
            with self.block(f"elif {self.condition()}"):
                self.statements(0)
        if self.one_in(2):
            with self.block("else"):
                self.statements(1)

    def for_loop(self):
        i, row = self.fresh("", "int"), self.fresh(self.pick("BH", "BH", "H"))
        rows, tokens = self.leaf("T" + row.shape, row.dtype) + " * 1", self.fresh("B", "i64")
        header, *variables = self.pick(
            (f"{row.name} in {rows}", row),
            (f"{i.name}, {row.name} in enumerate({rows})", i, row),
            (f"{row.name}, {tokens.name} in zip({rows}, tokens)", row, tokens),
            (f"{row.name} in reversed({rows})", row),
            (f"{i.name} in range(T)", i),
            (f"{i.name} in range(n)", i),
            (f"{i.name} in range({self.number()} % 4, 0, -1)", i),
            (f"{i.name} in range({self.pick(2, 9)})", i),
        )
        self.loop(f"for {header}", variables)

    def while_loop(self):
        """It counts its iterations first, so that it ends. Seventy outgrow a tape."""
        k = self.define(self.fresh("", "int"), "0").name
        most = self.pick("n", "n", "4", "T", "n + 1", "n * 20" if self.depth == 0 else "3")
        if self.one_in(3):
            self.loop("while True", [], f"{k} += 1", f"if {k} > {most}: break")
        else:
            test = self.pick("", f" and ({k} < 2 or {self.condition(0)})")
            self.loop(f"while {k} < {most}{test}", [], f"{k} += 1")

    def loop(self, header, variables, *first):
        items = self.one_in(3) and self.fresh(self.pick("BH", "H", ""))
        if items:
            self.emit(f"{items.name} = [{self.value(items)}]")
        with self.block(header, *variables, jumps=(*self.jumps[:1], "break", "continue")):
            for line in first:
                self.emit(line)
            self.statements(3)
            if items:
                self.emit(f"{items.name}.append({self.value(items)})")
        if self.one_in(6):
            with self.block("else"):
                self.statements(0)
        if items:
            uses = "torch.stack({}).mean(0)", "torch.stack({}).sin().sum(0)", "{}[-1]"
            self.define(self.fresh(items.shape, items.dtype), self.pick(*uses).format(items.name))

    def policy(self):
        return f", checkpoint={self.pick(*POLICIES)!r}" * self.one_in(2)

    def scan(self):
        name, shape = f"step{next(self.names)}", self.pick("BH", "BH", "H", "B")
        carry, x, y = self.fresh(role="state"), self.fresh(shape), self.fresh(shape)
        with self.block(f"def {name}({carry.name}, {x.name})", x, carry, jumps=()):
            self.statements()
            self.emit(f"return {carry.name}, {self.value(y)}")
        xs, options = Variable("", "T" + shape, x.dtype), ", reverse=True" * self.one_in(3)
        call = f"scan({name}, {self.value(carry)}, {self.value(xs)}{options}{self.policy()})"
        results = self.fresh(carry.shape, carry.dtype), self.fresh("T" + shape, y.dtype)
        self.emit(f"{results[0].name}, {results[1].name} = {call}")
        self.variables += results

    def bounded_while(self):
        name, i, carry = f"body{next(self.names)}", self.fresh("", "i64"), self.fresh(role="state")
        with self.block(f"def {name}({i.name}, {carry.name})", i, carry, jumps=()):
            self.statements()
            self.emit(f"return {i.name} + 1, {carry.name}")
        test = self.pick("i < n", "i < n + 3", "(i < 2) | (h.sum() > 0.137)")
        start = f"(torch.zeros_like(n), {self.value(carry)})"
        options = f"max_iterations={self.pick(6, 6, 2, 'n')}{self.policy()}"
        call = f"while_loop(lambda i, h: {test}, {name}, {start}, {options})[1]"
        self.define(self.fresh(carry.shape, carry.dtype), call)

    def function(self):
        name, u = f"part{next(self.names)}", self.fresh(role="state")
        with self.block(f"def {name}({u.name})", u, jumps=(f"return {u.name}.cos()",)):
            self.variables = [v for v in self.variables if v.role not in ("buffer", "outer array")]
            self.statements()
            self.emit(f"return {u.name}")
        argument = f"{self.value(u)} + scale"  # so that it requires grad
        self.define(given := self.fresh(u.shape, u.dtype), f"({argument}).to({u.dtype})")
        v = given.name
        gradient = f"gradients(({name}({v}) * {v}).sum(), {v})[0]"
        call = self.pick(
            f"{name}({v})", f"recompute({name})({v})", f"recompute({name})({v})", gradient
        )
        self.define(self.fresh(u.shape, u.dtype), call)


def write_module(random, is_wide=False):
    size_choices, dtypes = (WIDE_SIZES, WIDE_DTYPES) if is_wide else (SIZES, DTYPES)
    sizes = {axis: random.choice(choices) for axis, choices in size_choices.items()} | {"R": ROWS}
    writer = Statements(random, sizes, random.choice(dtypes), budget=random.choice(BUDGETS))
    inputs = {"tokens": ("TB", "i64", "dense", False), "n": ("", "i64", "dense", False)}
    inputs["scale"] = "", writer.dtypes[-1], "dense", True
    for name, shape in INPUTS.items():
        inputs[name] = (
            shape,
            writer.pick(*writer.dtypes),
            writer.pick(*LAYOUTS),
            not writer.one_in(5),
        )
    writer.variables += [Variable(name, *spec[:2]) for name, spec in inputs.items()]
    writer.emit("(T, B, H), R = xs.shape, len(table)")
    for _ in range(random.randint(1, 2)):
        state = writer.fresh(role="state")
        writer.define(state, writer.leaf(state.shape, state.dtype))
    for _ in range(random.randint(0, 2)):
        writer.pick(writer.write, writer.write, writer.count, writer.store)()
    results = [v for v in writer.variables if v.role != "constant"]
    spelled = [v.name + ".stack()" * (v.role == "array") for v in results]
    writer.jumps = (f"return {', '.join(spelled)},",)
    writer.compound()
    while writer.budget > 0:
        writer.statement()
    later = [v for v in writer.variables if v.role != "constant" and v not in results]
    writer.variables = [v for v in writer.variables if v not in later]
    for variable in later:
        if variable.role != "array" and variable.dtype in FLOATS:
            writer.absorb(variable)
    writer.emit(writer.jumps[0])

    options = {"checkpoint": writer.pick("auto", "auto", *POLICIES), "dynamic": writer.one_in(6)}
    grown = {axis: n + (options["dynamic"] and n > 1 and axis != "R") for axis, n in sizes.items()}
    chunks = 2 if len(writer.lines) % 3 == 0 else None  # of each loop that can run parallel in time
    return spell_module(options, [sizes, grown], inputs, writer.lines) + f"\n\nCHUNKS = {chunks}\n"


def spell_module(options, sizes, inputs, lines):
    """`sizes` are those of two calls, and an input is (shape, dtype, layout, requires_grad)."""
    constants = f"OPTIONS = {options}", f"SIZES = {sizes}", f"INPUTS = {inputs}"
    return "\n".join([HEADER, *constants, f"\n\ndef program({', '.join(inputs)}):", *lines, ""])
