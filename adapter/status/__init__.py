"""What each rank converted and has done since: for its log, its metrics and its fault check."""

from dsv41_moe.adapter.status.board import Board, Fault
from dsv41_moe.adapter.status.report import (
    Decline,
    LayerReport,
    ModelReport,
    RankReport,
    decode_reports,
)

__all__ = [
    "Board",
    "Decline",
    "Fault",
    "LayerReport",
    "ModelReport",
    "RankReport",
    "decode_reports",
]
