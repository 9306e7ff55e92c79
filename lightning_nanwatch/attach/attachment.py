"""The pack in one process of ``nanwatch run``.

A session on one device begins when the script first trains. One of several ranks begins where they all are sure to
come: as DDP wraps a model, or at the first call of a sharded one. Either lasts until the process group or the process
ends, and models join it and leave it on the way.
"""

import multiprocessing
import os
import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from traceback import walk_stack
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from lightning_nanwatch.adapters.huggingface.accelerate import follow_batches
from lightning_nanwatch.adapters.huggingface.trainer import follow_trainer
from lightning_nanwatch.adapters.pytorch import turns
from lightning_nanwatch.adapters.pytorch.data import PlainData
from lightning_nanwatch.adapters.pytorch.loop import PlainDashboards, PlainLoop, device_of, is_sharded_over_all_ranks
from lightning_nanwatch.adapters.pytorch.models import Models, largest_holder, layers_of_wrapping, parameter_ids
from lightning_nanwatch.adapters.pytorch.observer import Host, Observer
from lightning_nanwatch.adapters.pytorch.optimizers import Optimizers
from lightning_nanwatch.adapters.pytorch.passes import Passes
from lightning_nanwatch.attach import rendezvous
from lightning_nanwatch.attach.mistakes import Mistakes
from lightning_nanwatch.attach.request import Request
from lightning_nanwatch.capture.loop import Support
from lightning_nanwatch.capture.weights import parameters_of
from lightning_nanwatch.checks.registry import job_plan, plan_for_all
from lightning_nanwatch.comm.channel import can_reach_ranks
from lightning_nanwatch.engine.session import Session
from lightning_nanwatch.engine.support import support_of
from lightning_nanwatch.job.life import job
from lightning_nanwatch.records.console import logger
from lightning_nanwatch.records.folders import Folders, new_run
from lightning_nanwatch.records.incident import NanWatchError
from lightning_nanwatch.records.internal_errors import InternalErrors
from lightning_nanwatch.records.options import Options
from lightning_nanwatch.utils.patches import Patches

_OF_TRAINER = ("sync_batchnorm", "track", "checkpoint_on_stop")
_MOST_SEARCHES = 16  # A script that builds models all the time would otherwise spend its time in these.


class ScriptLoop(PlainLoop):
    guards_every_optimizer = True

    is_inherited = False  # This is a forked child's copy.

    def is_active(self) -> bool:
        return not (self.is_inherited or turns.is_taken())

    def spell_option(self, name: str, value: str) -> str:
        return f"--nanwatch.{name}={value}"


