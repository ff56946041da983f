"""Checks that real data flows: trains on a frame or two until the model has them by heart.

It fails unless the classes that are present reach the wanted mAP on those same frames.
"""

import argparse
import sys
import tempfile

from fastbev import Error
from fastbev.metrics import report
from fastbev.train.fitting import fit
from fastbev.train.recipe import Recipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="such as an info file of one nuScenes keyframe")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--optimiser", default="muon")
    parser.add_argument("--rate", type=float, default=4e-3)
    parser.add_argument("--wanted", type=float, default=0.9)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    options = parser.parse_args()

    recipe = Recipe(
        model={"preset": "tiny", "history_seconds": 0},
        data={"path": options.data},
        validation={"path": options.data},
        validations=2,
        steps=options.steps,
        batch=1,
        optimiser={"name": options.optimiser, "rate": options.rate},
    )
    with tempfile.TemporaryDirectory() as folder:
        outcome = fit(recipe, folder, options.device)
    if not outcome.finished:
        raise Error("stopped early")
    print(report.as_text(outcome.scores))
    reached = outcome.scores["mAP_of_present"] or 0
    print(f"\nmAP of the classes present, on the frames trained on: {reached:.3f}")
    if reached < options.wanted:
        raise Error(f"that is below {options.wanted}")


if __name__ == "__main__":
    try:
        main()
    except Error as error:
        sys.exit(f"overfit: {error}")
