"""The tokens that a model is made to read, whatever it would have said."""

import hashlib
import os
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from dsv41_moe.adapter.files import read_json
from dsv41_moe.kernels.refusal import Refusal

MAX_TOKENS = 1024
MAX_ID = 2**31 - 1
Token = Annotated[int, msgspec.Meta(ge=0, le=MAX_ID)]
Tokens = Annotated[list[Token], msgspec.Meta(min_length=2, max_length=MAX_TOKENS)]


class Tape(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: Literal[1]
    tokens: Tokens
    sha256: str | None = None

    def up_to(self, position: int) -> list[int]:
        if position >= len(self.tokens):
            found = f"--position is {position}, and the tape has {len(self.tokens)} tokens"
            raise Refusal(found, "a token of the tape", "lower --position")
        return self.tokens[: position + 1]


def sha256(tokens: list[int]) -> str:
    """Of the tokens in decimal, with commas between them."""
    return hashlib.sha256(",".join(map(str, tokens)).encode()).hexdigest()


BUILT_IN = Tape(
    1,
    [3 + (index * index + 7 * index) % 251 for index in range(129)],
    "80a51db678d48fa97273fc440eceffe8aa6830d72773b64dbf71765969e077a6",
)


def read_tape(path: Path | None) -> Tape:
    """The built-in tape or a file's, which may be a bare list; a refusal if it breaks its pin."""
    tape = BUILT_IN
    if path is not None:
        path = Path(os.path.expanduser(path))
        required = f'2 to {MAX_TOKENS} token ids, as [...] or {{"format": 1, "tokens": [...]}}'
        found: Tape | list[int] = read_json(path, Tape | Tokens, required, "correct --tape")  # type: ignore[arg-type]
        tape = found if isinstance(found, Tape) else Tape(1, found)
    if tape.sha256 is not None and tape.sha256.strip().lower() != sha256(tape.tokens):
        raise Refusal(
            f"the tokens of {path or 'the built-in tape'} have the sha256 {sha256(tape.tokens)}",
            f"{tape.sha256:.80}, which is pinned",
            "restore the tokens, or pin the new ones",
        )
    return tape
