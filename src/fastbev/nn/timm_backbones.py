"""timm's image networks as backbones. timm is imported only when a model names one."""

import math
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.nn.layers import channels_last, resized

STRIDES = (4, 8, 16, 32)


class TimmBackbone(nn.Module):
    """For each stride, the network's last map of that stride, or else the nearest, resized.

    So a plain vision transformer gives its last map four times, as in ViTDet (Li et al., 2022).
    """

    def __init__(self, name: str, height: int, width: int) -> None:
        super().__init__()
        self.name, self.size = name, (height, width)
        self.network = self._created()
        strides = self.network.feature_info.reduction()
        if not strides or any(32 % stride for stride in strides if stride < 32):
            raise Error(f"the backbone {name} has maps at strides {strides}, expected 4 to 32")
        self.strides: list[int] = strides
        self.chosen = [
            min(reversed(range(len(strides))), key=lambda i: abs(math.log2(strides[i] / wanted)))
            for wanted in STRIDES
        ]
        self.channels = tuple(self.network.feature_info.channels()[i] for i in self.chosen)
        self.channels_come_last = getattr(self.network, "output_fmt", None) == "NHWC"
        for module in self.network.modules():
            # A model is opened on the meta device, so its file must hold every buffer.
            module._non_persistent_buffers_set.clear()

    def forward(self, images: Tensor) -> list[Tensor]:
        found, (height, width), maps = self.network(images), self.size, []
        for index, stride in zip(self.chosen, STRIDES, strict=True):
            each = found[index].permute(0, 3, 1, 2) if self.channels_come_last else found[index]
            own = self.strides[index]
            if (size := tuple(map(int, each.shape[2:]))) != (height // own, width // own):
                raise Error(f"its map of stride {own} is {size}, which does not span the image")
            maps.append(channels_last(resized(each, (height // stride, width // stride))))
        return maps

    def load_published(self, path: Path) -> None:
        """Through timm, which renames the weights and resizes position embeddings."""

        def made(**source: Any) -> dict[str, Tensor]:
            with torch.random.fork_rng([]):
                return dict(self._created(**source).state_dict())

        with tempfile.TemporaryDirectory() as folder:
            # timm would unpickle a file of any other name.
            (link := Path(folder, "model.safetensors")).symlink_to(path.absolute())
            source = {"file": str(link), "custom_load": False}
            fresh, loaded = made(), made(pretrained=True, pretrained_cfg_overlay=source)
        for name, weight in self.network.named_parameters():
            # Some families pass over what the file lacks, which then keeps its random start.
            if weight.ndim == 4 and fresh[name].std() > 0 and fresh[name].equal(loaded[name]):
                raise Error(f"it lacks {name}")
        self.network.load_state_dict(self.network.state_dict() | loaded)

    def _created(self, **options: Any) -> Any:
        import timm

        if published(self.name).fixed_input_size:
            options["img_size"] = self.size
        try:
            return timm.create_model(self.name, features_only=True, **options)
        except Exception as error:  # each family fails in its own way
            raise Error(f"timm cannot make the backbone {self.name}: {reason(error)}") from None


def published(name: str) -> Any:
    """timm's record of `architecture` or `architecture.tag`. A prefix would fetch or read more."""
    import timm

    if re.fullmatch(r"\w+(\.[\w-]+)?", name, re.ASCII) and timm.is_model(name):
        try:
            return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
        except RuntimeError:
            pass
    raise Error(
        f"the backbone is {checks.shown(name)}, expected small or a name from "
        "timm.list_models() or timm.list_pretrained()"
    )


def reason(error: Exception) -> str:
    return " ".join(str(error).split())[:200] or type(error).__name__
