"""`mode="max-autotune"`, on the CPU and with a clock that the tests set."""

import copy
import os
import signal
import warnings

import pytest
import torch

import tritongrad
from support import oracle, workloads
from support.targets import rand
from tritongrad.driver.autotuning import autotuner, measurements, outcomes
from tritongrad.driver.autotuning.measurements import Bench
from tritongrad.runtime import cache
from tritongrad.targets import c
from tritongrad.targets.triton import TritonTarget
from tritongrad.tuning import Tuning

OTHER_THRESHOLDS = autotuner.other_thresholds


def decay(xs, w):
    h = torch.zeros_like(xs[0])
    for x in xs:
        h = torch.tanh(w * h + x)
    return h


def arguments(steps=5):
    return rand(steps, 3, 8), rand(8)


def compile(fn, mode="max-autotune", **options):
    return tritongrad.compile(fn, mode=mode, fullgraph=True, **options)


def schedules(report):
    return [x.schedule for x in report.schedules]


def stepped(contender, direction):
    program = contender.programs.get(direction)
    return bool(program) and any(x.schedule == "stepped" for x in program.lowered.schedules)


class Machine:
    """Each run moves the clock on by its `cost`. By default a stepped backward is the fastest."""

    def __init__(self, monkeypatch):
        self.now, self.runs, self.thresholds = 0.0, 0, []
        self.cost = lambda x: 0.4 + 0.2 * stepped(x, "forward") - 0.2 * stepped(x, "backward")
        self.spoil = lambda contender, values: None
        real = Bench.run

        def run(bench, contender):
            self.now, self.runs = self.now + self.cost(contender), self.runs + 1
            self.spoil(contender, values := real(bench, contender))
            return values

        def thresholds(*args):
            return [x for x in OTHER_THRESHOLDS(*args) if x[0] in self.thresholds]

        monkeypatch.setattr(Bench, "run", run)
        monkeypatch.setattr(measurements, "clock", lambda: self.now)
        monkeypatch.setattr(autotuner, "other_thresholds", thresholds)

    def restart(self):
        """As if in a new process, with the same cache."""
        outcomes._known.clear()
        self.runs = 0


@pytest.fixture
def machine(monkeypatch):
    """The notes are each test's own, and the C libraries are shared."""
    monkeypatch.setattr(outcomes, "_known", {})
    before = {*cache.directory().glob("*.note")}
    yield Machine(monkeypatch)
    for note in {*cache.directory().glob("*.note")} - before:
        note.unlink()


def tuned(fn=decay, args=None, **options):
    """The report after one call, which agrees with eager."""
    compiled, args = compile(fn, **options), args or arguments()
    oracle.agree(lambda _: compiled, fn, args)
    return tritongrad.explain(compiled, *args)


def verdicts(report):
    return [x.verdict for x in report.tried]


@pytest.mark.parametrize("mode", ["max-autotune", "max-autotune-no-cudagraphs"])
def test_the_fastest_plan_of_each_direction_wins(machine, capsys, mode):
    report = tuned(mode=mode)
    assert schedules(report) == ["resident", "stepped"]
    assert verdicts(report) == ["no faster", "taken"]
    assert machine.runs == 1 + 2 * (1 + 2 * 5)  # the default, and then a check and a race for each
    progress, summary = capsys.readouterr().err, " ".join(str(report).split())
    for text in (progress, summary):
        assert "2 tried, and 1 taken: 2.00 times as fast as the default" in text
        assert all(f"{x.change}: {x.finding}" in text for x in report.tried)
    assert "stepped, as that was timed as the fastest" in summary


def test_the_call_runs_the_winner(machine):
    compiled = compile(decay)
    compiled(*arguments()).sum().backward()
    (entry,) = compiled._entries
    programs = [x.program.lowered for x in entry.graph.compiled.compiler.store.values()]
    assert [x.schedules[0].schedule for x in programs] == ["resident", "stepped"]


@pytest.mark.slow
def test_a_threshold_can_win_and_one_that_changes_no_code_is_not_timed(machine):
    machine.thresholds = ["shifts_tapes", "max_axis_pieces"]
    machine.cost = lambda x: 0.2 if x.compiled.compiler.target.tuning.shifts_tapes else 0.1
    report = tuned()
    assert [x.change for x in report.tried[2:]] == ["shifts_tapes = False"]
    assert verdicts(report)[2] == "taken" and "shift_tapes" not in report.stages


