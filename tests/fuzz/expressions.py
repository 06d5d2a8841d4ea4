"""Random expressions of a given type, as source text.

A shape is a string with a letter for each axis, and the program has a variable for each letter.
Floats are compared only across an odd gap, so that no branch hangs on a rounding.
"""

from dataclasses import dataclass, field, replace

ROWS = 5  # the size "R", of whatever is indexed by a value
SHAPES = "BH", "BH", "BH", "H", "B", "", "RH", "HH", "TBH"
FLOATS = "bf16", "f16", "f32", "f64"

UNARY = (
    "{}.tanh()",
    "{}.sin()",
    "{}.sigmoid()",
    "(-{})",
    "({} * 0.5)",
    "({} - 0.31).abs()",
    "({} + 0.17).relu()",
    "{}.clamp(-0.63, 0.77)",
    "{}.erf()",
    "F.softplus({})",
    "F.gelu({})",
    "(-{}.square()).exp()",
    "({} ** 2 + 1).rsqrt()",
    "({} ** 2).log1p()",
    "{}.detach()",
    "({}.cos() + 2).lgamma()",  # an extern
)
BINARY = (
    "({} + {})",
    "({} + {})",
    "({} - {})",
    "({}.tanh() * {})",
    "({} * {}.cos())",
    "({} / (2 + {}.sin()))",
    "torch.maximum({}, {} + 0.13)",
)
ALONG_AN_AXIS = "{}.softmax({})", "{}.log_softmax({})", "{}.cumsum({})", "{}.flip({})"
ALONG_AN_AXIS += "{}.roll(1, {})", "F.normalize({} + 3, dim={})"
REDUCTIONS = "{}.sum({})", "{}.cos().prod({})"
NONEMPTY_REDUCTIONS = "{}.mean({})", "{}.mean({})", "{}.amax({})", "{}.logsumexp({})"
NONEMPTY_REDUCTIONS += "{}.min({}).values", "{}.select({}, 0)", "{}.select({}, -1)"


@dataclass(frozen=True)
class Variable:
    name: str
    shape: str = ""
    dtype: str = "int"  # one of FLOATS, "i64", or "int" for Python's own
    # Or "state", which is assigned to, "buffer", which is written to, "array" or "outer array".
    role: str = "constant"


