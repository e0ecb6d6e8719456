"""A compiled step inside the user's training loop."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import graphsurgeon as gs
from benchmarks.losses import mlp, slope
from tests.compile.training import Eikonal, TwoHeads, trained, twins
from tests.compile.twins import always_compiled, assert_same_gradients, assert_same_step, flat_backward
from tests.oracle import assert_close, assert_same_at_every_order, kernels_run_by


@pytest.mark.parametrize("calls", [1, 3])
def test_training_with_dropout_norms_and_accumulation(calls, device):
    eager, step = twins(Eikonal(nn.BatchNorm1d(8), nn.Dropout(0.2)).to(device, torch.float64))
    assert_close(trained(step, device, calls=calls), trained(eager, device, calls=calls))
    assert step.gs_report.changed


def test_training_under_autocast_with_a_scaler(device):
    models = twins(Eikonal().to(device))
    assert_close(*(trained(m, device, torch.float32, precision=torch.bfloat16) for m in models), 3e-2)
    assert any("parallel backward" in line for line in models[1].gs_report.changed)


def _train_with_ddp(rank, path):
    dist.init_process_group("gloo", store=dist.FileStore(path, 2), rank=rank, world_size=2)
    torch.manual_seed(0)
    x = torch.randn(2, 5, 3, dtype=torch.float64)[rank]
    for model, unused in ((Eikonal().double(), False), (TwoHeads().double(), True)):
        found = []
        for each in twins(model):
            parallel = nn.parallel.DistributedDataParallel(each, find_unused_parameters=unused)
            optimizer = torch.optim.Adam(parallel.parameters(), 0.1)
            for i in range(3):
                optimizer.zero_grad()
                loss = parallel(x.clone())
                with flat_backward():
                    (loss[i % 2] if unused else loss).backward()
                optimizer.step()
            found.append(list(each.parameters()))
        assert each.gs_report.changed
        assert_close(*found, 1e-6)
    dist.destroy_process_group()


def test_two_processes_train_as_eager_does(tmp_path):
    context = torch.multiprocessing.spawn(_train_with_ddp, (str(tmp_path / "store"),), nprocs=2, join=False)
    while not context.join():
        pass
    assert [process.exitcode for process in context.processes] == [0, 0]


def test_weights_that_only_an_unused_output_reaches_get_none_and_no_hook_call():
    found = []
    for model in twins(TwoHeads().double()):
        seen = []
        for name, weight in model.named_parameters():
            weight.register_hook(lambda g, name=name, seen=seen: (seen.append(name), 2 * g)[1])
        for head in (0, 1, 0):
            model.zero_grad()
            with flat_backward():
                model(torch.ones(2, 3).double())[head].backward()
        found.append((sorted(seen), [weight.grad for weight in model.parameters()]))
    assert found[0][0] == found[1][0]
    assert_same_gradients(found[1][1], found[0][1])


def test_a_returned_gradient_is_differentiated_twice_more():
    net, x = mlp(3, 8, 2, 1, nn.Tanh).double(), torch.randn(4, 3).double().requires_grad_()

    def forces(x):
        return slope(net(x), x) + net(x)

    step, leaves = gs.compile(forces), [x, *net.parameters()]
    assert_same_at_every_order(step(x), leaves, forces(x), leaves, order=3)
    assert step.gs_report.changed


def test_a_later_create_graph_neither_draws_nor_updates_again():
    found = []
    for model in twins(Eikonal(nn.BatchNorm1d(8), nn.Dropout(0.3)).double()):
        torch.manual_seed(1)
        x, weights = torch.randn(6, 3).double(), list(model.parameters())
        loss, later = model(x), model(torch.randn(6, 3).double())
        first = torch.autograd.grad(loss, weights, create_graph=True)
        second = torch.autograd.grad(later + loss, [x, *weights])  # Batch norm has no third derivative.
        found.append((first, second, list(model.buffers()), torch.rand(1)))
    assert_close(*found)


def test_a_step_whose_backward_always_needs_eagers_history_goes_back_to_the_original():
    _, step = twins(Eikonal())
    for _ in range(10):
        loss = step(torch.randn(4, 3))
        torch.autograd.grad(loss, list(step.parameters()), create_graph=True)
    assert type(loss.grad_fn).__name__ == "AddBackward0"
    assert "create_graph=True" in step.gs_report.refused[0]


def test_meta_learning_through_inputs_that_have_a_history():
    weight, x = torch.randn(3, 3).double().requires_grad_(), torch.randn(5, 3).double()

    def adapted_loss(w, x):
        for _ in range(2):
            w = w - 0.1 * torch.autograd.grad((x @ w).tanh().sum(), w, create_graph=True)[0]
        return (x @ w).square().sum() + (x @ w).sum()

    step = gs.compile(adapted_loss)
    assert_same_step(lambda: step(weight.sin(), x), lambda: adapted_loss(weight.sin(), x), (), [weight])
    assert step.gs_report.changed


def test_backward_frees_the_step_unless_it_is_retained():
    _, step = twins(Eikonal())
    x = torch.randn(4, 3)
    loss, watched = step(x), weakref.ref(x)
    loss.backward(retain_graph=True)
    once = x.grad.clone()
    loss.backward()
    assert_close(x.grad, 2 * once, 1e-6)
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()
    del x, loss
    gc.collect()
    assert watched() is None


def test_a_write_before_backward_raises_only_if_backward_reads_that_tensor():
    _, step = twins(Eikonal())
    loss = step(torch.randn(4, 3))
    with torch.no_grad():
        step.net[0].bias += 1
    loss.backward()
    loss = step(torch.randn(4, 3))
    with torch.no_grad():
        step.net[2].weight += 1
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation: `net\.2\.weight`"):
        loss.backward()


def test_results_and_gradients_that_are_equal_have_memory_of_their_own():
    a, b = (torch.zeros(3, requires_grad=True) for _ in "ab")

    def equal(a, b):
        return (a + b).exp(), (a + b).exp() * 1, (a + b).sin(), (a + b).sin()

    step = gs.compile(equal)
    for _ in range(2):
        a.grad = b.grad = None
        results = step(a, b)
        results[2].add_(5)
        sum(results).sum().backward()
        a.grad.zero_()
        assert_close([results[3], b.grad], [torch.zeros(3), torch.full((3,), 4.0)])


def test_a_write_to_a_result_that_only_the_compiled_backward_reads_changes_no_gradient():
    x = torch.randn(3).double().requires_grad_()

    def both(x):
        return x + 1, (x + 1).sin()

    found = []
    for fn in (both, gs.compile(both)):
        shifted, wave = fn(x)
        shifted.mul_(3)
        found.append(torch.autograd.grad((shifted + wave).sum(), x))
    assert_close(*found)


def test_the_gradient_of_a_result_that_another_came_from_is_never_partial():
    net, x = nn.Linear(3, 2), torch.randn(4, 3)

    def with_prediction(x):
        prediction = net(x)
        return prediction.square().sum() + net(x).sum(), prediction

    step = gs.compile(with_prediction)
    assert_same_step(step, with_prediction, (x,), [net.weight], 1e-5)
    loss, prediction = step(x)
    prediction.retain_grad()
    with pytest.raises(gs.GraphSurgeonError, match="Take that gradient inside"):
        (loss + prediction.sum()).backward()
    loss, prediction = step(x)
    with pytest.raises(gs.GraphSurgeonError, match="Take that gradient inside"):
        torch.autograd.grad(loss + prediction.sum(), [prediction, net.weight])[0].norm()


def test_branches_and_shapes_that_depend_on_values_are_followed():
    net = nn.Linear(3, 3).double()

    def loss(x, lengths):
        h = net(x)[: int(lengths[0])]
        chosen = h[h > 0] if x.sum() > 0 else torch.tensor_split(h, lengths[1:])[0]
        return chosen.sum() + nn.functional.dropout(net(x), 0.5).sum()

    step = gs.compile(loss)
    for sign, lengths in ((1, [3, 1]), (-1, [3, 1]), (-1, [3, 2]), (1, [2, 1]), (2, [3, 1])):
        x = sign * torch.arange(12.0).double().view(4, 3) / 7
        assert_same_step(step, loss, (x, torch.tensor(lengths)), [net.weight])


def test_packed_sequences_follow_their_lengths():
    rnn, x = nn.GRU(2, 3).double(), torch.randn(4, 3, 2).double()

    def last(x, lengths):
        return rnn(nn.utils.rnn.pack_padded_sequence(x, lengths))[1]

    step = always_compiled(last)
    for lengths in ([4, 3, 1], [4, 2, 2], [3, 3, 2]):
        assert_same_step(step, last, (x, torch.tensor(lengths)), list(rnn.parameters()))


def test_new_labels_for_one_hot_need_no_new_graph():
    net, x = nn.Linear(3, 5), torch.randn(2, 3)
    step = gs.compile(lambda x, y: (net(x) * nn.functional.one_hot(y, 5)).sum() + net(x).sum())
    reports = [(step(x, torch.tensor(labels)), step.gs_report)[1] for labels in ([0, 1], [3, 4])]
    assert reports[0] is reports[1]


def test_replaced_weights_and_copies_of_the_module_are_followed():
    eager, step = twins(Eikonal().double())
    x = torch.randn(4, 3).double()
    step(x.clone())
    for model in (eager, step):
        model.net[0].weight = nn.Parameter(torch.ones(8, 3).double())
    for each in (step, copy.deepcopy(step), pickle.loads(pickle.dumps(step))):
        found, expected = (torch.autograd.grad(m(x.clone()), m.net[0].weight) for m in (each, eager))
        assert_close(found, expected)
        assert each.gs_report.changed


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_without_gradients(mode):
    eager, step = twins(TwoHeads())
    with mode():
        x = torch.randn(2, 3)
        assert_close(step(x), eager(x), 1e-6)
        assert not step(x)[0].requires_grad
        assert kernels_run_by(lambda: step(x))["addmm"] == 4


def _shifted(net):
    return gs.compile(lambda a, b: net(a * 2).sum() + net(b * 2).square().sum(), assume_equal=[gs.input_of(net)])


def test_a_false_claim_raises_and_changes_nothing():
    net = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.5))
    step, x = _shifted(net), torch.randn(4, 3)
    step(x, x + 1e-7)
    before = copy.deepcopy([list(net.buffers()), torch.get_rng_state()])
    with pytest.raises(gs.GraphSurgeonError, match=r"is not equal to .* Take it out of `assume_equal=`"):
        step(x, x + 1)
    assert_close([list(net.buffers()), torch.get_rng_state()], before, 0)


def test_a_claim_is_read_once_and_before_any_result_is_given_out(device):
    net, x = nn.Linear(3, 3, device=device), torch.randn(4, 3, device=device)
    step, losses = _shifted(net), []
    step(x, x.clone()).backward()
    assert kernels_run_by(lambda: losses.append(step(x, x.clone())))["_local_scalar_dense"] == 1
    assert "_local_scalar_dense" not in kernels_run_by(losses[0].backward)
    for mode in (torch.enable_grad, torch.no_grad):
        with pytest.raises(gs.GraphSurgeonError, match="is not equal to"), mode():
            step(x, x + 1)
