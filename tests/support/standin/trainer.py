"""Lightning on the stand-in."""

import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy

from lightning_nanwatch.batchnorm import synced_statistics
from tests.support.standin import collectives, kernels  # noqa: F401
from tests.support.standin.device import DEVICE, NAME

synced_statistics._fused = lambda x: x.device == DEVICE and x.numel() > 0  # It then takes the path for CUDA.


class StandInAccelerator(CPUAccelerator):
    def setup_device(self, device):
        pass

    @staticmethod
    def get_parallel_devices(devices):
        return [DEVICE] * devices


class StandInDDP(DDPStrategy):
    """It leaves out the device ids, with which torch and Lightning would look for CUDA."""

    def setup_distributed(self):
        self.set_world_ranks()
        if not dist.is_initialized():
            dist.init_process_group("gloo", rank=self.global_rank, world_size=self.world_size)

    def determine_ddp_device_ids(self):
        return None


def trainer_options(world, precision="32-true", **ddp):
    options = {"accelerator": StandInAccelerator(), "strategy": StandInDDP(**ddp), "devices": world}
    if precision != "32-true":
        scaler = torch.amp.GradScaler(NAME) if precision == "16-mixed" else None
        options["plugins"] = [MixedPrecision(precision, NAME, scaler)]
    return options
