"""Programs that save, resume, stop early or use several entry points."""

import os
import signal
import time

import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader

from tests.end_to_end.corpus.harness import program
from tests.support.models import Net, Validated, batches, dataset, hooks, loader


def saving_alone(job, rank=0, **options):
    def save(trainer, *_):
        if trainer.global_rank == rank:
            trainer.save_checkpoint(job.folder / f"{trainer.global_step}.ckpt", **options)
        else:
            trainer.strategy.barrier()

    return save


@program
def rank_0_saves_at_each_epochs_end(job):
    return job.fit(Net(), batches(job.rank), callbacks=[hooks(on_train_epoch_end=saving_alone(job))], max_epochs=2)


@program
def rank_0_saves_inside_an_accumulation_window(job):
    saver = hooks(on_train_batch_end=saving_alone(job, weights_only=True))
    return job.fit(Net(), batches(job.rank), callbacks=[saver], accumulate_grad_batches=4)


@program
def rank_0_saves_after_validation(job):
    saver = hooks(on_validation_end=saving_alone(job))
    return job.fit(Validated(), batches(job.rank), batches(9, 2), [saver], val_check_interval=2)


@program
def rank_0_saves_between_backward_and_the_update(job):
    return job.fit(Net(), batches(job.rank), callbacks=[hooks(on_after_backward=saving_alone(job))])


@program
def every_rank_saves_in_a_signal_handler(job):
    class Requeued(Net):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            if batch_idx == 3:
                os.kill(os.getpid(), signal.SIGUSR1)
            return loss

    model = Requeued()
    before = signal.signal(signal.SIGUSR1, lambda *_: model.trainer.save_checkpoint(job.folder / "requeue.ckpt"))
    job.fit(model, batches(job.rank))
    signal.signal(signal.SIGUSR1, before)
    return model


@program
def rank_0_writes_the_weights_itself(job):
    def save(trainer, module, *_):
        if trainer.is_global_zero:
            torch.save(module.state_dict(), job.folder / "weights.pt")

    return job.fit(Net(), batches(job.rank), callbacks=[hooks(on_train_batch_end=save)])


@program
def the_best_and_the_last_checkpoint(job):
    saver = ModelCheckpoint(job.folder, monitor="val_loss", save_top_k=2, save_last=True)
    return job.fit(Validated(), batches(job.rank), batches(9, 2), [saver], enable_checkpointing=True, max_epochs=4)


@program
def a_resume_in_the_middle_of_an_epoch(job):
    saver = ModelCheckpoint(job.folder, "{step}", every_n_train_steps=4, save_top_k=-1)
    job.fit(Net(), DataLoader(dataset(), 8), callbacks=[saver], enable_checkpointing=True)
    job.trainer(max_epochs=2).fit(model := Net(), DataLoader(dataset(), 8), ckpt_path=job.folder / "step=4.ckpt")
    return model


@program
def early_stopping(job):
    stopper = EarlyStopping("val_loss", min_delta=10, patience=1)
    return job.fit(Validated(), batches(job.rank), batches(9, 2), [stopper], val_check_interval=2, max_epochs=5)


@program
def an_epoch_left_early_by_a_hook(job):
    class Impatient(Net):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    return job.fit(Impatient(), batches(job.rank), max_epochs=3)


@program
def fit_validate_test_predict_and_fit_again(job):
    trainer, model, data = job.trainer(), Validated(), DataLoader(dataset(), 8)
    for method in (trainer.fit, trainer.validate, trainer.test, trainer.predict):
        method(model, data)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(model, data)
    return model


@program
def rank_0_evaluates_with_a_trainer_of_its_own(job):
    model = job.fit(Validated(), batches(job.rank))
    if job.rank == 0:
        model.log = lambda *_, **__: None
        job.trainer(devices=1, strategy="auto").test(model, loader(batches(9)), verbose=False)
    return model


@program
def rank_0_is_slow_at_an_epochs_end(job):
    dawdle = hooks(on_train_epoch_end=lambda trainer, _: time.sleep(0.7 * trainer.is_global_zero))
    return job.fit(Net(norm=nn.Identity), batches(job.rank), callbacks=[dawdle], max_epochs=2)


@program(ranks=1)
def the_learning_rate_finder(job):
    model = Net(optimizer=lambda parameters: torch.optim.SGD(parameters, model.lr))
    model.lr = 0.01
    trainer = job.trainer()
    Tuner(trainer).lr_find(model, loader(batches(0, 30)), num_training=25, max_lr=0.1)
    trainer.fit(model, loader(batches(0)))
    return model


@program(ranks=1)
def a_trainer_inside_a_callback(job):
    def probe(trainer, module):
        job.fit(Net(), batches(5, 2))

    return job.fit(Net(), batches(0), callbacks=[hooks(on_train_epoch_end=probe)], max_epochs=2)
