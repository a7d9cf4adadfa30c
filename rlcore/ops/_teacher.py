"""A second head beside the student's, and the KL divergence between the two, tile by tile."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch
from torch import Tensor

from ._head_tiles import HeadOptions, HeadTiles
from ._kernels import _divergence
from ._kernels._types import DivergenceGradient, Tile, Transform
from ._options import Options
from ._tiles import Tokens


class TeacherOptions(NamedTuple):
    transform: Transform
    logits_dtype: torch.dtype
    reverse: bool  # KL(student || teacher), or else the other way


class Teacher(NamedTuple):
    """It gets no gradient."""

    hidden: Tensor  # [rows, its own H]
    weight: Tensor
    bias: Tensor | None
    options: TeacherOptions


def tiles_of_both(
    student: tuple[Tensor, Tensor, Tensor | None],
    teacher: Teacher | None,
    tokens: Tokens,
    options: Options,
    head_options: HeadOptions,
) -> tuple[HeadTiles, TeacherTiles | None]:
    """The two heads' tiles have the same shapes, and their caches share one budget."""
    head = HeadTiles(*student, tokens, options, head_options)
    if teacher is None:
        return head, None
    other = HeadTiles(
        teacher.hidden,
        teacher.weight,
        teacher.bias,
        tokens,
        dataclasses.replace(options, transform=teacher.options.transform),
        dataclasses.replace(head_options, logits_dtype=teacher.options.logits_dtype),
    )
    # The wider model's logits cost more to compute again, so it goes first.
    narrower, wider = sorted((other, head), key=lambda tiles: tiles.hidden.shape[1])
    narrower.limit_cache(head_options.cache_bytes - wider.cache_bytes)
    return head, TeacherTiles(other, options.transform, teacher.options.reverse)


class TeacherTiles:
    """Follows the student's pass over its tiles, and sums the divergence on the way."""

    def __init__(self, head: HeadTiles, student_transform: Transform, reverse: bool) -> None:
        self.head, self.reverse = head, reverse
        self._student_transform = student_transform
        self._tiles = iter(head)

    def empty_stats(self) -> Tensor:
        return _divergence.empty_stats(len(self.head.hidden), self.head.device)

    def accumulate(self, rows: slice, student: Tile, stats: Tensor) -> None:
        _, teacher = next(self._tiles)
        p, q = (student, teacher) if self.reverse else (teacher, student)
        self.head.options.kernels.accumulate_divergence(p, q, stats)

    def finish(self, stats: Tensor) -> tuple[Tensor, Tensor]:
        """From every rank's stats: those of the whole rows, and the divergence."""
        student, teacher = self._student_transform, self.head.options.transform
        p, q = (student, teacher) if self.reverse else (teacher, student)
        whole = _divergence.add_ranks(stats, p, q)
        return whole, _divergence.divergence(whole)

    def gradient(self, stats: Tensor, grad: Tensor) -> DivergenceGradient:
        scaled = grad.double() * self._student_transform.scale
        return DivergenceGradient(
            _divergence.coefficients(stats, scaled, self.reverse), self.reverse
        )
