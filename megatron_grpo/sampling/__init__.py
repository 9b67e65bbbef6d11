"""The dynamic-sampling controller's pure decisions: no clock, rank or engine."""
