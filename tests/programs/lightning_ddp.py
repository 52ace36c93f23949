"""Fits on two ranks under Lightning, perhaps from a checkpoint, and notes what each saw.

usage: lightning_ddp.py SPEC STRATEGY [CHECKPOINT]
"""

import json
import sys
from pathlib import Path

from lightning.pytorch.callbacks import ModelCheckpoint
from loader.test_lightning import Recorder, trainer_with

from dali_cosmo.torch import Loader

spec = json.loads(sys.argv[1])
strategy = sys.argv[2]
checkpoint = sys.argv[3] if len(sys.argv) > 3 else None


class Model(Recorder):
    def train_dataloader(self):
        return Loader(spec, 2, device="cpu")

    def val_dataloader(self):
        return Loader(spec, 3, train=False, device="cpu")

    def validation_step(self, batch):
        self.validated += batch["index"][batch["valid"]].tolist()

    def on_train_end(self):
        Path(f"{self.global_rank}.json").write_text(json.dumps([self.seen, self.validated]))


saver = ModelCheckpoint(".", "{step}", save_top_k=-1, every_n_train_steps=1)
trainer = trainer_with([saver], devices=2, strategy=strategy, num_sanity_val_steps=0)
trainer.fit(Model(), ckpt_path=checkpoint)
