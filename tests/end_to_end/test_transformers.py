"""Models from `transformers`, called as their users call them. `make test-models` runs these."""

import copy

import pytest
import torch

import tritongrad
from support import oracle

pytestmark = pytest.mark.models


@pytest.fixture(scope="module")
def transformers():
    import transformers  # an optional dependency, and slow to import

    return transformers


def through_compile(model):
    return tritongrad.compile(model, fullgraph=True)


def through_the_backend(model):
    torch.compiler.reset()
    return torch.compile(model, backend="tritongrad", fullgraph=True, options={"fullgraph": True})


def on_reference(model):
    return tritongrad.compile(model, target="reference", fullgraph=True)


def tensors_in(value, name="output"):
    """By name, from model outputs, tuples and caches."""
    if isinstance(value, torch.Tensor):
        return {name: value}
    if isinstance(value, list | tuple):
        items = enumerate(value)
    else:
        items = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).items()
    items = [(key, x) for key, x in items if not isinstance(x, type | torch.dtype)]
    return {k: v for key, x in items for k, v in tensors_in(x, f"{name}.{key}").items()}


def observe(model, run):
    outputs = tensors_in(run())
    generator = torch.Generator().manual_seed(0)
    live = [y for y in outputs.values() if y.requires_grad]
    torch.autograd.backward(live, [torch.randn(y.shape, generator=generator).to(y) for y in live])
    gradients = {f"gradient of {name}": p.grad for name, p in model.named_parameters()}
    return outputs, gradients, dict(model.named_buffers())


def agree(compile, model, call):
    """`call(model)` gives eager's outputs, gradients and buffers, from the very first call."""
    twin = copy.deepcopy(model)
    compiled = compile(twin)
    outputs, gradients, buffers = observe(twin, lambda: call(compiled))
    expected = observe(model, lambda: call(model))
    assert [*map(list, (outputs, gradients, buffers))] == [*map(list, expected)]
    for name, value in (expected[0] | expected[2]).items():
        oracle.assert_same((outputs | buffers)[name], value, name)
    # Some gradients, such as that of the keys' bias, are zero but for rounding.
    largest = max(float(g.abs().max()) for g in expected[1].values() if g is not None)
    tolerance = oracle.TOLERANCE[model.dtype]
    for name, value in expected[1].items():
        scale = 0 if value is None else max(float(value.abs().max()), largest / 1000)
        torch.testing.assert_close(
            gradients[name], value, rtol=0, atol=tolerance * scale, msg=f"{name}: {{}}".format
        )


def without_dropout(model):
    """Compiled code draws other masks than eager does."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    return model


SENTENCES = ["The loop becomes one kernel each way.", "So does this."]
FRONT_DOORS = pytest.mark.parametrize("compile", [through_compile, through_the_backend])
MODES = pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])


@FRONT_DOORS
@MODES
def test_distilgpt2(transformers, compile, training):
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, pad_token="<|endoftext|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    model.loss_type = "ForCausalLM"  # else it logs that it assumes so, and Dynamo refuses logging
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    agree(compile, without_dropout(model).train(training), lambda m: m(**batch, labels=labels))


@FRONT_DOORS
@MODES
def test_minilm(transformers, compile, training):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name)
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt")
    agree(compile, without_dropout(model).train(training), lambda m: m(**batch))


@FRONT_DOORS
@MODES
def test_resnet50(transformers, compile, training):
    """In float64: in float32, rounding flips some of its millions of ReLUs."""
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    images, labels = torch.randn(2, 3, 64, 64, dtype=torch.float64), torch.tensor([1, 7])
    agree(compile, model.double().train(training), lambda m: m(images, labels=labels))


TEXT = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"intermediate_size": 32}
IMAGES = TEXT | {"image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
SEQ2SEQ = {"vocab_size": 50, "d_model": 16, "decoder_start_token_id": 1, "pad_token_id": 0}
SEQ2SEQ |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
}

# The kind of head, and a small configuration.
ARCHITECTURES = {
    "bert": ("SequenceClassification", TEXT),
    "roberta": ("MaskedLM", TEXT),
    "deberta-v2": ("MaskedLM", TEXT),
    "gpt2": ("CausalLM", TEXT),
    "llama": ("CausalLM", TEXT | {"num_key_value_heads": 1}),
    "mistral": ("CausalLM", TEXT | {"num_key_value_heads": 1, "sliding_window": 4}),
    "mamba": ("CausalLM", TEXT | {"state_size": 4}),
    "t5": ("Seq2SeqLM", SEQ2SEQ | {"d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}),
    "bart": ("Seq2SeqLM", SEQ2SEQ),
    "whisper": ("SpeechSeq2Seq", SEQ2SEQ | {"num_mel_bins": 4, "max_source_positions": 8}),
    "vit": ("ImageClassification", IMAGES),
    "dinov2": ("ImageClassification", IMAGES),
    "swin": (
        "ImageClassification",
        {"embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4},
    ),
    "convnext": ("ImageClassification", STAGES | {"num_stages": 2}),
}


def small(transformers, name, **options):
    head, sizes = ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(name, **sizes)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config, **options).eval()


def batch_for(name):
    head, tokens = ARCHITECTURES[name][0], torch.randint(3, 50, (2, 6))
    labels = torch.tensor([0, 1]) if head.endswith("Classification") else tokens
    if head == "ImageClassification":
        return {"pixel_values": torch.randn(2, 3, 32, 32), "labels": labels}
    if head == "SpeechSeq2Seq":
        return {"input_features": torch.randn(2, 4, 16), "labels": labels}
    mask = (torch.arange(6) < torch.tensor([[6], [4]])).long()
    return {"input_ids": tokens, "attention_mask": mask, "labels": labels}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture(transformers, name):
    batch = batch_for(name)
    agree(through_compile, small(transformers, name), lambda m: m(**batch))


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_decoding_updates_the_cache_that_it_is_given(transformers, name):
    tokens = batch_for(name)["input_ids"]

    def decode(model):
        cache = model(tokens).past_key_values
        return [model(tokens[:, [t]], past_key_values=cache).logits for t in range(2)], cache

    agree(on_reference, small(transformers, name), decode)


def test_generating_from_a_batch_that_is_padded_on_the_left(transformers):
    model, batch = small(transformers, "gpt2"), batch_for("gpt2")
    inputs = {"inputs": batch["input_ids"], "attention_mask": batch["attention_mask"].flip(1)}
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    found = [m.generate(**inputs, **options).logits for m in (on_reference(model), model)]
    torch.testing.assert_close(*found)


def test_hidden_states_and_attentions(transformers):
    """The model installs hooks for these on the first call, which the second call then finds."""
    model = small(transformers, "bert", attn_implementation="eager")
    batch = batch_for("bert") | {"output_hidden_states": True, "output_attentions": True}
    agree(on_reference, model, lambda m: [m(**batch), m(**batch)])


def test_checkpointed_layers(transformers):
    model, batch = small(transformers, "llama").train(), batch_for("llama")
    model.gradient_checkpointing_enable()
    agree(on_reference, model, lambda m: m(**batch))


@pytest.mark.parametrize("name", ["gpt2", "bart"])
def test_training_with_dropout_lowers_the_loss(transformers, name):
    model, batch = on_reference(small(transformers, name).train()), batch_for(name)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01), []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] * 0.7
