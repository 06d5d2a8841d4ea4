"""Torch's own models, through both front doors."""

import pytest
import torch
from torch import nn

from support import oracle
from support.targets import Target, rand


def encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True, **options)
    return nn.TransformerEncoder(layer, 1, enable_nested_tensor=not options).double()


def padding():
    return torch.tensor([[False] * 4, [False, False, True, True]])


def causal():
    return torch.ones(4, 4, dtype=torch.bool).triu(1)


class Residual(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        y += x
        return y.relu_()


def convolutional():
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True)),
        nn.MaxPool2d(3, 2, 1),
        Residual(nn.Conv2d(4, 4, 3, padding=1, groups=2, bias=False), nn.BatchNorm2d(4)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)),
    )
    return model.double()


# Each gives a model, and then its calls.
MODELS = {
    "padded_encoder": lambda: (encoder(), (rand(2, 4, 8), None, padding())),
    "causal_encoder": lambda: (
        encoder(norm_first=True, activation="gelu").eval(),
        (rand(2, 4, 8), causal(), None, True),
    ),
    "batch_norm_in_training": lambda: (convolutional(), *[(rand(3, 2, 6, 6),) for _ in range(2)]),
}


@pytest.mark.slow_kernels
@pytest.mark.parametrize("name", MODELS)
def test_through_compile(target, name):
    target.agree(*MODELS[name]())


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_through_the_backend(name):
    torch.compiler.reset()
    options = {"backend": "tritongrad", "fullgraph": True, "options": {"fullgraph": True}}
    oracle.agree(lambda model: torch.compile(model, **options), *MODELS[name]())


def test_a_transformer_encoder_for_inference(target):
    """Eagerly this is a fused op on nested tensors, which leaves zeros at the padding."""
    model, x = encoder().eval(), rand(2, 4, 8)
    with torch.no_grad():
        actual, expected = (m(x, None, padding()) for m in (target.compile(model), model))
    oracle.assert_same(actual[~padding()], expected[~padding()], "output")


def test_masks_that_come_without_a_hint():
    """Torch then compares them with a causal mask on the host, which Dynamo refuses."""
    model = nn.Transformer(4, 2, 1, 1, 4, dropout=0, batch_first=True).double()
    x, y = rand(2, 4, 4), rand(2, 4, 4)
    calls = [(x, y, mask, mask) for mask in (causal(), causal().T.contiguous())]
    Target("reference").agree(model, *calls)
