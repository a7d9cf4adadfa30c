"""The precision-aware FusedAdam, and `optimizer_cpu_offload` with FusedAdam for the part on the device."""

import pytest
import torch

import rlcore
from rlcore._megatron.state import Shard
from rlcore._megatron.state._stores import _remainders, _with_remainders
from rlcore.checkpoint._tensors import read_index
from tests import tiny as t
from tests.functional.checkpoint.recipes import offloading
from tests.gpu.cases import CASES, LOSS, cases, on_host, own_batch
from tests.ranks import same_error

AWARE = {"use_precision_aware_optimizer": True}
# These compute what the plain optimizer does.
EXACT = {
    "remainders": AWARE,
    "whole_masters": AWARE | {"store_param_remainders": False},
    "verl": offloading(0.5, overlap_cpu_optimizer_d2h_h2d=True),
}
ROUNDING = {
    "bf16_moments": AWARE | dict.fromkeys(("exp_avg_dtype", "exp_avg_sq_dtype"), torch.bfloat16),
    "fp16_state": AWARE | dict.fromkeys(("exp_avg_dtype", "exp_avg_sq_dtype", "main_params_dtype"), torch.float16),
}
KINDS = {"plain": {}} | EXACT | ROUNDING
ON_HOST = {"verl": EXACT["verl"], "all_on_host": offloading(1.0)}


def trainable(load, kind, **overrides):
    model = rlcore.wrap_ddp(load(**overrides), shard_optimizer=True)
    return model, rlcore.make_optimizer(model, lr=1e-2, **(KINDS | ON_HOST)[kind])


def step_on_noise(model, optimizer, seed):
    """Returns the weights. A GPU's backward pass is not deterministic, so its gradients could not be compared."""
    torch.manual_seed(seed)
    for parameter in model[0].parameters():
        parameter.main_grad.copy_(torch.randn(parameter.shape))
    assert rlcore.optimizer_step(model, optimizer)["updated"]
    return on_host(rlcore.export_weights(model))


def stored_state(folder, step, ranks=2):
    """The whole moments and master weights that the ranks have saved."""
    state = {}
    for key, blocks in read_index(folder / f"step-{step:06}", ranks).items():
        if key.startswith("optimizer."):
            state[key] = torch.empty(blocks.shape)
            blocks.fill(Shard(key, state[key], (0,) * len(blocks.shape), blocks.shape))
    return state


def assert_state_is_close(actual, wanted, tolerance):
    """Relative to each tensor's largest value. TP may pad the vocabulary further."""
    assert actual.keys() == wanted.keys() and len(wanted) > 3
    for key, values in wanted.items():
        assert (actual[key][: len(values)] - values).abs().max() <= tolerance * values.abs().max(), key


def train_and_resume(load, folder, kinds=KINDS):
    for kind in kinds:
        model, optimizer = trainable(load, kind)
        rlcore.save_checkpoint(folder / kind, 0, model, optimizer)
        first = [step_on_noise(model, optimizer, seed) for seed in range(2)]
        rlcore.save_checkpoint(folder / kind, 2, model, optimizer, keep=None)
        wanted = [step_on_noise(model, optimizer, seed) for seed in (2, 3)]

        resumed = trainable(load, kind)
        rlcore.load_checkpoint(folder / kind, *resumed)
        rlcore.offload_after_refit(*resumed)
        assert not any(sizes["device"] for sizes in rlcore.memory_report(*resumed).values())
        same_error(RuntimeError, "offloaded", resumed[1].step)
        rlcore.prepare_for_training(*resumed)
        for seed, weights in zip((2, 3), wanted):  # the second shows whether Adam goes on counting
            t.assert_matches(step_on_noise(*resumed, seed), weights, tolerance=0)

        rlcore.load_checkpoint(folder / kind / "step-000000", *resumed)
        for seed, weights in enumerate(first):
            t.assert_matches(step_on_noise(*resumed, seed), weights, tolerance=0)


def load_and_save_again(load, folder, moves):
    for saver, loader in moves:
        model, optimizer = trainable(load, loader)
        rlcore.load_checkpoint(folder / saver, model, optimizer)
        rlcore.save_checkpoint(folder / f"{saver}-{loader}", 2, model, optimizer)
        rlcore.optimizer_step(model, optimizer)  # on its momentum
        rlcore.save_checkpoint(folder / f"{saver}-{loader}", 3, model, optimizer, keep=None)


