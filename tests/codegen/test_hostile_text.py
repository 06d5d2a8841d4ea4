"""Names, paths and strings from the user's program stay text in generated Python and C."""

import pytest
import torch

from support.targets import Target, rand
from tritongrad import TapeLimitError

TEXT = "*/ /* ??/ \"\"\" ''' {0} %s \\ π 日本 \f \u2028 coding: rot13 \\"
# An index check, a taped `while`, a host loop, and a size that the host reads.
PROGRAM = """
def fn({a}, {b}, {c}):
    {d} = {a}[{b}].sin()  # {text}
    while {d}.sum() < 9:  # {text}
        {d} = {d}.exp() + {d}.abs()  # {text}
    for {e} in range({c}):  # {text}
        {a} = {a}.roll(1, 0).sin() * {d}.mean() + {e}  # {text}
    return {a}
"""


def program(path, names, name="fn"):
    source = PROGRAM.format(**dict(zip("abcde", names.split(), strict=True)), text=TEXT)
    path.write_text(source, encoding="utf-8")
    exec(compile(source, str(path), "exec"), scope := {})
    scope["fn"].__name__ = name
    return scope["fn"]


def arguments(index=1, size=3):
    return rand(size, 3), torch.tensor([0, index]), torch.tensor(2)


@pytest.mark.parametrize(
    ("names", "name"), [("int V tiles π 日本", "1st"), ("torch __x device tl thread", "²*/\n")]
)
def test_names(target, tmp_path, names, name):
    fn = program(tmp_path / "program.py", names, name)
    target.agree(fn, arguments())
    with torch.no_grad():  # kernels then take the function's name
        for args in (arguments(), arguments(size=20_000))[: 1 + (target.name == "cpu")]:
            torch.testing.assert_close(target.compile(fn)(*args), fn(*args))


def test_a_kernels_parameter_is_no_keyword_of_its_launch(target):
    def fn(x):
        for num_warps in range(9):
            x = x.digamma().cos() + num_warps + 2
        return x

    target.agree(fn, [rand(3).detach().exp()])


@pytest.mark.parametrize("name", ["reference", "cpu", "triton"])
@pytest.mark.parametrize("file", [TEXT.replace("/", ""), "a\nraise SystemExit\r#\udcff*"])
def test_a_path_comes_back_in_errors(name, tmp_path, monkeypatch, file):
    (folder := tmp_path / "a*" / "??").mkdir(parents=True)
    path = folder / f"{file}.py"
    compiled = Target(name).compile(program(path, "x i n y t"))
    with pytest.raises(IndexError) as caught:
        compiled(*arguments(index=3))
    assert f"{path}:3".split("\udcff")[0] in str(caught.value)
    monkeypatch.setenv("TRITONGRAD_TAPE_LIMIT", "1")
    with pytest.raises(TapeLimitError) as caught:
        compiled(torch.zeros(3, 3).double().requires_grad_() - 9, *arguments()[1:])
    assert str(caught.value).startswith(f"{path}:4: ")


def test_strings_as_keys_attributes_and_arguments_of_operators(target):
    seen = []

    @torch.library.custom_op("hostile::lambda", mutates_args=())
    def note(x: torch.Tensor, text: str, *, keyword: str) -> torch.Tensor:
        seen.append((text, keyword))
        return x + 1

    def fn(**given):
        return {text: note(given[text][text], text, keyword=text).clone().random_(0, 1)}

    note.register_fake(lambda x, text, keyword: x.clone())
    text = f"{TEXT}\n); raise SystemExit #"
    assert target.compile(fn)(**{text: {text: torch.ones(2)}})[text].tolist() == [0, 0]
    assert seen == [(text, text)]
