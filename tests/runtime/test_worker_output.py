"""What workers print reaches the rank's log without keys."""

import os
import threading

from megatron_grpo.runtime import worker_output

KEY = "made-up-key-2718"


def test_a_key_that_two_reads_share_is_not_logged(capfd):
    reader, writer = os.pipe()
    first_line = "." * (2**16 - 20) + "\n"
    printed = f"{first_line}the key is {KEY} here\nno line end".encode()
    assert 2**16 - len(KEY) < printed.index(KEY.encode()) < 2**16

    def write():
        with open(writer, "wb") as pipe:
            pipe.write(printed)

    threading.Thread(target=write).start()
    worker_output._copy_to_log(reader, (KEY,))
    os.close(reader)
    assert capfd.readouterr().err == f"{first_line}the key is <redacted> here\nno line end"
