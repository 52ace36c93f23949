"""PyTorch Lightning's own loop, checkpoints and limits; Fabric; and accelerate."""

import json
import re
import sys
import textwrap
import warnings

import pytest
import torch
from support import ROOT, TORCHRUN, indices, run

from dali_cosmo import Mix
from dali_cosmo.torch import Loader

lightning = pytest.importorskip("lightning")
from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402
from lightning.pytorch.utilities import CombinedLoader  # noqa: E402

NUM_EPOCHS = 3
ALL_SAMPLES = list(range(13))  # of the fixture `shards`


class Recorder(lightning.LightningModule):
    """Notes the samples that it gets: a list for each training step, and one for all validation."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen = []
        self.validated = []

    def training_step(self, batch):
        if isinstance(batch, list):  # from a CombinedLoader
            batch = batch[0]
        self.seen.append(batch["index"].tolist())
        return self.weight * batch["x"].mean()

    def validation_step(self, batch):
        self.validated += batch["index"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class MixRecorder(Recorder):
    """Notes each training step of a `Mix`, as its loader's name and its samples."""

    def training_step(self, named_batch):
        name, batch = named_batch
        self.seen.append((name, batch["index"].tolist()))
        return self.weight * batch["x"].mean()


def list_steps(loader, limit=None):
    """What a `Recorder` should see in training: a plain loop's first `limit` batches an epoch."""
    steps = []
    for _ in range(NUM_EPOCHS):
        batches = list(loader)[:limit]
        steps += [batch["index"].tolist() for batch in batches]
    return steps


def list_mix_steps(mix):
    """What a `MixRecorder` should see in training."""
    steps = []
    for _ in range(NUM_EPOCHS):
        steps += [(name, batch["index"].tolist()) for name, batch in mix]
    return steps


def save_every_step(folder):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)


def read_rank_reports(folder):
    """What each of two ranks has written at the end of its training."""
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def trainer_with(callbacks=(), **options):
    return lightning.Trainer(
        accelerator="cpu",
        max_epochs=NUM_EPOCHS,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize("period", [{"every_n_train_steps": 1}, {"every_n_epochs": 1}], ids=str)
def test_resuming_from_every_checkpoint(shards, tmp_path, limit, period):
    def fit(callbacks, checkpoint=None):
        model = Recorder()
        trainer = trainer_with(callbacks, limit_train_batches=limit, num_sanity_val_steps=1)
        with Loader(shards, 3) as train, Loader(shards, 5, train=False) as validation:
            trainer.fit(model, train, validation, ckpt_path=checkpoint)
        return model

    with Loader(shards, 3) as reference:
        expected = list_steps(reference, limit)
    unbroken = fit([ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **period)])
    assert unbroken.seen == expected
    sanity_check = list(range(5))
    assert unbroken.validated == sanity_check + ALL_SAMPLES * NUM_EPOCHS

    checkpoints = list(tmp_path.glob("step=*.ckpt"))
    assert len(checkpoints) >= 3
    for checkpoint in checkpoints:
        step = int(checkpoint.stem.removeprefix("step="))
        assert fit([], checkpoint).seen == expected[step:], checkpoint.name


def test_resuming_a_mixture_from_every_checkpoint(shards, tmp_path):
    def make_mix():
        return Mix({"a": Loader(shards, 6), "b": Loader(shards | {"crop": 3}, 5)}, [2, 1])

    def fit(callbacks, checkpoint=None):
        model = MixRecorder()
        trainer_with(callbacks).fit(model, make_mix(), ckpt_path=checkpoint)
        return model.seen

    expected = list_mix_steps(make_mix())
    assert len(expected) == 12
    assert fit([save_every_step(tmp_path)]) == expected
    for step in range(1, 12):
        assert fit([], tmp_path / f"step={step}.ckpt") == expected[step:]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_a_mixture_that_is_built_before_its_ranks(shards, tmp_path, strategy):
    program = """
        import json, pathlib, sys
        from dali_cosmo import Mix
        from dali_cosmo.torch import Loader
        from loader.test_lightning import MixRecorder, trainer_with

        class Model(MixRecorder):
            def on_train_end(self):
                pathlib.Path(f"{self.global_rank}.json").write_text(json.dumps(self.seen))

        if __name__ == "__main__":
            spec = json.loads(sys.argv[1])
            mix = Mix({"a": Loader(spec, 1, device="cpu"), "b": Loader(spec, 2, device="cpu")})
            trainer_with(devices=2, strategy=sys.argv[2]).fit(Model(), mix)
    """
    (tmp_path / "fit.py").write_text(textwrap.dedent(program))
    run([sys.executable, "fit.py", json.dumps(shards), strategy], cwd=tmp_path)

    first_rank, second_rank = read_rank_reports(tmp_path)
    joined_steps = []
    for (name, first_half), (_, second_half) in zip(first_rank, second_rank, strict=True):
        joined_steps.append((name, first_half + second_half))
    on_one_rank = Mix({"a": Loader(shards, 2), "b": Loader(shards, 4)})
    assert joined_steps == list_mix_steps(on_one_rank)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_fork"])
