"""A model of a million parameters that knows the easier problems of reasoning-gym's chain_sum.

python benchmarks/small_model.py FOLDER

Comparing ways to sample takes dozens of runs of thousands of groups each, which two cores cannot give a published
model. This one writes out its working, one operation at a time, so harder problems also take more tokens. Like a
published one, it can do more than it does: its last examples are careless, which leaves RL something to mend.
"""

import argparse
import random
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from megatron_grpo.integrations import reasoning_gym_rows

INSTRUCTION = "State the final answer to the following arithmetic problem: "
WORDS = ["<pad>", "<end>", INSTRUCTION, " + ", " - ", " =", " ", "-", ";", *"0123456789"]
# Of the problems. The benchmarks draw theirs from other seeds.
SEED = 127
EASY = {"max_terms": 4, "max_digits": 2}
STEPS = 1200
CARELESS_STEPS = 120
# The chance that a careless example gets an operation wrong.
SLIP = 0.4
BATCH_SIZE = 32
# So many batches are sorted by length together, which leaves little padding.
BATCHES_SORTED = 4
IGNORED = -100


def working(question: str, slip: float, rng: random.Random) -> str:
    """For a question that ends in "3 + 4 - 9 =", this is "3 + 4 = 7;7 - 9 = -2", unless it slips."""
    first, *rest = question.removeprefix(INSTRUCTION).removesuffix(" =").split()
    total = int(first)
    lines = []
    for operator, term in zip(rest[::2], rest[1::2], strict=True):
        result = total + int(operator + term)
        if rng.random() < slip:
            result += rng.choice([-2, -1, 1, 2])
        lines.append(f"{total} {operator} {term} = {result}")
        total = result
    return ";".join(lines)


def new_tokenizer() -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(f"{INSTRUCTION}| [+-] | =|."), "isolated")
    tokenizer.decoder = decoders.Fuse()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>", chat_template=template
    )


def new_model() -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=256,
        bos_token_id=None,
        pad_token_id=WORDS.index("<pad>"),
        eos_token_id=WORDS.index("<end>"),
    )
    return LlamaForCausalLM(config)


def worked_examples(tokenizer: PreTrainedTokenizerFast, steps: int, slip: float) -> list[tuple[list[int], list[int]]]:
    """The ids of each question and of its working."""
    rng = random.Random(0)
    examples = []
    for row in reasoning_gym_rows("chain_sum", steps * BATCH_SIZE, seed=SEED, system_prompt=None, **EASY):
        question = row["prompt"][0]["content"]
        examples.append((tokenizer.encode(question), tokenizer.encode(working(question, slip, rng) + "<end>")))
    return examples


def loss_of(model: LlamaForCausalLM, examples: list[tuple[list[int], list[int]]]) -> torch.Tensor:
    """The mean cross-entropy of the workings' tokens."""
    ids = [torch.tensor(question + answer) for question, answer in examples]
    labels = [torch.tensor([IGNORED] * len(question) + answer) for question, answer in examples]
    padded_ids = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
    padded_labels = torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=IGNORED)
    return model(padded_ids, labels=padded_labels).loss


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """The matrix with its singular values near 1, by Muon's Newton-Schulz iteration (Jordan et al., 2024).

    torch's own Muon iterates in bfloat16, which takes many processors longer than the rest of a step.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix


def train(model: LlamaForCausalLM, examples: list[tuple[list[int], list[int]]], rate: float) -> None:
    """One pass, with Muon for the layers' matrices, which needs far fewer examples than Adam.

    `rate` scales the learning rates.
    """
    momenta = {weight: torch.zeros_like(weight) for weight in model.model.layers.parameters() if weight.ndim == 2}
    others = [weight for weight in model.parameters() if weight not in momenta]
    optimizers = [torch.optim.SGD(list(momenta), 0.01 * rate), torch.optim.AdamW(others, 0.003 * rate)]
    steps = len(examples) // BATCH_SIZE
    schedules = [torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, steps) for optimizer in optimizers]

    batches = []
    for start in range(0, len(examples), BATCHES_SORTED * BATCH_SIZE):
        by_length = sorted(examples[start : start + BATCHES_SORTED * BATCH_SIZE], key=lambda pair: len(pair[1]))
        batches += [by_length[first : first + BATCH_SIZE] for first in range(0, len(by_length), BATCH_SIZE)]
    random.Random(0).shuffle(batches)

    for step, batch in enumerate(batches):
        loss = loss_of(model, batch)
        loss.backward()
        for weight, momentum in momenta.items():
            assert weight.grad is not None
            momentum.lerp_(weight.grad, 0.1)
            weight.grad.copy_(orthogonalised(momentum))
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if step % 100 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.3f}", flush=True)


def write_model(folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer = new_tokenizer()
    model = new_model()
    train(model, worked_examples(tokenizer, STEPS, slip=0), rate=1)
    train(model, worked_examples(tokenizer, CARELESS_STEPS, SLIP), rate=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_model(parser.parse_args().folder)
