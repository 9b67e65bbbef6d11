"""The HTML report, in a real browser, and a model's text in TensorBoard."""

import base64
import os
import random
import re
import shutil
from typing import get_args
from xml.etree import ElementTree

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from megatron_grpo import cli
from megatron_grpo.metrics.report import charts, faults, page
from megatron_grpo.metrics.reporter import Reporter
from megatron_grpo.records import CompletionLog, LoggedCompletion, Sample
from megatron_grpo.runtime.faults import Fault, FaultKind, record_fault
from tests.metrics.test_completions import job, make_log, noise
from tests.support.runs import (
    make_config,
    write_lines,
)

HOSTILE = '</pre><img src=x onerror="document.title=1"><script>document.title=2</script>\r![a](b) **c**\x1b[2J'


def write_run(folder, sick, more=()):
    folder.mkdir(exist_ok=True)
    lines = []
    for step in range(1, 11):
        late = sick and step > 5
        line = {"step": step, "loss": 0.1, "reward": step / 10, "entropy": 0.1 if late else 1, "grad_norm": None}
        line |= {"rollout/logprob_mismatch": 0.1 if late else 0.01, "completions/clipped_ratio": 0.5 * late}
        line |= {"sampling/groups_generated": 10, "sampling/groups_useful": 1 if late else 5}
        line |= {"sampling/tokens_generated": 100, "sampling/tokens_useful": 60, "sampling/tokens_all_wrong": 30}
        lines.append(line | {"time/step": 4, "time/train": 3, "time/generate": 1} | dict.fromkeys(more, 1 / step))
    with write_lines(folder / "metrics.jsonl", lines).open("a") as file:
        file.write('{"step": 11, "lo')  # as a running job leaves it
    write_lines(
        folder / "samples.jsonl", [{"step": 1, "prompt": HOSTILE, "completions": [[HOSTILE, {"<b>": 1, "c": None}]]}]
    )
    return str(folder)


@pytest.fixture(scope="module")
def browser():
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("this needs chromium and chromedriver")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = [
        "headless",
        "disable-gpu",
        "disable-quic",
        "no-first-run",
        "disable-background-networking",
        "disable-component-update",
        "disable-sync",
        "host-resolver-rules=MAP * ~NOTFOUND",
    ]
    if os.geteuid() == 0:
        flags.append("no-sandbox")
    for flag in flags:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.mark.slow
def test_the_page_overlays_runs_warns_and_shows_a_models_text_as_text(tmp_path, browser):
    assert cli.main(["report", write_run(tmp_path / "well", False), write_run(tmp_path / "<sick>", True)]) == 0
    browser.get((tmp_path / "well" / "report.html").as_uri())

    def texts(selector):
        return [element.text for element in browser.find_elements("css selector", selector)]

    assert browser.title == "well, <sick> · megatron-grpo"
    starts = [
        "Entropy has collapsed",
        "The mismatch between",
        "Many completions are truncated: 50%",
        "Few groups are useful: 10%",
    ]
    assert all(text.startswith(f"<sick>: {start}") for text, start in zip(texts(".warning"), starts, strict=True))
    assert texts("#tokens span")[:3] == [
        "trained, with a signal: 60.0% (600 tokens)",
        "all wrong: 30.0% (300 tokens)",
        "expired, rejected or left over: 10.0% (100 tokens)",
    ]
    assert texts("#time span")[0] == "training: 75.0% (30 s)"
    assert texts("pre") == [HOSTILE.replace("\r", "").replace("\x1b", "")] * 4 and len(texts("script")) == 1
    widths = browser.execute_script("return [...document.images].map(image => image.naturalWidth)")
    assert len(widths) == len(texts("figcaption")) == 6 and all(widths)
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def marks_of(image):
    """The x of each mark in a chart, by its run and kind. The curves' points go by `points`."""
    chart = ElementTree.fromstring(base64.b64decode(image.get_attribute("src").partition(",")[2]))
    groups = {group.get("id", ""): group for group in chart.iterfind(".//{*}g")}
    marks = {name: group for name, group in groups.items() if name.startswith("faults")}
    (marks["points"], *_) = [group for group in chart.iterfind(".//{*}g[@clip-path]") if len(group) == 10]
    return {name: [use.get("x") for use in group.iterfind(".//{*}use")] for name, group in marks.items()}


