"""Random programs that aim at Triton's compiler. Most become one loop kernel each way.

They are made of what its faults have had in common: states that start equal or swap, constant
starts, reductions straight from loads, integers below zero, broadcast products, dots in each
precision, and rows and widths on both sides of every tile size.

A program is a few carries, each of one of the kinds below, and an update of each. In a template,
`{BH}` stands for a value of that kind, and `{shift}` for one of `NUMBERS["shift"]`.
"""

import re

from fuzz.programs import spell_module

INPUTS = {"xs": "TBH", "x": "BH", "w": "HH", "u": "HK", "bias": "H", "table": "RH", "scale": ""}
# A kind is a shape, but for "I" and "M", which are integers and booleans of shape BH, and "J",
# which is a position in each row. The numbers say how common each is.
KINDS = {"BH": 14, "B": 10, "I": 4, "M": 1, "J": 1, "BHK": 2, "H": 2, "HH": 1, "": 2}
ROWS = 1, 2, 3, 4, 7, 8, 8, 9, 15, 16, 16, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 257
WIDTHS = 2, 3, 4, 8, 15, 16, 16, 16, 17, 31, 32, 32, 32, 33, 48, 63, 64, 64, 65, 128, 129, 256, 513
# With the latter, short loops are unrolled as long ones are.
UNROLLINGS = {}, {}, *({"gpu_min_unrolled_trips": 1, "gpu_max_unrolled": n} for n in (2, 4))
TRIPS = 1, 2, 3, 3, 4, 4, 5, 5, 9
DEPTHS = 2, 5, 15, 16, 16, 17, 32
# The largest B * H, H in a matmul, and B * H * (H or K). Past these the compiler takes seconds.
MOST_ELEMENTS, MOST_DOT_WIDTH, MOST_PRODUCTS = 4200, 65, 9000
PRECISIONS = "f32", "f32", "f32", "tf32", "tf32", "f64", "f16", "bf16"

