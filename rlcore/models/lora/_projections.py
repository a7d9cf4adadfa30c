"""Where Hugging Face's projections lie in Megatron's linear layers, which fuse q, k and v, and gate
and up.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..._distributed import group_size
from ..._megatron import ModelView
from ..._megatron.step import check_not_hybrid, is_self_attention

_COLUMN_PARALLEL = (
    "ColumnParallelLinear",
    "TEColumnParallelLinear",
    "TELayerNormColumnParallelLinear",
)
_ROW_PARALLEL = ("RowParallelLinear", "TERowParallelLinear")


@dataclass(frozen=True)
class FusedLinear:
    """Its weight on this rank is `blocks` equal blocks, and each block has `rows` rows of each
    projection in turn.
    """

    core: Any  # the chunk that has it
    parent: Any
    attribute: str
    prefix: str  # of its projections' Hugging Face names
    rows: dict[str, int]
    blocks: int = 1

    @property
    def layer(self) -> Any:
        return getattr(self.parent, self.attribute)

    @property
    def splits_input(self) -> bool:
        """Whether tensor parallelism cuts its input, as in a row-parallel layer, or else its
        output.
        """
        return self.attribute in ("linear_proj", "linear_fc2")

    def whole_shape(self, projection: str, tp: int) -> tuple[int, int]:
        rows, columns = self.blocks * self.rows[projection], self.layer.weight.shape[1]
        return (rows, columns * tp) if self.splits_input else (rows * tp, columns)

    def check(self) -> None:
        """A layer of another kind may be sharded in another way, or never be called."""
        names, kind = ", ".join(self.prefix + name for name in self.rows), type(self.layer).__name__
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
            yield from _linears_of_layer(core, layer, config, tp)


def _linears_of_layer(core: Any, layer: Any, config: Any, tp: int) -> Iterator[FusedLinear]:
    from megatron.core.transformer.mlp import MLP

    head, hidden = config.kv_channels, config.hidden_size
    attention, mlp = getattr(layer, "self_attention", None), getattr(layer, "mlp", None)
    if not (
        is_self_attention(attention) and hasattr(getattr(attention, "linear_qkv", None), "weight")
    ):
        raise ValueError(f"LoRA does not support the attention layer {type(attention).__name__}")
    prefix = f"model.layers.{layer.layer_number - 1}.self_attn."
    rows = {
        "q_proj": head * config.num_attention_heads // config.num_query_groups,
        "k_proj": head,
        "v_proj": head,
    }
    yield FusedLinear(
        core, attention, "linear_qkv", prefix, rows, blocks=config.num_query_groups // tp
    )
    yield FusedLinear(core, attention, "linear_proj", prefix, {"o_proj": hidden})

    if hasattr(mlp, "experts"):
        return
    if getattr(type(mlp), "forward", None) is not MLP.forward:
        raise ValueError(f"LoRA does not support the MLP layer {type(mlp).__name__}")
    prefix = f"model.layers.{layer.layer_number - 1}.mlp."
    names = ("gate_proj", "up_proj") if config.gated_linear_unit else ("up_proj",)
    yield FusedLinear(
        core, mlp, "linear_fc1", prefix, dict.fromkeys(names, config.ffn_hidden_size // tp)
    )
    yield FusedLinear(core, mlp, "linear_fc2", prefix, {"down_proj": hidden})