def test_ddp_trains_validates_each_sample_once_and_resumes_mid_epoch(shards, tmp_path, strategy):
    def fit(*checkpoint):
        """Return each step's samples and all the validated ones, over both ranks."""
        program = [ROOT / "tests/programs/lightning_ddp.py", json.dumps(shards), strategy]
        run([sys.executable, *program, *checkpoint], cwd=tmp_path)
        first_report, second_report = read_rank_reports(tmp_path)
        first_seen, first_validated = first_report
        second_seen, second_validated = second_report
        steps = [first + second for first, second in zip(first_seen, second_seen, strict=True)]
        return steps, sorted(first_validated + second_validated)

    with Loader(shards, 4) as reference:
        expected = list_steps(reference)
    steps, validated = fit()
    assert steps == expected
    assert validated == sorted(ALL_SAMPLES * 3)

    steps, validated = fit("step=4.ckpt")  # in the second epoch
    assert steps == expected[4:]
    assert validated == sorted(ALL_SAMPLES * 2)


def test_a_cycled_loader_warns_once_and_the_remedy_works(shards):
    longer_spec = {**shards, "epoch_size": 36}

    def fit(cycled_spec):
        """Count the cycled loader's distinct batches, and the warnings about it."""
        model = Recorder()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            loaders = [Loader(cycled_spec, 6), Loader(longer_spec, 6)]
            trainer_with().fit(model, CombinedLoader(loaders, "max_size_cycle"))
        messages = [str(warning.message) for warning in caught]
        ours = [message for message in messages if re.search("set_epoch.*epoch_size", message)]
        distinct_batches = {tuple(batch) for batch in model.seen}
        return {"batches": len(distinct_batches), "warnings": len(ours)}

    assert fit(shards) == {"batches": 10, "warnings": 1}
    assert fit(longer_spec) == {"batches": 18, "warnings": 0}


def test_overfitting_one_batch_with_train_false(shards):
    model = Recorder()
    trainer_with(overfit_batches=1).fit(model, Loader(shards, 3, train=False))
    assert model.seen == [[0, 1, 2]] * NUM_EPOCHS


@pytest.mark.parametrize("recorder_class", [Recorder, MixRecorder])
def test_resuming_after_estimated_stepping_batches(shards, tmp_path, recorder_class):
    class ModelWithSchedule(recorder_class):
        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 12
            return super().configure_optimizers()

    def fit(callbacks, checkpoint=None):
        loader = Loader(shards, 3)
        if recorder_class is MixRecorder:
            loader = Mix({"a": loader})
        model = ModelWithSchedule()
        trainer_with(callbacks).fit(model, loader, ckpt_path=checkpoint)
        return model.seen

    unbroken = fit([save_every_step(tmp_path)])
    for step in range(1, 12):
        assert fit([], tmp_path / f"step={step}.ckpt") == unbroken[step:]


def test_save_hyperparameters_leaves_the_loader_alone(shards, tmp_path):
    class ModelWithLoader(Recorder):
        def __init__(self, loader):
            super().__init__()
            self.save_hyperparameters()  # which copies the loader, and pickles it

    loader = Loader(shards, 3)
    model = ModelWithLoader(loader)
    trainer_with([ModelCheckpoint(tmp_path)]).fit(model, loader)
    with Loader(shards, 3) as reference:
        assert model.seen == list_steps(reference)


def pass_state_through_fabric(source, target, path):
    fabric = lightning.Fabric(accelerator="cpu")
    fabric.save(path, {"loader": source})
    fabric.load(path, {"loader": target})


def pass_state_through_accelerate(source, target, path):
    accelerate = pytest.importorskip("accelerate")
    saver = accelerate.Accelerator(cpu=True)
    saver.register_for_checkpointing(source)
    saver.save_state(path)
    restorer = accelerate.Accelerator(cpu=True)
    restorer.register_for_checkpointing(target)
    restorer.load_state(path)


@pytest.mark.parametrize("pass_state", [pass_state_through_fabric, pass_state_through_accelerate])
def test_checkpoints_of_other_trainers(shards, tmp_path, pass_state):
    interrupted = Loader(shards, 3)
    resumed = Loader(shards, 3)
    first_batch = next(iter(interrupted))
    pass_state(interrupted, resumed, tmp_path / "saved")
    assert indices([first_batch]) + indices(resumed) == indices(Loader(shards, 3))


@pytest.mark.slow
def test_accelerate_gathers_exact_metrics_with_valid(shards, tmp_path):
    pytest.importorskip("accelerate")
    program = """
        import json, sys, accelerate
        from dali_cosmo.torch import Loader

        accelerator = accelerate.Accelerator(cpu=True)
        seen = []
        for batch in Loader(json.loads(sys.argv[1]), 3, train=False):
            y, valid = accelerator.gather_for_metrics((batch["y"], batch["valid"]))
            seen += y[valid].tolist()
        accelerator.print(seen)
    """
    (tmp_path / "gather.py").write_text(textwrap.dedent(program))
    result = run([*TORCHRUN, tmp_path / "gather.py", json.dumps(shards)])
    assert json.loads(result.stdout.splitlines()[-1]) == ALL_SAMPLES
