"""Where a run's batches come from: engines on these ranks or on others, a rollout file, or DPO's pairs."""
