"""Commands as real processes, to be signalled. Each is forked from one that has the imports."""

import multiprocessing
import os
import sys
import time
from pathlib import Path

from trainer.cli.main import main

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["pytest", "trainer.cli.app", "trainer.core.tools.commands.run", "orbax.checkpoint"]
)

# A run with every kind of state: statistics, dropout's keys, a schedule, targets and a best step.
RECIPE = """
extends = "digits"
run = { steps = 3000, batch_size = 32 }
model = { hidden = [32], dropout = 0.1, batch_norm = true }
targets = { old = { kind = "periodic", every = 13 } }
eval = { every = 170, batch_size = 512 }
checkpoint = { every = 110, keep = 2 }
log = { every = 7 }
"""


def _run(words, log, environment):
    os.environ.clear()
    os.environ.update(environment)
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.argv = ["forked", *words]
    main()


class Command:
    """`trainer` with these words. What it prints goes to the file `log`."""

    def __init__(self, *words, log="log", **environment):
        self._log = Path(log).absolute()
        self._log.write_text("")
        arguments = [str(word) for word in words], self._log, os.environ | environment
        self._process = _FORKS.Process(target=_run, args=arguments, daemon=True)
        self._process.start()

    @property
    def said(self):
        return self._log.read_text()

    def wait(self, seconds):
        self._process.join(seconds)

    def wait_for(self, condition):
        """Or for the command to end."""
        deadline = time.monotonic() + 300
        while self._process.is_alive() and not condition():
            assert time.monotonic() < deadline, self.said
            self.wait(0.002)

    def send(self, signal):
        if self._process.is_alive():
            os.kill(self._process.pid, signal)

    def ended(self, *statuses):
        """Its status, which must be among these. That after SIGKILL is -9."""
        self.wait(600)
        assert self._process.exitcode in statuses, self.said
        return self._process.exitcode
