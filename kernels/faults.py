"""What a fault word says. It is zero, or a code below the tag of the layer that set it."""

BAD_EXPERT_ID = 1
NO_WEIGHTS = 2
"""The host finds this one, from the counters."""
MEANINGS = {
    BAD_EXPERT_ID: "an id names no expert",
    NO_WEIGHTS: "it ran on weights that were half reloaded, refused or discarded",
}
_CODES = 256


def fault_word(tag: int, code: int) -> int:
    return tag * _CODES + code


def tag_and_code(word: int) -> tuple[int, int]:
    return divmod(word, _CODES)
