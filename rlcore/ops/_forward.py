"""From tiles of logits to per-token results that every rank shares.

Each rank holds all rows and its own columns. Only a few numbers per row cross the group.
_kernels/__init__.py defines the words.
"""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ._exchange import NO_TARGET, gather_scans
from ._kernels import _ordering
from ._kernels._types import Outputs, Scan, Softmax, Tile, Truncation
from ._options import Options
from ._rest import Rest, RestSums
from ._tiles import LogitsTiles, Tokens, empty_stats
from ._truncation import candidates_needed, truncate


class Follower(Protocol):
    """Keeps running sums of its own over the same tiles. They cross the group with the scan."""

    def empty_stats(self) -> Tensor:
        """float64 [rows, n]."""

    def accumulate(self, rows: slice, tile: Tile, stats: Tensor) -> None:
        """`stats` has only the tile's rows."""


class Reading(NamedTuple):
    """What all ranks know once the logits have been read."""

    targets: Tensor  # [rows, K] global ids
    scan: Scan  # with every rank's stats, and sorted candidates
    truncation: Truncation | None
    rest: Rest | None
    followed: dict[Follower, Tensor]  # every rank's stats, as [ranks, rows, n]

    def finish(self, mask: Tensor | None, options: Options) -> tuple[Softmax, Outputs]:
        return options.kernels.finish_softmax(
            self.scan, self.targets, self.truncation, mask, options.transform
        )

    def rest_logprobs(
        self, softmax: Softmax, mask: Tensor | None, options: Options
    ) -> Tensor | None:
        if self.rest is None:
            return None
        logprobs = self.rest.logprobs(softmax, options.transform).float()
        return logprobs if mask is None else logprobs.masked_fill_(~mask, 0)


def read_logits(
    tiles: LogitsTiles,
    options: Options,
    targets: Tensor | None = None,
    k: int = 0,
    *,
    candidates: int = 0,
    marked: Tensor | None = None,
    follower: Follower | None = None,
) -> Reading:
    """For `targets` [rows, K], or else each row's `k` likeliest ids.

    It finds at least `candidates`, and the rest outside the targets that are `marked`.
    """
    tokens = tiles.tokens
    if targets is None:
        targets = torch.empty(tokens.num_rows, 0, dtype=torch.int64, device=tiles.device)
    if tokens.mask is not None:
        targets = targets.where(tokens.mask[:, None], NO_TARGET)

    # 1. Each rank reads its own columns once. It then holds their max and sums, the logits of the
    #    targets among them, and their best candidates for top-k.
    rest_sums = None if marked is None else RestSums(tiles, targets, marked, options)
    followed = {each: each.empty_stats() for each in (rest_sums, follower) if each is not None}
    candidates = max(k, candidates, candidates_needed(options))
    scan = _scan_shard(tiles, options, targets, candidates, followed)

    # 2. One all-gather. From here on, all ranks hold the same per-row numbers.
    if followed:
        parts = [scan.stats, *followed.values()]
        scan = gather_scans(scan._replace(stats=torch.cat(parts, 1)), targets, k, tokens, options)
        stats, *others = scan.stats.split([part.shape[1] for part in parts], 2)
        scan, followed = scan._replace(stats=stats.contiguous()), dict(zip(followed, others))
    else:
        scan = gather_scans(scan, targets, k, tokens, options)
    if k:
        target_logits, targets = _ordering.unpack(scan.top_keys[:, :k])
        scan = scan._replace(target_logits=target_logits)

    # 3. With top-k or top-p, find the thresholds, and the sums over what they keep.
    truncation = truncate(tiles, options, scan) if options.truncated else None
    rest = None
    if marked is not None and rest_sums is not None:
        rest = Rest.of(marked, followed[rest_sums], options.transform)
    return Reading(targets, scan, truncation, rest, followed)


def top_ids(softmax: Softmax, k: int, tokens: Tokens) -> Tensor:
    """[tokens, k], and 0 where masked. Like `Outputs`, it has memory of its own."""
    if not k:
        return softmax.targets.new_empty(tokens.total, 0)
    return tokens.scatter(softmax.targets * (1 if tokens.mask is None else tokens.mask[:, None]))


def _scan_shard(
    tiles: LogitsTiles,
    options: Options,
    targets: Tensor,
    candidates: int,
    followed: dict[Follower, Tensor],
) -> Scan:
    scan = Scan(
        stats=empty_stats(tiles),
        target_logits=torch.full(targets.shape, math.nan, dtype=torch.float32, device=tiles.device),
        top_keys=targets.new_full((len(targets), candidates), _ordering.NO_KEY),
        spilled=targets.new_zeros(len(targets)),
    )
    entropy = options.entropy and not options.truncated  # else it is over the kept logits
    for rows, tile in tiles:
        if not options.only_divergence:
            options.kernels.accumulate_scan(tile, targets[rows], entropy, scan.at(rows))
        for follower, stats in followed.items():
            follower.accumulate(rows, tile, stats[rows])
    return scan
