"""The examples, at a small size. The demo is in test_docs.py."""

import re
import runpy
import string
import sys
from pathlib import Path

import pytest
import torch

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def number(pattern, output):
    return float(re.search(pattern, output)[1])


@pytest.mark.slow
def test_fit_ode(example, tmp_path):
    output = example("fit_ode.py", "--years", 12, "--plot", tmp_path / "fit.png")
    rows = re.findall(r"(\S+) +(\S+)   (\S+) to (\S+)\n", output)
    assert len(rows) == 6
    for true, fitted, low, high in (map(float, row) for row in rows):
        # Twice the 95% interval: about four standard errors.
        assert low < fitted < high < 2 * low and abs(fitted - true) < high - low
    assert number(r"against eager: (\S+)", output) < 1e-10
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


def test_segment_words(example):
    output = example("segment_words.py", "The value OFthe expression", "--steps", 30)
    assert "-> the value of the expression" in output
    assert number(r"word F1: (\S+)", output) > 0.85
    assert number(r"against eager: (\S+)", output) < 1e-3


@pytest.mark.models
def test_fine_tune(example, tmp_path, monkeypatch):
    """On a tiny, random BERT that reads letter by letter, so nothing is downloaded."""
    import transformers

    letters = [prefix + x for x in string.ascii_lowercase for prefix in ("", "##")]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": len(words)}
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(
        num_hidden_layers=1, num_attention_heads=2, initializer_range=0.3, **sizes, **dropout
    )
    transformers.BertModel(config).save_pretrained(tmp_path)

    def losses():
        output = example("fine_tune.py", "open a file", "--model", tmp_path, "--epochs", 2)
        assert re.search(r"open a file -> \w+ \(\d+%\)", output)
        return [*map(float, re.findall(r"loss (\S+)", output))]

    compiled = losses()
    monkeypatch.setattr(torch, "compile", lambda model, **options: model)
    assert compiled == pytest.approx(losses(), abs=2e-3) and compiled[1] < compiled[0] - 0.02