@pytest.mark.slow
def test_a_gain_within_the_noise_is_not_taken(machine):
    machine.cost = lambda x: 0.99 if stepped(x, "backward") else 1.0
    assert schedules(tuned()) == ["resident"] * 2


def test_other_modes_and_explain_time_nothing(machine, capsys):
    assert "\nautotuning" not in str(tuned(mode="reduce-overhead"))
    assert "not timed" in str(tritongrad.explain(compile(decay), *arguments()))
    assert machine.runs == 0 and not capsys.readouterr().err


def test_a_second_process_times_nothing(machine, capsys):
    first = tuned()
    machine.restart()
    capsys.readouterr()
    second = tuned()
    assert machine.runs == 0 and not capsys.readouterr().err
    assert second.tried == first.tried and second.kernels == first.kernels


@pytest.mark.slow
def test_a_damaged_entry_is_timed_again(machine):
    tuned()
    for note in cache.directory().glob("*.note"):
        note.write_bytes(note.read_bytes().replace(b"[1]", b"[0]"))
    machine.restart()
    assert schedules(tuned()) == ["resident", "stepped"] and machine.runs


def test_an_entry_is_for_one_program_device_and_version(machine, monkeypatch):
    def is_known(*args):
        return bool(tritongrad.explain(compile(decay), *args).tried)

    tuned()
    xs, w = arguments()
    assert is_known(xs, w)
    assert not is_known(*arguments(steps=6)) and not is_known(xs.detach(), w)
    with monkeypatch.context() as patch:
        patch.setattr(c, "_processor", lambda: "another")
        assert not is_known(xs, w)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("9.0"))
    assert not is_known(xs, w)


@pytest.mark.slow
def test_symbolic_sizes_are_timed_once(machine):
    compiled = compile(decay, dynamic=True)
    oracle.agree(lambda _: compiled, decay, arguments(5))
    machine.runs = 0
    oracle.agree(lambda _: compiled, decay, arguments(40))
    assert machine.runs == 0
    assert schedules(tritongrad.explain(compiled, *arguments(40))) == ["resident", "stepped"]


@pytest.mark.parametrize(("position", "error"), [(0, float("nan")), (-1, 1e-6)])
def test_a_plan_that_differs_is_dropped_with_a_warning(machine, position, error):
    def spoil(contender, values):
        if stepped(contender, "backward"):
            [*values.tensors.values()][position].view(-1)[-1] += error

    machine.spoil = spoil
    with pytest.warns(tritongrad.FallbackWarning, match="backward scan .* differs from the def"):
        report = tuned()
    assert schedules(report) == ["resident"] * 2 and verdicts(report)[1] == "dropped"


@pytest.mark.parametrize(("error", "count"), [(MemoryError, 0), (ZeroDivisionError, 1)])
def test_a_plan_that_raises_is_dropped_and_only_a_fault_warns(machine, error, count):
    def spoil(contender, values):
        if stepped(contender, "backward"):
            raise error

    machine.spoil = spoil
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert verdicts(tuned()) == ["no faster", "dropped"]
    assert len(caught) == count


@pytest.mark.slow
def test_a_change_that_saves_far_more_is_dropped(machine, monkeypatch):
    def run(bench, contender, real=Bench.run):
        values = real(bench, contender)
        return values._replace(saved_bytes=2**30) if stepped(contender, "backward") else values

    monkeypatch.setattr(Bench, "run", run)
    assert "it saves 1,073,741,824 bytes" in tuned().tried[1].reason


@pytest.mark.slow
def test_the_budget_ends_the_search_and_a_larger_one_starts_it_again(machine, monkeypatch):
    for seconds, count, is_timed in [
        ("0", 0, False),
        ("1", 1, True),
        ("1", 1, False),
        ("99", 2, True),
    ]:
        monkeypatch.setenv("TRITONGRAD_AUTOTUNE_SECONDS", seconds)
        machine.restart()
        report = tuned()
        assert (len(report.tried), machine.runs > 0) == (count, is_timed)
        assert ("within the limit of 1 s" in str(report)) == (seconds == "1")


@pytest.mark.parametrize("seconds", ["soon", "-1", "nan"])
def test_a_wrong_budget_is_an_error(machine, monkeypatch, seconds):
    monkeypatch.setenv("TRITONGRAD_AUTOTUNE_SECONDS", seconds)
    with pytest.raises(tritongrad.OptionError, match="number of seconds"):
        tritongrad.compile(decay, mode="max-autotune")(*arguments())


