"""NeMo RL's logprob and broadcast functions, by their names and conventions.

docs/reference/migration.md lists the differences.

Only `top_k` and `top_p` of `sampling_params` apply, since callers have already divided by the
temperature. Backward sums gradients over the context-parallel group, since callers divide their
loss by its size.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._checks import is_dtensor
from .._distributed import (
    Group,
    gather_sequences,
    group_rank,
    group_size,
    megatron_group,
    zigzag_positions,
)
from ..ops import Sampling, VocabShard, token_logprobs, token_topk
from ..parallel import broadcast_object_across_pp

__all__ = [
    "_get_tokens_on_this_cp_rank",
    "allgather_cp_sharded_tensor",
    "broadcast_obj_from_pp_rank",
    "distributed_vocab_topk",
    "from_parallel_logits_to_logprobs",
    "from_parallel_logits_to_logprobs_packed_sequences",
    "get_distillation_topk_logprobs_from_logits",
    "get_next_token_logprobs_from_logits",
]


def get_next_token_logprobs_from_logits(
    input_ids: Tensor,
    next_token_logits: Tensor,
    seq_index: Tensor | None = None,
    vocab_parallel_rank: int | None = None,
    vocab_parallel_group: Group = None,
    context_parallel_group: Group = None,
    sampling_params: Any = None,
    chunk_size: int | None = None,
) -> Tensor:
    """`from_parallel_logits_to_logprobs`, [B, S - 1], for equally wide shards of the logits or for
    whole ones.

    `seq_index` is not read: it describes the layout of a DTensor, and those are refused.
    """
    _refuse_dtensors(input_ids=input_ids, next_token_logits=next_token_logits)
    start, end = _vocab_range(next_token_logits, vocab_parallel_rank, vocab_parallel_group)
    return from_parallel_logits_to_logprobs(
        next_token_logits,
        input_ids,
        start,
        end,
        vocab_parallel_group,
        cp_group=context_parallel_group,
        chunk_size=chunk_size,
        sampling_params=sampling_params,
    )


def get_distillation_topk_logprobs_from_logits(
    student_logits: Tensor,
    teacher_topk_logits: Tensor,
    teacher_topk_indices: Tensor,
    zero_outside_topk: bool,
    calculate_entropy: bool,
    vocab_parallel_rank: int | None = None,
    vocab_parallel_group: Group = None,
    context_parallel_group: Group = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The student's and the teacher's logprobs at the teacher's ids, [B, S - 1, k], and the
    student's sum of p log p.

    The student's logits are [B, S/cp, V/tp] and may be padded. The teacher's inputs are [B, S, k],
    and like the logits their entry t predicts token t + 1. The teacher's softmax is over its k ids,
    and so is the student's unless `zero_outside_topk`. The sum, [B, S - 1], is None unless both
    flags are set.
    """
    logits, ids, cp_group = student_logits, teacher_topk_indices, context_parallel_group
    _refuse_dtensors(
        student_logits=logits, teacher_topk_logits=teacher_topk_logits, teacher_topk_indices=ids
    )
    if ids.ndim != 3 or not ids.shape[2] or teacher_topk_logits.shape != ids.shape:
        shapes = f"{list(teacher_topk_logits.shape)} and {list(ids.shape)}"
        raise ValueError(
            f"the teacher's logits and indices must both be [B, S, k] with k > 0, not {shapes}"
        )
    length = ids.shape[1]
    positions = _padded_positions(logits, cp_group, "teacher_topk_indices", length)
    own = positions[group_rank(cp_group)]
    scores = token_logprobs(
        logits,
        ids.to(logits.device)[:, own.clamp(max=length - 1)],
        shard=_shard(
            logits,
            *_vocab_range(logits, vocab_parallel_rank, vocab_parallel_group),
            vocab_parallel_group,
        ),
        mask=(own < length - 1).expand(logits.shape[:2]),
        entropy=zero_outside_topk and calculate_entropy,
    )
    parts = [scores.logprobs] if scores.entropy is None else [scores.logprobs, scores.entropy]
    student, *entropy = (
        x[:, : length - 1] for x in gather_sequences(parts, positions, cp_group, sum_grads=True)
    )
    teacher = teacher_topk_logits[:, :-1].to(student).log_softmax(-1)
    return (
        student if zero_outside_topk else student.log_softmax(-1),
        teacher,
        -entropy[0] if entropy else None,
    )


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
    """Logits [B, S/cp, V/tp], which may be padded past the whole unshifted `target` [B, S], to
    logprobs [B, S - 1].
    """
    logits, length = vocab_parallel_logits, target.shape[1]
    positions = _padded_positions(logits, cp_group, "target", length)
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

    A pre-rolled target is already shifted and CP-sharded. A row is zero from its padded length
    minus one.
    """
    logits, size = vocab_parallel_logits, group_size(cp_group)
    cu_seqlens = np.array(cu_seqlens_padded.tolist())
    total, lengths = int(cu_seqlens[-1]), np.diff(cu_seqlens)
    expected = total // size if target_is_pre_rolled else total
    if logits.shape[1] * size < total or target.shape[-1] < expected:
        shapes = f"logits {list(logits.shape)} or target {list(target.shape)}"
        raise ValueError(f"cu_seqlens_padded ends at {total}, past {shapes}")
    layout = zigzag_positions(lengths, size)
    index = cu_seqlens[:-1, None] + np.arange(unpacked_seqlen - 1)
    wanted = index < cu_seqlens[1:, None] - 1
    positions, picks, kept, mask = (
        torch.as_tensor(array, device=logits.device)
        for array in (
            layout,
            index * wanted,
            wanted,
            np.isin(layout[group_rank(cp_group)], index[wanted]),
        )
    )
    targets = target.to(logits.device).reshape(1, -1)[:, :expected]
    if not target_is_pre_rolled:
        targets = targets[:, (positions[group_rank(cp_group)] + 1).clamp(max=total - 1)]
    shard = _shard(logits, vocab_start_index, vocab_end_index, group)
    logits = logits if logits.shape[1] * size == total else logits[:, : total // size]
    logprobs = _score(
        logits, targets, mask[None], shard, inference_only, chunk_size, sampling_params
    )
    return gather_sequences([logprobs], positions, cp_group, sum_grads=True)[0][
        0, picks
    ].masked_fill(~kept, 0)


def distributed_vocab_topk(
    vocab_parallel_logits: Tensor,
    k: int,
    tp_group: Group,
    *,
    vocab_start_index: int,
    vocab_end_index: int,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The float32 values and global ids of the top k logits, [..., k], with k clamped to the
    vocabulary.
    """
    logits = vocab_parallel_logits.detach()
    shard = _shard(logits, vocab_start_index, vocab_end_index, tp_group)
    top = token_topk(
        logits, min(k, logits.shape[-1] * group_size(tp_group)), shard=shard, chunk_size=chunk_size
    )
    return top.logits, top.indices


