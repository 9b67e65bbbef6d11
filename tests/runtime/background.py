"""The command line as a process of its own, for tests that signal it, kill it, or give it a rank's variables.

It is a fork of the process that has imported the libraries, and its ranks are forks of itself. So they are its
children, as a real launcher's are, and none of them has a cold start.
"""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from megatron_grpo import cli
from megatron_grpo.runtime import ranks
from tests.support import forked
from tests.support.runs import command, wait_until


class BackgroundJob:
    """`megatron-grpo train` with these settings, and with these variables added to its environment.

    Each of its ranks first calls `prepare`.
    """

    def __init__(self, settings, prepare=None, **variables):
        words = command(settings)[-2:]
        descriptor, self._errors = tempfile.mkstemp(".stderr", dir=Path(settings["output_dir"]).parent)
        os.close(descriptor)
        self._process = forked.fork(_main, words, os.environ | variables, self._errors, forked.stack, prepare)
        self.pid = self._process.pid

    @property
    def status(self):
        """None while it runs."""
        return self._process.exitcode

    def wait(self):
        """Returns its standard error, once it has ended."""
        wait_until(lambda: self.status is not None)
        return Path(self._errors).read_text()

    def kill(self):
        self._process.kill()
        self._process.join()


def _main(words, environment, errors, stack, prepare):
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(os.open(errors, os.O_WRONLY | os.O_APPEND), 2)

    forked.stack = stack
    forked.Rank.prepare = prepare
    forked.fork = _fork_this_process
    ranks.ChildProcesses = forked.Group
    sys.exit(cli.main(words))


def _fork_this_process(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process
