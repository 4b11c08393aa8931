"""A hook where SGLang starts its schedulers as Ray actors, which get none of its variables."""

from typing import Any

from dsv41_moe.adapter.drift.actors import variables_for_actors
from dsv41_moe.adapter.drift.inspection import Inspection
from dsv41_moe.adapter.drift.patch import Function, Hooks
from dsv41_moe.adapter.sglang.target import ACTORS


def hooks(_: Inspection) -> Hooks:
    return {f"{ACTORS}:SchedulerActor.options": _with_ours}


def _with_ours(stock: Function, **options: Any) -> Any:
    """Ray adds an actor's own environment to its job's."""
    return stock(runtime_env={"env_vars": variables_for_actors()}, **options)
