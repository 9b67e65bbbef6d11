# GSPO on Qwen3.5-35B-A3B, for 32 GPUs of 80 GiB. Not run on a GPU.
max_steps: 300
output_dir: ../../runs/qwen3_5_moe_35b
model: {path: Qwen/Qwen3.5-35B-A3B, language_model_only: true, recompute: full}
data: {path: BytedTsinghua-SIA/DAPO-Math-17k, max_prompt_length: 2048}
rewards: [math]
parallel: {tensor: 2, expert: 8, max_tokens_per_microbatch: 16384}
rollout: {prompts_per_step: 256, num_generations: 8, max_completion_length: 8192, vllm_tensor_parallel_size: 4}
sampling: {dynamic: true}
loss:
  loss_type: grpo
  importance_sampling_level: sequence  # One token's change of experts moves a token's ratio too much.
  epsilon: 3.0e-4
  epsilon_high: 4.0e-4
optimizer: {learning_rate: 1.0e-6, lr_scheduler_type: constant, steps_per_generation: 4}
