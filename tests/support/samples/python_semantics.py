"""The kinds of fault in Python's semantics that users report against loop and autodiff compilers.

Each case takes `compile`, and passes with `lambda f: f`.
"""

import collections

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from support.oracle import agree, assert_same

INF = float("inf")


def _rand(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def case_negative_power_of_the_index_is_a_fraction(compile):
    """`2 ** -k` and `k ** -2` are floats, as in Python, when `k` counts the iterations."""
    torch.manual_seed(0)

    def fn(xs):
        halving, squares = torch.zeros_like(xs[0]), torch.zeros_like(xs[0])
        for k, x in enumerate(xs, 1):
            halving = halving + 2**-k * x
            squares = squares + k**-2 * x
        return halving, squares

    agree(compile, fn, (_rand(12, 3),))


def case_closures_made_in_a_loop_bind_as_python_does(compile):
    """A lambda reads the loop's variable when it is called; a default reads it when it is made."""
    torch.manual_seed(0)

    def fn(xs, h):
        late, early = [], []
        for x in xs:
            h = torch.tanh(h + x)
            late.append(lambda v: v * h)  # noqa: B023
            early.append(lambda v, h=h: v * h)
        return late[0](xs[0]), early[0](xs[0]), early[7](xs[1])

    agree(compile, fn, (_rand(12, 3), _rand(3)))


def case_bounded_history_feeds_a_multistep_solver(compile):
    """A `deque(maxlen=3)` of slopes drops its oldest while the order of the method ramps up."""
    torch.manual_seed(0)

    def fn(y, w):
        slopes = collections.deque(maxlen=3)
        for _ in range(14):
            slopes.appendleft(torch.tanh(y @ w))
            if len(slopes) < 3:
                y = y + 0.1 * slopes[0]
            else:
                y = y + 0.1 * (23 * slopes[0] - 16 * slopes[1] + 5 * slopes[2]) / 12
        return y

    agree(compile, fn, (_rand(2, 3), _rand(3, 3)))


def case_recurrence_reads_two_taps_and_stops_early(compile):
    """`ys[-1]` and `ys[-2]` feed a loop that the data ends, and the inputs' gradients line up."""
    torch.manual_seed(0)

    def fn(xs, a):
        ys = [xs[0], xs[1]]
        for x in xs[2:]:
            ys.append(a[0] * ys[-1] + a[1] * ys[-2] + x.abs())
            if ys[-1].sum() > 30:
                break
        return torch.stack(ys)

    agree(compile, fn, (_rand(24, 3), torch.tensor([0.7, 0.3], requires_grad=True)))


def case_batch_norm_in_a_cell_updates_on_every_trip(compile):
    """Running statistics and their counter advance once a step, also as a cumulative average."""
    torch.manual_seed(0)

    class Net(nn.Module):
        def __init__(self, momentum):
            super().__init__()
            self.mix, self.norm = nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3, momentum=momentum)

        def forward(self, xs):
            h = torch.zeros_like(xs[0])
            for x in xs:
                h = torch.tanh(self.norm(self.mix(h) + x))
            return h

    for momentum in (0.1, None):
        agree(compile, Net(momentum), (_rand(12, 4, 3),), (_rand(12, 4, 3),))


def case_mask_made_on_the_first_trip_is_kept(compile):
    """A cell that caches its dropout mask uses one mask for all steps, and a new one next call."""
    torch.manual_seed(0)

    class Net(nn.Module):
        def step(self, x):
            if self.mask is None:
                self.mask = torch.bernoulli(torch.full_like(x, 0.5))
            return x * self.mask

        def forward(self, xs):
            self.mask = None
            return torch.stack([self.step(x) for x in xs])

    compiled, xs = compile(Net()), torch.ones(12, 40, requires_grad=True)
    first, second = compiled(xs), compiled(xs)
    assert_same(first, first[0].expand(12, 40), "the mask of each trip")
    assert_same(torch.autograd.grad(first.sum(), xs)[0], first, "the gradient")
    assert not torch.equal(first, second), "two calls drew one mask"


