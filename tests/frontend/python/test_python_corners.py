"""Python's meaning where a staged loop or branch could easily change it."""

import collections
import dataclasses

import pytest
import torch

from support.targets import Target
from tritongrad import CaptureError

REFERENCE = Target("reference")
AGREE, REFUSED = [], []


def agrees(fn):
    AGREE.append(fn)
    return fn


def refused(cause):
    return lambda fn: REFUSED.append(pytest.param(fn, cause, id=fn.__name__))


def numbers():
    return torch.arange(1.0, 11.0, dtype=torch.float64, requires_grad=True)


@agrees
def a_dict_changes_after_an_early_return(x):
    out = {"loss": x.sum()}
    if x[0] < 0:
        return out
    out["loss"] = out["loss"] * 10
    return out


@agrees
def a_callee_returns_its_callers_dict(x):
    def pick(out):
        for v in x:
            if v > 3:
                return out
        return out

    out = {"y": x[0]}
    pick(out)["y"] = x[1]
    return out


@agrees
def a_caller_adds_to_a_dict_that_was_returned_early(x):
    def make():
        if x[0] > 0:
            out = {"y": x[1]}
            return out  # noqa: RET504
        return {"y": x[2]}

    result = make()
    result["z"] = result["y"] * 2
    return result


@agrees
def a_second_name_follows_a_changing_dict(x):
    current, best = {"h": x[0]}, {"h": x[1]}
    for v in x:
        current["h"] = current["h"] + v
        best = current
    return best


@agrees
def one_changing_dict_is_collected_on_every_trip(x):
    state, history = {"h": x[0]}, []
    for v in x:
        state["h"] = state["h"] + v
        history.append(state)
    return [item["h"] for item in history]


@agrees
def collected_dicts_change_afterwards(x):
    records = [{"v": v * 1} for v in x]
    for record in records:
        record["v"] = record["v"] * 2
    return torch.stack([record["v"] for record in records])


@agrees
def a_collected_dict_changes_on_the_next_trip(x):
    rows, previous = [], {"v": x[0]}
    for v in x:
        previous["v"] = previous["v"] * 2
        rows.append(previous := {"v": v})
    return torch.stack([row["v"] for row in rows])


@agrees
def swapped_lists_have_a_third_name(x):
    first = a = [x[0]]
    b = [x[1]]
    for v in x:
        b[0] = a[0] + v
        a, b = b, a
    return first


@agrees
def a_dict_with_one_name_is_changed_and_replaced(x):
    state = {"h": x[0]}
    while state["h"] < 40:
        state["h"] = state["h"] * 3
        if state["h"] == 9:
            state = {"h": x[3]}
    state["h"] = state["h"].sin()
    return state


@refused("may have another name")
def the_data_picks_the_list_that_changes(x):
    a, b = [x[0]], [x[1]]
    (a if x[0] > 0 else b)[0] = x[2]
    return a, b


@refused("changes in place")
def an_arm_changes_the_dict_that_it_gives(x):
    def update(state):
        state["h"] = state["h"] + 1
        return state

    state = {"h": x[0]}
    return update(state) if x[0] > 0 else {"h": x[2]}


@refused("the order of this dict's keys differs")
def branches_give_a_dict_two_orders(x):
    entries = {"a": x[0], "b": x[1]} if x[0] < 0 else {"b": x[2], "a": x[3]}
    return torch.stack([*entries.values()])


@agrees
def a_dict_with_two_orders_is_indexed(x):
    entries = {"a": x[0], "b": x[1]} if x[0] < 0 else {"b": x[2], "a": x[3]}
    return entries["a"] - 2 * entries["b"]


@agrees
def a_loop_gives_a_dict_another_order(x):
    entries = {"a": x[0], "b": x[1]}
    for item in x:
        first, second = entries.values()
        entries = {"b": first + item, "a": second / 2}
    return entries["a"] - 2 * entries["b"]


@refused("in a way that cannot be compiled")
def a_branch_reorders_a_dict(x):
    entries = collections.OrderedDict(a=x[0], b=x[1])
    if x[0].abs() >= 0:
        entries.move_to_end("a")
    return [*entries.values()]


@dataclasses.dataclass
class Derived:
    h: torch.Tensor

    def __post_init__(self):
        self.twice = self.h * 2


@agrees
def a_dataclass_has_an_attribute_that_is_no_field(x):
    state = Derived(x[0])
    for v in x:
        state = Derived(state.twice + v)
    return state.h


