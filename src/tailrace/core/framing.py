"""Messages over a byte stream: a four-byte length, then MessagePack."""

from typing import Any, Generic, TypeVar

import msgspec

Message = TypeVar("Message")

HEADER_BYTES = 4
_encoder = msgspec.msgpack.Encoder()


def frame(message: object) -> bytes:
    body = _encoder.encode(message)
    return len(body).to_bytes(HEADER_BYTES, "little") + body


class Unframer(Generic[Message]):
    def __init__(self, message_type: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(message_type)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        """Returns the messages that `data` completes."""
        buffer = self._buffer
        buffer += data
        messages = []
        while len(buffer) >= HEADER_BYTES:
            end = HEADER_BYTES + int.from_bytes(buffer[:HEADER_BYTES], "little")
            if len(buffer) < end:
                break
            messages.append(self._decoder.decode(buffer[HEADER_BYTES:end]))
            del buffer[:end]
        return messages
