"""A detector under ``nn.DataParallel`` dies on a 0-dim ``image_id``. Start this one with python.

No fault is injected. With fewer than two GPUs, a stand-in cuts the inputs on the CPU as torch cuts them for GPUs.
"""

from typing import Any

import torch
from parts import ResNet, squares
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map


class Detector(ResNet):
    def forward(self, images: list[Tensor], targets: list[dict[str, Tensor]]) -> Tensor:
        return F.mse_loss(super().forward(torch.stack(images)), torch.cat([each["boxes"] for each in targets]))


class OnTheCpu(nn.DataParallel):
    def __init__(self, module: nn.Module) -> None:
        nn.Module.__init__(self)
        self.module = module
        self.dim = 0
        self.device_ids = [0, 1]
        self.src_device_obj = torch.device("cpu")

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Any) -> Any:
        return [tree_map(lambda each, at=at: each.chunk(2)[at], inputs) for at in device_ids], [{}, {}]


model = nn.DataParallel(Detector().cuda()) if torch.cuda.device_count() > 1 else OnTheCpu(Detector())
optimizer = torch.optim.SGD(model.parameters(), 0.05)
pictures, _, _, corners = squares(4).tensors
targets = [
    {"image_id": torch.tensor(index), "boxes": torch.cat([corner, corner + 5])[None]}
    for index, corner in enumerate(corners)
]
model(list(pictures), targets).mean().backward()
optimizer.step()
