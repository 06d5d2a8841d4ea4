"""Random recurrent cells, which aim at the cooperative kernel.

A cell has one or two layers. Each multiplies by weights, cuts the product into gates, and combines
those with the states. The tuning gives the narrow ones here the plan that wide ones get.
"""

import re

from fuzz.programs import spell_module

ROWS = 1, 2, 3, 5, 8, 15, 16, 17, 33
WIDTHS = 9, 12, 15, 16, 17, 24, 33, 40
TRIPS = 1, 2, 3, 3, 4, 5
PRECISIONS = "f32", "f32", "tf32", "f64", "f16", "bf16"
INPUTS = {"xs": "TBH", "x": "BH", "w": "HG", "u": "GH", "bias": "H", "scale": ""}
# Each gives `n` gates. `a` and `b` stand for states.
GATES = [
    *["(a @ W).chunk(n, 1)"] * 3,
    "(a @ W).view(B, n, H).unbind(1)",
    "[a @ m for m in W.chunk(n, 1)]",
    "(torch.cat([row, a], 1) @ torch.cat([W, W.cos() / H])).chunk(n, 1)",
    "(a @ W + b.tanh() @ W.flip(0)).chunk(n, 1)",
    "F.linear(a * row, U, bias.repeat(n)).chunk(n, 1)",
    "[torch.cat([a, a * b, row, b][:n], 1) @ U] * n",
]
# `g` stands for a gate.
UPDATES = [
    "(g + row).tanh()",
    "g.sigmoid() * a + g.sigmoid() * g.tanh()",
    "g.sin() * scale + 0.5 * b",
    "torch.lerp(a, (row + g).tanh(), g.sigmoid())",
    "torch.where(tokens[t, :, None] > 1, g.tanh(), a)",
    "(g + bias * t).sin()",
    "(g * row.mean(1, keepdim=True)).tanh() + 0.5 * a",
]
LOOPS = "for t in range(T):", "for t in range(T):", "for t in range(T - 1, -1, -1):"
OUTPUTS = "h", "h", "g * c", "h.sum(1)", "torch.cat([h, c], 1)", "h[:, 0]"


def write_module(random):
    pick, count = random.choice, random.choice((1, 2, 3, 4))

    def fill(template):
        words = {"a": "hhc", "b": "hc", "g": [f"gates[{i}]" for i in range(count)], "n": [count]}
        return re.sub(r"\b[abgn]\b", lambda word: str(pick(words[word[0]])), template)

    body = ["row = xs[t]"]
    for _ in range(pick((1, 1, 1, 2))):
        body += [f"gates = {fill(pick(GATES))}", *(f"{x} = {fill(pick(UPDATES))}" for x in "ch")]
    lines = [
        "(T, B, H), ys, W, U = xs.shape, [], w / len(w) ** 0.5, u / len(u) ** 0.5",
        f"h, c = x, {pick(('x', 'torch.zeros_like(x)', 'bias.expand(B, H)'))}",
        pick(LOOPS),
        *("    " + line for line in (*body, f"ys.append({fill(pick(OUTPUTS))})")),
        "return torch.stack(ys), h, c",
    ]
    width, precision = pick(WIDTHS), pick(PRECISIONS)
    sizes = {"B": pick(ROWS), "H": width, "G": count * width, "T": pick(TRIPS)}
    inputs = {"tokens": ("TB", "i64", "dense", False)}
    for name, shape in INPUTS.items():
        layout = pick(("dense",) * 4 + ("transposed", "sliced")) if shape else "dense"
        inputs[name] = shape, precision.replace("tf32", "f32"), layout, random.random() < 0.7
    options = {"mode": "reduce-overhead", "dynamic": False}
    text = spell_module(options, [sizes, sizes], inputs, ["    " + line for line in lines])
    return text + f"\n\nTF32 = {precision == 'tf32'}\nTUNING = {{'gpu_min_cooperative_bytes': 0}}\n"
