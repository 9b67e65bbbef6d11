"""Processes: start ranks and workers, watch them, and start a job again after a fault. No torch."""
