"""Whether the exported INT8 graphs are within the budget, and which step cost most."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fastbev.geometry import checks
from fastbev.train.slim.accuracy import Accuracy, relative_change
from fastbev.train.slim.folder import Folder, Record

FINAL = "int8_bundle"
FEW_FRAMES = 100
# Training mends the step before it, so a loss is charged to the two together.
_CHARGED = {
    "teacher": "the teacher itself",
    "distil": "replace and distil",
    "qat": "calibrate and qat",
    FINAL: "export",
}

Classes = Mapping[str, Sequence[str]]  # the teacher's, by figure


def accuracies(folder: Folder) -> dict[str, Accuracy]:
    names = "against", "teacher", "replace", "distil", "calibrate", "qat", "float_bundle", FINAL
    scores = {n: folder.read(f"{n}.accuracy") for n in names if folder.has(f"{n}.accuracy")}
    for figure in folder.read("truth")["agreement"]:
        scores.get("against", {}).pop(figure, None)  # no other model judges agreement
    return scores


def figure_name(figure: str, agreement: bool) -> str:
    return f"agreement with the teacher ({figure})" if agreement else figure


def worst_loss(folder: Folder) -> float:
    """Infinite if a figure cannot be judged."""
    return max(map(_loss, _judged(accuracies(folder)).values()))


def verdict(folder: Folder, max_loss: float) -> Record:
    figures, agreement = _judged(accuracies(folder)), folder.read("truth")["agreement"]
    worst = max(figures, key=lambda name: _loss(figures[name]))
    passed, parts = _loss(figures[worst]) <= max_loss, []
    for name, each in figures.items():
        each |= {"name": figure_name(name, name in agreement), "agreement": name in agreement}
        parts.append(_sentence(each))
    costliest = figures[worst]["costliest_step"]
    text = (
        f"{'Within' if passed else 'Past'} the budget of {100 * max_loss:g}%: {'; '.join(parts)}."
    )
    if not passed and costliest:
        text += f" The step that cost most: {costliest}."
    result = {"passed": passed, "max_loss": max_loss, "costliest_step": costliest}
    return result | {"text": text, "figures": figures}


def doubts(scores: Mapping[str, Accuracy], judged: Record, classes: Classes) -> Iterator[str]:
    """What a pass does not show."""
    for figure, each in judged["figures"].items():
        by_class = scores[each["reference"]][figure]["classes"]
        if unseen := [name for name in classes[figure] if not by_class.get(name)]:
            yield (
                f"A loss on {', '.join(map(checks.shown, unseen))} cannot show in {each['name']}, "
                "as the held-back frames have none that the reference finds."
            )
        if judged["passed"] and -each["change"]["low"] > judged["max_loss"]:
            yield (
                f"The pass is not certain, as the 95% interval of {each['name']} reaches "
                f"{each['change']['low']:+.1%}. Hold back more drives to settle it."
            )
    if (frames := min(each["frames"] for each in scores[FINAL].values())) < FEW_FRAMES:
        yield f"With a held-back frame count of {frames}, the verdict is only a rough guide."


def _judged(scores: dict[str, Accuracy]) -> dict[str, dict[str, Any]]:
    """Each figure against the stronger of the references."""
    figures = {}
    for figure, final in scores[FINAL].items():
        value = {
            name: each[figure]["value"] or 0.0 for name, each in scores.items() if figure in each
        }
        best = "against" if value.get("against", 0) > value["teacher"] else "teacher"
        chain = dict.fromkeys([best, *_CHARGED])
        falls = {_CHARGED[b]: value[a] - value[b] for a, b in itertools.pairwise(chain)}
        change = relative_change(final, scores[best][figure])
        figures[figure] = {
            "value": final["value"],
            "reference": best,
            "reference_value": value[best],
            "change": change._asdict(),
            "falls": falls,
            "costliest_step": max(falls, key=falls.__getitem__) if value[best] else None,
        }
    return figures


def _loss(figure: dict[str, Any]) -> float:
    change: float = figure["change"]["value"]
    return math.inf if math.isnan(change) else -change


def _sentence(figure: dict[str, Any]) -> str:
    if math.isinf(_loss(figure)):
        return f"{figure['name']} cannot be judged, as the teacher scores nothing on these frames"
    whose = "the teacher's" if figure["reference"] == "teacher" else "the reference's"
    against = "" if figure["agreement"] else f" against {whose} {figure['reference_value']:.3f}"
    return f"{figure['name']} {figure['value']:.3f}{against} ({figure['change']['value']:+.1%})"
