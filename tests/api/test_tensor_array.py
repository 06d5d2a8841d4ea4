"""TensorArray against a plain Python list."""

import pytest
import torch

import tritongrad
from support import kernel_audit
from support.targets import TRITON, rand
from tritongrad import TensorArray, cond, scan, while_loop


class Listed(list):
    """The oracle."""

    unstack = classmethod(lambda cls, x: cls(x.unbind()))
    zeros = classmethod(lambda cls, size, like: cls([torch.zeros_like(like)] * size))

    def read(self, i):
        return self[i]

    def write(self, i, value):
        return Listed([value if j == i % len(self) else x for j, x in enumerate(self)])

    def stack(self):
        return torch.stack(self)


def fibonacci(array):
    """Each slot is read twice, and the loop's length is known only at run time."""

    def fn(x, w, n, size=8):
        def body(i, a):
            return i + 1, a.write(i, torch.tanh(a.read(i - 1) * w + a.read(i - 2)))

        start = array.zeros(size, x).write(0, x).write(1, x.cos())
        return while_loop(lambda i, a: i < n, body, (torch.tensor(2), start))[1].stack()

    return fn


def overwriting(array):
    def fn(initial, slots, w):
        def step(a, slot):
            seen = cond(slot > 0, lambda: a.read(slot - 1), lambda: w * 2)
            return cond(
                slot != 2, lambda: a.write(slot, (seen * a.read(slot) * w).sin()), lambda: a
            ), seen

        a, seen = scan(step, array.unstack(initial), slots)
        return a.stack(), seen, a.read(slots[0])

    return fn


def old_version(array):
    def fn(initial, slots, w):
        def step(a, slot):
            new = a.write(slot, a.read(slot - 1) * w)
            return new, a.read(slot) * new.read(slot)

        a, seen = scan(step, array.unstack(initial), slots)
        return a.stack(), seen

    return fn


def nested(array):
    def fn(initial, slots, w):
        def step(a, slot):
            def body(i, a):
                return i + 1, a.write(i, (a.read(slot) * w).sin() + a.read(i))

            return while_loop(lambda i, a: i < slot, body, (torch.tensor(0), a))[1], None

        return scan(step, array.unstack(initial), slots)[0].stack()

    return fn


def with_an_extern(array):
    def fn(initial, slots, w):
        def step(a, slot):
            first = a.read(0)
            return a.write(slot, (a.read(slot - 1) * w).sin().i0()), first

        a, seen = scan(step, array.unstack(initial), slots)
        return a.stack(), seen

    return fn


@pytest.mark.parametrize("shape", [(3,), (40, 30)], ids=str)
def test_reading_a_slot_twice_sums_its_gradients(target, shape):
    calls = [(rand(*shape), rand(shape[-1]), torch.tensor(n)) for n in (7, 0)]
    target.agree(fibonacci(TensorArray), *calls, plain=fibonacci(Listed), order=2)


@pytest.mark.parametrize("program", [overwriting, old_version, nested, with_an_extern])
def test_overwriting_a_slot_ends_the_old_values_path(target, program):
    args = rand(4, 3), torch.tensor([1, 0, 1, 2, 3, 0]), rand(3)
    target.agree(program(TensorArray), args, plain=program(Listed), order=2)
    torch.testing.assert_close(program(TensorArray)(*args), program(Listed)(*args))


def test_an_array_goes_in_and_out_of_a_compiled_function(target):
    compiled = target.compile(lambda a, i: a.write(i, a.read(0) * a.size()))
    a = TensorArray.zeros(3, torch.zeros(2)).write(0, torch.ones(2))
    for i in (1, 2):
        a = compiled(a, torch.tensor(i))
    assert a.stack()[:, 0].tolist() == [1, 3, 3]


def bytes_moved(fn, *args):
    with kernel_audit.interpreting() as audit:
        outputs = TRITON.compile(fn)(*args)
        (outputs if isinstance(outputs, torch.Tensor) else outputs[0]).sum().backward()
    return sum(launch.bytes_loaded + launch.bytes_stored for launch in audit.launches)


def test_ten_times_the_length_moves_ten_times_the_bytes():
    short, long = (
        bytes_moved(fibonacci(TensorArray), rand(8), rand(8), torch.tensor(n), n) for n in (6, 60)
    )
    assert long < 13 * short


@pytest.mark.parametrize("program", [overwriting, with_an_extern])
def test_a_trip_costs_the_same_in_a_larger_array(program):
    def per_trip(size):
        few, many = (
            bytes_moved(program(TensorArray), rand(size, 3), torch.arange(n) % 4, rand(3))
            for n in (4, 8)
        )
        return many - few

    assert per_trip(4) == per_trip(400)


def test_an_array_loop_is_one_kernel_each_way():
    report = tritongrad.explain(fibonacci(TensorArray), rand(64, 64), rand(64), torch.tensor(5))
    assert [s.schedule for s in report.schedules] == ["resident"] * 2


@pytest.mark.parametrize("wrap", [tritongrad.compile, lambda fn: fn])
def test_bad_reads_and_writes(wrap):
    with pytest.raises(tritongrad.InputError, match=r"float64\[3\] for a slot of float64\[2\]"):
        wrap(lambda x: TensorArray.zeros(3, x[:2]).write(0, x))(rand(3))
    with pytest.raises(IndexError):
        wrap(lambda x, i: TensorArray.unstack(x).read(i))(rand(3), torch.tensor(3))


def test_an_array_is_one_leaf_to_a_scans_outputs(target):
    def fn(x):
        def step(a, i):
            return a.write(i, a.read(i) * 2), a

        return scan(step, TensorArray.unstack(x).write(0, x[1]), torch.arange(2))[1].stack()

    target.agree(fn, (rand(3, 4),))


def test_a_python_loop_indexes_an_array_by_its_own_numbers(target):
    def fn(x, n):
        array = TensorArray.unstack(x)
        for i in range(n):
            array = array.write(i % 3, array.read(int(n) - i - 1).sin())
        return array.stack()

    target.agree(fn, (rand(4, 2), torch.tensor(4)))
