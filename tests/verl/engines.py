"""verl's workers on tiny models, batches for them, and the comparison of the plug-in with verl's own method."""

import contextlib
import functools
import logging
from unittest import mock

import torch
from torch.testing import assert_close

from benchmarks.verl_setup import jagged, models_from_rlcore, rollout_batch, training_worker, verls_own
from tests import tiny as t

BUDGET = 40  # the longest row has 36 tokens
SAVED = "rlcore/tokens_saved"
SIZES = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
    "etp": "expert_tensor_parallel_size",
}


def make_worker(folder, layout=None, *, adapt=None, by_bridge=False, **settings):
    settings |= {SIZES[kind]: size for kind, size in (layout or {}).items()}
    budgets = {"max_token_len_per_gpu": BUDGET, "infer_max_token_len_per_gpu": BUDGET}
    worker = training_worker(folder, **budgets, **settings)
    with contextlib.nullcontext() if by_bridge else models_from_rlcore(adapt):
        worker.reset()
    # verl sums this view of the batch's offsets in place, after a move to the device that copies nothing here.
    count = worker.engine._routed_num_tokens
    worker.engine._routed_num_tokens = lambda data: count(data).clone()
    return worker


def rollouts(seed=0, groups=4):
    """Groups of four samples, with a tool's answer within some, a row that verl pads with, and no advantage in two."""
    generator = torch.Generator().manual_seed(seed)

    def tokens(low, high):
        return torch.randint(t.VOCAB, (int(torch.randint(low, high, (), generator=generator)),), generator=generator)

    prompts = [prompt for prompt in (tokens(20, 28) for _ in range(groups)) for _ in range(4)]
    responses = [tokens(4, 10) for _ in prompts]
    masks = list(map(torch.ones_like, responses))
    masks[1][1:3] = masks[2][-2:] = masks[5][:] = 0

    def noise(mean=0.0, spread=1.0):
        return [mean + spread * torch.randn(len(row), generator=generator) for row in responses]

    advantages = [row * mask * (index < 8) for index, (row, mask) in enumerate(zip(noise(), masks))]
    fields = {"responses": responses, "response_mask": masks, "advantages": advantages}
    fields |= {"old_log_probs": noise(-4.8, 0.3), "ref_log_prob": noise(-4.8), "values": noise(), "returns": noise()}
    return prompts, fields | {"rollout_is_weights": noise(1.0, 0.1)}


def batch(*, padded=False, rows=None, seed=0, **options):
    """This replica's part. By default the samples of a prompt are dealt out, as verl's balancing does."""
    prompts, fields = rollouts(seed)
    own = t.own_rows(len(prompts)).tolist() if rows is None else rows
    options = {"use_dynamic_bsz": True, "max_token_len_per_gpu": BUDGET, "global_batch_size": len(prompts)} | options
    fields = {name: [value[row] for row in own] for name, value in fields.items()}
    return rollout_batch([prompts[row] for row in own], fields, padded=padded, **options)


def sft_batch(first_token=False):
    from verl.utils import tensordict_utils as tu

    data = batch()
    masks = [
        torch.cat([torch.full_like(prompt, first_token), mask])
        for prompt, mask in zip(data["prompts"].unbind(), data["response_mask"].unbind())
    ]
    options = {"temperature": 1.0, "use_dynamic_bsz": True, "max_token_len_per_gpu": BUDGET}
    return tu.get_tensordict({"input_ids": data["input_ids"], "loss_mask": jagged(masks)}, options)


def sft_loss():
    from verl.workers.utils.losses import sft_loss

    return functools.partial(sft_loss, config=None)


def value_loss(**settings):
    from verl.workers.config import CriticConfig
    from verl.workers.utils.losses import value_loss

    config = CriticConfig(strategy="megatron", rollout_n=1, ppo_micro_batch_size_per_gpu=1, **settings)
    return functools.partial(value_loss, config=config)


@contextlib.contextmanager
def fallbacks():
    """Yields a mock that counts the calls of verl's own method."""
    from verl.workers.engine.megatron import MegatronEngine

    method = MegatronEngine.forward_backward_batch
    with mock.patch.object(MegatronEngine, "forward_backward_batch", autospec=True, side_effect=method) as spy:
        yield spy


@contextlib.contextmanager
def logged():
    """Yields rlcore's messages."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("rlcore").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("rlcore").removeHandler(handler)


def run(engine, data, loss, forward_only=False):
    """Returns the output, and this rank's gradients."""
    torch.manual_seed(0)
    if forward_only:
        with engine.eval_mode():
            return engine.infer_batch(data.clone(), loss), {}
    with engine.train_mode():
        engine.optimizer_zero_grad()
        output = engine.forward_backward_batch(data.clone(), loss)
        named = [item for chunk in engine.module for item in chunk.named_parameters() if item[1].requires_grad]
        return output, {f"{index} {name}": x.main_grad.clone() for index, (name, x) in enumerate(named)}


def assert_same_gradients(actual, wanted, tolerance=1e-4):
    """Relative to the largest entry, since a mean over tokens makes them small."""
    largest = max(float(gradient.abs().max()) for gradient in wanted.values())
    assert largest > 0
    t.assert_matches(actual, wanted, tolerance * largest)


def assert_same_metrics(actual, wanted, tolerance=1e-4):
    assert actual.keys() - {SAVED} == wanted.keys()
    for name, value in wanted.items():
        assert type(actual[name]) is type(value), name
        assert getattr(actual[name], "aggregation", None) == getattr(value, "aggregation", None), name
        numbers = (torch.tensor(getattr(x, "values", x), dtype=torch.float64) for x in (actual[name], value))
        assert_close(*numbers, atol=tolerance, rtol=tolerance, msg=lambda text, name=name: f"{name}: {text}")


def compared_positions(data, name, forward_only):
    """For each row. A last logprob is about no token, and training computes what the loss reads."""
    lengths = data["input_ids"].offsets().diff().tolist()
    if forward_only:
        return [torch.arange(length) < length - (name == "log_probs") for length in lengths]
    masks = [mask.bool() for mask in data["loss_mask"].unbind()]
    if not data["loss_mask"].is_nested:
        counts = data["attention_mask"][:, -len(masks[0]) :].sum(1)
        masks = [mask[:count] for mask, count in zip(masks, counts)]
    return [torch.cat([mask.new_zeros(length - len(mask)), mask]).roll(-1) for length, mask in zip(lengths, masks)]


def compare(engine, data, loss, *, forward_only=False, falls_back=False, tolerance=1e-4):
    """Checks the plug-in against verl's own method, and returns its output."""
    with verls_own(engine):
        wanted, wanted_gradients = run(engine, data, loss, forward_only)
    with fallbacks() as spy, logged() as messages:
        actual, gradients = run(engine, data, loss, forward_only)
    assert spy.called == falls_back, messages
    assert actual.keys() == wanted.keys()
    if not forward_only:
        assert_same_gradients(gradients, wanted_gradients, tolerance)
    if wanted:
        assert_close(actual["loss"], wanted["loss"], atol=tolerance, rtol=tolerance)
        assert_same_metrics(actual["metrics"], wanted["metrics"], tolerance)
        assert actual["model_output"].keys() == wanted["model_output"].keys()
        for name, value in wanted["model_output"].items():
            rows = zip(actual["model_output"][name].unbind(), value.unbind(), strict=True)
            for (got, row), where in zip(rows, compared_positions(data, name, forward_only), strict=True):
                assert got.shape == row.shape
                assert_close(got[where], row[where], atol=tolerance, rtol=0, msg=lambda text, n=name: f"{n}: {text}")
    return actual
