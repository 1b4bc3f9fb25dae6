"""The server's log, written by a thread so that a stalled terminal or pipe stalls no request."""

import atexit
import json
import logging
import os
import queue
import threading
from datetime import UTC, datetime

_MOST_LINES = 10_000


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": getattr(record, "event", None) or record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _Background(logging.Handler):
    """Drops lines rather than wait, and says how many."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str | None] = queue.Queue(_MOST_LINES + 1)
        self._dropped = 0
        self._writer = threading.Thread(target=self._write, name="tailrace-log", daemon=True)
        self._writer.start()
        atexit.register(self._finish)

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= _MOST_LINES - 1:
            self._dropped += 1
            return
        if self._dropped:
            notice = {"msg": f"{self._dropped} log lines were dropped", "levelname": "WARNING"}
            self._lines.put_nowait(self.format(logging.makeLogRecord(notice)))
            self._dropped = 0
        self._lines.put_nowait(self.format(record))

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            data = f"{line}\n".encode(errors="backslashreplace")
            try:
                while data:
                    data = data[os.write(2, data) :]
            except OSError:  # Nobody is listening.
                continue

    def _finish(self) -> None:
        self._lines.put_nowait(None)
        self._writer.join(timeout=1)


def configure(as_json: bool) -> None:
    handler = _Background()
    plain = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_Json() if as_json else plain)
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("tailrace").setLevel(logging.INFO)
