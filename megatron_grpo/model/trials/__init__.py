"""The start-up trials of optional kernels on a GPU. Each runs once in a process, and on all ranks together."""
