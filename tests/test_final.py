"""The Trainer's averaged network: its scores, its predictions, stopping early and exporting."""

import json
import threading

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from cases import DEVICES
from plain_loop import Recipe, assert_same_state, make_images
from test_average import Endless, assert_fitted, normed
from test_cli import cli  # noqa: F401
from test_distributed import on_ranks  # noqa: F401
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dcl_fast as dcl

TRAIN, VAL = make_images(), make_images(30, 2)


def trainer(device="cpu", **options):
    return Recipe(device=device).create_trainer(**{"shared_init": True, "every": 1} | options)


def loss_of(model, data=VAL):
    x, y = (tensor.to(next(model.parameters()).device) for tensor in data.tensors)
    return F.cross_entropy(model(x), y).item()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("schedule", ["sequential", "auto", "vmap"])
@pytest.mark.parametrize("data", [TRAIN, list(TRAIN), DataLoader(TRAIN, 8)], ids=range(3))
def test_the_scored_average_is_the_one_returned_and_training_is_unchanged(data, schedule, device):
    seen = []
    scored, plain = (
        trainer(device, schedule=schedule, callbacks=hooks)
        for hooks in ([lambda t, _: seen.append(loss_of(t.average()))], [])
    )
    history = scored.fit(data, VAL, 2)
    assert [record["average_loss"] for record in history] == pytest.approx(seen, rel=1e-5)
    assert loss_of(scored.average()) == pytest.approx(seen[-1], rel=1e-5)
    assert list(scored.summary)[:2] == ["average_loss", "average_accuracy"]
    plain.fit(data, epochs=2)
    assert_same_state([*scored.models, scored.average()], [*plain.models, plain.average()])


def test_the_line_labels_every_score(capsys):
    def top(output, _):
        return output.amax(1).mean()

    (record,) = trainer(metrics={"top\x1b": top, "again": top}, progress=True).fit(TRAIN, VAL, 1)
    place, held_out, training, _ = capsys.readouterr().out.splitlines()[-1].split(" | ")
    top, loss, members = (record[n] for n in ("average_again", "average_loss", "val_again"))
    assert place == "epoch 1/1"
    assert held_out.startswith(
        f"held out: average 'top\\x1b' {top:#.4g}, again {top:#.4g}, loss {loss:#.4g}; members "
        f"'top\\x1b' {sum(members) / 3:#.4g} ({min(members):#.4g} to {max(members):#.4g}); ensemble"
    )
    assert training.startswith("training: 'top")
    assert training.endswith(f"loss {sum(record['train_loss']) / 3:#.4g}")


@pytest.mark.parametrize("device", DEVICES)
def test_a_streams_average_is_refitted_alike_after_a_resume(tmp_path, device):
    x = 3 * torch.randn(500, 4) + 2

    def fit(steps, out):
        made = dcl.Trainer(normed, 2, 0.5, 2, batch_size=64, device=device, progress=False)
        made.fit(Endless(x), steps=steps, out=tmp_path / out, resume=True)
        return made

    assert_fitted(fit(3, "broken").average(), x.to(device), 0.1)
    resumed, whole = fit(70, "broken"), fit(70, "whole")
    assert len(whole._last_source._sample) == 35
    assert_same_state([resumed.average()], [whole.average()])
    assert_fitted(whole.average(), x.to(device), 0.1)
    assert_fitted(whole.average(x + 9), x.to(device) + 9, 0.1)


def test_a_stream_that_takes_turns_between_sources_is_sampled_from_all():
    class Turns(Endless):
        def __iter__(self):
            while True:
                yield from (
                    (torch.randn(32, 4) + shift, torch.zeros(32).long()) for shift in (0, 9)
                )

    made = dcl.Trainer(lambda: nn.Sequential(nn.BatchNorm1d(4)), 2)
    made.fit(DataLoader(Turns(None), None), steps=64)
    assert (made.average()[0].running_mean - 4.5).abs().max() < 2


