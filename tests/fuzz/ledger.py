"""The outcomes of a long run, written as they come, so that a later run can go on from there."""

import collections
import hashlib
import itertools
import json


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()[:12]


class Ledger:
    """A record has a `seed`, the `program`'s digest and an `outcome`, and may have more."""

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / "ledger.jsonl"
        self.path.touch()
        self.records = [json.loads(line) for line in self.path.read_text().splitlines()]

    def add(self, record):
        self.records.append(record)
        with self.path.open("a") as file:
            print(json.dumps(record), file=file)

    def new_seeds(self, first):
        done = {x["seed"] for x in self.records}
        return (seed for seed in itertools.count(first) if seed not in done)

    def tally(self):
        """How many different programs had each outcome, and each flag of a record set."""
        counts = collections.Counter()
        for record in {x["program"]: x for x in self.records}.values():
            counts.update([record["outcome"], *(key for key, x in record.items() if x is True)])
        return counts
