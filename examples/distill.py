"""On-policy distillation, with the exact KL to a teacher: torchrun --nproc-per-node 2 examples/distill.py"""

from pathlib import Path

from common import end_tokens, limit_vocabulary, load_model, make_parser, make_trainable, say, start, train_step
from task import PROMPTS_HELP, Task

import rlcore

parser = make_parser(__doc__)
parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M", help="with the student's tokenizer")
parser.add_argument("--direction", choices=["reverse", "forward"], default="reverse", help="of the KL")
parser.add_argument("--prompts", type=Path, help=PROMPTS_HELP)
parser.add_argument("--steps", type=int, default=8, help="optimizer steps")
parser.add_argument("--rollouts", type=int, default=8, help="per step and replica")
parser.add_argument("--max-new-tokens", type=int, default=4, help="per rollout")
args = parser.parse_args()

student, tokenizer, dp = start(args)
from transformers import AutoTokenizer  # noqa: E402 (as in start, after the ranks have met)

if not tokenizer.get_vocab().items() <= AutoTokenizer.from_pretrained(args.teacher).get_vocab().items():
    parser.error(f"{args.teacher} does not give every token of {args.model} the same id")
teacher = load_model(args, name=args.teacher)
for model in (student, teacher):  # the KL is over the student's tokens, though either may have more embeddings
    limit_vocabulary(model, args, tokenizer)
student, optimizer = make_trainable(student, args.lr)

task = Task(args.prompts, tokenizer, held_out=1)  # only its prompts are used: distillation needs no reward
limits = {"max_new_tokens": args.max_new_tokens, "stop_token_ids": end_tokens(args, tokenizer)}
engine = rlcore.MegatronGeneration(student, seed=args.seed, **limits)
# With the teacher's head, the loss can make the teacher's logits from its hidden states, a tile at a time.
loss_fn = rlcore.FullDistillationLoss(args.direction)
distill = rlcore.LossPostProcessor(loss_fn, teacher_weight=rlcore.head_weight(teacher))

for step in range(args.steps):
    # The student generates.
    engine.wake(step)
    prompts = [task.draw(f"{args.seed} {dp.rank} {step} {index}") for index in range(args.rollouts)]
    rollouts = engine.generate(prompts)
    engine.sleep()
    batch = rlcore.rollouts_to_batch(rollouts)

    # The teacher reads what the student wrote, and stops short of its own head. Any experts are its own choice.
    read = rlcore.HiddenStatesPostProcessor()
    states = rlcore.megatron_forward_backward(teacher, batch, read, max_tokens=args.max_tokens, routes=None)
    batch["teacher_hidden_states"] = states["hidden_states"]

    # The student learns. The loss is from before the update, so it is the KL on samples that are new to the student.
    metrics = train_step(student, optimizer, batch, distill, dp, max_tokens=args.max_tokens)
    say(f"step {step}: KL {metrics['loss']:.4f} a token, gradient norm {metrics['grad_norm']:.2f}")
