"""A stage's results, a line at a time, so that they outlast a worker that crashes or hangs."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

Outcome = Literal["waiting", "running", "passed", "failed", "skipped"]


@dataclass
class Item:
    name: str
    outcome: Outcome
    detail: str = ""  # a traceback, or the reason for a skip
    rows: list[dict[str, Any]] = field(default_factory=list)


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()

    def write(self, item: Item) -> None:
        with self.path.open("a") as file:
            # The line break comes first, so that it also ends what a killed worker left unfinished.
            file.write("\n" + json.dumps(asdict(item)))

    def items(self) -> list[Item]:
        """The latest state of each, in the order of their first."""
        latest = {}
        for line in self.path.read_text().splitlines():
            try:
                item = Item(**json.loads(line))
            except json.JSONDecodeError:
                continue
            latest[item.name] = item
        return list(latest.values())

    def with_outcome(self, outcome: Outcome) -> list[Item]:
        return [item for item in self.items() if item.outcome == outcome]

    def announce(self, names: list[str]) -> set[str]:
        """Lists a stage's items, and returns those that no earlier worker has started."""
        known = {item.name for item in self.items()}
        for name in names:
            if name not in known:
                self.write(Item(name, "waiting"))
        return {item.name for item in self.with_outcome("waiting")}
