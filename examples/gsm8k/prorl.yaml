# ProRL (arXiv 2505.24864). beta and the patience are this example's choices. Not run on a GPU.
max_steps: 2000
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
  prompts_per_step: 256
  num_generations: 16
  max_completion_length: 8192
  temperature: 1.2
  vllm_tensor_parallel_size: 4
sampling:
  dynamic: true  # The paper has only the filter. For that, add predict: false.
loss:
  loss_type: dapo
  epsilon: 0.2
  epsilon_high: 0.4
  beta: 1.0e-4
guards:
  eval_patience: 3
  reset_optimizer: true
optimizer:
  learning_rate: 2.0e-6
  lr_scheduler_type: constant
  steps_per_generation: 4  # Mini-batches of 64 groups.
