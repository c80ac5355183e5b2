"""The callbacks against the real frameworks, and the examples and the docs' code as programs."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from plain_loop import assert_same_state
from processes import TORCHRUN
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dcl_fast as dcl

ROOT = Path(__file__).parents[1]
X = torch.linspace(-1, 1, 48).view(16, 3).sin()
Y = X.sum(1, keepdim=True)


def nets():
    torch.manual_seed(0)
    return nn.ModuleList(nn.Linear(3, 1) for _ in range(3))


def loss_of(models, x, y):
    """Each member has its own target, so that their moves differ."""
    return [F.mse_loss(model(x), y * x[:, [member]]) for member, model in enumerate(models)]


def by_hand(updates, blend):
    """Eight rows an update, and an exchange after every third."""
    models = nets()
    optimizer = torch.optim.SGD(models.parameters(), 0.1)
    communicator, distances = dcl.Communicator(models, every=3, **blend), []
    for update in range(updates):
        rows = slice(update % 2 * 8, update % 2 * 8 + 8)
        sum(loss_of(models, X[rows], Y[rows])).backward()
        optimizer.step()
        optimizer.zero_grad()
        distances.append(communicator.distance)
        communicator.step()
    return models, distances


blends = pytest.mark.parametrize(
    "blend",
    [
        {"beta": lambda steps, member: steps * member / 20},
        {"beta": 1, "extrapolate": True},
    ],
    ids=["a beta by step and member", "extrapolated"],
)


@pytest.mark.parametrize("optimizers", ["one, accumulating", "one a member"])
@blends
def test_lightning(optimizers, blend, tmp_path):
    import lightning
    from lightning.pytorch.loggers import CSVLogger

    from dcl_fast.integrations.lightning import DCLCallback

    one = optimizers.startswith("one,")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.nets, self.automatic_optimization = nets(), one

        def training_step(self, batch):
            losses = loss_of(self.nets, *batch)
            if one:
                return sum(losses)
            for loss, optimizer in zip(losses, self.optimizers(), strict=True):
                self.manual_backward(loss)
                optimizer.step()
                optimizer.zero_grad()

        def configure_optimizers(self):
            return [
                torch.optim.SGD(part.parameters(), 0.1)
                for part in ([self.nets] if one else self.nets)
            ]

    def fit(epochs, resume=None, where="nets"):
        callback, module = DCLCallback(where, every=3, **blend), Module()
        logger, logged = CSVLogger(tmp_path), []
        logger.log_metrics = lambda metrics, step: logged.append((step, metrics))
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            accumulate_grad_batches=2 if one else 1,
            callbacks=[callback],
            logger=logger,
            log_every_n_steps=3,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(module, DataLoader(TensorDataset(X, Y), 4 if one else 8), ckpt_path=resume)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        assert callback.communicator.steps == 2 * epochs
        models, distances = by_hand(2 * epochs, blend)
        assert_same_state(module.nets, models, rtol=1e-5, atol=1e-6)
        last = 2 * epochs // 3 * 3 - 1
        assert (last, {"dcl_distance": pytest.approx(distances[last], rel=1e-3)}) in logged
        assert trainer.callback_metrics["dcl_distance"] == pytest.approx(distances[-1], rel=1e-3)

    fit(2)
    fit(5, resume=tmp_path / "last.ckpt")
    with pytest.raises(
        ValueError, match=r"no ModuleList or ModuleDict named 'members'; it has \['nets'\]"
    ):
        fit(1, where="members")


@blends
def test_hugging_face_trainer(blend, tmp_path):
    from transformers import Trainer, TrainingArguments

    from dcl_fast.integrations.transformers import DCLCallback

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.nets = nets()

        def forward(self, x, labels):
            return {"loss": sum(loss_of(self.nets, x, labels))}

    class InOrder(Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    for updates, resume in ((4, False), (10, True)):
        arguments = TrainingArguments(
            tmp_path,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            max_steps=updates,
            optim="sgd",
            learning_rate=0.1,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            use_cpu=True,
            logging_steps=3,
            disable_tqdm=True,
        )
        callback, model = DCLCallback(lambda model: model.nets, every=3, **blend), Model()
        data = [{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)]
        trainer = InOrder(model, arguments, train_dataset=data, callbacks=[callback])
        trainer.train(resume)
        assert callback.communicator.steps == updates
        models, distances = by_hand(updates, blend)
        assert_same_state(model.nets, models, rtol=1e-5, atol=1e-6)
        logged = [row["dcl_distance"] for row in trainer.state.log_history if "loss" in row]
        assert logged == pytest.approx(distances[2::3], rel=1e-3)
    callback.communicator.every = 5
    trainer.train()
    assert callback.communicator.every == 5


def lightning_fit(optimizers, choose):
    """Returns the steps counted, in three epochs of 16 batches that each step one optimizer."""
    import lightning

    from dcl_fast.integrations.lightning import DCLCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.nets, self.other, self.automatic_optimization = nets(), nn.Linear(1, 1), False

        def training_step(self, batch, index):
            self.manual_backward(sum(loss_of(self.nets, *batch)))
            choose(self, index).step()
            self.zero_grad()

        def configure_optimizers(self):
            return [torch.optim.SGD(parameters, 0.01) for parameters in optimizers(self)]

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    callbacks = [DCLCallback("nets", every=2)]
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=callbacks, **quiet)
    trainer.fit(Module(), DataLoader(TensorDataset(X, Y)))
    return callbacks[0].communicator.steps


def weights_and_biases(module):
    return [[getattr(net, name) for net in module.nets] for name in ("weight", "bias")]


def second_from_epoch_1(module, index):
    return module.trainer.optimizers[min(module.current_epoch, 1)]


def replaced_in_epoch_1(module, index):
    if (module.current_epoch, index) == (1, 0):
        (last := module.trainer.optimizers[0]).step()
        module.trainer.optimizers = [torch.optim.Adam(module.nets.parameters())]
        return last.__class__(module.other.parameters())
    return module.trainer.optimizers[0]


@pytest.mark.parametrize(
    ("optimizers", "choose", "steps"),
    [
        (lambda m: [m.nets.parameters(), m.nets.parameters()], second_from_epoch_1, 48),
        (weights_and_biases, second_from_epoch_1, 48),
        (lambda m: [m.nets.parameters()], replaced_in_epoch_1, 48),
        (weights_and_biases, lambda m, index: m.trainer.optimizers[index % 4 == 3], 12),
    ],
    ids=["the same weights", "other weights", "a new optimizer", "three to one, as in a GAN"],
)
def test_lightning_keeps_counting_when_the_optimizer_changes(optimizers, choose, steps):
    assert lightning_fit(optimizers, choose) == steps


def test_the_callbacks_refuse_what_would_lose_the_exchange(monkeypatch):
    from lightning.pytorch.strategies import FSDPStrategy

    from dcl_fast.integrations import lightning, transformers

    with pytest.raises(ValueError, match="no optimizer holds the members"):
        lightning_fit(lambda module: [module.other.parameters()], None)
    with pytest.raises(ValueError, match="FSDPStrategy keeps its own shards"):
        lightning.DCLCallback("nets").on_train_start(SimpleNamespace(strategy=FSDPStrategy()), None)
    for name, given in (
        ("DeepSpeed", {"deepspeed": "ds.json"}),
        ("DeepSpeed", {"deepspeed_plugin": object()}),  # as under accelerate launch
        ("FSDP", {"fsdp": ["full_shard"]}),
        ("FSDP", {}),
    ):
        monkeypatch.setenv("ACCELERATE_USE_FSDP", str(not given))
        unset = dict.fromkeys(["deepspeed", "deepspeed_plugin", "fsdp"])
        arguments = SimpleNamespace(**unset | given)
        with pytest.raises(ValueError, match=f"{name} keeps its own shards"):
            transformers.DCLCallback("nets").on_train_begin(arguments, None, None)


def test_hugging_face_saves_and_resumes_members_with_tied_embeddings(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    from dcl_fast.integrations.transformers import DCLCallback

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            config = GPT2Config(vocab_size=9, n_positions=4, n_embd=4, n_layer=1, n_head=1)
            self.nets = nn.ModuleList(GPT2LMHeadModel(config) for _ in range(2))

        def forward(self, input_ids):
            return {"loss": sum(net(input_ids, labels=input_ids).loss for net in self.nets)}

    models, data = [Model(), Model()], [{"input_ids": torch.arange(4)}] * 8
    for model, resume in zip(models, (False, True), strict=True):
        arguments = TrainingArguments(tmp_path, max_steps=2, use_cpu=True, disable_tqdm=True)
        trainer = Trainer(model, arguments, train_dataset=data, callbacks=[DCLCallback("nets")])
        if resume:
            trainer._load_from_checkpoint(tmp_path / "checkpoint-2")
        else:
            trainer.train()
    assert_same_state(models[:1], models[1:])
    assert all(net.lm_head.weight is net.transformer.wte.weight for net in models[1].nets)


WHOLE = ("tabular_regression", "language_model", "photos")  # test_examples.py runs these


@pytest.mark.parametrize(
    "example",
    sorted(path for path in ROOT.glob("examples/*.py") if path.stem not in WHOLE),
    ids=lambda path: path.stem,
)
def test_example(example, tmp_path):
    launcher = (
        [*TORCHRUN, "--nproc-per-node=2"] if "torchrun" in example.read_text() else [sys.executable]
    )
    output = subprocess.check_output([*launcher, example], cwd=tmp_path, text=True)
    assert float(re.findall(r"accuracy ([\d.]+)", output)[-1]) > 0.9


def test_the_readmes_loop_gains_over_independent_training():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)

    def error(code):
        torch.manual_seed(0)
        exec(code, scope := {})
        x = torch.randn(4096, 8)
        return min(F.mse_loss(model(x), scope["target"](x)).item() for model in scope["models"])

    assert error(code) < 0.9 * error(code.replace("beta=1, every=2, extrapolate=True", "beta=0"))


PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_the_python_in_the_docs(page, tmp_path):
    """A page's blocks run as one program, after the commands marked `<!-- run -->`. A block marked
    `<!-- gpu -->` needs one, and a page with `<!-- torchrun -->` runs in two processes."""
    text = page.read_text()
    for commands in re.findall(r"<!-- run -->\n```sh\n(.*?)```", text, re.DOTALL):
        script = f'dcl-fast() {{ "{sys.executable}" -m dcl_fast "$@"; }}\n{commands}'
        subprocess.run(["bash", "-ec", script], cwd=tmp_path, check=True)
    blocks = re.findall(r"(<!-- gpu -->\n)?```python\n(.*?)```", text, re.DOTALL)
    (program := tmp_path / "page.py").write_text(
        "\n".join(code for gpu, code in blocks if torch.cuda.is_available() or not gpu)
    )
    launcher = (
        [*TORCHRUN, "--nproc-per-node=2"] if "<!-- torchrun -->" in text else [sys.executable]
    )
    done = subprocess.run([*launcher, program], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
