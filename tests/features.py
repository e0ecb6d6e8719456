"""Each feature as a function of a model and two inputs, which must give the model's result on the second."""

import torch

import graphsurgeon as gs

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
    "grad": lambda model, x, y: (gs.grad(model, y), model(y))[-1],
    "per-sample": lambda model, x, y: (
        g := gs.per_sample_grads(lambda y: model(y)[:, 0], y),
        g.matrix(),
        g.norms(),
        g.losses[:, None],
    )[-1],
}