NUMBERS = {
    "shift": ["1", "3", "8", "16", "16", "32", "64", "128", "512"],
    "divisor": ["2", "2", "3", "4", "8", "16", "16", "-2", "-8"],
    "integer": ["torch.int8", "torch.uint8", "torch.int16", "torch.int32"],
    "compare": ["<", "<=", ">", ">=", "==", "!="],
    "axis": ["1", "2", "2"],
}
STARTS = {
    "BH": ["x", "x", "torch.zeros_like(x)", "torch.ones_like(x)", "x.sin()", "bias.expand(B, H)"],
    "B": ["x.new_zeros(B)", "x.new_zeros(B)", "x.new_ones(B)", "x.new_full([B], -2.0)", "x[:, 0]"],
    "I": ["{range}", "{range}", "tokens.new_zeros(B, H)"],
    "M": ["x > 0", "torch.zeros_like(x, dtype=torch.bool)"],
    "J": ["tokens[0] % H", "torch.zeros_like(tokens[0])"],
    "HH": ["w", "torch.eye(H, dtype=w.dtype)"],
    "BHK": ["x.new_zeros(B, H, K)", "x[:, :, None] * u"],
    "H": ["bias", "torch.zeros_like(bias)"],
    "": ["scale", "torch.zeros_like(scale)"],
}
# What stands for a kind that no carry has.
INSTEAD = {
    **{"BH": "row", "B": "row.mean(1)", "I": "{range}", "BHK": "(row[:, :, None] * u)"},
    **{"M": "(row > 0.137)", "J": "(token % H)", "H": "bias", "HH": "w", "": "scale"},
}
TERMS = {
    "BH": [
        *["{dot}"] * 7, *["{product}"] * 4, *["{by_integers}"] * 6, "{BH}", "{BH} * {BH}.sigmoid()",
        "{BH}.softmax(1)", "F.layer_norm({BH}, (H,), bias, eps=0.1)", "{B}[:, None] * bias",
        "{BH}.roll(1, 1)", "{BH}.flip(1)", "{BH}.roll(1, 0)", "{BH} - {BH}.mean(0)", "{BH}.erf()",
        "torch.cat([{BH}[:, 1:], {B}[:, None]], 1)", "torch.where(row > 0.137, {BH}, {BH} * 0.5)",
        "table[token]", "table[token] * {BH}", "{H} * row", "{} * row", "({BHK} * u).mean(2)",
        "{BHK}.logsumexp(2)", "torch.where((token > 1)[:, None], {BH}, row)",
        "{BH} * (torch.arange(H) < token[:, None] * 4)", "{BH} / (1 + {BH}.abs().amax())",
        "{BH}.gather(1, (token % H)[:, None]) * row", "F.pad({BH}[:, :-1], (1, 0))",
        "torch.where({M}, {BH}, row)", "{BH} * {M}", "{BH}.scatter(1, {J}[:, None], {B}[:, None])",
        "w[{J}] * {BH}", "{BH}[:, ::2].repeat_interleave(2, 1)[:, :H]", "{BH}.cummax(1)[0]",
        "{BH}.double().sin().to(x.dtype)", "xs[k % T].flip(0)", "{BH}.tril()",
        "{BH}.T.reshape(B, H)",
    ],
    "B": [
        *["{of_a_load}"] * 5, "{BH}.mean(1)", "{BH}.logsumexp(1)", "({BH} + row).amax(1)", "{B}",
        "{BH}[:, -1]", "{B} * {}", "{BH} @ bias / H", "{BHK}.mean((1, 2))", "{B}.cos() * token",
        "(1 + {BH}.sin() / H).double().prod(1).to(x.dtype)",  # eager rounds a half at every step
        "({integers}).sum(1).remainder(7) * scale",
        "{BH}.gather(1, {J}[:, None])[:, 0]", "row.max(1)[0] * {B}", "{B} * {M}.any(1)",
        "{M}.sum(1) * scale / H", "({integers}).amin(1).clamp(-3, 3) * {B}", "{BH}.var(1)",
    ],
    "I": ["{integers}", "{I} - {shift}", "{I} + token[:, None]", "{shift} - {I}", "{I} + {range}"],
    "M": [
        "{M} ^ (row > 0.137)", "~{M} | (row > 1)", "{M} & ({integers} {compare} 0)",
        "{M}.roll(1, 1)", "{M} != {M}.all(1, keepdim=True)", "{M}.any(0) & (row < 0.5)",
    ],
    "J": ["({J} - 3 * token) % H", "row.argmax(1)", "({integers}).argmin(1)", "{M}.sum(1) % H"],
    "HH": ["{HH}.T", "{HH} @ w / H**0.5", "{H}[:, None] * bias", "row.T @ {BH} / B"],
    "BHK": [
        "{BH}[:, :, None] * ({BH} @ u / H**0.5)[:, None]", "{BHK} * row.sigmoid()[:, :, None]",
        "{BHK}.softmax(1)", "{BHK} @ (u.T @ u) / H / K", "w @ {BHK} / H**0.5", "{BHK}",
    ],
    "H": ["{H} @ w / H**0.5", "{H}", "{BH}.mean(0)", "{H}.softmax(0)", "{H} * {}", "row.amax(0)"],
    "": [
        "{}.cos()", "{}", "{BH}.mean()", "{B}.amax()", "{H}.mean()", "row.amax()",
        "({BH}[:, :, None] * w).sum() / H / B**0.5",
    ],
}  # fmt: skip
PARTS = {
    "dot": [
        *["{BH} @ w / H**0.5"] * 3, "{BH} @ w.T / H**0.5", "({BH} @ u).tanh() @ u.T / H",
        "({BH} - {BH}.mean(0)) @ w / H**0.5", "{BH} @ ({BH}.T @ row) / H / B",
        "torch.mul(*(torch.cat([{BH}, row], 1) @ w.repeat(2, 2) / H).chunk(2, 1))",
        "({BHK} @ ({BH} @ u)[:, :, None]).squeeze(2) / H", "table[token] @ w / H**0.5",
        "{BH} @ {HH} / H**0.5", "({BH} @ {BH}.T / H).softmax(1) @ row",
    ],
    "product": [
        *["({BH}[:, :, None] * w).sum({axis}) / H**0.5"] * 2,
        *["({BH}[:, :, None] * w).sum({axis}) / (H**0.5 + {BH}.abs().amax())"] * 3,
        "({BH}[:, None] * w).sum({axis}) / H**0.5", "({BH}[:, :, None] * u).sum(2) / K**0.5",
        "({BH}[:, :, None] + w).logsumexp({axis})", "{BH}.cumsum(1) / H",
    ],
    "of_a_load": [*["row.sum(1)"] * 3, "row.amax(1)", "row.amin(1)", "row.prod(1)", "x.sum(1)"],
    "range": [
        "(torch.arange(H) - {shift}).expand(B, H)", "({shift} - torch.arange(H)).expand(B, H)",
        *["(torch.arange(B * H).view(B, H) - {shift})"] * 2,
        "(torch.arange(B) - {shift})[:, None].expand(B, H)",
        "(torch.arange(H) - {shift} * tokens[0][:, None])",
    ],
    "integers": [
        *["{I} % {divisor}"] * 3, "{I} // {divisor}", "{I}.div({divisor}, rounding_mode='trunc')",
        "{I}.fmod({divisor})", "{I} >> 2", "{I} & 7", "{I}.abs()", "{I}.clamp(-8, {shift})",
        "{I}.to({integer}).long()", "({I}.to({integer}) % 4).long()", "-{I}", "{I} * 2",
        "({I} {compare} -{shift}).long()", "({I} {compare} 0).long()", "({I} {compare} {I}).long()",
        "torch.where({I} {compare} 0, {I}, {range})", "({integers}) % {divisor}",
    ],
    "by_integers": [
        *["{BH} * ({integers}).clamp(-3, 3)"] * 2, "{BH} * (({integers}) % 5)",
        "row.gather(1, ({integers}) % H)", "bias[({integers}) % H] * {BH}",
        "torch.where(({integers}) {compare} 1, row, {BH})",
    ],
}  # fmt: skip
# How a carry `c` takes in terms `a` and `b`. Nothing stands between `c` and `a` in the bare ones.
SQUASHED = "(c + a).tanh()", "0.5 * c + (a).sin()", "(a + b).sin()"
BARE = "c + (a)", "c - (a)", "c * (a)", "0.9 * c + (a)", "torch.maximum(c, a)", "(a) - c", "a"
LOOPS = [
    *[["for row, token in zip(xs, tokens):"]] * 5,
    ["for t in range(T - 1, -1, -1):", "row, token = xs[t], tokens[t]"],
    ["while k < n + 2:", "row, token, k = xs[k % T], tokens[k % T], k + 1"],
    ["while k < 2 or (k < 6 and c0.sin().mean() > 0.013):", "row, token, k = x, tokens[0], k + 1"],
    ["for row, token in [(xs[0], tokens[0])]:"],  # no loop: a kernel of straight-line code
]  # fmt: skip
INNER = "if token[0] > 1:", "if k > 1:", "if scale > 0:", "for _ in range(n):", "for _ in range(9):"
EXITS = "break", "continue"
# For `IndexingWriter`: terms that are scatters or whose gradients are, and loops of varying length.
LOOKUPS = {
    "BH": [
        "{BH}[token % B]", "{BH}.gather(1, ({integers}) % H)", "w[{J}] * {BH}",
        "{BH}.index_add(0, token % B, row) / B", "row[token % B, {J}][:, None] * bias",
        "{BH}.scatter_add(1, ({integers}) % H, row) / H",
        "torch.zeros_like(x).index_add(0, token % B, row) / B",
    ],
    "B": ["row[torch.arange(B), {J}]", "{BH}[torch.arange(B), token % H]", "w[{J}, token % H]"],
    "H": ["{H}[({integers})[0] % H]"],
}  # fmt: skip
NESTS = [
    ["for _ in range(token[0]):"],
    ["for i in range(token[-1] % 3):", "for _ in range(i + token[0] % 2):"],
    ["if token[0] > 1:", "for _ in range(token[-1]):"],
]
# Each writes some of `cells`, a table of B by 4 by 4, from their neighbours.
FILLS = [
    ["for j in range(1, T % 3 + 2):", "    cells[:, i, j] = (cells[:, i, j - 1] + {B}).sin()"],
    ["for j in range(token[0] % 5):", "    cells[:, i, j] += (cells[:, i - 1, j] + {B}).tanh()"],
    ["if token[0] > 1:", "    cells[:, token[-1] % 4, i] = cells[:, i].sum(1).sin() - {B}"],
    ["cells[torch.arange(B), i, token % 4] = (cells[:, i - 1, i] + {B}).sin()"],
]


