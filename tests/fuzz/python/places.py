"""Where a program keeps a value: behind a chain of containers, objects, getters and caches."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Link:
    """One step of a chain. In its texts, `OWNER` is the holder, and `VALUE` is what it holds."""

    make: str
    read: str
    write: str = ""  # if that is not an assignment to `read`


# A compiled function can make these, and assign through them.
ASSIGNABLE = (
    Link("{'k': VALUE}", "OWNER['k']"),
    Link("[VALUE]", "OWNER[0]"),
    Link("types.SimpleNamespace(value=VALUE)", "OWNER.value"),
    Link("Box(VALUE)", "OWNER.value"),
    Link("Slotted(VALUE)", "OWNER.value"),
    Link("Record(VALUE)", "OWNER.value"),
    Link("Guarded(VALUE)", "OWNER.value"),
    Link("Shelf(VALUE)", "OWNER[0]"),
    Link("collections.deque([VALUE])", "OWNER[-1]"),
    Link("collections.OrderedDict(k=VALUE)", "OWNER['k']"),
    Link("Box(VALUE)", "vars(OWNER)['value']"),
)
_SET = "OWNER.value = VALUE"
READABLE = (
    *ASSIGNABLE,
    Link("Box(VALUE)", "OWNER.get()", _SET),
    Link("Box(VALUE)", "OWNER.get_by_kind()", _SET),
    Link("Box(VALUE)", "getattr(OWNER, 'eulav'[::-1])", _SET),
    Link("Box(VALUE)", "operator.attrgetter('value')(OWNER)", _SET),
    Link("Box(VALUE)", "copy.copy(OWNER).value", _SET),
    Link("Box(VALUE).get", "OWNER()", "OWNER.__self__.value = VALUE"),
    Link("Record(VALUE)", "dataclasses.replace(OWNER).value", _SET),
    Link("Proxy(VALUE)", "OWNER.value", "OWNER.entries['value'] = VALUE"),
    Link("{'k': VALUE}", "OWNER.get('k')", "OWNER['k'] = VALUE"),
    Link("{'k': VALUE}", "next(iter(OWNER.values()))", "OWNER['k'] = VALUE"),
    Link("{'k': VALUE}", "dict(**OWNER)['k']", "OWNER['k'] = VALUE"),
    Link("[VALUE]", "OWNER[-1]", "OWNER.append(VALUE)"),
    Link("[VALUE]", "[*OWNER][0]", "OWNER[0] = VALUE"),
    Link("[VALUE]", "[item for item in OWNER][-1]", "OWNER.append(VALUE)"),
    Link("collections.ChainMap({}, {'k': VALUE})", "OWNER['k']"),
    Link("collections.defaultdict(list, k=VALUE)", "OWNER['k']"),
    Link("collections.UserDict(k=VALUE)", "OWNER['k']"),
    Link("closure(VALUE)", "OWNER()", "OWNER.__closure__[0].cell_contents = VALUE"),
    Link("(lambda v=VALUE: v)", "OWNER()", "OWNER.__defaults__ = (VALUE,)"),
    Link("functools.partial(lambda v: v, v=VALUE)", "OWNER()", "OWNER.keywords['v'] = VALUE"),
    Link("cached(VALUE)", "OWNER().value"),
    Link("singleton(VALUE)", "OWNER().value"),
    Link("reader(VALUE)", "OWNER().found[0]", "OWNER.source.value = VALUE"),
    Link("type('Settings', (), {'value': VALUE})", "OWNER.value"),
    Link("holding(types.ModuleType('settings'), VALUE)", "OWNER.value"),
    Link("holding(torch.zeros(1), VALUE)", "OWNER.value"),
    Link("holding(nn.Identity(), VALUE)", "OWNER.value"),
    Link("holding(lambda: None, VALUE)", "OWNER.value"),
    Link("argparse.Namespace(value=VALUE)", "OWNER.value"),
    Link("objects(VALUE)", "OWNER[0]"),
    Link("context_variable(VALUE)", "OWNER.get()", "OWNER.set(VALUE)"),
    Link("thread_local(VALUE)", "OWNER.value"),
    Link("member(VALUE)", "OWNER.extra"),
)
# These hold no value of the program's choice, but give a number that `write` changes.
SOURCES = (
    Link("threading.Event()", "(0.9 if OWNER.is_set() else 0.4)", "OWNER.set()"),
    Link("scheduler()", "OWNER.get_last_lr()[0]", "OWNER.step()"),
    Link("logging.Logger('log', 10)", "(OWNER.getEffectiveLevel() / 50)", "OWNER.setLevel(30)"),
    Link("np.full(2, 0.4)", "float(OWNER[1])", "OWNER[1] = 0.9"),
    Link("np.full(2, 0.4)", "float(OWNER.mean())", "OWNER.fill(0.9)"),
    Link("array.array('d', [0.4])", "OWNER[0]", "OWNER[0] = 0.9"),
    Link("bytearray([4])", "(OWNER[0] / 10)", "OWNER[0] = 9"),
    Link("{'a'}", "(0.9 if 'b' in OWNER else 0.4)", "OWNER.add('b')"),
    Link("{'a': 1}", "(1 / len(OWNER))", "OWNER['b'] = 2"),
    Link("{'a': 0.4}", "OWNER.get('b', 0.4)", "OWNER['b'] = 0.9"),
    Link("[0.1, 0.3]", "sum(OWNER)", "OWNER.append(0.5)"),
    Link("[0.1, 0.3]", "max(OWNER)", "OWNER[0] = 0.9"),
    Link("Box(0)", "getattr(OWNER, 'gain', 0.4)", "OWNER.gain = 0.9"),
    Link("Box(0)", "(0.4 if hasattr(OWNER, 'value') else 0.9)", "del OWNER.value"),
    Link("Box(0)", "(0.4 if isinstance(OWNER, Box) else 0.9)", "OWNER.__class__ = Record"),
    Link("Box(0.4)", "OWNER.get()", "OWNER.get = lambda: 0.9"),
    Link("Box(1)", "(0.4 if type(OWNER.value) is int else 0.9)", "OWNER.value = 1.0"),
    Link("Box('ab')", '(len(f"{OWNER.value}") / 5)', "OWNER.value = 'abcd'"),
    Link("collections.Counter(a=2)", "(OWNER.total() / 5)", "OWNER.update('bb')"),
    Link("io.StringIO('4')", "(0.4 if OWNER.getvalue() == '4' else 0.9)", "OWNER.write('9')"),
    Link("torch.tensor(0.5)", "OWNER.item()", "OWNER.fill_(0.75)"),
    Link("os.environ", "float(OWNER.get('FUZZ_GAIN', '0.4'))", "OWNER['FUZZ_GAIN'] = '0.9'"),
)


def fill(text, owner="", value=""):
    return text.replace("OWNER", owner).replace("VALUE", value)


@dataclass(frozen=True)
class Place:
    chain: tuple  # of links. The first is a variable or an attribute, and has no owner.

    @property
    def read(self):
        text = ""
        for link in self.chain:
            text = fill(link.read, text)
        return text

    def write(self, value, level=-1):
        """The statement that puts `value` here, with new holders from the link at `level` on."""
        level %= len(self.chain)
        for link in reversed(self.chain[level + 1 :]):
            value = fill(link.make, value=value)
        link = self.chain[level]
        return fill(link.write or f"{link.read} = VALUE", Place(self.chain[:level]).read, value)
