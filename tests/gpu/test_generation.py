from tests.gpu.cases import assert_as_accurate, every_case, references
from tests.gpu.rollouts import NEW_TOKENS, PROMPTS, SAMPLES, batch_of, generated


@every_case
def test_rollouts_logprobs_are_as_accurate_as_transformers(run, checkpoint, case):
    for rows, logprobs in run(case, generated):
        assert len(logprobs) == len(PROMPTS) * SAMPLES * NEW_TOKENS
        batch = batch_of(rows)
        results = references(checkpoint(case.family), batch)
        exact, rounded = ({"logprobs": x["tokens"]["logprobs"][batch["token_mask"]]} for x in results)
        assert_as_accurate({"logprobs": logprobs}, exact, rounded)
