"""Markdown tables and a plot from the output of `dsv41-moe bench --json`.

python -m tests.benchmarks.report RESULT.json... [--plot FILE.svg]

The plot is of the first result that has single layers, under its first routing.
"""

import argparse
import json
from pathlib import Path

NAMES = {
    "ours": "Ours",
    "humming": "Humming",
    "humming-bf16": "Humming in bf16",
    "flashinfer": "FlashInfer",
    "marlin": "Marlin",
}
COLOURS = "#0969da", "#cf5c00", "#1a7f37", "#8250df", "#bf3989", "#57606a"


def arm_name(arm, result):
    engine = "vLLM" if "vllm" in result["versions"] else "SGLang"
    return NAMES.get(arm, engine)


def table(rows, text_columns=0):
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    rule = ["---" if index < text_columns else "---:" for index in range(len(headings))]
    lines = [headings, rule, *([row.get(heading, "") for heading in headings] for row in rows)]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def times(ratio):
    return "" if ratio is None else f"{ratio:.2f}x"


def speed_row(point, result):
    row = {"Rows": point["rows"]}
    row |= {f"{arm_name(n, result)}, µs": f"{arm['us']:.1f}" for n, arm in point["arms"].items()}
    row[f"Over {arm_name('stock', result)}"] = times(point["ratio"])
    row["Over the fastest"] = times(point["peer_ratio"])
    row["Share of floor"] = f"{point['floor_share']:.0%}"
    if point["plans"]:
        row["Built in over the best plan"] = times(point["plans"]["ratio"])
    return row


def spans(result, field, form):
    """For each shape and arm, the least and the most of a figure."""
    rows = []
    for shape in result["shapes"]:
        row = {"Shape": shape["shape"]}
        for arm in ("ours", *shape["kernels"]):
            values = [point["arms"].get(arm, {}).get(field) for point in shape["points"]]
            if values := [value for value in values if value is not None]:
                ends = dict.fromkeys(format(end(values), form) for end in (min, max))
                row[arm_name(arm, result)] = " to ".join(ends)
        rows.append(row)
    return table(rows, 1)


def by_routing(shape):
    routings = dict.fromkeys(point["routing"] for point in shape["points"])
    return {name: [p for p in shape["points"] if p["routing"] == name] for name in routings}


def layer_sections(result):
    yield "## Speed"
    yield (
        f"As geometric means: {times(result['mean_ratio'])} over {arm_name('stock', result)}, "
        f"and {times(result['mean_peer_ratio'])} over the fastest peer."
    )
    for shape in result["shapes"]:
        for routing, points in by_routing(shape).items():
            yield f"### {shape['shape']}" + ("" if routing == "skewed" else f", {routing} routing")
            yield table([speed_row(point, result) for point in points])
        kernels = (f"{arm_name(arm, result)}: `{name}`" for arm, name in shape["kernels"].items())
        yield ". ".join([f"Ours: {shape['precision']} activations", *kernels]) + "."
        for arm, cause in shape["unavailable"].items():
            yield f"{arm_name(arm, result)} did not run: `{cause.splitlines()[0]}`"
    yield from ("## Host time of an eager call, µs", spans(result, "host_us", ".0f"))
    yield from ("## Error", spans(result, "error", ".2%"), "## Memory")
    heading = "Converted weights over the checkpoint's bytes"
    sizes = [{"Shape": s["shape"], heading: f"{s['weight_ratio']:.4f}"} for s in result["shapes"]]
    yield table(sizes, 1)


def gpu_cells(ms, result):
    if not ms:
        return {}
    cells = {f"{arm_name(name, result)}, GPU ms": f"{each:.2f}" for name, each in ms.items()}
    return cells | {"GPU ratio": times(ms["stock"] / ms["ours"])}


def model_sections(result):
    yield "## A whole model"
    rows = [
        {"Step": step["kind"].title(), "Requests": step["requests"], "Tokens": step["tokens"]}
        | {f"{arm_name(name, result)}, ms": f"{ms:.2f}" for name, ms in step["ms"].items()}
        | {"Ratio": times(step["ratio"])}
        | gpu_cells(step["gpu_ms"], result)
        for step in result["steps"]
    ]
    yield table(rows, 1)


def failures(result):
    failed = result["failed"] or {}
    for what, cause in failed.items() if isinstance(failed, dict) else [("The model", failed)]:
        yield f"**{what} did not finish:** `{cause.splitlines()[0]}`"


def markdown(result):
    machine = ", ".join([result["gpu"], *map(" ".join, result["versions"].items())])
    sections = model_sections if "steps" in result else layer_sections
    return "\n\n".join([machine, *failures(result), *sections(result)]) + "\n"


def plot(result, path):
    """Speed-up against rows, with a line for each shape: over stock, and over the fastest peer."""
    from matplotlib import rc_context, ticker
    from matplotlib.figure import Figure

    titles = {
        "ratio": f"Over {arm_name('stock', result)}'s choice",
        "peer_ratio": "Over the fastest peer",
    }
    lines = {shape["shape"]: next(iter(by_routing(shape).values())) for shape in result["shapes"]}
    rows = sorted({point["rows"] for points in lines.values() for point in points})
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "dsv41-moe", "font.size": 9}):
        figure = Figure((8.4, 3.6), layout="constrained", facecolor="white")
        panels = figure.subplots(1, 2, sharey=True)
        for axes, (field, title) in zip(panels, titles.items(), strict=True):
            axes.set_prop_cycle(color=COLOURS)
            for name, points in lines.items():
                known = sorted((point["rows"], point[field]) for point in points if point[field])
                axes.plot([x for x, _ in known], [y for _, y in known], "o-", ms=3.5, label=name)
            axes.axhline(1, color="#57606a", linewidth=1, linestyle="--")
            axes.set(xscale="log", xlabel="Rows in a call", title=title)
            axes.set_xticks(rows, [f"{n // 1024}k" if n % 1024 == 0 else str(n) for n in rows])
            axes.xaxis.set_minor_locator(ticker.NullLocator())
            axes.yaxis.set_major_formatter("{x:g}x")
            axes.grid(axis="y", color="#eaeef2")
            axes.spines[["top", "right"]].set_visible(False)
        panels[0].set_ylabel(f"Speed-up of an expert layer, {result['gpu']}")
        curves = panels[0].lines[: len(lines)]
        figure.legend(curves, lines, loc="outside lower center", ncols=4, frameon=False)
        figure.savefig(path, metadata={"Date": None})


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args(arguments)
    results = [json.loads(path.read_text()) for path in options.results]
    for path, result in zip(options.results, results, strict=True):
        if not result.get("shapes") and not result.get("steps"):
            parser.error(f"{path} has no times: {result.get('error') or result.get('failed')}")
    print("\n".join(map(markdown, results)), end="")
    if options.plot:
        if not (layers := [result for result in results if "shapes" in result]):
            parser.error("a plot needs a result of single layers")
        plot(layers[0], options.plot)


if __name__ == "__main__":
    main()
