"""Low-rank adapters beside Megatron's and Transformer Engine's linear layers."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._distributed import Group, group_rank, group_size
from ._projections import FusedLinear

# A key in checkpoints' manifests. Under other words, a stored value would no longer be compared.
ALPHA_KEY = "LoRA's alpha of {}"


class LoraSize(NamedTuple):
    rank: int
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class Factor(NamedTuple):
    """A projection's A [rank, in] or B [out, rank]. B comes in the projection's parts."""

    name: str  # as in PEFT, such as model.layers.0.mlp.up_proj.lora_A.weight
    parameter: nn.Parameter
    dim: int | None  # along which tensor parallelism cuts it


class Adapter(nn.Module):
    """Adds `scale * B @ A @ x` to some projections of one fused layer.

    As in PEFT, each has its own A and B.

    The factor on the side that tensor parallelism cuts is cut alike, and the other is whole on
    every rank. So only `A @ x`, which is narrow, is exchanged. The factors are this module's own
    parameters, since under `overlap_param_gather` DDP waits for just those of each module that is
    called.
    """

    def __init__(self, linear: FusedLinear, sizes: Mapping[str, LoraSize], group: Group) -> None:
        super().__init__()
        self.prefix, self.group, self.splits_input = linear.prefix, group, linear.splits_input
        self.rows, self.blocks, self.projections = linear.rows, linear.blocks, linear.projections
        self.sizes = {
            name: sizes[self.prefix + name]
            for name in self.projections
            if self.prefix + name in sizes
        }
        self.sequence_parallel = bool(linear.layer.sequence_parallel)
        self.enabled = True
        self.dropout = nn.Dropout(0.0)
        for name, size in self.sizes.items():
            _, columns = linear.whole_shape(name, group_size(group))
            # PEFT's distribution, drawn whole and seeded by name, so that neither layout nor
            # release matters.
            generator = torch.Generator().manual_seed(zlib.crc32((self.prefix + name).encode()))
            a = torch.empty(size.rank, columns, dtype=torch.float32, device="cpu")
            bound = 1 / math.sqrt(columns)
            self._add_factor(
                name, "A", a.uniform_(-bound, bound, generator=generator), linear.layer.weight
            )
            for part, rows in self._whole_rows(name).items():
                self._add_factor(part, "B", a.new_zeros(rows, size.rank), linear.layer.weight)

    def _whole_rows(self, name: str) -> dict[str, int]:
        """Of each part of a projection, on all ranks together."""
        blocks = self.blocks * (1 if self.splits_input else group_size(self.group))
        return {part: blocks * self.rows[part] for part in self.projections[name]}

    def _cut_dim(self, letter: str) -> int | None:
        return {"A": 1}.get(letter) if self.splits_input else {"B": 0}.get(letter)

    def _own_part(self, whole: Tensor, dim: int | None) -> Tensor:
        return (
            whole
            if dim is None
            else whole.chunk(group_size(self.group), dim)[group_rank(self.group)]
        )

    def _add_factor(self, name: str, letter: str, whole: Tensor, like: Tensor) -> None:
        dim = self._cut_dim(letter)
        own = self._own_part(whole, dim)
        parameter = nn.Parameter(like.new_empty(own.shape).copy_(own))
        vars(parameter).update(
            # The gradient norm counts a whole factor on one rank only.
            tensor_model_parallel=dim is not None,
            partition_dim=-1 if dim is None else dim,
            partition_stride=1,
            # Each rank saw a part of the tokens, so their gradients are summed.
            sequence_parallel=dim is None and self.sequence_parallel,
        )
        self.register_parameter(f"{name}_{letter}", parameter)

    def factors(self) -> list[Factor]:
        return [
            Factor(
                f"{self.prefix}{name}.lora_{letter}.weight",
                getattr(self, f"{owner}_{letter}"),
                self._cut_dim(letter),
            )
            for name in self.sizes
            for letter, owners in (("A", [name]), ("B", self.projections[name]))
            for owner in owners
        ]

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        """From whole factors under PEFT's names."""
        wholes = []
        for name in self.sizes:
            a, b = (tensors[f"{self.prefix}{name}.lora_{letter}.weight"] for letter in "AB")
            wholes += [a, *b.split(list(self._whole_rows(name).values()))]
        for (_, parameter, dim), whole in zip(self.factors(), wholes):
            parameter.detach().copy_(self._own_part(whole, dim))

    @property
    def checkpoint_settings(self) -> dict[str, float]:
        """What `load_checkpoint` compares besides the tensors' shapes."""
        return {
            ALPHA_KEY.format(self.prefix + name): size.alpha for name, size in self.sizes.items()
        }

    def delta(self, name: str, part: str) -> Tensor:
        """What it adds to this rank's share of a part of a projection's weight, in float32."""
        a, b = (getattr(self, own).detach().float() for own in (f"{name}_A", f"{part}_B"))
        return (b * self.sizes[name].scale) @ a

    def fused_factors(self) -> tuple[Tensor, Tensor]:
        """One A and one scaled B for the whole layer.

        Arranging B's rows is cheaper than arranging the outputs.
        """
        a = [getattr(self, f"{name}_A") for name in self.sizes]
        b = {
            part: getattr(self, f"{part}_B") * size.scale
            for name, size in self.sizes.items()
            for part in self.projections[name]
        }
        if len(self.rows) == 1:
            return a[0], next(iter(b.values()))
        total, before, padded = sum(map(len, a)), 0, []
        for name, parts in self.projections.items():
            rank = self.sizes[name].rank if name in self.sizes else 0
            for part in parts:
                own = b[part] if rank else a[0].new_zeros(self.blocks * self.rows[part], 0)
                own = nn.functional.pad(own, (before, total - before - rank))
                padded.append(own.view(self.blocks, -1, total))
            before += rank
        return torch.cat(a), torch.cat(padded, 1).flatten(0, 1)

    def forward(self, layer_input: Tensor, layer_output: Tensor) -> Tensor:
        a, b = self.fused_factors()
        narrow = self._exchange(self._narrow(layer_input, a))
        return torch.addmm(layer_output.flatten(0, -2), narrow.flatten(0, -2), b.T).view(
            layer_output.shape
        )

    def _narrow(self, layer_input: Tensor, a: Tensor) -> Tensor:
        """`A @ x`. As in PEFT, each projection drops other elements of x."""
        if not (self.dropout.training and self.dropout.p):
            return nn.functional.linear(layer_input, a)
        from megatron.core.tensor_parallel import random

        # Ranks that hold the same x must drop the same elements.
        is_sharded = self.splits_input or self.sequence_parallel
        stream = () if is_sharded else (random.get_data_parallel_rng_tracker_name(),)
        factors = a.split([size.rank for size in self.sizes.values()])
        with random.get_cuda_rng_tracker().fork(*stream):
            parts = [nn.functional.linear(self.dropout(layer_input), own) for own in factors]
        return torch.cat(parts, -1)

    def _exchange(self, narrow: Tensor) -> Tensor:
        """Does to `A @ x` what a row-parallel layer does to its output, or a column-parallel one to
        its input.
        """
        if group_size(self.group) == 1:
            return narrow
        from megatron.core import tensor_parallel as tp

        if self.splits_input and self.sequence_parallel:
            return tp.reduce_scatter_to_sequence_parallel_region(narrow, group=self.group)
        if self.splits_input:
            return tp.reduce_from_tensor_model_parallel_region(narrow, group=self.group)
        if self.sequence_parallel:
            return tp.gather_from_sequence_parallel_region(narrow, group=self.group)
        return tp.copy_to_tensor_model_parallel_region(narrow, group=self.group)

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> dict[str, Any]:
        """Megatron would stack all layers' tensors, but layers may differ in their adapters, so
        each has a key.
        """
        from megatron.core.transformer import utils

        state = self.state_dict(keep_vars=True)
        dims = {name: dim for name in state if (dim := self._cut_dim(name[-1])) is not None}
        groups = {
            "tp_group": self.group,
            "dp_cp_group": utils.ensure_metadata_has_dp_cp_group(metadata)["dp_cp_group"],
        }
        sharded = utils.make_sharded_tensors_for_checkpoint(state, prefix, dims, **groups)
        for name in state:
            owner, _, letter = name.rpartition("_")
            sharded[prefix + name].key = f"{prefix}{self.prefix}{owner}.lora_{letter}.weight"
        return sharded
