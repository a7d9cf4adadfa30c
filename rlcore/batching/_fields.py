"""Checks of a batch's fields against the model and the loss.

Each waits for the device once per field.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from torch import Tensor

from .._checks import warn_once
from ._rows import Rows, as_integers, as_tensor, first_bad_value, refuse

# What other frameworks call the field that selects tokens for the loss.
_FOREIGN_MASKS = (
    "loss_mask",
    "loss_masks",
    "response_mask",
    "completion_mask",
    "action_mask",
    "assistant_masks",
    "labels",
)


def check_fields(rows: Rows, required: Collection[str]) -> None:
    """`required` holds names, or maps each to its allowed shapes: any of "B", "BS" and "BSK", as in
    "B|BS".
    """
    if not len(rows):
        return
    for name in required:
        if name not in rows.fields:
            raise ValueError(f"the batch has no field {name!r}, only {list(rows.fields)}")
        if isinstance(required, Mapping) and required[name]:
            value, shapes = as_tensor(rows.fields, name), required[name].split("|")
            if not any(
                value.ndim == len(shape) and (shape == "B" or rows.is_per_token(name))
                for shape in shapes
            ):
                sizes = f"B = {len(rows)} and S = {rows.width}"
                expected = " or ".join(f"[{', '.join(shape)}]" for shape in shapes)
                raise ValueError(
                    f"field {name!r} must be {expected} with {sizes}, not {list(value.shape)}"
                )


def check_ids(
    rows: Rows, vocab_size: int, candidates: str | None, candidate_vocab_size: int | None
) -> None:
    """Padding may hold any id, and so may candidates that are not scored."""
    ids = rows.fields["input_ids"]
    real = rows.columns_below(rows.lengths, ids.device)
    reason = f"outside the vocabulary of {vocab_size}"
    refuse("input_ids", ids, ((ids < 0) | (ids >= vocab_size)) & real, reason, rows.left_padding)
    if candidates is not None and len(rows):
        ids = as_integers(candidates, rows.fields[candidates])
        if not ids.shape[2]:
            raise ValueError(
                f"field {candidates!r} must have at least one candidate per token, but k is 0"
            )
        vocab_size = candidate_vocab_size or vocab_size
        reason = (
            f"outside the vocabulary of {vocab_size}; "
            "to train on a larger teacher's ids, use DistillationLoss(teacher_vocab_size=)"
        )
        scored = rows.mask.to(ids.device)[..., None]
        refuse(
            candidates, ids, ((ids < 0) | (ids >= vocab_size)) & scored, reason, rows.left_padding
        )


def check_kept_sets(rows: Rows, name: str, vocab_size: int) -> None:
    """The set of a token that is not scored may hold anything."""
    check_fields(rows, {name: "BSK"})
    if not len(rows):
        return
    ids = rows.fields[name]
    scored = rows.mask.to(ids.device)
    # The field is large, so only each set's extremes are widened and compared.
    lowest, highest = ids.amin(2).long(), ids.amax(2).long()
    reason = f"which is neither in the vocabulary of {vocab_size} nor the padding -1"
    extreme = highest.where(lowest >= -1, lowest)
    refuse(
        name,
        extreme,
        ((extreme < -1) | (extreme >= vocab_size)) & scored,
        reason,
        rows.left_padding,
    )
    reason = (
        "and no id: the kept set of a scored token is empty. "
        "Entry t is the set that token t was drawn from; "
    )
    reason += "mask the tokens that were not sampled with 'token_mask'"
    refuse(name, highest, (highest < 0) & scored, reason, rows.left_padding)
    has_own_token = (ids == rows.fields["input_ids"].to(ids)[..., None]).any(2)
    if (scored & ~has_own_token).any():
        warn_once(
            f"a scored token is not in its own kept set in {name!r}, so it scores -inf. "
            "Is the field shifted? Entry t is the set that token t was drawn from."
        )


def find_non_finite(rows: Rows, name: str) -> str | None:
    """Names the first NaN or infinity at a scored place.

    For logprobs and logits, -inf is an ordinary value.
    """
    value = rows.fields[name]
    if not isinstance(value, Tensor) or not value.is_floating_point():
        return None
    if value.element_size() == 1:  # few operations take FP8
        value = value.float()
    is_log = any(word in str(name).lower() for word in ("logp", "log_p", "logit"))
    if rows.is_per_token(name) and value.ndim == 3 and value.numel():
        # The field may be large, and a token's extremes show any NaN or infinity.
        highest = value.amax(2)
        lowest = highest if is_log else value.amin(2)
        value = highest.where(lowest.isfinite(), lowest)
    bad = value.isnan() | value.isposinf() if is_log else ~value.isfinite()
    scored = rows.mask.to(value.device)
    if not rows.is_per_token(name):
        scored = scored.any(1)
        if value.ndim > 1 and value.numel():  # names the row alone
            bad, first = bad.flatten(1).max(1)
            value = value.flatten(1).gather(1, first[:, None])[:, 0]
    scored = scored.view(*scored.shape, *[1] * (bad.ndim - scored.ndim))
    return first_bad_value(name, value, bad & scored, rows.left_padding)


def warn_of_foreign_masks(rows: Rows, declared: Collection[str]) -> None:
    """A loss of the user's may read such a field by itself, so this is no error."""
    if (
        getattr(rows.fields.get("attention_mask"), "ndim", 2) > 2
        and "attention_mask" not in declared
    ):
        warn_once(
            "'attention_mask' is ignored, since it is neither a tokenizer's [B, "
            "S] nor named in model_fields"
        )
    if "token_mask" in rows.fields or rows.per_sequence:
        return
    present = [name for name in _FOREIGN_MASKS if name in rows.fields and name not in declared]
    if names := [name for name in present if getattr(rows.fields[name], "ndim", 2) > 1]:
        warn_once(
            f"the batch has {' and '.join(map(repr, names))} but no 'token_mask', "
            "so every token is scored. Pass "
            "'token_mask' [B, S], or name the field in the loss's required_fields if the loss "
            "applies it."
        )


def check_positions(rows: Rows, *, model_reads_them: bool) -> None:
    """A row is one sequence.

    Positions that start again mean several, and attention would cross between them.
    """
    positions = rows.fields.get("position_ids")
    if not isinstance(positions, Tensor) or positions.shape != rows.mask.shape:
        return
    matter = rows.columns_below(rows.scored_lengths(), positions.device)
    matter[:, :1] = False
    steps = positions - positions.roll(1, 1)
    reason = (
        "where its positions start again; pass each sequence as its own row, "
        "and pack them with max_tokens"
    )
    refuse(
        "position_ids",
        positions,
        ((steps < 0) | (positions == 0)) & matter,
        reason,
        rows.left_padding,
    )
    if not model_reads_them and ((steps != 1) & matter).any():
        warn_once(
            "'position_ids' do not go up by one, but the model does not read them: "
            "it counts each row's tokens"
        )
