# GSPO (arXiv 2507.18071). The clip range and the four mini-batches are the paper's. Not run on a GPU.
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
  max_completion_length: 4096
  vllm_tensor_parallel_size: 4
loss:
  loss_type: grpo
  importance_sampling_level: sequence
  epsilon: 3.0e-4
  epsilon_high: 4.0e-4
optimizer:
  learning_rate: 1.0e-6
  lr_scheduler_type: constant
  steps_per_generation: 4
