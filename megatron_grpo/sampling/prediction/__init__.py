"""Predict which prompts will give a useful group, and choose among them before anything is generated."""
