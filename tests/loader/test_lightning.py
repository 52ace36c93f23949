"""PyTorch Lightning's own loop, checkpoints and limits; Fabric; and accelerate."""

import json
import re
import sys
import warnings

import pytest
import torch
from support import ROOT, TORCHRUN, indices, run

from dali_cosmo import Mix
from dali_cosmo.torch import Loader

lightning = pytest.importorskip("lightning")
from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402
from lightning.pytorch.utilities import CombinedLoader  # noqa: E402


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.validated = torch.nn.Parameter(torch.ones(1)), [], []

    def training_step(self, batch):
        batch = batch[0] if isinstance(batch, list) else batch
        self.seen.append(batch["index"].tolist())
        return self.weight * batch["x"].mean()

    def validation_step(self, batch):
        self.validated += batch["index"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def trainer_with(callbacks=(), **options):
    return lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize("saved", [{"every_n_train_steps": 1}, {"every_n_epochs": 1}], ids=str)
def test_resuming_from_every_checkpoint(shards, tmp_path, limit, saved):
    def fit(callbacks, checkpoint=None):
        model = Recorder()
        trainer = trainer_with(callbacks, limit_train_batches=limit, num_sanity_val_steps=1)
        with Loader(shards, 3) as train, Loader(shards, 5, train=False) as val:
            trainer.fit(model, train, val, ckpt_path=checkpoint)
        return model

    with Loader(shards, 3) as plain:
        expected = [indices([batch]) for _ in range(3) for batch in list(plain)[:limit]]
    unbroken = fit([ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saved)])
    assert unbroken.seen == expected
    assert unbroken.validated == [*range(5), *list(range(13)) * 3]
    checkpoints = list(tmp_path.glob("step=*.ckpt"))
    assert len(checkpoints) >= 3
    for checkpoint in checkpoints:
        assert fit([], checkpoint).seen == expected[int(checkpoint.stem[5:]) :], checkpoint.name


class OfAMixture(Recorder):
    def training_step(self, batch):
        name, own = batch
        self.seen.append((name, own["index"].tolist()))
        return self.weight * own["x"].mean()


def test_resuming_a_mixture_from_every_checkpoint(shards, tmp_path):
    def mixture():
        return Mix({"a": Loader(shards, 6), "b": Loader(shards | {"crop": 3}, 5)}, [2, 1])

    def fit(callbacks, checkpoint=None):
        trainer_with(callbacks).fit(model := OfAMixture(), mixture(), ckpt_path=checkpoint)
        return model.seen

    plain = mixture()
    expected = [(name, indices([batch])) for _ in range(3) for name, batch in plain]
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)
    assert fit([saver]) == expected and len(expected) == 12
    for step in range(1, 12):
        assert fit([], tmp_path / f"step={step}.ckpt") == expected[step:]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_a_mixture_that_is_built_before_its_ranks(shards, tmp_path, strategy):
    (tmp_path / "fit.py").write_text(f"""
import json
from loader.test_lightning import Loader, Mix, OfAMixture, trainer_with
class Model(OfAMixture):
    def on_train_end(self):
        open(f"{{self.global_rank}}.json", "w").write(json.dumps(self.seen))
if __name__ == "__main__":
    mix = Mix({{"a": Loader({shards}, 1, device="cpu"), "b": Loader({shards}, 2, device="cpu")}})
    trainer_with(devices=2, strategy="{strategy}").fit(Model(), mix)
""")
    run([sys.executable, "fit.py"], cwd=tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    plain = Mix({"a": Loader(shards, 2), "b": Loader(shards, 4)})
    joined = [(name, own + theirs) for (name, own), (_, theirs) in zip(*ranks, strict=True)]
    assert joined == [(name, indices([batch])) for _ in range(3) for name, batch in plain]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_fork"])
def test_ddp_trains_validates_each_sample_once_and_resumes_mid_epoch(shards, tmp_path, strategy):
    def fit(*checkpoint):
        program = [ROOT / "tests/programs/lightning_ddp.py", json.dumps(shards), strategy]
        run([sys.executable, *program, *checkpoint], cwd=tmp_path)
        ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
        seen, validated = zip(*ranks, strict=True)
        steps = [own + theirs for own, theirs in zip(*seen, strict=True)]
        return steps, sorted(validated[0] + validated[1])

    with Loader(shards, 4) as plain:
        expected = [indices([batch]) for _ in range(3) for batch in plain]
    assert fit() == (expected, sorted([*range(13)] * 3))
    assert fit("step=4.ckpt") == (expected[4:], sorted([*range(13)] * 2))


def test_a_cycled_loader_warns_once_and_the_remedy_works(shards):
    def fit(shorter):
        model, longer = Recorder(), Loader({**shards, "epoch_size": 36}, 6)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer_with().fit(
                model, CombinedLoader([Loader(shorter, 6), longer], "max_size_cycle")
            )
        told = [each for each in caught if re.search("set_epoch.*epoch_size", str(each.message))]
        return len(set(map(tuple, model.seen))), len(told)

    assert fit(shards) == (10, 1)
    assert fit({**shards, "epoch_size": 36}) == (18, 0)


def test_overfitting_one_batch_with_train_false(shards):
    trainer_with(overfit_batches=1).fit(model := Recorder(), Loader(shards, 3, train=False))
    assert model.seen == [[0, 1, 2]] * 3


@pytest.mark.parametrize("is_mixed", [False, True])
def test_resuming_after_estimated_stepping_batches(shards, tmp_path, is_mixed):
    class Scheduled(OfAMixture if is_mixed else Recorder):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 12
            return super().configure_optimizers()

    def fit(callbacks, checkpoint=None):
        loader = Mix({"a": Loader(shards, 3)}) if is_mixed else Loader(shards, 3)
        trainer_with(callbacks).fit(model := Scheduled(), loader, ckpt_path=checkpoint)
        return model.seen

    unbroken = fit([ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, every_n_train_steps=1)])
    for step in range(1, 12):
        assert fit([], tmp_path / f"step={step}.ckpt") == unbroken[step:]


