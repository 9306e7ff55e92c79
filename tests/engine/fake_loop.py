"""A loop in this process that does what a test tells it to, and a check that finds what a test tells it to."""

from contextlib import contextmanager

import torch
from torch import nn

from lightning_nanwatch import Incident, read_incidents
from lightning_nanwatch.capture.loop import BatchPlace, Loop, StepStyle
from lightning_nanwatch.checks.nonfinite.guard import NonfiniteGuard
from lightning_nanwatch.checks.nonfinite.state import StateCheck
from lightning_nanwatch.comm.rank_group import Placement
from lightning_nanwatch.engine.check import Check
from lightning_nanwatch.engine.session import Plan, Session
from lightning_nanwatch.job.plan import JobPlan
from lightning_nanwatch.records.finding import Finding
from lightning_nanwatch.records.folders import Folders
from lightning_nanwatch.records.options import Options
from lightning_nanwatch.utils.patches import Patches
from tests.support.models import NAN, state_of

AUTOMATIC = StepStyle()
MANUAL = StepStyle(automatic=False, user_steps=True)


class OwnSGD(torch.optim.SGD):
    """An optimizer that is not torch's own, which the gate must leave out whole."""

    def step(self, closure=None):
        for each in self.param_groups[0]["params"]:
            each.data.mul_(0.999)
            if each.grad is not None:
                each.data -= 0.01 * each.grad


class Scripted(Check):
    def __init__(self, context):
        super().__init__(context)
        self.response = context.response("loss_spike", "on_spike")

    def judge(self, step, table):
        self.loop.tables += 1
        while self.loop.harms:
            yield Finding(Incident("loss_spike", "A spike", [0]), harm=self.loop.harms.pop())


class FakeLoop(Loop):
    """``applied`` has an entry for each update that was made, which says whether its gradients were finite."""

    global_step = 0
    wrappers = ()

    def __init__(self, folder, style, optimizer_class):
        torch.manual_seed(0)
        model = nn.ModuleDict({"body": nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)), "probe": nn.Linear(1, 1)})
        super().__init__(model, Placement(torch.device("cpu")), Folders(folder, str(folder)))
        self.style = style
        self.optimizer = optimizer_class(model.body.parameters(), 0.01, momentum=0.9)
        self.probe_optimizer = torch.optim.SGD(model.probe.parameters(), 0.01)
        self.applied = []
        self.harms = []
        self.tables = 0
        for optimizer in (self.optimizer, self.probe_optimizer):
            optimizer.register_step_post_hook(self._note_update)

    @property
    def optimizers(self):
        return [self.optimizer]

    def _note_update(self, optimizer, *_):
        gradients = [each.grad for each in optimizer.param_groups[0]["params"] if each.grad is not None]
        if gradients:
            self.applied.append(all(each.isfinite().all() for each in gradients))

    @property
    def status(self):
        return self.session.recorder.view.step.status

    def state(self):
        return state_of(self.model)

    def incidents(self):
        return [(each.kind, each.action) for each in read_incidents(self.folders.incidents)]

    def loss(self, batch, fault):
        loss = self.model.body(batch).sin().mean()
        if fault == "gradient":
            return loss + (loss * 0).sqrt()
        return loss + NAN if fault == "loss" else loss

    def backward(self, loss):
        self.session.recorder.backward(torch.Tensor.backward, loss)

    def batch(self, fault=None, then=lambda: None, steps=True):
        """Run one batch. ``then`` runs between its backward pass and its update."""
        batch = torch.randn(4, 3)
        if fault == "input":
            batch[0, 0] = NAN

        def finish(loss):
            self.backward(loss)
            then()
            if steps:
                self.optimizer.step()
                self.optimizer.zero_grad()
                self.global_step += 1

        def run():
            forward = self.session.recorder.forward
            if self.style.automatic:
                finish(forward(BatchPlace(0, is_accumulated=not steps), self.loss, batch, fault))
            else:
                forward(BatchPlace(0), lambda batch: finish(self.loss(batch, fault)), batch)

        self.session.batch(run)

    def spoil_gradient(self):
        self.model.body[0].bias.grad[0] = NAN

    def clean_gradients(self):
        for each in self.model.body.parameters():
            each.grad.nan_to_num_(0, 0, 0)

    def break_weights(self):
        self.model.body[0].weight.data[0, 0] = NAN

    def train_probe(self, value=1.0):
        self.model.probe(torch.full((1,), value)).backward()
        self.probe_optimizer.step()
        self.probe_optimizer.zero_grad()


@contextmanager
def running(folder, style=AUTOMATIC, optimizer_class=torch.optim.SGD, **options):
    loop = FakeLoop(folder, style, optimizer_class)
    options = Options(**options)
    with Patches() as patches:
        loop.session = Session(
            loop, Plan(JobPlan(options), dict.fromkeys([NonfiniteGuard, StateCheck, Scripted], options)), patches
        )
        with loop.session.running():
            loop.session.begin_epoch(0)
            yield loop
