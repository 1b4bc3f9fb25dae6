"""The worker's end of the socket. Sending never blocks, however slow the engine is to read."""

import selectors
import socket
import time

from tailrace.core.framing import Unframer, frame
from tailrace.core.protocol import Command, Event, Heartbeat

_HEARTBEAT_SECONDS = 0.25
_READ_BYTES = 1 << 16
_MOST_READS = 64  # In one call, so that a flood of commands cannot hold up a step.


class Link:
    """Raises ConnectionError once the engine has gone.

    What waits to be sent is bounded, because a job whose output is not read gets parked.
    """

    def __init__(self, channel: socket.socket) -> None:
        channel.setblocking(False)
        self._channel = channel
        self._commands = Unframer[Command](Command)
        self._unsent = bytearray()
        self._last_sent = time.monotonic()
        self._selector = selectors.PollSelector()
        self._selector.register(channel, selectors.EVENT_READ)

    def send(self, event: Event) -> None:
        self._unsent += frame(event)
        self._last_sent = time.monotonic()
        self._flush()

    def beat(self) -> None:
        """Tells the engine that work is advancing, unless it has heard lately."""
        if time.monotonic() - self._last_sent > _HEARTBEAT_SECONDS and not self._unsent:
            self.send(Heartbeat())

    def receive(self, timeout: float | None = 0) -> list[Command]:
        if timeout != 0:
            writing = selectors.EVENT_WRITE if self._unsent else 0
            self._selector.modify(self._channel, selectors.EVENT_READ | writing)
            self._selector.select(timeout)
        if self._unsent:
            self._flush()
        commands = []
        for _ in range(_MOST_READS):
            try:
                data = self._channel.recv(_READ_BYTES)
            except BlockingIOError:
                break
            if not data:
                raise ConnectionResetError
            commands += self._commands.feed(data)
        return commands

    def _flush(self) -> None:
        try:
            sent = self._channel.send(self._unsent)
        except BlockingIOError:
            return
        del self._unsent[:sent]
