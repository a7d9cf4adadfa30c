"""The runs whose checkpoints 0.2.0 stored, made with public names alone."""

import random
from typing import NamedTuple

import numpy
import torch
import torch.distributed as dist

import rlcore
from tests.released import samples
from tests.released.samples import MODELS, VOCAB, grid

LAYOUTS = {"ep2": {"ep": 2}, "tp2": {"tp": 2}}  # of two ranks
SAVED_STEP = 2
BATCH = {"input_ids": (torch.arange(32) * 5 % 13 % VOCAB).view(4, 8), "returns": grid(4, 8)}


def megatron_scheduler(optimizer):
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    rates = {"init_lr": 1e-3, "max_lr": 3e-2, "min_lr": 0.0, "lr_decay_style": "cosine"}
    decay = {"start_wd": 0.1, "end_wd": 0.2, "wd_incr_steps": 8, "wd_incr_style": "linear"}
    return OptimizerParamScheduler(optimizer, **rates, **decay, lr_warmup_steps=1, lr_decay_steps=8)


def torch_scheduler(optimizer):
    """It builds on each group's last rate, so that has to be restored too."""
    return torch.optim.lr_scheduler.ExponentialLR(optimizer.chained_optimizers[0].optimizer, 0.7)


class Recipe(NamedTuple):
    layout: str  # that saved it
    family: str = "qwen3_moe"
    scheduler: object = None  # without one, the run has no optimizer either
    alpha: float | None = None  # LoRA's
    half_critic: bool = False


RECIPES = {
    "moe": Recipe("ep2", scheduler=megatron_scheduler),
    "lora": Recipe("tp2", scheduler=torch_scheduler, alpha=3.0),
    # These have keys that the two above lack: master weights, a loss scale, a value head, and other layers.
    "half_critic": Recipe("tp2", scheduler=megatron_scheduler, alpha=3.0, half_critic=True),
    "deepseek_v3": Recipe("ep2", "deepseek_v3"),
    "gpt_oss": Recipe("ep2", "gpt_oss"),
    "glm4_moe": Recipe("ep2", "glm4_moe"),  # YaRN's factor is a setting of its own only with partial rotary
}
CONTINUED = ["moe", "lora"]  # float16 differs too much between processors


def replica():
    from megatron.core import parallel_state

    return parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()


def state_of(replica):
    return {"drawn": 7 + replica, "rewards": [0.5, replica]}


class Run:
    def __init__(self, recipe, models=MODELS):
        from megatron.core.distributed import DistributedDataParallelConfig

        self.recipe, self.optimizer, self.scheduler = recipe, None, None
        options = {"head": "value", "dtype": torch.float16} if recipe.half_critic else {}
        self.model = rlcore.load_pretrained(models / recipe.family, **options)
        if recipe.alpha:
            rlcore.add_lora(self.model, rank=2, alpha=recipe.alpha)
        if recipe.scheduler:
            ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=not recipe.alpha)
            self.model = rlcore.wrap_ddp(self.model, ddp)
            # With its usual epsilon, Adam would blow up the rounding errors of gradients near 0.
            self.optimizer = rlcore.make_optimizer(self.model, lr=3e-2, adam_eps=1e-3, initial_loss_scale=64.0)
            self.scheduler = recipe.scheduler(self.optimizer)

    def step(self):
        index, replicas = replica()
        batch = {name: field[index::replicas] for name, field in BATCH.items()}
        loss = rlcore.LossPostProcessor(rlcore.NLLLoss())
        if self.recipe.half_critic:
            loss = rlcore.ValueLossPostProcessor(rlcore.ClippedValueLoss(None))
        metrics = rlcore.megatron_forward_backward(self.model, batch, loss)
        metrics |= rlcore.optimizer_step(self.model, self.optimizer, self.scheduler)
        assert metrics["updated"]
        return [metrics["loss"], metrics["grad_norm"]]

    def go_on(self):
        """The numbers of two more steps."""
        return [*self.step(), *self.step(), *samples.logprobs(self.model)]

    def save(self, folder):
        state = state_of(replica()[0])
        rlcore.save_checkpoint(folder, SAVED_STEP, self.model, self.optimizer, scheduler=self.scheduler, state=state)

    def load(self, folder):
        return rlcore.load_checkpoint(folder, self.model, self.optimizer, scheduler=self.scheduler)


def random_draws():
    """Of each rank."""
    draws = [None] * dist.get_world_size()
    dist.all_gather_object(draws, [int(torch.randint(1000, ())), random.random(), numpy.random.random()])
    return draws
