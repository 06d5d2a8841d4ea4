"""Random Python that the compiler may refuse, but must not get wrong.

In one kind, names share memory and the data decides which. In the other, a variable's type changes
from iteration to iteration and from path to path, so that loops are peeled and unrolled.
"""

import itertools
from dataclasses import dataclass

from fuzz.programs import spell_module

NAMES = "a", "b", "c"
TESTS = (
    *("x.sum() > 0.137", "total.sum() > 0.137", "(row({0}) + x).sum() > 0.137"),
    *("(row({0}) + x).sum() > 0.137", "n % 2 == 0", "k == n", "k % 2 == 0"),
)
BRANCHES = "if {test}", "if {test}", "if {test}", "try"
LOOPS = (
    *("for x in xs", "for x in xs", "for t in range(T)", "for t in range(n)"),
    *("for t in range(3)", "for x in [xs[1], xs[2]]", "while {i} < n", "while {i} < 4"),
    "while True",
)
HELPERS = """

def row(v):
    return 0 if v is None else v.sum(0) if torch.is_tensor(v) and v.dim() == 2 else v


def rows(v, x):
    return v if torch.is_tensor(v) and v.dim() == 2 else (row(v) + x * 0)[None]


MAY_BE_REFUSED = True
"""


@dataclass(frozen=True)
class Kind:
    start: str
    statements: tuple
    results: tuple

    def write_module(self, random):
        counters = (f"i{n}" for n in itertools.count())

        def fill(form, **more):
            test = random.choice(TESTS).format(random.choice(NAMES))
            names = random.sample(NAMES, 3)
            return form.format(*names, test=test, x=random.choice(["x", "bias"]), **more)

        def indented(lines):
            return [f"    {line}" for line in lines]

        def compound(depth, jumps):
            form, i = random.choice(random.choice([BRANCHES, LOOPS, LOOPS])), next(counters)
            first = [f"{i} += 1"] * form.startswith("while")
            first += [f"if {i} > n: break"] * (form == "while True")
            inner = [jumps[0], "break", "break", "continue"] if form in LOOPS else jumps
            yield from [f"{i} = 0"] * bool(first)
            yield fill(form, i=i) + ":"
            last = [fill("if {test}: ") + jump for jump in inner[:2] if random.randint(0, 2) == 0]
            yield from indented([*first, *block(depth + 1, inner), *last])
            if form == "try":
                yield f"finally: {fill(random.choice(self.statements))}"
            elif random.randint(0, 3) == 0:
                yield from ["else:", *indented(block(2, jumps))]

        def block(depth, jumps):
            for _ in range(random.randint(*((1, 2), (2, 4), (1, 2))[depth])):
                if depth < 2 and random.randint(0, 1 + 4 * depth) == 0:
                    yield from compound(depth, jumps)
                elif depth and random.randint(0, 5) == 0:
                    yield fill("if {test}: ") + random.choice(jumps)
                else:
                    yield fill(random.choice(self.statements))

        result = f"return total, {', '.join(random.sample(self.results, random.randint(0, 2)))}"
        lines = ["T, k, x, total, items = len(xs), 0, xs[0], bias * 0, [bias]", self.start]
        lines += [*compound(0, [result]), *block(0, [result]), "total = total + 1", result]
        inputs = {"xs": ("TH", "f64", "dense", True), "bias": ("H", "f64", "dense", True)}
        inputs["n"] = "", "i64", "dense", False
        return spell_module({}, [{"T": 5, "H": 3}] * 2, inputs, indented(lines)) + HELPERS


SHARED_MEMORY = Kind(
    "first = a = bias * 1; b, c = bias * 2, bias * 3",
    (
        *("{0} += {x}", "{0} += {x}", "{0}[1:] = {1}[:-1].sin()"),
        *("{0} = {1}", "{0} = {1}[:]", "{0}, {1} = {1}, {0}"),
        *("{0} = {1} if {test} else {2} * 0.5", "{0} = {1} if {test} else {0} * 0.5"),
        *["{0} = ({1} + {x}).tanh()", "total = total * 0.5 + {0}"] * 2,
        "items.append({0})",
    ),
    (*NAMES, "first", "torch.stack(items).sum(0)"),
)
# Zero is the only number: where it meets a tensor it takes that one's shape, which `row` sums away.
CHANGING_TYPES = Kind(
    "a, b, c = None, 0, bias * 2",
    (
        *("{0} = None", "{0} = 0", "{0} = {1}", "{0}, {1} = {1}, {0}"),
        *["{0} = {x} if {0} is None else ({0} * x).sin()", "{0} = (row({0}) + x).tanh()"] * 2,
        *("{0} = (row({1}) * x).sum()", "{0} = torch.stack([row({0}) + x, bias])"),
        *["{0} = torch.cat([rows({0}, x), x[None]])", "{0} = rows({0}, x) * x"] * 2,
        *["total = total * 0.5 + row({0})"] * 3,
        *("k += 1", "total = (total + k).sin()", "items.append(row({0}) * x)"),
    ),
    (*(f"row({name}) + bias" for name in NAMES), "k", "torch.stack(items).sum(0)"),
)
KINDS = SHARED_MEMORY, CHANGING_TYPES
