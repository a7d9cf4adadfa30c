"""Values and gradients against verl's own functions, in float64. `make test-slow` installs verl."""

import __future__

import ast
import collections
import math
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import rlcore
from rlcore import ClippedPolicyLoss, DPPOLoss, ReinforceLoss, SamplerCorrection, SAPOLoss, Scores, Totals

pytestmark = pytest.mark.slow


class ActorConfig(SimpleNamespace):
    """The settings, as verl's losses read them."""

    clip_ratio = None

    def get(self, name, default):
        return getattr(self, name, default)


def functions_of(path, **names):
    """Runs a file's functions and constants unchanged, without its imports, which need Ray, or its registries."""
    tree = ast.parse(path.read_text())
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    for function in functions:
        function.decorator_list = []
    assignments = [node for node in tree.body if isinstance(node, ast.Assign | ast.AnnAssign)]
    tree.body = [node for node in assignments if ast.unparse(node).split()[0].isupper()] + functions
    names |= {"torch": torch, "math": math, "defaultdict": collections.defaultdict}
    exec(compile(tree, path, "exec", __future__.annotations.compiler_flag), names)
    return SimpleNamespace(**names)


@pytest.fixture(scope="module")
def verl():
    assert "RLCORE_TEST_VERL" in os.environ, "run make test-slow, or set RLCORE_TEST_VERL to the folder that holds verl"
    root = Path(os.environ["RLCORE_TEST_VERL"], "verl")
    assert (root / "version/version").read_text().strip() == "0.9.1"
    names = {
        "verl_F": functions_of(root / "utils/torch_functional.py"),
        "ActorConfig": ActorConfig,
        "AlgoConfig": type("AlgoConfig", (), {}),  # only ever asserted not to be the config's class
    }
    return SimpleNamespace(
        algos=functions_of(root / "trainer/ppo/core_algos.py", **names),
        correction=functions_of(root / "trainer/ppo/rollout_corr_helper.py", **names),
    )


@pytest.fixture
def data():
    generator = torch.Generator().manual_seed(0)

    def noise(spread):
        return spread * torch.randn(12, 9, generator=generator, dtype=torch.float64)

    mask = (noise(1) < 0.6) & (torch.arange(12) != 5)[:, None]
    old = -0.3 - noise(1).abs()
    new = (old + noise(0.6)).clamp(max=-0.01).requires_grad_()
    batch = {
        "old_logprobs": old,
        "sampler_logprobs": old + noise(0.4),
        "reference_logprobs": old + noise(1.5),
        "advantages": noise(1),
    }
    return SimpleNamespace(mask=mask, new=new, batch=batch, totals=Totals(int(mask.sum()), 11), noise=noise)


def assert_agree(data, loss, theirs):
    ours, _ = loss(Scores(data.mask, data.new), data.batch, data.totals)
    assert_close(ours, theirs)
    assert_close(torch.autograd.grad(ours, data.new), torch.autograd.grad(theirs, data.new))


CLIP, VERL_CLIP = {"clip_low": 0.2, "clip_high": 0.28}, {"clip_ratio_low": 0.2, "clip_ratio_high": 0.28}
# verl's name: our class, our options and verl's
SURROGATES = {
    "vanilla": (ClippedPolicyLoss, CLIP | {"dual_clip": 1.5}, VERL_CLIP | {"clip_ratio_c": 1.5}),
    "gspo": (ClippedPolicyLoss, CLIP | {"ratio": "sequence"}, VERL_CLIP),
    "cispo": (ClippedPolicyLoss, CLIP | {"cispo": True}, VERL_CLIP),
    "sapo": (SAPOLoss, {"tau_positive": 0.8, "tau_negative": 1.5}, {"tau_pos": 0.8, "tau_neg": 1.5}),
    "dppo_tv": (DPPOLoss, {"tv_low": 0.2, "tv_high": 0.28, "ratio_cap": 1.5}, VERL_CLIP | {"clip_ratio_c": 1.5}),
    "reinforce": (ReinforceLoss, {}, {}),
}
AVERAGES = {
    "token-mean": {"average": "token"},
    "seq-mean-token-mean": {"average": "sequence"},
    "seq-mean-token-sum": {"fixed_length": 1},
    "seq-mean-token-sum-norm": {"fixed_length": 64},
}
# ours; verl's rollout_is and its threshold; verl's threshold for rollout_rs="seq_mean_k1"
CORRECTIONS = {
    "token": (SamplerCorrection(truncate=(0, 1.3)), "token", 1.3, None),
    "sequence": (SamplerCorrection(level="sequence", truncate=(0, 2)), "sequence", 2.0, None),
    "icepop": (SamplerCorrection(mask=(0.7, 1.3)), "token", "0.7_1.3", None),
    "sequence_icepop": (SamplerCorrection(level="sequence", mask=(0.5, 2)), "sequence", "0.5_2", None),
    # verl bounds the inverse ratio here.
    "geometric": (SamplerCorrection(truncate=(0, 1.3), mask_sequences=(1 / 1.2, 1 / 0.9)), "token", 1.3, "0.9_1.2"),
}


