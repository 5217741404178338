"""The token sequence around an instruction, and its padding to a fixed length."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from groot_thor_ros.core.errors import InputError
from groot_thor_ros.core.files import Fields
from groot_thor_ros.core.types import Array

MAX_INSTRUCTION_TOKENS = 512
MAX_INSTRUCTION_CHARACTERS = 8192


@dataclass(frozen=True, eq=False)
class Prompt:
    """A padded sequence. Padding comes last, where causal attention keeps it from the other rows."""

    ids: Array
    """int64 [rows]."""
    order: Array
    """int64 [rows]: the image rows, then the text rows, then the padding."""
    image_rows: int
    length: int
    """Rows that are not padding."""


class Prompter:
    """Tokenises instructions, and lays them out with the images as training did."""

    def __init__(self, tokenizer_file: Path, formalize: bool) -> None:
        description = Fields.from_json(tokenizer_file)
        try:
            added = {token["content"]: token["id"] for token in description.items("added_tokens")}
            # Without its added tokens, the tokenizer gives ordinary text to a user who spells one out.
            stripped = {"added_tokens": [], "post_processor": None, "padding": None, "truncation": None}
            plain: Any = Tokenizer.from_str(json.dumps({**description.values, **stripped}))
            plain = plain.compile() if hasattr(plain, "compile") else plain  # tokenizers 1 encodes only so.
        except Exception as error:  # tokenizers raises nothing narrower.
            raise InputError(f"{tokenizer_file} is not a tokenizer: {error}") from None

        def special(name: str) -> int:
            if f"<|{name}|>" not in added:
                raise InputError(f"{tokenizer_file} has no token <|{name}|>")
            return added[f"<|{name}|>"]

        self._encode = lru_cache(maxsize=16)(lambda text: tuple(plain.encode(text).ids))
        self._formalize = formalize
        self._opening = [special("im_start"), *self._encode("user\n")]
        self._closing = [special("im_end"), *self._encode("\n")]
        self._frame = special("vision_start"), special("image_pad"), special("vision_end")

    def tokenize(self, instruction: str, limit: int = MAX_INSTRUCTION_TOKENS) -> tuple[int, ...]:
        """Raises InputError for an instruction past the limits: it is never cut short."""
        if not isinstance(instruction, str):
            raise InputError(f"the instruction must be text, not {type(instruction).__name__}")
        if len(instruction) > MAX_INSTRUCTION_CHARACTERS:
            raise InputError(
                f"the instruction has {len(instruction)} characters; the limit is {MAX_INSTRUCTION_CHARACTERS}"
            )
        if re.search("[\ud800-\udfff]", instruction):
            raise InputError("the instruction is not valid Unicode")
        tokens = self._encode(re.sub(r"[^\w\s]", "", instruction.lower()) if self._formalize else instruction)
        if len(tokens) > limit:
            raise InputError(f"the instruction has {len(tokens)} tokens; the limit is {limit}")
        return tokens

    def prompt(self, tokens: tuple[int, ...], frames: int, frame_tokens: int, capacity: int) -> Prompt:
        """The sequence for an instruction, padded as if it had `capacity` tokens."""
        assert len(tokens) <= capacity
        start, image, end = self._frame
        ids = [*self._opening, *[start, *[image] * frame_tokens, end] * frames, *tokens, *self._closing]
        padded = np.array(ids + ids[-1:] * (capacity - len(tokens)), dtype=np.int64)
        return Prompt(padded, np.argsort(padded != image, kind="stable"), frames * frame_tokens, len(ids))
