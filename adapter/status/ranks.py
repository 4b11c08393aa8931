"""What ranks tell one another, and whether they are alike.

They go through torch's key-value store. A collective would hang on a rank that has no plugin.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import msgspec
from torch import distributed

from dsv41_moe.adapter.settings import SWITCH
from dsv41_moe.adapter.status import ledger, relay
from dsv41_moe.adapter.status.report import RankReport, Relay
from dsv41_moe.kernels.refusal import Refusal

PATIENCE = timedelta(minutes=10)
Identity = Mapping[str, str]
"""All that must be the same in each of a server's processes, by the name that a refusal gives."""
_REQUIRED = "the same settings, pin and numeric class in every process"


def _store() -> Any:
    world: Any = distributed.group.WORLD
    return distributed.PrefixStore("dsv41_moe", world.get_group_store())  # type: ignore[attr-defined]


def own_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def absent(who: str) -> Refusal:
    return Refusal(
        f"{who} runs without the plugin: {SWITCH} is off there, a check failed, or it is missing",
        _REQUIRED,
        f"give every process the same installation and {SWITCH} variables",
    )


def require_alike(identities: Iterable[tuple[str, Identity]]) -> None:
    """Each is compared with the first process that has the same entry."""
    firsts: dict[str, tuple[str, str]] = {}
    for who, identity in identities:
        for name, value in identity.items():
            first, theirs = firsts.setdefault(name, (who, value))
            if value != theirs:
                raise Refusal(
                    f"{name} is {value:.200} on {who}, and {theirs:.200} on {first}",
                    _REQUIRED,
                    f"give every process the same installation, GPU and {SWITCH} variables",
                )


def meet(ranks: Sequence[int], identity: Identity) -> None:
    """Refuse unless all the `ranks` of a layer are here, and are alike."""
    if len(ranks) == 1 or not distributed.is_initialized():
        return
    store = _store()
    meeting = store.add(f"meetings/{own_rank()}", 1)
    store.set(f"identity/{meeting}/{own_rank()}", msgspec.json.encode(identity))
    identities = []
    for rank in ranks:
        key = f"identity/{meeting}/{rank}"
        try:
            store.wait([key], PATIENCE)
        except RuntimeError:
            raise absent(f"rank {rank}") from None
        identities.append((f"rank {rank}", msgspec.json.decode(store.get(key))))
    require_alike(identities)


def publish(report: RankReport) -> None:
    if distributed.is_initialized():
        here = msgspec.structs.replace(report, host=ledger.this_host())
        _store().set(f"report/{report.rank}", msgspec.json.encode(here))


def gather(*, wait: bool = False) -> list[RankReport]:
    """Once the models have loaded, every rank's report, or a refusal if some lack our layers.

    `wait` is for ranks that may still be loading.
    """
    if not distributed.is_initialized():
        return []
    store = _store()
    keys = [f"report/{rank}" for rank in range(distributed.get_world_size())]
    silent = [rank for rank, key in enumerate(keys) if not store.check([key])]
    published = (store.get(key) for rank, key in enumerate(keys) if rank not in silent)
    reports = [msgspec.json.decode(each, type=RankReport) for each in published]
    if not silent or not any(report.ledger for report in reports):
        return reports
    if not wait:
        raise absent(f"rank {silent[0]}")
    with suppress(RuntimeError):
        store.wait(keys, PATIENCE)
    return gather()


def with_relays(reports: Sequence[RankReport], *, read_elsewhere: bool = False) -> list[RankReport]:
    """If the server spans hosts, each host's first rank starts a relay, which its reports name.

    Every rank must call this. `read_elsewhere` is for a reader that may be on a host with no rank.
    """
    hosts = {report.host for report in reports}
    store = _tcp_store() if len(hosts) > 1 or (hosts and read_elsewhere) else None
    if store is None:
        return list(reports)
    relays: dict[int, Relay] = {}
    for host in hosts:
        near = {each.rank: each.ledger for each in reports if each.ledger and each.host == host}
        if near:
            first = min(near)
            relays |= dict.fromkeys(near, Relay(store.host, store.port, near[first].name))
            if first == own_rank():
                relay.start(relays[first], tuple(near.values()))
    return [msgspec.structs.replace(each, relay=relays.get(each.rank)) for each in reports]


def _tcp_store() -> Any:
    """None if the ranks met through a file, as they do only on one host."""
    store = _store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store if hasattr(store, "port") else None


def require_one_server(reports: Sequence[RankReport], who: str, identity: Identity) -> None:
    """Refuse ranks that differ from one another or from `who`, if any has a layer of ours."""
    if any(report.ledger for report in reports):
        theirs = [(f"rank {each.rank}", each.identity | each.numeric_classes()) for each in reports]
        require_alike([(who, identity), *theirs])