def test_a_step_that_cannot_evaluate_still_refits():
    def step(model, batch):
        assert model.training
        return model(batch["x"]).square().mean()

    made, x = dcl.Trainer(normed, 2, 0.5, 2, step=step, device="cpu"), 3 * torch.randn(1024, 4)
    made.fit([{"x": row} for row in x], epochs=1)
    assert_fitted(model := made.average(), x)
    found = made.predict([{"x": row} for row in x], forward=lambda m, batch: m(batch["x"]))
    torch.testing.assert_close(found, model(x))
    torch.testing.assert_close(made.predict(x, "ensemble"), made.predict(x, "members").mean(0))


def test_members_that_cannot_be_averaged_still_train():
    def make():
        (model := Recipe().make_model()).lock = threading.Lock()
        return model

    with pytest.warns(UserWarning, match="not scored or saved: .* copy of a member"):
        history = dcl.Trainer(make, 2).fit(TRAIN, VAL, 2)
    assert "val_loss" in history[1]
    assert "average_loss" not in history[1]

    def step(model, batch):
        return (1 + made.models.index(model)) * F.cross_entropy(model(batch[0]), batch[1])

    made = dcl.Trainer(lambda: nn.Sequential(nn.Flatten(), nn.Linear(72, 3)), 2, step=step)
    with pytest.warns(UserWarning, match="scoring it raised ValueError"):
        assert "val_loss" in made.fit(TRAIN, VAL, 2)[1]
    with pytest.warns(UserWarning, match="far apart"):
        dcl.Trainer(lambda: nn.Linear(9, 9), 2, beta=0).average()


@pytest.mark.parametrize("device", DEVICES)
def test_predictions_are_in_order_and_match_the_scores(device):
    made, (x, y) = trainer(device), VAL.tensors
    (record,) = made.fit(TRAIN, VAL, 1)
    for data in (x, VAL, TensorDataset(x), list(x), DataLoader(VAL, 7)):
        for of in ("average", "ensemble"):
            found = F.cross_entropy(made.predict(data, of), y).item()
            assert found == pytest.approx(record[f"{of}_loss"], rel=1e-4)
        found = [F.cross_entropy(own, y).item() for own in made.predict(data, "members")]
        assert found == pytest.approx(record["val_loss"], rel=1e-4)
    assert all(model.training for model in made.models)
    made.models[0][0].weight.data[0] = torch.nan
    members = made.predict(x, "members")
    assert members[0].isnan().all()
    torch.testing.assert_close(made.predict(x, "ensemble").exp(), members[1:].softmax(2).mean(0))
    for arguments, message in (
        ((DataLoader(VAL, shuffle=True),), "shuffles"),
        ((x, "mean"), "of must be"),
        ((x, "best"), "no best network"),
        ((x[:0],), "data has 0 samples"),
    ):
        with pytest.raises(ValueError, match=message):
            made.predict(*arguments)


def test_predictions_of_several_inputs_and_of_a_hugging_face_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    class Scaled(nn.Linear):
        def forward(self, x, scale=1):
            return super().forward(x) * scale

    x, scale = torch.randn(9, 2), torch.randn(9, 1)
    made = dcl.Trainer(lambda: Scaled(2, 1), 2, loss=F.mse_loss, device="cpu")
    made.fit(TensorDataset(x, scale, scale), epochs=1)
    torch.testing.assert_close(made.predict(TensorDataset(x, scale)), made.average()(x, scale))

    config = GPT2Config(vocab_size=9, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(9, (10, 4))]
    made = dcl.Trainer(lambda: GPT2LMHeadModel(config), 2, batch_size=4)
    (record,) = made.fit(data, data, 1)
    logits, labels = made.predict(data)["logits"], torch.stack([row["labels"] for row in data])
    loss = F.cross_entropy(logits[:, :-1].mT, labels[:, 1:]).item()
    assert loss == pytest.approx(record["average_loss"], rel=1e-4)
    assert made.predict(data, "members")["logits"].shape == (2, 10, 4, 9)


