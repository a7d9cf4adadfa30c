"""What a family only declares, on two TP ranks under sequence parallelism, and the configs of real checkpoints."""

import cProfile
import functools
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rlcore
from rlcore._megatron.step import can_defer_head
from rlcore.models.families import FAMILIES
from tests import folders as f
from tests import tiny as t
from tests.checks import Checks
from tests.functional.training import BATCH, compare
from tests.ranks import same_error

checks = Checks()
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.5,
    "attention_bias": True,
    "mlp_bias": True,
    "tie_word_embeddings": True,
}


def start(folders, scratch):
    rlcore.init_distributed(tp=2)

    def copy(name, fields=None, without=()):
        """For this rank alone."""
        folder = f.edited_copy(folders[name], Path(tempfile.mkdtemp(dir=scratch), "model"))
        kept = {key: value for key, value in f.read_config(folder).items() if key not in without}
        (folder / "config.json").write_text(json.dumps(kept | (fields or {})))
        return folder

    load = functools.partial(rlcore.load_pretrained, sequence_parallel=True)
    return SimpleNamespace(folders=folders, scratch=scratch, copy=copy, load=load)


def assert_samples_as_transformers(model, folder):
    (rollout,) = rlcore.MegatronGeneration(model, max_new_tokens=4, stop_token_ids=[]).generate([[5, 9, 2]])
    ids = torch.tensor(rollout.prompt_ids + rollout.token_ids)
    logits = t.transformers_model(folder)(ids[None]).logits[0, 2:-1]
    f.assert_close(rollout.logprobs, logits.log_softmax(1).gather(1, ids[3:, None])[:, 0])


@checks.add
def granite_trains_with_the_fused_head_samples_and_is_saved(run):
    folder = run.folders["granite"]
    with f.manuals_family("Granite"):
        model = rlcore.wrap_ddp(run.load(folder))
        rlcore.save_pretrained(model, run.scratch / "granite")
    wanted = t.expected(folder, BATCH)
    for fused in (True, False):
        compare(model, BATCH, wanted, fused, max_tokens=64)
    assert can_defer_head(model[0])
    assert_samples_as_transformers(model, folder)
    f.assert_close(f.scores_in_rlcore(model), f.scores_in_transformers(run.scratch / "granite")[0])


@checks.add
def a_value_head_gets_no_scale_of_the_logits(run):
    with f.manuals_family("Granite"):
        (model,) = run.load(run.folders["granite"], head="value")
    hidden = t.transformers_model(run.folders["granite"]).model(f.BATCH["input_ids"]).last_hidden_state
    f.assert_close(f.scores_in_rlcore(model, "value"), hidden[:, :-1] @ model.output_layer.weight[0].double())


# Each makes a new object in every call.
GELUS = {
    "lambda": lambda: lambda hidden: torch.nn.functional.gelu(hidden, approximate="tanh"),
    "partial": lambda: functools.partial(torch.nn.functional.gelu, approximate="tanh"),
    "module": lambda: torch.nn.GELU("tanh"),
}


@checks.each(GELUS)
def an_activation_that_settings_makes_is_saved_but_no_other(run, name):
    class Own(FAMILIES["gemma3_text"]):
        def settings(self):
            return super().settings() | {"activation_func": GELUS[name]()}

    folder = run.folders["gemma3_text"]
    with mock.patch.dict(FAMILIES, gemma3_text=Own):
        rlcore.save_pretrained(model := run.load(folder), run.scratch / name)
        f.assert_close(f.scores_in_rlcore(model), f.scores_in_transformers(run.scratch / name)[0])
        for other in (lambda hidden: hidden, functools.partial(torch.nn.functional.gelu), torch.nn.GELU()):
            save = functools.partial(
                rlcore.save_pretrained, run.load(folder, activation_func=other), run.scratch / name
            )
            same_error(ValueError, "no counterpart of activation_func", save)


