"""Put the spaces back into text that has lost them, with a linear-chain CRF.

    python examples/segment_words.py [TEXT ...] [--steps N]

Each letter is tagged as a word's beginning, middle or end, or as a word by itself. The training
text is the language reference that ships with Python, and its own spaces are the labels.
"""

from __future__ import annotations

import argparse
import itertools
import random
import re
import time
from collections.abc import Sequence
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import tritongrad

BEGIN, MIDDLE, END, SINGLE = range(4)
LENGTH, BATCH, BUCKETS = 96, 32, 2**17
# A letter's features are the runs of letters around it: (where each starts, its length).
WINDOWS = [(start, n) for n in range(1, 6) for start in range(-n, 2)]


class Crf(nn.Module):
    """Tensors are shaped [letter, sentence, ...]. `mask` is false after a sentence's end."""

    def __init__(self) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(BUCKETS, 4))
        self.transitions = nn.Parameter(torch.zeros(4, 4))  # from, to

    def forward(self, features: Tensor, tags: Tensor, mask: Tensor) -> Tensor:
        """The negative log-likelihood of `tags`, per letter."""
        scores = self.weights[features].sum(2)
        alpha = scores[0]  # sums over every way to reach each tag
        for score, is_letter in zip(scores[1:], mask[1:], strict=True):
            ahead = torch.logsumexp(alpha[:, :, None] + self.transitions, dim=1) + score
            alpha = torch.where(is_letter[:, None], ahead, alpha)
        emitted = scores.gather(2, tags[..., None])[..., 0] * mask
        moved = self.transitions[tags[:-1], tags[1:]] * mask[1:]
        return (alpha.logsumexp(1).sum() - emitted.sum() - moved.sum()) / mask.sum()

    def decode(self, features: Tensor, mask: Tensor) -> Tensor:
        """The likeliest tags, by Viterbi's algorithm."""
        scores = self.weights[features].sum(2)
        best, origins = scores[0], []
        for score, is_letter in zip(scores[1:], mask[1:], strict=True):
            ahead, origin = (best[:, :, None] + self.transitions).max(dim=1)
            best = torch.where(is_letter[:, None], ahead + score, best)
            origins.append(torch.where(is_letter[:, None], origin, torch.arange(4)))
        tag = best.argmax(1)
        path = [tag]
        for origin in reversed(origins):
            tag = origin.gather(1, tag[:, None])[:, 0]
            path.append(tag)
        return torch.stack(path).flip(0)


def words_of(text: str) -> list[str]:
    return re.findall("[a-z]+", text.lower())


def corpus() -> list[list[str]]:
    """Distinct clauses of prose, so that none is both learned from and tested on."""
    clauses = re.split(r"[.,;:]\s|\n\n", "\n\n".join(topics.values()))
    prose = {" ".join(words_of(x)) for x in clauses if re.fullmatch(r"[A-Za-z\s]{20,}", x)}
    kept = [x.split() for x in sorted(prose) if 0 < len(x) <= LENGTH]
    random.Random(0).shuffle(kept)
    return kept


def encode(sentences: Sequence[Sequence[str]], length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Features, tags and a mask."""
    letters = torch.zeros(length + 10, len(sentences), dtype=torch.long)  # with a margin of 5
    tags = torch.zeros(length, len(sentences), dtype=torch.long)
    for i, words in enumerate(sentences):
        text = "".join(words).encode()
        marks = [[BEGIN, *[MIDDLE] * (len(w) - 2), END] if w[1:] else [SINGLE] for w in words]
        letters[5 : 5 + len(text), i] = torch.tensor([*text])
        tags[: len(text), i] = torch.tensor([*itertools.chain(*marks)])
    features = []
    for kind, (start, n) in enumerate(WINDOWS):
        code = torch.tensor(kind)
        for at in range(5 + start, 5 + start + n):
            code = (code * 1_000_003 + letters[at : at + length]) % (2**31 - 1)
        features.append(code * 48_271 % (2**31 - 1) % BUCKETS)
    return torch.stack(features, 2), tags, letters[5:-5] > 0


def segment(crf: Crf, sentences: Sequence[Sequence[str]]) -> list[list[str]]:
    texts = ["".join(words) for words in sentences]
    features, _, mask = encode([[text] for text in texts], max(LENGTH, *map(len, texts)))
    with torch.no_grad():
        tags = tritongrad.compile(crf.decode, fullgraph=True)(features, mask)
    starts = ((tags == BEGIN) | (tags == SINGLE)).T.tolist()
    return [
        "".join(" " * is_start + letter for letter, is_start in zip(*pair, strict=False)).split()
        for pair in zip(texts, starts, strict=True)
    ]


def f1(found: Sequence[Sequence[str]], expected: Sequence[Sequence[str]]) -> float:
    """A word counts if both of its ends are right."""

    def spans(sentences: Sequence[Sequence[str]]) -> set[tuple[int, int]]:
        lengths = map(len, itertools.chain(*sentences))
        return set(itertools.pairwise(itertools.accumulate(lengths, initial=0)))

    ours, theirs = spans(found), spans(expected)
    return 2 * len(ours & theirs) / (len(ours) + len(theirs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    samples = ["thegradientofaloopisanotherloop", "eachiterationreturnsanewobject"]
    parser.add_argument("text", nargs="*", default=samples, help="English with no spaces")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    if not all(map(words_of, options.text)):
        parser.error("each text needs some letters from a to z")

    torch.manual_seed(0)
    sentences = corpus()
    held_out, training = sentences[: len(sentences) // 10], sentences[len(sentences) // 10 :]
    data = encode(training, LENGTH)

    def batch() -> list[Tensor]:
        chosen = torch.randint(len(training), (BATCH,))
        return [x[:, chosen] for x in data]

    crf = Crf()
    compiled = tritongrad.compile(crf, fullgraph=True)
    print(tritongrad.explain(compiled, *batch()), end="\n\n")
    optimizer = torch.optim.Adam(crf.parameters(), lr=0.03)
    start = time.perf_counter()
    for step in range(1, options.steps + 1):
        optimizer.zero_grad()
        loss = compiled(*batch())
        loss.backward()
        optimizer.step()
        if step == 1 or step % 50 == 0 or step == options.steps:
            print(f"step {step:4}  loss {loss.item():.3f}  {time.perf_counter() - start:5.1f} s")

    found = segment(crf, [*held_out, *map(words_of, options.text)])
    score = f1(found[: len(held_out)], held_out)
    print(f"\nword F1: {score:.3f} on {len(held_out)} unseen clauses, from {len(training):,} seen")
    for text, words in zip(options.text, found[len(held_out) :], strict=True):
        print(f"{text} -> {' '.join(words)}")
    # On unseen text: on what it has learned, the gradient is all but zero.
    sample, parameters = encode(held_out[:BATCH], LENGTH), list(crf.parameters())
    ours, eager = (torch.autograd.grad(f(*sample), parameters) for f in (compiled, crf))
    error = max((a - b).norm() / b.norm() for a, b in zip(ours, eager, strict=True))
    print(f"gradient error against eager: {error:.1e}")


if __name__ == "__main__":
    main()
