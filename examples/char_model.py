"""Train a character-level language model whose recurrent cell is written by hand.

    python examples/char_model.py [TEXT_FILE] [--steps N]

The default text is the language reference that ships with Python. With no GPU it trains as native
code, and checks one step of the Triton kernels in Triton's interpreter.
"""

from __future__ import annotations

import argparse
import textwrap
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tritongrad

LENGTH, BATCH, WIDTH = 48, 32, 128


class CharModel(nn.Module):
    def __init__(self, alphabet: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(alphabet, 2 * WIDTH)
        self.recur = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.predict = nn.Linear(WIDTH, alphabet)

    def cell(self, h: Tensor, token: Tensor) -> Tensor:
        gate, candidate = (self.embed(token) + self.recur(h)).chunk(2, dim=-1)
        return torch.lerp(h, candidate.tanh(), gate.sigmoid())

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of predicting each of `tokens`, shaped [time, batch], from those before it."""
        h, states = torch.zeros(tokens.shape[1], WIDTH, device=tokens.device), []
        for token in tokens[:-1]:
            h = self.cell(h, token)
            states.append(h)
        return F.cross_entropy(
            self.predict(torch.stack(states)).flatten(0, 1), tokens[1:].flatten()
        )

    @torch.no_grad()
    def sample(self, token: Tensor, length: int, temperature: float = 0.6) -> list[int]:
        h, tokens = self.recur.weight.new_zeros(WIDTH), []
        for _ in range(length):
            h = self.cell(h, token)
            token = (self.predict(h) / temperature).softmax(-1).multinomial(1)[0]
            tokens.append(int(token))
        return tokens


def read_text(path: Path | None) -> str:
    if path is None:
        return " ".join(" ".join(topics.values()).split())
    data = path.read_bytes()
    if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
        text = data.decode("utf-16")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    return "\n".join(text.splitlines())


def gradient_error(model: nn.Module, compiled: nn.Module, tokens: Tensor) -> float:
    """The largest error in any parameter's gradient, relative to eager's largest entry."""
    parameters = list(model.parameters())
    ours, eager = (torch.autograd.grad(f(tokens), parameters) for f in (compiled, model))
    return max(float((a - b).abs().max() / b.abs().max()) for a, b in zip(ours, eager, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", nargs="?", type=Path, help="a text file to learn from")
    parser.add_argument("--steps", type=int, default=1500)
    options = parser.parse_args()
    try:
        text = read_text(options.text)
    except OSError as error:
        parser.error(f"cannot read {options.text}: {error.strerror}")
    if len(text) <= LENGTH or len(set(text)) < 2:
        parser.error(f"{options.text} needs more than {LENGTH} characters, and not all the same")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    alphabet = sorted(set(text))
    codes = {char: code for code, char in enumerate(alphabet)}
    windows = torch.tensor([codes[char] for char in text], device=device).unfold(0, LENGTH + 1, 1)

    def batch() -> Tensor:
        return windows[torch.randint(len(windows), (BATCH,))].T.contiguous()

    model = CharModel(len(codes)).to(device)
    compiled = tritongrad.compile(model, fullgraph=True)
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"{len(text):,} characters, {len(codes)} different. Running on {where}.\n")
    report = tritongrad.explain(compiled, batch())
    print(report, end="\n\n")

    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    start, losses = time.perf_counter(), []
    for step in range(1, options.steps + 1):
        optimizer.zero_grad()
        loss = compiled(batch())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step == 1 or step % 150 == 0 or step == options.steps:
            seconds = time.perf_counter() - start
            print(
                f"step {step:4}/{options.steps}  loss {losses[-1]:.3f}  {seconds:5.1f} s",
                flush=True,
            )

    if losses:
        print(f"\nloss: {losses[0]:.3f} -> {losses[-1]:.3f} nats per character")
    print(f"gradient error against eager: {gradient_error(model, compiled, batch()):.1e}")
    on_triton = tritongrad.compile(model, target="triton", fullgraph=True)
    error = gradient_error(model, on_triton, batch()[:8, :4])  # the interpreter is slow
    print(f"on the Triton target, against eager: {error:.1e}")
    launches, matmuls = len(report.launches), len(report.library_calls)
    print(f"per training step: {launches} kernel launches and {matmuls} library matmuls")
    sample = "".join(alphabet[code] for code in model.sample(windows[0, 0], 400))
    print(f"\nsample:\n{textwrap.fill(sample, 80)}")


if __name__ == "__main__":
    main()
