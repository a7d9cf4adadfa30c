"""Fills a rank's parameters from a checkpoint, with transformers' rules for tied weights and heads."""

from __future__ import annotations

import warnings

import torch

from .._distributed import gather_objects, group_rank
from .._megatron import ModelView
from ._architecture import head_takes_bias
from ._checkpoint import EMBEDDING, LM_HEAD, Checkpoint
from ._family import Family
from ._naming import global_expert, local_pieces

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
        expert = global_expert(piece, view)
        name = piece.name.format(expert)
        if tied and name in (EMBEDDING, LM_HEAD):
            name = LM_HEAD if LM_HEAD in checkpoint and EMBEDDING not in checkpoint else EMBEDDING
        if name.startswith("score.") and name not in checkpoint:
            continue
        shape = list(piece.whole_shape)
        index = [slice(0, size) for size in shape]
        index[piece.dim] = slice(*piece.span(group_rank(piece.group)))
        stack = piece.stack
        if stack is None or not (stack.always or (name not in checkpoint and stack.name in checkpoint)):
            piece.fill(checkpoint.read(name, shape, index))
            continue
        assert expert is not None
        offset = stack.part * shape[0]
        index[:1] = slice(expert, expert + 1), slice(index[0].start + offset, index[0].stop + offset)
        shape[:1] = max(checkpoint.shape(stack.name)[0], expert + 1), stack.parts * shape[0]
        piece.fill(checkpoint.read(stack.name, shape, index)[0])


def warn_of_unused_tensors(checkpoint: Checkpoint, family: Family, view: ModelView) -> None:
    """transformers drops them too, but they may mean that the config is not the one the weights were trained under."""
    unread = set.intersection(*gather_objects(checkpoint.unread(), [view.pp]))
    # An unread lm_head is tied, or was replaced by a value head. Old files hold RoPE's frequencies.
    unused = sorted(name for name in unread if name != LM_HEAD and not name.endswith("rotary_emb.inv_freq"))
    notes = {name: family.why_left_out(name) for name in unused}
    for note in dict.fromkeys(filter(None, notes.values())):
        warnings.warn(note, stacklevel=1)
    if unused := [name for name in unused if not notes[name]]:
        names = ", ".join(unused[:_NAMES_SHOWN]) + (", ..." if len(unused) > _NAMES_SHOWN else "")
        warnings.warn(f"the model has no place for these tensors in {checkpoint.folder}: {names}", stacklevel=1)
