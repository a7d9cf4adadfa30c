"""An engine's settings, and the checks of what it is asked to generate.

All of them are local to a rank.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..._attention import PAGE
from ..._checks import check_choice, check_int, check_positive, check_type
from ..._megatron import ModelView
from ..._megatron.step import check_decodable, check_steerable, moe_layer_numbers
from ...ops import Sampling
from ...train import check_softcap
from .._plain import to_plain
from .._types import Rollout
from ._media import MediaTokens
from ._requests import Request, Rules

StopTokens = Iterable[int | str] | str


class Order(NamedTuple):
    """The checked arguments of `submit`."""

    prompts: list[list[int]]
    n: int
    rules: Rules
    metadata: list[Any]

    def outline(self) -> dict[str, Any]:
        """What the ranks of a replica must agree on."""
        return {"prompts": (self.prompts, self.n), "options": self.rules.state()}


@dataclass
class EngineSettings:
    """`MegatronGeneration` describes them."""

    view: ModelView = field(repr=False)
    sampling: Sampling | None
    max_new_tokens: int
    stop_token_ids: Any
    seed: int
    kv_cache: str
    greedy: bool
    max_batch: int
    cache_bytes: int | None
    reuse_prefixes: bool
    max_length: int | None
    record: Any
    softcap: float | None

    def __post_init__(self) -> None:
        check_type("sampling", self.sampling, Sampling, optional=True)
        check_choice("kv_cache", self.kv_cache, ("recompute", "keep", "offload"))
        for name, minimum in (("max_new_tokens", 1), ("seed", 0), ("max_batch", 1)):
            check_int(name, getattr(self, name), minimum)
            setattr(self, name, int(getattr(self, name)))
        check_int("cache_bytes", self.cache_bytes, optional=True)
        check_int("max_length", self.max_length, 2, optional=True)
        self.greedy, self.reuse_prefixes = bool(self.greedy), bool(self.reuse_prefixes)
        check_positive("softcap", self.softcap, optional=True)
        self.softcap = None if self.softcap is None else float(self.softcap)
        check_softcap(self.view, self.softcap)
        check_decodable(self.view)
        self.stop_token_ids = self._read_stop_ids(self.stop_token_ids)
        source = self.view.record.source
        self._media = MediaTokens(source.media_tokens if source else {})

        record = [self.record] if isinstance(self.record, str) else list(self.record or ())
        for name in record:
            check_choice("each entry of record", name, ("kept_ids", "routed_experts"))
        self.record = tuple(sorted(set(record)))
        self._check_sampling(self.sampling)
        if self.records_routes:
            check_steerable(self.view)

    def outline(self) -> dict[str, Any]:
        """What the ranks of a replica must agree on."""
        settings = {
            name: value for name, value in vars(self).items() if name not in ("view", "_media")
        }
        return {"settings": settings, "vocabulary sizes": self.view.vocab_size}

    @property
    def records_routes(self) -> bool:
        return "routed_experts" in self.record

    @property
    def route_shape(self) -> tuple[int, int]:
        return len(moe_layer_numbers(self.view)), self.view.config.moe_router_topk

    def final_length(self, prompt_length: int, rules: Rules) -> int:
        """The most tokens that a request can reach, its prompt included."""
        length = prompt_length + (rules.max_new_tokens or self.max_new_tokens)
        return min(length, self.max_length or length)

    def read_order(
        self,
        prompts: Iterable[Any],
        n: int,
        page_limit: int | None,
        *,
        sampling: Sampling | None,
        max_new_tokens: int | None,
        stop_token_ids: StopTokens | None,
        stop: Any,
        metadata: Any,
    ) -> Order:
        check_int("n", n)
        check_type("sampling", sampling, Sampling, optional=True)
        check_int("max_new_tokens", max_new_tokens, optional=True)
        if stop is not None and not callable(stop):
            raise TypeError(
                "stop must be a function from the generated ids to a bool, "
                f"not {type(stop).__name__}"
            )
        rules = Rules(
            sampling=sampling,
            max_new_tokens=None if max_new_tokens is None else int(max_new_tokens),
            stop_token_ids=None if stop_token_ids is None else self._read_stop_ids(stop_token_ids),
            stop=stop,
        )
        self._check_sampling(sampling or self.sampling)
        lists = [
            self._read_prompt(f"prompt {index}", ids, rules, page_limit)
            for index, ids in enumerate(prompts)
        ]
        for index, ids in enumerate(lists):
            self._media.check_prompt(f"prompt {index}", ids)
        return Order(lists, int(n), rules, _read_metadata(metadata, len(lists)))

    def hand_out(self, requests: list[Request]) -> list[Rollout]:
        """Finished requests, whose tokens may come back in a prompt."""
        for request in requests:
            self._media.note_drawn(request.prompt_ids, request.token_ids)
        route_shape = self.route_shape
        return [request.rollout(self.record, route_shape) for request in requests]

    def check_request(self, request: Request, page_limit: int | None) -> None:
        """For one from a state, which another engine or model may have saved."""
        name = f"request {request.request_id}"
        for routes in request.routes:
            experts = self.view.config.num_moe_experts or 0
            if (
                routes.shape[1:] != self.route_shape
                or len(routes) >= request.length
                or (routes >= experts).any()
            ):
                raise ValueError(f"the routed experts of {name} are not this model's")
        if not request.finish_reason:
            self._check_sampling(request.rules.sampling or self.sampling)
            self._read_prompt(name, request.prompt_ids, request.rules, page_limit)
            self._read_ids(name, request.token_ids)
            if self.max_length is not None and request.length >= self.max_length:
                raise ValueError(
                    f"{name} has {request.length} tokens already, "
                    f"and max_length is {self.max_length}"
                )

    def _check_sampling(self, sampling: Sampling | None) -> None:
        if "kept_ids" in self.record and (sampling is None or sampling.top_k is None):
            raise ValueError(
                "recording 'kept_ids' needs a Sampling with a top_k, "
                "or a set could be the whole vocabulary"
            )

    def _read_ids(self, name: str, ids: Any) -> list[int]:
        try:
            values = list(map(operator.index, ids.tolist() if hasattr(ids, "tolist") else ids))
        except TypeError:
            raise TypeError(f"{name} must be a list of token ids, not {ids!r:.60}") from None
        size = self.view.vocab_size
        if bad := [value for value in values if not 0 <= value < size]:
            raise ValueError(f"{name} has the id {bad[0]}, outside the vocabulary of {size}")
        return values

    def _read_stop_ids(self, given: Any) -> tuple[int, ...]:
        entries = [given] if isinstance(given, str) else given
        end_tokens: list[int] = []
        if isinstance(entries, list | tuple | set) and any(_is_eos(entry) for entry in entries):
            entries = [entry for entry in entries if not _is_eos(entry)]
            end_tokens = self.view.record.source.eos_token_ids if self.view.record.source else []
            if not end_tokens and not entries:
                source = "a model from load_pretrained whose checkpoint names an eos_token_id"
                raise ValueError(f"stop_token_ids='eos' needs {source}; pass the ids themselves")
        return tuple(sorted({*end_tokens, *self._read_ids("stop_token_ids", entries)}))

    def _read_prompt(
        self, name: str, prompt: Any, rules: Rules, page_limit: int | None
    ) -> list[int]:
        ids, core = self._read_ids(name, prompt), self.view.cores[0]
        if not ids:
            raise ValueError(f"{name} is empty")
        length = self.final_length(len(ids), rules)
        if length <= len(ids):
            raise ValueError(
                f"{name} has {len(ids)} tokens, "
                f"which leaves no room under max_length={self.max_length}"
            )
        if core.position_embedding_type == "learned_absolute" and length > core.max_sequence_length:
            raise ValueError(
                f"{name} and max_new_tokens exceed the model's {core.max_sequence_length} positions"
            )
        # The last token is never an input.
        if page_limit is not None and length - 1 > page_limit * PAGE:
            raise ValueError(
                f"{name} and max_new_tokens need a cache of {length - 1} tokens, "
                f"but cache_bytes={self.cache_bytes} holds {page_limit * PAGE}"
            )
        return ids


def _is_eos(entry: Any) -> bool:
    return isinstance(entry, str) and entry == "eos"


def _read_metadata(metadata: Any, count: int) -> list[Any]:
    if metadata is None:
        return [None] * count
    items = metadata.tolist() if hasattr(metadata, "tolist") else metadata
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Sequence):
        raise TypeError(
            f"metadata must be a list with one item per prompt, not {type(metadata).__name__}"
        )
    if len(items) != count:
        raise ValueError(f"metadata has {len(items)} items, for {count} prompts")
    return [to_plain(item, f"metadata[{index}]") for index, item in enumerate(items)]
