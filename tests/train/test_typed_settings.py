"""Recipes, model configurations and `--set` values, as people save and type them."""

import pytest

from fastbev import Error
from fastbev.nn.presets import load_config
from fastbev.train.recipe import load_recipe

RECIPE = """\
data: simulator
steps: 15000
optimiser: {name: muon, rate: 0.001}
machine: {cuda_graph: false, compile: [model]}
"""
MODEL = "preset: slim\nbackbone: {name: resnet18}\ninput: {width: 320, order: bgr}\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.fixture
def saved(tmp_path):
    def saved(text):
        path = tmp_path / "mes réglages.YAML"
        path.write_bytes(text.encode())
        return path

    return saved


def as_typed(text):
    for word in ("muon", "false", "[model]", "slim", "resnet18", "bgr"):
        text = text.replace(word, word.upper())
    text = text.replace("15000", "1.5e4").replace("0.001", "1e-3").replace("320", "3.2E+2")
    return "\ufeff" + text.replace("\n", "  \r\n")


@pytest.mark.parametrize(("load", "text"), [(load_recipe, RECIPE), (load_config, MODEL)])
def test_a_typed_file_reads_like_a_clean_one(saved, load, text):
    assert load(saved(as_typed(text))) == load(saved(text))


def test_typed_changes(saved):
    changes = "steps=2e3", "optimiser.name=AdamW", "machine.cuda_graph=True", "data.drives=[1e3, A]"
    recipe = load_recipe(saved(RECIPE), changes)
    assert (recipe.steps, recipe.optimiser.name, recipe.machine.cuda_graph) == (2000, "adamw", True)
    assert recipe.data.drives == ("1e3", "A")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (RECIPE.replace("15000", "1.25e1"), r"steps is 12\.5"),
        (RECIPE.replace("15000", "1e999"), "steps is inf"),
        (RECIPE.replace("data: ", "data:\xa0"), "line 1 has a no-break space"),
        (RECIPE.replace("data: ", "data:\n\tpath: "), "line 2: .* use spaces, not tabs"),
        (BOMB, "more than 20000 values"),
    ],
    ids=["fraction", "infinite", "no-break space", "tab", "alias bomb"],
)
def test_the_cause_is_named(saved, text, message):
    with pytest.raises(Error, match=message):
        load_recipe(saved(text))
