# GRPO with a KL term on GSM8K, in FP8, for 8 GPUs of 80 GiB. Not run on a GPU.
max_steps: 200
output_dir: ../../runs/dense_7b
model: {path: Qwen/Qwen2.5-7B-Instruct, fp8: tensorwise, bf16_first_layers: 1, bf16_last_layers: 1}
data:
  path: openai/gsm8k
  subset: main
  max_prompt_length: 1024
  system_prompt: Solve the problem step by step, and put the final answer in \boxed{}.
rewards: [math]
eval: {path: openai/gsm8k, subset: main, steps: 20}
parallel: {tensor: 2, sequence: true, max_tokens_per_microbatch: 8192}
rollout: {prompts_per_step: 128, num_generations: 8, max_completion_length: 1024}
sampling: {dynamic: true}
loss: {beta: 0.001}
optimizer: {learning_rate: 1.0e-6, lr_scheduler_type: constant}
checkpoint: {keep_best: true}
