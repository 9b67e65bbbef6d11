# Dr. GRPO (arXiv 2503.20783): no division by a completion's length or a group's deviation. Not run on a GPU.
model:
  path: meta-llama/Llama-3.1-8B-Instruct
  recompute: full
data:
  path: openai/gsm8k
  subset: main
  system_prompt: Solve the problem step by step, and put the final answer in \boxed{}.
rewards: [math]
eval: {path: openai/gsm8k, subset: main, steps: 10, num_generations: 4}
parallel: {tensor: 4, sequence: true, max_tokens_per_microbatch: 24576}
rollout:
  prompts_per_step: 128
  num_generations: 8
  max_completion_length: 3000
  vllm_tensor_parallel_size: 4
advantage:
  scale_rewards: none
loss:
  loss_type: dr_grpo
optimizer:
  learning_rate: 1.0e-6
  lr_scheduler_type: constant
  adam_beta2: 0.95