class Writer:
    def __init__(self, random):
        self.random, self.pick = random, random.choice
        kinds = random.choices([*KINDS], [*KINDS.values()], k=self.pick((1, 1, 1, 2, 2, 3)))
        kinds += [kinds[0]] * (random.random() < 0.35)  # a twin, to start equal or to swap with
        self.carries = {f"c{i}": kind for i, kind in enumerate(kinds)}

    def fill(self, template):
        return re.sub(r"\{(\w*)\}", lambda hole: self.fill(self.choose(hole[1])), template)

    def choose(self, hole):
        if hole not in KINDS:
            return self.pick((NUMBERS | PARTS)[hole])
        return self.pick(self.of_kind(hole) or [INSTEAD[hole]])

    def of_kind(self, kind):
        return [name for name in self.carries if self.carries[name] == kind]

    def term(self, kind):
        return self.fill(self.pick(TERMS[kind]))

    def starts(self):
        for name, kind in self.carries.items():
            first = self.of_kind(kind)[0]
            is_equal = name != first and self.random.random() < 0.7
            yield f"{name} = {first if is_equal else self.fill(self.pick(STARTS[kind]))}"

    def update(self, name, may_be_bare):
        kind = self.carries[name]
        is_bare = may_be_bare and self.random.random() < (0.8 if kind == "B" else 0.2)
        form = "a" if kind in ("I", "M", "J") else self.pick(BARE if is_bare else SQUASHED)
        value = re.sub(r"\b[abc]\b", lambda x: name if x[0] == "c" else self.term(kind), form)
        if (twin := self.pick(self.of_kind(kind))) == name or self.random.random() < 0.3:
            return f"{name} = {value}"
        swap, shift = f"{twin}, {value}", f"{value}, {name}"
        return f"{name}, {twin} = {self.pick((swap, shift, shift))}"

    def lines(self):
        header, *body = self.pick(LOOPS)
        for name in self.random.sample([*self.carries], len(self.carries)):
            is_a_copy = self.of_kind(self.carries[name])[0] != name and self.random.random() < 0.6
            body += [] if is_a_copy else [self.update(name, may_be_bare=True)]
            if self.random.random() < 0.17:
                body += [self.pick(INNER), "    " + self.update(name, may_be_bare=False)]
        if self.random.random() < 0.06 and "xs[0]" not in header:
            body += ["if row.mean() > 0.05:", f"    {self.pick(EXITS)}", self.update("c0", False)]
        stacks = header.startswith("for") and "if row.mean() > 0.05:" not in body
        stacks = stacks and self.random.random() < 0.4
        if stacks:
            kind = self.pick([*self.carries.values(), "BH"])
            output = self.pick([self.fill(f"{{{kind}}}"), self.term(kind)])
            body.insert(self.pick((len(body), header.startswith("for t"))), f"ys.append({output})")
        yield "(T, B, H), K, k, ys = xs.shape, u.shape[1], torch.zeros_like(n), []"
        yield from (*self.starts(), header, *("    " + line for line in body))
        yield f"return {'torch.stack(ys), ' * stacks}{', '.join(self.carries)},"

    def sizes(self, text):
        """Of all the sizes at which `text` stays cheap, one at random."""
        has_cube = "BHK" in self.carries.values() or re.search(r"None\] [*+] [wu]|\.cum", text)
        has_square = "HH" in self.carries.values() or "@" in text
        while True:
            rows, width, depth = map(self.pick, (ROWS, WIDTHS, DEPTHS))
            if "None] * w" in text and self.random.random() < 0.4:  # a tensor core's own sizes
                rows, width = self.pick((16, 17, 32)), 16
            if (
                rows * width <= MOST_ELEMENTS
                and (max(width, rows * (".T / H" in text)) <= MOST_DOT_WIDTH or not has_square)
                and (rows * width * max(width, depth) <= MOST_PRODUCTS or not has_cube)
            ):
                return {"B": rows, "H": width, "K": depth, "T": self.pick(TRIPS), "R": 5}


