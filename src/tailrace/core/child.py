"""How a child process starts and ends."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator

_PR_SET_PDEATHSIG = 1
# Idle library threads spin, and would take cores from the kernels.
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "RAYON_NUM_THREADS"), "1")


def spawn(module: str, channel: socket.socket) -> subprocess.Popen[bytes]:
    # Not multiprocessing, which would run the user's script again. -P keeps their folder's files
    # from shadowing our imports, and a session of its own keeps the terminal's Ctrl-C away.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, str(channel.fileno())],
        pass_fds=[channel.fileno()],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
        env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path[1:]))},
    )


@contextlib.contextmanager
def ending_abruptly() -> Iterator[None]:
    """Ends the process without tidying up, which can hang once a device has failed."""
    try:
        with contextlib.suppress(ConnectionError, EOFError):  # The parent has gone.
            yield
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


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
