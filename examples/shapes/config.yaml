# Teach SmolVLM to count circles. Sized for two CPU cores.
max_steps: 30
output_dir: ../../runs/shapes
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  dtype: float32  # Processors without bfloat16 arithmetic are several times slower in bfloat16.
  # One tile of 256 pixels, which is 16 tokens. The model's own default is 17 tiles of 512, and has 68 times the patches.
  image_processor_kwargs:
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16
data:
  path: task.py:rows
  kwargs: {count: 480}
rewards:
  - function: task.py:correct
scoring:
  workers: 1
rollout:
  prompts_per_step: 6
  num_generations: 8
  max_completion_length: 6
  vllm_max_num_seqs: 64
optimizer:
  learning_rate: 1.0e-5
  lr_scheduler_type: linear
eval:
  path: task.py:rows
  kwargs: {count: 96}
  temperature: 0
