"""Says why a variable's values on two paths have no abstract value that covers both.

`state` has a `h` that is float32[3] on one path, but float32[6] on another
"""

from __future__ import annotations

from typing import Any

from tritongrad.compat.torch.torch_pytree import pytree
from tritongrad.frontend.python.values import abstract_values, choices, instances, value_trees
from tritongrad.frontend.python.values.choices import Choice
from tritongrad.frontend.python.values.value_trees import ANY, MaybeUndefined, OrNone, Poison
from tritongrad.frontend.regions.structure_checks import outline
from tritongrad.frontend.scalars import symbolic_scalars
from tritongrad.frontend.scalars.symbolic_scalars import SymbolicScalar
from tritongrad.frontend.state.contents import EMPTY


def describe(x: Any) -> str:
    if isinstance(x, MaybeUndefined | OrNone):
        return f"None or {describe(x.value)}" if isinstance(x, OrNone) else describe(x.value)
    if type(x) is Choice:
        return " or ".join(map(choices.describe, x.alternatives))
    if x is EMPTY or x is ANY or isinstance(x, Poison):
        return "of no one type" if isinstance(x, Poison) else "not set"
    if choices.can_pick(x):
        return choices.describe(x)
    x = pytree.tree_map_only(Choice, lambda choice: choice.alternatives[0], x)
    return outline(
        pytree.tree_map_only(SymbolicScalar, lambda n: symbolic_scalars.widest_class(n)(), x)
    )


def obstacle(first: Any, second: Any) -> str | None:
    """Why no abstract value covers these two, if that lies inside an object."""
    if found := _not_rebuilt(first) or _not_rebuilt(second):
        return f"holds {found}, which cannot be built again outside the loop or branch"
    if type(first) is not type(second) or not instances.is_plain(first):
        return None
    if instances.existed(first) and instances.existed(second):
        return f"is replaced by another `{type(first).__name__}` that must keep its identity"
    ones, others = map(instances.attributes_of, (first, second))
    for name in ones | others:
        a, b = ones.get(name, EMPTY), others.get(name, EMPTY)
        if a is EMPTY or b is EMPTY or not abstract_values.can_join(a, b):
            return f"has a `{name}` that is {describe(a)} on one path, but {describe(b)} on another"
    return None


def _not_rebuilt(x: Any) -> str | None:
    """The innermost new object in `x` that can be neither kept nor taken apart, if there is one."""
    is_object = x is not EMPTY and choices.can_pick(x)
    if is_object and abstract_values.can_join(ANY, x):
        return None
    if node := value_trees.opened(x):
        return next(filter(None, map(_not_rebuilt, node.children)), None)
    return describe(x) if is_object else None
