"""The page. It loads nothing, all text in it is escaped, and its policy lets no script run but the filter."""

import base64
import hashlib
import io
import math
import re
from collections.abc import Iterator, Sequence
from importlib import resources

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from megatron_grpo.metrics.report import findings
from megatron_grpo.metrics.report.completions import ShownGroup
from megatron_grpo.metrics.report.runs import Record
from megatron_grpo.text import printable

# Okabe and Ito's, which colour-blind readers tell apart.
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000"]
# Under each heading, patterns of the metrics to draw.
_CURVES = {
    "Rewards": "reward eval/reward rewards/.+/mean eval/rewards/.+/mean rewards/accuracies rewards/margins",
    "Training": "loss entropy entropy_coef kl grad_norm completions/mean_length completions/clipped_ratio"
    " frac_reward_zero_std sampling/staleness_mean environment/turns time/step speed/mfu",
    "The engine's mismatch, and the weights that correct for it": "rollout/logprob_mismatch rollout/correction_mean"
    " rollout/masked_share rollout/effective_sample_share rollout/routing_mismatch rollout/kept_tokens",
}
_MOST_POINTS = 600
_COMPLETION_BYTES = 8 * 2**20  # of all runs together


def render(runs: Sequence[Record]) -> str:
    loader = jinja2.FunctionLoader(_resource)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["printable"] = printable
    names = list(dict.fromkeys(name for run in runs for name in run.series))
    charts = {
        heading: {name: _chart(name, runs) for each in patterns.split() for name in names if re.fullmatch(each, name)}
        for heading, patterns in _CURVES.items()
    }
    template, room = environment.get_template("group.html"), _COMPLETION_BYTES // len(runs)
    groups = [list(_fitting(template, run, number, room)) for number, run in enumerate(runs)]
    shown = [[each for group, _ in pairs for each in group.completions] for pairs in groups]
    newest_first = sorted((pair for pairs in groups for pair in pairs), key=lambda x: (-x[0].key.step, x[0].key))
    script = _resource("filter.js")
    return environment.get_template("page.html").render(
        runs=runs,
        charts=charts,
        findings=findings,
        colours=_COLOURS,
        shown=shown,
        groups=[html for _, html in newest_first],
        scores=dict.fromkeys(name for completions in shown for each in completions for name in each.scores),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _fitting(template: jinja2.Template, run: Record, number: int, room: int) -> Iterator[tuple[ShownGroup, str]]:
    """A run's most wanted groups, each with its HTML, in at most `room` bytes."""
    for group in run.groups:
        html = template.render(run=run, number=number, group=group)
        if (size := len(html.encode(errors="replace"))) <= room:
            room -= size
            yield group, html


def _thinned(points: dict[int, float]) -> dict[int, float]:
    """The lowest and highest point of each stretch of a long curve, so that no spike is lost."""
    steps, width = list(points), max(1, math.ceil(2 * len(points) / _MOST_POINTS))
    stretches = [steps[start : start + width] for start in range(0, len(steps), width)]
    kept = {extreme(stretch, key=points.__getitem__) for stretch in stretches for extreme in (min, max)}
    return points if len(points) <= _MOST_POINTS else {step: points[step] for step in sorted(kept)}


def _chart(name: str, runs: Sequence[Record]) -> str:
    """An SVG image, in base 64."""
    figure = Figure(figsize=(3.6, 2.2), layout="constrained")
    axes = figure.subplots()
    for number, run in enumerate(runs):
        points = _thinned(run.series.get(name, {}))
        colour, marker = _COLOURS[number % len(_COLOURS)], "." if len(points) < 30 else ""
        axes.plot(list(points), list(points.values()), color=colour, marker=marker, linewidth=1.2)
    low, high = axes.get_ylim()
    if high - low < (least := abs(high) / 50):  # Else a weight of 1 ± 1e-7 fills the chart, on an axis with an offset.
        axes.set_ylim(low - least / 2, high + least / 2)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return base64.b64encode(image.getvalue()).decode()
