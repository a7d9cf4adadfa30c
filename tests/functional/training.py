"""What the tests of megatron_forward_backward share."""

import contextlib

import pytest
import torch

import rlcore
from rlcore import LogprobsPostProcessor, LossPostProcessor, TopkLogitsPostProcessor, megatron_forward_backward
from tests import tiny as t

LENGTHS = [13, 5, 21, 2, 9, 1, 16]  # down to a row with nothing to score
BATCH = t.make_batch([13, 5, 21, 4, 9, 16])
EXAMPLE = rlcore.LossPostProcessor(t.example_loss, entropy=True)


def start(folder, layout=None, ddp=None, **settings):
    rlcore.init_distributed(**layout or {})
    model = rlcore.load_pretrained(folder, **settings)
    return rlcore.wrap_ddp(model, t.ddp_config(**ddp or {}))


def compare(model, batch, wanted, fused=True, split=None, sampling=None, **cutting):
    rows = t.own_rows(len(batch["input_ids"]), split)
    own = t.take(batch, rows)
    options = {"fused_head": fused, "sampling": sampling}

    def call(processor):
        return megatron_forward_backward(model, own, processor, **cutting)

    tokens = call(LogprobsPostProcessor(entropy=True, **options))
    tokens |= call(TopkLogitsPostProcessor(3, **options))
    t.assert_matches(tokens, t.take(wanted["tokens"], rows))
    t.zero_gradients(model)
    metrics = call(LossPostProcessor(t.example_loss, entropy=True, **options))
    t.assert_matches(metrics, wanted["metrics"])
    t.assert_matches(t.whole_gradients(model), wanted["gradients"])


def compare_gradient_norm(model, batch, wanted):
    """The norm that clipping uses counts each parameter once. This takes an optimizer step."""
    norm = torch.cat([x.flatten() for x in wanted["gradients"].values()]).norm()
    own = t.take(batch, t.own_rows(len(batch["input_ids"])))
    metrics = t.train_step(model, t.make_optimizer(model), own, micro_batch_size=4)
    assert float(metrics["grad_norm"]) == pytest.approx(float(norm), rel=1e-4)


@contextlib.contextmanager
def tokens_seen(model):
    """The tokens of each pass through this rank's first layer."""
    seen = []
    layer = next(module for module in model[0].modules() if hasattr(module, "linear_qkv"))
    with layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:2].numel())):
        yield seen


def count(model, batch, processor=EXAMPLE, max_tokens=1000, **options):
    with tokens_seen(model) as seen:
        megatron_forward_backward(model, batch, processor, max_tokens=max_tokens, **options)
    return seen


def load_alone(folder, **options):
    """A model whose ranks are this one only, so that each rank is a job of its own. All ranks call it."""
    from megatron.core.process_groups_config import ProcessGroupCollection

    (model,) = rlcore.load_pretrained(folder, **options)
    groups = model.pg_collection = ProcessGroupCollection.use_mpu_process_groups()
    groups.dp = groups.dp_cp = groups.expt_dp = groups.tp
    return model
