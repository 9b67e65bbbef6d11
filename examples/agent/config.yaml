# Train SmolLM2 inside an agent, on the quick start's sums. Sized for two CPU cores.
max_steps: 10
output_dir: ../../runs/agent
model: {path: HuggingFaceTB/SmolLM2-135M-Instruct, dtype: float32}
data: {path: ../quickstart/train.jsonl}
environment: {agent: "agent.py:solve", max_length: 256, timeout: 120}
rewards: [environment]
scoring: {workers: 1}
rollout: {prompts_per_step: 4, num_generations: 8, max_completion_length: 32, vllm_max_num_seqs: 32}
optimizer: {learning_rate: 2.0e-5}
parallel: {max_tokens_per_microbatch: 768}
eval: {path: ../quickstart/test.jsonl}
