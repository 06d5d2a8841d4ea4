"""Random programs in which names share memory, and the data decides which.

The compiler may refuse these. It must not get them wrong.
"""

from fuzz.programs import spell_module

NAMES = "a", "b", "c"
SIMPLE = (
    "{0} += {x}",
    "{0} += {x}",
    "{0}[1:] = {1}[:-1].sin()",
    "{0} = {1}",
    "{0} = {1}[:]",
    "{0}, {1} = {1}, {0}",
    "{0} = {1} if {test} else {2} * 0.5",
    "{0} = {1} if {test} else {0} * 0.5",
    "{0} = ({1} + {x}).tanh()",
    "{0} = ({1} + {x}).tanh()",
    "total = total * 0.5 + {0}",
    "total = total * 0.5 + {0}",
    "items.append({0})",
)
HEADERS = "if {test}", "for x in xs", "for t in range(T)", "for t in range(n)"


def write_module(random):
    def fill(form):
        test = f"{random.choice(['x', 'total', *NAMES])}.sum() > 0.137"
        names = random.sample(NAMES, 3)
        return form.format(*names, test=test, x=random.choice(["x", "bias"]))

    def block(depth, jumps):
        for _ in range(random.randint(*((1, 2), (3, 5), (1, 2))[depth])):
            if depth < 2 and random.randint(0, 1 + 6 * depth) == 0:
                yield (header := fill(random.choice(HEADERS))) + ":"
                inner = [jumps[0], "break", "continue"] if header.startswith("for") else jumps
                yield from (f"    {line}" for line in block(depth + 1, inner))
            elif depth and random.randint(0, 9) == 0:
                yield fill("if {test}: ") + random.choice(jumps)
            else:
                yield fill(random.choice(SIMPLE))

    kept = random.sample([*NAMES, "first", "torch.stack(items).sum(0)"], random.randint(0, 2))
    result = f"return total, {', '.join(kept)}"
    lines = ["T, x, total, items = len(xs), xs[0], bias * 0, [bias]"]
    lines += ["first = a = bias * 1", "b, c = bias * 2, bias * 3"]
    lines += [*block(0, [result]), *block(0, [result]), result]
    inputs = {name: (shape, "f64", "dense", True) for name, shape in (("xs", "TH"), ("bias", "H"))}
    inputs["n"] = "", "i64", "dense", False
    text = spell_module({}, [{"T": 5, "H": 3}] * 2, inputs, [f"    {line}" for line in lines])
    return text + "\n\nMAY_BE_REFUSED = True\n"
