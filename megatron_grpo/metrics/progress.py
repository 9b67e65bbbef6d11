"""Progress for a person: a bar on a terminal, and a line a step anywhere else."""

import time
from collections.abc import Mapping
from typing import TextIO

from tqdm import tqdm

from megatron_grpo.text import printable

_SHOWN = {"reward": "reward", "loss": "loss", "kl": "kl", "completions/mean_length": "length"}


class ProgressBar:
    def __init__(self, console: TextIO, steps: int) -> None:
        self._console, self.steps = console, steps
        self._bar: tqdm | None = None
        self._start: tuple[int, float] | None = None

    def say(self, text: str) -> None:
        if self._bar is not None:
            self._bar.clear()
        print(printable(text), file=self._console, flush=True)
        if self._bar is not None:
            self._bar.refresh()

    def step(self, step: int, metrics: Mapping[str, float]) -> None:
        now = time.monotonic()
        steps_before, start = self._start = self._start or (step - 1, now - metrics["time/step"])
        left = tqdm.format_interval((now - start) / (step - steps_before) * (self.steps - step))
        shown = [f"{label} {metrics[name]:.3g}" for name, label in _SHOWN.items() if name in metrics]
        text = "  ".join([*shown, f"{metrics['time/step']:.1f} s/step", f"{left} left"])
        if not self._console.isatty():
            self.say(f"step {step}/{self.steps}  {text}")
            return
        if self._bar is None:
            layout = "step {n}/{total} |{bar}| {desc}"
            self._bar = tqdm(total=self.steps, file=self._console, bar_format=layout, dynamic_ncols=True)
        self._bar.n = step
        self._bar.set_description_str(text)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
