"""The PSPNet that BAM and APM train on a fold's base classes. It is trained once for both."""

from math import isqrt

import torch
from torch import Tensor, nn
from torch.nn import functional

from methods.layers.cnn import CNN
from methods.layers.convs import classifier, conv_relu
from methods.layers.matching import resize
from registry import IGNORE
from registry.network import NetworkSettings, Segmenter, Task


class PyramidHead(nn.Module):
    """Pyramid pooling and a classifier, which map F4 to logits of the background and each base class."""

    def __init__(self, inputs: int, base_classes: int) -> None:
        super().__init__()
        self.pyramid = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(bins), *conv_relu(inputs, inputs // 4, norm=True))
            for bins in (1, 2, 3, 6)
        )
        self.classifier = classifier(2 * inputs, 512, base_classes + 1, norm=True)

    def forward(self, high: Tensor) -> Tensor:
        return self.classify(self.features(high))

    def classify(self, features: Tensor) -> Tensor:
        """Returns the logits, from the output of `features`."""
        return self.classifier[2:](features)

    def features(self, high: Tensor) -> Tensor:
        """Returns the classifier's `(N, 512, h, w)` hidden maps, before their ReLU."""
        # PSPNet upsamples the four pooled levels, joins them to F4 and convolves. The levels hold only 50 cells, and
        # both steps are linear, so we multiply the kernel with those cells first and upsample the products.
        first, norm, *_ = self.classifier
        own, *others = first.get_parameter("weight").split([high.shape[1], *[high.shape[1] // 4] * 4], dim=1)
        products, spreads = [], []
        for level, weight in zip(self.pyramid, others, strict=True):
            pooled = level(high).flatten(2).mT
            taps = functional.linear(pooled, weight.permute(2, 3, 0, 1).flatten(0, 2))
            products.append(taps.unflatten(2, (9, -1)).flatten(1, 2))
            count = pooled.shape[1]
            cells = torch.eye(count, device=high.device, dtype=weight.dtype).unflatten(1, (1, isqrt(count), -1))
            spreads.append(functional.unfold(resize(cells, high.shape[-2:]), 3, padding=1).flatten(0, 1))
        context = (torch.cat(spreads).T @ torch.cat(products, dim=1)).mT.unflatten(2, high.shape[-2:])
        return norm(functional.conv2d(high, own, padding=1) + context)


class PSPNet(Segmenter):
    """BAM's base learner: a semantic segmentation network for the base classes."""

    version = 1

    def __init__(self, settings: NetworkSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.encoder = CNN(settings)
        self.head = PyramidHead(self.encoder.widths[2], task.base_classes)

    def losses(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits = self.head(self.encoder.high(self.encoder.middle(images)[1]))
        logits = resize(logits.float(), labels.shape[-2:])
        return {"main": functional.cross_entropy(logits, labels, ignore_index=IGNORE)}