def test_ctrl_c_stops_the_search_and_keeps_nothing(machine, interruptible):
    machine.spoil = lambda *_: machine.runs == 3 and os.kill(os.getpid(), signal.SIGINT)
    compiled, args = compile(decay), arguments()
    with pytest.raises(KeyboardInterrupt):
        compiled(*args)
    assert machine.runs == 3 and not tritongrad.explain(compiled, *args).tried
    oracle.agree(lambda _: compiled, decay, args)
    assert verdicts(tritongrad.explain(compiled, *args)) == ["no faster", "taken"]


class Noisy(torch.nn.Module):
    """It draws, writes to an argument and a buffer, and ends only on data such as it is given."""

    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.rand(8) / 2)
        self.register_buffer("count", torch.zeros(()))
        self.last = None

    def forward(self, x):
        self.count += 1
        h = x.mul_(2) + torch.rand_like(x)
        while h.abs().max() > 0.5:
            h = h * self.w
        self.last = h.detach()
        return h


def test_trials_have_no_effect_that_can_be_seen(machine):
    def observe(mode, module=Noisy()):  # noqa: B008
        module, x, hooks = copy.deepcopy(module), torch.ones(3, 8), []
        module.w.register_hook(hooks.append)
        torch.manual_seed(0)
        y = compile(module, mode)(x)
        assert module.w.grad is None and not hooks
        y.sum().backward()
        assert module.last.equal(y) and len(hooks) == 1
        return x, y, module.count, module.w.grad, torch.get_rng_state()

    torch.testing.assert_close(observe("max-autotune"), observe(None))
    assert machine.runs > 1


def test_a_call_that_fails_raises_its_own_error_and_is_not_kept(machine):
    def lookup(table, rows):
        return table[rows] * 2

    with pytest.raises(IndexError):
        compile(lookup)(rand(4, 8), torch.tensor([9]))
    compile(lookup)(rand(4, 8), torch.tensor([1]))
    assert machine.runs == 2
    with pytest.raises(torch.linalg.LinAlgError):
        compile(lambda x: torch.linalg.cholesky(x))(-torch.eye(3))


def test_a_fault_in_the_first_trial_is_not_silent(machine, monkeypatch, capsys):
    monkeypatch.setattr(Bench, "_cotangent", None)
    for text in (str(tuned()), capsys.readouterr().err):
        assert "not timed, as its trial run raised TypeError" in text


def test_a_custom_operator_is_not_run_for_trials(machine):
    calls = []

    @torch.library.custom_op("autotuning_test::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return x + 1

    counted.register_fake(torch.empty_like)
    compiled = compile(lambda x: counted(x).sin())
    compiled(x := torch.ones(3))
    assert len(calls) == 1 and "may have side effects" in " ".join(
        str(tritongrad.explain(compiled, x)).split()
    )


@pytest.mark.parametrize("target", ["reference", "triton"])
def test_an_interpreter_is_not_timed(machine, target):
    assert "not timed" in str(tuned(target=target)) and machine.runs == 0


def test_a_plan_that_the_user_has_turned_off_stays_off():
    off = Tuning(runs_parallel_in_time=False)
    assert OTHER_THRESHOLDS(off, {"runs_parallel_in_time", "compile_seconds"}) == []


@pytest.mark.slow
def test_the_plans_of_a_gpu_are_tried(machine, monkeypatch):
    monkeypatch.setattr(TritonTarget, "can_be_timed", True)
    machine.cost = lambda x: 0.1 if stepped(x, "forward") else 1.0
    report = tuned(*workloads.make("token_rnn", (3, 2, 32, 9)), target="triton")
    assert schedules(report) == ["stepped", "resident"]
    assert len(report.tried) > 4 and "dropped" not in verdicts(report)


@pytest.mark.slow
def test_every_threshold_of_a_cpu_can_be_varied(machine, monkeypatch):
    monkeypatch.setattr(autotuner, "other_thresholds", OTHER_THRESHOLDS)
    machine.cost = lambda x: 0.05
    report = tuned(*workloads.make("token_rnn", (4, 19, 16, 40)))
    assert any("cpu_" in x.change for x in report.tried) and "limit" not in str(report)
    assert set(verdicts(report)) == {"no faster"}
