"""Fenet5's DP-SGD in Opacus, in each of its modes: `python dpsgd_opacus.py SETTINGS_AS_JSON`."""

import itertools
import json
import sys
import time
import warnings
from typing import Any

import torch
from opacus import PrivacyEngine
from torch import nn


def build_fenet5(blocks: list[list[int]], groups: int, labels: int) -> nn.Module:
    layers, channels = [], 3
    for convolutions, width in blocks:
        for _ in range(convolutions):
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.PReLU(width)]
            channels = width
        layers += [nn.GroupNorm(groups, width, eps=1e-3), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, labels))


def measure_step_seconds(
    mode: str, layout: str, steps: int, size: int, batch: int, network: dict
) -> list[float]:
    memory_format = getattr(torch, layout)
    model = build_fenet5(**network).to(memory_format=memory_format)
    pixels = torch.randint(256, (batch, 3, size, size), dtype=torch.uint8).to(memory_format=memory_format)
    targets = torch.randint(network["labels"], (batch,))
    loss = nn.CrossEntropyLoss()
    model, optimiser, *rest = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.01),
        criterion=loss,
        data_loader=torch.utils.data.DataLoader(range(batch), batch),
        noise_multiplier=1,
        max_grad_norm=1,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    loss = rest[0] if mode == "ghost" else loss
    seconds = []
    for _ in range(steps):
        start = time.perf_counter()
        optimiser.zero_grad(set_to_none=True)
        loss(model(pixels / 255), targets).backward()
        optimiser.step()
        seconds.append(time.perf_counter() - start)
    return seconds


def main(steps: int, **work: Any) -> None:
    """Try every mode for three steps, and time the quickest. Expanded weights cannot handle PReLU."""
    configurations = itertools.product(
        ["hooks", "functorch", "ghost"], ["contiguous_format", "channels_last"]
    )
    seconds_by_configuration = {
        configuration: min(measure_step_seconds(*configuration, 3, **work))
        for configuration in configurations
    }
    fastest = min(seconds_by_configuration, key=seconds_by_configuration.__getitem__)
    result = {
        "mode": fastest[0],
        "tried": {
            ", ".join(configuration): seconds for configuration, seconds in seconds_by_configuration.items()
        },
        "weights": sum(parameter.numel() for parameter in build_fenet5(**work["network"]).parameters()),
        "seconds": measure_step_seconds(*fastest, steps, **work),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(**json.loads(sys.argv[1]))
