"""An engine's objects, known by the names of their classes, which works on any release."""

from functools import cache


def has_class(thing: object, fragment: str) -> bool:
    """Whether the name of one of its classes has this lower-case fragment."""
    return any(fragment in cls.__name__.lower() for cls in type(thing).__mro__)


@cache
def in_expert_layer(package: str, kind: type) -> bool:
    """Whether modules of this class come into being with an expert layer, or ahead of one."""
    names = (f"{cls.__module__}.{cls.__name__}".lower() for cls in kind.__mro__)
    return any(name.startswith(f"{package}.") and "moe" in name for name in names)
