"""What a process has converted, for its log and for our commands."""

from dsv41_moe.adapter.status.report import LayerReport, ModelReport

__all__ = ["LayerReport", "ModelReport"]
