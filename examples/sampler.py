"""The inference side of disaggregated.py, which starts it. It uses transformers, and no Megatron."""

import json
import socket
import sys
from types import SimpleNamespace
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

import rlcore


def take_weights(model: Any, group: Any) -> int:
    """Returns their version."""
    parameters = dict(model.named_parameters())
    update = rlcore.receive_weights(group)
    shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
    if different := shapes.items() ^ update.shapes.items():
        update.close()
        raise ValueError(f"the trainer has another model: only one of the two has {min(different)}")
    for name, tensor in update:
        parameters[name].copy_(tensor)
    return update.version


def sample(model: Any, prompt: list[int], settings: Any) -> list[Any]:
    """Each rollout as its prompt, tokens and logprobs."""
    ids = torch.tensor([prompt] * settings.samples, device=model.device)
    output = model.generate(ids, attention_mask=torch.ones_like(ids))
    tokens = output.sequences[:, len(prompt) :]
    logprobs = torch.stack(output.scores, 1).log_softmax(2).gather(2, tokens[..., None])[..., 0]
    return [[prompt, *rollout] for rollout in zip(tokens.tolist(), logprobs.tolist())]


@torch.no_grad()
def main(descriptor: int, settings: Any) -> None:
    # Joining first lets the trainer notice at once if this process fails.
    group = rlcore.weight_group(settings.host, settings.port, 1, 2, device=settings.device)
    torch.manual_seed(settings.seed)
    model = AutoModelForCausalLM.from_pretrained(settings.model, dtype=settings.dtype).to(group.device)
    # The checkpoint's own defaults, such as a top-k, would make the distribution differ from the trainer's.
    model.generation_config = GenerationConfig(
        do_sample=True,
        temperature=settings.temperature,
        top_k=0,
        max_new_tokens=settings.max_new_tokens,
        output_scores=True,
        return_dict_in_generate=True,
    )
    with group, socket.socket(fileno=descriptor).makefile("rw") as connection:
        while request := connection.readline():
            version = take_weights(model, group)
            rollouts = [rollout for prompt in json.loads(request) for rollout in sample(model, prompt, settings)]
            print(json.dumps({"version": version, "rollouts": rollouts}), file=connection, flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), SimpleNamespace(**json.loads(sys.argv[2])))