class Attachment(Host):
    def __init__(self, request: Request) -> None:
        self._request = request
        self._patches = patches = Patches()
        self._errors = InternalErrors()
        self._optimizers = Optimizers()
        self._models = Models(self._model_leaves)
        self._session: Session | None = None
        self._session_patches = Patches()
        self._is_off = False
        self._has_lost_model = False
        self._searches = 0
        self._searched: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._step = 0
        self._epoch = 0
        self._exit_error: BaseException | None = None
        self._run = new_run(request.root)
        self._libraries: list[Callable[[], bool]] = [
            lambda: follow_batches(self.data, patches),
            lambda: follow_trainer(self._number_step, self._end_training, patches),
        ]
        self.data = PlainData(patches, self.is_on)
        self.mistakes = Mistakes(
            lambda: self._folders().incidents, lambda: self._options, partial(request.note, "done")
        )
        self._observer = Observer(self, self._models, self._optimizers, self.data, patches)
        patches.wrap(sys, "exit", self._exit)
        patches.callback(job.end_with_process, None)
        job.end_with_process(self._end)
        os.register_at_fork(after_in_child=partial(_forget_in_child, weakref.ref(self)))

    @cached_property
    def _options(self) -> Options:
        """These are read late, since the user's functions may be in the script itself."""
        return replace(Options(**self._request.arguments()), dirpath=None)

    def _folders(self, is_shared: bool = False) -> Folders:
        """Processes that are watched alone cannot share a folder."""
        folders = self._run.given(self._request.options.get("dirpath"), True)
        has_rank = dist.is_available() and dist.is_initialized()
        number = dist.get_rank() if has_rank else multiprocessing.parent_process() and os.getpid()
        if is_shared or not number or folders == self._run:
            return folders
        return folders.given(folders.incidents / f"process_{number}", True)

    def close(self) -> None:
        try:
            self._end(None)
        finally:
            self._patches.close()

    def is_on(self) -> bool:
        return not (self._is_off or turns.is_taken() or torch.utils.data.get_worker_info() is not None)

    def follow_libraries(self) -> None:
        with self._errors.tolerated("follow Accelerate and transformers"):
            self._libraries = [follow for follow in self._libraries if not follow()]

    def _number_step(self, step: int, epoch: int) -> None:
        self._step = step
        self._epoch = epoch
        if (passes := self._observer.passes) is not None:
            passes.loop.global_step = max(passes.loop.global_step, step)
            passes.epochs.next_epoch = max(passes.epochs.next_epoch, epoch)

    def _end_training(self) -> None:
        if (passes := self._observer.passes) is not None:
            passes.finish()

    def note_optimizer(self, optimizer: Optimizer) -> None:
        if not self._optimizers.all():
            self._request.note("optimizer")
        self._optimizers.add(optimizer)
        self.follow_libraries()

    def rendezvous(self, init: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        monitor = None
        with self._errors.tolerated("watch the start of this run"):
            placement = None if dist.is_initialized() else rendezvous.expected_placement(init, args, kwargs)
            if placement is not None:
                self._end_session(None)
                folders = self._folders(is_shared=True)
                monitor = job.watch(placement, job_plan(self._options), replace(folders, is_asked_for=False))
                monitor.responder.sinks.append(lambda _: self._request.note("done"))
                monitor.enter("rendezvous")
                monitor.group.progress.allowance = rendezvous.time_to_arrive()
        result = init(*args, **kwargs)
        with self._errors.tolerated("watch the start of this run"):
            if can_reach_ranks():
                rendezvous.sign_in()
            if monitor is not None:
                monitor.enter("setup")
                monitor.connect()
                if dist.get_rank() == 0:
                    monitor.use_folders(folders)
        return result

    def note_ddp(self, ddp: DistributedDataParallel) -> None:
        is_among_all = can_reach_ranks() and 1 < dist.get_world_size() == ddp.process_group.size()
        if is_among_all and self.is_on() and self._are_all_watched():
            model = layers_of_wrapping(ddp)[-1]
            self._join(model, ddp, support_of(model), is_shared=True)

    def _are_all_watched(self) -> bool:
        with self._errors.tolerated("find the other ranks", "Each process is watched alone."):
            return rendezvous.have_all_signed_in()
        return False

    def before_call(self) -> None:
        self._exit_error = None
        if self._has_lost_model:
            self._let_go()
        self.mistakes.report_loads()

    def admit(self, layers: list[nn.Module]) -> None:
        model = layers[-1]
        if self._refuses(model):
            return
        support = support_of(model)
        if support.sharded and _has_peers() and is_sharded_over_all_ranks(model) and self._are_all_watched():
            self._join(self._whole(model), None, support, is_shared=True)
        elif not self._is_shared() and (self._session is not None or not _has_peers()):
            # A rank that has peers may only be trying the model out, before DDP wraps it.
            self._join(self._whole(model), None, support, is_shared=False)

    def admit_parameters(self, optimizers: list[Optimizer]) -> None:
        is_known = self._session is not None and all(each in self._searched for each in optimizers)
        if self._is_shared() or is_known:
            return
        self._searched.update(optimizers)
        model = self._search(self._optimizers.held_by(optimizers))
        if model is None:
            self._join(None, None, Support(), is_shared=False, device=parameters_of(optimizers[0])[0].device)
        elif not self._refuses(model):
            self._join(model, None, support_of(model), is_shared=False)

    def _whole(self, called: nn.Module) -> nn.Module:
        own = parameter_ids(called)
        is_whole = self._optimizers.held_by(self._optimizers.holding(own)) <= own
        found = None if is_whole else self._search(own)
        return found if found is not None and any(each is called for each in found.modules()) else called

    def _search(self, parameters: set[int]) -> nn.Module | None:
        self._searches += 1
        return largest_holder(parameters) if self._searches <= _MOST_SEARCHES else None

    def _refuses(self, model: nn.Module) -> bool:
        """Say so if the model is trained in a way that hides its gradients or its updates, and then stand back."""
        names = {each.__name__ for each in type(model).__mro__}
        device = next((each.device.type for each in model.parameters()), "cpu")
        way = "DeepSpeed" if "DeepSpeedEngine" in names else "XLA" if device in ("xla", "lazy") else None
        if way is not None:
            self._is_off = True
            self._request.note("done")
            self._say(f"this script trains under {way}, which `nanwatch run` cannot guard. No step is checked.")
        return way is not None

    def _say(self, text: str) -> None:
        if not _has_peers() or dist.get_rank() == 0:
            self._errors.warn_once(text, text)

    def _is_shared(self) -> bool:
        return self._session is not None and self._session.group.world_size > 1

    def _join(
        self,
        model: nn.Module | None,
        ddp: DistributedDataParallel | None,
        support: Support,
        is_shared: bool,
        device: torch.device | None = None,
    ) -> None:
        """Add a model to the session, or begin one if that does not suit it. With ``is_shared`` this is collective."""
        device = device or device_of(self._models if model is None else model)
        if (passes := self._observer.passes) is not None:
            loop = passes.loop
            is_same_kind = self._is_shared() == is_shared and loop.support.sharded == support.sharded
            is_stopped = is_shared and passes.session.group.heartbeat.over
            if is_stopped or not is_same_kind or (loop.device.type == "cpu" and device.type != "cpu"):
                self._end_session(None)
        if model is not None:
            self._models.join(model, ddp)
        self._observer.targets.forget()
        if self._session is None:
            self._begin_session(support, is_shared, device)
        if (passes := self._observer.passes) is not None:
            passes.models_changed(has_joined=True, is_ready=ddp is None)

    def _begin_session(self, support: Support, is_shared: bool, device: torch.device) -> None:
        self._request.note("done")
        if given := [name for name in _OF_TRAINER if self._request.options.get(name)]:
            self._say(f"{', '.join(given)} needs a Lightning Trainer, and has no effect in this script.")
        if _has_peers() and not is_shared:
            self._say("no DDP or FSDP joins all ranks under `nanwatch run`, so each process is watched alone.")
            support = replace(support, can_undo=False, can_replay=False) if support.sharded else support
        self._session_patches = patches = Patches()
        folders = partial(self._folders, is_shared)
        loop = ScriptLoop(self._models, self._models, self._optimizers, self.data, support, is_shared, folders, device)
        loop.global_step = self._step
        loop.capabilities.append(PlainDashboards(loop, list, None))
        self._session = session = Session(loop, plan_for_all(self._options), patches)
        session.group.progress.is_in_script = True
        session.group.progress.has_left_loop = None
        session.open(lambda: setattr(self._observer, "passes", Passes(session, loop, self.data)))
        if self._observer.passes is not None:
            self._observer.passes.epochs.next_epoch = self._epoch

    def give_way(self, is_shared: bool) -> None:
        self.mistakes.report_loads()
        if is_shared or not self._is_shared():
            self._end_session(None)

    def _model_leaves(self) -> None:
        """Free what the pack holds of it at once, unless the pack is at work itself or this is another thread."""
        self._has_lost_model = True
        frames = [frame for frame, _ in walk_stack(sys._getframe())][2:]
        is_at_work = any(each.f_globals.get("__name__", "").startswith(_AT_WORK) for each in frames)
        if not is_at_work and threading.current_thread() is threading.main_thread() and not sys.is_finalizing():
            self._let_go()

    def _let_go(self) -> None:
        self._has_lost_model = False
        if (passes := self._observer.passes) is not None:
            with self._errors.tolerated("let go of a model"):
                passes.models_changed(has_joined=False)

    def _exit(self, original: Callable[..., None], *args: Any) -> None:
        """Hydra and many scripts catch an exception and exit, so that it reaches no hook."""
        try:
            original(*args)
        except SystemExit as exit_:
            if exit_.code:
                self._exit_error = exit_.__context__ or SystemExit(exit_.code)  # A traceback would keep the model.
            raise

    def end_process(self, error: BaseException | None) -> None:
        """The process will end without its usual hooks."""
        is_good = error is None or (isinstance(error, SystemExit) and not error.code)
        self._end(None if is_good else error)
        job.leave_process(None if is_good else error)

    def _end(self, error: BaseException | None) -> None:
        """The process group is being destroyed, or the process is ending."""
        if turns.is_taken():
            return
        if isinstance(error, SystemExit) and not error.code:
            error = None
        error = error or self._exit_error or getattr(sys, "last_value", None)
        session = self._session
        if session is not None and session.group.heartbeat.over and error is None and _is_in_pack():
            return  # The pack itself is stopping the run, and its exception is about to be raised.
        self.mistakes.report_loads()
        if error is not None and self.mistakes.explain(error) and session is not None:
            session.context.responder.exit_is_explained = True
        self._end_session(error)
        self.data.release()

    def _end_session(self, error: BaseException | None) -> None:
        session = self._session
        passes = self._observer.passes
        if session is None:
            return
        self._session = None
        try:
            if error is None and passes is not None:
                passes.finish()
        except NanWatchError as stop:
            error = stop
        self._observer.passes = None
        self._observer.targets.forget()
        try:
            session.finish() if error is None else session.fail(error)
        except NanWatchError as stop:  # The script is ending, so there is nothing left to stop.
            logger.debug(stop)
        finally:
            self._step = passes.loop.global_step if passes is not None else 0
            self._session_patches.close()
            self._models.members = []

    def forget_session(self) -> None:
        """A forked child has none of its parent's threads. It begins a session of its own if it trains."""
        _inherited.append(self._session)
        if self._session is not None and isinstance(loop := self._session.context.loop, ScriptLoop):
            loop.is_inherited = True
        self._session = None
        self._observer.forget_thread()
        self._observer.targets.forget()
        self._models.members = []
        self._run = new_run(self._request.root)


_AT_WORK = tuple(f"lightning_nanwatch.{each}" for each in ("capture", "engine", "checks", "replay", "adapters"))
_inherited: list[object] = []


def _is_in_pack() -> bool:
    return any(frame.f_globals.get("__name__", "").startswith(_AT_WORK) for frame, _ in walk_stack(sys._getframe()))


def _has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _forget_in_child(attachment: Callable[[], Attachment | None]) -> None:
    if (found := attachment()) is not None:
        found.forget_session()
