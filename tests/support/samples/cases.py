"""Original cases for the kinds of fault that users report against other autodiff compilers.

Each takes `compile` (function or module -> callable).
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.oracle import agree, assert_same

INF, NAN = float("inf"), float("nan")


def _rand(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def _leaf(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def _count(n):
    return torch.tensor(n)


def _same_step(compiled, twin, reference, x, what):
    """One step of `compiled` (made from `twin`) leaves the same output, .grad and buffers."""
    actual, expected = compiled(x.clone()), reference(x.clone())
    assert_same(actual, expected, f"{what}, output")
    assert actual.requires_grad == expected.requires_grad, f"{what}: requires_grad differs"
    for module, y in ((twin, actual), (reference, expected)):
        module.zero_grad()
        if y.requires_grad:
            y.sin().sum().backward()
    for (name, p), q in zip(twin.named_parameters(), reference.parameters(), strict=True):
        grads = [torch.zeros_like(t) if t.grad is None else t.grad for t in (p, q)]
        assert_same(*grads, f"{what}, gradient of {name}")
    for (name, p), q in zip(twin.named_buffers(), reference.buffers(), strict=True):
        assert_same(p, q, f"{what}, buffer {name}")


def case_constant_initial_state_still_carries_gradient(compile):
    """A weight gets gradient from every iteration although the state starts as a plain constant."""
    torch.manual_seed(0)

    def fn(xs, w):
        head, middle, tail = xs.new_zeros(3), xs.new_zeros(3), xs.new_zeros(3)
        for x in xs:  # w needs three iterations to reach `tail`
            tail = 0.9 * tail + middle
            middle = head.sin()
            head = torch.tanh(w * (head + x))
        return tail

    agree(compile, fn, (torch.randn(6, 3), _rand(3)), (torch.randn(3, 3), _rand(3)))


def case_zero_trip_loop_passes_state_through(compile):
    """A loop that never runs is the identity, and later work does not clobber its input."""
    torch.manual_seed(0)

    def fn(x, decay):
        start = x * 2
        h = start
        while h.abs().max() > 1:
            h = h * decay
        return (h + 3).log(), start.cos()

    small, large = _leaf([0.1, -0.3, 0.2]), _leaf([3.0, -5.0, 0.7])
    decay = _leaf([0.5, 0.4, 0.6])
    agree(compile, fn, (small, decay), (large, decay), (small, decay))


def case_branches_use_different_parameters(compile):
    """Only the taken branch's parameters get gradient, and a constant branch gives none."""
    torch.manual_seed(0)

    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(3, 3), nn.Linear(3, 3, bias=False)

        def forward(self, x, score):
            if score > 1:
                y = self.up(x).tanh()
            elif score < -1:
                y = self.down(x.square())
            else:
                y = torch.ones_like(x)
            return y * score

    agree(compile, Router(), *[(_rand(2, 3), _leaf(s)) for s in (0.5, 2.0, -3.0, -0.25)])


def case_untaken_branch_does_not_leak_nan(compile):
    """A branch that would give NaN or inf leaves the gradient finite when it is not taken."""
    torch.manual_seed(0)

    def fn(rows, w):
        total = rows.new_zeros(3)
        for row in rows:
            if row.min() > 0:
                term = w * row.log()
            elif row.max() < 0:
                term = w * (-row).sqrt()
            else:
                term = w * row
            total = total + term
        return total

    rows = _leaf([[1.0, 2.0, 0.5], [0.0, 0.0, 0.0], [-1.0, -4.0, -2.0], [-1.0, 0.0, 3.0]])
    agree(compile, fn, (rows, _rand(3)))


def case_second_derivative_through_indexing_loop(compile):
    """Gradients of gradients flow through a data-dependent loop that indexes its input."""
    torch.manual_seed(0)

    def fn(xs, w, n):
        h = xs[0]
        for t in range(1, n):
            h = torch.tanh(h @ w) * xs[t] + xs[t - 1].square()
        return h

    xs, w = _rand(5, 2, dtype=torch.float64), _rand(2, 2, dtype=torch.float64)
    agree(compile, fn, (xs, w, _count(4)), (xs, w, _count(1)), order=2)


def case_buffer_slots_are_read_and_overwritten(compile):
    """Overwriting a slot ends its old gradient path, but earlier reads of it keep theirs."""
    torch.manual_seed(0)

    def fn(initial, slots, w):
        memory = initial.clone()
        for slot in slots:
            memory[slot] = torch.tanh(memory.sum(0) * w + memory[slot - 1])
        return memory

    # Slots 1 and 0 are written twice, 3 never; slot 0 reads row -1.
    agree(compile, fn, (_rand(4, 3), torch.tensor([1, 0, 1, 2, 0]), _leaf([0.3, -0.4, 0.2])))


