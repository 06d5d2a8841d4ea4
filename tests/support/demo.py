"""The model of `make demo`, trained on the Triton target beside an eager twin."""

import copy
import runpy
from pathlib import Path

import torch

import tritongrad

_EXAMPLE = Path(__file__).parents[2] / "examples" / "char_model.py"


def losses_match_eager(device, steps, length=None, batch=None):
    """Each trains its own parameters, so an error in any gradient shows in the later losses."""
    example = runpy.run_path(str(_EXAMPLE))
    length, batch = length or example["LENGTH"], batch or example["BATCH"]
    text = example["read_text"](None)
    codes = {char: code for code, char in enumerate(sorted(set(text)))}
    tokens = torch.tensor([codes[char] for char in text[:20_000]], device=device)
    windows = tokens.unfold(0, length + 1, 1)
    torch.manual_seed(0)
    starts = torch.randint(len(windows), (steps, batch), device="cpu")
    eager = example["CharModel"](len(codes)).to(device)
    compiled = tritongrad.compile(copy.deepcopy(eager), target="triton", fullgraph=True)

    def train(model):
        optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
        for rows in starts:
            optimizer.zero_grad()
            loss = model(windows[rows].T.contiguous())
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    actual, expected = train(compiled), train(eager)
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=0)
    assert actual[-1] < actual[0], f"the loss does not fall: {actual}"
