"""Text to IR. docs/ir.md gives the grammar."""

from __future__ import annotations

import bisect
import contextlib
import functools
import json
import re
import reprlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

from tritongrad.ir.dims import Dim, Size
from tritongrad.ir.errors import ParseError
from tritongrad.ir.nodes import Carry, Function, Location, Loop, Op, Region, Sequenced, Value
from tritongrad.ir.ops import DEFINITIONS, OperandRef, TorchName
from tritongrad.ir.text import migration
from tritongrad.ir.text.printer import VERSION
from tritongrad.ir.types import DTYPE_NAMES, INDEX, TensorType

T = TypeVar("T")

_MAX_NESTING = 64
_MAX_DIGITS = 20
_OPS = {name for name, definition in DEFINITIONS.items() if definition.stages}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_WORDS = {"true": True, "false": False, "none": None}
# Each kind of token: its pattern, and what an error calls it. Any other character is a token too.
_KINDS = {
    "value": (r"%\w+", "a value such as %x"),
    "float": (
        r"[0-9]+(?:\.[0-9]*|(?=[eE][-+]?[0-9]))(?:[eE][-+]?[0-9]+)?|(?:inf|nan)\b",
        "a number",
    ),
    "integer": (r"[0-9]+", "an integer"),
    "word": (r"[A-Za-z_][\w.]*", "a name"),
    "symbol": (r"@\w+", "a name such as @f"),
    "string": (r'"(?:[^"\\\r\n]|\\.)*"', "a string"),
    "end": (r"\Z", "the end"),
}
_KIND = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, (pattern, _) in _KINDS.items()))
_BLANKS = r"(?:[\s\ufeff]|//[^\r\n]*+)*+"
_TOKEN = re.compile(f"{_BLANKS}({'|'.join(pattern for pattern, _ in _KINDS.values())}|.)")


@functools.lru_cache(maxsize=4096)
def _kind(token: str) -> str | None:
    return match.lastgroup if (match := _KIND.fullmatch(token)) else None


def parse(text: str) -> Function:
    """Read a function. Scoping is checked here; `verify` checks the types."""
    return _Parser(text).function()


def parse_in_place(text: str, file: str) -> Function:
    """Like `parse`, but an op's location is its own line in `file`, so errors point there."""
    return _Parser(text, file).function()