def case_carry_grows_on_every_trip(compile):
    """A carry lengthened by torch.cat gets gradients of the shape it had on each iteration."""
    torch.manual_seed(0)

    def fn(prefix, w, n):
        sequence = prefix
        while n > 0:
            sequence = torch.cat([sequence, torch.tanh(sequence.mean(0, keepdim=True) @ w)])
            n = n - 1
        return sequence * 2

    agree(compile, fn, *[(_rand(2, 3), _rand(3, 3), _count(n)) for n in (3, 0, 1)])


def case_python_zero_carries_take_the_tensor_type(compile):
    """Carries that start as Python 0 become float64 vectors, even several iterations later."""
    torch.manual_seed(0)

    def fn(forces, n):
        position = velocity = acceleration = 0
        t = 0
        while t < n:
            position = position + velocity * 0.1
            velocity = velocity + acceleration * 0.1
            acceleration = forces[t].sin()
            t += 1
        return position

    forces = _rand(6, 3, dtype=torch.float64)
    agree(compile, fn, (forces, _count(6)), (forces, _count(3)))


def case_continue_break_return_and_for_else(compile):
    """Each way out of a loop skips exactly what Python skips, and the index survives it."""
    torch.manual_seed(0)

    def fn(h, codes):
        for i in range(len(codes)):
            if codes[i] == 1:
                continue
            h = h.sin() + 0.5
            if codes[i] == 2:
                break
            if codes[i] == 3:
                return -h
            h = h * 1.5
        else:
            h = h.square()
        return h * (i + 1)

    routes = ([0, 1, 0, 1], [1, 0, 2, 3], [0, 3, 2, 0], [0, 0, 0, 2], [2, 0, 0, 0])
    agree(compile, fn, *[(_rand(3), torch.tensor(codes)) for codes in routes])


def case_and_or_guard_an_index(compile):
    """`and` and `or` short-circuit, so a guarded read past the end never happens."""
    torch.manual_seed(0)

    def fn(knots, query):
        k = knots.new_zeros((), dtype=torch.long)
        while k < len(knots) and knots[k] <= query:
            k = k + 1
        if k == len(knots) or knots[k] - query > 1:
            return (query - knots[k - 1]).square()
        return query * knots[k]

    knots = _leaf([-1.0, 0.5, 2.0, 6.0])
    agree(compile, fn, *[(knots, _leaf(q)) for q in (1.5, 7.0, -1.5, 3.0)])


def case_sparse_and_dense_gradients_of_one_table(compile):
    """Repeated, padding and negative row lookups add up with dense uses of the same table."""
    torch.manual_seed(0)

    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding.from_pretrained(
                torch.randn(6, 3), freeze=False, padding_idx=0
            )

        def forward(self, tokens):
            h = self.table.weight.new_zeros(4, 3)
            for step in tokens:
                if step.sum() > 6:
                    h = torch.tanh(h + self.table(step))  # no gradient to row 0
                else:
                    h = h * 0.5 + self.table.weight[step - 1]  # token 0 reads row -1
            return h @ self.table.weight.T

    tokens = torch.tensor([[5, 5, 0, 5], [0, 1, 1, 0], [2, 0, 5, 2], [1, 3, 0, 0]])
    agree(compile, Tied(), (tokens,), (tokens.flip(0),))


def case_checkpoint_replays_the_dropout_mask(compile):
    """Recomputation in backward uses the mask that each iteration drew in forward."""
    torch.manual_seed(0)

    def block(h, w):
        return F.dropout(h, 0.25, training=True) * w

    def fn(x, w):
        for _ in range(3):
            x = checkpoint(block, x, w, use_reentrant=False)
        return x

    compiled = compile(fn)
    for call in range(2):
        x, w = (torch.rand(2, 128) + 0.5).unbind()
        y = compiled(x.requires_grad_(), w.requires_grad_())
        torch.rand(7)  # the generator moves on before backward
        dx, dw = torch.autograd.grad(y.sum(), (x, w))
        assert 25 < int((y != 0).sum()) < 80, "three independent masks keep about 54 of 128"
        assert_same(y, (y != 0) * x * (w / 0.75) ** 3, f"call {call}, output")
        assert_same(dx, y / x, f"call {call}, gradient of x")
        assert_same(dw, 3 * y / w, f"call {call}, gradient of w")


