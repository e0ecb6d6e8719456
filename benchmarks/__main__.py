"""Run the benchmarks: `python -m benchmarks [names] [--device cuda] [--json]`."""

import argparse
import dataclasses
import json
import os
import platform
import subprocess
import sys

import torch
from rich.console import Console
from rich.table import Table

from benchmarks.timing import Row, Settings, rows_of

NAMES = "training ray_field patching memory shims rewrites drawing elements gradients sweeps growth".split()
# glibc hands large blocks back to the system and faults them in again, which favours whoever allocates least.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**33)}


def _table(rows: list[Row], machine: dict[str, str]) -> Table:
    table = Table("Work", "Measure", "Median", "95% interval", "Note", caption=", ".join(machine.values()))
    for row in rows:
        spread = "" if row.low is None else f"{row.low:.2f} to {row.high:.2f}"
        value = "fails" if row.value is None else f"{row.value:.2f}"
        table.add_row(row.work, row.measure, value, spread, row.note)
    return table


def _in_own_process(name: str, flags: list[str]) -> list[Row]:
    """Some peers patch PyTorch for good."""
    child = subprocess.run([sys.executable, "-m", "benchmarks", name, "--json", *flags], stdout=subprocess.PIPE)
    if child.returncode:
        return [Row(name, "all", None, note="see the error above")]
    return [Row(**row) for row in json.loads(child.stdout)["rows"]]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--seconds", type=float, default=4, help="time for each comparison (default: %(default)s)")
    parser.add_argument("--no-peers", action="store_true", help="leave out torch.compile and other libraries")
    parser.add_argument("--default-malloc", action="store_true", help="leave glibc's thresholds as they are")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no benchmark {', '.join(sorted(unknown))}; choose from {', '.join(NAMES)}")
    if sys.platform == "linux" and not options.default_malloc and not MALLOC.keys() <= os.environ.keys():
        os.execve(sys.executable, [sys.executable, "-m", "benchmarks", *sys.argv[1:]], {**MALLOC, **os.environ})

    names = options.names or NAMES
    if len(names) == 1:
        rows = rows_of(names[0], Settings(options.device, options.seconds, not options.no_peers))
    else:
        flags = [word for word in sys.argv[1:] if word not in names]
        rows = [row for name in names for row in _in_own_process(name, flags)]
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
