"""Fills a rank's parameters from a checkpoint, with transformers' rules for tied
weights and heads.
"""

from __future__ import annotations

import warnings

import torch

from ..._distributed import gather_objects, group_rank
from ..._megatron import ModelView
from .._family import Family
from ..weights import EMBEDDING, LM_HEAD, global_expert, local_pieces, transpose_stacks
from ._architecture import head_takes_bias, is_saved_as
from ._folder import ModelFolder

_NAMES_SHOWN = 6


def stays_tied(folder: ModelFolder, dtype: torch.dtype) -> bool:
    """For a config that ties the embeddings.

    As in transformers, two different tensors in the file overrule it.
    """
    if (
        EMBEDDING not in folder
        or LM_HEAD not in folder
        or folder.are_equal(EMBEDDING, LM_HEAD, dtype)
    ):
        return True
    warnings.warn(
        f"tie_word_embeddings is ignored: {folder.path} has an lm_head of its own", stacklevel=1
    )
    return False


def check_head(folder: ModelFolder, head: str, *, tied: bool) -> None:
    if head == "value":
        _check_promised_head(folder)
    if "score.weight" not in folder:
        return
    if head == "lm":
        if not tied and LM_HEAD not in folder:
            raise ValueError(f"{folder.path} is a classifier, with no {LM_HEAD}; pass head='value'")
        return
    if (labels := folder.shape("score.weight")[0]) != 1:
        raise ValueError(
            f"{folder.path} is a classifier with num_labels={labels}, but a value head has one"
        )
    if "score.bias" in folder and not head_takes_bias(folder.config):
        warnings.warn(
            f"rlcore uses the score.bias in {folder.path}, which transformers ignores", stacklevel=1
        )
    if folder.config.get("classifier_dropout"):
        warnings.warn("classifier_dropout is ignored: a value head has no dropout", stacklevel=1)


def _check_promised_head(folder: ModelFolder) -> None:
    """Only a folder that says nothing of a value head gets a new one."""
    promised = {name for name in folder.indexed if name in ("score.weight", "score.bias")}
    per_token = is_saved_as(folder.config, "ForTokenClassification")
    if per_token or is_saved_as(folder.config, "ForSequenceClassification"):
        promised.add("score.weight")
    if per_token and head_takes_bias(folder.config):
        promised.add("score.bias")
    if "score.bias" in folder:
        promised.add("score.weight")
    if missing := [name for name in sorted(promised, reverse=True) if name not in folder]:
        raise ValueError(
            f"{folder.path} was saved with a value head, but has no tensor {missing[0]!r}; "
            "to start a new head, load a causal language model with head='value'"
        )


def copy_weights(folder: ModelFolder, view: ModelView, *, tied: bool) -> None:
    for piece in transpose_stacks(local_pieces(view), folder.transposed):
        expert = global_expert(piece, view)
        name = piece.name.format(expert)
        if tied and name in (EMBEDDING, LM_HEAD):
            name = LM_HEAD if LM_HEAD in folder and EMBEDDING not in folder else EMBEDDING
        if name.startswith("score.") and name not in folder:
            continue
        shape = list(piece.whole_shape)
        index = [slice(0, size) for size in shape]
        index[piece.dim] = slice(*piece.span(group_rank(piece.group)))
        if (fused := piece.fused) is not None:
            index[0] = slice(fused.start + index[0].start, fused.start + index[0].stop)
            piece.fill(folder.read(fused.name, [fused.rows, *shape[1:]], index))
            continue
        stack = piece.stack
        if stack is None or not (stack.always or (name not in folder and stack.name in folder)):
            piece.fill(folder.read(name, shape, index))
            continue
        assert expert is not None
        offset = stack.part * shape[0]
        index[:1] = (
            slice(expert, expert + 1),
            slice(index[0].start + offset, index[0].stop + offset),
        )
        shape[:1] = max(folder.shape(stack.name)[0], expert + 1), stack.parts * shape[0]
        piece.fill(folder.read(stack.name, shape, index)[0])


def warn_of_unused_tensors(folder: ModelFolder, family: Family, view: ModelView) -> None:
    """transformers drops them too, but they may mean that the config is not the one the weights
    were trained under.
    """
    unread = set.intersection(*gather_objects(folder.unread(), [view.pp]))
    # An unread lm_head is tied, or was replaced by a value head. Old files hold RoPE's frequencies.
    unused = sorted(
        name for name in unread if name != LM_HEAD and not name.endswith("rotary_emb.inv_freq")
    )
    notes = {name: family.why_left_out(name) for name in unused}
    for note in dict.fromkeys(filter(None, notes.values())):
        warnings.warn(note, stacklevel=1)
    if unused := [name for name in unused if not notes[name]]:
        names = ", ".join(unused[:_NAMES_SHOWN]) + (", ..." if len(unused) > _NAMES_SHOWN else "")
        warnings.warn(
            f"the model has no place for these tensors in {folder.path}: {names}", stacklevel=1
        )
