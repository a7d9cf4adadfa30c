"""The checkpoints and the adapter that rlcore 0.2.0 stored still load, and today's checkpoints have all their keys."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import rlcore
from tests.checks import Checks
from tests.released import samples, training
from tests.released.compare import assert_holds, assert_near
from tests.released.samples import FOLDERS, MODELS, read_json
from tests.released.training import LAYOUTS, RECIPES, SAVED_STEP, Run

CONTINUED = read_json("0.2.0", "training-continued")
STEP = f"step-{SAVED_STEP:06}"
OTHER_ROPE = {"YaRN's attention factor": {"attention_factor": 2.0}, "RoPE frequencies": {"rope_theta": 500.0}}
checks = {layout: Checks() for layout in LAYOUTS}


def on_each_layout(cases):
    def add(check):
        for own in checks.values():
            own.each(cases)(check)
        return check

    return add


def set_up(layout, scratch):
    rlcore.init_distributed(**LAYOUTS[layout])
    return layout, scratch


@on_each_layout(training.CONTINUED)
def a_run_resumes_and_goes_on_as_it_did(job, name):
    layout, scratch = job
    run = Run(RECIPES[name])
    loaded = run.load(scratch / name)

    states = [training.state_of(replica) for replica in range(2 if run.recipe.layout == "ep2" else 1)]
    assert (loaded.step, loaded.states) == (SAVED_STEP, states)
    if layout == run.recipe.layout:
        assert loaded.state == states[training.replica()[0]]
        assert training.random_draws() == CONTINUED[name]["random"]
    assert_near(run.go_on(), CONTINUED[name]["numbers"])


@on_each_layout(["lora"])
def an_adapter_gives_the_same_logprobs(_, name):
    model = rlcore.load_pretrained(MODELS / RECIPES[name].family)
    rlcore.load_adapter(model, FOLDERS["0.2.0"] / "adapter")
    assert_near(samples.logprobs(model), CONTINUED["adapter"])


def read_tensors(checkpoint):
    """Whole and by key, however the ranks had cut them."""
    tensors = {}
    for index in checkpoint.glob("tensors-*.json"):
        data = bytearray(index.with_suffix(".bin").read_bytes())
        for block in json.loads(index.read_text()):
            dtype, shape = getattr(torch, block["dtype"]), block["shape"]
            whole = tensors.setdefault(block["key"], torch.zeros(block["whole_shape"], dtype=dtype))
            place = tuple(slice(start, start + size) for start, size in zip(block["offset"], shape))
            whole[place] = torch.frombuffer(data, dtype=dtype, count=math.prod(shape), offset=block["position"]).view(
                shape
            )
    return tensors


def read_checkpoint(checkpoint):
    manifest = json.loads((checkpoint / "checkpoint.json").read_text())
    manifest |= {"checksum": type(manifest["checksum"]), "files": dict.fromkeys(manifest["files"])}
    files = {path.name: torch.load(path) for path in checkpoint.glob("*.pt")}
    for name, content in files.items():
        if name.startswith("rank-"):  # what is inside the scheduler's state is up to Megatron or torch
            content["scheduler"] = type(content["scheduler"])
    return {"manifest": manifest, "tensors": read_tensors(checkpoint), **files}


def saving_it_again_gives_every_key_and_value(job, name):
    """Loading passes over a setting or a random stream that only one side has, so it would not notice a new name."""
    _, scratch = job
    run = Run(RECIPES[name])
    run.load(scratch / name)
    run.save(scratch / f"{name}-again")
    assert_holds(read_checkpoint(scratch / f"{name}-again" / STEP), read_checkpoint(scratch / name / STEP), name)


for name, recipe in RECIPES.items():
    checks[recipe.layout].each([name])(saving_it_again_gives_every_key_and_value)


@checks["tp2"].add
def another_alpha_is_refused(job):
    with pytest.raises(ValueError, match="alpha"):
        Run(RECIPES["lora"]._replace(alpha=4.0)).load(job[1] / "lora")


@checks["ep2"].each(OTHER_ROPE)
def another_rope_is_refused(job, setting):
    _, scratch = job
    models = scratch / setting
    if dist.get_rank() == 0:
        path = shutil.copytree(MODELS / "glm4_moe", models / "glm4_moe") / "config.json"
        config = json.loads(path.read_text())
        config["rope_parameters"] |= OTHER_ROPE[setting]
        path.write_text(json.dumps(config))
    dist.barrier()
    with pytest.raises(ValueError, match=setting):
        rlcore.load_checkpoint(scratch / "glm4_moe", rlcore.load_pretrained(models / "glm4_moe"))


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("checkpoints")
    shutil.unpack_archive(FOLDERS["0.2.0"] / "checkpoints.tar.xz", scratch, filter="data")
    return {layout: checks[layout].run(2, set_up, layout, scratch) for layout in LAYOUTS}


@pytest.mark.parametrize(("layout", "check"), [(layout, check) for layout in LAYOUTS for check in checks[layout]])
def test_on_two_ranks(outcomes, layout, check):
    outcomes[layout].assert_passed(check)


def test_the_name_of_a_gpus_random_stream_is_still_in_the_source():
    """Only a checkpoint from a GPU has this key, so no fixture does."""
    sources = Path(rlcore.__file__).parent.rglob("*.py")
    assert any('"torch on the device"' in path.read_text() for path in sources)
