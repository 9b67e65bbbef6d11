"""Rollouts: their records and files, the engine and environments that make them, and the sources of batches."""
