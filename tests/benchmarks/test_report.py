from xml.etree import ElementTree

import msgspec

from tests.adapter.bench import results
from tests.benchmarks import report


def test_the_benchmarks_json_becomes_tables_and_a_plot(tmp_path, capsys):
    paths = [tmp_path / name for name in ("model.json", "layers.json", "speed.svg")]
    for path, result in zip(paths, (results.MODEL, results.LAYERS), strict=False):
        path.write_bytes(msgspec.json.encode(result))
    report.main([str(paths[0]), str(paths[1]), f"--plot={paths[2]}"])
    lines = capsys.readouterr().out.splitlines()
    assert "| 96 | 20.0 | 30.0 | 25.0 | 1.50x | 1.25x | 50% | 1.04x |" in lines
    assert "| 384 | 20.0 |  |  |  |  | 75% |  |" in lines
    assert "Marlin did not run: `RuntimeError: no kernel image`" in lines
    assert "| v41-tp4 | 55 | 210 | 190 |" in lines
    assert "| Prefill | 2 | 8000 | 60.00 | 90.00 | 1.50x | 50.00 | 80.00 | 1.60x |" in lines
    assert {"v41-tp4", "Over vLLM's choice"} <= set(
        ElementTree.parse(paths[2]).getroot().itertext()
    )
