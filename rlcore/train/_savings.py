"""Decides how much work a call can leave out without changing its answer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .. import _megatron
from ..batching import Rows, Work
from ._traits import ProcessorTraits


class Savings(NamedTuple):
    """What one rank's part of the model allows."""

    runs: bool = False  # its attention can be told the runs of a pack
    trimming: bool = False  # tokens after a row's last scored one can be dropped
    sharing: bool = False


def allowed_savings(
    view: _megatron.ModelView,
    rows: Rows,
    traits: ProcessorTraits,
    model_fields: Sequence[str],
    *,
    share_prefixes: bool | None,
    packed: bool,
    training: bool,
) -> Savings:
    if share_prefixes is not None and not isinstance(share_prefixes, bool):
        raise TypeError(f"share_prefixes must be None, True or False, not {share_prefixes!r}")
    if not packed:
        if share_prefixes:
            raise ValueError("share_prefixes=True needs max_tokens, since only packs share prefixes")
        return Savings()

    # With True, the caller vouches for a forward of their own.
    needs_plain_packs = _why_fields_need_rows(rows, model_fields)
    if not share_prefixes:
        needs_plain_packs = needs_plain_packs or _megatron.why_code_is_unknown(view)
    no_runs = needs_plain_packs or _megatron.why_attention_takes_no_runs(view, take_over=bool(share_prefixes))
    no_trimming = needs_plain_packs or _megatron.why_tokens_interact(view, training=training)
    if not traits.share_prefixes:
        no_trimming = no_trimming or f"{traits.name} does not declare share_prefixes = True"
    no_sharing = no_runs or no_trimming or _megatron.why_tokens_are_random(view, training=training)
    if share_prefixes and no_sharing:
        raise ValueError(f"share_prefixes=True cannot be exact: {no_sharing}")
    return Savings(runs=not no_runs, trimming=not no_trimming, sharing=not no_sharing and share_prefixes is not False)


def _why_fields_need_rows(rows: Rows, model_fields: Sequence[str]) -> str | None:
    for name in model_fields:
        if len(rows) and not rows.is_per_token(name):
            return f"model_fields names {name!r}, which differs by row and not by token"
    return None


def choose_work(rows: Rows, replica: Iterable[Savings], traits: ProcessorTraits, model_fields: Sequence[str]) -> Work:
    """The least that all ranks of a replica allow."""
    allowed = Savings(*map(all, zip(*replica)))
    if allowed.sharing:
        return Work.shared(rows, model_fields, traits.target_fields)
    return Work.trimmed(rows) if allowed.trimming else Work.whole(rows)