def case_cached_parametrisation_is_computed_once(compile):
    """Spectral norm iterates once under `parametrize.cached()`, and once a step without it."""
    torch.manual_seed(0)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = parametrizations.spectral_norm(nn.Linear(3, 3))
            with torch.no_grad():  # so that the power iteration is far from converged
                self.mix.parametrizations.weight.original.copy_(torch.randn(3, 3))

        def roll(self, xs):
            h = torch.zeros_like(xs[0])
            for x in xs:
                h = torch.tanh(self.mix(h) + x)
            return h

        def forward(self, xs, cache):
            if not cache:
                return self.roll(xs)
            with parametrize.cached():
                return self.roll(xs)

    xs = _rand(12, 2, 3)
    agree(compile, Net(), (xs, True), (xs, True), (xs, False))


def case_state_detached_every_few_trips(compile):
    """Truncated backpropagation cuts the gradient at each boundary, and nowhere else."""
    torch.manual_seed(0)

    def fn(xs, w):
        h, loss = torch.zeros_like(xs[0]), 0
        for t, x in enumerate(xs):
            if t % 5 == 0:
                h = h.detach()
            h = torch.tanh(h @ w + x)
            loss = loss + h.square().mean()
        return loss, h

    agree(compile, fn, (_rand(13, 2, 3), _rand(3, 3)), order=2)


def case_float_state_of_a_neuron_becomes_a_tensor(compile):
    """A potential that is reset to a Python float takes the batch's shape, call after call."""
    torch.manual_seed(0)

    class Neuron(nn.Module):
        def forward(self, x):
            if isinstance(self.v, float):
                self.v = torch.full_like(x, self.v)
            self.v = 0.8 * self.v + x
            return torch.sigmoid(4 * self.v)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix, self.neuron = nn.Linear(3, 3), Neuron()

        def forward(self, xs):
            self.neuron.v = -0.5
            return sum(self.neuron(self.mix(x)) for x in xs) / len(xs)

    agree(compile, Net(), (_rand(12, 2, 3),), (_rand(12, 4, 3),))


def case_banded_alignment_table_has_the_right_gradient(compile):
    """Nested loops fill a table within a band; Python's `min` picks one neighbour of three."""
    torch.manual_seed(0)

    def fn(a, b):
        n, m = len(a), len(b)
        table = torch.full((n + 1, m + 1), INF)
        table[0, 0] = 0
        for i in range(1, n + 1):
            for j in range(max(1, i - 2), min(m, i + 2) + 1):
                best = min(table[i - 1, j], table[i, j - 1], table[i - 1, j - 1])
                table[i, j] = (a[i - 1] - b[j - 1]) ** 2 + best
        return table[n, m]

    agree(compile, fn, (_rand(12), _rand(13)))


def case_running_best_survives_continue(compile):
    """A search that skips candidates sends the gradient to the winner, and returns its place."""
    torch.manual_seed(0)

    def fn(costs, x):
        best, place = -INF, None
        for i in range(12):
            for j in range(i):
                if costs[i, j] < 0:
                    continue
                score = (costs[i, j] * x).sin().sum()
                if score > best:
                    best, place = score, (i, j)
        return best, place

    agree(compile, fn, (_rand(12, 12), _rand(3)), (_rand(12, 12), _rand(3)))


def case_numpy_scalars_work_on_the_trip_number(compile):
    """A sampler may index a NumPy schedule by its step, and call NumPy on the step."""
    torch.manual_seed(0)
    betas = np.linspace(0.01, 0.2, 12)

    def fn(x, w):
        for t in reversed(range(12)):
            x = (x - betas[t] * torch.tanh(x @ w)) / np.sqrt(1 - betas[t])
            x = x * np.cos(t / 40)
        return x

    agree(compile, fn, (_rand(2, 3), _rand(3, 3)))


def case_complex_state_turns_by_a_python_phase(compile):
    """A complex recurrence may use `conj` and an imaginary literal times the iteration's number."""
    torch.manual_seed(0)

    def fn(xs, angle):
        h, ys = torch.zeros(3, dtype=torch.complex64), []
        for t, x in enumerate(xs):
            h = 0.9 * torch.exp(1j * t * angle) * h + x
            ys.append((h.conj() * (1 + 2j)).real)
        return torch.stack(ys), torch.view_as_real(h)

    agree(compile, fn, (_rand(12, 3), _rand(3)))


