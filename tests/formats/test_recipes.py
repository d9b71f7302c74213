"""Recipes, and the pages that describe recipes and formats."""

import re
from pathlib import Path

import pytest
import torch

import mixedq
from mixedq import RecipeError
from mixedq.formats import FORMATS, modelopt, modelslim
from mixedq.recipe import LARGEST_FILE, Recipe, parse_scheme
from mixedq.schemes import registry
from tests.exported import EXPORTED, ROOT, relative_error

DOCS = Path(__file__).parents[2] / "docs"
LAYER = "model.layers.1.mlp"


@pytest.mark.parametrize(
    ("recipe", "layer", "expected"),
    [
        ("W4A8,*.down_proj=W8A8", f"{LAYER}.down_proj", "W8A8_DYNAMIC"),
        ("*.down_proj=W8A8,W4A8", f"{LAYER}.down_proj", "W4A8_DYNAMIC"),
        (" w4a8 , down_proj = fp8 ", f"{LAYER}.down_proj", "FP8_DYNAMIC"),
        ("down_proj=W8A8", f"{LAYER}.up_proj", None),
        ("layers.1=W8A8", "model.layers.10.mlp.up_proj", None),
        ("W8A8,gate=W4A16", f"{LAYER}.gate_proj", "W8A8_DYNAMIC"),
        ("W8A8,gate=W4A16", f"{LAYER}.gate", "W4A16"),
        ("W8A8,mlp=W4A16", f"{LAYER}.gate", None),
        ("W8A8", "lm_head", None),
        ("W8A8", "model.embed_tokens", None),
        ("lm_head=W8A16,W4A8", "lm_head", "W8A16"),
        (r"re:.*layers\.\d{1,2}\.mlp=W8A16", f"{LAYER}.up_proj", "W8A16"),
        ("*.experts.*.down_proj=W8A16", "model.layers.0.block_sparse_moe.experts.3.w2", "W8A16"),
        ("model.layers.1.mlp=W8A16", "language_model.model.layers.1.mlp.up_proj", "W8A16"),
    ],
)
def test_which_rule_applies(recipe, layer, expected):
    scheme = Recipe(recipe).scheme_for(layer)
    assert (scheme and scheme.name) == expected


@pytest.mark.parametrize(
    ("text", "detail"),
    [
        ("W8A8", "int8 per channel x int8 per token, hadamard 64"),
        ("W8A8:plain", "int8 per channel x int8 per token"),
        ("W4A16:g128", "int4 g128 x float, hadamard 64"),
        ("W4A4", "int4 g64 x int4 g64, hadamard 64"),
        ("W4A4:channel:plain", "int4 per channel x int4 per token"),
        ("FP8", "e4m3 per channel x e4m3 per token"),
    ],
)
def test_families_and_options(text, detail):
    assert parse_scheme(text).detail == detail


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("W8A9", "'W8A9' is not a scheme. Did you mean W8A8"),
        ("W8A8,*.dwon_proj=W4A8", "matches no layer. Did you mean down_proj"),
        ("W8A8,layers.7=W4A8", "'layers.7' matches no layer"),
        ("W8A8:g7", "multiples of 16"),
        ("W4A16:g32768", "to 1024"),
        ("MXFP4:g64", "no groups to choose"),
        ("W8A8:fast", "not an option"),
        ("W8A8_STATIC", "needs calibrated input scales"),
        ("a=W8A8 b=W4A8", "Separate them with commas"),
        ("=W8A8", "names no layer"),
        ("re:(=W8A8", "not a regular expression"),
        (" , ", "is empty"),
        ("recipes/absent.txt", "does not exist"),
        (8, "A recipe is text"),
    ],
)
def test_a_mistyped_recipe_stops_the_load(recipe, message):
    with pytest.raises(RecipeError, match=message):
        mixedq.load(ROOT / "modelslim/w8a16", recipe)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_file_saved_on_windows(tmp_path, encoding):
    (file := tmp_path / "recipe.txt").write_text("W4A8  # all\n\n*.down_proj=W8A8\n", encoding, newline="\r\n")
    assert str(Recipe(file)) == str(Recipe(str(file))) == "W4A8,*.down_proj=W8A8"


def test_a_huge_recipe_file_is_refused(tmp_path):
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(LARGEST_FILE + 1)
    with pytest.raises(RecipeError, match="too large"):
        Recipe(tmp_path / "weights")


@pytest.mark.parametrize("name", ["modelslim/quarot_online", "modelopt/int8_sq", "modelopt/moe_nvfp4"])
def test_a_quantized_checkpoint_is_converted_and_says_so(name, reference_kernel):
    model, expected = mixedq.load(ROOT / name, "W8A16", "cpu", torch.float32), EXPORTED[name].expected
    assert {row.scheme for row in mixedq.report(model)} == {"W8A16", "FLOAT"}
    assert "converted from" in str(mixedq.report(model))
    assert relative_error(model(expected["input_ids"]).logits, expected["logits_a16"]) < 0.02


def table_of_schemes():
    rows = ["| Scheme | Weights | Activations | Bits a weight | In a recipe |", "|---|---|---|---|---|"]
    for name, scheme in registry().items():
        try:
            parse_scheme(name)
            usable = "yes"
        except RecipeError:
            usable = "with calibration"
        bits = scheme.nbytes(1, 4096, torch.bfloat16) * 8 / 4096
        rows.append(
            f"| `{name}` | {scheme.weight or 'float'} | {scheme.activation or 'float'} | {bits:.2f} | {usable} |"
        )
    return "\n".join(rows)


def test_the_table_of_schemes_is_the_registry():
    assert table_of_schemes() in (DOCS / "recipes.md").read_text(), table_of_schemes()


def test_the_pages_recipes_parse():
    recipes = re.findall(r"--recipe '?([^' \n]*[A-Z]\d[^' \n]*)", (DOCS / "recipes.md").read_text())
    assert len([Recipe(recipe) for recipe in recipes]) > 2


def test_the_page_on_formats_names_all_that_is_read():
    page = (DOCS / "formats.md").read_text()
    names = [*(kind.name for kind in FORMATS), *modelopt.SCHEMES, *modelslim.SCHEMES]
    assert [name for name in names if f"`{name}`" not in page] == []
