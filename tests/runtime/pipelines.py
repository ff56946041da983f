"""What the tests of pipelines share."""

import numpy as np

from fastbev.runtime import OnnxEngine

ARRAYS = "boxes", "scores", "labels", "segmentation", "sight"


def same(first, second):
    return all(np.array_equal(getattr(first, name), getattr(second, name)) for name in ARRAYS)


class Hooked(OnnxEngine):
    """Calls `hook` with the last graph after each of its runs."""

    def __init__(self):
        super().__init__(threads=1)
        self.hook = lambda graph: None

    def load(self, graph):
        run = super().load(graph)
        return (lambda: (run(), self.hook(graph))) if graph.name == "heads" else run
