"""What the detector and the road's network share: loading, and making their input on the device."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from fastbev.data.images import Image
from fastbev.errors import Error
from fastbev.files import PathLike
from fastbev.geometry import Camera
from fastbev.label.graphs import MODEL_TYPES, Graphs, Outputs
from fastbev.label.views import View

Images = Mapping[str, Image | Tensor]  # (height, width, 3) RGB bytes, by camera

_BATCH_PIXELS = {"cpu": 1_500_000, "cuda": 24_000_000}
_OUTPUTS = ("logits", "pred_boxes", "last_hidden_state")
_NODE_STRIDE = 4  # a lens is smooth, so its pixels are interpolated between nodes this far apart
_ALIASING = 1.5  # an image is filtered before it is shrunk by more than this


def on_device(images: Images, device: torch.device | str) -> dict[str, Tensor]:
    """A frame's images, copied once for both networks."""
    return {
        name: (image if isinstance(image, Tensor) else _tensor(image)).to(device)
        for name, image in images.items()
    }


class Network:
    """A `transformers` model and its image processor. No code that comes with them is run."""

    def __init__(self, role: str, auto: str, name: PathLike, device: torch.device | str) -> None:
        self.device = torch.device(device)
        self.subject = f"the {role} {str(name)!r}"
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise Error(f"{self.subject} cannot run on {device}: PyTorch finds no CUDA device")
        source = str(Path(name).expanduser()) if str(name).startswith("~") else str(name)
        if Path(source).is_dir() and not (Path(source) / "config.json").is_file():
            raise Error(f"cannot load {self.subject}: the folder has no config.json")
        if not Path(source).is_dir() and (Path(source).is_absolute() or source.startswith(".")):
            raise Error(f"cannot load {self.subject}: there is no such folder")
        try:
            with _quietly():
                model, report = getattr(transformers, auto).from_pretrained(
                    source, trust_remote_code=False, output_loading_info=True, dtype=torch.float32
                )
                processors: Any = transformers.AutoImageProcessor
                self.processor = processors.from_pretrained(source, trust_remote_code=False)
        except Exception as error:  # the hub, JSON, safetensors and each model raise their own
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            raise Error(f"cannot load {self.subject}: {cause}") from error
        if missing := sorted(report["missing_keys"]):
            raise Error(f"{self.subject} lacks {len(missing)} of its weights, such as {missing[0]}")
        _unfreeze_norms(model)
        self.model = model.eval().to(self.device, memory_format=torch.channels_last)
        if self.device.type == "cuda":
            for module in model.modules():
                if type(module) in (nn.Conv2d, nn.Linear):
                    module.half()  # or autocast would convert them for every batch
        captured = self.device.type == "cuda" and model.config.model_type in MODEL_TYPES
        self.graphs = Graphs(self._forward) if captured else None
        self._black, white = (
            self.processed(np.full((64, 64, 3), level, np.uint8))[:, :1, :1].to(self.device)
            for level in (0, 255)
        )
        self._gain = (white - self._black) / 255

    def processed(self, image: Image) -> Tensor:
        """(3, H, W) as the processor makes it, which tells its sizes and its normalisation."""
        values: Tensor = self.processor(images=image, do_pad=False, return_tensors="pt")[
            "pixel_values"
        ]
        return values[0]

    def run(self, images: Images, inputs: Sequence["Input"]) -> Iterator[tuple[list[int], Outputs]]:
        """For each batch of one size, its indices into `inputs` and the model's output."""
        normalised: dict[str, Tensor] = {}
        by_size = defaultdict(list)
        for index, each in enumerate(inputs):
            by_size[each.shown.shape].append(index)
            if each.camera.name not in normalised:
                normalised[each.camera.name] = self._normalised(images, each.camera)
        half = self.device.type == "cuda"
        for size, indices in by_size.items():
            count = max(_BATCH_PIXELS["cuda" if half else "cpu"] // size.numel(), 1)
            for start in range(0, len(indices), count):
                chosen = indices[start : start + count]
                batch = torch.cat([inputs[i].of(normalised[inputs[i].camera.name]) for i in chosen])
                batch = batch.contiguous(memory_format=torch.channels_last)
                yield chosen, (self.graphs or self._forward)(batch)

    def _forward(self, batch: Tensor) -> Outputs:
        half = torch.autocast("cuda", torch.float16, enabled=batch.is_cuda, cache_enabled=False)
        with torch.inference_mode(), half:
            output = self.model(pixel_values=batch)
        return {name: output[name] for name in _OUTPUTS if name in output}

    def _normalised(self, images: Images, camera: Camera) -> Tensor:
        image = on_device({camera.name: images[camera.name]}, self.device)[camera.name]
        shape = (camera.height, camera.width, 3)
        if image.shape != shape or image.dtype != torch.uint8:
            found = f"{image.dtype} {tuple(image.shape)}".removeprefix("torch.")
            raise Error(f"the image of {camera.name!r} is {found}, expected uint8 {shape}")
        return torch.addcmul(self._black, image.permute(2, 0, 1), self._gain)[None]


class Input(NamedTuple):
    """How a view, at a network's size, is sampled from its camera's image."""

    camera: Camera
    grid: Tensor  # (1, H, W, 2) for grid_sample
    shown: Tensor  # (H, W) false outside the image and the lens
    shrink: float

    @staticmethod
    def plan(camera: Camera, view: View, size: tuple[int, int], device: torch.device) -> "Input":
        axes = []
        for side, count in zip((view.camera.width, view.camera.height), size, strict=True):
            first = side / count / 2 - 0.5
            axes.append(np.linspace(first, side - 1 - first, count // _NODE_STRIDE + 2))
        pixels, valid = view.source_pixels(camera, np.stack(np.meshgrid(*axes), axis=-1))
        nodes = np.dstack([(pixels + 0.5) / (camera.width, camera.height) * 2 - 1, ~valid])
        coarse = torch.tensor(nodes, dtype=torch.float32, device=device).permute(2, 0, 1)[None]
        dense = functional.interpolate(coarse, size[::-1], mode="bilinear", align_corners=True)
        grid = dense[:, :2].permute(0, 2, 3, 1).contiguous()
        shown = (dense[0, 2] == 0) & (grid[0].abs() <= 1).all(dim=-1)
        focal = view.camera.lens.fy * size[1] / view.camera.height
        return Input(camera, grid, shown, min(camera.lens.pixels_per_radian) / focal)

    def of(self, image: Tensor) -> Tensor:
        if self.shrink > _ALIASING:
            size = [max(round(side / self.shrink), 1) for side in image.shape[2:]]
            image = functional.interpolate(image, size, mode="bilinear", antialias=True)
        mode = "bicubic" if self.shrink < 1 else "bilinear"
        return functional.grid_sample(image, self.grid, mode, "border", False) * self.shown


def _tensor(image: Image) -> Tensor:
    return torch.from_numpy(np.require(image, requirements=["C", "W"]))


def _unfreeze_norms(model: nn.Module) -> None:
    """The frozen norms of DETR and its kin take two passes in float32. BatchNorm2d takes one."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__.endswith("FrozenBatchNorm2d"):
                state = child.state_dict()
                norm = nn.BatchNorm2d(len(state["weight"]))
                norm.load_state_dict(state, strict=False)
                setattr(parent, name, norm)


@contextmanager
def _quietly() -> Iterator[None]:
    logging: Any = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
