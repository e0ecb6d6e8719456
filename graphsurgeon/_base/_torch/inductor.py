"""Private names for compiling with Inductor. Its modules take seconds to import, so that waits until they are used."""

import builtins
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx


class Compiled(NamedTuple):
    """Both functions take a list of tensors and a tuple of ints. `run` empties the list."""

    admits: Callable[[list[Tensor], tuple[int, ...]], bool]
    run: Callable[[list[Tensor], tuple[int, ...]], list[Tensor]]


def inductor(
    module: fx.GraphModule, examples: list[Tensor], varying: Sequence[Sequence[bool]], numbers: tuple[int, ...]
) -> Compiled:
    """The module takes tensors and then `numbers`. Those may change, as may the dimensions that are `varying`."""
    from torch._inductor import compile

    compiled: Any
    if numbers:
        compiled, admits = _for_any_sizes(module, examples, varying, numbers)
    else:
        compiled, admits = compile(module, list(examples)), lambda *_: True

    def run(tensors: list[Tensor], numbers: tuple[int, ...]) -> list[Tensor]:
        try:
            return compiled(*tensors, *numbers)
        finally:
            tensors.clear()

    return Compiled(admits, run)


def _for_any_sizes(
    module: fx.GraphModule, examples: list[Tensor], varying: Sequence[Sequence[bool]], numbers: tuple[int, ...]
) -> tuple[Any, Callable[..., bool]]:
    from torch._dynamo.source import ConstantSource
    from torch._guards import TracingContext, tracing
    from torch._inductor import compile
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental import symbolic_shapes as shapes

    env, kinds = shapes.ShapeEnv(), (shapes.DimDynamic.STATIC, shapes.DimDynamic.DUCK)
    mode = FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)
    fakes: list[Any] = []
    for i, (tensor, dims) in enumerate(zip(examples, varying, strict=True)):
        context: Any = shapes.StatelessSymbolicContext(dynamic_sizes=[kinds[dim] for dim in dims])
        named = ConstantSource(f"t{i}") if dims else None  # One element with a name would be taken for a number.
        fakes.append(
            mode.from_tensor(
                tensor.as_strided(tensor.shape, tensor.stride(), 0).detach(), source=named, symbolic_context=context
            )
        )
    for i, number in enumerate(numbers):
        source = ConstantSource(f"n{i}")
        symbol = env.create_symbol(number, source, kinds[True], positive=number >= 0 or None)
        fakes.append(env.create_symintnode(symbol, hint=number, source=source))
    with tracing(TracingContext(mode)):
        compiled = compile(module, fakes)
    guards = env.produce_guards_expression(fakes, ignore_static=False) or "True"
    guards = re.sub(r"L\['t\d+'\]\.storage_offset\(\)", "0", guards)  # Kernels start at a tensor's first element.
    code, names = builtins.compile(guards, "<guards>", "eval"), [f"t{i}" for i in range(len(fakes))]

    def admits(tensors: list[Tensor], numbers: tuple[int, ...]) -> bool:
        return eval(code, shapes.SYMPY_INTERP, {"L": dict(zip(names, (*tensors, *numbers), strict=True))})

    return compiled, admits


def lacks_compiler(error: BaseException | None) -> bool:
    from torch._inductor.exc import InvalidCxxCompiler, TritonMissing

    while error is not None and not isinstance(error, (InvalidCxxCompiler, TritonMissing)):
        error = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__
    return error is not None
