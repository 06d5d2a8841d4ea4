"""Stages a Python branch on a run-time value as a `cond`.

    if x.sum() > 0:                     %y = cond %positive { yield mul %x, 2 } { yield %y_before }
        y = x * 2

Both arms are traced, and the changes of each are undone. Every lvalue that either arm changed
becomes a result of the `cond`. A variable whose two values have no common type is poisoned, which
is an error only if it is read later.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tritongrad.errors import CaptureError
from tritongrad.frontend.checks import emit
from tritongrad.frontend.events import untaken_branches
from tritongrad.frontend.python.control import merged_texts, number_branches, raising_arms
from tritongrad.frontend.python.control.growth import in_branches
from tritongrad.frontend.python.control.lvalues import (
    RESULT,
    Changes,
    Lvalue,
    LvalueTracker,
    Merge,
    merge_all,
)
from tritongrad.frontend.python.histories import slots
from tritongrad.frontend.python.values import (
    abstract_values,
    conflicts,
    lists,
    optionals,
    value_trees,
)
from tritongrad.frontend.python.values.abstract_values import ANY, Conflict, Poison
from tritongrad.frontend.regions import branches
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.trace.tracer import active
from tritongrad.ir.analysis.ranges import Range

Arm = Callable[[], Any]
# Whether nothing will read an lvalue after the arm that made these changes.
IsDead = Callable[[Lvalue, Changes], bool]


def stage_branch(
    condition: SymbolicScalar,
    arms: Sequence[Arm],
    roots: Sequence[Any] = (),
    is_dead: IsDead | None = None,
    ends_iteration: bool = False,
) -> Any:
    """Trace both arms, and emit a `cond`. Returns the merge of what the arms return.

    `ends_iteration` says that the branch is the last statement of a loop's body. A variable that
    one arm leaves None is then likely to be read by the next iteration, so it is kept readable.
    """
    if condition.path:
        return number_branches.on_host(condition, arms, roots)
    if (holds := _decided(condition)) is not None:
        return arms[not holds]()

    def stage() -> Any:
        tracker = LvalueTracker("a branch on a tensor", [*arms, *roots])
        return _StagedBranch(condition, tracker, ends_iteration).run(arms, is_dead)

    with active().at_user_line():
        return slots.opening(stage)


def _decided(condition: SymbolicScalar, at_first: bool = False) -> bool | None:
    """The value of `condition`, if the bounds of the enclosing loops' indices decide it.

    That is so for `t == 0`, once the first iteration has been peeled. `at_first` asks only about
    the first iteration of the innermost loop.
    """
    if not (indices := active().scope.indices):
        return None
    ranges = emit.known_ranges()
    ranges.given |= {indices[0]: Range(0, 0)} if at_first else {}
    found = ranges.of(condition.value)
    return bool(found.low) if found.is_point else None


class _StagedBranch:
    def __init__(
        self, condition: SymbolicScalar, tracker: LvalueTracker, ends_iteration: bool
    ) -> None:
        self.ends_iteration = ends_iteration
        self.tracer, self.condition, self.tracker = active(), condition, tracker
        self.branches = [branches.TracedBranch(self.tracer) for _ in range(2)]
        self.changes: list[Changes] = []
        self.merges: list[Merge] = []
        self.appends: dict[int, Callable[[Any], Any]] = {}  # by the position of a merge

    def run(self, arms: Sequence[Arm], is_dead: IsDead | None) -> Any:
        results, changes = [], self.changes
        for branch, arm, holds in zip(self.branches, arms, (True, False), strict=True):
            try:
                with branch.open(), optionals.assuming(self.condition, holds):
                    result, changed = self.tracker.trace(
                        functools.partial(raising_arms.call_arm, arm)
                    )
            except CaptureError as error:
                if raising_arms.precedes_an_error(error):
                    raising_arms.emit_unknown_error(self.condition, holds)
                elif untaken_branches.is_deferred(error):
                    untaken_branches.refuse_if(self.condition.value, holds, error)
                else:
                    raise
                with optionals.assuming(self.condition, not holds):
                    return arms[holds]()
            if result is raising_arms.RAISED:
                raising_arms.emit_check(self.condition, branch, holds)
                return arms[holds]()
            results.append(result)
            changes.append(changed)
        if merged_texts.can_merge(results):
            self.texts(results, lambda text: results.insert(0, text))
        elif not self.merge(results):
            raise CaptureError(_differs("this expression", results), abstract_values.REMEDY)
        for lvalue in dict.fromkeys(lvalue for c in changes for lvalue in c.assigned):
            dead = [functools.partial(is_dead, lvalue, c) for c in changes] if is_dead else []
            self.assigned(lvalue, [c.assigned.get(lvalue, lvalue.before) for c in changes], dead)
        for watched in dict.fromkeys(watched for c in changes for watched in c.appended):
            self.added(watched.owner.extend, [c.appended.get(watched, []) for c in changes])
        for watched in dict.fromkeys(watched for c in changes for watched in c.prepended):
            prepend = functools.partial(in_branches.prepend, watched.owner)
            self.added(prepend, [c.prepended.get(watched, []) for c in changes])
        made = self.emit()
        return results[0] if 0 in self.appends else made[0]

    def merge(self, values: Sequence[Any], lvalue: Lvalue | None = None) -> bool:
        """Plan the `cond`'s results for one value from each arm. Returns whether that worked."""
        try:
            abstract = abstract_values.join(values[0], values[1], may_choose=True)
            abstract_values.check(
                abstract, self.tracer.scope, strict=bool(lvalue and not lvalue.may_be_absent)
            )
        except Conflict:
            return False
        if value_trees.may_lack_an_object(abstract) and self.may_be_set_at_first(lvalue):
            return False  # it is better to peel that iteration
        for branch, changes, value in zip(self.branches, self.changes, values, strict=True):
            tensors = abstract_values.flatten(value, abstract) if branch.scope.invalidated else ()
            if any(self.tracer.storage(x) in branch.scope.invalidated for x in tensors):
                return False
            if changes.touch(value, abstract):
                return False
        self.merges.append(Merge(abstract, values, lvalue))
        return True

    def may_be_set_at_first(self, lvalue: Lvalue | None) -> bool:
        """Whether a loop's own numbers decide this branch, which may then assign `lvalue` in the
        first iteration, as `if t == 0` does.
        """
        if lvalue and lvalue.key is RESULT:  # no later iteration would see it
            return False
        holds = _decided(self.condition, at_first=True)
        is_skipped = holds is not None and lvalue not in self.changes[not holds].assigned
        return bool(self.condition.sites) and not is_skipped

    def assigned(
        self, lvalue: Lvalue, values: list[Any], dead: Sequence[Callable[[], bool]]
    ) -> None:
        """Merge the arms' values for `lvalue`. `dead` tells, for each arm, whether its value is
        unused.
        """
        if merged_texts.can_merge(values):
            self.texts(values, lvalue.set)
            return
        if self.merge(values, lvalue) or (
            self.ends_iteration and self.merge_with_none(values, lvalue)
        ):
            return
        if additions := in_branches.additions(lvalue, values, self.changes):
            for addition in additions:
                self.added(*addition)
            return
        for side, is_dead in enumerate(dead):
            if is_dead() and self.merge([*values[:side], ANY, *values[side + 1 :]], lvalue):
                return
        if self.merge_with_none(values, lvalue):
            return
        cause = _differs(f"`{lvalue.label}`", values)
        if not lvalue.is_variable:
            raise CaptureError(cause, abstract_values.REMEDY)
        earlier = (x for x in values if isinstance(x, Poison))
        lvalue.set(next(earlier, Poison(cause, self.condition.sites)))

    def texts(self, values: list[Any], take: Callable[[Any], Any]) -> None:
        """Merge the arms' strings, and once the `cond` is emitted, give the result to `take`."""
        made, found = [], []
        for branch, value in zip(self.branches, values, strict=True):
            with branch.open():
                made.append(merged_texts.as_text(value))
                found.append(merged_texts.parts(made[-1]))
        if not self.merge([(found[0], ANY), (ANY, found[1])]):
            raise CaptureError(_differs("this string", values), abstract_values.REMEDY)
        merged = functools.partial(merged_texts.merged, self.condition, made)
        self.appends[len(self.merges) - 1] = lambda results: take(merged(results))

    def merge_with_none(self, values: list[Any], lvalue: Lvalue) -> bool:
        if not any(x is None for x in values):
            return False
        is_returned = lvalue.key is RESULT and optionals.is_result_of_the_call()
        wrapped = [abstract_values.OrNone(ANY, False) if x is None else x for x in values]
        return (lvalue.is_variable or is_returned) and self.merge(wrapped, lvalue)

    def added(self, extend: Callable[[Any], Any], added: Sequence[Sequence[Any]]) -> None:
        """Merge what the arms added to a list, and then `extend` the list with that.

        Unless both add items of the same types, the list gets the items of both arms, each with a
        run-time flag that says whether it is really there.
        """
        if self.merge([*map(tuple, added)]):
            self.appends[len(self.merges) - 1] = extend
            return
        for side, entries in enumerate(added):
            if not entries:
                continue
            with self.branches[side].open():
                segment = lists.packed(entries)
                lists.require_visible(segment, self.tracer.scope.parent, segment.sites)
                values: list[Any] = [ANY, ANY]
                values[side] = tuple(segment.rows), lists.all_valid(segment.rows[0], segment.valid)

            def take(parts: Any, segment: lists.ListSegment = segment) -> None:
                sites = segment.sites | self.condition.sites
                extend([lists.ListSegment(segment.abstract, parts[0], parts[1], sites)])

            if not self.merge(values):
                lists.refuse([segment])
            self.appends[len(self.merges) - 1] = take

    def emit(self) -> list[Any]:
        for side, branch in enumerate(self.branches):
            with branch.open():
                branch.close(
                    [
                        x
                        for m in self.merges
                        for x in abstract_values.flatten(m.values[side], m.abstract)
                    ]
                )
        value, sites = self.condition.value, self.condition.sites
        tensors = iter(branches.join(self.tracer, value, self.branches, sites))
        made = merge_all(self.merges, tensors, sites)
        for position, append in self.appends.items():
            append(made[position])
        return made


def _differs(what: str, values: Sequence[Any]) -> str:
    first, second = map(conflicts.describe, values)
    if obstacle := conflicts.obstacle(*values):
        return f"{what} {obstacle}"
    if first == second and not abstract_values.can_join(*values):
        return f"{what} holds {first}, which cannot outlive the branch that made it"
    if first == second or any(x is ANY for x in values):
        return f"{what} shares its contents with something that a branch changes in place"
    return f"{what} is {first} if a condition holds, but {second} if not"