def case_random_draws_are_fresh_and_seedable(compile):
    """Draws differ by site, iteration and call, and torch.manual_seed repeats them."""

    def fn(x, n):
        draws = [torch.rand_like(x), torch.rand_like(x)]
        while n > 0:
            draws.append(torch.rand_like(x))
            n = n - 1
        return torch.stack(draws)

    compiled, args = compile(fn), (torch.zeros(16), _count(3))
    compiled(*args)  # compiling may itself use the generator
    torch.manual_seed(0)
    rows = torch.cat([compiled(*args), compiled(*args)])
    assert rows.shape == (10, 16) and rows.min() >= 0 and rows.max() < 1
    assert rows.unique().numel() >= rows.numel() - 2, "random numbers were reused"
    torch.manual_seed(0)
    assert torch.equal(compiled(*args), rows[:5]), "the same seed gave other numbers"


def case_tapes_survive_other_calls_and_repeated_backward(compile):
    """Each call owns its tape, and retain_graph=True lets backward read it again."""
    torch.manual_seed(0)

    def fn(h, w, n):
        while n > 0:
            h = torch.tanh(h @ w) + 0.3 * h
            n = n - 1
        return h

    x, z, w = _rand(2, 3), _rand(2, 3), _rand(3, 3)

    def observe(call):
        call(x, w, _count(2)).sum().backward(inputs=[x])  # an ordinary step comes first
        a, b = call(x, w, _count(4)), call(z, w, _count(3))
        losses = (a.sum(), b.square().sum(), a.square().sum(), (a * b).sum())
        return [a, b] + [torch.autograd.grad(loss, w, retain_graph=True)[0] for loss in losses]

    for i, pair in enumerate(zip(observe(compile(fn)), observe(fn), strict=True)):
        assert_same(*pair, f"observation {i}")


def case_division_and_remainder_of_negatives(compile):
    """// and % round down, trunc and fmod round to zero, for every mix of signs."""
    torch.manual_seed(0)

    def fn(a, b):
        return a // b, a % b, torch.div(a, b, rounding_mode="trunc"), a.fmod(b), a // -3, a % 4

    a, b = torch.tensor([7, -7, 7, -7, -6, 0, -1]), torch.tensor([2, 2, -2, -2, 3, -5, 9])
    agree(compile, fn, (a, b), (a.int(), b.int()), (a * 0.75, b * 0.5))


def case_nan_wins_in_max_and_min(compile):
    """NaN propagates through max, min, clamp and relu; arg-reductions pick the first winner."""
    torch.manual_seed(0)

    def fn(x, y):
        pointwise = torch.maximum(x, y), torch.minimum(y, x), x.clamp(-1, 1), x.relu()
        return *pointwise, x.amax(1), x.amin(1), x.argmax(1), x.argmin(1)

    x = torch.tensor(
        [[NAN, 1, 5, 2, 0], [1, INF, NAN, -INF, NAN], [2, 4, -3, 4, -3], [-INF] * 5, [INF] * 5]
    )
    agree(compile, fn, (x, x.flip(0, 1)))


def case_narrow_types_accumulate_wide(compile):
    """Half-precision sums and their gradients accumulate in float32; bool and int8 in int64."""
    torch.manual_seed(0)

    def fn(x, scale, levels):
        counts = (x > 0).sum(), levels.sum()
        return x.mean(), (x / 64).sum(), (x / 64).cumsum(0), x / 64 * scale, *counts

    x, levels = 40 + 8 * torch.rand(3000), torch.full((300,), 100, dtype=torch.int8)
    calls = [  # the plain sum of x is past float16's largest number
        (x.to(dtype).requires_grad_(), _leaf([1.5], dtype), levels)
        for dtype in (torch.float16, torch.bfloat16)
    ]
    agree(compile, fn, *calls)


def case_python_floats_keep_double_precision(compile):
    """Literal and argument floats reach float64 kernels unrounded, however large or small."""
    torch.manual_seed(0)

    def fn(x, rate):
        return x * 0.1, x * rate + 1 / 3, (x * 1e-60) * 1e60, torch.full_like(x, rate)

    x = _rand(5, dtype=torch.float64)
    agree(compile, fn, (x, 0.7), (x, 1 + 2**-30), tol=1e-13)


