# Teach SmolLM2 to write small functions that pass their tests. The programs run under bubblewrap.
max_steps: 8
output_dir: ../../runs/code
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
lora: {r: 8, lora_alpha: 32}
data: {path: problems.jsonl}
rewards:
  - {function: code, kwargs: {timeout: 2}}
rollout: {prompts_per_step: 4, num_generations: 8, max_completion_length: 64}
optimizer: {learning_rate: 2.0e-4}
