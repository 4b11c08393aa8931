"""`sglang serve` with dummy weights, beside a second plugin of the tests' own."""

from dsv41_moe.adapter.sglang.driver import Sglang
from tests.adapter.server import launch
from tests.paths import python_path

SMALL = (
    "--load-format=dummy",
    "--skip-tokenizer-init",
    "--skip-server-warmup",
    "--context-length=4096",
    "--max-total-tokens=16384",
    "--max-running-requests=8",
    "--chunked-prefill-size=512",
    "--attention-backend=triton",
    "--sampling-backend=pytorch",
    "--grammar-backend=none",
)
ON_A_CPU = ("--device=cpu", "--disable-overlap-schedule")
PROBE = "tests.adapter.sglang.probe:register"
STAND_INS = "dsv41_moe.adapter.sglang.scheduler:install_stand_ins"


def plugin_folder(folder, plugin=STAND_INS):
    """For PYTHONPATH."""
    metadata = folder / "plugins/rig-0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: rig\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[sglang.srt.plugins]\nrig = {plugin}\n")
    return metadata.parent


def serve(folder, config, *flags, gpu, plugin=STAND_INS, path=(), through=(), **variables):
    """`path` has folders that come ahead of the installed packages."""
    folders = python_path(*path, plugin_folder(folder, plugin))
    variables = Sglang().environment(gpu=gpu) | variables | {"PYTHONPATH": folders}
    command = ["sglang.launch_server", f"--model-path={folder}", *SMALL, *(() if gpu else ON_A_CPU)]
    return launch(folder, config, [*through, *command, *flags], variables)
