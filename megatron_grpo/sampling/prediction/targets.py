"""What is predicted of a prompt's group. Arrays of targets have one column for each."""

import numpy as np

Table = np.ndarray[tuple[int, int], np.dtype[np.float64]]

USEFUL = 0
"""1 if the group is useful, and else 0."""
SIGNAL = 1
"""The spread of a useful group's rewards, as a share of the typical spread, and at most 1."""
REWARD = 2
"""The mean reward."""
LOG_TOKENS = 3
"""The logarithm of the completions' mean length."""
TARGETS = 4
