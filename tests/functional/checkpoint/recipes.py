"""A training run that can be saved and loaded, and the recipe that it follows."""

from dataclasses import dataclass, field

import torch

import rlcore
from rlcore._megatron import unwrap
from tests import tiny as t

BATCH = t.make_batch([13, 5, 21, 4, 9, 16])


def megatron_schedule(optimizer):
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    rates = {"init_lr": 1e-3, "max_lr": 1e-2, "min_lr": 0.0, "lr_decay_style": "cosine"}
    decay = {"start_wd": 0.1, "end_wd": 0.2, "wd_incr_steps": 8, "wd_incr_style": "linear"}
    options = {"lr_warmup_steps": 2, "lr_decay_steps": 8, "use_checkpoint_opt_param_scheduler": False}
    return OptimizerParamScheduler(optimizer, **rates, **decay, **options)


def torch_schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer.optimizer, 0.7)  # builds on the group's last rate


def offloading(fraction, **settings):
    """The optimizer's settings in verl's recipes for large models."""
    both = {"optimizer_cpu_offload": True, "use_precision_aware_optimizer": True}
    return both | {"optimizer_offload_fraction": fraction} | settings


@dataclass
class Recipe:
    family: str = "llama"
    load: dict = field(default_factory=dict)
    ddp: dict = field(default_factory=lambda: {"distributed": True})
    optimizer: dict = field(default_factory=dict)
    schedule: object = megatron_schedule
    trains: str = ""  # only the parameters with this in their name


class Run:
    def __init__(self, folder, recipe=None):
        recipe = recipe or Recipe()
        model = rlcore.load_pretrained(folder, **recipe.load)
        for name, parameter in (item for chunk in model for item in chunk.named_parameters()):
            parameter.requires_grad_(recipe.trains in name)
        self.model = rlcore.wrap_ddp(model, t.ddp_config(**recipe.ddp))
        settings = {"lr": 1e-2, "weight_decay": 0.1, "adam_eps": 1e-3} | recipe.optimizer
        self.optimizer = rlcore.make_optimizer(self.model, **settings)
        self.scheduler = recipe.schedule and recipe.schedule(self.optimizer)
        self.is_critic = recipe.load.get("head") == "value"

    def backward(self):
        batch, loss = t.take(BATCH, t.own_rows(6)), rlcore.LossPostProcessor(t.example_loss, entropy=True)
        if self.is_critic:
            returns = batch["advantages"].nan_to_num()
            batch |= {"returns": returns, "old_values": returns / 2}
            loss = rlcore.ValueLossPostProcessor(rlcore.ClippedValueLoss())
        return rlcore.megatron_forward_backward(self.model, batch, loss, max_tokens=48)

    def step(self):
        return {"loss": self.backward()["loss"]} | rlcore.optimizer_step(self.model, self.optimizer, self.scheduler)

    def save(self, folder, step, **options):
        rlcore.save_checkpoint(folder, step, self.model, self.optimizer, scheduler=self.scheduler, **options)

    def load(self, folder):
        return rlcore.load_checkpoint(folder, self.model, self.optimizer, scheduler=self.scheduler)

    def tensors(self):
        """This rank's weights and buffers."""
        states = [unwrap(chunk).state_dict() for chunk in self.model]
        items = [(f"{index}.{name}", x) for index, state in enumerate(states) for name, x in state.items()]
        return {name: x.clone() for name, x in items if isinstance(x, torch.Tensor)}
