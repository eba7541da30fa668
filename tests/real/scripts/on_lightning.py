import os

import lightning
import torch
import toy
from lightning.pytorch.callbacks import ModelCheckpoint


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = toy.make_model()

    def training_step(self, *_):
        return toy.loss_at(self.model, self.global_step)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


module = Module()
saver = ModelCheckpoint(every_n_train_steps=toy.SAVE_EVERY, save_last=True)
trainer = lightning.Trainer(max_steps=toy.STEPS, accelerator="cpu", default_root_dir="out", callbacks=[saver])
trainer.fit(module, torch.utils.data.DataLoader(range(100)), ckpt_path=os.environ.get("RESUME_PATH") or None)
torch.save(module.state_dict(), "final.pt")