@dataclass
class Expressions:
    random: object
    sizes: dict
    dtypes: list  # the floating-point types of this program
    variables: list = field(default_factory=list)  # those in scope

    def pick(self, *choices):
        return self.random.choice(choices)

    def one_in(self, n):
        return self.random.randint(1, n) == n

    def some(self, test):
        """A variable that passes `test`, more often a recent one, or None."""
        found = [v for v in reversed(self.variables) if test(v)]
        return self.pick(*found[:3], *found[:5], *found) if found else None

    def spell(self, shape):
        return f"[{', '.join(shape)}]"

    def tensor(self, shape, dtype, depth=2):
        if dtype == "i64":
            return self.integers(shape, depth)
        if depth == 0:
            return self.leaf(shape, dtype)
        forms = [self.unary, self.binary, self.binary, self.binary, self.masked, self.scaled]
        forms += [self.lookup, self.pick(self.cast, self.chosen, self.recomputed, self.guarded)]
        if shape:
            forms += [self.along_an_axis, self.matmul, self.pick(self.spliced, self.scattered)]
        return self.pick(*forms)(shape, dtype, self.random.randint(0, depth - 1))

    def operand(self, shape, dtypes):
        """Mostly one that needs no reduction, so that many loops have independent rows."""
        tests = [lambda have: have == shape, lambda have: have and set(have) <= set(shape)]
        tests += [lambda have: set(shape) <= set(have), lambda have: True]
        for test in tests[self.pick(0, 0, 0, 0, 1, 1, 2, 3) :]:
            if found := self.some(lambda v, test=test: v.dtype in dtypes and test(v.shape)):
                return found
        raise AssertionError("the inputs are always in scope")

    def leaf(self, shape, dtype):
        variable = self.operand(shape, FLOATS)
        text, have = variable.name, variable.shape
        if variable.role in ("array", "outer array"):
            text, have = self.pick(
                (f"{text}.read({self.index()})", have[1:]), (f"{text}.stack()", have)
            )
        text = self.fit(text, have, shape, self.reduced)
        return text if variable.dtype == dtype else f"{text}.to({dtype})"

    def reduced(self, text, axis, size):
        if size == "R" and self.one_in(2):
            return f"{text}[{':, ' * axis}{self.index()}]"
        forms = NONEMPTY_REDUCTIONS * bool(self.sizes[size]) + REDUCTIONS
        return self.pick(*forms).format(text, axis)

    def fit(self, text, have, shape, reduced):
        """Drop the axes that `shape` lacks, put the rest in order, and broadcast."""
        places = []
        for size in have:
            free = [i for i, wanted in enumerate(shape) if wanted == size and i not in places]
            if free:
                places.append(self.pick(*free))
            else:
                text = reduced(text, len(places), size)
        if places != sorted(places):
            text += f".permute({[places.index(i) for i in sorted(places)]})"
        if len(places) < len(shape):
            index = ", ".join(":" if i in places else "None" for i in range(len(shape)))
            is_trailing = min(places, default=len(shape)) == len(shape) - len(places)
            text += f"[{index}]" * (not is_trailing) + f".expand({self.spell(shape)})"
        return text

    def unary(self, shape, dtype, depth):
        return self.pick(*UNARY).format(self.tensor(shape, dtype, depth))

    def binary(self, shape, dtype, depth):
        """The second operand may broadcast, and be promoted."""
        other = shape[self.pick(0, 0, 1, 2) :]
        narrower = self.pick(*(d for d in self.dtypes if FLOATS.index(d) <= FLOATS.index(dtype)))
        operands = self.tensor(shape, dtype, depth), self.tensor(other, narrower, depth)
        return self.pick(*BINARY).format(*operands)

    def masked(self, shape, dtype, depth):
        mask, x = self.mask(shape, depth), self.tensor(shape, dtype, depth)
        if self.one_in(3):
            return f"{x}.masked_fill({mask}, 0.25)"
        return f"torch.where({mask}, {x}, {self.leaf(shape, dtype)})"

    def scaled(self, shape, dtype, depth):
        return f"({self.tensor(shape, dtype, depth)} / ({self.number()} % 3 + 1))"

    def cast(self, shape, dtype, depth):
        return f"{self.tensor(shape, self.pick(*self.dtypes, 'i64'), depth)}.to({dtype})"

    def chosen(self, shape, dtype, depth):
        first, second = self.tensor(shape, dtype, depth), self.leaf(shape, dtype)
        if self.one_in(2):
            return f"cond({self.mask('', 0)}, lambda: {first} + 1, lambda: {second} * 2)"
        return f"({first} + 1 if {self.condition()} else {second} * 2)"

    def guarded(self, shape, dtype, depth):
        """The side that is not taken would give NaN, and read out of range."""
        x, i = self.leaf(shape, dtype), self.number()
        row = f"{self.leaf('R' + shape, dtype)}[{i} + 3]"
        return self.pick(
            f"({x}.sqrt() if ({x} > 0.11).all() else {x} * 2)",
            f"({row} + 1 if {i} < {ROWS - 3} else {x} * 2)",
        )

    def recomputed(self, shape, dtype, depth):
        factor, argument = self.tensor(shape, dtype, depth), self.leaf(shape, dtype)
        return f"recompute(lambda u: u.sin() * {factor})({argument})"

    def along_an_axis(self, shape, dtype, depth):
        x = self.tensor(shape, dtype, depth)
        if self.one_in(4):
            return self.pick(
                f"{x}.flatten().flip(0).reshape({self.spell(shape)})",
                f"{x}.transpose(0, -1).reshape({self.spell(shape)})",
                f"F.layer_norm({x}, ({shape[-1]},), eps=0.1)",
            )
        return self.pick(*ALONG_AN_AXIS).format(x, self.random.randrange(len(shape)))

    def matmul(self, shape, dtype, depth):
        inner = self.pick("H", "H", "H", "B", "R")
        left = self.tensor(shape[:-1] + inner, dtype, depth)
        return f"({left} @ {self.leaf(inner + shape[-1], dtype)} / 4)"

    def spliced(self, shape, dtype, depth):
        x, y = self.tensor(shape, dtype, depth), self.leaf(shape, dtype)
        return self.pick(
            f"torch.cat([{x}[..., 1:], {y}[..., :1]], -1)",
            f"torch.cat([{x}[::2], {y}[1::2]])",
            f"torch.mul(*torch.cat([{x}, {y}], -1).tanh().chunk(2, -1))",
            f"F.pad({x}, (1, 0))[..., :-1]",
            f"torch.stack([{x}, {y}], -1).sin().sum(-1)",
        )

    def lookup(self, shape, dtype, depth):
        split = self.random.randint(0, min(len(shape), 1))
        table = self.tensor("R" + shape[split:], dtype, depth)
        if not split:
            return f"{table}[{self.index()}]"
        rows = self.rows(shape[0])
        forms = [f"{table}[{rows}]", f"{table}.index_select(0, {rows})"]
        forms += [f"{table}.gather(0, {self.rows(shape)})"]
        forms += [f"F.embedding({rows}, {table}, padding_idx=1)"] * (len(shape) == 2)
        return self.pick(*forms)

    def scattered(self, shape, dtype, depth):
        table, source = self.leaf("R" + shape[1:], dtype), self.tensor(shape, dtype, depth)
        added = self.pick(
            f"{table}.index_add(0, {self.rows(shape[0])}, {source})",
            f"{table}.scatter_add(0, {self.rows(shape)}, {source})",
        )
        return self.fit(added, "R" + shape[1:], shape, self.reduced)

    def integers(self, shape, depth):
        """None is negative."""
        if depth and self.one_in(2):
            x = self.integers(shape, depth - 1)
            return self.pick(
                f"(({x} * 3 + {self.number()}) % 7)", f"({x} // 2 + {self.mask(shape, 0)})"
            )
        variable = self.operand(shape, ["i64"])
        return self.fit(variable.name, variable.shape, shape, "{}.sum({})".format)

    def rows(self, shape):
        return f"({self.integers(shape, 1)} % R)"

    def number(self):
        variable = self.some(lambda v: v.dtype == "int")
        return variable.name if variable and not self.one_in(5) else self.pick("2", "int(n)", "T")

    def index(self):
        return self.rows("") if self.one_in(4) else f"{self.number()} % R"

    def mask(self, shape, depth):
        if self.one_in(3):
            return f"({self.integers(shape, depth)} % 3 {self.pick('==', '!=')} 1)"
        x = self.tensor(shape, self.pick(*self.dtypes), depth)
        return f"({x} {self.pick('>', '<')} {self.pick(0.137, -0.213, 0.591)})"

    def condition(self, depth=1):
        if depth and self.one_in(4):
            form = self.pick("({} and {})", "({} or {})", "(not {} or {})")
            return form.format(self.condition(0), self.condition(0))
        match self.pick("tensor", "tensor", "rows", "number"):
            case "tensor":
                return self.mask("", 0)
            case "rows":
                return f"{self.mask('B', 0)}.{self.pick('any', 'all')}()"
        return f"({self.number()} {self.pick('% 2 == 0', '> 1', '== 2')})"

    def enter_function(self):
        """A function can read what is outside it, but not assign to it."""
        inside = {"state": "constant", "array": "outer array"}
        self.variables = [replace(v, role=inside.get(v.role, v.role)) for v in self.variables]
