"""Edited models in the tools that people train with, each beside a twin that is edited by hand."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import graphsurgeon as gs
from tests.models import Net
from tests.oracle import assert_close
from tests.zoo import _language_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")
both_ways = pytest.mark.parametrize("way", [gs.apply, gs.rewrite])


class Adapter(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.gain = base, nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        return self.base(x) * self.gain


def _gpt2(way):
    torch.manual_seed(0)
    model = _language_model("gpt2")
    if way is not None:
        return way(model, gs.wrap("*.h.*.mlp", Adapter))
    for block in model.transformer.h:
        block.mlp = Adapter(block.mlp)
    return model


@both_ways
def test_the_trainer_trains_saves_and_resumes_with_tied_embeddings(way, tmp_path, request):
    hf, state = pytest.importorskip("transformers"), pytest.importorskip("accelerate.state")
    request.addfinalizer(lambda: state.AcceleratorState._reset_state(reset_partial_state=True))
    data, ids = [{"input_ids": row, "labels": row} for row in torch.randint(20, (8, 5))], torch.randint(20, (1, 5))

    def trained(model, folder, resume=None):
        options = {"per_device_train_batch_size": 2, "save_steps": 2, "use_cpu": True, "disable_tqdm": True}
        arguments = hf.TrainingArguments(tmp_path / folder, max_steps=4, learning_rate=0.01, report_to=[], **options)
        hf.Trainer(model, arguments, train_dataset=data).train(resume)
        return model.eval()(ids).logits

    expected = trained(_gpt2(None), "twin")
    assert_close(trained(_gpt2(way), "first"), expected, 1e-4)
    assert (tmp_path / "first/checkpoint-2/config.json").exists()
    assert_close(trained(_gpt2(way), "second", str(tmp_path / "first/checkpoint-2")), expected, 1e-4)


@both_ways
def test_save_pretrained_keeps_adapters(way, tmp_path):
    model, ids = _gpt2(way).eval(), torch.randint(20, (1, 5))
    for parameter in model.parameters():
        parameter.detach().mul_(2)
    model.save_pretrained(tmp_path)
    fresh, stored = (
        _gpt2(way).eval(),
        pytest.importorskip("safetensors.torch").load_file(tmp_path / "model.safetensors"),
    )
    assert fresh.load_state_dict(stored, strict=False).missing_keys == ["lm_head.weight"]
    assert_close(fresh(ids).logits, model(ids).logits, 0)


def test_peft_merges():
    peft, ids = pytest.importorskip("peft"), torch.randint(20, (1, 5))

    def tuned(model):
        config = peft.LoraConfig(target_modules=["c_attn"], init_lora_weights=False, fan_in_fan_out=True)
        return peft.get_peft_model(model, config).eval()

    assert_close(*(tuned(_gpt2(way)).merge_and_unload()(ids).logits for way in (gs.apply, None)))
    with pytest.warns(UserWarning, match="`merge_and_unload` gives a module without the edit"):
        gs.rewrite(tuned(_language_model("gpt2")), gs.wrap("*.h.*.mlp", Adapter)).merge_and_unload()


@both_ways
def test_lightning_fits(way, tmp_path):
    lightning, x = pytest.importorskip("lightning"), torch.randn(8, 4)

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            self.log("loss", loss := self(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    twin = copy.deepcopy(task := Task())
    twin.net.head = Adapter(twin.net.head)
    for each in (task := way(task, gs.wrap("net.head", Adapter)), twin):
        options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        lightning.Trainer(max_epochs=2, default_root_dir=tmp_path, **options).fit(
            each, torch.utils.data.DataLoader(x, 4)
        )
    assert_close(task(x), twin(x), 1e-6)


def _train_in_parallel(rank, store):
    from torch.distributed.fsdp import fully_shard

    def sharded(model):
        mesh = dist.init_device_mesh("cpu", (2,))
        fully_shard(model.block, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def trained(way, parallel):
        torch.manual_seed(0)
        model, edits = Net(), (gs.remove("block.first"), gs.insert_after("head", nn.PReLU()))
        if way is None:
            model.block.first, model.head = nn.Identity(), nn.Sequential(model.head, nn.PReLU())
        model = parallel(model if way is None else way(model, *edits))
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
        torch.manual_seed(rank)
        for size in (3, 4, 3):
            optimizer.zero_grad()
            losses.append(model(torch.randn(size, 4)).sub(2).square().mean())
            losses[-1].backward()
            optimizer.step()
        return losses

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for parallel in (nn.parallel.DistributedDataParallel, sharded):
        assert_close([trained(gs.apply, parallel), trained(gs.rewrite, parallel)], [trained(None, parallel)] * 2, 1e-6)
    dist.destroy_process_group()


def test_ddp_and_fsdp_train_on_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.multiprocessing.spawn(_train_in_parallel, (tmp_path / "store",), nprocs=2)


def test_an_edited_resnet_exports_to_onnx():
    pytest.importorskip("onnxscript")
    model, x = pytest.importorskip("torchvision").models.resnet18(num_classes=3).eval(), torch.randn(1, 3, 32, 32)
    gs.apply(model, gs.replace(nn.ReLU, nn.Tanh()), gs.replace(gs.op("add", within="layer4.1"), torch.sub))
    proto = torch.onnx.export(model, (x,), dynamo=True, verbose=False).model_proto
    (found,) = pytest.importorskip("onnx.reference").ReferenceEvaluator(proto).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(found), model(x), 1e-3)
    assert [node.op_type for node in proto.graph.node].count("Sub") == 1
