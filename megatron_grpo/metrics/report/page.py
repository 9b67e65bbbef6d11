"""The page. It has no script and loads nothing, and all text in it is escaped."""

import base64
import io
from collections.abc import Sequence
from importlib import resources

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from megatron_grpo.metrics.report import findings
from megatron_grpo.metrics.report.runs import Record
from megatron_grpo.text import printable

# Okabe and Ito's, which colour-blind readers tell apart.
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000"]
_CURVES = (
    *("reward", "eval/reward", "rewards/accuracies", "rewards/margins", "loss", "entropy", "kl", "grad_norm"),
    *("completions/mean_length", "completions/clipped_ratio", "frac_reward_zero_std", "rollout/logprob_mismatch"),
    *("sampling/staleness_mean", "environment/turns", "time/step", "speed/mfu"),
)


def render(runs: Sequence[Record]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["printable"] = printable
    template = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8"))
    shown = [name for name in _CURVES if any(name in run.series for run in runs)]
    charts = {name: _chart(name, runs) for name in shown}
    return template.render(runs=runs, charts=charts, findings=findings, colours=_COLOURS)


def _chart(name: str, runs: Sequence[Record]) -> str:
    """An SVG image, in base 64."""
    figure = Figure(figsize=(3.6, 2.2), layout="constrained")
    axes = figure.subplots()
    for number, run in enumerate(runs):
        points = run.series.get(name, {})
        colour, marker = _COLOURS[number % len(_COLOURS)], "." if len(points) < 30 else ""
        axes.plot(list(points), list(points.values()), color=colour, marker=marker, linewidth=1.2)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return base64.b64encode(image.getvalue()).decode()
