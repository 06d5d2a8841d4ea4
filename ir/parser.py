"""Text to IR. docs/ir.md gives the grammar."""

from __future__ import annotations

import bisect
import json
import re
import reprlib
from collections import ChainMap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeVar

from tritongrad.ir.dims import Dim, Size
from tritongrad.ir.errors import ParseError
from tritongrad.ir.nodes import Carry, Function, Location, Loop, Op, Region, Sequenced, Value
from tritongrad.ir.ops import RULES, Slot, Symbol
from tritongrad.ir.printer import VERSION
from tritongrad.ir.types import DTYPE_NAMES, INDEX, TensorType

T = TypeVar("T")

_MAX_NESTING = 64
_MAX_DIGITS = 20
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_WORDS = {"true": True, "false": False, "none": None}
_KINDS = {
    "value": "a value such as %x",
    "float": "a number",
    "integer": "an integer",
    "word": "a name",
    "symbol": "a name such as @f",
    "string": "a string",
    "end": "the end",
}
_TOKEN = re.compile(
    r"""(?P<skip>[\s\ufeff]+|//[^\r\n]*)
      | (?P<value>%\w+)
      | (?P<float>(?:[0-9]+\.[0-9]*|[0-9]+(?=[eE][-+]?[0-9]))(?:[eE][-+]?[0-9]+)?|(?:inf|nan)\b)
      | (?P<integer>[0-9]+)
      | (?P<word>[A-Za-z_][\w.]*)
      | (?P<symbol>@\w+)
      | (?P<string>"(?:[^"\\\r\n]|\\.)*")
      | (?P<mark>.)""",
    re.VERBOSE,
)


class _Token(NamedTuple):
    kind: str
    text: str
    offset: int


def parse(text: str) -> Function:
    """Read a function. Scoping is checked here; `verify` checks the types."""
    return _Parser(text).function()


def parse_in_place(text: str, file: str) -> Function:
    """Each op's location is its own line of `file`, for errors that should point there."""
    return _Parser(text, file).function()


