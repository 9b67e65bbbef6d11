"""Start a run once, strike it with faults at random moments, and compare it with one that was left alone.

PYTHONPATH=. python benchmarks/faults.py [--faults 30] [--engine-rank] [--slurm]

A tiny model trains on two ranks with vLLM, and a local server is its judge. Where kills.py starts the job again after
each kill, here nothing helps it. --slurm submits examples/slurm/cpu.sbatch to tools/local_slurm.sh, and needs root.
The exit status is 1 if the run fails, misses or misnames a fault, or ends with other weights.
"""

import argparse
import contextlib
import hashlib
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import yaml
from fault_kinds import KINDS, OUT_OF_MEMORY, Judge, Strike, Target
from kills import computed_metrics
from markdown_table import print_table

from megatron_grpo.runtime.faults import Fault, read_faults
from megatron_grpo.runtime.placement import disable_telemetry
from tests.support.runs import live_settings, make_model, merged, weights_of

ROOT = Path(__file__).resolve().parents[1]
TOLERANCE = 1e-4
TIMEOUT_SECONDS = 12
SAVE_STEPS = 3
# A fault may come during the start-up that follows another. Never so often in a row that the job rightly gives up.
EARLY_SHARE = 0.4
MOST_IN_A_ROW = 3


def write_config(folder: Path, judge: Judge, arguments: argparse.Namespace) -> Path:
    judging = {"base_url": judge.url, "model": "judge", "rubric": "any", "timeout": 2}
    settings = merged(
        live_settings(folder, make_model(folder / "model")),
        max_steps=arguments.steps,
        rewards=[{"function": "judge", "kwargs": judging}],
        loss={"function": f"{Path(__file__).with_name('fault_kinds.py')}:loss_that_may_run_out_of_memory"},
        rollout={"deterministic": True, "save": False, "max_completion_length": 8},
        parallel={"timeout": TIMEOUT_SECONDS},
        optimizer={"learning_rate": 1e-4},
        checkpoint={"save_steps": SAVE_STEPS, "keep": None},
        profile={"peak_tflops": 1},
    )
    if arguments.engine_rank:
        settings = merged(settings, rollout={"engine_devices": 1}, sampling={"max_staleness": 0})
    else:
        settings = merged(settings, parallel={"data": 2})
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    return folder / "config.yaml"


@contextlib.contextmanager
def local_slurm(folder: Path) -> Iterator[None]:
    tool = ROOT / "tools" / "local_slurm.sh"
    subprocess.run([tool, "start", folder], check=True, stdout=subprocess.DEVNULL)
    os.environ.update(SLURM_CONF=str(folder / "slurm.conf"), GLOO_SOCKET_IFNAME="lo")
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    try:
        yield
    finally:
        subprocess.run([tool, "stop", folder], check=True)


def start(config: Path, run: Path, on_slurm: bool) -> subprocess.Popen[bytes]:
    """The one command. Its output goes to a file beside the run."""
    settings = [str(config), "--output_dir", str(run)]
    output = run.with_suffix(".txt")
    command = [sys.executable, "-m", "megatron_grpo", "train", *settings]
    if on_slurm:
        command = ["sbatch", "--wait", f"--output={output}", "examples/slurm/cpu.sbatch", *settings]
    with output.open("a") as file:
        return subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file)


def seconds_taken(run: Path, start_time: float) -> float:
    """By the run's own last word, as `sbatch --wait` notices the end only after a while."""
    return (run / "status.json").stat().st_mtime - start_time


def planned_kinds(count: int, rng: random.Random) -> list[str]:
    """Each kind about equally often. Running out of memory comes last, so that bits can be compared up to there."""
    others = [kind for kind in KINDS if kind != OUT_OF_MEMORY]
    out_of_memory = min(2, count)
    kinds = [others[number % len(others)] for number in range(count - out_of_memory)]
    rng.shuffle(kinds)
    return kinds + [OUT_OF_MEMORY] * out_of_memory


def faults_of(run: Path) -> list[Fault]:
    """A warning that a step is slow comes with many faults, and is none of its own."""
    return [fault for fault in read_faults(run) if fault.kind != "slow"]


