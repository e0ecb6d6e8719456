"""The `graphsurgeon` command."""

import argparse
import contextlib
import importlib
import importlib.util
import json
import sys
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._runs.run.run import Run, trace
from graphsurgeon._show.command.named_models import named_model
from graphsurgeon._show.draw import draw
from graphsurgeon._show.measure.profile import profile


class _Parser(argparse.ArgumentParser):
    """Reports a mistake in two lines, without the whole usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\nSee `{self.prog} --help`.\n")


def _device(text: str) -> str:
    try:
        torch.zeros(1, device=text).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(f"PyTorch cannot use {text!r} here") from error
    return text


def _whole_number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(text)


def _count(text: str) -> int:
    if not _whole_number(text):
        raise argparse.ArgumentTypeError("expected a number above zero")
    return int(text)


def _input(text: str) -> tuple[str, list[int], torch.dtype]:
    """`[keyword=]1x16[:int64]`."""
    keyword, _, rest = text.rpartition("=")
    shape, _, dtype_name = rest.partition(":")
    sizes, dtype = shape.lower().split("x"), getattr(torch, dtype_name or "float32", None)
    if not all(size.isdecimal() for size in sizes) or not isinstance(dtype, torch.dtype):
        raise argparse.ArgumentTypeError(f"expected a shape such as 1x3x224x224 or 1x16:int64, got {text!r}")
    return keyword, list(map(int, sizes)), dtype


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="graphsurgeon", description="Speed up, edit, debug and draw PyTorch models.")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser(
        "demo", help="time a language model, a physics loss and a ray field beside eager PyTorch"
    )
    demo.add_argument("-o", "--output", type=Path, default=Path("rerun.svg"), help="the picture (default: %(default)s)")
    demo.add_argument(
        "--rays", type=_count, default=640, help="rays, and points of the physics loss (default: %(default)s)"
    )
    drawing = commands.add_parser("draw", help="draw a model's forward or autograd graph")
    profiling = commands.add_parser("profile", help="list a model's FLOPs, time and memory by module, and savings")
    for command in (drawing, profiling):
        command.add_argument(
            "model", help="a timm or Hugging Face name; or file.py:name or package.module:name, a module or its builder"
        )
        command.add_argument("inputs", nargs="*", type=_input, help="shapes: 1x3x224x224, 1x16:int64, mask=1x16:bool")
        command.add_argument("--train", action="store_true", help="run in training mode instead of eval mode")
        command.add_argument("--depth", type=_whole_number, help="levels of modules to show")
        command.add_argument("--json", action="store_true", help="print JSON")
    drawing.add_argument("-o", "--output", type=Path, help=".svg, .png, .pdf, .dot or .html (default: <name>.svg)")
    drawing.add_argument("--autograd", action="store_true", help="draw the autograd graph")
    drawing.add_argument("--show-saved", action="store_true", help="draw that, with the tensors saved for backward")
    drawing.add_argument("--expand", action="append", default=[], metavar="PATH", help="open this module; repeatable")
    for command in (demo, drawing, profiling):
        command.add_argument("--device", type=_device, default="cpu", help="default: %(default)s")
    return parser


def _load(spec: str) -> nn.Module:
    where, _, name = spec.rpartition(":")
    if not where or not name:
        raise GraphSurgeonError(f"Write the model as file.py:name or package.module:name, not {spec!r}.")
    found: Any
    if where.endswith(".py"):
        file = Path(where).resolve()
        if not file.is_file():
            raise GraphSurgeonError(f"There is no file {where}.")
        sys.path.insert(0, str(file.parent))
        description: Any = importlib.util.spec_from_file_location(file.stem, file)
        found = importlib.util.module_from_spec(description)
        sys.modules.setdefault(file.stem, found)
        description.loader.exec_module(found)
    else:
        sys.path.insert(0, "")
        found = importlib.import_module(where)
    for part in name.split("."):
        found = getattr(found, part)
    model = found() if callable(found) and not isinstance(found, nn.Module) else found
    if not isinstance(model, nn.Module):
        raise GraphSurgeonError(
            f"`{name}` gives a {type(model).__name__}. Name a module, or a function that builds one."
        )
    return model


def _example(shape: list[int], dtype: torch.dtype, device: str) -> Tensor:
    """Ones are valid token ids and masks."""
    return (torch.randn if dtype.is_floating_point else torch.ones)(shape, dtype=dtype, device=device)


def _trace(options: argparse.Namespace) -> tuple[nn.Module, Run]:
    stage = f"Cannot load {options.model}"
    try:
        with contextlib.redirect_stdout(sys.stderr):  # What the model prints must not spoil the JSON.
            model, usual = (_load(options.model), []) if ":" in options.model else named_model(options.model)
            model.to(options.device).train(options.train)
            if not (options.inputs or usual):
                raise GraphSurgeonError("Give the shape of each input after the model, as in 1x3x224x224.")
            stage = "The model fails on these inputs"
            given = [(keyword, _example(shape, dtype, options.device)) for keyword, shape, dtype in options.inputs]
            given = given or [(keyword, tensor.to(options.device)) for keyword, tensor in usual]
            return model, trace(model, tuple(t for key, t in given if not key), {key: t for key, t in given if key})
    except GraphSurgeonError:
        raise
    except Exception as error:
        raise GraphSurgeonError(f"{stage}: {type(error).__name__}: {(str(error).splitlines() or [''])[0]}") from error


def _draw(options: argparse.Namespace) -> None:
    model, run = _trace(options)
    path = options.output or Path(Path(options.model.rpartition(":")[2]).name + ".svg")
    thing = run.output if options.autograd or options.show_saved else run
    draw(thing, path, params=model, show_saved=options.show_saved, depth=options.depth, expand=options.expand)
    summary = {"output": str(path), "ops": len(run.report.computed), "flops": run.report.flops}
    print(json.dumps(summary) if options.json else f"Wrote {path}")


def _profile(options: argparse.Namespace) -> None:
    from rich.console import Console

    result = profile(_trace(options)[1], depth=options.depth)
    if options.json:
        print(json.dumps(result.to_dict(), indent=2))
    else:
        Console(width=None if sys.stdout.isatty() else 120).print(result)


def _demo(options: argparse.Namespace) -> None:
    from graphsurgeon._show.command.demo.races import run_demo

    run_demo(options.output, options.device, options.rays)


def main(argv: list[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        {"demo": _demo, "draw": _draw, "profile": _profile}[options.command](options)
    except GraphSurgeonError as error:
        print(f"graphsurgeon: {error}", file=sys.stderr)
        return 1
    return 0
