"""Ends a scoring process together with all that it started.

Run as a script, it does so when its standard input closes: that is, when the job dies, however it dies.
It imports little, since one is started beside every scoring process.
"""

import os
import signal
import sys
from contextlib import suppress


def end_family(leader: int) -> None:
    """Kill the leader's process group, and its descendants that have left the group."""
    import psutil

    with suppress(ProcessLookupError, PermissionError, psutil.Error):
        os.killpg(leader, signal.SIGSTOP)  # so that it starts no more
        for process in psutil.Process(leader).children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


if __name__ == "__main__":
    for stop in (signal.SIGINT, signal.SIGTERM):  # a scheduler sends these to every process of a job
        signal.signal(stop, signal.SIG_IGN)
    sys.stdin.buffer.read()
    end_family(int(sys.argv[1]))