def broadcast_obj_from_pp_rank(obj: Any) -> Any:
    """The object of the one pipeline stage where it is not None. With one stage, `obj` itself."""
    return (
        obj
        if group_size(megatron_group("pipeline_model")) == 1
        else broadcast_object_across_pp(obj)
    )


def _get_tokens_on_this_cp_rank(
    input_ids: Tensor, cp_rank: int, cp_size: int, seq_dim: int = 1
) -> Tensor:
    """Chunks `cp_rank` and 2 x `cp_size` - 1 - `cp_rank` of the 2 x `cp_size` equal chunks along
    `seq_dim`.
    """
    if not 0 <= cp_rank < cp_size:
        raise ValueError(f"cp_rank must be at least 0 and below cp_size = {cp_size}, not {cp_rank}")
    if cp_size == 1:
        return input_ids
    own = zigzag_positions([input_ids.shape[seq_dim]], cp_size)[cp_rank]
    return input_ids.index_select(seq_dim, torch.as_tensor(own, device=input_ids.device))


def allgather_cp_sharded_tensor(tensor: Tensor, cp_group: Group, seq_dim: int = 1) -> Tensor:
    """The inverse of `_get_tokens_on_this_cp_rank`. Backward sums the gradient over the group."""
    size = group_size(cp_group)
    positions = torch.as_tensor(
        zigzag_positions([tensor.shape[seq_dim] * size], size), device=tensor.device
    )
    return gather_sequences(
        [tensor], positions, cp_group, dim=seq_dim % tensor.ndim, sum_grads=True
    )[0]


def _refuse_dtensors(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if is_dtensor(tensor):
            raise TypeError(
                f"{name} is a DTensor; pass a plain tensor, and the groups over which it is sharded"
            )


def _padded_positions(logits: Tensor, cp_group: Group, name: str, length: int) -> Tensor:
    """[cp, S/cp]: where each rank's logits lie in sequences that hold the `length` tokens of
    `name`, and padding.
    """
    padded = logits.shape[1] * group_size(cp_group)
    if padded < length:
        raise ValueError(f"the logits cover {padded} positions, but {name} has {length}")
    return torch.as_tensor(zigzag_positions([padded], group_size(cp_group)), device=logits.device)


def _vocab_range(logits: Tensor, rank: int | None, group: Group) -> tuple[int, int]:
    start = (group_rank(group) if rank is None else rank) * logits.shape[-1]
    return start, start + logits.shape[-1]


def _shard(logits: Tensor, start: int, end: int, group: Group) -> VocabShard:
    if end - start != logits.shape[-1]:
        raise ValueError(
            f"the vocabulary range {start} to {end} does not match logits of width "
            f"{logits.shape[-1]}"
        )
    return VocabShard(group, start=start)


def _score(
    logits: Tensor,
    targets: Tensor,
    mask: Tensor,
    shard: VocabShard,
    no_grad: bool,
    chunk_size: int | None,
    params: Any,
) -> Tensor:
    top_k, top_p = getattr(params, "top_k", None), getattr(params, "top_p", None)
    sampling = Sampling(
        top_k=top_k if top_k and top_k > 0 else None, top_p=1.0 if top_p is None else top_p
    )
    logits = logits.detach() if no_grad else logits
    return token_logprobs(
        logits, targets, shard=shard, mask=mask, sampling=sampling, chunk_size=chunk_size
    ).logprobs
