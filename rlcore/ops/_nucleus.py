"""Under top-k and top-p, a row's gradient has only its kept columns. Most rows can list them."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ._kernels import _ordering
from ._kernels._types import Coefficients, LogitsGradient, OutputGrads, Scan, Tile
from ._options import Options
from ._support import find_slots
from ._truncation import candidates_needed

_LARGEST_NUCLEUS = 240  # under top-p alone; each rank then sends 2 KiB for a token
_ROOM_FOR_TIES = 32  # in bf16, a few logits usually equal the k-th


def nucleus_width(options: Options) -> int:
    """How many candidates to list for each row, or 0 where no row is likely to fit."""
    if top_k := candidates_needed(options):
        return top_k + max(_ROOM_FOR_TIES, top_k // 2)
    return _LARGEST_NUCLEUS if options.top_p < 1 else 0


class Nuclei(NamedTuple):
    top_keys: Tensor  # [rows, candidates], sorted
    listed: Tensor  # bool [rows]: whether the candidates include every kept logit

    @staticmethod
    def of(scan: Scan, thresholds: Tensor) -> Nuclei:
        last = _ordering.logits_of(scan.top_keys[:, -1])
        return Nuclei(scan.top_keys, (last < thresholds) | ((last == thresholds) & (scan.spilled == 0)))

    def sparse_rows(self, gradient: LogitsGradient, upstream: OutputGrads) -> Tensor:
        """bool [rows]. The untruncated logprobs depend on every column, and a spoiled row is NaN in each."""
        sparse = gradient.active & self.listed & (Coefficients(*gradient.coefficients.T).softmax == 0)
        if upstream.untruncated_logprobs is not None:  # in `softmax`, those of a row's targets may have cancelled
            sparse &= ~upstream.untruncated_logprobs.any(1)
        return sparse

    def gradient(self, gradient: LogitsGradient, rows: Tensor, options: Options) -> tuple[Tensor, Tensor]:
        """The candidates' ids, and dL/dx at them in the `rows` that are true.

        The candidates make a small tile of their own, whose columns are their slots.
        """
        ids, order = _ordering.unpack(self.top_keys)[1].sort()
        logits = _ordering.logits_of(self.top_keys.gather(1, order))
        slots, found = find_slots(ids, gradient.targets)
        tile = Tile(logits[None], first_id=0, mask=rows, transform=options.transform, most_elements=None)
        grad_logits = torch.empty_like(logits)
        options.kernels.write_gradient(tile, gradient._replace(targets=slots.where(found, -1)), grad_logits[None])
        return ids, grad_logits
