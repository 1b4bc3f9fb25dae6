"""Notices a generation that repeats itself without end."""

_CHECK_EVERY = 16


def is_looping(tokens: list[int], window: int) -> bool:
    """Whether the last `window` tokens are one block over and over, at least four times.

    The repeat must be exact, which leaves tables, code and lists alone: their rows differ.
    """
    if window < 2 or len(tokens) < window or (len(tokens) - window) % _CHECK_EVERY:
        return False
    recent = "".join(map(chr, tokens[-2 * window :]))
    tail = recent[-window:]
    period = tail.find(tail[: window // 2], 1)
    if period < 0 or len(recent) < 4 * period:
        return False
    span = recent[-max(window, 4 * period) :]
    return span[period:] == span[:-period]