class _Parser:
    """Tokens are passed around by index. Lines and columns are computed only if needed."""

    def __init__(self, text: str, own_file: str | None = None) -> None:
        self.text, self.own_file = text.removeprefix("\ufeff"), own_file
        self.tokens: list[str] = [*_TOKEN.findall(self.text), ""]
        self.at, self.next = 0, self.tokens[0]
        self.scope: dict[str, Value] = {}
        self.files: dict[int, str] = {}
        self.nesting = 0
        self.version = VERSION
        self.is_upgraded = False  # whether the migration has changed an op

    @functools.cached_property
    def positions(self) -> list[tuple[int, int]]:
        """Each token's line and column. The end is right after the last token."""
        starts = [0, *(x.end() for x in re.finditer(r"\r\n?|\n", self.text))]
        offsets = [x.start(1) if x[1] else x.start() for x in _TOKEN.finditer(self.text)]
        lines = [bisect.bisect_right(starts, offset) for offset in offsets]
        return [(n, offset - starts[n - 1] + 1) for n, offset in zip(lines, offsets, strict=True)]

    def fail(self, message: str, token: int) -> NoReturn:
        raise ParseError(message, *self.positions[token])

    def unexpected(self, wanted: str) -> NoReturn:
        found = {"": "the end", '"': "a string with no end"}.get(self.next)
        self.fail(f"expected {wanted}, found {found or reprlib.repr(self.next)}", self.at)

    def accept(self, text: str) -> bool:
        if self.next != text:
            return False
        self.at += 1
        self.next = self.tokens[self.at]
        return True

    def expect(self, *texts: str) -> None:
        for text in texts:
            if not self.accept(text):
                self.unexpected(repr(text))

    def take(self, kind: str) -> str:
        if _kind(text := self.next) != kind:
            self.unexpected(_KINDS[kind][1])
        self.accept(text)
        return text

    def new_name(self) -> int:
        self.take("value")
        return self.at - 1

    def integer(self) -> int:
        if len(text := self.take("integer")) > _MAX_DIGITS:
            self.fail("this integer does not fit in 64 bits", self.at - 1)
        return int(text)

    def string(self) -> str:
        text = self.take("string")
        try:
            return str(json.loads(text))
        except ValueError:
            self.fail("malformed string", self.at - 1)

    def separated(self, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def enclosed(self, opening: str, item: Callable[[], T], closing: str) -> list[T]:
        self.expect(opening)
        items = [] if self.next == closing else self.nested(lambda: self.separated(item))
        self.expect(closing)
        return items

    def nested(self, part: Callable[[], T]) -> T:
        self.nesting += 1
        if self.nesting > _MAX_NESTING:
            self.fail(f"nested more than {_MAX_NESTING} deep", self.at)
        result = part()
        self.nesting -= 1
        return result

    def group(self, label: str, item: Callable[[], T]) -> list[T]:
        return self.enclosed("(", item, ")") if self.accept(label) else []

    @contextlib.contextmanager
    def inner_scope(self) -> Iterator[None]:
        outer = len(self.scope)
        yield
        while len(self.scope) > outer:
            self.scope.popitem()

    def define(self, token: int, type: TensorType) -> Value:
        if (text := self.tokens[token]) in self.scope:
            self.fail(f"{text} is already defined", token)
        value = self.scope[text] = Value(type, "" if text[1:].isdigit() else text[1:])
        return value

    def use(self) -> Value:
        if (text := self.take("value")) not in self.scope:
            self.fail(f"{text} is not defined here", self.at - 1)
        return self.scope[text]

    def uses(self) -> list[Value]:
        return self.separated(self.use) if _kind(self.next) == "value" else []

    def dim(self, sign: int = 1) -> Dim:
        total: Dim = 0
        sign = -1 if self.accept("-") else sign
        while sign:
            term: Dim = self.factor() * sign
            while self.accept("*"):
                term = term * self.factor()
            total = total + term
            sign = 1 if self.accept("+") else -1 if self.accept("-") else 0
        return total

    def extent(self) -> Dim:
        token, size = self.at, self.dim()
        if isinstance(size, int) and size < 0:
            self.fail("a size cannot be negative", token)
        return size

    def factor(self) -> Dim:
        return Size.of(self.use()) if _kind(self.next) == "value" else self.integer()

    def type(self) -> TensorType:
        if self.next not in _DTYPES:
            self.unexpected("a type such as f32[2, 3]")
        dtype = _DTYPES[self.take("word")]
        shape = self.enclosed("[", self.extent, "]") if self.next == "[" else []
        return TensorType(dtype, tuple(shape))

    def param(self) -> Value:
        token = self.new_name()
        self.expect(":")
        return self.define(token, self.type())

    def literal(self) -> Any:
        if self.next in _WORDS:
            return _WORDS[self.take("word")]
        if self.next == "[":
            return tuple(self.enclosed("[", self.literal, "]"))
        if self.accept("$"):
            return OperandRef(self.integer())
        if _kind(self.next) == "symbol":
            return TorchName(self.take("symbol")[1:])
        if _kind(self.next) == "string":
            return self.string()
        sign = -1 if self.accept("-") else 1
        return sign * float(self.take("float")) if _kind(self.next) == "float" else self.dim(sign)

    def attributes(self) -> dict[str, Any]:
        found: dict[str, Any] = {}

        def attribute() -> None:
            if (key := self.take("word")) in found:
                self.fail(f"{key} is given twice", self.at - 1)
            self.expect("=")
            found[key] = self.literal()

        if self.next == "<":
            self.enclosed("<", attribute, ">")
        return found

    def location(self, head: int) -> Location | None:
        written = self.written_location()
        return Location(self.own_file, self.positions[head][0]) if self.own_file else written

    def written_location(self) -> Location | None:
        if not self.accept("loc"):
            return None
        self.expect("(", "#")
        token, file = self.at, self.integer()
        if file not in self.files:
            self.fail(f"file #{file} is not declared", token)
        self.expect(":")
        line = self.integer()
        self.expect(")")
        return Location(self.files[file], line)

    def function(self) -> Function:
        self.expect("tritongrad.ir", "version")
        token, self.version = self.at, self.integer()
        if not 1 <= self.version <= VERSION:
            self.fail(f"this release reads versions 1 to {VERSION}, not {self.version}", token)
        while self.accept("#"):
            token, number = self.at, self.integer()
            if number in self.files:
                self.fail(f"file #{number} is already declared", token)
            self.expect("=")
            self.files[number] = self.string()
        self.expect("func")
        name = self.take("symbol")[1:]
        body = self.region("return")
        self.take("end")
        version = None if self.is_upgraded else self.version
        return Function(body.params, body.ops, body.results, name, version)

    def ops(self, terminator: str) -> list[Op]:
        self.expect("{")
        ops = []
        while not self.accept(terminator):
            if _kind(self.next) != "value" and self.next not in _OPS:
                self.unexpected(f"an op or {terminator!r}")
            ops.append(self.nested(self.op))
        return ops

    def region(self, terminator: str = "yield") -> Region:
        with self.inner_scope():
            params = self.enclosed("(", self.param, ")") if self.next == "(" else []
            region = Region(params, self.ops(terminator), self.uses())
            self.expect("}")
        return region

    def results(self, tokens: list[int]) -> list[Value]:
        results: list[Value] = []
        for token in tokens:  # one by one: the type of a while's ys mentions its count
            self.expect("," if results else ":")
            results.append(self.define(token, self.type()))
        return results

    def op(self) -> Op:
        tokens = []
        if _kind(self.next) == "value":
            tokens = self.separated(self.new_name)
            self.expect("=")
        if self.next not in _OPS:
            self.unexpected("an op")
        head, name = self.at, self.take("word")
        if name in ("scan", "while"):
            return self.loop(head, tokens)
        operands = self.uses()
        attrs = self.attributes()
        if self.version == 1:
            name, operands, attrs = self.upgraded(head, operands, attrs)
        regions = []
        while self.next in ("(", "{"):
            regions.append(self.region())
        return Op(name, operands, self.results(tokens), attrs, regions, self.location(head))

    def upgraded(
        self, head: int, operands: list[Value], attrs: dict[str, Any]
    ) -> tuple[str, list[Value], dict[str, Any]]:
        name = self.tokens[head]
        new = migration.upgrade(name, operands, attrs)
        for key in new.dropped:
            warnings.warn(
                f"line {self.positions[head][0]}: `{name}` cannot have this `{key}` attribute, "
                f"so it is dropped. Version 1 ignored it, and in version {VERSION} it is an error.",
                stacklevel=1,
            )
        # By `repr`, because true == 1 == 1.0.
        if (new.name, new.operands, repr(new.attrs)) != (name, operands, repr(attrs)):
            self.is_upgraded = True
        return new.name, list(new.operands), new.attrs

    def binding(self, leading_axes: int) -> tuple[Value, Value]:
        token = self.new_name()
        self.expect("=")
        outer = self.use()
        return outer, self.define(token, outer.type.with_shape(outer.shape[leading_axes:]))

    def loop(self, head: int, tokens: list[int]) -> Loop:
        with self.inner_scope():
            index = self.define(self.new_name(), INDEX)
            length = None
            if self.tokens[head] == "scan":
                self.expect("in")
                length = self.extent()
            reverse = self.accept("reverse")
            state = self.group("carries", lambda: self.binding(0))
            xs = [Sequenced(*pair) for pair in self.group("xs", lambda: self.binding(1))]
            ops = self.ops("yield")
            nexts, items = self.group("carries", self.use), self.group("ys", self.use)
            self.expect("}")
        if len(nexts) != len(state):
            self.fail(f"the loop has {len(state)} carries, but yields {len(nexts)}", head)
        expected = len(nexts) + len(items) + (1 if length is None else 0)  # a while has its count
        if len(tokens) != expected:
            self.fail(f"the loop must have {expected} results, but has {len(tokens)}", head)
        results = iter(self.results(tokens))
        trips = next(results) if length is None else length
        carries = [Carry(*pair, new, next(results)) for pair, new in zip(state, nexts, strict=True)]
        ys = [Sequenced(next(results), item) for item in items]
        location = self.location(head)
        return Loop(trips, index, carries, xs, ys, ops, reverse=reverse, location=location)
