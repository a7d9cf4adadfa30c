"""The primitives as chunked tensor code, for any device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from . import FIXED_POINT_ONE, Coefficients, RowStats, Tile, _ordering

NAME = "torch"
DEVICE_TYPES = None
_CPU_CHUNK_ELEMENTS = 1 << 20
_GPU_CHUNK_ELEMENTS = 1 << 24


def _chunks(tile: Tile) -> Iterator[tuple[Tensor, tuple[Tensor, Tensor], Tensor]]:
    """Yields flat row numbers, the same as an index into the tile, and those rows in float32."""
    outer, inner, columns = tile.logits.shape
    all_rows = torch.arange(outer * inner, device=tile.logits.device)
    if tile.mask is not None and all_rows.is_cpu:  # elsewhere, dropping rows would be a host sync
        all_rows = all_rows[tile.mask]
    elements = _CPU_CHUNK_ELEMENTS if all_rows.is_cpu else _GPU_CHUNK_ELEMENTS
    size = max(1, elements // columns)
    size = min(size, tile.chunk_size or size)
    for start in range(0, len(all_rows), size):
        rows = all_rows[start : start + size]
        index = (rows // inner, rows % inner)
        logits = tile.logits[index].float()
        if tile.mask is not None:
            logits.masked_fill_(~tile.mask[rows, None], 0)
        yield rows, index, logits


def _shifted(tile: Tile, logits: Tensor, max_logits: Tensor) -> Tensor:
    """z - max z, kept finite so that exp(shifted) * shifted is 0 at a logit of -inf."""
    scale, softcap = tile.transform.scale, tile.transform.softcap
    if softcap is None:
        # While a row is all -inf, subtracting its max would give NaN.
        shifted = logits - max_logits.masked_fill(max_logits.isneginf(), 0)[:, None]
    else:
        shifted = torch.tanh(logits / softcap) - torch.tanh(max_logits / softcap)[:, None]
        scale *= softcap
    return shifted.mul_(scale).clamp_(min=-200)


def accumulate_stats(tile: Tile, thresholds: Tensor | None, entropy: bool, stats: Tensor) -> None:
    for rows, _, logits in _chunks(tile):
        # 1. Move the sums so far to the new max.
        old = RowStats(*stats[rows].unbind(1))
        max_logit = torch.maximum(old.max_logit, logits.amax(1))
        shift = tile.transform(old.max_logit) - tile.transform(max_logit)
        shift = shift.masked_fill(old.sum_exp == 0, 0)
        sum_exp = old.sum_exp * shift.exp()
        sum_exp_shifted = (old.sum_exp_shifted + shift * old.sum_exp) * shift.exp()

        # 2. Add this tile's terms.
        shifted = _shifted(tile, logits, max_logit.float())
        exps = shifted.exp()
        if thresholds is not None:
            exps.masked_fill_(logits < thresholds[rows, None], 0)
        if entropy:
            sum_exp_shifted += shifted.mul_(exps).sum(1)
        stats[rows] = torch.stack(RowStats(max_logit, sum_exp + exps.sum(1), sum_exp_shifted), 1)


def write_gradient(
    tile: Tile,
    out: Tensor,
    coefficients: Tensor,
    softmax_only: bool,
    target_columns: Tensor,
    target_grads: Tensor,
) -> None:
    width, softcap = tile.logits.shape[2], tile.transform.softcap
    for rows, index, logits in _chunks(tile):
        row = Coefficients(*coefficients[rows, :, None].unbind(1))
        shifted = _shifted(tile, logits, row.max_logit[:, 0])
        factor = row.softmax
        if not softmax_only:
            factor = row.kept + row.entropy * shifted
            factor = row.softmax + factor.masked_fill_(logits < row.threshold, 0)
        if softcap is not None:
            factor = factor * (1 - torch.tanh(logits / softcap).square())

        # A spare column takes the targets outside the tile: filtering them would be a host sync.
        gradient = logits.new_empty(len(rows), width + 1)
        torch.mul(shifted.exp_(), factor, out=gradient[:, :width])
        columns = target_columns[rows]
        columns = columns.masked_fill((columns < 0) | (columns > width), width)
        gradient.scatter_(1, columns, target_grads[rows])
        out[index] = gradient[:, :width].to(out.dtype)
    if tile.mask is not None:
        out.masked_fill_(~tile.mask.view(*out.shape[:2], 1), 0)


def accumulate_top(tile: Tile, first_id: int, keys: Tensor) -> None:
    k = keys.shape[1]
    ids = torch.arange(first_id, first_id + tile.logits.shape[2], device=keys.device)
    for rows, _, logits in _chunks(tile):
        candidates = torch.cat([keys[rows], _ordering.pack(logits, ids)], 1)
        keys[rows] = candidates.topk(k, sorted=False).values
        del candidates  # or it would sit beside the next chunk's


def accumulate_histogram(
    tile: Tile,
    max_logits: Tensor | None,
    lows: Tensor,
    highs: Tensor,
    bit_shift: int,
    negligible: float,
    bins: Tensor,
) -> None:
    for rows, _, logits in _chunks(tile):
        amounts = (logits >= lows[rows, None]) & (logits <= highs[rows, None])
        if max_logits is not None:
            amounts = _shifted(tile, logits, max_logits[rows]).exp_() * amounts * FIXED_POINT_ONE
            amounts.nan_to_num_(0, 0, 0)  # NaN has no integer
        bins[rows] = bins[rows].scatter_add_(1, _ordering.digit(logits, bit_shift), amounts.long())
