"""PyTorch Lightning's own loop, checkpoints and limits."""

import pytest
import torch
from support import indices

from dali_cosmo.torch import Loader

lightning = pytest.importorskip("lightning")
from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: E402


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.validated = torch.nn.Parameter(torch.ones(1)), [], []

    def training_step(self, batch):
        self.seen.append(batch["index"].tolist())
        return self.weight * batch["x"].mean()

    def validation_step(self, batch):
        self.validated += batch["index"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize("saved", [{"every_n_train_steps": 1}, {"every_n_epochs": 1}], ids=str)
def test_resuming_from_every_checkpoint(shards, tmp_path, limit, saved):
    def fit(callbacks, checkpoint=None):
        model = Recorder()
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=3,
            limit_train_batches=limit,
            num_sanity_val_steps=1,
            callbacks=callbacks,
            enable_checkpointing=bool(callbacks),
            **quiet,
        )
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
