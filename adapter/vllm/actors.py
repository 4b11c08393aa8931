"""A hook where vLLM starts its engine cores as Ray actors, which get only some of its variables.

Its Ray workers get all the variables of their core.
"""

from typing import Any

from dsv41_moe.adapter.drift.actors import variables_for_actors
from dsv41_moe.adapter.drift.inspection import Inspection
from dsv41_moe.adapter.drift.patch import Function, Hooks
from dsv41_moe.adapter.vllm.target import ACTORS


def hooks(_: Inspection) -> Hooks:
    return {f"{ACTORS}:get_env_vars_to_copy": _with_ours}


def _with_ours(stock: Function, **kwargs: Any) -> Any:
    names = {*variables_for_actors(), *(kwargs.pop("additional_vars", None) or ())}
    return stock(additional_vars=names, **kwargs)
