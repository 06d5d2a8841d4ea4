"""A few programs of the fuzzer of Python's semantics, and faults that it must find.

`make fuzz-python` runs thousands.
"""

import contextlib
from random import Random

import pytest
from fuzz.differential import Unsuitable
from fuzz.python import grammar, worlds
from fuzz.python.programs import write_script

from tritongrad.frontend.phis import questions
from tritongrad.frontend.scalars import disguise
from tritongrad.frontend.state.paths import GuardTest
from tritongrad.frontend.state.reads import Reads
from tritongrad.passes.autodiff.connectivity.connections import Connections


def test_a_program_of_each_habit_agrees_and_most_keep_their_loops(tmp_path):
    kept = 0
    for habit in grammar.HABITS:
        (path := tmp_path / f"{habit}.py").write_text(write_script(Random(habit), [habit]))
        with contextlib.suppress(Unsuitable):
            kept += worlds.check(path, "reference")["outcome"] in ("loop", "downgraded")
    assert 2 * kept > len(grammar.HABITS)


def give_untaken_branches_edges(patch):
    patch.setattr(Connections, "on_run", lambda self, _: self.on_any_run())
    return "cuts", "requires_grad of a|gradient is Tensor, not NoneType"


def answer_by_the_first_trip_alone(patch):
    patch.setattr(questions, "assume", lambda *args: None)
    return "identity", "value of a result"


def show_placeholders_as_they_are(patch):
    patch.setattr(disguise, "is_program", lambda *args, **kwargs: False)
    return "implicit calls", "value of a result"


def guard_no_float(patch):
    choose = Reads._choose_test

    def choose_test(self, path):
        choose(self, path)
        path.test = GuardTest.NONE if type(path.value) is float else path.test

    patch.setattr(Reads, "_choose_test", choose_test)
    return "settings", "value of a result"


PLANTS = (
    *(give_untaken_branches_edges, answer_by_the_first_trip_alone),
    *(show_placeholders_as_they_are, guard_no_float),
)


@pytest.mark.parametrize("plant", PLANTS)
def test_a_planted_fault_is_found(plant, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        habit, symptom = plant(patch)
        with pytest.raises(worlds.Difference, match=symptom):
            for seed in range(30):
                path = tmp_path / f"program_{seed}.py"
                path.write_text(write_script(Random(seed), [habit]))
                with contextlib.suppress(Unsuitable):
                    worlds.check(path, "reference")
    worlds.check(path, "reference")  # so the fault was the cause
