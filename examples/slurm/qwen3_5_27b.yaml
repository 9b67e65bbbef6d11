# DAPO on Qwen3.5-27B, for 32 GPUs of 80 GiB. Its vision tower goes to the export as it is. Not run on a GPU.
max_steps: 300
output_dir: ../../runs/qwen3_5_27b
model: {path: Qwen/Qwen3.5-27B, language_model_only: true, recompute: full}
data: {path: BytedTsinghua-SIA/DAPO-Math-17k, max_prompt_length: 2048}
rewards: [math]
parallel: {tensor: 4, pipeline: 2, sequence: true, max_tokens_per_microbatch: 16384}
rollout: {prompts_per_step: 256, num_generations: 8, max_completion_length: 8192, vllm_tensor_parallel_size: 4}
sampling: {dynamic: true}
loss: {loss_type: dapo, epsilon_high: 0.28}
optimizer: {learning_rate: 1.0e-6, lr_scheduler_type: constant, steps_per_generation: 4}