@pytest.mark.needs_te
def test_state_resumes_bit_for_bit_and_moves_between_optimizers_and_layouts(run, tmp_path):
    run(CASES["moe-ep2"], train_and_resume, tmp_path)
    saved = {kind: stored_state(tmp_path / kind, 2) for kind in KINDS}
    tolerances = dict.fromkeys(["plain", *EXACT], 2e-6) | {"bf16_moments": 2**-7, "fp16_state": 2**-9}
    for kind in KINDS:
        assert_state_is_close(saved[kind], saved["plain"], tolerances[kind])

    moves = [("plain", kind) for kind in KINDS] + [("remainders", "verl"), ("verl", "plain"), ("fp16_state", "plain")]
    run(CASES["moe-tp2-sp"], load_and_save_again, tmp_path, moves)
    stepped = stored_state(tmp_path / "plain-plain", 3)
    for saver, loader in moves:
        folder = tmp_path / f"{saver}-{loader}"
        # A remainder may lose one step of float32.
        loss = {"plain": 0, "whole_masters": 0, "verl": 0, "remainders": 2**-23, "bf16_moments": 2**-8}
        assert_state_is_close(stored_state(folder, 2), saved[saver], loss.get(loader, 2**-10))
        assert_state_is_close(stored_state(folder, 3), stepped, max(tolerances[saver], tolerances[loader]))


@cases("dense")
def test_state_on_the_host_resumes_bit_for_bit_and_equals_the_plain_one(run, case, tmp_path):
    """One GPU suffices, with or without Transformer Engine."""
    run(case, train_and_resume, tmp_path, ["plain", *ON_HOST])
    for kind in ON_HOST:
        assert_state_is_close(stored_state(tmp_path / kind, 2, 1), stored_state(tmp_path / "plain", 2, 1), 2e-6)


def train_and_load_weights(load):
    for kind in ("remainders", "fp16_state", "verl"):
        model, optimizer = trainable(load, kind)
        start = on_host(rlcore.export_weights(model))
        rlcore.megatron_forward_backward(model, own_batch(), LOSS, max_tokens=48)
        rlcore.optimizer_step(model, optimizer)
        assert not any(weight.cpu().equal(start[name]) for name, weight in rlcore.export_weights(model)), kind

        same_error(ValueError, "master weights; pass", lambda: rlcore.load_weights(model, start))  # noqa: B023
        rlcore.load_weights(model, start, optimizer=optimizer)
        for group in optimizer.param_groups:
            group["lr"] = 0.0  # so that a step only writes the masters back
        torch.testing.assert_close(step_on_noise(model, optimizer, 0), start, rtol=0, atol=0)


@cases("dense")
@pytest.mark.needs_te
def test_new_weights_reach_the_masters(run, case):
    run(case, train_and_load_weights)


def float32_weights_after_resuming(load, folder):
    weights = {}
    for kind in ("plain", "remainders", "verl"):
        model, optimizer = trainable(load, kind, dtype=torch.float32)
        step_on_noise(model, optimizer, 0)
        rlcore.save_checkpoint(folder / kind, 1, model, optimizer)
        resumed = trainable(load, kind, dtype=torch.float32)
        rlcore.load_checkpoint(folder / kind, *resumed)
        weights[kind] = step_on_noise(*resumed, 1)

    with pytest.warns(UserWarning, match="save_checkpoint will refuse this run: .*FP8 moments"):
        optimizer = rlcore.make_optimizer(model, lr=1.0, **AWARE, exp_avg_dtype=torch.uint8)
    same_error(ValueError, "FP8 moments", lambda: rlcore.save_checkpoint(folder / "fp8", 1, model, optimizer))
    return weights


@cases("dense")
@pytest.mark.needs_te
def test_float32_weights_train_and_fp8_moments_are_refused(run, case, tmp_path):
    (weights,) = run(case, float32_weights_after_resuming, tmp_path)
    for kind in ("remainders", "verl"):
        t.assert_matches(weights[kind], weights["plain"], tolerance=1e-6)


@pytest.mark.te
def test_a_remainder_keeps_every_master_but_a_tie_that_was_rounded_down():
    ties = torch.tensor([1 + 2**-8, -1 - 2**-8])
    masters = torch.cat([torch.tensor([0.0, -0.0, 1 + 3 * 2**-8, 2 - 2**-23, 1e-40]), torch.linspace(-3, 3, 1001)])
    for given, wanted in ((masters, masters), (ties, ties.nextafter(torch.zeros(2)))):
        assert _with_remainders(given.bfloat16(), _remainders(given, given.bfloat16())).equal(wanted)
