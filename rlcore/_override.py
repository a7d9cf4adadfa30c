"""Changes to other people's objects that last for one call."""

import contextlib
from collections.abc import Iterator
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
