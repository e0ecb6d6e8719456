"""Run the benchmarks: `python -m benchmarks [names] [--device cuda] [--json]`."""

import argparse
import dataclasses
import json
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.timing import Row, Settings, rows_of

NAMES = """sharing stock training sizes derivatives budgets heads ray_field patching memory shims rewrites surgery
drawing elements gradients sparse sweeps writes growth scale""".split()
# glibc hands large blocks back to the system and faults them in again, which favours whoever allocates least.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**33)}


_QUICK_SECONDS = 8 * 60


def _table(rows: list[Row], machine: dict[str, str]) -> Table:
    table = Table("Work", "Measure", "Median", "95% interval", "Peak MB", "Note", caption=", ".join(machine.values()))
    for row in rows:
        spread = "" if row.low is None else f"{row.low:.2f} to {row.high:.2f}"
        peaks = " / ".join(f"{each / 1e6:.0f}" for each in row.peak_bytes or () if each is not None)
        table.add_row(
            row.work, row.measure, "fails" if row.value is None else f"{row.value:.2f}", spread, peaks, row.note
        )
    return table


def _in_own_process(name: str, flags: list[str], path: Path, limit: float | None) -> None:
    """Some peers patch PyTorch for good, and an error on a GPU spoils the process."""
    command = [sys.executable, "-m", "benchmarks", name, *flags, "--append-to", str(path)]
    try:
        problem = "see the error above" if subprocess.run(command, stdout=sys.stderr, timeout=limit).returncode else ""
    except subprocess.TimeoutExpired:
        problem = f"stopped after {limit:.0f} s"
    if problem:
        _append(path, Row(name, "the rest", None, note=problem))


def _append(path: Path, row: Row) -> None:
    print(f"{row.work}: {row.measure}: {row.value} {row.note}", file=sys.stderr)
    with path.open("a") as file:
        file.write(json.dumps(dataclasses.asdict(row)) + "\n")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--results", type=Path, default=Path("results.jsonl"), help="gets each row as it is measured")
    parser.add_argument("--seconds", type=float, help="time for each comparison (default: 4, or 0.3 with --quick)")
    parser.add_argument("--offline", action="store_true", help="use random weights, and download nothing")
    parser.add_argument("--quick", action="store_true", help="leave out slow compilers and peers; stop in 8 minutes")
    parser.add_argument("--small", action="store_true", help="use tiny sizes, to see that everything runs")
    parser.add_argument("--no-peers", action="store_true", help="leave out torch.compile and other libraries")
    parser.add_argument("--default-malloc", action="store_true", help="leave glibc's thresholds as they are")
    parser.add_argument("--append-to", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no benchmark {', '.join(sorted(unknown))}; choose from {', '.join(NAMES)}")
    return options


def main() -> None:
    options = _options()
    if options.append_to is not None:
        seconds = (0.3 if options.quick else 4) if options.seconds is None else options.seconds
        peers, small = (
            not (options.no_peers or options.quick),
            options.small or (options.quick and options.device == "cpu"),
        )
        for row in rows_of(
            options.names[0], Settings(options.device, seconds, peers, options.offline, options.quick, small)
        ):
            _append(options.append_to, row)
        return
    if sys.platform == "linux" and not options.default_malloc:
        os.environ.update({**MALLOC, **os.environ})
    names, deadline = options.names or NAMES, time.monotonic() + _QUICK_SECONDS - 20
    options.results.write_text("")
    for i, name in enumerate(names):
        left = deadline - time.monotonic()
        limit = max(1, min(left, 2.5 * left / (len(names) - i))) if options.quick else None
        _in_own_process(name, [word for word in sys.argv[1:] if word not in names], options.results, limit)
    rows = [Row(**json.loads(line)) for line in options.results.read_text().splitlines()]
    is_cuda = torch.device(options.device).type == "cuda"
    machine = {
        "device": torch.cuda.get_device_name(options.device) if is_cuda else f"{platform.machine()} CPU",
        "threads": f"{torch.get_num_threads()} threads",
        "torch": f"torch {torch.__version__}",
    }
    if options.json:
        print(json.dumps({"machine": machine, "rows": [dataclasses.asdict(row) for row in rows]}, indent=2))
    else:
        Console(markup=False, width=None if sys.stdout.isatty() else 180).print(_table(rows, machine))


if __name__ == "__main__":
    main()