@pytest.mark.parametrize("device", DEVICES)
def test_early_stopping_keeps_the_best_and_survives_a_resume(tmp_path, device):
    def fit(epochs, out, patience=3):
        made = trainer(device, callbacks=[dcl.EarlyStopping(patience=patience)])
        made.fit(TRAIN, VAL, epochs, out=tmp_path / out, resume=True)
        return made

    whole = fit(50, "whole")
    losses = [record["average_loss"] for record in whole.history]
    best = 1 + losses.index(min(losses))
    assert whole.epoch == best + 3 < 50
    assert whole.summary["best"]["epoch"] == best
    assert loss_of(whole.average(best=True)) == pytest.approx(min(losses), rel=1e-5)
    fit(best + 1, "broken")
    for resumed in (fit(50, "broken"), fit(50, "broken")):  # the second has nothing left to do
        assert (resumed.epoch, resumed.summary["best"]) == (whole.epoch, whole.summary["best"])
        assert_same_state(
            [resumed.average(best=True), resumed.average()],
            [whole.average(best=True), whole.average()],
        )
    assert fit(50, "broken", patience=4).epoch > whole.epoch
    whole.fit(TRAIN, VAL, 2)
    assert whole.epoch == best + 5


def test_patience_counts_evaluations_and_a_small_gain_is_kept_but_buys_none():
    scores = iter([1.0, 2.0, 2.05, torch.nan, 9])

    def add(_, record):
        if "val_loss" in record:
            record["mine"] = next(scores)

    made = trainer(callbacks=[add, dcl.EarlyStopping("mine", 2, min_delta=0.1, mode="max")])
    made.fit(TRAIN, VAL, steps=99, log_every=1, eval_every=3)
    assert (made.steps, made.summary["best"]["steps"]) == (12, 9)


def test_mistakes_in_monitoring_are_named(tmp_path):
    with pytest.raises(ValueError, match="should fall or rise"):
        dcl.EarlyStopping("score")
    for hooks, val, message in (
        ([dcl.KeepBest()], None, "pass val_data"),
        ([dcl.KeepBest("f1")], VAL, "no score 'f1' .* average_accuracy"),
        ([dcl.KeepBest(), dcl.EarlyStopping()], VAL, "only one callback"),
    ):
        with pytest.raises(ValueError, match=message):
            trainer(callbacks=hooks).fit(TRAIN, val, 1)
    trainer(callbacks=[dcl.KeepBest()]).fit(TRAIN, VAL, 1, out=tmp_path)
    with pytest.raises(ValueError, match="KeepBest monitored"):
        trainer(callbacks=[dcl.KeepBest("accuracy")]).fit(TRAIN, VAL, 2, out=tmp_path, resume=True)


def test_export_takes_a_trainers_folder(cli):  # noqa: F811
    def exported(line):
        said = cli(f"export {line} --out m.safetensors --force")
        (model := Recipe().make_model()).load_state_dict(
            safetensors.torch.load_file("m.safetensors")
        )
        return said, [model]

    made = trainer(callbacks=[dcl.EarlyStopping(patience=2)])
    made.fit(TRAIN, VAL, 50, out="run")
    said, model = exported("run")
    assert f"the best averaged network, of epoch {made.epoch - 2}" in said
    assert_same_state(model, [made.average(best=True)])
    assert_same_state(exported("run --average")[1], [made.average()])
    assert_same_state(exported("run --member 1")[1], made.models[1:2])
    assert "its network is not known" in cli("predict m.safetensors .", 1)
    assert "its network is not known" in cli("eval run", 1)
    (further := trainer()).fit(TRAIN, None, made.epoch + 1, out="run", resume=True)
    assert_same_state(exported("run")[1], [further.average()])
    assert_same_state([further.average(best=True)], model)

    made = dcl.Trainer(
        lambda: torch.compile(Recipe().make_model(), backend="eager"), 2, device="cpu"
    )
    made.fit(TRAIN, epochs=1, out="compiled")
    assert_same_state(exported("compiled")[1], [made.average()])
    assert_same_state(exported("compiled --member 0")[1], [made.models[0]._orig_mod])
    torch.save(torch.load("compiled/checkpoint.pt") | {"average": None}, "compiled/checkpoint.pt")
    assert "has no averaged network" in cli("export compiled --out x.pt", 1)


