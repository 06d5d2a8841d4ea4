"""Where compiled code meets autograd, Python's state and other tracers.

Each case takes `compile`, and passes with `lambda f: f`.
"""

import copy
import functools
import gc
import operator
import os
import pickle
import threading
import types
import warnings
import weakref
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

from support.oracle import agree, assert_same

XS = torch.linspace(-1, 1, 30).reshape(10, 3)


class _Bag:
    pass


class _Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(3, 3)

    def forward(self, xs):
        h = torch.zeros(3)
        for x in xs:
            h = torch.tanh(self.mix(h) + x)
        return h


def _trains_alike(compile, make, step=lambda call, module: call(XS).square().sum()):
    """Three steps of SGD on the loss `step` leave eager's parameters."""
    ends = []
    for wrap in (lambda f: f, compile):
        torch.manual_seed(0)
        module = make()
        call, optimizer = wrap(module), torch.optim.SGD(module.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            step(call, module).backward()
            optimizer.step()
        ends.append(nn.utils.parameters_to_vector(module.parameters()))
    assert_same(ends[1], ends[0], "parameters")


def _notices(compile, gain, change):
    """A recurrence that reads `gain()` on each iteration follows it after `change()`."""

    def fn(xs):
        h = torch.zeros(3)
        for x in xs:
            h = torch.tanh(gain() * h + x)
        return h

    compiled = compile(fn)
    before = compiled(XS)
    change()
    assert not torch.allclose(before, fn(XS)), "the change must matter"
    assert_same(compiled(XS), fn(XS), "after the change")


# An input that gets no gradient still ties the call to the graph behind it.


def case_detaching_the_state_inside_cuts_the_graph(compile):
    """Truncated backpropagation that detaches the incoming state runs for a second step."""

    def fn(h, w):
        return torch.tanh(h.detach() * w)

    compiled, h, w = compile(fn), torch.ones(3), torch.ones(3, requires_grad=True)
    for _ in range(3):
        h = compiled(h, w)
        h.sum().backward()


def case_stateful_module_that_detaches_its_state_trains(compile):
    """A module that keeps `self.h` between batches, and detaches it on entry, trains."""

    class Stateful(_Cell):
        h = torch.zeros(3)

        def forward(self, xs):
            h = self.h.detach()
            for x in xs:
                h = torch.tanh(self.mix(h) + x)
            self.h = h
            return h

    _trains_alike(compile, Stateful)


def case_attribute_overwritten_in_a_loop_trains(compile):
    """`self.last = h` in a loop does not tie a step to the graph of the step before."""

    class Remembers(_Cell):
        def forward(self, xs):
            h = torch.zeros(3)
            for x in xs:
                h = self.last = torch.tanh(self.mix(h) + x)
            return h

    _trains_alike(compile, Remembers)


def case_detached_input_sends_nothing_upstream(compile):
    """An input that is only detached sends no zeros to a custom backward, which would make NaN."""

    class Root(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(root := x.sqrt())
            return root

        @staticmethod
        def backward(ctx, gradient):
            return gradient / (2 * ctx.saved_tensors[0])

    w = torch.tensor([0.0, 4.0], requires_grad=True)
    compile(lambda x, target: (x * target.detach()).sum())(w, Root.apply(w)).backward()
    assert_same(w.grad, torch.tensor([0.0, 2.0]), "gradient")


def case_attribute_overwritten_in_a_loop_frees_earlier_calls(compile):
    """Forward calls that only set `self.last = h` do not keep every earlier call's graph."""

    class Remembers(_Cell):
        def forward(self, xs):
            h = torch.zeros(3)
            for x in xs:
                h = self.last = torch.tanh(self.mix(h) + x)
            return h

    compiled = compile(Remembers())
    first = weakref.ref(storage := (xs := XS.clone().requires_grad_()).untyped_storage())
    compiled(xs)
    del xs, storage
    for _ in range(3):
        compiled(XS.clone().requires_grad_())
    gc.collect()
    assert first() is None, "the first batch is still alive"


# Silent wrong results on the first call, or on the second shape.


def case_untaken_branch_sends_no_gradient_out_of_the_call(compile):
    """An input that only the untaken branch uses gets no zeros to meet an infinite derivative."""

    def fn(x, norm):
        return x / norm if norm > 0 else x

    x = torch.zeros(3, requires_grad=True)
    compile(fn)(x, x.square().sum().sqrt()).sum().backward()
    assert_same(x.grad, torch.ones(3), "gradient")


def case_state_keyed_by_tensor_follows_the_argument(compile):
    """`state[p]`, as optimizers keep it, is this parameter's state and not the first call's."""
    first, second = torch.zeros(3), torch.zeros(3)
    momentum = {first: torch.zeros(3), second: torch.zeros(3)}

    def step(p, gradient):
        p.sub_(momentum[p].mul_(0.9).add_(gradient))

    compiled = compile(step)
    compiled(first, torch.ones(3))
    compiled(second, torch.ones(3))
    assert_same(second, -torch.ones(3), "the second parameter")


def case_carry_is_compared_by_identity_on_each_trip(compile):
    """`h is start` is true on the first iteration alone."""

    def fn(xs):
        h = start = torch.zeros(3)
        for x in xs:
            h = x if h is start else 0.9 * h + 0.1 * x
        return h

    agree(compile, fn, (XS,))


def case_requires_grad_of_a_carry_is_read_on_each_trip(compile):
    """`h.requires_grad` is false on the first iteration and true afterwards."""

    def fn(xs):
        h = torch.zeros(3)
        for x in xs:
            h = 0.9 * h + x if h.requires_grad else 2 * x
        return h

    agree(compile, fn, (XS.clone().requires_grad_(),))


def case_reshape_of_a_carry_aliases_as_its_layout_says(compile):
    """A write through `h.reshape(-1)` misses `h` on iterations where `h` is transposed."""

    def fn(xs):
        h = torch.ones(3, 3)
        for x in xs:
            h.reshape(-1)[0] = 0.0
            h = (h + x).t()
        return h

    agree(compile, fn, (XS,))


class _Trajectory:
    def __init__(self, states):
        self.states = states

    def count(self):
        return len(self.states)

    @property
    def size(self):
        return self.count()


def case_property_that_calls_a_method_counts_every_item(compile):
    """A property that measures a loop's list through a method sees all its items, not one."""

    def fn(xs):
        path = _Trajectory([])
        for x in xs:
            path.states.append(x.exp())
        return torch.stack(path.states).sum(0) / path.size

    agree(compile, fn, (XS,))


def case_loop_index_is_a_number_in_a_constructor(compile):
    """`isinstance(t, int)` holds of a loop's index in `__init__`, which Python calls implicitly."""

    class Time:
        def __init__(self, t):
            self.value = t if isinstance(t, int | float) else 0.0

    def fn(xs):
        h = xs[0]
        for t, x in enumerate(xs):
            h = h + Time(t).value * x
        return h

    agree(compile, fn, (XS,))


def case_loop_index_is_a_numpy_scalar(compile):
    """`np.isscalar(t)` holds of a loop's index."""

    def fn(xs):
        h = xs[0]
        for t, x in enumerate(xs):
            h = h + (t if np.isscalar(t) else 0.0) * x
        return h

    agree(compile, fn, (XS,))


def case_changing_size_formats_as_its_value(compile):
    """`str(n)` of a size that has become symbolic is its digits, not a name such as "s41"."""
    scales = {"10": 1.0, "9": 2.0}
    agree(compile, lambda xs: xs * scales.get(str(xs.shape[0]), 0.0), (XS,), (XS[1:],))


def case_type_of_an_intermediate_is_tensor(compile):
    """`type(y)` of an intermediate finds `torch.Tensor` in a table of handlers."""
    scales = {torch.Tensor: 2.0}
    agree(compile, lambda x: x * scales.get(type(x + 1), 1.0), (XS,))


def case_scheduler_stepped_in_a_loop_advances(compile):
    """A torch scheduler that the loop steps gives each iteration its own rate."""

    def fn(xs):
        optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
        scheduler, h = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), xs[0]
        for x in xs:
            h = h + scheduler.get_last_lr()[0] * x
            scheduler.step()
        return h

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call")
        agree(compile, fn, (XS,))


def case_attribute_set_on_a_carry_is_seen_by_the_next_trip(compile):
    """An attribute that an iteration sets on its result is there on the next iteration."""

    def fn(xs):
        h = torch.zeros(3)
        for x in xs:
            h = torch.tanh(getattr(h, "gain", 0.0) * h + x)
            h.gain = 0.5
        return h

    agree(compile, fn, (XS,))


def case_handler_for_division_by_zero_runs(compile):
    """`except ZeroDivisionError` around `1 / t` runs at t = 0, or the loop is not compiled."""

    def fn(xs):
        h = xs[0]
        for t in range(len(xs)):
            try:
                weight = 1 / t
            except ZeroDivisionError:
                weight = 0.0
            h = weight * h + xs[t]
        return h

    agree(compile, fn, (XS,))


def case_power_of_a_changing_size_is_exact(compile):
    """`n ** 20` of a size that has become symbolic is Python's integer."""
    agree(compile, lambda xs: xs * (10**20 / len(xs) ** 20), (XS,), (XS[1:],))


def case_half_scalar_times_a_large_changing_number(compile):
    """A number that a loop computes is not rounded to float16 before it meets a 0-d half tensor."""

    def fn(x):
        return torch.stack([x * (1e-5 / t) * (1e5 * t) for t in range(1, 12)])

    agree(compile, fn, (torch.tensor(100.0, dtype=torch.float16),))


def case_polynomial_has_a_second_derivative_at_zero(compile):
    """`x ** k` with a loop's index `k` has eager's finite second derivative at 0."""

    def fn(x):
        total = 0 * x
        for k in range(12):
            total = total + x**k
        return total

    agree(compile, fn, (torch.tensor([0.0, 0.5], requires_grad=True),), order=2)


def case_saved_tensors_that_come_back_in_bfloat16(compile):
    """Backward does not read as float32 what a saved-tensor hook hands back in bfloat16."""
    x, w = torch.ones(64, requires_grad=True), torch.full((64,), 0.5, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().bfloat16(), lambda t: t):
        y = compile(lambda x, w: (x * w).sin())(x, w)
    assert_same(torch.autograd.grad(y.sum(), x)[0], w * w.cos(), "gradient", 2e-2)


# Bad input that eager refuses, and that gives a number here.


def _raises(compile, fn, *args):
    try:
        result = compile(fn)(*args)
    except (RuntimeError, IndexError, ValueError):
        return
    raise AssertionError(f"no error, but {result}")


def case_one_hot_checks_its_classes(compile):
    """A label that is out of range for `F.one_hot` raises, and is not a row of zeros."""
    _raises(compile, lambda labels: F.one_hot(labels, 3), torch.tensor([0, 3]))


def case_integer_tensor_division_by_zero_raises(compile):
    """Dividing an integer tensor by zero raises on the CPU."""
    _raises(compile, lambda a, b: a // b, torch.tensor([7, 8]), torch.tensor([2, 0]))


def case_max_of_no_elements_raises(compile):
    """`x.max()` of an empty batch raises."""
    _raises(compile, lambda x: x.max(), torch.ones(0))


def case_stack_of_a_list_left_empty_raises(compile):
    """`torch.stack` of a list that no iteration appended to raises."""

    def fn(xs):
        large = []
        for x in xs:
            if x.sum() > 100:
                large.append(x)
        return torch.stack(large).mean(0)

    _raises(compile, fn, XS)


# Silent wrong results on a later call.


def case_tracing_a_compiled_function_records_it_or_refuses(compile):
    """`torch.jit.trace` of a compiled function gives none that returns uninitialised memory."""

    def fn(x):
        return (2 * x).tanh() + 1

    compiled = compile(fn)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compiled(XS)
        try:
            traced = torch.jit.trace(lambda x: compiled(x), XS, check_trace=False)
        except Exception as error:
            assert "tritongrad" in type(error).__module__
            return
    assert_same(traced(-XS), fn(-XS), "traced")


def case_cached_parametrization_is_computed_on_each_step(compile):
    """Under `parametrize.cached()`, a weight that was read before the call is this step's."""

    def make():
        cell = _Cell()
        nn.utils.parametrizations.weight_norm(cell.mix)
        return cell

    def evaluate(call, module):
        with torch.no_grad(), parametrize.cached():
            module.mix.weight.norm()  # as for a log
            return call(XS)

    module = make()
    call = compile(module)
    evaluate(call, module)
    with torch.no_grad():
        module.mix.parametrizations.weight.original0.mul_(3)
    assert_same(evaluate(call, module), module(XS), "after the update")


def case_numpy_argument_is_read_from_this_call(compile):
    """An array argument equal to an earlier one is read itself, not the earlier, changed, array."""

    def fn(start, xs):
        return xs * torch.from_numpy(start)

    compiled, first = compile(fn), np.ones(3, "f")
    compiled(first, XS)
    first *= 5
    assert_same(compiled(np.ones(3, "f"), XS), XS, "second call")


def case_schedulers_last_rate_is_guarded(compile):
    """`scheduler.get_last_lr()` is read anew after `scheduler.step()`."""
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.step()
    _notices(compile, lambda: scheduler.get_last_lr()[0], scheduler.step)


def case_threading_event_is_guarded(compile):
    """A flag kept in a `threading.Event` is read anew after it is set."""
    warm = threading.Event()
    _notices(compile, lambda: 0.9 if warm.is_set() else 0.5, warm.set)


def case_settings_behind_a_cached_getter_are_guarded(compile):
    """The object that an `lru_cache` getter returns is guarded like any other."""

    @functools.lru_cache
    def settings():
        return types.SimpleNamespace(gain=0.5)

    settings()
    _notices(compile, lambda: settings().gain, lambda: setattr(settings(), "gain", 0.9))


def case_singleton_made_by_new_is_guarded(compile):
    """A singleton that `__new__` hands out is guarded."""

    class Config:
        _instance = None

        def __new__(cls):
            if cls._instance is None:
                cls._instance = super().__new__(cls)
            return cls._instance

    Config().gain = 0.5
    _notices(compile, lambda: Config().gain, lambda: setattr(Config(), "gain", 0.9))


def case_constructor_of_a_module_made_in_the_call_is_guarded(compile):
    """What `__init__` reads is guarded when the function builds the module, as with `Loss()(x)`."""
    config = types.SimpleNamespace(gain=0.5)

    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.factor = config.gain

        def forward(self, x):
            return self.factor * x

    compiled = compile(lambda xs: Scale()(xs))
    compiled(XS)
    config.gain = 0.9
    assert_same(compiled(XS), 0.9 * XS, "after the change")


def case_method_chosen_by_a_formatted_name_is_guarded(compile):
    """What `getattr(self, f"step_{kind}")` calls is guarded, though the method is not new."""
    config = types.SimpleNamespace(gain=0.5)

    class Solver:
        kind = "euler"

        def step_euler(self):
            return config.gain

    solver = Solver()
    change = functools.partial(setattr, config, "gain", 0.9)
    _notices(compile, lambda: getattr(solver, f"step_{solver.kind}")(), change)


def case_attrgetter_made_outside_is_guarded(compile):
    """The attribute that a ready-made `operator.attrgetter` fetches is guarded."""
    bag, get = _Bag(), operator.attrgetter("gain")
    bag.gain = 0.5
    _notices(compile, lambda: get(bag), lambda: setattr(bag, "gain", 0.9))


def case_items_of_an_object_array_are_guarded(compile):
    """The objects in a NumPy array of dtype object are guarded, as those in a list are."""
    grid = np.array([types.SimpleNamespace(gain=0.5)])
    _notices(compile, lambda: grid[0].gain, lambda: setattr(grid[0], "gain", 0.9))


def case_global_read_through_globals_is_guarded(compile):
    """An existing global that is read as `globals()[name]` is guarded."""
    name = "_GAIN"
    with mock.patch.dict(globals(), {name: 0.5}):
        _notices(compile, lambda: globals()[name], lambda: globals().update({name: 0.9}))


def case_patched_torch_function_is_guarded(compile):
    """Replacing `F.gelu`, as an ablation or a test does, takes effect on the next call."""
    compiled = compile(lambda xs: F.gelu(xs))
    compiled(XS)
    with mock.patch.object(F, "gelu", torch.tanh):
        assert_same(compiled(XS), XS.tanh(), "patched")


def case_fresh_numpy_generator_draws_on_each_call(compile):
    """`np.random.default_rng()` made in the function is refused, or draws anew on each call."""
    compiled = compile(lambda xs: xs + np.random.default_rng().normal())
    assert not torch.equal(compiled(XS), compiled(XS)), "the noise is frozen"


def case_shallow_copy_has_its_own_attributes(compile):
    """Setting an attribute on `copy.copy(compiled)` leaves the original alone."""
    compiled = compile(nn.LeakyReLU(0.1))
    copy.copy(compiled).negative_slope = 0.9
    assert_same(compiled(XS), F.leaky_relu(XS, 0.1), "the original")


def case_compiling_leaves_a_subclass_registry_alone(compile):
    """Compiling a module does not run its base's `__init_subclass__`, which replaces its entry."""
    registry = {}

    class Base(nn.Module):
        def __init_subclass__(cls):
            registry[cls.__name__] = cls

    class Double(Base):
        def forward(self, x):
            return 2 * x

    compile(Double())
    assert_same(registry["Double"]()(XS), 2 * XS, "a new one")


# Crashes.


def _survives(action):
    """`action` may raise, in a child process, but must not be killed by a signal."""
    if (child := os.fork()) == 0:
        try:
            action()
        finally:
            os._exit(0)
    assert (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == 0, f"signal {-code}"


def case_call_on_fake_tensors_does_not_kill_the_process(compile):
    """A call under `FakeTensorMode`, as memory estimators make, does not run C on null pointers."""
    from torch._subclasses import FakeTensorMode

    def action():
        with FakeTensorMode():
            compile(lambda x: 2 * x.sin())(torch.ones(3))

    _survives(action)


def case_weight_released_before_backward_does_not_kill_the_process(compile):
    """Backward after `w.data = torch.empty(0)`, as offloading does, raises as eager's does."""

    def action():
        x, w = torch.ones(100, requires_grad=True), torch.ones(100, requires_grad=True)
        y = compile(lambda x, w: (x * w).sin())(x, w)
        w.data = torch.empty(0)
        y.sum().backward()

    _survives(action)


def case_inference_tensor_that_eager_does_not_save(compile):
    """Features made under `inference_mode` can be added to a parameter, as they can eagerly."""
    with torch.inference_mode():
        features = torch.ones(3)
    compile(lambda x, w: (x + w).sin())(
        features, torch.ones(3, requires_grad=True)
    ).sum().backward()


def case_handler_around_cholesky_runs(compile):
    """The usual retry with jitter, in `except RuntimeError`, runs when the factorisation fails."""

    def fn(a):
        try:
            return torch.linalg.cholesky(a)
        except RuntimeError:
            return torch.linalg.cholesky(a + 2 * torch.eye(3))

    agree(compile, fn, (torch.eye(3),), (-torch.eye(3),))


def case_returned_list_items_can_be_written(compile):
    """An item of a list that a loop built and the function returned can be changed in place."""

    def fn(xs):
        states = []
        for x in xs:
            states.append(2 * x)
        return states

    compile(fn)(XS.clone().requires_grad_())[0] += 1


def case_batch_norm_in_eval_then_train_shares_a_backward(compile):
    """One backward covers an eval-mode call and a later train-mode call of a BatchNorm."""
    compiled = compile(nn.BatchNorm1d(3))
    frozen = compiled.eval()(XS)
    (frozen + compiled.train()(XS)).square().sum().backward()


def case_compiler_behind_a_launcher_is_found(compile):
    """`CC="ccache gcc"`, here with `env` as the launcher, is a working compiler."""
    with mock.patch.dict(os.environ, CC="env gcc"), warnings.catch_warnings():
        warnings.simplefilter("error")
        compile(lambda x: x + 1)(XS)


def case_slice_of_a_compiled_sequential_runs(compile):
    """`compiled[:2]` of an `nn.Sequential`, which calls `self.__class__`, can be called."""
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 1))
    assert_same(compile(model)[:2](XS), model[:2](XS), "the first two layers")


def case_lazy_module_compiles_or_runs_eagerly(compile):
    """The first call of a `LazyLinear` initialises it."""
    assert compile(nn.LazyLinear(2))(XS).shape == (10, 2)


def case_parametrization_can_be_added_to_a_compiled_module(compile):
    """`weight_norm(compiled)`, which swaps the module's class, leaves it callable."""
    compiled = nn.utils.parametrizations.weight_norm(compile(nn.Linear(3, 3)))
    assert_same(compiled(XS), F.linear(XS, compiled.weight, compiled.bias), "output")


def case_vectorized_jacobian_works(compile):
    """`jacobian(..., vectorize=True)`, which batches the cotangents, gives eager's."""
    cell, jacobian = _Cell(), torch.autograd.functional.jacobian
    assert_same(jacobian(compile(cell), XS, vectorize=True), jacobian(cell, XS), "Jacobian")


def _double(x):
    return 2 * x


def case_decorated_function_can_be_pickled(compile):
    """A module-level function under `@compile` pickles, as a process pool or `torch.save` needs."""
    with mock.patch.dict(globals(), _double=compile(_double)):  # what the decorator does
        assert_same(pickle.loads(pickle.dumps(_double))(XS), 2 * XS, "unpickled")