@agrees
def a_loop_in_a_finally_keeps_the_result(x):
    total = x[0]
    try:
        return x * 2
    finally:
        for v in x:
            total = total + v


class Buffer:
    def __init__(self):
        self.items = []

    def __len__(self):
        return len(self.items)


@agrees
def an_operator_counts_collected_items(x):
    buffer = Buffer()
    for v in x:
        buffer.items.append(v * 2)
    return torch.stack(buffer.items).sum() / len(buffer)


@agrees
def mapped_functions_and_defaults_count_collected_items(x):
    items = [v * 2 for v in x]
    return [*map(lambda k: k * len(items), [1, 2])], (lambda n=len(items): n)()  # noqa: B008, C417


@agrees
def collected_items_are_unpacked(x):
    (first, *rest), _ = [v * 2 for v in x], 1
    return first, len(rest)


@agrees
def collected_items_are_yielded(x):
    def each(items):
        yield from items

    return sum(1 for _ in each([v * 2 for v in x]))


@agrees
def a_sum_of_collected_integers_keeps_their_type(x):
    return sum([v.int() for v in x])


@agrees
def a_flag_is_compared_by_identity(x):
    is_later, total = False, 0
    for v in x:
        if is_later is False:
            total = total + v
        is_later = True
    return total * 2 if torch.allclose(x, x) is not False else total


@refused("Python needs a number")
def a_flag_is_matched(x):
    match bool(x[0] > 0):
        case True:
            return x * 2
    return x


@refused("the list that it runs over")
def a_loop_grows_its_own_list(x):
    work, total = [*range(10)], 0
    for k in work:
        total = total + k * x[1]
        if k == 9:
            work.append(100)
    return total


@refused("the list that it runs over")
def a_loop_grows_a_list_that_it_enumerates(x):
    work, total = [*range(10)], 0
    for i, (k, _) in enumerate(zip(work, range(20), strict=False)):
        total = total + k * x[1]
        if i == 9:
            work.append(100)
    return total


@refused("the list that it runs over")
def a_loop_shrinks_its_own_list(x):
    work = [*range(20)]
    for k in work:
        x = x * 0.5 + k
        work.pop()
    return x


@agrees
def a_loop_takes_an_item_from_its_list_and_ends(x):
    work = [*range(20)]
    for k in work:
        if k == 7:
            work.remove(k)
            break
    return x * sum(work)


@refused("`y` is None or .*, as a tensor decides")
def a_key_reads_a_variable_of_two_types(x):
    y = None
    if x[0] > 0:
        y = x * 2

    def key(k):
        return torch.is_tensor(y) * k

    return x * sorted([1, 2], key=key)[0]


@refused("can only be unrolled")
def a_tensor_breaks_out_of_a_named_iterator(x):
    pairs = enumerate([1.0, 2.0, 3.0])
    for i, _ in pairs:
        if x[i] > 1:
            break
    return sum(v for _, v in pairs)


@agrees
def a_tensor_breaks_out_of_the_headers_own_iterator(x):
    for i, (a, b) in enumerate(zip([x[0], x[1], x[2]], [x[3], x[4], x[5]], strict=True)):
        if a > 1:
            return b * i
    return x[0]


@agrees
def pieces_are_cut_along_an_axis(x):
    matrix, total = x[:, None] * x**2, 0
    columns = matrix.unbind(axis=1)
    for column in columns:
        total = total + column
    return total, sum([piece * 2 for piece in torch.chunk(matrix, 10, axis=1)])


@agrees
def nothing_splits_into_one_piece(x):
    splits = (torch.Tensor.split, torch.split, torch.unsafe_split)
    return [piece.sum() + 1 for split in splits for piece in split(x[:0], 2)]


@agrees
def an_index_is_the_axis_of_a_maximum(x):
    return sum([x[:4].reshape(2, 2).max(i % 2)[0] for i in range(10)])


@agrees
def closures_share_a_comprehensions_variable(x):
    return [fn(x[0]) for fn in [lambda v: v * i for i in range(3)]]  # noqa: B023


@agrees
def a_tensor_is_detached_in_place(x):
    return (x * 2).detach_() * x


@pytest.mark.parametrize("fn", AGREE)
def test_it_matches_eager(fn):
    REFERENCE.agree(fn, [numbers()])


@pytest.mark.parametrize("fn, cause", REFUSED)
def test_it_is_refused(fn, cause):
    with pytest.raises(CaptureError, match=cause):
        REFERENCE.compile(fn)(numbers())
