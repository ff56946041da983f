"""The pretrained networks: loading them, making their input on the device, and 2D detection."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from threading import Lock
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from fastbev.data.images import Image
from fastbev.errors import Error
from fastbev.files import PathLike
from fastbev.geometry import Camera, Rig
from fastbev.geometry.checks import MAX_CAMERAS
from fastbev.label.observations import Rows, View, views_of

Outputs = Mapping[str, Tensor]

# Other models may wait for the device, or keep tensors in caches that free them under a graph.
MODEL_TYPES = ("detr", "dinov2")

_MOST_SHAPES = 16  # further ones, which dropped cameras and other rigs bring, run as they are
_LOCK = Lock()  # a capture waits for the whole device, which no other capture allows

Images = Mapping[str, Image | Tensor]  # (height, width, 3) RGB bytes, by camera

_BATCH_PIXELS = {"cpu": 1_500_000, "cuda": 24_000_000}
_OUTPUTS = ("logits", "pred_boxes", "last_hidden_state")
_NODE_STRIDE = 4  # a lens is smooth, so its pixels are interpolated between nodes this far apart
_ALIASING = 1.5  # an image is filtered before it is shrunk by more than this

DEFAULT_DETECTOR = "facebook/detr-resnet-50"
LEAST_SCORE = 0.3
CLASSES = (
    "car",
    "truck",
    "bus",
    "motorcycle",
    "bicycle",
    "pedestrian",
    "traffic_cone",
    "barrier",
    "trailer",
    "construction_vehicle",
)
_SYNONYMS = {
    "person": "pedestrian",
    "people": "pedestrian",
    "rider": "pedestrian",
    "van": "car",
    "suv": "car",
    "lorry": "truck",
    "motorbike": "motorcycle",
    "bike": "bicycle",
    "cone": "traffic_cone",
}


class Graphs:
    """A forward pass as CUDA graphs, since launching its kernels takes longer than they do.

    One for each shape of batch. They share their memory, so all callers use one stream.
    """

    def __init__(self, forward: Callable[[Tensor], Outputs]) -> None:
        self._forward, self._pool = forward, torch.cuda.graph_pool_handle()
        self._graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor, Outputs]] = {}

    def __call__(self, batch: Tensor) -> Outputs:
        with _LOCK, torch.cuda.device(batch.device), torch.inference_mode():
            if batch.shape not in self._graphs:
                if len(self._graphs) == _MOST_SHAPES:
                    return self._forward(batch)
                self._capture(batch.clone())
            graph, own, outputs = self._graphs[batch.shape]
            own.copy_(batch)
            graph.replay()
            return {name: value.clone() for name, value in outputs.items()}

    def _capture(self, batch: Tensor) -> None:
        self._forward(batch)  # libraries choose their kernels on the first call
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            outputs = self._forward(batch)
        self._graphs[batch.shape] = graph, batch, outputs


def on_device(images: Images, device: torch.device | str) -> dict[str, Tensor]:
    """A frame's images, copied once for both networks."""
    return {name: _tensor(image).to(device) for name, image in images.items()}


class PretrainedNetwork:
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
        batch: Outputs = self.processor(images=image, do_pad=False, return_tensors="pt")
        return batch["pixel_values"][0]

    def run(self, images: Images, inputs: Sequence["Input"]) -> Iterator[tuple[list[int], Outputs]]:
        """For each batch of one size, its indices into `inputs` and the model's output."""
        normalised: dict[str, Tensor] = {}
        by_size = defaultdict(list)
        for index, each in enumerate(inputs):
            by_size[each.shown.shape].append(index)
            if each.camera.name not in normalised:
                normalised[each.camera.name] = self._normalised(images, each.camera)
        pixels = _BATCH_PIXELS["cuda" if self.device.type == "cuda" else "cpu"]
        for size, indices in by_size.items():
            count = max(pixels // size.numel(), 1)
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
        image = _tensor(images[camera.name]).to(self.device)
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


def _tensor(image: Image | Tensor) -> Tensor:
    if isinstance(image, Tensor):
        return image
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


class Detector2D:
    """2D boxes from any `transformers` object detector, in each view of each camera.

    By hub name or folder. `classes` are those of CLASSES that it has labels for.
    """

    def __init__(
        self, name: PathLike = DEFAULT_DETECTOR, device: torch.device | str = "cpu"
    ) -> None:
        self._network = network = PretrainedNetwork(
            "detector", "AutoModelForObjectDetection", name, device
        )
        self.device = network.device
        labels = network.model.config.id2label
        ours = {int(index): _class_of(label) for index, label in labels.items()}
        self.classes = tuple(each for each in CLASSES if each in ours.values())
        if not self.classes:
            some = ", ".join(map(repr, list(labels.values())[:5]))
            raise Error(f"{network.subject} has labels such as {some}, and none of {CLASSES}")
        self._class_of_label = {i: self.classes.index(c) for i, c in ours.items() if c in CLASSES}
        self._size = cache(self._size_for)
        self._inputs = lru_cache(MAX_CAMERAS)(self._inputs_for)

    def __call__(self, rig: Rig, images: Images) -> dict[str, Rows]:
        """Boxes for each camera of the mounted rig. A camera with no image has none.

        A box's view indexes `views_of(camera)`, and its class `classes`.
        """
        views = [each for c in rig if c.name in images for each in self._inputs(c)]
        # Every batch is queued before the first result is waited for.
        batches = [
            (chosen, output["logits"], output["pred_boxes"])
            for chosen, output in self._network.run(images, [each for *_, each in views])
        ]
        rows: dict[str, list[list[float]]] = {name: [] for name in rig.names}
        for chosen, logits, boxes in batches:
            output = SimpleNamespace(logits=logits.cpu().float(), pred_boxes=boxes.cpu().float())
            if output.logits.isnan().any() or not output.pred_boxes.isfinite().all():
                raise Error(f"{self._network.subject} gives numbers that are not finite")
            sizes = [views[index][1] for index in chosen]
            results = self._network.processor.post_process_object_detection(
                output, threshold=LEAST_SCORE, target_sizes=sizes
            )
            for index, result in zip(chosen, results, strict=True):
                view, (height, width), each = views[index]
                edges = result["boxes"].numpy().clip(0, (width, height, width, height)) - 0.5
                found = result["labels"].tolist(), result["scores"].tolist(), edges.tolist()
                rows[each.camera.name] += [
                    [view, self._class_of_label[label], score, *box]
                    for label, score, box in zip(*found, strict=True)
                    if label in self._class_of_label and box[0] < box[2] and box[1] < box[3]
                ]
        return {name: np.array(each, np.float32).reshape(-1, 7) for name, each in rows.items()}

    def _inputs_for(self, camera: Camera) -> list[tuple[int, tuple[int, int], Input]]:
        """Each view's index, its height and width, and how to sample it."""
        inputs = []
        for index, view in enumerate(views_of(camera)):
            shape = view.camera.height, view.camera.width
            inputs.append((index, shape, Input.plan(camera, view, self._size(shape), self.device)))
        return inputs

    def _size_for(self, shape: tuple[int, int]) -> tuple[int, int]:
        _, height, width = self._network.processed(np.zeros((*shape, 3), np.uint8)).shape
        return width, height


def _class_of(label: str) -> str:
    name = re.sub(r"[\s_-]+", "_", label.strip().casefold())
    return _SYNONYMS.get(name, name)
