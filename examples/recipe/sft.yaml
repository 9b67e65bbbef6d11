# The first of two stages: show the model the answers' form. See run.sh.
max_steps: 4
output_dir: ../../runs/recipe/sft
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
data: {path: demonstrations.jsonl}
loss: {loss_type: sft}
rollout: {prompts_per_step: 8}
optimizer: {learning_rate: 5.0e-5}
eval: {path: held_out.jsonl}
