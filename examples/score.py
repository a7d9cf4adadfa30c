"""Scores sentences with a real model, then trains on them: torchrun --nproc-per-node 2 examples/score.py --pp 2"""

import torch
from common import make_parser, make_trainable, say, start, train_step

import rlcore

parser = make_parser(__doc__)
parser.add_argument("--steps", type=int, default=5, help="optimizer steps")
args = parser.parse_args()
model, tokenizer, dp = start(args)
say(f"back end: {rlcore.default_backend(next(model[0].parameters()).device)}")

sentences = ["The capital of France is Paris.", "Water freezes at zero degrees Celsius."]
rows = [torch.tensor(tokenizer.encode(sentence)) for sentence in sentences]
batch = {
    "input_ids": torch.nn.utils.rnn.pad_sequence(rows, batch_first=True),
    "input_lengths": torch.tensor([len(row) for row in rows]),
}

# Entry t of every result is about token t, so the first token has none.
scores = rlcore.megatron_forward_backward(model, batch, rlcore.LogprobsPostProcessor())
top = rlcore.megatron_forward_backward(model, batch, rlcore.TopkLogitsPostProcessor(3))
for index, row in enumerate(rows):
    say(f"\n{sentences[index]}\n{'token':>14}  logprob  likeliest")
    for t in range(1, len(row)):
        guesses = zip(top["topk_indices"][index, t], top["topk_logprobs"][index, t])
        likeliest = "  ".join(f"{tokenizer.decode(token)!r} {logprob:.2f}" for token, logprob in guesses)
        say(f"{tokenizer.decode(row[t])!r:>14}  {scores['logprobs'][index, t]:7.3f}  {likeliest}")

say()
model, optimizer = make_trainable(model, args.lr)
own_rows = {name: field[dp.rank :: dp.size] for name, field in batch.items()}
loss = rlcore.LossPostProcessor(rlcore.NLLLoss())
for step in range(args.steps):
    metrics = train_step(model, optimizer, own_rows, loss, dp, max_tokens=args.max_tokens)
    say(f"step {step}: loss {metrics['loss']:.4f} (gradient norm {metrics['grad_norm']:.2f})")
