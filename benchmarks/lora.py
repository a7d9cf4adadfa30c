"""A whole step with LoRA beside full training, the optimizer included."""

from typing import Any

import torch
from torch import Tensor

import rlcore
from rlcore._megatron import ModelView
from rlcore._megatron.step import torch_optimizers

from .measure import MIB, Contender, Row, compare
from .step import LOSS, MAX_TOKENS, OWN, PROMPT, SAMPLES, dtype, make_batch
from .training import make_trainable, train_step
from .truncation import MODEL

RANK = 16


def held_mib(model: list[Any], optimizer: Any) -> dict[str, float]:
    """What stays between steps. Memory that tensors share counts once, under the first heading."""
    parameters = list(model[0].parameters())
    optimizers = list(torch_optimizers(optimizer))
    masters = [x for inner in optimizers for group in inner.param_groups for x in group["params"]]
    moments = [x for inner in optimizers for state in inner.state.values() for x in state.values()]
    seen: set[int] = set()

    def mib(tensors: list[Any]) -> float:
        storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in tensors if isinstance(x, Tensor)}
        new = sum(storage.nbytes() for address, storage in storages.items() if address not in seen)
        seen.update(storages)
        return new / MIB

    return {
        "weights_mib": mib(parameters),
        "gradients_mib": mib([getattr(x, "main_grad", None) for x in parameters]),
        "optimizer_mib": mib(masters + moments),
    }


def run(source: str = MODEL) -> list[Row]:
    torch.manual_seed(0)
    adapted, full = (rlcore.load_pretrained(source, dtype=dtype()) for _ in range(2))
    rlcore.add_lora(adapted, rank=RANK, alpha=2 * RANK)
    trainers = {"full training": make_trainable(full), f"LoRA, rank {RANK}": make_trainable(adapted)}
    ids = torch.randint(ModelView(full).vocab_size, (PROMPT + SAMPLES * OWN,))
    prompt, *own = ids.split([PROMPT] + [OWN] * SAMPLES)
    batch = make_batch([torch.cat([prompt, tokens]) for tokens in own], OWN)

    def step(model: list[Any], optimizer: Any) -> Contender:
        return Contender(lambda: train_step(model, optimizer, batch, LOSS, max_tokens=MAX_TOKENS, share_prefixes=True))

    case = f"{SAMPLES} samples of a {PROMPT}-token prompt, {OWN} own tokens each, with Adam's step"
    rows = compare(case, {name: step(*trainer) for name, trainer in trainers.items()}, 4)
    return [row | held_mib(*trainer) for row, trainer in zip(rows, trainers.values())]