def strike_all(job: subprocess.Popen[bytes], target: Target, kinds: list[str], rng: random.Random) -> list[Strike]:
    """Strike once for each kind, and each time wait until the run has recorded a fault."""

    def wait_for(condition: Callable[[], object], seconds: float = 240) -> None:
        deadline = time.monotonic() + seconds
        while job.poll() is None and not condition() and time.monotonic() < deadline:
            time.sleep(0.02)

    strikes: list[Strike] = []
    in_a_row = 0
    for kind in kinds:
        may_be_early = kind in ("rank killed", "rank frozen") and 0 < in_a_row < MOST_IN_A_ROW
        if may_be_early and rng.random() < EARLY_SHARE:
            time.sleep(rng.uniform(3, 15))
        else:
            saved = target.saved_step()
            wait_for(lambda saved=saved: target.saved_step() > saved)
            time.sleep(rng.uniform(0, 1))
            in_a_row = 0
        if job.poll() is not None:
            break

        recorded = len(faults_of(target.run))
        strike = KINDS[kind](target, rng)
        strikes.append(strike)
        wait_for(lambda recorded=recorded: len(faults_of(target.run)) > recorded, seconds=90)
        in_a_row += strike.ends_ranks

        told = [fault.message.partition("\n")[0][:150] for fault in faults_of(target.run)[recorded:]]
        print(f"{len(strikes)}. {kind}: {told}", flush=True)
    return strikes


def print_faults(strikes: list[Strike], kinds: list[str], faults: list[Fault]) -> int:
    """A table by kind. Returns how many were named rightly."""
    rows = []
    all_right = 0
    for kind in KINDS:
        pairs = [(strike, fault) for name, strike, fault in zip(kinds, strikes, faults, strict=False) if name == kind]
        if not pairs:
            continue
        right = sum(strike.is_named_by(fault) for strike, fault in pairs)
        all_right += right
        seconds = statistics.median(fault.time - strike.time for strike, fault in pairs)
        rows.append([kind, str(len(pairs)), str(right), f"{seconds:.1f}"])
    print_table(["fault", "struck", "named rightly", "median seconds until named"], rows)
    return all_right


def checkpoint_digests(run: Path, step: int) -> list[str]:
    """Of the weights and of Adam's state."""
    files = sorted(run.glob(f"checkpoints/iter_{step:07d}/*.distcp"))
    assert files, f"{run} has no checkpoint of step {step}"
    return [hashlib.sha256(path.read_bytes()).hexdigest() for path in files]


def largest_difference(first: Path, second: Path) -> float:
    theirs = weights_of(second)
    return max((weight - theirs[name]).abs().max().item() for name, weight in weights_of(first).items())


def compare(alone: Path, struck: Path, model: Path, last_step: int) -> bool:
    """Print how the runs differ, and return whether that is as little as promised."""
    exact_step = min((fault.saved_step for fault in faults_of(struck) if fault.budget), default=last_step)
    same_bits = checkpoint_digests(alone, exact_step) == checkpoint_digests(struck, exact_step)
    same_figures = computed_metrics(alone)[:exact_step] == computed_metrics(struck)[:exact_step]
    print(f"Up to step {exact_step}, with the first token budget: same bits {same_bits}, same figures {same_figures}.")

    difference = largest_difference(alone / "hf", struck / "hf")
    moved = largest_difference(alone / "hf", model)
    print(f"After step {last_step}, weights differ by at most {difference:.2g}. Training moved them by {moved:.2g}.")
    return same_bits and same_figures and difference <= TOLERANCE


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--steps", type=int, default=300, help="the run must outlast the faults")
    parser.add_argument("--engine-rank", action="store_true", help="one rank trains, and the other has the engine")
    parser.add_argument("--slurm", action="store_true", help="on two nodes of a private SLURM")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="keep the runs here")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    disable_telemetry()
    rng = random.Random(arguments.seed)
    kinds = planned_kinds(arguments.faults, rng)

    with contextlib.ExitStack() as stack:
        folder = (arguments.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))).absolute()
        folder.mkdir(exist_ok=True)
        judge = stack.enter_context(Judge())
        config = write_config(folder, judge, arguments)
        target = Target(folder / "struck", judge, arguments.engine_rank)
        if arguments.slurm:
            stack.enter_context(local_slurm(folder / "slurm"))

        alone = folder / "alone"
        start_time = time.time()
        if start(config, alone, arguments.slurm).wait():
            raise SystemExit(alone.with_suffix(".txt").read_text())
        alone_seconds = seconds_taken(alone, start_time)

        start_time = time.time()
        job = start(config, target.run, arguments.slurm)
        stack.callback(job.kill)
        strikes = strike_all(job, target, kinds, rng)
        if job.wait():
            raise SystemExit(target.run.with_suffix(".txt").read_text()[-5000:])
        struck_seconds = seconds_taken(target.run, start_time)

        faults = faults_of(target.run)
        right = print_faults(strikes, kinds, faults)
        print(f"{len(strikes)} faults were struck, {len(faults)} recorded, and {right} named rightly.")
        same = compare(alone, target.run, folder / "model", arguments.steps)

    lost = struck_seconds - alone_seconds
    print(
        f"Left alone the run took {alone_seconds:.0f} s, and struck {struck_seconds:.0f} s: "
        f"{lost / struck_seconds:.0%} of the time was lost, or {lost / len(strikes):.0f} s for each fault."
    )
    return 0 if same and right == len(faults) == arguments.faults else 1


if __name__ == "__main__":
    sys.exit(main())
