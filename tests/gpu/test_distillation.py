import torch

import rlcore
from tests import tiny as t
from tests.gpu.cases import TREE, assert_as_accurate, cases, on_host
from tests.teachers import FIELD, expected, hidden_states, penalised, with_states


def states_and_gradients(load, teacher_folder):
    model = rlcore.wrap_ddp(load())
    teacher = rlcore.load_pretrained(teacher_folder, dtype=torch.bfloat16, sequence_parallel=True)
    batch = with_states(teacher, TREE, max_tokens=200)
    processor = rlcore.LossPostProcessor(penalised, teacher_weight=rlcore.head_weight(teacher))
    rlcore.megatron_forward_backward(model, batch, processor, max_tokens=200)
    assert batch[FIELD].dtype == torch.bfloat16
    return on_host(t.whole_gradients(model)) | {FIELD: batch[FIELD]}


@cases("dense-tp2-sp")
def test_a_kl_penalty_is_as_accurate_as_transformers(run, checkpoint, case):
    def by_transformers(dtype):
        student, teacher = (t.transformers_model(checkpoint(name), dtype) for name in (case.family, "qwen2"))
        _, gradients = expected(student, t.aligned_logits(teacher, TREE).detach(), TREE, penalised)
        return gradients | {FIELD: hidden_states(teacher, TREE)}

    exact, rounded = map(by_transformers, (torch.float64, torch.bfloat16))
    for actual in run(case, states_and_gradients, checkpoint("qwen2")):
        assert_as_accurate(actual, exact, rounded)