@pytest.mark.parametrize(("together", "expected"), [(True, "the average"), (False, "member 0")])
def test_members_that_started_apart_must_have_come_closer(cli, together, expected):  # noqa: F811
    trainer(shared_init=together).fit(TRAIN, epochs=1, out="run")
    content = torch.load("run/checkpoint.pt")
    content["record"]["distance"] = 0.1
    torch.save(content, "run/checkpoint.pt")
    assert f"m.pt: {expected}" in cli("export run --out m.pt")


@pytest.mark.parametrize(
    ("distance", "held_out", "expected"),
    [
        (0.006, None, "the average of 3 members"),
        (0.7, None, "member 0, because the members are too far apart to average (distance 0.70)"),
        (0.006, (0.65, [0.61, 0.60, 0.66]), "the average of 3 members"),
        (0.7, (0.65, [0.61, 0.60, 0.62]), "the average of 3 members"),
        (0.006, (0.55, [0.61, 0.62, 0.60]), "member 1, because the average is worse (validation"),
    ],
)
def test_export_never_chooses_by_training_scores(cli, distance, held_out, expected):  # noqa: F811
    trainer().fit(TRAIN, held_out and VAL, 1, out="run")
    content = torch.load("run/checkpoint.pt")
    content["record"] |= {
        "distance": distance,
        "train_loss": [1, 1, 0],
        "train_accuracy": [0, 0, 1],
    }
    if held_out:
        content["record"] |= {"average_accuracy": held_out[0], "val_accuracy": held_out[1]}
    torch.save(content, "run/checkpoint.pt")
    assert f"m.pt: {expected}" in cli("export run --out m.pt")


def _across(rank, group, out):
    alone, spread = (
        trainer(group=each, callbacks=[dcl.EarlyStopping(patience=1)], schedule="sequential")
        for each in (None, group)
    )
    alone.fit(TRAIN, VAL, 20)
    spread.fit(TRAIN, VAL, 20, out=out)
    assert spread.epoch == alone.epoch < 20
    assert spread.summary["average_loss"] == pytest.approx(alone.summary["average_loss"], rel=1e-3)
    for of in ("average", "best", "ensemble", "members"):
        torch.testing.assert_close(
            spread.predict(VAL, of), alone.predict(VAL, of), rtol=0, atol=2e-3
        )


def test_across_ranks(on_ranks, tmp_path):  # noqa: F811
    on_ranks(2, _across, tmp_path)
    assert "best" in json.loads((tmp_path / "summary.json").read_text())


@pytest.mark.parametrize(
    ("samples", "pretrained", "options", "kept"),
    [(40, True, {}, 0.5), (40, False, {}, 0), (256, True, {}, 0), (40, True, {"beta": 0}, 0)],
)
@pytest.mark.filterwarnings("ignore:the members are far apart")
def test_on_few_samples_settled_statistics_of_close_members_count_half(
    samples, pretrained, options, kept
):
    def make_model():
        model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2))
        model[0].num_batches_tracked += 1000 * pretrained
        model[0].running_mean += 5
        return model

    x = torch.randn(samples, 2)
    trainer = dcl.Trainer(make_model, 2, batch_size=64, device="cpu", progress=False, **options)
    trainer.fit(TensorDataset(x, (x[:, 0] > 0).long()), epochs=1)
    own = sum(model[0].running_mean for model in trainer.models) / 2
    torch.testing.assert_close(trainer.average()[0].running_mean, x.mean(0).lerp(own, kept))
    torch.testing.assert_close(trainer.average(x)[0].running_mean, x.mean(0))