def verls_loss(verl, data, name, mode, weights=None, mask=None):
    counts = {"batch_num_tokens": data.totals.tokens, "global_batch_size": data.totals.sequences}
    config = ActorConfig(**SURROGATES[name][2], global_batch_info=counts | {"loss_scale_factor": 64})
    mask = data.mask.double() if mask is None else mask
    arguments = data.batch["old_logprobs"], data.new, data.batch["advantages"], mask, mode, config, weights
    return getattr(verl.algos, f"compute_policy_loss_{name}")(*arguments)[0]


@pytest.mark.parametrize(
    ("name", "mode"),
    # verl's SAPO knows one average.
    [(name, mode) for name in SURROGATES for mode in AVERAGES if name != "sapo" or mode == "seq-mean-token-mean"],
)
def test_a_policy_loss(verl, data, name, mode):
    kind, options, _ = SURROGATES[name]
    assert_agree(data, kind(**options, **AVERAGES[mode]), verls_loss(verl, data, name, mode))


@pytest.mark.parametrize("correction", CORRECTIONS)
@pytest.mark.parametrize("name", SURROGATES)
def test_a_corrected_policy_loss(verl, data, name, correction):
    kind, options, _ = SURROGATES[name]
    ours, level, threshold, sequence_threshold = CORRECTIONS[correction]
    old = data.new.detach() if name == "reinforce" else data.batch["old_logprobs"]
    log_ratio, mask = old - data.batch["sampler_logprobs"], data.mask.double()
    weights, _ = verl.correction.compute_rollout_correction_weights(log_ratio, mask, level, threshold)
    if sequence_threshold:
        mask, _ = verl.correction.compute_rollout_rejection_mask(log_ratio, mask, "seq_mean_k1", sequence_threshold)
        assert 0 < mask.sum() < data.mask.sum()
    theirs = verls_loss(verl, data, name, "token-mean", weights, mask)
    assert_agree(data, kind(**options, correction=ours), theirs)


def test_the_share_out_of_range(verl, data):
    log_ratio = data.batch["old_logprobs"] - data.batch["sampler_logprobs"]
    _, theirs = verl.correction.compute_rollout_correction_weights(log_ratio, data.mask.double(), "token", "0.7_1.3")
    loss = ClippedPolicyLoss(correction=SamplerCorrection(mask=(0.7, 1.3)))
    _, ours = loss(Scores(data.mask, data.new), data.batch, data.totals)
    assert 0 < ours["sampler_out_of_range"].item() == pytest.approx(theirs["rollout_is_oob_ratio"])


@pytest.mark.filterwarnings("ignore:the gradient of a k1 penalty")
@pytest.mark.parametrize("name", ["k1", "k2", "k3", "k1+", "k3+"])
def test_a_kl_penalty(verl, data, name):
    data.batch["advantages"] = torch.zeros(12)
    if name == "k3+":  # verl keeps the gradient of a clamped term, so stay below its clamp
        data.batch["reference_logprobs"] = data.new.detach() + data.noise(0.5)
    terms = verl.algos.kl_penalty(data.new, data.batch["reference_logprobs"], name)
    assert name != "k3" or (terms[data.mask] == 10).any()
    options = {"kl_estimator": name[:2], "unbiased_kl": "+" in name, "kl_clamp": 10 if "k3" in name else None}
    loss = ClippedPolicyLoss(on_policy=True, kl_coef=1, **options)
    assert_agree(data, loss, verl.algos.agg_loss(terms, data.mask.double(), "token-mean"))


def test_the_value_loss(verl, data):
    batch = {"returns": data.batch["advantages"], "old_values": data.batch["old_logprobs"]}
    ours, _ = rlcore.ClippedValueLoss(0.3)(Scores(data.mask, values=data.new), batch, data.totals)
    theirs, _ = verl.algos.compute_value_loss(data.new, *batch.values(), data.mask.double(), 0.3)
    assert_close((ours, torch.autograd.grad(ours, data.new)), (theirs, torch.autograd.grad(theirs, data.new)))


@pytest.mark.parametrize(
    ("name", "verls_options", "options"),
    [
        ("grpo", {}, {}),
        ("grpo", {"norm_adv_by_std_in_grpo": False}, {"normalize": False}),
        ("rloo", {}, {"normalize": False, "leave_one_out": True}),
    ],
)
def test_group_advantages(verl, data, name, verls_options, options):
    rewards, groups = data.noise(1)[:, :1], [row // 4 for row in range(12)]
    function = getattr(verl.algos, f"compute_{name}_outcome_advantage")
    theirs, _ = function(rewards, torch.ones_like(rewards), groups, **verls_options)
    assert_close(rlcore.group_advantages(rewards, 4, **options), theirs)


def test_gae_and_whitening(verl, data):
    rewards, values = data.noise(1), data.noise(1)
    theirs = verl.algos.compute_gae_advantage_return(rewards, values, data.mask.double(), 0.9, 0.7)
    advantages, returns = rlcore.gae(rewards, values, data.mask, gamma=0.9, lam=0.7)
    assert_close([rlcore.whiten(advantages, data.mask), returns], [x * data.mask for x in theirs])
