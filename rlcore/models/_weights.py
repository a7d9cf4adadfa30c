"""Fills a rank's parameters from a checkpoint, with transformers' rules for tied weights and heads."""

from __future__ import annotations

import warnings

import torch

from .._distributed import gather_objects, group_rank
from .._megatron import ModelView
from ._architecture import head_takes_bias
from ._checkpoint import EMBEDDING, LM_HEAD, Checkpoint
from ._naming import expert_name, local_pieces

_NAMES_SHOWN = 6


def stays_tied(checkpoint: Checkpoint, dtype: torch.dtype) -> bool:
    """For a config that ties the embeddings. As in transformers, two different tensors in the file overrule it."""
    if EMBEDDING not in checkpoint or LM_HEAD not in checkpoint or checkpoint.are_equal(EMBEDDING, LM_HEAD, dtype):
        return True
    warnings.warn(f"tie_word_embeddings is ignored: {checkpoint.folder} has an lm_head of its own", stacklevel=1)
    return False


def check_head(checkpoint: Checkpoint, head: str, *, tied: bool) -> None:
    if "score.weight" not in checkpoint:
        return
    if head == "lm":
        if not tied and LM_HEAD not in checkpoint:
            raise ValueError(f"{checkpoint.folder} is a classifier, with no {LM_HEAD}; pass head='value'")
        return
    if (labels := checkpoint.shape("score.weight")[0]) != 1:
        raise ValueError(f"{checkpoint.folder} is a classifier with num_labels={labels}, but a value head has one")
    if "score.bias" in checkpoint and not head_takes_bias(checkpoint.config):
        warnings.warn(f"rlcore uses the score.bias in {checkpoint.folder}, which transformers ignores", stacklevel=1)
    if checkpoint.config.get("classifier_dropout"):
        warnings.warn("classifier_dropout is ignored: a value head has no dropout", stacklevel=1)


def copy_weights(checkpoint: Checkpoint, view: ModelView, *, tied: bool) -> None:
    for piece in local_pieces(view):
        name = expert_name(piece, view)
        if tied and name in (EMBEDDING, LM_HEAD):
            name = LM_HEAD if LM_HEAD in checkpoint and EMBEDDING not in checkpoint else EMBEDDING
        if name.startswith("score.") and name not in checkpoint:
            continue
        size, whole = piece.shape[piece.dim], piece.whole_shape
        start = min(size * group_rank(piece.group), whole[piece.dim])
        stop = min(start + size, whole[piece.dim])
        stored = checkpoint.read(name, whole, piece.dim, start, stop)
        if stop - start < size:  # the vocabulary's padding
            piece.view.zero_()[: stop - start] = stored
        else:
            piece.view.copy_(stored.reshape(piece.view.shape))


def warn_of_unused_tensors(checkpoint: Checkpoint, view: ModelView) -> None:
    """transformers drops them too, but they may mean that the config is not the one the weights were trained under."""
    unread = set.intersection(*gather_objects(checkpoint.unread(), [view.pp]))
    # An unread lm_head is tied, or was replaced by a value head. Old files hold RoPE's frequencies.
    unused = sorted(name for name in unread if name != LM_HEAD and not name.endswith("rotary_emb.inv_freq"))
    if unused:
        names = ", ".join(unused[:_NAMES_SHOWN]) + (", ..." if len(unused) > _NAMES_SHOWN else "")
        warnings.warn(f"the model has no place for these tensors in {checkpoint.folder}: {names}", stacklevel=1)
