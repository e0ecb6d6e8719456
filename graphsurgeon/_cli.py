"""The `graphsurgeon` command."""

import argparse
import sys
from pathlib import Path

import torch

from graphsurgeon._errors import GraphSurgeonError


def _device(text: str) -> str:
    try:
        torch.zeros(1, device=text).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"PyTorch cannot use {text!r} here") from error
    return text


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="graphsurgeon", description="Graph surgery and recomputation for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="evaluate a ray field with two forwards and with a rerun, and compare")
    demo.add_argument("--output", type=Path, default=Path("rerun.svg"), help="the picture (default: %(default)s)")
    demo.add_argument("--device", type=_device, default="cpu", help="default: %(default)s")
    demo.add_argument("--rays", type=_count, default=1024, help="default: %(default)s")
    options = parser.parse_args(argv)

    from graphsurgeon._demo import run_demo

    try:
        run_demo(options.output, options.device, options.rays)
    except GraphSurgeonError as error:
        print(f"graphsurgeon: {error}", file=sys.stderr)
        return 1
    return 0
