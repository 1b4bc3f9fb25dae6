"""What every child process of the engine does first."""

import contextlib
import ctypes
import os
import signal
import socket
import sys
import threading

_PR_SET_PDEATHSIG = 1


def adopt() -> socket.socket:
    """Ties this process's life to its parent's, and returns the socket to the parent."""
    # The parent decides when to stop: a signal sent to the whole service must let it drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform == "linux":  # This reaches even a process that is stopped.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()
    return socket.socket(fileno=int(sys.argv[1]))


def _exit_when_stdin_closes() -> None:
    with contextlib.suppress(OSError):
        os.read(0, 1)
    os._exit(0)
