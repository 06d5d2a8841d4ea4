"""The text that each stage of compilation produced, for `explain` and for TRITONGRAD_DUMP."""

from __future__ import annotations

import itertools
import os
from pathlib import Path


class Dump:
    """Keeps named texts in order. Given a folder, it also writes each as a numbered file."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self.texts: dict[str, str] = {}

    @classmethod
    def from_environment(cls, name: str) -> Dump | None:
        """A dump into a new folder under $TRITONGRAD_DUMP, if that is set."""
        if not (root := os.path.expanduser(os.environ.get("TRITONGRAD_DUMP", ""))):
            return None
        Path(root).mkdir(parents=True, exist_ok=True)
        for number in itertools.count():
            try:
                (folder := Path(root, f"{number:03}_{name}")).mkdir()
            except FileExistsError:
                continue
            break
        return cls(folder)

    def add(self, name: str, text: str) -> None:
        """`name` ends in the suffix of its file."""
        stem, suffix = os.path.splitext(name)
        copies = (f"{stem}_{n}{suffix}" for n in itertools.count(2))
        name = next(x for x in itertools.chain([name], copies) if x not in self.texts)
        if self.folder:
            (self.folder / f"{len(self.texts):02}_{name}").write_text(text, encoding="utf-8")
        self.texts[name] = text
