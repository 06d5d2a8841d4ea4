"""Unique identifiers from name hints, for every printer."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable


class Namer:
    def __init__(self, reserved: Iterable[str] = (), *, is_ascii: bool = True) -> None:
        self._others = re.compile(r"\W+", re.ASCII if is_ascii else 0)
        self._taken = set(reserved)
        self._suffixes: Counter[str] = Counter()
        self._names: dict[Hashable, str] = {}

    def __call__(self, key: Hashable, hint: str) -> str:
        """The name of `key`. It is chosen on first use: `hint`, numbered if that is taken."""
        if key not in self._names:
            name = stem = self._others.sub("_", hint)
            while not name or name in self._taken:
                self._suffixes[stem] += 1
                name = f"{stem}_{self._suffixes[stem]}" if stem else str(self._suffixes[stem])
            self._taken.add(name)
            self._names[key] = name
        return self._names[key]

    def alias(self, key: Hashable, name: str) -> None:
        self._names[key] = name
