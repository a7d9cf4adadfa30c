"""What the primitives take and give. __init__.py defines the words."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# Histograms sum exp(shifted) in fixed point, so that neither order nor sharding changes a sum.
FIXED_POINT_ONE = 2.0**40
HISTOGRAM_BINS = 256


@dataclass(frozen=True)
class Transform:
    """z = scale * softcap * tanh(x / softcap), or scale * x without a soft cap."""

    scale: float  # 1 / temperature
    softcap: float | None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.softcap is not None:
            logits = self.softcap * torch.tanh(logits / self.softcap)
        return logits if self.scale == 1 else logits * self.scale


@dataclass(frozen=True)
class Tile:
    """Some rows and columns of this rank's logits."""

    logits: Tensor  # [outer, inner, columns] with any strides; outer * inner rows
    first_id: int  # of its first column
    mask: Tensor | None  # bool [rows]; where it is false, the row may hold anything
    transform: Transform
    most_elements: int | None  # in a temporary


class RowStats(NamedTuple):
    """The state of an online softmax.

    Kernels take it packed in this order, as float64 [rows, 3].
    """

    max_logit: Tensor  # raw
    sum_exp: Tensor
    sum_exp_shifted: Tensor


class Scan(NamedTuple):
    """What one pass over the logits finds."""

    stats: Tensor  # packed `RowStats`
    target_logits: Tensor  # float32 [rows, K] raw; NaN for a target in none of the columns
    top_keys: Tensor  # [rows, candidates], packed by `_ordering.pack`
    spilled: Tensor  # int64 [rows]: logits that tie with the worst candidate, and found no room

    def at(self, rows: slice) -> Scan:
        return Scan._make(part[rows] for part in self)


class Truncation(NamedTuple):
    """What top-k and top-p keep."""

    thresholds: Tensor  # float32 [rows]
    # Packed `RowStats` of the kept logits, [parts, rows, 3]; a part is a rank's, or the whole.
    stats: Tensor


class Softmax(NamedTuple):
    """All that backward needs beside the logits. It is the same on every rank."""

    targets: Tensor  # [rows, K] global ids
    target_logits: Tensor  # float32 [rows, K] raw; NaN for an id that is out of range
    threshold: Tensor  # float32 [rows]; -inf without top-k and top-p
    max_logit: Tensor  # float64 [rows], as are the rest; raw
    sum_exp: Tensor
    kept_sum_exp: Tensor  # over the logits at or above the threshold
    mean_shifted: Tensor  # under the truncated distribution; valid if entropy was asked for


class Outputs(NamedTuple):
    """float32, and 0 where masked.

    Each has memory of its own, so a change to one cannot reach backward.
    """

    logprobs: Tensor  # [rows, K]
    untruncated_logprobs: Tensor  # [rows, K]
    entropy: Tensor  # [rows]
    target_logits: Tensor  # [rows, K] raw


class OutputGrads(NamedTuple):
    """The upstream gradients of `Outputs`. None stands for zero."""

    logprobs: Tensor | None
    untruncated_logprobs: Tensor | None
    entropy: Tensor | None
    target_logits: Tensor | None


class Coefficients(NamedTuple):
    """The gradient of a row away from its targets, as _rows.py derives it:

        exp(shifted) * (softmax + [x >= threshold] * (kept + entropy * shifted)) * d(soft cap)/dx

    Kernels take them packed in this order, as float32 [rows, 5].
    """

    max_logit: Tensor  # raw
    threshold: Tensor
    softmax: Tensor
    kept: Tensor
    entropy: Tensor


class LogitsGradient(NamedTuple):
    """dL/dx as a few numbers per row, from which a kernel writes it for any tile in one pass."""

    active: Tensor  # bool [rows]: whether the row has any gradient
    coefficients: Tensor  # packed `Coefficients`
    targets: Tensor  # [rows, K] global ids
    target_grads: Tensor  # float32 [rows, K]: the whole of dL/dx at the targets
    softmax_only: bool  # whether `kept` and `entropy` are 0

    def at(self, rows: Tensor | slice) -> LogitsGradient:
        return LogitsGradient(
            active=self.active[rows],
            coefficients=self.coefficients[rows],
            targets=self.targets[rows],
            target_grads=self.target_grads[rows],
            softmax_only=self.softmax_only,
        )


class DivergenceStats(NamedTuple):
    """The running sums for KL(p || q), which _divergence.py explains.

    Kernels take them packed in this order, as float64 [rows, 8].
    """

    p_max: Tensor  # raw, as is the next
    q_max: Tensor
    peak: Tensor  # the sum of exp(a) over the columns at p's max: their number
    tail: Tensor  # the same over all other columns
    peak_ratio: Tensor  # these two sum exp(a) d likewise
    tail_ratio: Tensor
    q_sum: Tensor  # of exp(b)
    gap: Tensor  # the sum of exp(b) - exp(a)


class DivergenceCoefficients(NamedTuple):
    """The gradient of a row's divergence. With a and b the student's and teacher's shifted logits:

        reverse   weight * exp(a) * (a - b - centre) * d(soft cap)/dx
        forward   weight * (exp(a) - exp(b + centre)) * d(soft cap)/dx

    Kernels take them packed in this order, as float32 [rows, 6].
    """

    student_max: Tensor  # raw, as is the next
    teacher_max: Tensor
    weight: Tensor  # where it is 0, so is the gradient, whatever the logits hold
    centre: Tensor
    # In reverse, `peak_centred` stands for a - b - centre where exp(a) is above `peak_floor`.
    peak_floor: Tensor
    peak_centred: Tensor


class DivergenceGradient(NamedTuple):
    coefficients: Tensor  # packed `DivergenceCoefficients`
    reverse: bool

    def at(self, rows: Tensor | slice) -> DivergenceGradient:
        return self._replace(coefficients=self.coefficients[rows])


class SparseMatrix(NamedTuple):
    """Its entries, as three vectors, sorted by row."""

    rows: Tensor
    columns: Tensor
    values: Tensor  # float32

    def transposed(self) -> SparseMatrix:
        columns, order = self.columns.sort(stable=True)
        return SparseMatrix(rows=columns, columns=self.rows[order], values=self.values[order])
