"""What timm itself computes, for `architectures.py` to agree with. Run it where timm is installed.

python timm_reference.py DIRECTORY REPOSITORY [WEIGHTS] [--size PIXELS]

It writes DIRECTORY/reference.npz: pixels, and their embedding. Without a WEIGHTS directory, it generates
random weights and saves them in DIRECTORY in timm's layout.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file


def generate_images(count: int, size: int) -> np.ndarray:
    rng = np.random.default_rng(0)
    fields = (Image.fromarray(rng.integers(0, 256, (n, n, 3), np.uint8)) for n in range(4, 4 + 8 * count, 8))
    return np.stack([np.asarray(field.resize((size, size))) for field in fields])


def write_reference(directory: Path, repository: str, weights: Path | None, size: int) -> None:
    torch.manual_seed(0)
    name = repository.removeprefix("timm/")
    with torch.device("meta" if weights else "cpu"):
        model = timm.create_model(name)
    config, pixels = model.pretrained_cfg, generate_images(4, size)
    scaled = (pixels / 255 - config["mean"]) / config["std"]
    inputs = torch.tensor(scaled, dtype=torch.float32).permute(0, 3, 1, 2)
    directory.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        if weights:
            model.load_state_dict(load_file(weights / "model.safetensors"), assign=True)
        else:
            _make_every_weight_matter(model, inputs)
            tensors = {key: value for key, value in model.state_dict().items() if "pre_logits" not in key}
            save_file(tensors, directory / "model.safetensors")
            timm_config = {"architecture": name.partition(".")[0], "pretrained_cfg": config}
            (directory / "config.json").write_text(json.dumps(timm_config))
        embedding = model.eval().forward_features(inputs).mean((2, 3))
    np.savez(directory / "reference.npz", pixels=pixels, embedding=embedding.numpy())


def _make_every_weight_matter(model: torch.nn.Module, inputs: torch.Tensor) -> None:
    """timm starts biases and residual branches at zero, which would hide a misplaced weight."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.weight.uniform_(0.1, 0.4)
            module.momentum = 1
        if getattr(module, "bias", None) is not None:
            module.bias.uniform_(-0.1, 0.1)
    model.train().forward_features(inputs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("repository")
    parser.add_argument("weights", type=Path, nargs="?")
    parser.add_argument("--size", type=int, default=96)
    write_reference(**vars(parser.parse_args()))