OLD_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32, "attention_factor": 1.2}
OLD_GEMMA = {"rope_theta": 1000.0, "rope_local_base_freq": 10.0, "sliding_window_pattern": 3}
NEW_FIELDS = ("rope_parameters", "layer_types", "_sliding_window_pattern")
# In the form that the published config.json has: the family, its fields, and those that it lacks.
PUBLISHED = {
    "gemma-3-1b": ("gemma3_text", OLD_GEMMA | {"rope_scaling": None, "cache_implementation": "hybrid"}, NEW_FIELDS),
    "gemma-3-4b": ("gemma3_text", OLD_GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}, NEW_FIELDS),
    "olmo-3": ("olmo3", {"rope_theta": 500000, "rope_scaling": OLD_YARN}, ["rope_parameters"]),
    "phi-4": ("phi3", {"rope_theta": 250.0, "rope_scaling": None, "sliding_window": None}, ["rope_parameters"]),
}


@checks.each(PUBLISHED)
def an_older_config_loads_and_is_saved(run, name):
    folder = run.copy(*PUBLISHED[name])
    model = run.load(folder)
    rlcore.save_pretrained(model, run.scratch / name)
    for source in (folder, run.scratch / name):
        f.assert_close(f.scores_in_rlcore(model), f.scores_in_transformers(source)[0])


@checks.add
def longrope_is_refused_until_its_check_is_waived(run):
    factors = {"type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 4.0, 8.0]}
    fields = {"rope_scaling": factors, "original_max_position_embeddings": 16, "partial_rotary_factor": 0.75}
    folder = run.copy("phi3", fields | {"sliding_window": 1024}, ["rope_parameters"])
    same_error(ValueError, "rope_type='longrope' is not supported", lambda: run.load(folder))
    with f.manuals_family("ShortPhi3"):
        f.assert_close(f.scores_in_rlcore(run.load(folder)), f.scores_in_transformers(folder)[0])


@checks.add
def fewer_layers_with_one_type_of_rope_are_saved(run):
    model = run.load(run.folders["olmo3"], num_layers=1)
    rlcore.save_pretrained(model, run.scratch / "one-layer")
    f.assert_close(f.scores_in_rlcore(model), f.scores_in_transformers(run.scratch / "one-layer")[0])


def olmo_ropes(sliding, full):
    return {"rope_parameters": {t.SLIDING: sliding, t.FULL: full}}


# The model, the other one's fields, and what a checkpoint and what the ranks say of the difference.
OTHERS = {
    "swapped_ropes": ("olmo3", olmo_ropes(t.YARN, t.PLAIN_ROPE), "layer 0's RoPE frequencies", "rope_parameters"),
    "yarn_scale": (
        "olmo3",
        olmo_ropes(t.PLAIN_ROPE, t.YARN | {"attention_factor": 1.0}),
        "layer 1's RoPE scale",
        "rope_parameters",
    ),
    "logit_scale": ("granite", {"logits_scaling": 1.0}, "the logits scale", "the family's scales"),
}


@checks.each(OTHERS)
def checkpoints_and_ranks_tell_another_model(run, name):
    family, fields, in_checkpoint, between_ranks = OTHERS[name]
    with f.manuals_family("Granite"):
        rlcore.save_checkpoint(run.scratch / name, 1, run.load(run.folders[family]))
        other = run.load(run.copy(family, fields))
        same_error(ValueError, in_checkpoint, lambda: rlcore.load_checkpoint(run.scratch / name, other))
        mixed = run.copy(family, fields if dist.get_rank() else {})
        same_error(ValueError, f"{between_ranks} is .* on rank 0, but", lambda: run.load(mixed))


@checks.add
def decoding_bypasses_megatrons_layers(run):
    from megatron.core.transformer.attention import SelfAttention

    model = run.load(run.folders["olmo3"])
    calls = cProfile.Profile()
    calls.runcall(assert_samples_as_transformers, model, run.folders["olmo3"])
    assert SelfAttention.forward.__code__ not in {entry.code for entry in calls.getstats()}


@pytest.fixture(scope="module")
def outcomes(tiny, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("declarations")
    t.save_tiny(scratch / "source", "granite", **GRANITE)
    folders = {name: tiny(name) for name in ("gemma3_text", "olmo3", "phi3")}
    return checks.run(2, start, folders | {"granite": str(scratch / "source")}, scratch)


@pytest.mark.slow
@pytest.mark.parametrize("check", checks)
def test_declarations(outcomes, check):
    outcomes.assert_passed(check)
