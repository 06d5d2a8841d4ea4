"""Random loops that are linear in their state, or whose backward is, to run parallel in time.

Their lengths are a few chunks of a few iterations, with and without a remainder.
"""

import re

from fuzz.programs import spell_module

ROWS = 1, 1, 2, 3, 8, 33
WIDTHS = 2, 3, 4, 5, 16, 48
TRIPS = 2, 4, 6, 7, 9, 12, 13
PRECISIONS = "f32", "f32", "f32", "f64", "f16", "bf16"
INPUTS = {"xs": "TBH", "x": "BH", "w": "HH", "bias": "H", "table": "RH", "scale": ""}
# In a template, `L` stands for a linear term, `A` for a coefficient, and `S` for a state.
PARTS = {
    "S": ["h", "h", "c", "m[:, None]"],
    "A": [
        *("row.sigmoid()", "row.sin()", "bias.tanh()", "scale.cos()", "row.softmax(1)", "0.5"),
        *("before.cos()", "table[token].tanh()", "(count % 3 / 2)", "(t % 2)", "(row > 0.137)"),
    ],
    "L": [
        *["A * S"] * 5, "S / (2 + row.sin())", "torch.where(row > 0.137, S, row)", "-0.5 * c",
        "0.5 * (S + L)", "torch.lerp(h, row, bias.sigmoid())", "A * c.double().to(x.dtype)",
    ],
    "MIXED": [
        "h @ w / H", "A * h.roll(1, 1)", "A * c.flip(1)", "(A * h).mean(1, keepdim=True)",
        "torch.cat([h[:, 1:], m[:, None]], 1) / 2", "c.gather(1, (token % H)[:, None]) * row.sin()",
    ],
}  # fmt: skip
UPDATES = [
    *["h = L + row"] * 3, "c = L - 0.3 * h + bias", "h, c = L + row, h", "c = before + L",
    "m = 0.7 * m + row[:, 0]", "h = (L + row).tanh()", "total = total + h.sin()",
    "peak = peak.maximum(row)", "h = row if token[0] > 2 else L + row", "c = h.erf()",
]  # fmt: skip
LOOPS = "for t in range(T):", "for t in range(T):", "for t in range(T - 1, -1, -1):"
OUTPUTS = "h", "h", "c * row", "h.sum(1)", "h.amax(1)", "(h * c).amin(1)", "m", "row.sum()", "bias"


def write_module(random):
    pick, width = random.choice, random.choice(WIDTHS)

    def fill(template):
        return re.sub(r"\b(S|A|L|MIXED)\b", lambda word: fill(pick(PARTS[word[0]])), template)

    body = [pick(UPDATES) for _ in range(pick((1, 2, 2, 3)))]
    if width <= 5 and random.random() < 0.5:
        body.append(f"{pick('hc')} = MIXED + row")
    for name in "ys", "zs":
        body.insert(pick((0, len(body), len(body))), f"{name}.append({pick(OUTPUTS)})")
    lines = [
        "(T, B, H), ys, zs, count = xs.shape, [], [], torch.zeros_like(tokens[0, 0])",
        f"h, c, m = x, {pick(('x', 'torch.zeros_like(x)'))}, x[:, 0]",
        "before = total = peak = x.cos()",
        pick(LOOPS),
        "    row, token, count = xs[t], tokens[t], count + 1",
        *("    " + fill(line) for line in (*body, "before = row")),
        f"return torch.stack({pick(('ys', 'ys[::-1]'))}), h, c, torch.stack(zs, -1), total, peak",
    ]
    precision, sizes = pick(PRECISIONS), {"B": pick(ROWS), "H": width, "T": pick(TRIPS), "R": 5}
    inputs = {"tokens": ("TB", "i64", "dense", False)}
    for name, shape in INPUTS.items():
        layout = pick(("dense",) * 4 + ("transposed", "sliced")) if shape else "dense"
        inputs[name] = shape, precision, layout, random.random() < 0.7
    options = {"dynamic": random.random() < 0.15}
    text = spell_module(options, [sizes, sizes], inputs, ["    " + line for line in lines])
    return text + f"\n\nCHUNKS = {pick((2, 3, 4))}\n"
