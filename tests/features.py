"""Each feature as a function of a model and two inputs, which must give the model's result on the second."""

import torch

import graphsurgeon as gs


def _by_gradient(model, x, y):
    """The slope of `(model(y) * probe).sum()` along `probe` is the result. The slope along `y` has to be eager's."""
    with torch.inference_mode(False), torch.enable_grad():
        probe, leaf = torch.ones(len(y), 1, dtype=y.dtype), y.detach().clone().requires_grad_()
    slope, result = gs.grad(lambda y, probe: model(y)[:, :1] * probe, (y, probe), wrt=[0, 1])
    with torch.inference_mode(False), torch.enable_grad():
        output = model(leaf)
        torch.testing.assert_close(slope, torch.autograd.grad(output.sum(), leaf)[0])
    return result.to(output.dtype)


FEATURES = {
    "rerun": lambda model, x, y: gs.trace(model, x).rerun({0: y}).output,
    "partial rerun": lambda model, x, y: gs.trace(model, x).rerun({0: y}, partial=True).output,
    "sweep": lambda model, x, y: gs.trace(model, x).sweep([{0: y}])[0],
    "optimize": lambda model, x, y: [*map(gs.optimize(lambda x: (model(x) + model(x)) / 2), (x, y))][1],
    "fx": lambda model, x, y: gs.trace(model, x).graph.fx(y),
    "partial": lambda model, x, y: gs.partial(model, y)(),
    "rewrite": lambda model, x, y: [*map(gs.rewrite(model, gs.insert_after("1", torch.clone)), (x, y))][1],
    "split": lambda model, x, y: (halves := gs.split(model, x, at="1"))[1](halves[0](y)),
    "looking": lambda model, x, y: (
        gs.profile(run := gs.trace(model, y)),
        gs.draw(run),
        gs.dependencies(run, ...)[0],
        run.output,
    )[-1],
    "grad": _by_gradient,
    "per-sample": lambda model, x, y: (
        g := gs.per_sample_grads(lambda y: model(y)[:, 0], y),
        g.matrix(),
        g.norms(),
        g.losses[:, None],
    )[-1],
}
