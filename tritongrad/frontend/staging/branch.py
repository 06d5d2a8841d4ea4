"""A Python branch on a run-time value, as a `cond`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tritongrad.errors import CaptureError
from tritongrad.frontend import branches
from tritongrad.frontend.staging import forms, lists, optionals
from tritongrad.frontend.staging.forms import ANY, Conflict, Lost
from tritongrad.frontend.staging.numbers import Number
from tritongrad.frontend.staging.places import Changes, Merge, Place, Places, merge_all
from tritongrad.frontend.tracer import active

Arm = Callable[[], Any]
# Whether nothing will read a place after the arm that made these changes.
IsSpare = Callable[[Place, Changes], bool]


def stage_branch(
    condition: Number,
    arms: Sequence[Arm],
    roots: Sequence[Any] = (),
    is_spare: IsSpare | None = None,
    ends_trip: bool = False,
) -> Any:
    """Trace both arms, leave Python's state as either would, and return what either returns.

    If it `ends_trip`, a variable that one arm leaves None is likely to be read by the next trip.
    """
    with active().at_user_line():
        places = Places("a branch on a tensor", [*arms, *roots])
        return _StagedBranch(condition, places, ends_trip).run(arms, is_spare)


class _StagedBranch:
    def __init__(self, condition: Number, places: Places, ends_trip: bool) -> None:
        self.ends_trip = ends_trip
        self.tracer, self.condition, self.places = active(), condition, places
        self.branches = [branches.Branch(self.tracer) for _ in range(2)]
        self.changes: list[Changes] = []
        self.merges: list[Merge] = []
        self.appends: dict[int, Callable[[Any], Any]] = {}  # by the position of a merge

    def run(self, arms: Sequence[Arm], is_spare: IsSpare | None) -> Any:
        results, changes = [], self.changes
        for branch, arm, holds in zip(self.branches, arms, (True, False), strict=True):
            with branch.open(), optionals.assuming(self.condition, holds):
                result, changed = self.places.trace(arm)
            results.append(result)
            changes.append(changed)
        if not self.merge(results):
            raise CaptureError(_differs("this expression", results), forms.REMEDY)
        for place in dict.fromkeys(place for c in changes for place in c.assigned):
            spare = [functools.partial(is_spare, place, c) for c in changes] if is_spare else []
            self.assigned(place, [c.assigned.get(place, place.before) for c in changes], spare)
        for container in dict.fromkeys(container for c in changes for container in c.appended):
            self.appended(container.owner, [c.appended.get(container, []) for c in changes])
        return self.emit()[0]

    def merge(self, values: Sequence[Any], place: Place | None = None) -> bool:
        try:
            form = forms.join(*values)
            forms.check(form, self.tracer.scope, strict=bool(place and not place.is_variable))
        except Conflict:
            return False
        for branch, changes, value in zip(self.branches, self.changes, values, strict=True):
            tensors = forms.lower(value, form) if branch.scope.obscured else ()
            if any(self.tracer.storage(x) in branch.scope.obscured for x in tensors):
                return False
            if changes.touch(value, form):
                return False
        self.merges.append(Merge(form, values, place))
        return True

    def assigned(
        self, place: Place, values: list[Any], spare: Sequence[Callable[[], bool]]
    ) -> None:
        if self.merge(values, place) or (self.ends_trip and self.merge_with_none(values, place)):
            return
        for side, is_spare in enumerate(spare):
            if is_spare() and self.merge([*values[:side], ANY, *values[side + 1 :]], place):
                return
        if self.merge_with_none(values, place):
            return
        cause = _differs(f"`{place.label}`", values)
        if not place.is_variable:
            raise CaptureError(cause, forms.REMEDY)
        earlier = (x for x in values if isinstance(x, Lost))
        place.set(next(earlier, Lost(cause, self.condition.sites)))

    def merge_with_none(self, values: list[Any], place: Place) -> bool:
        wrapped = [forms.OrNone(ANY, False) if x is None else x for x in values]
        return place.is_variable and any(x is None for x in values) and self.merge(wrapped, place)

    def appended(self, owner: list[Any], added: list[list[Any]]) -> None:
        """Unless both arms add the same, the list gets both arms' items, and flags for them."""
        if self.merge([*map(tuple, added)]):
            self.appends[len(self.merges) - 1] = owner.extend
            return
        for side, entries in enumerate(added):
            if not entries:
                continue
            with self.branches[side].open():
                run = lists.packed(entries)
                values: list[Any] = [ANY, ANY]
                values[side] = tuple(run.rows), lists.all_valid(run.rows[0], run.valid)

            def take(parts: Any, run: lists.Run = run) -> None:
                owner.append(
                    lists.Run(run.form, parts[0], parts[1], run.sites | self.condition.sites)
                )

            if not self.merge(values):
                lists.refuse([run])
            self.appends[len(self.merges) - 1] = take

    def emit(self) -> list[Any]:
        for side, branch in enumerate(self.branches):
            with branch.open():
                branch.close([x for m in self.merges for x in forms.lower(m.values[side], m.form)])
        value, sites = self.condition.value, self.condition.sites
        tensors = iter(branches.join(self.tracer, value, self.branches, sites))
        made = merge_all(self.merges, tensors, sites)
        for position, append in self.appends.items():
            append(made[position])
        return made


def _differs(what: str, values: Sequence[Any]) -> str:
    first, second = map(forms.describe, values)
    if first == second or any(x is ANY for x in values):
        return f"{what} shares its contents with something that a branch changes in place"
    return f"{what} is {first} if a condition holds, but {second} if not"
