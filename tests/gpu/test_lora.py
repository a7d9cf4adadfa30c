import pytest
import torch

import rlcore
from tests import adapters as a
from tests import tiny as t
from tests.functional.settings import RECOMPUTE
from tests.gpu.cases import BATCH, assert_as_accurate, cases, own_batch, references

SETTINGS = {"sp": {}, "no-sp-recompute": {"sequence_parallel": False} | RECOMPUTE}


def step(load, path, settings):
    model = load(**settings)
    rlcore.load_adapter(model, path)
    model = rlcore.wrap_ddp(model)

    def logprobs():
        scores = rlcore.megatron_forward_backward(model, BATCH, rlcore.LogprobsPostProcessor(), max_tokens=48)
        return scores["logprobs"].cpu()

    scores = {"with": logprobs()}
    with rlcore.without_lora(model):
        scores["without"] = logprobs()
    norm = t.train_step(model, t.make_optimizer(model, clip_grad=1e9), own_batch(), max_tokens=48)["grad_norm"]
    return scores, a.whole_gradients(model), float(norm)


@cases("dense", "dense-tp2-sp", "dense-pp2")
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
def test_adapters_are_as_accurate_as_pefts(run, checkpoint, case, settings, tmp_path):
    pytest.importorskip("peft")
    folder = checkpoint(case.family)
    path = a.save_with_peft(folder, tmp_path)
    adapted = [a.expected(folder, path, BATCH, dtype) for dtype in (torch.float64, torch.bfloat16)]
    wanted = [
        {"with": one["tokens"]["logprobs"], "without": other["tokens"]["logprobs"]}
        for one, other in zip(adapted, references(folder))
    ]
    for scores, gradients, norm in run(case, step, path, settings):
        assert_as_accurate(scores, *wanted)
        assert_as_accurate(gradients, *(result["gradients"] for result in adapted))
        assert norm == pytest.approx(float(torch.cat([x.flatten() for x in gradients.values()]).norm()), rel=1e-5)