class _Parser:
    def __init__(self, text: str, own_file: str | None = None) -> None:
        self.text, self.own_file = text.removeprefix("\ufeff"), own_file
        self.line_starts = [0, *(x.end() for x in re.finditer(r"\r\n?|\n", self.text))]
        self.tokens = [*self.tokenize(), _Token("end", "", len(self.text.rstrip()))][::-1]
        self.scope: ChainMap[str, Value] = ChainMap()
        self.files: dict[int, str] = {}
        self.nesting = 0

    def tokenize(self) -> Iterator[_Token]:
        for match in _TOKEN.finditer(self.text):
            if match.lastgroup and match.lastgroup != "skip":
                yield _Token(match.lastgroup, match.group(), match.start())

    @property
    def next(self) -> _Token:
        return self.tokens[-1]

    def line_of(self, token: _Token) -> int:
        return bisect.bisect_right(self.line_starts, token.offset)

    def fail(self, message: str, token: _Token | None = None) -> NoReturn:
        line = self.line_of(token := token or self.next)
        raise ParseError(message, line, token.offset - self.line_starts[line - 1] + 1)

    def unexpected(self, wanted: str) -> NoReturn:
        text = self.next.text
        found = {"": "the end", '"': "a string with no end"}.get(text) or reprlib.repr(text)
        self.fail(f"expected {wanted}, found {found}")

    def accept(self, text: str) -> bool:
        return self.next.text == text and bool(self.tokens.pop())

    def expect(self, *texts: str) -> None:
        for text in texts:
            if not self.accept(text):
                self.unexpected(repr(text))

    def take(self, kind: str) -> _Token:
        if self.next.kind != kind:
            self.unexpected(_KINDS[kind])
        return self.tokens.pop()

    def integer(self) -> int:
        token = self.take("integer")
        if len(token.text) > _MAX_DIGITS:
            self.fail("this integer does not fit in 64 bits", token)
        return int(token.text)

    def string(self) -> str:
        token = self.take("string")
        try:
            return str(json.loads(token.text))
        except ValueError:
            self.fail("malformed string", token)

    def separated(self, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def enclosed(self, opening: str, item: Callable[[], T], closing: str) -> list[T]:
        self.expect(opening)
        items = [] if self.next.text == closing else self.nested(lambda: self.separated(item))
        self.expect(closing)
        return items

    def nested(self, part: Callable[[], T]) -> T:
        self.nesting += 1
        if self.nesting > _MAX_NESTING:
            self.fail(f"nested more than {_MAX_NESTING} deep")
        result = part()
        self.nesting -= 1
        return result

    def group(self, label: str, item: Callable[[], T]) -> list[T]:
        return self.enclosed("(", item, ")") if self.accept(label) else []

    def define(self, token: _Token, type: TensorType) -> Value:
        if token.text in self.scope:
            self.fail(f"{token.text} is already defined", token)
        name = token.text[1:]
        self.scope[token.text] = Value(type, "" if name.isdigit() else name)
        return self.scope[token.text]

    def use(self) -> Value:
        token = self.take("value")
        if token.text not in self.scope:
            self.fail(f"{token.text} is not defined here", token)
        return self.scope[token.text]

    def uses(self) -> list[Value]:
        return self.separated(self.use) if self.next.kind == "value" else []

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
        token, size = self.next, self.dim()
        if isinstance(size, int) and size < 0:
            self.fail("a size cannot be negative", token)
        return size

    def factor(self) -> Dim:
        return Size.of(self.use()) if self.next.kind == "value" else self.integer()

    def type(self) -> TensorType:
        if self.next.text not in _DTYPES:
            self.unexpected("a type such as f32[2, 3]")
        dtype = _DTYPES[self.take("word").text]
        shape = self.enclosed("[", self.extent, "]") if self.next.text == "[" else []
        return TensorType(dtype, tuple(shape))

    def param(self) -> Value:
        token = self.take("value")
        self.expect(":")
        return self.define(token, self.type())

    def literal(self) -> Any:
        if self.next.text in _WORDS:
            return _WORDS[self.take("word").text]
        if self.next.text == "[":
            return tuple(self.enclosed("[", self.literal, "]"))
        if self.accept("$"):
            return Slot(self.integer())
        if self.next.kind == "symbol":
            return Symbol(self.take("symbol").text[1:])
        if self.next.kind == "string":
            return self.string()
        sign = -1 if self.accept("-") else 1
        return (
            sign * float(self.take("float").text) if self.next.kind == "float" else self.dim(sign)
        )

    def attributes(self) -> dict[str, Any]:
        found: dict[str, Any] = {}

        def attribute() -> None:
            key = self.take("word")
            if key.text in found:
                self.fail(f"{key.text} is given twice", key)
            self.expect("=")
            found[key.text] = self.literal()

        if self.next.text == "<":
            self.enclosed("<", attribute, ">")
        return found

    def location(self, head: _Token) -> Location | None:
        written = self.written_location()
        return Location(self.own_file, self.line_of(head)) if self.own_file else written

    def written_location(self) -> Location | None:
        if not self.accept("loc"):
            return None
        self.expect("(", "#")
        token, file = self.next, self.integer()
        if file not in self.files:
            self.fail(f"file #{file} is not declared", token)
        self.expect(":")
        line = self.integer()
        self.expect(")")
        return Location(self.files[file], line)

    def function(self) -> Function:
        self.expect("tritongrad.ir", "version")
        token, version = self.next, self.integer()
        if version != VERSION:
            self.fail(f"this release reads version {VERSION} of the IR, not {version}", token)
        while self.accept("#"):
            token, number = self.next, self.integer()
            if number in self.files:
                self.fail(f"file #{number} is already declared", token)
            self.expect("=")
            self.files[number] = self.string()
        self.expect("func")
        name = self.take("symbol").text[1:]
        body = self.region("return")
        self.take("end")
        return Function(body.params, body.ops, body.results, name)

    def ops(self, terminator: str) -> list[Op]:
        self.expect("{")
        ops = []
        while not self.accept(terminator):
            if self.next.kind != "value" and self.next.text not in RULES:
                self.unexpected(f"an op or {terminator!r}")
            ops.append(self.nested(self.op))
        return ops

    def region(self, terminator: str = "yield") -> Region:
        self.scope = self.scope.new_child()
        params = self.enclosed("(", self.param, ")") if self.next.text == "(" else []
        region = Region(params, self.ops(terminator), self.uses())
        self.expect("}")
        self.scope = self.scope.parents
        return region

    def results(self, tokens: list[_Token]) -> list[Value]:
        results: list[Value] = []
        for token in tokens:  # one by one: the type of a while's ys mentions its count
            self.expect("," if results else ":")
            results.append(self.define(token, self.type()))
        return results

    def op(self) -> Op:
        tokens = []
        if self.next.kind == "value":
            tokens = self.separated(lambda: self.take("value"))
            self.expect("=")
        if self.next.text not in RULES:
            self.unexpected("an op")
        head = self.take("word")
        if head.text in ("scan", "while"):
            return self.loop(head, tokens)
        operands = self.uses()
        attrs = self.attributes()
        regions = []
        while self.next.text in ("(", "{"):
            regions.append(self.region())
        return Op(head.text, operands, self.results(tokens), attrs, regions, self.location(head))

    def binding(self, leading_axes: int) -> tuple[Value, Value]:
        token = self.take("value")
        self.expect("=")
        outer = self.use()
        return outer, self.define(token, outer.type.with_shape(outer.shape[leading_axes:]))

    def loop(self, head: _Token, tokens: list[_Token]) -> Loop:
        self.scope = self.scope.new_child()
        index = self.define(self.take("value"), INDEX)
        length = None
        if head.text == "scan":
            self.expect("in")
            length = self.extent()
        reverse = self.accept("reverse")
        state = self.group("carries", lambda: self.binding(0))
        xs = [Sequenced(*pair) for pair in self.group("xs", lambda: self.binding(1))]
        ops = self.ops("yield")
        nexts, items = self.group("carries", self.use), self.group("ys", self.use)
        self.expect("}")
        self.scope = self.scope.parents
        if len(nexts) != len(state) or len(tokens) != (length is None) + len(nexts) + len(items):
            self.fail("the loop's carries, what it yields and its results differ in number", head)
        results = iter(self.results(tokens))
        trips = next(results) if length is None else length
        carries = [Carry(*pair, new, next(results)) for pair, new in zip(state, nexts, strict=True)]
        ys = [Sequenced(next(results), item) for item in items]
        return Loop(
            trips, index, carries, xs, ys, ops, reverse=reverse, location=self.location(head)
        )
