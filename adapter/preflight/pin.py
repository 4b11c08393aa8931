"""Write a pin for the installed engine, once it has shown that it behaves as we expect."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import msgspec
import torch

from dsv41_moe.adapter.drift.inspection import PLUGIN_NAME, triton_version
from dsv41_moe.adapter.drift.pin import Pin, built_in_pins, pin_of, read_pin
from dsv41_moe.adapter.drift.target import Installed
from dsv41_moe.adapter.engine import Engine, Rank
from dsv41_moe.adapter.files import require_out, write_json, write_out
from dsv41_moe.adapter.preflight.probe import Probe, run_probes
from dsv41_moe.adapter.process import run_together, scratch_folder
from dsv41_moe.adapter.settings import SWITCH, WAY_BACK
from dsv41_moe.kernels.moe import Refusal, has_kernels


class PinResult(msgspec.Struct, frozen=True):
    ok: bool
    path: str
    engine: str
    version: str
    commit: str | None
    triton: str
    differences: list[str]
    """From the newest built-in pin."""
    probes: list[Probe]


def _require_writable(out: Path) -> None:
    require_out(out, "pin")
    if out.exists() and out.stat().st_size and not _is_pin(out):
        raise Refusal(f"{out} exists, and is not a pin", "a new file", "choose another --out")


def _is_pin(path: Path) -> bool:
    try:
        read_pin(path)
    except Refusal:
        return False
    return True


def _triton_range(newest: Pin, gpu: bool) -> str:
    version = triton_version()
    if newest.allows_triton(version):
        return newest.triton
    if not gpu:
        raise Refusal(
            f"Triton is {version}, and there is no GPU here to try our kernels on",
            f"such a GPU, or a Triton within {newest.triton}",
            "run this command on an H100 or H200",
        )
    return f"=={version}"


def _probe(engine: Engine, candidate: Pin, ranks: int, gpu: bool) -> list[Probe]:
    """The ranks run on the CPU, so that one machine will do. A GPU adds a run of the kernels."""
    with scratch_folder() as folder:
        write_json(pin := folder / "pin.json", candidate)
        tensor, expert, alone = (Path(mkdtemp(dir=folder)) for _ in range(3))
        jobs = [
            ("cpu", [Rank(tensor, number, ranks), Rank(expert, number, ranks, True)])
            for number in range(ranks)
        ] + [("cuda", [Rank(alone)])] * gpu
        own = {SWITCH: "0", engine.target.allow_list: PLUGIN_NAME}  # each patches for itself
        calls = [
            (
                engine.environment(gpu=device != "cpu") | own,
                partial(run_probes, engine, places, str(pin), device),
            )
            for device, places in jobs
        ]
        return [probe for probes in run_together(calls) for probe in probes]


def run_pin(engine: Engine, out: Path, ranks: int, progress: Callable[[str], None]) -> PinResult:
    out = Path(os.path.realpath(out))
    _require_writable(out)
    installed, newest = Installed(engine.target), built_in_pins(engine.target)[-1]
    gpu = has_kernels(torch.device("cuda"))
    pin = pin_of(installed, _triton_range(newest, gpu))
    name = f"{engine.target.title} {installed.release}"
    progress(
        f"Loading marked weights into {name} on {ranks} ranks on the CPU"
        f"{', and on the GPU' if gpu else ''}, which takes about a minute"
    )
    probes = _probe(engine, pin, ranks, gpu)
    if failed := [probe for probe in probes if probe.fault]:
        raise Refusal(
            f"{name} failed {len(failed)} of {len(probes)} probes, so no pin was written. "
            f"The first is {failed[0]}: {failed[0].fault}",
            "layers that give the reference's output at every rank",
            f"install {engine.target.title} {newest.version}, or {WAY_BACK}",
        )
    write_out(out, pin, "pin")
    differences = newest.differences(installed)
    return PinResult(True, str(out), pin.engine, *pin.release, pin.triton, differences, probes)
