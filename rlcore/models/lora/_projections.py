"""Where Hugging Face's projections lie in Megatron's linear layers, which fuse q, k and v, and gate
and up.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..._distributed import group_size
from ..._megatron import ModelView
from ..._megatron.step import check_not_hybrid, is_recurrent, is_self_attention
from ..weights import block_parts, family_of, qkv_rows

_COLUMN_PARALLEL = (
    "ColumnParallelLinear",
    "TEColumnParallelLinear",
    "TELayerNormColumnParallelLinear",
)
_ROW_PARALLEL = ("RowParallelLinear", "TERowParallelLinear")


@dataclass(frozen=True)
class FusedLinear:
    """Its weight on this rank is `blocks` equal blocks, and each block has `rows` rows of each
    part in turn.

    A part is a projection, unless `stored_in` names one that has it among others.
    """

    core: Any  # the chunk that has it
    parent: Any
    attribute: str
    prefix: str  # of its projections' Hugging Face names
    rows: dict[str, int]
    blocks: int = 1
    stored_in: Mapping[str, str] = field(default_factory=dict)

    @property
    def projections(self) -> dict[str, list[str]]:
        """Each with its parts, which it has one after another."""
        found: dict[str, list[str]] = {}
        for part in self.rows:
            found.setdefault(self.stored_in.get(part, part), []).append(part)
        return found

    @property
    def layer(self) -> Any:
        return getattr(self.parent, self.attribute)

    @property
    def splits_input(self) -> bool:
        """Whether tensor parallelism cuts its input, as in a row-parallel layer, or else its
        output.
        """
        return self.attribute in ("linear_proj", "out_proj", "linear_fc2")

    def whole_shape(self, projection: str, tp: int) -> tuple[int, int]:
        rows = self.blocks * sum(self.rows[part] for part in self.projections[projection])
        columns = self.layer.weight.shape[1]
        return (rows, columns * tp) if self.splits_input else (rows * tp, columns)

    def check(self) -> None:
        """A layer of another kind may be sharded in another way, or never be called."""
        names = ", ".join(self.prefix + name for name in self.projections)
        kind = type(self.layer).__name__
        if kind not in (_ROW_PARALLEL if self.splits_input else _COLUMN_PARALLEL):
            raise ValueError(f"{names} cannot take an adapter: the layer is a {kind}")
        if len(self.layer.weight) != self.blocks * sum(self.rows.values()):
            raise ValueError(
                f"{names} cannot take an adapter: the weight is not laid out as Llama's or Qwen's"
            )


def fused_linears(view: ModelView) -> Iterator[FusedLinear]:
    """Those of this rank's attention and dense MLP layers, in the order in which they run."""
    check_not_hybrid(view, "LoRA")
    config, tp = view.config, group_size(view.tp)
    if config.num_query_groups % tp:
        raise ValueError(
            f"LoRA needs tp to divide the model's {config.num_query_groups} key-value heads"
        )
    for core in view.cores:
        for layer in core.decoder.layers:
            attention = getattr(layer, "self_attention", None)
            of_attention = _delta_net_linears if is_recurrent(attention) else _attention_linears
            prefix = f"model.layers.{layer.layer_number - 1}."
            yield from of_attention(view, core, attention, prefix)
            yield from _mlp_linears(view, core, getattr(layer, "mlp", None), prefix)


def _fused_projection(view: ModelView, parameter: str, parts: Iterable[str]) -> dict[str, str]:
    """For `FusedLinear.stored_in`, if the family adapts all these parts as one."""
    family = family_of(view)
    if family is None or not family.adapts_fused or len(held := family.tensors[parameter]) > 1:
        return {}
    return dict.fromkeys(parts, _projection_of(held[0].name))


def _projection_of(tensor_name: str) -> str:
    return tensor_name.split(".")[-2]


def _attention_linears(
    view: ModelView, core: Any, attention: Any, prefix: str
) -> Iterator[FusedLinear]:
    if not (
        is_self_attention(attention) and hasattr(getattr(attention, "linear_qkv", None), "weight")
    ):
        raise ValueError(f"LoRA does not support the attention layer {type(attention).__name__}")
    config, prefix, rows = view.config, prefix + "self_attn.", qkv_rows(view)
    blocks = config.num_query_groups // group_size(view.tp)
    stored_in = _fused_projection(view, "self_attention.linear_qkv.weight", rows)
    yield FusedLinear(core, attention, "linear_qkv", prefix, rows, blocks, stored_in)
    yield FusedLinear(core, attention, "linear_proj", prefix, {"o_proj": config.hidden_size})


def _delta_net_linears(view: ModelView, core: Any, net: Any, prefix: str) -> Iterator[FusedLinear]:
    family, prefix = family_of(view), prefix + "linear_attn."
    assert family is not None
    parts = block_parts(view, family.tensors["self_attention.in_proj.weight"])
    rows = {_projection_of(part.name): part.rows for part in parts}
    stored_in = {_projection_of(part.name): _projection_of(part.stored_in) for part in parts}
    yield FusedLinear(core, net, "in_proj", prefix, rows, net.key_heads, stored_in)
    yield FusedLinear(core, net, "out_proj", prefix, {"out_proj": view.config.hidden_size})


def _mlp_linears(view: ModelView, core: Any, mlp: Any, prefix: str) -> Iterator[FusedLinear]:
    from megatron.core.transformer.mlp import MLP

    if hasattr(mlp, "experts"):
        return
    if getattr(type(mlp), "forward", None) is not MLP.forward:
        raise ValueError(f"LoRA does not support the MLP layer {type(mlp).__name__}")
    config, prefix = view.config, prefix + "mlp."
    names = ("gate_proj", "up_proj") if config.gated_linear_unit else ("up_proj",)
    rows = dict.fromkeys(names, config.ffn_hidden_size // group_size(view.tp))
    stored_in = _fused_projection(view, "mlp.linear_fc1.weight", rows)
    yield FusedLinear(core, mlp, "linear_fc1", prefix, rows, stored_in=stored_in)
    yield FusedLinear(core, mlp, "linear_fc2", prefix, {"down_proj": config.hidden_size})
