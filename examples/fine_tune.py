"""Fine-tune a pretrained encoder through `torch.compile`, to say which module does a job.

    python examples/fine_tune.py [QUESTION ...] [--model NAME_OR_FOLDER] [--epochs N]

It learns from the first sentence of each docstring in some of Python's own modules. It needs
`pip install ".[models]"`, and downloads the model (90 MB) unless that is a folder.
"""

from __future__ import annotations

import argparse
import importlib
import inspect
import random
import time
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

MODULES = ["asyncio", "datetime", "decimal", "logging", "math", "os", "socket", "tarfile"]
QUESTIONS = [
    "delete a folder and rename a file",
    "what day of the week is it",
    "write a warning to the console",
    "the inverse of the tangent",
]
LENGTH, BATCH = 24, 16


def descriptions(module: str) -> Iterator[str]:
    """Of its public functions and classes, and their methods."""
    members = [x for name, x in vars(importlib.import_module(module)).items() if name[0] != "_"]
    classes = [x for x in members if inspect.isclass(x) and module in x.__module__]
    methods = [x for c in classes for name, x in vars(c).items() if name[0] != "_"]
    for x in [*filter(inspect.isroutine, members + methods), *classes]:
        paragraphs = (" ".join(text.split()) for text in (x.__doc__ or "").split("\n\n"))
        prose = (text for text in paragraphs if text[:1].isupper() and len(text.split()) > 3)
        if text := next(prose, None):
            yield text.partition(". ")[0]


def dataset() -> list[tuple[str, int]]:
    """Sentences that belong to just one module, and its number."""
    pairs = {(text, label) for label, name in enumerate(MODULES) for text in descriptions(name)}
    counts = Counter(text for text, _ in pairs)
    kept = sorted(pair for pair in pairs if counts[pair[0]] == 1)
    random.Random(0).shuffle(kept)
    return kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()

    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            options.model, num_labels=len(MODULES)
        )
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {options.model}: {error}")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.to(device)
    compiled = torch.compile(
        model, backend="tritongrad", fullgraph=True, options={"fullgraph": True}
    )

    def encode(texts: Sequence[str]) -> dict[str, Tensor]:
        settings = {"padding": "max_length", "truncation": True, "max_length": LENGTH}
        return dict(tokenizer(list(texts), return_tensors="pt", **settings).to(device))

    def loss_of(network: torch.nn.Module, pairs: Sequence[tuple[str, int]]) -> Tensor:
        texts, labels = zip(*pairs, strict=True)
        return F.cross_entropy(network(**encode(texts)).logits, torch.tensor(labels, device=device))

    @torch.no_grad()
    def predict(texts: Sequence[str]) -> Tensor:
        """Eagerly, which also shows that the original model has the trained weights."""
        return model.eval()(**encode(texts)).logits.softmax(1).cpu()

    pairs = dataset()
    held_out, training = pairs[: len(pairs) // 5], pairs[len(pairs) // 5 :]
    texts, labels = zip(*held_out, strict=True)
    size = sum(x.numel() for x in model.parameters())
    print(f"{size:,} parameters, {len(training)} sentences to learn from, {len(held_out)} held out")
    commonest = max(Counter(labels).values()) / len(labels)
    print(f"always answering with the commonest module: {commonest:.0%}")

    steps = len(training) // BATCH
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, options.epochs * steps)
    start = time.perf_counter()
    for epoch in range(1, options.epochs + 1):
        model.train()
        random.Random(epoch).shuffle(training)
        total = 0.0
        for step in range(steps):
            optimizer.zero_grad()
            loss = loss_of(compiled, training[step * BATCH :][:BATCH])
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        accuracy = (predict(texts).argmax(1) == torch.tensor(labels)).float().mean()
        seconds = time.perf_counter() - start
        print(f"epoch {epoch}  loss {total / steps:.3f}  held out {accuracy:.0%}  {seconds:4.0f} s")

    print()
    for question, odds in zip(options.questions, predict(options.questions), strict=True):
        print(f"{question} -> {MODULES[odds.argmax()]} ({odds.max():.0%})")


if __name__ == "__main__":
    main()
