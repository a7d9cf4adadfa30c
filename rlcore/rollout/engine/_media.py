"""Keeps images and videos out of the prompts of a model that has only its text part."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ...batching import TEXT_ONLY


class MediaTokens:
    """The model can draw one like any other token, and it then stands for no image.

    An episode's next turn brings that token back in its prompt. So a prompt may have one where the
    engine itself drew it, after the very same tokens.
    """

    def __init__(self, fields: Mapping[int, str]) -> None:
        self._fields = fields  # of the config, by id
        self._drawn: set[int] = set()  # a hash of the sequence up to and with each

    def note_drawn(self, prompt: list[int], tokens: list[int]) -> None:
        if self._fields and not self._fields.keys().isdisjoint(tokens):
            self._drawn.update(key for _, key in self._find(prompt + tokens))

    def check_prompt(self, name: str, ids: list[int]) -> None:
        if not self._fields or self._fields.keys().isdisjoint(ids):
            return
        for place, key in self._find(ids):
            if key not in self._drawn:
                raise ValueError(
                    f"{name} has {ids[place]} at token {place}, "
                    f"which is the model's {self._fields[ids[place]]}, but {TEXT_ONLY}"
                )

    def _find(self, ids: list[int]) -> Iterator[tuple[int, int]]:
        key = 0
        for place, token in enumerate(ids):
            key = hash((key, token))  # of integers, the same in every process
            if token in self._fields:
                yield place, key
