from msgspec.structs import replace

from dsv41_moe.adapter.status import Decline, LayerReport, ModelReport, RankReport

IDENTITY = {"DSV41_MOE_TUNE": "False"}


def report(rank, ledger, *, identity=IDENTITY, numeric_class="fp8", reason="not MXFP4"):
    """A target of two layers, and a draft whose layers have the same names."""
    layers = [
        LayerReport(f"layers.{index}", tag, "fp8", "hopper", numeric_class, 0, 0, 0)
        for tag, index in enumerate((2, 10, 2))
    ]
    models = [
        ModelReport("Target", layers[:2], [], 0, []),
        ModelReport("Draft", layers[2:], [Decline("layers.10", reason)], 0, []),
    ]
    return RankReport(rank, identity, models, ledger.address)


def out_of_reach(near, relay=None):
    """The same rank, as another host sees it."""
    return replace(near, ledger=replace(near.ledger, process=2**30), relay=relay or near.relay)
