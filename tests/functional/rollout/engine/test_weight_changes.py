"""Whatever changes the weights, and in whatever order with the engine's calls, the sampler's logprobs are the
trainer's.
"""

import contextlib
import random

import pytest
import torch
import torch.distributed as dist

import rlcore
from tests import tiny as t
from tests.adapters import shared_folder
from tests.ranks import run_ranks

BATCH = t.make_batch([9, 7])
LOSS = rlcore.LossPostProcessor(t.example_loss, entropy=True)
PROMPTS = [list(range(1, 20)), list(range(1, 23)), [5, 6, 7]]  # two share a page
# name: ranks, layout, DDP, dtype, LoRA
SETUPS = {
    "plain": (1, {}, {}, torch.float32, False),
    "lora": (1, {}, {"distributed": True}, torch.float32, True),
    "dp2-overlap": (2, {}, {"distributed": True, "overlap": True}, torch.float32, False),
    "pp2-lora-on-one-stage": (2, {"pp": 2}, {}, torch.float32, True),
    "bfloat16": (1, {}, {}, torch.bfloat16, False),
    "dp2-pp2-overlap-lora": (4, {"pp": 2}, {"distributed": True, "overlap": True}, torch.float32, True),
}
SLOW = ("bfloat16", "dp2-pp2-overlap-lora")


class History:
    """Every rank makes the same random choices. Each token is compared with the trainer's right after its step."""

    def __init__(self, folder, scratch, ddp, dtype, lora):
        model = rlcore.load_pretrained(folder, dtype=dtype)
        if lora:
            rlcore.add_lora(model, rank=4, alpha=16, targets=["layers.2.self_attn.v_proj", "layers.3.mlp.up_proj"])
        self.model = rlcore.wrap_ddp(model, t.ddp_config(**ddp))
        self.optimizer = rlcore.make_optimizer(self.model, lr=0.05)
        self.reference = rlcore.load_pretrained(folder, dtype=dtype)
        self.scratch, self.lora, self.overlaps = scratch, lora, ddp.get("overlap")
        self.tolerance = 1e-3 if dtype == torch.float32 else 0.1
        self.stack, self.compared = contextlib.ExitStack(), 0
        self.backward()
        self.rlcores_step()
        rlcore.save_checkpoint(f"{scratch}/run", 0, self.model, self.optimizer)
        self.weights = dict(rlcore.export_weights(self.model))
        if lora:
            rlcore.save_adapter(self.model, f"{scratch}/adapter")

    def backward(self):
        self.stack.close()
        t.zero_gradients(self.model)
        rlcore.megatron_forward_backward(self.model, BATCH, LOSS)

    def rlcores_step(self):
        rlcore.optimizer_step(self.model, self.optimizer)

    def megatrons_step(self):
        self.optimizer.step()

    def load_checkpoint(self):
        rlcore.load_checkpoint(f"{self.scratch}/run", self.model, self.optimizer)

    def load(self):
        if self.lora:
            rlcore.load_adapter(self.model, f"{self.scratch}/adapter", optimizer=self.optimizer)
        else:
            rlcore.load_weights(self.model, self.weights, optimizer=self.optimizer)

    def edit(self):
        """One late row, which a look at each tensor's first bytes would miss."""
        for name, parameter in self.model[0].named_parameters():
            if name.endswith("word_embeddings.weight") and not self.overlaps and not self.lora:
                with torch.no_grad():
                    parameter[18] *= -1.5

    def switch_adapters(self):
        if self.lora and self.model[0].module.rlcore_record.adapters_off:
            self.stack.close()
        elif self.lora:
            self.stack.enter_context(rlcore.without_lora(self.model))

    def submit(self):
        self.engine.submit([self.rng.choice(PROMPTS)], self.rng.choice([1, 2]))

    def nap(self):
        self.engine.sleep()
        self.engine.wake()

    def generate(self):
        self.compare([(rollout, 0) for rollout in self.engine.generate([self.rng.choice(PROMPTS)])])

    def step(self):
        running = {request.request_id: request for request in self.engine._scheduler.paused_queue()}
        lengths = {id_: len(request.token_ids) for id_, request in running.items()}
        self.engine.step()
        exact = self.kv_cache == "recompute"  # otherwise a running request keeps the old weights' keys
        self.compare([(x, lengths[id_]) for id_, x in running.items() if exact or not lengths[id_]])

    def compare(self, requests):
        """From the given token of each request on."""
        rlcore.load_weights(self.reference, rlcore.export_weights(self.model))
        rows = [torch.tensor([*request.prompt_ids, *request.token_ids]) for request, _ in requests]
        ids = torch.nn.utils.rnn.pad_sequence([*rows, torch.zeros(2, dtype=torch.int64)], batch_first=True)
        scorer = rlcore.LogprobsPostProcessor()
        wanted = rlcore.megatron_forward_backward(self.reference, {"input_ids": ids}, scorer, micro_batch_size=64)
        for (request, first), row in zip(requests, wanted["logprobs"]):
            for place in range(first, len(request.token_ids)):
                gap = abs(float(request.logprobs[place]) - float(row[len(request.prompt_ids) + place]))
                assert gap < self.tolerance, (gap, self.done)
                self.compared += 1

    def play(self, actions, seed, **settings):
        self.rng, self.done, self.kv_cache = random.Random(seed), [settings], settings["kv_cache"]
        self.engine = rlcore.MegatronGeneration(self.model, max_new_tokens=6, **settings)
        for action in actions:
            self.done.append(action)
            getattr(self, action)()
        self.stack.close()


def play_histories(folder, layout, ddp, dtype, lora, histories):
    rlcore.init_distributed(**layout)
    with shared_folder() as scratch:
        history = History(folder, scratch, ddp, dtype, lora)
        for step in ("rlcores_step", "megatrons_step"):
            actions = ["submit", "step", "backward", "step", step, "step"]
            history.play(actions, 0, kv_cache="recompute", reuse_prefixes=False)
        history.play(
            ["submit"] * 3 + ["step", "edit"] + ["submit"] * 3 + ["step"], 0, kv_cache="keep", reuse_prefixes=True
        )

        changes = ["backward", "rlcores_step", "megatrons_step", "load_checkpoint", "load", "edit", "switch_adapters"]
        calls = ["submit", "submit", "step", "step", "step", "nap", "generate"]
        for seed in range(histories):
            rng = random.Random(seed)
            settings = {"kv_cache": ["recompute", "keep", "offload"][seed % 3], "reuse_prefixes": seed % 4 != 3}
            actions = [rng.choice(rng.choice([changes, calls, calls])) for _ in range(25)]
            history.play(["submit", "step", *actions], seed, **settings)
        dist.barrier()
    return history.compared


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW)) for x in SETUPS])
def test_random_histories(tiny, name):
    ranks, *setup = SETUPS[name]
    assert min(run_ranks(ranks, play_histories, tiny("qwen2"), *setup, 3)) > 20


@pytest.mark.slow
@pytest.mark.parametrize("name", ["plain", "lora", "dp2-overlap"])
def test_many_random_histories(tiny, name):
    ranks, *setup = SETUPS[name]
    assert min(run_ranks(ranks, play_histories, tiny("qwen2"), *setup, 24)) > 200
