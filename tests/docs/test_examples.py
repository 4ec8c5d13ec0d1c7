import runpy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms.functional import to_tensor

from benchbench import evaluate
from tests.support.own_sets import STATED, StrongestChannel, tinted
from tests.support.paths import REPOSITORY

IMAGES = torch.stack([to_tensor(tinted(number % 3, number)) for number in range(24)])
LABELS = torch.arange(24) % 3
VAL = TensorDataset(IMAGES, LABELS)
SETTINGS = {**STATED, "benchmarks": "corruptions", "corruptions": "gaussian_noise", "severities": 5}


@pytest.fixture(autouse=True)
def _without_update_check(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")


def example(name):
    return runpy.run_path(str(REPOSITORY / f"docs/examples/{name}.py"))


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.Dropout(0.2), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 3))


def top1(model):
    output = model.eval()(IMAGES)
    return pytest.approx(100 * float((getattr(output, "logits", output).argmax(1) == LABELS).double().mean()))


@pytest.mark.parametrize("name", ["tilt", "sensor_noise"])
def test_the_perturbations_repeat_and_grow_with_severity(name):
    file = REPOSITORY / "docs/examples/perturbations.py"
    options = {"perturbations": f"{name}={file}:{name}", "severities": "1,5", "out": False, **STATED}
    first, again = (evaluate(StrongestChannel(), VAL, batch_size=size, **options) for size in (5, 24))
    rows = first.predictions(name)
    assert rows["loss"].tolist() == pytest.approx(again.predictions(name)["loss"].tolist(), rel=1e-4)
    mild, harsh = rows.groupby("severity")["loss"].mean()
    assert mild < harsh


def test_a_plain_loop_logs_each_epoch_and_trains_as_it_would_without(monkeypatch):
    train, batches = example("plain_loop")["train"], DataLoader(VAL, 8, shuffle=True)
    history = train(model := network(), batches, VAL, 3, **SETTINGS)
    assert model.training
    assert [(row["epoch"], "corruptions/retention" in row) for row in history] == [
        (n, True) for n in range(3)
    ]
    assert history[-1]["custom/top1"] == top1(model)
    monkeypatch.setattr("benchbench.evaluate", lambda *_, **__: type("Empty", (), {"to_dict": dict}))
    train(undisturbed := network(), batches, VAL, 3)
    torch.testing.assert_close(model.state_dict(), undisturbed.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_lightning_can_monitor_the_figures():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def forward(self, images):
            return self.network(images)

        def training_step(self, batch):
            return nn.functional.cross_entropy(self(batch[0]), batch[1])

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-2)

    best = lightning.pytorch.callbacks.ModelCheckpoint(monitor="corruptions/top1", mode="max")
    callbacks = [example("lightning_callback")["Robustness"](VAL, **SETTINGS), best]
    trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", callbacks=callbacks, logger=False)
    trainer.fit(module := Module(), DataLoader(VAL, 8), DataLoader(VAL, 8))
    assert float(trainer.callback_metrics["custom/top1"]) == top1(module)
    assert best.best_model_score >= trainer.callback_metrics["corruptions/top1"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("step", [1, -1])
def test_lightning_logs_the_figures_of_the_averaged_weights_that_it_saves(step):
    import lightning

    class Module(lightning.LightningModule):
        """Wrong on every image at first. It learns in one epoch, and its slow average does not."""

        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(-10 * torch.eye(3))

        def forward(self, images):
            return images.mean((2, 3)) @ self.weight

        def training_step(self, batch):
            return nn.functional.cross_entropy(self(batch[0]), batch[1])

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 20.0)

    averaging = lightning.pytorch.callbacks.EMAWeightAveraging(decay=0.999)
    callbacks = [averaging, example("lightning_callback")["Robustness"](VAL, **STATED)][::step]
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", callbacks=callbacks, logger=False)
    trainer.fit(Module(), DataLoader(VAL, 3), DataLoader(VAL, 8))
    saved = torch.load(path := trainer.checkpoint_callback.best_model_path, weights_only=False)
    (raw := Module()).load_state_dict(saved["current_model_state"])
    assert float(trainer.callback_metrics["custom/top1"]) == top1(Module.load_from_checkpoint(path))
    assert float(trainer.callback_metrics["custom/top1"]) != top1(raw)


@pytest.mark.slow
def test_the_hugging_face_trainer_logs_the_figures_and_picks_by_them():
    import transformers

    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=3)
    items = [{"pixel_values": image, "labels": label} for image, label in VAL]
    arguments = transformers.TrainingArguments(
        "trained",
        num_train_epochs=3,
        learning_rate=1e-2,
        eval_strategy="epoch",
        save_strategy="epoch",
        metric_for_best_model="corruptions/top1",
        use_cpu=True,
        report_to=[],
    )
    trainer = example("hf_trainer")["RobustnessTrainer"](
        transformers.ResNetForImageClassification(config),
        arguments,
        train_dataset=items,
        eval_dataset=items,
        robustness={"data": items, **SETTINGS},
    )
    trainer.train()
    logged = [row for row in trainer.state.log_history if "eval_custom/top1" in row]
    assert (len(logged), logged[-1]["eval_custom/top1"]) == (3, top1(trainer.model))
    assert trainer.state.best_metric == max(row["eval_corruptions/top1"] for row in logged)
