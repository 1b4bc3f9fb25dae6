"""From text to tokens."""

import functools
from pathlib import Path

import tokenizers

from tailrace.checkpoints.documents import document_path, read_tokenizer
from tailrace.checkpoints.files import REPAIR
from tailrace.core.errors import StartupError
from tailrace.text.vocabulary import Vocabulary

_FIRST_PIECE = 1 << 18


def open_tokenizer(location: Path) -> tokenizers.Tokenizer:
    text = read_tokenizer(location)
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more precise.
        path = document_path(location, "tokenizer.json")
        raise StartupError(f"{path} is not a tokeniser ({error}). {REPAIR}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._bos, self._location = vocabulary.bos, vocabulary.location
        self._inner = open_tokenizer(vocabulary.location)

    @functools.cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        """Spells a special token's text like any other."""
        tokenizer = open_tokenizer(self._location)
        tokenizer.encode_special_tokens = True
        return tokenizer

    def encode(
        self, text: str, *, add_special_tokens: bool, parse_special: bool = True
    ) -> list[int]:
        inner = self._inner if parse_special else self._literal
        # Only the batch form lets other threads run meanwhile.
        (encoding,) = inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        doubled_bos = add_special_tokens and encoding.special_tokens_mask[:1] == [1]
        return ids[1:] if doubled_bos and ids[:2] == [self._bos] * 2 else ids

    def encode_within(self, text: str, limit: int, **how: bool) -> tuple[list[int], bool]:
        """Gives up once the text is clearly over `limit` tokens, so that the work has a bound.

        Returns the tokens, and whether they are of the whole text.
        """
        length = _FIRST_PIECE
        while True:
            ids = self.encode(text[:length], **how)
            if length >= len(text) or len(ids) > limit + 64:
                return ids, length >= len(text)
            length *= 2
