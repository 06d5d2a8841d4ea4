"""Packed sequences through torch's recurrent layers."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import (
    PackedSequence,
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
)

import tritongrad
from support import oracle
from support.targets import Target, rand
from tritongrad.driver import call_to_programs

REFERENCE = Target("reference")
LENGTHS = [[3, 6, 1, 3], [2, 1, 4, 4], [1, 1, 1, 1], [6, 6, 5, 2]]
slow = pytest.mark.slow


class Model(nn.Module):
    def __init__(self, layer, run):
        super().__init__()
        self.layer, self.run = layer.double(), run

    def forward(self, *args):
        return self.run(self.layer, *args)


def unsorted(layer, x, lengths):
    ys, state = layer(pack_padded_sequence(x, lengths, enforce_sorted=False))
    return pad_packed_sequence(ys), state


def batch_first_with_a_state(layer, x, lengths):
    packed = pack_padded_sequence(x.transpose(0, 1), lengths.cpu(), True, enforce_sorted=False)
    ys, state = layer(packed, (x[:4, :, :2].sin(), x[:4].cos()))
    return pad_packed_sequence(ys, True, padding_value=-3.0, total_length=8), state


def sorted_by_hand(layer, x, lengths):
    lengths, order = lengths.sort(descending=True)
    ys, _ = pad_packed_sequence(layer(pack_padded_sequence(x[:, order], lengths))[0])
    return ys[lengths - 1, torch.arange(len(lengths))], ys.max(0).values, ys.mean(0), ys[-1]


def works_on_the_data(layer, x, lengths):
    packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
    ys, _ = layer(packed._replace(data=packed.data.tanh()))
    again, _ = layer(PackedSequence(ys.data + packed.data, *ys[1:]))
    return again, (again.data - packed.data).square().mean()


def attends(layer, x, lengths):
    (ys, lengths), _ = unsorted(layer, x, lengths)
    is_padding = torch.arange(ys.size(0))[:, None] >= lengths
    return (ys.sum(-1).masked_fill(is_padding, -torch.inf).softmax(0)[..., None] * ys).sum(0)


def takes_a_packed_sequence(layer, packed):
    ys, state = layer(packed)
    return ys, state, pad_packed_sequence(ys)


@pytest.fixture
def captures(monkeypatch):
    made, capture = [], call_to_programs.capture_call
    monkeypatch.setattr(
        call_to_programs, "capture_call", lambda *a, **k: made.append(1) or capture(*a, **k)
    )
    return made


def batch(lengths, steps=6):
    """NaNs in the padding."""
    is_padding = torch.arange(steps)[:, None] >= torch.tensor(lengths)
    x = rand(steps, len(lengths), 3).detach()
    return x.masked_fill(is_padding[..., None], torch.nan).requires_grad_()


@pytest.mark.parametrize(
    ("layer", "run"),
    [
        (lambda: nn.LSTM(3, 3), unsorted),
        pytest.param(lambda: nn.GRU(3, 2, 2, bidirectional=True), unsorted, marks=slow),
        pytest.param(lambda: nn.RNN(3, 3, nonlinearity="relu"), sorted_by_hand, marks=slow),
        pytest.param(lambda: nn.RNN(3, 3, bias=False), works_on_the_data, marks=slow),
        pytest.param(lambda: nn.RNN(3, 3), attends, marks=slow),
    ],
)
def test_new_lengths_match_eager_with_one_compilation(layer, run, captures):
    REFERENCE.agree(Model(layer(), run), *[(batch(n), torch.tensor(n)) for n in LENGTHS])
    assert len(captures) == 1


@slow
def test_initial_states_and_a_total_length():
    layer = nn.LSTM(3, 3, 2, bidirectional=True, batch_first=True, proj_size=2)
    calls = [(rand(6, 4, 3), torch.tensor(n)) for n in LENGTHS]
    REFERENCE.agree(Model(layer, batch_first_with_a_state), *calls)


@slow
def test_a_list_of_lengths_and_other_paddings(captures):
    calls = [(batch(n, max(n) + i), n) for i, n in enumerate(LENGTHS * 2)]
    REFERENCE.agree(Model(nn.RNN(3, 3), unsorted), *calls)
    assert len(captures) == 2


@slow
@pytest.mark.parametrize("is_sorted", [True, False])
def test_a_packed_sequence_is_passed_in_and_returned(is_sorted, captures):
    def packed(lengths):
        rows = [rand(n, 3).detach() for n in (sorted(lengths)[::-1] if is_sorted else lengths)]
        sequence = pack_sequence(rows, enforce_sorted=is_sorted)
        return (sequence._replace(data=sequence.data.requires_grad_()),)

    model = Model(nn.RNN(3, 3, bidirectional=True), takes_a_packed_sequence)
    REFERENCE.agree(model, *map(packed, [*LENGTHS[:2], [5, 2, 3, 1], [7, 7, 2, 9]]))
    assert len(captures) == 2
    REFERENCE.agree(model, packed([2, 3, 2]), packed([2, 3, 1, 1]))


@slow
def test_it_is_one_kernel_each_way(target):
    model, lengths = Model(nn.GRU(3, 4), unsorted), torch.tensor(LENGTHS[1], device="cpu")
    target.agree(model, (batch(LENGTHS[1]), lengths))
    if target.name != "reference":
        report = target.explain(model, batch(LENGTHS[1]), lengths)
        assert [x.schedule for x in report.schedules] == ["resident"] * 2


def test_bad_lengths_raise_what_eager_does():
    def fn(x, lengths):
        return pad_packed_sequence(pack_padded_sequence(x, lengths), total_length=4)

    compiled, x = REFERENCE.compile(fn), torch.ones(6, 2)
    oracle.agree(lambda _: compiled, fn, (x, torch.tensor([3, 2])))
    for lengths, error, message in [
        ([3, 0], RuntimeError, "greater than 0"),
        ([2, 3], RuntimeError, "sorted"),
        ([5, 3], ValueError, "total_length=4 and max sequence length being 5"),
    ]:
        for call in (fn, compiled):
            with pytest.raises(error, match=message):
                call(x, torch.tensor(lengths))


def test_the_padded_result_lines_up_with_a_batch_that_its_longest_sequence_fills():
    def fn(x, lengths):
        return pad_packed_sequence(pack_padded_sequence(x, lengths))[0] * x

    REFERENCE.agree(fn, (rand(4, 2), torch.tensor([4, 2])))
    with pytest.raises(tritongrad.CaptureError, match="longest sequence"):
        REFERENCE.compile(fn)(rand(4, 2), torch.tensor([3, 2]))
