"""What a rank does before it imports megatron-core, for the tests' processes that import it sooner."""

from megatron_grpo.parallel.cpu import hide_gpu_libraries

hide_gpu_libraries()
