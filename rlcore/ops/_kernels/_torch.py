"""The primitives as chunked tensor code, for any device."""

from collections.abc import Iterator

import torch
from torch import Tensor

from . import MASS_UNIT, Tile, _ordering

_CHUNK_ELEMENTS = 1 << 20
_CUDA_CHUNK_ELEMENTS = 1 << 24


def _chunks(tile: Tile) -> Iterator[tuple[Tensor, tuple[Tensor, Tensor], Tensor]]:
    """Yields flat row numbers, the same as an index into the tile, and those rows in float32."""
    outer, inner, columns = tile.logits.shape
    rows = torch.arange(outer * inner, device=tile.logits.device)
    if tile.live is not None and rows.is_cpu:  # elsewhere, finding the live rows would be a host sync
        rows = rows[tile.live]
    size = max(1, (_CHUNK_ELEMENTS if rows.is_cpu else _CUDA_CHUNK_ELEMENTS) // columns)
    size = min(size, tile.chunk_size or size)
    for start in range(0, len(rows), size):
        chunk = rows[start : start + size]
        index = (chunk // inner, chunk % inner)
        logits = tile.logits[index].float()
        yield chunk, index, logits if tile.live is None else logits.masked_fill_(~tile.live[chunk, None], 0)


def _gaps(tile: Tile, logits: Tensor, maxes: Tensor) -> Tensor:
    """z - z(max), kept finite so that a weight of 0 times its gap is 0."""
    scale, softcap = tile.transform.scale, tile.transform.softcap
    if softcap is None:
        gaps = logits - maxes.masked_fill(maxes.isneginf(), 0)[:, None]
    else:
        gaps, scale = torch.tanh(logits / softcap) - torch.tanh(maxes / softcap)[:, None], scale * softcap
    return gaps.mul_(scale).clamp_(min=-200)


def accumulate_stats(tile: Tile, floors: Tensor | None, entropy: bool, stats: Tensor) -> None:
    for rows, _, logits in _chunks(tile):
        old_max, mass, moment = stats[rows].unbind(1)
        new_max = torch.maximum(old_max, logits.amax(1))
        shift = (tile.transform(old_max) - tile.transform(new_max)).masked_fill(mass == 0, 0)
        mass, moment = mass * shift.exp(), (moment + shift * mass) * shift.exp()
        gaps = _gaps(tile, logits, new_max.float())
        weights = gaps.exp()
        if floors is not None:
            weights.masked_fill_(logits < floors[rows, None], 0)
        if entropy:
            moment += gaps.mul_(weights).sum(1)
        stats[rows] = torch.stack([new_max, mass + weights.sum(1), moment], 1)


def write_gradient(tile: Tile, out: Tensor, slopes: Tensor, plain: bool, columns: Tensor, values: Tensor) -> None:
    width = tile.logits.shape[2]
    for rows, index, logits in _chunks(tile):
        maxes, floor, slope, kept, kept_per_gap = slopes[rows, :, None].unbind(1)
        gaps = _gaps(tile, logits, maxes[:, 0])
        if not plain:
            slope = slope + (kept + kept_per_gap * gaps).masked_fill_(logits < floor, 0)
        if tile.transform.softcap is not None:
            slope = slope * (1 - torch.tanh(logits / tile.transform.softcap).square())
        gradient = logits.new_empty(len(rows), width + 1)  # the spare column takes picks from outside the tile
        torch.mul(gaps.exp_(), slope, out=gradient[:, :width])
        picks = columns[rows]
        gradient.scatter_(1, picks.masked_fill((picks < 0) | (picks > width), width), values[rows])
        out[index] = gradient[:, :width].to(out.dtype)
    if tile.live is not None:
        out.masked_fill_(~tile.live.view(*out.shape[:2], 1), 0)


def accumulate_top(tile: Tile, first_id: int, keys: Tensor) -> None:
    ids = torch.arange(first_id, first_id + tile.logits.shape[2], device=keys.device)
    for rows, _, logits in _chunks(tile):
        keys[rows] = torch.cat([keys[rows], _ordering.pack(logits, ids)], 1).topk(keys.shape[1], sorted=False).values


def accumulate_histogram(
    tile: Tile, maxes: Tensor | None, lows: Tensor, highs: Tensor, shift: int, negligible: float, bins: Tensor
) -> None:
    for rows, _, logits in _chunks(tile):
        weights = (logits >= lows[rows, None]) & (logits <= highs[rows, None])
        if maxes is not None:
            weights = (_gaps(tile, logits, maxes[rows]).exp_() * weights * MASS_UNIT).nan_to_num_(0, 0, 0)
        bins[rows] = bins[rows].scatter_add_(1, _ordering.digit(logits, shift), weights.long())
