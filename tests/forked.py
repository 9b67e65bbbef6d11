"""Start the launcher's ranks as forks of one process that has imported the libraries.

Imports take several times as long as a test's run. All else is as in a real job, and the tests that
start a command of their own, with `support.command`, also cover the launcher's own way.
"""

import multiprocessing
import os

from megatron_grpo.parallel.children import ProcessGroup

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        "megatron_grpo.evaluator",
        "megatron_grpo.trainer",
        "torch.utils.tensorboard",
        "transformers.models.auto.tokenization_auto",
        "vllm.v1.engine.llm_engine",
        "vllm.v1.worker.cpu_worker",
        "vllm.model_executor.models.llama",
    ]
)


class Group(ProcessGroup):
    def start(self, module, arguments, environment):
        self.members.append(rank := Rank(self.id, arguments, environment))
        return rank


class Rank:
    """As much of `subprocess.Popen` as the launcher uses."""

    console = None
    """A file for what the ranks print."""
    prepare = None
    """A function that each rank calls first, to put a fault in."""

    def __init__(self, group, arguments, environment):
        self._process = _SERVER.Process(target=_run, args=(group, *arguments, environment, Rank.console, Rank.prepare))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def kill(self):
        self._process.kill()

    def wait(self):
        self._process.join()


def _run(group, folder, rank, environment, console, prepare):
    import torch

    from megatron_grpo.rank import main

    os.setpgid(0, group)
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    os.dup2(os.open(console or os.devnull, os.O_WRONLY | os.O_APPEND), 1)
    if prepare:
        prepare()
    main(folder, rank, os.getppid())
