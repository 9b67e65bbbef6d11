"""The progress display."""

import os
import pty
import termios

from megatron_grpo.metrics.progress import ProgressBar


def test_a_terminal_gets_a_bar_with_reward_and_time_left():
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    with open(terminal, "w") as console:
        progress = ProgressBar(console, steps=4)
        progress.step(1, {"reward": 0.25, "time/step": 20.1})
        progress.say("a \x1b[2Jnotice")
        progress.close()
        shown = b""
        while b"notice" not in shown:
            shown += os.read(screen, 4096)
    os.close(screen)
    assert b"\rstep 1/4 |" in shown and b"reward 0.25  20.1 s/step  01:00 left" in shown
    assert b"\x1b[2J" not in shown
