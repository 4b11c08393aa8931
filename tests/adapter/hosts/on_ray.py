"""Run an engine's module as the driver of a Ray of its own, whose node has none of our variables.

Ray would look for its address through a public one, and its API server would ask the clouds'
metadata addresses who they are, even with usage statistics off. Neither happens here.
"""

import os
import runpy
import sys
from unittest import mock

if __name__ == "__main__":
    os.environ |= {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # one node, at the loopback address
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_DEDUP_LOGS": "0",
        "RAY_worker_niceness": "0",
        "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_memory_monitor_refresh_ms": "0",
    }
    import ray

    del sys.argv[0]
    folder = sys.argv.pop(0)
    withheld = "DSV41_MOE", "CUDA_VISIBLE_DEVICES"  # the second would hide the pretended GPUs
    ours = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith(withheld)}
    with mock.patch("ray._private.node.Node.start_api_server"):
        started = ray.init(
            "local",
            num_cpus=4,
            num_gpus=2,
            resources={"TPU": 0},
            object_store_memory=100 << 20,
            include_dashboard=False,
            _temp_dir=folder,
        )
    os.environ |= ours | {"RAY_ADDRESS": started.address_info["gcs_address"]}
    sys.excepthook = sys.__excepthook__  # Ray's waits for a Ray that a failed SGLang has ended
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