@pytest.mark.slow
def test_faults_are_marked_at_their_steps_and_listed_as_text(tmp_path, browser):
    folders = [write_run(tmp_path / name, False) for name in "abc"]
    record_fault(tmp_path / "a", Fault(kind="stuck", step=4, rank=1, node="<b>", message=f"{HOSTILE}\nthe stack"))
    record_fault(tmp_path / "a", Fault(kind="killed", message="in the start-up", action="restarted"))
    record_fault(tmp_path / "c", Fault(kind="outage", step=7, message="the judge is down"))
    for number in range(1000):
        record_fault(tmp_path / "c", Fault(kind="worker", step=7 + number % 2, message=f"worker {number} died"))
    assert cli.main(["report", *folders]) == 0
    browser.get((tmp_path / "a" / "report.html").as_uri())

    def texts(selector):
        return browser.execute_script(
            "return [...document.querySelectorAll(arguments[0])].map(x => x.innerText)", selector
        )

    marks = marks_of(browser.find_element("css selector", "figure img"))
    x_of_step = dict(enumerate(marks.pop("points"), start=1))
    expected = {"faults of run 0: stuck": 4, "faults of run 2: outage": 7, "faults of run 2: worker": 8}
    assert marks == {name: [x_of_step[step]] for name, step in expected.items()}
    assert texts("#marks span")[1:] == ["✕ killed", "■ stuck", "▼ outage", "| worker"]

    counts = [text.partition(" Here")[0] for text in texts(".fault-counts")]
    assert counts == ["a: 1 killed, 1 stuck.", "b: none.", "c: 1 outage, 1,000 worker."]
    messages = texts(".faults td:nth-child(4)")
    assert len(messages) == 53 and messages[2] == "worker 999 died" and messages[-1] == "the judge is down"
    assert texts(".faults td:nth-child(3)")[:2] == ["before the job's first step", "step 4, rank 1, on <b>"]
    browser.find_element("css selector", "summary").click()
    assert texts(".faults pre") == [HOSTILE.replace("\r", "").replace("\x1b", "") + "\nthe stack"]


def test_of_a_thousand_faults_each_is_near_a_mark_that_is_as_grave():
    assert set(faults.MARKS) == set(get_args(FaultKind))
    rng = random.Random(0)
    kinds = list(faults.MARKS)
    thousand = [Fault(kind=rng.choice(kinds), step=rng.randint(1, 5000), message="") for _ in range(1000)]
    marked = faults.marked(thousand, 5000)
    assert len(marked) <= 40
    for fault in thousand:
        near = [kinds.index(mark.kind) for mark in marked if abs(mark.step - fault.step) < 5000 / 40]
        assert min(near) <= kinds.index(fault.kind)


def scored_log(step, split):
    """Two groups of two, in which the reward `right` is 1 for the second, and does not apply in the second group."""
    rows = []
    for group, index in ((0, 0), (0, 1), (1, 0), (1, 1)):
        rewards = {"right": None if group else index, HOSTILE: -step}
        text = f"{split} {step}.{group}.{index}"
        advantage = index - 0.5 if split == "train" else None
        rows.append(LoggedCompletion(group, HOSTILE, text, HOSTILE, "stop", 3, step / 10, rewards, advantage))
    rows[0].extras = {HOSTILE: HOSTILE}
    return CompletionLog(step, split, rows)


