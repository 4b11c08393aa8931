"""What a fault word says. It is zero, or a code below the tag of the layer that set it."""

BAD_EXPERT_ID = 1
MEANINGS = {BAD_EXPERT_ID: "an id names no expert"}
_CODES = 256


def fault_word(tag: int, code: int) -> int:
    return tag * _CODES + code


def tag_and_code(word: int) -> tuple[int, int]:
    return divmod(word, _CODES)
