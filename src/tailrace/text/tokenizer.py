"""From text to tokens."""

import tokenizers

from tailrace.checkpoints.files import REPAIR, read_text
from tailrace.core.errors import StartupError
from tailrace.text.vocabulary import Vocabulary

_FIRST_PIECE = 1 << 18


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._bos = vocabulary.bos
        try:
            self._inner = tokenizers.Tokenizer.from_str(read_text(vocabulary.path))
        except Exception as error:  # The library raises nothing more precise.
            raise StartupError(
                f"{vocabulary.path} is not a tokeniser ({error}). {REPAIR}"
            ) from None
        self._inner.no_truncation()
        self._inner.no_padding()

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Only the batch form lets other threads run meanwhile.
        (encoding,) = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        doubled_bos = add_special_tokens and encoding.special_tokens_mask[:1] == [1]
        return ids[1:] if doubled_bos and ids[:2] == [self._bos] * 2 else ids

    def encode_within(
        self, text: str, limit: int, *, add_special_tokens: bool
    ) -> tuple[list[int], bool]:
        """Gives up once the text is clearly over `limit` tokens, so that the work has a bound.

        Returns the tokens, and whether they are of the whole text.
        """
        length = _FIRST_PIECE
        while True:
            ids = self.encode(text[:length], add_special_tokens=add_special_tokens)
            if length >= len(text) or len(ids) > limit + 64:
                return ids, length >= len(text)
            length *= 2