def case_in_place_update_reads_other_positions(compile):
    """An update that reads flipped, transposed or rolled elements sees only the old values."""
    torch.manual_seed(0)

    def fn(grid, n):
        for _ in range(n):
            grid.add_(grid.flip(0) * 0.5)
            grid.copy_(grid.T * 0.75)
            grid[1:] = grid[:-1] - 0.25 * grid[1:]
        return grid.sum(1)

    agree(compile, fn, (torch.randn(96, 96), _count(2)))


def case_strided_inputs_and_cotangents(compile):
    """Inputs and incoming gradients may be transposed, sliced, offset or expanded."""
    torch.manual_seed(0)

    def fn(x, w):
        return torch.tanh(x * w) + x.sum(1, keepdim=True)

    def layouts():
        yield torch.randn(4, 6)
        yield torch.randn(6, 4).T
        yield torch.randn(5, 13)[1:, 1::2]
        yield torch.randn(6).expand(4, 6)
        yield torch.randn(()).expand(4, 6)

    compiled, w = compile(fn), _rand(6)
    for i, x in enumerate(layouts()):
        x.requires_grad_()
        for j, cotangent in enumerate(layouts()):
            ys = compiled(x, w), fn(x, w)
            assert_same(*ys, f"input layout {i}")
            grads = [torch.autograd.grad(y, (x, w), cotangent) for y in ys]
            for pair in zip(*grads, strict=True):
                assert_same(*pair, f"input layout {i}, cotangent layout {j}")


def case_closures_are_not_confused_or_frozen(compile):
    """Closures that share code keep their own cells, and a rebound cell is seen next call."""
    torch.manual_seed(0)

    def make(activation, gain):
        def fn(x):
            return activation(x) * gain

        def rebind(new_activation, new_gain):
            nonlocal activation, gain
            activation, gain = new_activation, new_gain

        return fn, rebind

    (first, rebind), (second, _) = make(torch.Tensor.sin, 2.0), make(torch.Tensor.cos, 2.0)
    compiled, args = compile(first), (_rand(4),)
    agree(lambda _: compiled, first, args)
    agree(compile, second, args)
    for cells in ((torch.Tensor.sin, -3.0), (torch.Tensor.exp, -3.0)):
        rebind(*cells)
        agree(lambda _: compiled, first, args)


def case_equal_scalars_are_different_arguments(compile):
    """0.0 and -0.0, or 1, 1.0 and True, compare equal but give their own signs and dtypes."""
    torch.manual_seed(0)

    def fn(mask, scalar):
        scaled = mask * scalar
        return scaled, 1 / scaled

    mask = torch.tensor([True, True, False])
    agree(compile, fn, *[(mask, scalar) for scalar in (0.0, -0.0, 1, 1.0, True)])


def case_arguments_start_to_alias_on_a_later_call(compile):
    """A write to one argument shows in the other exactly when they overlap in this call."""
    torch.manual_seed(0)

    def fn(target, other):
        before = other * 2
        target.add_(10)
        return before + other

    store, alone = torch.randn(8), torch.randn(4)
    separate, overlapping = (alone, torch.randn(4)), (store[:4], store[3:7])
    agree(compile, fn, separate, (alone, alone), overlapping, (store[:4], store[4:]), separate)


def case_write_through_an_operator_that_may_alias(compile):
    """A write after a no-op contiguous, cast or dropout reaches the input; after a copy, not."""
    torch.manual_seed(0)

    def fn(x):
        y = F.dropout(x.contiguous().float(), 0.3, training=False)
        y -= 2
        return x * y

    x = torch.randn(3, 3)
    agree(compile, fn, (x,), (x.T,), (x.double(),), (x,))


def case_train_eval_switch_reaches_every_submodule(compile):
    """Each call follows the current training flags, even when only one submodule changed."""
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh())
    twin = copy.deepcopy(reference)
    compiled = compile(twin)
    for outer, norm in ((True, True), (False, False), (True, False), (True, True)):
        for module in (twin, reference):
            module.train(outer)
            module[1].train(norm)
        _same_step(compiled, twin, reference, torch.randn(5, 3) + 1, f"training={outer, norm}")


def case_gradients_switched_on_after_the_first_call(compile):
    """A first call under no_grad, or with a frozen layer, does not cost later gradients."""
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    twin, x = copy.deepcopy(reference), torch.randn(5, 3)
    compiled = compile(twin)
    for recording, thawed in ((False, False), (True, False), (True, True), (True, False)):
        for module in (twin, reference):
            module[0].requires_grad_(thawed)
        with torch.set_grad_enabled(recording):
            _same_step(compiled, twin, reference, x, f"{recording=}, {thawed=}")
