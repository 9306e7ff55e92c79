"""The four workloads that step time is measured on. They are fixed, whatever their step time on a machine."""

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

#: This gives the shape of one rank's batch in each workload.
SHAPES = {"cnn": (32, 3, 32, 32), "transformer": (8, 48, 192), "mlp": (32, 64), "tensors": (32, 16)}


def compute_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


class Classifier(LightningModule):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        return compute_loss(self.net, batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-4)


class ShardedClassifier(Classifier):
    """Each layer of the transformer is one unit of FSDP2."""

    def configure_model(self) -> None:
        layers = [each for each in self.net.children() if isinstance(each, nn.TransformerEncoderLayer)]
        for unit in (*layers, self.net):
            fully_shard(unit, mesh=self.device_mesh["data_parallel"])


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*convolution(width, width), nn.ReLU(), *convolution(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.body(x))


def convolution(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)]


def cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in [(3, 32), (32, 64), (64, 128)]:
        layers += [*convolution(inputs, outputs, 2), nn.ReLU(), *(Residual(outputs) for _ in range(3))]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def transformer() -> nn.Module:
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(192, 4, 768, batch_first=True) for _ in range(6)), nn.Linear(192, 10)
    )


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


class SmallTensors(nn.Module):
    """The mean of 2,500 linear layers. It is computed in one op, so that the step is as short as it can be."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 10) for _ in range(2500))

    def forward(self, x: Tensor) -> Tensor:
        weights, biases = zip(*((each.weight, each.bias) for each in self.layers), strict=True)
        return F.linear(x, torch.stack(weights).mean(0), torch.stack(biases).mean(0))


def network(name: str) -> nn.Module:
    torch.manual_seed(0)
    return {"cnn": cnn, "transformer": transformer, "mlp": mlp, "tensors": SmallTensors}[name]()


def batches(name: str, count: int) -> list[list[Tensor]]:
    """Make the batches beforehand. At most 256 are distinct, and those are repeated."""
    generator, shape = torch.Generator().manual_seed(0), SHAPES[name]
    labels = shape[:2] if name == "transformer" else shape[:1]
    distinct = [
        [torch.randn(shape, generator=generator), torch.randint(10, labels, generator=generator)]
        for _ in range(min(count, 256))
    ]
    return [distinct[index % 256] for index in range(count)]