@pytest.mark.slow
def test_each_reward_has_a_curve_and_the_filter_finds_completions_by_step_and_score(tmp_path, browser):
    from selenium.webdriver.support.select import Select

    run = tmp_path / "a"
    run.mkdir()
    job(run, [*(scored_log(step, "train") for step in range(1, 11)), scored_log(10, "eval")])
    job(run, [scored_log(0, "eval")], None)
    curves = ["rewards/right/mean", "rewards/<b>/mean", "eval/rewards/right/mean", "rollout/correction_mean"]
    folders = [write_run(run, False, [*curves, "rewards/right/std"]), write_run(tmp_path / "b", False)]
    assert cli.main(["report", *folders]) == 0
    browser.get((run / "report.html").as_uri())

    def texts(selector):
        visible = "[...document.querySelectorAll(arguments[0])].filter(element => element.checkVisibility())"
        return browser.execute_script(f"return {visible}.map(element => element.innerText)", selector)

    def filtered(**fields):
        for name, value in fields.items():
            field = browser.find_element("name", name)
            if field.tag_name == "select":
                Select(field).select_by_index(value)
            else:
                field.clear()
                field.send_keys(value)
        return texts(".text")

    assert set(curves) < set(texts("figcaption")) and "rewards/right/std" not in texts("figcaption")
    assert texts(".held") == ["a: this page has all 48.", "b: this page has all 1."]
    assert len(filtered()) == 40 and texts("output") == ["Completions that match: 49. Groups: 25."]
    browser.find_element("id", "more").click()
    assert len(filtered()) == 49 and not texts("#more") and texts(".group h3")[-1] == "a · eval-1 · step 0 · group 1"
    plain = HOSTILE.replace("\r", "").replace("\x1b", "")
    assert set(texts(".prompt, .answer")) == {plain} and f"{plain} {plain}" in texts("small")
    assert browser.title == "a, b · megatron-grpo" and not browser.find_elements("css selector", ".group img")
    assert [text.split(".")[0] for text in filtered(first="3", last="4")] == ["train 4"] * 4 + ["train 3"] * 4
    assert filtered(least="0.35") == [f"train 4.{group}.{index}" for group in (0, 1) for index in (0, 1)]
    assert filtered(score=1) == ["train 4.0.1", "train 3.0.1"]
    assert filtered(least="", most="0") == ["train 4.0.0", "train 3.0.0"]
    assert filtered(first="", last="", split=2) == ["eval 10.0.0", "eval 0.0.0"]
    assert filtered(score=2, most="-0.5") == [f"eval 10.{group}.{index}" for group in (0, 1) for index in (0, 1)]
    assert filtered(run=2) == [] and filtered(split=0, most="") == [plain]
    assert browser.get_log("browser") == []


def test_a_long_runs_page_is_bounded_and_spread_over_its_steps(tmp_path, monkeypatch, capsys):
    def report(*arguments):
        assert cli.main(["report", str(tmp_path), *arguments]) == 0
        html = (tmp_path / "report.html").read_text()
        return html, [int(step) for step in re.findall(r'data-step="(\d+)"', html)]

    logs = [make_log(step, text=noise(step) + "<" * 30_000, rows=2) for step in range(1, 34)]
    for log in logs:
        log.rows[1] = LoggedCompletion(1, "p", "<" * 30_000, None, None, 1, None, {})
    job(tmp_path, logs, max_gib=1e-3)
    write_lines(tmp_path / "metrics.jsonl", [{"step": 1}])
    monkeypatch.setattr(page, "_COMPLETION_BYTES", 360_000)
    html, steps = report()
    assert len(html) < 370_000 and steps == [33, 25, 17, 9, 1] and "this page has 5 of 66" in html and "[...]" in html
    html, steps = report("--steps", "20", "21")
    assert steps == [21, 21, 20, 20] and "this page has all 4." in html
    assert cli.main(["report", str(tmp_path), "--steps", "2", "1"]) == 2 and "no step" in capsys.readouterr().err
    path = tmp_path / "completions" / "part-00000001.parquet"
    path.write_text("not ours")
    assert cli.main(["report", str(tmp_path)]) == 2 and f"{path} is damaged" in capsys.readouterr().err


def test_a_long_curve_is_thinned_but_keeps_its_spikes():
    thinned = charts.thinned({step: step % 7 for step in range(50_000)} | {12_345: 99, 12_346: -99})
    assert len(thinned) <= 600 and list(thinned) == sorted(thinned) and (thinned[12_345], thinned[12_346]) == (99, -99)


def test_a_folder_that_is_no_run_is_named(tmp_path, capsys):
    assert cli.main(["report", str(tmp_path)]) == 2 and "Give a run's output_dir" in capsys.readouterr().err
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\nnonsense\n')
    assert cli.main(["report", str(tmp_path)]) == 2 and "line 2" in capsys.readouterr().err


def test_tensorboard_shows_a_models_text_as_text(tmp_path):
    with open(os.devnull, "w") as console:
        reporter = Reporter(make_config(output_dir=tmp_path), console, active=True)
        reporter.start("cpu", 0)
        reporter.sample(Sample(1, HOSTILE, [(f"\n{HOSTILE}\n\n# d", {})]))
        reporter.finish("", "finished")
    (event,) = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tensors("completions/text_summary")
    html = markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert html.startswith("<pre><code>") and html.count("<") == 4 and "**c**" in html
