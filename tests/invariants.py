"""What every pass has to keep. `conftest.py` checks it around each pass that any test runs."""

from graphsurgeon._graphs.kernels.graph import CHECK, KernelGraph
from graphsurgeon._graphs.kernels.pipeline import Pipeline
from graphsurgeon._train.rewrite.flow import Flow


def assert_in_order(steps):
    """`steps` has the reads and the results of each. Nothing is made twice, or read before it is made."""
    made, read = set(), set()
    for inputs, outputs in steps:
        read.update(inputs)
        assert made.isdisjoint(outputs), "a pass makes a value twice"
        assert read.isdisjoint(outputs), "a pass reads a value before it is made"
        made.update(outputs)
    return made, read


def check_kernels(old, new):
    if len(old.makers()) < sum(len(step.outputs) for step in old.steps):
        return  # Both halves of a step in one list, to be priced. Backward makes some views again.
    made, read = assert_in_order((step.inputs, step.outputs) for step in new.steps)
    gone = {value for step in old.steps for value in step.outputs} - made
    assert all(value.held is not None for value in gone & {*read, *new.outputs}), "a pass drops a value that is read"
    assert [value.kind for value in new.outputs] == [value.kind for value in old.outputs], "a pass changes an output"
    before, after = ([step.name for step in each.steps if step.draws or step.name == CHECK] for each in (old, new))
    assert before == after, "a pass drops or moves a draw or a check"


def check_flow(old, new):
    made, read = assert_in_order(([new.real[slot] for slot in node.inputs], node.outputs) for node in new.nodes)
    gone = {slot for node in old.nodes for slot in node.outputs} - made - new.constants.keys()
    assert gone.isdisjoint([*read, *(new.real[slot] for slot in new.outputs)]), "a pass drops a value that is read"
    before, after = ([node.index for node in each.nodes if node.draws] for each in (old, new))
    assert before == after, "a pass drops or moves a draw"


def check_every_pass():
    with_steps, at = KernelGraph.with_steps, Pipeline.at

    def checked_with_steps(graph, *args):  # Every kernel pass ends with this.
        check_kernels(graph, new := with_steps(graph, *args))
        return new

    def checked(run):
        def run_and_check(old):
            new = run(old)
            if isinstance(old, Flow):
                check_flow(old, new)
            return new

        return run_and_check

    KernelGraph.with_steps = checked_with_steps
    Pipeline.at = lambda self, *stages: [each._replace(run=checked(each.run)) for each in at(self, *stages)]
