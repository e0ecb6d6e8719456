"""`gs.compile` on the steps of Lightning, with its defaults."""

import pytest
import torch
from torch.utils.data import DataLoader

import graphsurgeon as gs
from benchmarks.losses import slope
from tests.oracle import assert_close
from tests.zoo import mlp

lightning = pytest.importorskip("lightning")


class Field(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp(2, 16, 16, 1)

    def training_step(self, batch, index):
        x = batch.requires_grad_()
        self.log("data", data := self.net(x).square().mean(), prog_bar=True, on_epoch=True)
        loss = data + 0.9**self.global_step * slope(self.net(x), x).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.maker, self.critic, self.automatic_optimization = mlp(2, 16, 2), mlp(2, 16, 16, 1), False

    def _update(self, optimizer, loss):
        self.toggle_optimizer(optimizer)
        optimizer.zero_grad()
        self.manual_backward(loss())
        optimizer.step()
        self.untoggle_optimizer(optimizer)

    def training_step(self, real):
        def critics():
            penalty = slope(self.critic(real.requires_grad_()), real).square().mean()
            return self.critic(self.maker(torch.randn(8, 2))).mean() - self.critic(real).mean() + penalty

        def makers():
            fake = self.maker(noise := torch.randn(8, 2))
            return self.maker(noise).square().mean() - self.critic(fake).mean()

        for optimizer, loss in zip(self.optimizers(), (makers, critics), strict=True):
            self._update(optimizer, loss)

    def configure_optimizers(self):
        return [torch.optim.SGD(net.parameters(), 0.1) for net in (self.maker, self.critic)]


@pytest.mark.parametrize(("kind", "programs"), [(Field, 4), (Gan, 2)])  # The first logs of an epoch make their state.
def test_a_training_step(kind, programs, tmp_path):
    found, graphs = [], set()

    class Watch(lightning.Callback):
        def on_train_batch_end(self, _, task, *args):
            if hasattr(task.training_step, "gs_report"):
                assert task.training_step.gs_report.served_by == "graph"
                graphs.update(each for each in task.training_step._gs_engine._memory.programs if each.run)

    for wrap in (gs.compile, lambda step: step):
        torch.manual_seed(0)
        task = kind()
        task.training_step = wrap(task.training_step)
        options = {"logger": False, "enable_model_summary": False, "accelerator": "cpu", "callbacks": [Watch()]}
        trainer = lightning.Trainer(max_epochs=2, default_root_dir=tmp_path, **options)
        trainer.fit(task, DataLoader(torch.randn(32, 2), 8))
        found.append([task.state_dict(), trainer.callback_metrics])
    assert_close(*found, 1e-4)
    assert 1 < len(graphs) <= programs
