"""Image networks with four maps at strides 4 to 32, their published weights, and their necks."""

import re
from collections.abc import Sequence
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from fastbev.errors import Error
from fastbev.files import PathLike
from fastbev.geometry import checks
from fastbev.nn.config import RESNETS, BackboneConfig, InputConfig
from fastbev.nn.layers import ConvNorm, EnlargedSum, Residual, channels_last, conv, expect_type
from fastbev.nn.resnet import ResNet, ResNetConfig
from fastbev.nn.timm_backbones import STRIDES, TimmBackbone
from fastbev.nn.weights import require_fit

WEIGHTS_FILE = "model.safetensors"


class SmallBackbone(nn.Module):
    """A narrow residual network with no pooling, which would lose where small things are."""

    def __init__(self, widths: Sequence[int], blocks: Sequence[int]) -> None:
        super().__init__()
        self.channels = tuple(widths)
        self.stem = ConvNorm(3, 16, 3, stride=2)
        self.stages = nn.ModuleList(
            nn.Sequential(
                ConvNorm(before, width, 3, stride=2), *(Residual(width, 3) for _ in range(count))
            )
            for before, width, count in zip((16, *widths[:-1]), widths, blocks, strict=True)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [self.stem(images)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return maps[1:]


class Normalise(nn.Module):
    """uint8 (B, N, H, W, 3) RGB to a backbone's (B * N, 3, H, W)."""

    def __init__(self, config: InputConfig) -> None:
        super().__init__()
        self.preprocessing = config.preprocessing

    def forward(self, images: Tensor, weight: Tensor) -> Tensor:
        if images.device != weight.device:
            raise Error(f"images are on {images.device}, but the model on {weight.device}")
        return channels_last(self.preprocessing(images).flatten(0, 1).to(weight.dtype))


def make_backbone(
    config: BackboneConfig, input: InputConfig, custom: nn.Module | None = None
) -> tuple[nn.Module, tuple[int, ...]]:
    """An untrained backbone, or else the custom one, and the widths of its maps."""
    if (custom is None) == (config.name == "custom"):
        wanted = "the module that it was built with" if custom is None else "no module"
        raise Error(
            f"the model's backbone is {config.name}: pass {wanted} as `backbone`, or --backbone"
        )
    if custom is not None:
        expect_type("backbone", custom, nn.Module, "a torch module")
        return custom, config.widths
    if config.name == "small":
        return SmallBackbone(config.widths, config.blocks), config.widths
    if config.name not in RESNETS:
        backbone = TimmBackbone(config.name, input.height, input.width)
        return backbone, backbone.channels
    resnet = ResNet(ResNetConfig().replace(depth=int(config.name.removeprefix("resnet"))))
    return resnet, resnet.channels


def measured_widths(backbone: nn.Module, height: int, width: int) -> tuple[int, ...]:
    """Runs a user's backbone once, to check its maps and count their channels."""
    expect_type("backbone", backbone, nn.Module, "a torch module")
    modes = {module: module.training for module in backbone.modules()}
    try:
        with torch.no_grad():
            like = next(backbone.parameters(), torch.empty(0))
            maps = backbone.eval()(like.new_zeros(1, 3, height, width))
    finally:
        for module, training in modes.items():
            module.training = training
    sizes = [tuple(each.shape[2:]) for each in maps] if isinstance(maps, list | tuple) else None
    if sizes != (wanted := [(height // stride, width // stride) for stride in STRIDES]):
        found = sizes or f"a {type(maps).__name__}"
        raise Error(f"the backbone gives {found}, expected a list of maps of sizes {wanted}")
    return tuple(each.shape[1] for each in maps)


def load_pretrained(backbone: nn.Module, source: PathLike) -> None:
    """Loads weights in timm's layout, from a safetensors file, its folder or a name on the hub.

    A ResNet's may be part of a larger network's, as in DETR.
    """
    path = _weights_file(source)
    try:
        weights = safetensors.torch.load_file(path)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or 'there is no such file'}") from None
    except safetensors.SafetensorError:
        raise Error(f"{path} is damaged, or not a safetensors file") from None
    with checks.about(f"{source} does not fit the backbone"):
        if isinstance(backbone, TimmBackbone):
            return backbone.load_published(path)
        own, weights = backbone.state_dict(), _backbone_among(weights)
        counters = {k: v for k, v in own.items() if k.endswith("batches_tracked")}
        weights = counters | {k: v for k, v in weights.items() if not k.startswith("fc.")}
        require_fit(own, weights)
    backbone.load_state_dict(weights)


def _backbone_among(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    first = "layer1.0.conv1.weight"
    prefixes = [name.removesuffix(first) for name in weights if name.endswith(f".{first}")]
    if len(prefixes) != 1:
        return weights
    return {k.removeprefix(prefixes[0]): v for k, v in weights.items() if k.startswith(prefixes[0])}


def _weights_file(source: PathLike) -> Path:
    path = Path(source)
    if path.is_dir():
        return path / WEIGHTS_FILE
    hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(source))
    if path.exists() or not hub_name or path.suffix.lower() == ".safetensors":
        return path
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(str(source), WEIGHTS_FILE))
    except Exception as error:  # the client's errors share no base class
        raise Error(
            f"{source} is not a folder, and the hub did not give it ({type(error).__name__}): "
            f"name a folder that holds its {WEIGHTS_FILE}"
        ) from error


class Neck(nn.Module):
    """Gives `width` channels at stride 8, then `fine_width` at stride 4 or the same map again."""

    def __init__(
        self, in_widths: Sequence[int], width: int, fine_width: int = 0, blocks: int = 0
    ) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(ConvNorm(w, width, 1, activate=False) for w in in_widths[1:])
        self.sums = nn.ModuleList(EnlargedSum() for _ in in_widths[2:])
        self.merge = ConvNorm(width, width, 3)
        self.blocks = nn.Sequential(*(Residual(width, 3) for _ in range(blocks)))
        self.detail = Detail(in_widths[0], width, fine_width) if fine_width else None

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        levels = [lateral(each) for lateral, each in zip(self.laterals, maps[1:], strict=True)]
        merged = levels[-1]
        for level, add in zip(reversed(levels[:-1]), self.sums, strict=True):
            merged = add(level, merged)
        merged = self.blocks(self.merge(merged))
        return merged, merged if self.detail is None else self.detail(maps[0], merged)


class Detail(nn.Module):
    """Each coarse pixel predicts its four fine ones, to which the backbone's detail is added."""

    def __init__(self, fine_width: int, coarse_width: int, width: int) -> None:
        super().__init__()
        self.lateral, self.quarters = conv(fine_width, width, 1), conv(coarse_width, 4 * width, 1)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        return torch.relu_(self.norm(self.lateral(fine) + spread(self.quarters(coarse))))


def spread(quarters: Tensor) -> Tensor:
    """(B, 4 * C, h, w) to (B, C, 2 * h, 2 * w)."""
    batch, _, rows, columns = quarters.shape
    halves = quarters.permute(0, 2, 3, 1).reshape(batch, rows, columns, 2, -1).transpose(2, 3)
    return halves.reshape(batch, 2 * rows, 2 * columns, -1).permute(0, 3, 1, 2)


class FPN(nn.Module):
    """A feature pyramid: fine to coarse maps get `width` channels, then `extra_levels` halve."""

    def __init__(self, in_channels: Sequence[int], width: int, extra_levels: int = 0) -> None:
        super().__init__()
        strides = [1] * len(in_channels) + [2] * extra_levels
        self.laterals = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in in_channels)
        self.outputs = nn.ModuleList(nn.Conv2d(width, width, 3, s, padding=1) for s in strides)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        if len(maps) != len(self.laterals):
            raise Error(f"the FPN got {len(maps)} maps, expected {len(self.laterals)}")
        merged = [lateral(stage) for lateral, stage in zip(self.laterals, maps, strict=True)]
        for fine in reversed(range(len(merged) - 1)):
            enlarged = functional.interpolate(merged[fine + 1], merged[fine].shape[2:])
            merged[fine] = merged[fine] + enlarged
        levels: list[Tensor] = []
        for index, output in enumerate(self.outputs):
            levels.append(output(merged[index] if index < len(merged) else levels[-1]))
        return levels
