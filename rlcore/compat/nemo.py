"""NeMo RL's logprob and broadcast functions, by their names and conventions. docs/migration.md lists the differences.

In both logprob functions, only `top_k` and `top_p` of `sampling_params` apply, since callers have already divided by
the temperature; and backward sums gradients over `cp_group`, since callers divide their loss by its size.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._distributed import Group, gather_sequences, group_rank, group_size, megatron_group, zigzag_positions
from ..ops import Sampling, VocabShard, token_logprobs, token_topk
from ..parallel import broadcast_object_across_pp

__all__ = [
    "broadcast_obj_from_pp_rank",
    "distributed_vocab_topk",
    "from_parallel_logits_to_logprobs",
    "from_parallel_logits_to_logprobs_packed_sequences",
]


def from_parallel_logits_to_logprobs(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    vocab_start_index: int,
    vocab_end_index: int,
    tp_group: Group,
    inference_only: bool = False,
    cp_group: Group = None,
    chunk_size: int | None = None,
    sampling_params: Any = None,
) -> Tensor:
    """Logits [B, S/cp, V/tp], which may be padded past the whole unshifted `target` [B, S], to logprobs [B, S - 1]."""
    logits, length = vocab_parallel_logits, target.shape[1]
    padded = logits.shape[1] * group_size(cp_group)
    if padded < length:
        raise ValueError(f"the logits cover {padded} positions, but target has {length}")
    positions = torch.as_tensor(zigzag_positions([padded], group_size(cp_group)), device=logits.device)
    following = positions[group_rank(cp_group)] + 1
    targets = target.to(logits.device)[:, following.clamp(max=length - 1)]
    shard = _shard(logits, vocab_start_index, vocab_end_index, tp_group)
    mask = (following < length).expand_as(targets)
    logprobs = _score(logits, targets, mask, shard, inference_only, chunk_size, sampling_params)
    return gather_sequences([logprobs], positions, cp_group, sum_grads=True)[0][:, : length - 1]


def from_parallel_logits_to_logprobs_packed_sequences(
    vocab_parallel_logits: Tensor,
    target: Tensor,
    cu_seqlens_padded: Tensor,
    unpacked_seqlen: int,
    vocab_start_index: int,
    vocab_end_index: int,
    group: Group,
    inference_only: bool = False,
    cp_group: Group = None,
    chunk_size: int | None = None,
    sampling_params: Any = None,
    target_is_pre_rolled: bool = False,
) -> Tensor:
    """Logits [1, T/cp, V/tp] and `target` [1, T] to logprobs [sequences, unpacked_seqlen - 1].

    A pre-rolled target is already shifted and CP-sharded. A row is zero from its padded length minus one.
    """
    logits, size = vocab_parallel_logits, group_size(cp_group)
    edges = np.array(cu_seqlens_padded.tolist())
    total, lengths = int(edges[-1]), np.diff(edges)
    expected = total // size if target_is_pre_rolled else total
    if logits.shape[1] * size < total or target.shape[-1] < expected:
        shapes = f"logits {list(logits.shape)} or target {list(target.shape)}"
        raise ValueError(f"cu_seqlens_padded ends at {total}, past {shapes}")
    layout = zigzag_positions(lengths, size)
    index = edges[:-1, None] + np.arange(unpacked_seqlen - 1)
    wanted = index < edges[1:, None] - 1
    positions, picks, kept, mask = (
        torch.as_tensor(array, device=logits.device)
        for array in (layout, index * wanted, wanted, np.isin(layout[group_rank(cp_group)], index[wanted]))
    )
    targets = target.to(logits.device).reshape(1, -1)[:, :expected]
    if not target_is_pre_rolled:
        targets = targets[:, (positions[group_rank(cp_group)] + 1).clamp(max=total - 1)]
    shard = _shard(logits, vocab_start_index, vocab_end_index, group)
    logits = logits if logits.shape[1] * size == total else logits[:, : total // size]
    logprobs = _score(logits, targets, mask[None], shard, inference_only, chunk_size, sampling_params)
    return gather_sequences([logprobs], positions, cp_group, sum_grads=True)[0][0, picks].masked_fill(~kept, 0)


def distributed_vocab_topk(
    vocab_parallel_logits: Tensor,
    k: int,
    tp_group: Group,
    *,
    vocab_start_index: int,
    vocab_end_index: int,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The float32 values and global ids of the top k logits, [..., k], with k clamped to the vocabulary."""
    logits = vocab_parallel_logits.detach()
    shard = _shard(logits, vocab_start_index, vocab_end_index, tp_group)
    top = token_topk(logits, min(k, logits.shape[-1] * group_size(tp_group)), shard=shard, chunk_size=chunk_size)
    return top.logits, top.indices


def broadcast_obj_from_pp_rank(obj: Any) -> Any:
    """The object of the one pipeline stage where it is not None. With one stage, `obj` itself."""
    return obj if group_size(megatron_group("pipeline_model")) == 1 else broadcast_object_across_pp(obj)


def _shard(logits: Tensor, start: int, end: int, group: Group) -> VocabShard:
    if end - start != logits.shape[-1]:
        raise ValueError(f"the vocabulary range {start} to {end} does not match logits of width {logits.shape[-1]}")
    return VocabShard(group, start=start)


def _score(
    logits: Tensor, targets: Tensor, mask: Tensor, shard: VocabShard, no_grad: bool, chunk_size: int | None, params: Any
) -> Tensor:
    top_k, top_p = getattr(params, "top_k", None), getattr(params, "top_p", None)
    sampling = Sampling(top_k=top_k if top_k and top_k > 0 else None, top_p=1.0 if top_p is None else top_p)
    logits = logits.detach() if no_grad else logits
    return token_logprobs(logits, targets, shard=shard, mask=mask, sampling=sampling, chunk_size=chunk_size).logprobs
