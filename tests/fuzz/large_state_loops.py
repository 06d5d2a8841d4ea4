"""Random loops whose state is much larger than their inputs, which aim at the kernel for chunks.

The state `s` is [B, H, K]. It decays, takes in an outer product, and is read out by a reduction.
The tuning gives the small ones here the plan that large ones get.
"""

import re

from fuzz.programs import spell_module

ROWS = 1, 2, 3, 5
WIDTHS = 5, 8, 16, 16, 17, 32, 48, 64, 70
DEPTHS = 4, 6, 8, 16, 16, 24, 32
PRECISIONS = "f32", "f32", "f32", "f64", "f16", "bf16"
INPUTS = {"xs": "TBH", "ks": "TBK", "start": "BHK", "u": "HK", "bias": "H", "scale": ""}
# `{name}` stands for one of these.
PARTS = {
    "H": ["x", "x", "x.sin()", "(x * bias)", "(x / (t + 1))", "m", "u[token, :1]", "x.softmax(1)"],
    "K": ["k", "k", "k.tanh()", "k.flip(1)", "u[token]", "(x @ u / H)", "(k * (k > 0))"],
    "decay": [
        "0.7", "scale.sigmoid()", "u.sigmoid()", "x[:, :1, None].sigmoid()", "(t % 3 != 0)",
        "{H}.sigmoid()[:, :, None]", "{K}.sigmoid()[:, None]", "(-{H}[:, :, None] * u).sigmoid()",
    ],
    "push": [
        *["{H}[:, :, None] * {K}[:, None]"] * 4, "{H}[:, :, None] * u", "0.25 * r * x[:, :, None]",
        "(x - {sum_K} / K)[:, :, None] * k[:, None] / K", "x[:, :, None] * {sum_H}[:, None] / H",
    ],
    "update": [
        *["s = {decay} * s + {push}"] * 4, "s = ({decay} * s + {push}).tanh()",
        "s, r = {decay} * r + {push}, s", "s, r = {decay} * s + {push}, 0.5 * r - s.sin()",
        "s = torch.where((token > 0)[:, None, None], {decay} * s + {push}, start)",
    ],
    "small": ["pass", "pass", "m = 0.5 * m + x", "m = ({sum_K} / K).tanh()", "m = x"],
    "sum_K": ["(s * {K}[:, None]).sum(2)", "torch.bmm(s, k[:, :, None])[:, :, 0]", "s.mean(2)"],
    "sum_H": ["(s * x[:, :, None]).sum(1)", "torch.einsum('bh,bhk->bk', x, s)"],
    "y": [
        "{sum_K}", "{sum_H}", "{sum_K} * {H}.sigmoid() + m", "{sum_H}.sin()", "s.logsumexp(2)",
        "s.square().mean((1, 2))", "{sum_K} @ u / H", "{sum_K}.softmax(1)", "s.mean((0, 2))", "m",
    ],
    "loss": ["pass", "pass", "loss = loss + ({y}).sin().mean()"],
    "loop": ["range(T)", "range(T)", "range(T - 1, -1, -1)"],
    "start": ["start", "torch.zeros_like(start)", "u.expand(B, H, K)"],
}  # fmt: skip
PROGRAM = """\
(T, B, H), K, ys = xs.shape, ks.shape[2], []
s, r, m, loss = {start}, {start}, torch.zeros_like(xs[0]), torch.zeros_like(scale)
for t in {loop}:
    x, k, token = xs[t], ks[t], tokens[t]
    {update}
    {small}
    {loss}
    ys.append({y})
return torch.stack(ys), s, m, loss"""


def write_module(random):
    pick = random.choice

    def fill(template):
        return re.sub(r"\{(\w+)\}", lambda hole: fill(pick(PARTS[hole[1]])), template)

    lines = ["    " + line for line in fill(PROGRAM).splitlines()]
    steps, precision, needs_gradient = pick((2, 4, 4, 8)), pick(PRECISIONS), random.random() < 0.8
    trips = 2 * steps + pick((0, 0, 1, steps))
    sizes = {"B": pick(ROWS), "H": pick(WIDTHS), "K": pick(DEPTHS), "T": trips}
    inputs = {"tokens": ("TB", "i64", "dense", False)}
    for name, shape in INPUTS.items():
        layout = pick(("dense",) * 6 + ("transposed", "sliced")) if shape else "dense"
        inputs[name] = shape, precision, layout, needs_gradient and random.random() < 0.7
    tuning = {"large_state_elements": 0, "gpu_chunked_bytes": 0, "chunk_steps": steps}
    tuning["gpu_min_chunk_thread_lanes"] = pick((1, 4, 8))
    text = spell_module({"dynamic": random.random() < 0.1}, [sizes, sizes], inputs, lines)
    return text + f"\n\nTUNING = {tuning}\n"