def test_save_hyperparameters_leaves_the_loader_alone(shards, tmp_path):
    class ArrayDescriptor(Recorder):
        def __init__(self, loader):
            super().__init__()
            self.save_hyperparameters()

    train = Loader(shards, 3)
    trainer_with([ModelCheckpoint(tmp_path)]).fit(model := ArrayDescriptor(train), train)
    with Loader(shards, 3) as plain:
        assert model.seen == [indices([batch]) for _ in range(3) for batch in plain]


@pytest.mark.parametrize("library", ["fabric", "accelerate"])
def test_checkpoints_of_other_trainers(shards, tmp_path, library):
    first, second = Loader(shards, 3), Loader(shards, 3)
    seen = indices([next(iter(first))])
    if library == "fabric":
        fabric = lightning.Fabric(accelerator="cpu")
        fabric.save(tmp_path / "saved", {"loader": first})
        fabric.load(tmp_path / "saved", {"loader": second})
    else:
        accelerate = pytest.importorskip("accelerate")
        for loader, action in ((first, "save_state"), (second, "load_state")):
            accelerator = accelerate.Accelerator(cpu=True)
            accelerator.register_for_checkpointing(loader)
            getattr(accelerator, action)(tmp_path / "saved")
    assert seen + indices(second) == indices(Loader(shards, 3))


@pytest.mark.slow
def test_accelerate_gathers_exact_metrics_with_valid(shards, tmp_path):
    pytest.importorskip("accelerate")
    (tmp_path / "gather.py").write_text(
        "import json, sys, accelerate\n"
        "from dali_cosmo.torch import Loader\n"
        "accelerator, seen = accelerate.Accelerator(cpu=True), []\n"
        "for batch in Loader(json.loads(sys.argv[1]), 3, train=False):\n"
        "    y, valid = accelerator.gather_for_metrics((batch['y'], batch['valid']))\n"
        "    seen += y[valid].tolist()\n"
        "accelerator.print(seen)\n"
    )
    result = run([*TORCHRUN, tmp_path / "gather.py", json.dumps(shards)])
    assert json.loads(result.stdout.splitlines()[-1]) == list(range(13))
