"""The vision tower: transformers' own modules, run beside the language model's pipeline and not inside it."""
