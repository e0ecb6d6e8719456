"""Run the CUDA tests and then every benchmark, in eight minutes and with no network: `python -m benchmarks.on_gpu`."""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.__main__ import MALLOC, NAMES, _in_own_process

_TESTS = Path(__file__).parent.parent / "tests"
_TESTING_SHARE = 0.35
_NO_TESTS = 5  # pytest's exit status.


def _test(path: Path, folder: Path, deadline: float) -> str:
    """Each file has its own process, since a failed check on a GPU spoils the process. Gives a line about it."""
    log = folder / f"{'.'.join(path.relative_to(_TESTS).with_suffix('').parts)}.log"
    if deadline <= time.monotonic():
        return f"{log.name}: not started"
    command = [sys.executable, "-u", "-m", "pytest", "-v", "--tb=short", "-k", "cuda", str(path)]
    with log.open("w") as file:
        try:
            status = subprocess.run(command, stdout=file, stderr=file, timeout=deadline - time.monotonic()).returncode
        except subprocess.TimeoutExpired:
            return f"{log.name}: out of time, {log.read_text().count(' FAILED')} failed so far"
    return f"{log.name}: {'passed' if status in (0, _NO_TESTS) else 'FAILED'}"


def _test_files() -> list[Path]:
    """Those with cases for a GPU. The ones that are about CUDA come first."""
    paths = sorted(_TESTS.rglob("test_*.py"), key=lambda path: ("cuda" not in str(path.relative_to(_TESTS)), path))
    return [path for path in paths if any(word in path.read_text() for word in ("cuda", "device", "every_case"))]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.on_gpu", description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("gpu_results"), help="gets results as they come")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--minutes", type=float, default=8)
    options = parser.parse_args()
    folder, start, seconds = options.folder, time.monotonic(), 0.95 * 60 * options.minutes
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.update({**MALLOC, "HF_HUB_OFFLINE": "1", **os.environ})
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool, (folder / "tests.txt").open("w") as summary:
        for line in pool.map(lambda path: _test(path, folder, start + _TESTING_SHARE * seconds), _test_files()):
            print(line)
            print(line, file=summary, flush=True)
    (results := folder / "results.jsonl").write_text("")
    for i, name in enumerate(NAMES):
        left = start + seconds - time.monotonic()
        limit = max(0.1, min(left, 1.5 * left / (len(NAMES) - i)))
        _in_own_process(name, ["--device", options.device, "--offline", "--quick"], results, limit)


if __name__ == "__main__":
    main()
