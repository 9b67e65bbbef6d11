# DAPO (arXiv 2503.14476). Not run on a GPU.
model:
  path: meta-llama/Llama-3.1-8B-Instruct
  recompute: full
data:
  path: openai/gsm8k
  subset: main
  system_prompt: Solve the problem step by step, and put the final answer in \boxed{}.
rewards: [{function: math, weight: 2}]  # The paper scores -1 or 1: a gap of 2 beside the length penalty.
eval: {path: openai/gsm8k, subset: main, steps: 10, num_generations: 4}
parallel: {tensor: 4, sequence: true, max_tokens_per_microbatch: 24576}
rollout:
  prompts_per_step: 512
  num_generations: 16
  max_completion_length: 20480  # 16,384 and the penalty's 4,096
  vllm_tensor_parallel_size: 4
sampling:
  dynamic: true  # The paper has only the filter. For that, add predict: false.
advantage:
  overlong_buffer_length: 4096
loss:
  loss_type: dapo
  epsilon: 0.2
  epsilon_high: 0.28
optimizer:
  learning_rate: 1.0e-6
  lr_scheduler_type: constant_with_warmup
  warmup_steps: 320  # Counted in updates: the paper's 20 rollout steps of 16 each.
  steps_per_generation: 16