def case_short_last_chunk_passes_its_state_on(compile):
    """A chunked causal filter is right when the last chunk is shorter than its state."""
    torch.manual_seed(0)

    def fn(xs, state, taps):
        ys = []
        for start in range(0, len(xs), 4):
            window = torch.cat([state, xs[start : start + 4]])
            ys.append((window.unfold(0, 4, 1) * taps).sum(-1))
            state = window[-3:]
        return torch.cat(ys), state

    rest = _rand(3, 2), _rand(2, 4)
    agree(compile, fn, (_rand(48, 2), *rest), (_rand(49, 2), *rest), (_rand(54, 2), *rest))


def case_loop_variables_keep_their_last_values(compile):
    """After a strided, descending or empty range, its variable is what Python leaves in it."""
    torch.manual_seed(0)

    def fn(xs, stop):
        h, i, j = xs[0], -1, -1
        for i in range(len(xs) - 1, 0, -3):
            h = torch.tanh(h + xs[i])
            i = i * 2  # does not disturb the next iteration
        for j in range(2, int(stop), 2):
            h = h * xs[j].cos()
        return h * i + j, i, j

    xs = _rand(38, 3)
    agree(compile, fn, *[(xs, torch.tensor(stop)) for stop in (27, 1, 2, 28)])


# What a carried variable forgets, and what backward reads late


def case_identity_test_follows_the_state(compile):
    """`is` tells which of two tensors a variable holds on this iteration."""
    torch.manual_seed(0)

    def fn(xs, even, odd):
        h, w = torch.zeros_like(xs[0]), even
        for x in xs:
            h = torch.tanh(h @ w + x)
            w = odd if w is even else even
        return h

    agree(compile, fn, (_rand(12, 2, 3), _rand(3, 3), _rand(3, 3)))


def case_custom_backward_runs_outside_autocast(compile):
    """A float32 product keeps a float32 backward, though its caller is under float16 autocast."""
    torch.manual_seed(0)

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h, w):
            ctx.save_for_backward(h, w)
            with torch.autocast("cpu", enabled=False):
                return h @ w

        @staticmethod
        def backward(ctx, grad):
            h, w = ctx.saved_tensors
            return grad @ w.T, h.T @ grad

    def fn(xs, w):
        h = torch.zeros_like(xs[0])
        with torch.autocast("cpu", dtype=torch.float16):
            for x in xs:
                h = Product.apply(h, w) / 4 + x
        return h * 2.0**20  # as a loss scaler would

    agree(compile, fn, (_rand(12, 2, 3), _rand(3, 3)))


def case_write_through_data_reaches_the_saved_value(compile):
    """After `h.data.clamp_()`, the backward of the op that made `h` sees the clamped `h`."""
    torch.manual_seed(0)

    def fn(xs, w):
        h = torch.zeros_like(xs[0])
        for x in xs:
            h = torch.tanh(h @ w + x)
            h.data.clamp_(-0.8, 0.8)
        return h

    agree(compile, fn, (_rand(12, 2, 3), _rand(3, 3)))


def case_constant_state_does_not_require_grad(compile):
    """A penalty on what needs a gradient skips the constant first state."""
    torch.manual_seed(0)

    def fn(xs, w):
        h, penalty = torch.ones(3), torch.zeros(())
        for x in xs:
            if h.requires_grad:
                penalty = penalty + h.square().sum()
            h = torch.tanh(h * w + x)
        return h, penalty

    agree(compile, fn, (torch.randn(12, 3), _rand(3)))


def case_index_past_the_end_reaches_its_handler(compile):
    """A look-ahead that falls off the sequence is caught, and zeros stand in."""
    torch.manual_seed(0)

    def fn(xs):
        h = torch.zeros_like(xs[0])
        for t in range(len(xs)):
            try:
                ahead = xs[t + 1]
            except IndexError:
                ahead = torch.zeros_like(h)
            h = torch.tanh(h + xs[t] - ahead)
        return h

    agree(compile, fn, (_rand(12, 3),))


