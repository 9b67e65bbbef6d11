# DAPO's recipe (arXiv 2503.14476) on Qwen2.5-32B, for 128 GPUs of 80 GiB. Not run on a GPU.
max_steps: 400
output_dir: ../../runs/dapo_32b
model: {path: Qwen/Qwen2.5-32B, recompute: full}
data: {path: BytedTsinghua-SIA/DAPO-Math-17k, max_prompt_length: 2048}
rewards: [{function: math, weight: 2}]  # The paper scores -1 or 1: a gap of 2 beside the length penalty.
parallel: {tensor: 8, sequence: true, max_tokens_per_microbatch: 24576}
rollout:
  prompts_per_step: 512
  num_generations: 16
  max_completion_length: 20480
  vllm_tensor_parallel_size: 4
sampling: {dynamic: true}
advantage: {overlong_buffer_length: 4096}
loss: {loss_type: dapo, epsilon_high: 0.28}
optimizer:
  learning_rate: 1.0e-6
  lr_scheduler_type: constant_with_warmup
  warmup_steps: 320  # Counted in updates: 20 rollout steps of 16 each.
  steps_per_generation: 16
