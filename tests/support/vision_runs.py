"""Rollouts with images for the models of `vlms`, and GRPO on them written plainly on transformers."""

import copy
import random
import statistics

import PIL.Image
import torch

from tests.support import vlms

# Each group's text after a common beginning, and its pictures' seeds and sizes. The first two have the same ids.
_PROMPTS = [
    ("{} What is it?", [(0, 37, 22)]),
    ("{} What is it?", [(1, 37, 22)]),
    ("{} or {}", [(2, 17, 40), (3, 25, 25)]),
    ("Nothing to see.", []),
    ("{} And the same again?", [(0, 37, 22)]),
]
_BEGINNING = "<s>user\nLook well. "  # With the image's first tokens it is one block, so that a stem ends in the image.


def groups_with_images(folder, model_folder, steps, groups, size, with_turns=False):
    """Lines of a rollout file in `folder`, where this also writes their images.

    `with_turns`, the first completion of each group reads one more image after its second token.
    """
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(model_folder)
    marker = processor.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}])
    marker = marker.removeprefix("<s>user\n").removesuffix("</s>\n")
    rng = random.Random(0)
    (folder / "images").mkdir(exist_ok=True)

    def ids_and_paths(text, shapes, step):
        paths = []
        for seed, width, height in shapes:
            paths.append(f"images/{step}-{seed}.png")
            vlms.picture(100 * step + seed, width, height).save(folder / paths[-1])
        pictures = [_open(folder, paths)] if paths else None
        return processor(images=pictures, text=[text.replace("{}", marker)])["input_ids"][0], paths

    def completion():
        tokens = [rng.randrange(vlms.FIRST_BYTE, vlms.VOCAB) for _ in range(rng.randint(3, 12))]
        logprobs = [-6.0] * len(tokens)
        return {"token_ids": tokens, "logprobs": logprobs, "finish_reason": "stop", "rewards": {"r": rng.random()}}

    lines = []
    for step in range(1, steps + 1):
        for number in range(groups):
            text, shapes = _PROMPTS[number % len(_PROMPTS)]
            prompt_ids, paths = ids_and_paths(f"{_BEGINNING}{text}</s>\n<s>assistant\n", shapes, step)
            completions = [completion() for _ in range(size)]
            if with_turns:
                turn_ids, turn_paths = ids_and_paths("Tool: {} Go on.", [(10 + number, 30, 18)], step)
                completions[0]["turns"] = [{"start": 2, "token_ids": turn_ids, "images": turn_paths}]
            lines.append({"step": step, "prompt_ids": prompt_ids, "images": paths, "completions": completions})
    return lines


def _open(folder, paths):
    return [PIL.Image.open(folder / path).convert("RGB") for path in paths]


def scores(model, processor, folder, group, completion):
    """The log-probs and the entropies of a completion's tokens. Its turns must follow the history."""
    ids = list(group["prompt_ids"])
    paths = list(group.get("images", []))
    turns = {turn["start"]: turn for turn in completion.get("turns", [])}
    predicting = []
    for number, token in enumerate(completion["token_ids"]):
        if number in turns:
            ids += turns[number]["token_ids"]
            paths += turns[number].get("images", [])
        predicting.append(len(ids) - 1)
        ids.append(token)

    logits = vlms.logits(model, processor, ids, _open(folder, paths))[predicting]
    logits = logits.index_fill(1, torch.tensor(group.get("suppressed_ids", []), dtype=torch.long), -torch.inf)
    policy = torch.distributions.Categorical(logits=logits)
    return policy.log_prob(torch.tensor(completion["token_ids"])), policy.entropy()


def on_policy_loss(model, processor, folder, groups, reference=None, beta=0.0):
    """DAPO's loss where each ratio is 1, with an entropy bonus of 0.1."""
    terms = []
    for group in groups:
        rewards = [completion["rewards"]["r"] for completion in group["completions"]]
        for completion, reward in zip(group["completions"], rewards, strict=True):
            advantage = (reward - statistics.mean(rewards)) / (statistics.stdev(rewards) + 1e-4)
            now, entropy = scores(model, processor, folder, group, completion)
            ratio = (now - now.detach()).exp()
            terms.append(-advantage * ratio - 0.1 * entropy)
            if beta:
                with torch.no_grad():
                    anchor, _ = scores(reference, processor, folder, group, completion)
                terms[-1] = terms[-1] + beta * ((anchor - now).exp() - (anchor - now) - 1) * ratio
    return torch.cat(terms).mean()


def train(config, groups):
    """A run of one update a step, by torch's AdamW. Returns the model, and each step's loss and gradient norm."""
    model, processor = vlms.load(config.model.path)
    reference = copy.deepcopy(model)
    settings = config.optimizer
    decays = [{"params": [p], "weight_decay": settings.weight_decay * (p.ndim > 1)} for p in model.parameters()]
    adam = torch.optim.AdamW(decays, settings.learning_rate, eps=settings.adam_epsilon)
    steps = []
    for step in range(1, config.max_steps + 1):
        batch = [group for group in groups if group["step"] == step]
        adam.zero_grad()
        loss = on_policy_loss(model, processor, config.rollout.replay.parent, batch, reference, config.loss.beta)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
        adam.step()
        steps.append([loss.item(), norm.item()])
    return model, steps
