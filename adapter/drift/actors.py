"""Our variables in Ray's actors, whose environment is their node's and not their driver's."""

import os

from dsv41_moe.adapter.settings import SWITCH
from dsv41_moe.kernels.refusal import Refusal


def variables_for_actors() -> dict[str, str]:
    """The switch is always among them, so that an actor can tell that its driver has the plugin."""
    os.environ.setdefault(SWITCH, "1")
    return {name: value for name, value in os.environ.items() if name.startswith(SWITCH)}


def require_variables_from_driver() -> None:
    """A driver that is turned off has no hook, and so cannot turn its actors off."""
    if SWITCH not in os.environ:
        raise Refusal(
            f"the driver of this Ray actor runs without the plugin: {SWITCH} is off there, "
            "a check failed, or it is missing",
            "the plugin either on or off in every process",
            f"give every node the same installation, or set {SWITCH}=0 on each before `ray start`",
        )