def case_transposed_state_keeps_its_layout(compile):
    """`contiguous()` of a transposed state is a copy, so a write to it leaves the state alone."""
    torch.manual_seed(0)

    def fn(xs):
        h = xs[0].T
        for x in xs:
            h = 0.5 * h + x.T
        off_diagonal = h.contiguous()
        off_diagonal[0, 0] = 0
        return h, off_diagonal

    agree(compile, fn, (_rand(12, 3, 3),))


def case_scalar_probe_knows_the_trip_number(compile):
    """`np.isscalar(t)` is true of a loop's index, as it is of any int."""
    torch.manual_seed(0)

    def fn(xs):
        h = torch.zeros_like(xs[0])
        for t, x in enumerate(xs):
            h = torch.tanh(h + x * (0.1 * t if np.isscalar(t) else 1.0))
        return h

    agree(compile, fn, (_rand(12, 3),))


def case_list_that_grows_is_walked_to_its_end(compile):
    """A loop over a work list visits what the loop itself adds."""
    torch.manual_seed(0)

    def fn(xs, w):
        nodes, total = [torch.tanh(x) for x in xs], 0
        for node in nodes:
            total = total + node
            if len(nodes) < 16:
                nodes.append(node * w)
        return total

    agree(compile, fn, (_rand(12, 3), _rand(3)))


def case_complex_pseudo_inverse_has_the_right_gradient(compile):
    """The gradient of `pinv` conjugates where it should, on each iteration."""
    torch.manual_seed(0)

    def fn(parts, shifts):
        a, total = torch.view_as_complex(parts), 0
        for shift in shifts:
            total = total + torch.view_as_real(torch.linalg.pinv(a + shift))
        return total

    agree(compile, fn, (_rand(3, 2, 2, dtype=torch.float64), _rand(12, dtype=torch.float64)))


def case_grad_mode_is_switched_on_after_a_burn_in(compile):
    """`set_grad_enabled(True)` under `if t == 8` acts from that iteration on, and not before."""
    torch.manual_seed(0)

    def fn(xs, w):
        h = torch.zeros_like(xs[0])
        with torch.no_grad():
            for t in range(len(xs)):
                if t == 8:
                    torch.set_grad_enabled(True)
                h = 0.9 * h + torch.tanh(xs[t] * w)
        return h

    agree(compile, fn, (_rand(12, 3), _rand(3)))


def case_number_is_a_scalar_on_the_first_trip(compile):
    """A survival weight that starts as `1.0` is one number then, not one for each row."""
    torch.manual_seed(0)

    def fn(xs, price):
        alive, cost = 1.0, 0
        for x in xs:
            cost = cost + (alive * price).sum()
            alive = alive * torch.sigmoid(x)
        return cost

    agree(compile, fn, (_rand(12, 4, 3), _rand(3)))


def case_numpy_scratch_is_copied_when_converted(compile):
    """`torch.tensor(array)` keeps the values that the array had then."""
    torch.manual_seed(0)

    def fn(xs):
        h, decay = torch.zeros_like(xs[0]), np.ones(3, dtype=np.float32)
        for x in xs:
            h = h + x * torch.tensor(decay)
            decay *= 0.8
        return h

    agree(compile, fn, (_rand(12, 3),))


def case_custom_backward_reads_a_setting_when_it_runs(compile):
    """A gain that is set between forward and backward is the one that backward uses."""
    torch.manual_seed(0)
    settings = {}

    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            return h.clone()

        @staticmethod
        def backward(ctx, grad):
            return -settings["gain"] * grad

    def fn(xs):
        h = torch.zeros_like(xs[0])
        for x in xs:
            h = 0.9 * h + Reverse.apply(x)
        return h

    def gradient(call, xs):
        settings["gain"] = 1.0
        loss = call(xs).square().sum()
        settings["gain"] = 0.25
        return torch.autograd.grad(loss, xs)[0]

    xs = _rand(12, 3)
    assert_same(gradient(compile(fn), xs), gradient(fn, xs), "the gradient")
