"""The peak memory of `load_pretrained`, against this rank's parameters plus the checkpoint's largest tensor."""

import tempfile
from typing import Any

import torch
import torch.distributed as dist

import rlcore

from .measure import MIB, Contender, Row, compare
from .weight_sync import DENSE, from_rank_0, save_model

STACKED_EXPERTS = {  # gpt-oss, with a third of its width and a few of its layers
    "model_type": "gpt_oss",
    "vocab_size": 32_000,
    "hidden_size": 960,
    "intermediate_size": 960,
    "num_hidden_layers": 4,
    "num_local_experts": 32,
    "num_attention_heads": 16,
}


def case(title: str, settings: dict[str, Any]) -> list[Row]:
    with tempfile.TemporaryDirectory() as own:
        largest = from_rank_0(save_model(settings, own) if dist.get_rank() == 0 else None)
        folder = from_rank_0(own)
        held = sum(x.nbytes for x in rlcore.load_pretrained(folder, dtype=torch.bfloat16)[0].parameters())
        loading = Contender(lambda: rlcore.load_pretrained(folder, dtype=torch.bfloat16))
        (row,) = compare(f"{title}, TP{dist.get_world_size()}", {"rlcore": loading}, 3, warm=False)
        dist.barrier()
    sizes = {"parameters_mib": held / MIB, "largest_tensor_mib": largest / MIB}
    return [row | sizes | {"of_their_sum": row["extra_mib"] / sum(sizes.values())}]


def run() -> list[Row]:
    return case("dense", DENSE) + case("stacked experts", STACKED_EXPERTS)
