"""Sending a model's weights from rank 0 to rank 1, which drops each tensor. Times are the receiver's."""

import socket
import tempfile
from collections import deque
from typing import Any

import torch
import torch.distributed as dist

import rlcore

from .measure import MIB, Contender, Row, compare, device

HOST = "127.0.0.1"
DENSE = {  # Qwen3-0.6B with half of its layers
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 14,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
SMALL_EXPERTS = {
    "model_type": "qwen3_moe",
    "vocab_size": 1024,
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "num_experts": 128,
    "num_hidden_layers": 8,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


def from_rank_0(value: Any) -> Any:
    return rlcore.broadcast_rollouts([value] if dist.get_rank() == 0 else None)[0]


def save_model(settings: dict[str, Any], folder: str) -> int:
    """Returns the bytes of its largest tensor."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        source = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=torch.bfloat16)
    source.to_empty(device="cpu").tie_weights()
    for parameter in source.parameters():
        parameter.data.fill_(0.5)
    source.save_pretrained(folder)
    return max(parameter.nbytes for parameter in source.parameters())


def load(settings: dict[str, Any]) -> list[Any]:
    """Each rank gets a model of its own, as if it were a job by itself."""
    with tempfile.TemporaryDirectory() as folder:
        if dist.get_rank() == 0:
            save_model(settings, folder)
        model = rlcore.load_pretrained(from_rank_0(folder), dtype=torch.bfloat16)
    groups = model[0].module.pg_collection
    groups.dp = groups.tp
    return model


def case(title: str, settings: dict[str, Any], group: Any, rounds: int) -> list[Row]:
    model, sending = load(settings), dist.get_rank() == 0
    sizes = [tensor.nbytes for _, tensor in rlcore.export_weights(model)]
    flat = torch.ones(sum(sizes), dtype=torch.uint8, device=device())

    def in_buckets() -> None:
        if sending:
            rlcore.send_weights(model, group, version=0)
        else:
            deque(rlcore.receive_weights(group), maxlen=0)

    def one_by_one() -> None:
        """As a trainer does with `export_weights` alone: a tensor's name, shape and dtype, and then its data."""
        weights = rlcore.export_weights(model) if sending else [(None, None)] * len(sizes)
        for name, tensor in weights:
            header = [(name, tensor.shape, tensor.dtype) if sending else None]
            dist.broadcast_object_list(header, 0)
            _, shape, dtype = header[0]
            dist.broadcast(tensor if sending else torch.empty(shape, dtype=dtype, device=device()), 0)

    def bare_one_by_one() -> None:
        for part in flat.split(sizes):
            dist.broadcast(part, 0)

    runs = {
        "rlcore": in_buckets,
        "one bare broadcast": lambda: dist.broadcast(flat, 0),
        "tensor by tensor": one_by_one,
        "a bare broadcast per tensor": bare_one_by_one,
    }
    title += f": {len(sizes):,} tensors, {sum(sizes) / MIB:.0f} MiB, the largest {max(sizes) / MIB:.1f} MiB"
    rows = compare(title, {name: Contender(run) for name, run in runs.items()}, rounds)
    for row, senders in zip(rows, from_rank_0(rows)):
        row["sender_extra_mib"], row["receiver_extra_mib"] = senders["extra_mib"], row.pop("extra_mib")
        del row["collectives"]  # it counts only groups in torch's registry
    return rows


def run(rounds: int = 11) -> list[Row]:
    with socket.create_server((HOST, 0)) as server:
        port = from_rank_0(server.getsockname()[1])
    with rlcore.weight_group(HOST, port, dist.get_rank(), 2) as group:
        return case("dense", DENSE, group, rounds) + case("small experts", SMALL_EXPERTS, group, rounds)


def memory() -> list[Row]:
    """For an allocator that returns what is freed. One that keeps it would add its own gaps to the peak."""
    return run(rounds=1)
