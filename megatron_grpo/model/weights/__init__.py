"""Between Hugging Face's tensors and a sharded model's parameters, by name."""
