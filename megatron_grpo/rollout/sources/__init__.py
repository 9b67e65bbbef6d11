"""Where a run's batches come from: colocated or remote engines, completions in the data, or a rollout file."""
