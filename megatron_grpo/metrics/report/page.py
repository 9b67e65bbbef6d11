"""The page. It loads nothing, all text in it is escaped, and its policy lets no script run but the filter."""

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import jinja2

from megatron_grpo.metrics import wording
from megatron_grpo.metrics.report import faults, findings
from megatron_grpo.metrics.report.charts import COLOURS, draw_charts
from megatron_grpo.metrics.report.completions import ShownGroup
from megatron_grpo.metrics.report.images import Gallery
from megatron_grpo.metrics.report.runs import Run
from megatron_grpo.text import printable, shortened

# The most HTML for the completions of all runs together.
_COMPLETION_BYTES = 8 * 2**20


class _RenderedGroup(NamedTuple):
    group: ShownGroup
    html: str


def render(runs: Sequence[Run]) -> str:
    """The whole page, as HTML."""
    loader = jinja2.FunctionLoader(_resource)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["printable"] = printable
    environment.filters["shortened"] = shortened

    group_template = environment.get_template("group.html")
    rendered_groups: list[_RenderedGroup] = []
    shown_counts = []
    for run_number, run in enumerate(runs):
        of_this_run = _render_groups(group_template, run, run_number, room=_COMPLETION_BYTES // len(runs))
        rendered_groups += of_this_run
        shown_counts.append(sum(len(rendered.group.completions) for rendered in of_this_run))
    newest_first = sorted(rendered_groups, key=lambda rendered: (-rendered.group.key.step, rendered.group.key))

    script = _resource("filter.js")
    script_digest = hashlib.sha256(script.encode()).digest()
    return environment.get_template("page.html").render(
        runs=runs,
        charts=draw_charts(runs),
        findings=findings,
        faults=faults,
        wording=wording,
        colours=COLOURS,
        shown_counts=shown_counts,
        groups=[rendered.html for rendered in newest_first],
        score_names=_score_names(rendered_groups),
        script=script,
        script_hash=base64.b64encode(script_digest).decode(),
    )


def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _render_groups(template: jinja2.Template, run: Run, run_number: int, room: int) -> list[_RenderedGroup]:
    """A run's most wanted groups, in at most `room` bytes of HTML."""
    rendered_groups = []
    for group in run.groups:
        html = template.render(run=run, run_number=run_number, group=group, gallery=Gallery(group.thumbnails))
        size = len(html.encode(errors="replace"))
        if size <= room:
            room -= size
            rendered_groups.append(_RenderedGroup(group, html))
    return rendered_groups


def _score_names(rendered_groups: Sequence[_RenderedGroup]) -> list[str]:
    """The scores by which the page can filter, in the order in which they first appear."""
    names: dict[str, None] = {}
    for rendered in rendered_groups:
        for completion in rendered.group.completions:
            names |= dict.fromkeys(completion.scores)
    return list(names)