class IndexingWriter(Writer):
    """Its kernels hold tapes of inner loops, and tables that they scatter to."""

    def term(self, kind):
        looks_up = kind in LOOKUPS and self.random.random() < 0.5
        return self.fill(self.pick((LOOKUPS if looks_up else TERMS)[kind]))

    def lines(self):
        *lines, returned = super().lines()
        nest = [*self.pick(NESTS), self.update(self.pick([*self.carries]), may_be_bare=False)]
        body = ["    " * depth + line for depth, line in enumerate(nest)]
        body += ["i = token[0] % 4", *map(self.fill, self.pick(FILLS))]
        yield from ("cells = x[:, :1, None].repeat(1, 4, 4)", *lines)
        yield from ("    " + line for line in body)
        yield returned + " cells"


def write_module(random, writer_class=Writer):
    writer, pick = writer_class(random), random.choice
    lines = ["    " + line for line in writer.lines()]
    sizes, precision = writer.sizes("\n".join(lines)), pick(PRECISIONS)
    needs_gradient = random.random() < 0.7  # a tape gives a value one more use, which hides faults
    inputs = {"tokens": ("TB", "i64", "dense", False), "n": ("", "i64", "dense", False)}
    for name, shape in INPUTS.items():
        layout = pick(("dense",) * 10 + ("transposed", "sliced")) if shape else "dense"
        is_tracked = needs_gradient and (name == "x" or random.random() < 0.6)
        inputs[name] = shape, precision.replace("tf32", "f32"), layout, is_tracked
    policy = pick(("auto",) * 10 + ("state", "state", "sqrt", 2))
    options = {"checkpoint": policy, "dynamic": random.random() < 0.05}
    # A loop is laid out by thread however small its matrices are, or as usual, or never.
    tuning = pick([{"gpu_min_thread_matrix_lanes": n} for n in (0, 0, 2**30)] + [{}])
    tuning |= pick(UNROLLINGS)
    settings = f"\n\nTF32 = {precision == 'tf32'}\nTUNING = {tuning}\n"
    return spell_module(options, [sizes, sizes], inputs, lines) + settings
