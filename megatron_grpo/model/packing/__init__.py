"""Sequence packing: which completions share a micro-batch, and the tensors of each."""
