"""A pretrained model from the Hub, split over ranks, against transformers."""

from types import SimpleNamespace

import pytest
import torch

import rlcore
from tests import tiny as t
from tests.ranks import run_ranks

SMOL = "HuggingFaceTB/SmolLM2-135M"


def score(name, layout, batch):
    rlcore.init_distributed(**layout)
    model = rlcore.load_pretrained(name)
    scores = rlcore.megatron_forward_backward(model, batch, rlcore.LogprobsPostProcessor(), micro_batch_size=2)
    return SimpleNamespace(scores=scores, parameters=sum(x.numel() for x in model[0].parameters()))


@pytest.fixture(scope="module")
def sentences():
    """A batch, and its logprobs in transformers."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    texts = ["The capital of France is Paris.", "Two and two make four, as any child knows."]
    tokenizer = AutoTokenizer.from_pretrained(SMOL, pad_token="<|endoftext|>")
    tokens = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    batch = {"input_ids": tokens.input_ids, "input_lengths": tokens.attention_mask.sum(1)}
    with torch.no_grad():
        logits = t.aligned_logits(AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), batch)
    logprobs = logits.log_softmax(2).gather(2, tokens.input_ids[..., None])[..., 0] * tokens.attention_mask
    logprobs[:, 0] = 0
    return SimpleNamespace(batch=batch, logprobs=logprobs)


@pytest.fixture(scope="module", params=[(2, {"pp": 2}), (3, {"tp": 3})], ids=["pp2", "tp3"])
def real_model_ranks(request, sentences):
    ranks, layout = request.param
    return run_ranks(ranks, score, SMOL, layout, sentences.batch)


def test_a_real_model_matches_transformers(real_model_ranks, sentences):
    for rank in real_model_ranks:
        t.assert_matches(rank.scores, {"logprobs": sentences.logprobs}, 1e-3)


def test_a_rank_holds_only_its_part_of_a_real_model(real_model_ranks):
    assert max(rank.parameters for rank in real_model_ranks) < 0.62 * 135e6
