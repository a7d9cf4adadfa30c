"""Changes to other people's objects that last for one call."""

import contextlib
import operator
from collections import deque
from collections.abc import Iterator
from itertools import compress
from typing import Any


@contextlib.contextmanager
def override(target: Any, **values: Any) -> Iterator[None]:
    """Sets instance attributes, and afterwards restores them or, if they came from the class,
    removes them.
    """
    attributes = vars(target)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            attributes.pop(name, None)
        attributes.update(before)


class Overrides:
    """Many of `override`, collected once and applied often, with no Python call for each."""

    def __init__(self) -> None:
        self._attributes: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._values: dict[tuple[int, str], Any] = {}

    def add(self, target: Any, **values: Any) -> None:
        for name, value in values.items():
            if (id(vars(target)), name) not in self._values:
                self._attributes.append(vars(target))
                self._names.append(name)
            self._values[id(vars(target)), name] = value

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        attributes, names = self._attributes, self._names
        before = list(map(dict.get, attributes, names))
        are_new = list(map(operator.not_, map(operator.contains, attributes, names)))
        try:
            _exhaust(map(operator.setitem, attributes, names, self._values.values()))
            yield
        finally:
            _exhaust(map(operator.setitem, attributes, names, before))
            _exhaust(map(operator.delitem, compress(attributes, are_new), compress(names, are_new)))


def _exhaust(calls: Iterator[Any]) -> None:
    deque(calls, maxlen=0)
