"""Every public function refuses a wrong type or value under the name of its argument."""

import inspect
import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import interp
from interp.interventions.sweep_result import Sweep
from interp.mazes import analysis, behaviour, exit_study, navigator
from interp.report import Report
from tests.inputs.test_arguments import WRONG_ARGUMENTS
from tests.reference import MANY

TENSOR = torch.zeros(2, 3)
WRONG_FOR = {
    "model": [5, TENSOR],
    "example": [1.5, b"Hi"],
    "examples source into": [None, 5, b"a.csv"],
    "test": [5, b"a.csv"],
    "vectors labels variants": [TENSOR, {1: "up"}],
    "temperature top_p": [-1, "0.7"],
    "scales explained": [2, ["2"]],
    "method metric onto fill via window": ["typo", 0],
    "reference sae words receivers only shots targets content": [5, 0.5],
    "cache caches other calibration run fitted_on": [TENSOR, [1, 2]],
    "layer": ["last", 1.5, [1, 2], -1],
    "layers": ["all", [1.5], slice(0, 2)],
    "tokens steer_tokens query key": [
        1.5,
        [[0, 1], [2, 3]],
        ["last"],
        [True, False],
        slice(None, None, -1),
    ],
    "regions query_regions key_regions on": [0.5, [0.5, "a"], {}],
    "heads neurons": [[], -1, "9", [0.5]],
    "over": [[[0, 1]], 0.5],
    "answers": [{"A", "B"}, [], ["A", ""], ["A", 1.5]],
    "id": [1.5, ["0"]],
    "measure pair_by site pool target label by task kind column title x y legend reply answer experiment "
    "summary text caption separator name revision ray_address command dtype right prefix": [
        5,
        b"a",
    ],
    "edit edits eraser head policy probes figure image maze processor device_map": [TENSOR],
    "toward away of background": [["a", "b"], {}],
    "scale": ["2", float("nan")],
    "seed random_seed token": [1.5, [1]],
    "top max_new_tokens batch_size workers max_image_tokens n_rows n_columns size n_mazes "
    "n_shots max_rows top_k n cell_size folds k n_components steps": [0, 2.5, "3"],
    "n_exact feature n_random n_replies n_images index region": [-1, "a"],
    "risk confidence": [0, 5, 95, "0.05"],
    "shares": [0, [0.8, 0.2]],
    "split": [5, 0.2, (0.6, 0.2, 0.2)],
    "penalties": [0.1, [-1.0], ["strong"]],
    "progress overwrite controls transfer strict any_of baselines keep_warm thinking signed axes "
    "shuffled lowest by_head centred move_start relative finished trust_remote_code": ["no", 0.5],
    "folder out path stem replies": [5, ""],
    "direction vector values value token_boxes region_boxes": ["up", [["a"]], None],
    "curves curve table": ["similarity.csv", TENSOR],
    "beside contrasts processor_options options n_states": [["a"], "{}"],
    "ids which classes leave_out conditions inputs prompts mazes episodes layouts": [5, [None]],
    "shard cell box limits": ["0/4", (1,)],
    "arrays stacks": [[TENSOR], 5],
    "tower rows": ["typo", 0],
    "model_name": [5],
    "device": [1.5, ["cpu"]],
    "solution_length decision_points dead_ends density": ["many", (1, 2, 3)],
}
WRONG = {name: values for names, values in WRONG_FOR.items() for name in names.split()}
FUNCTIONS = [
    *(name for name in interp.__all__ if inspect.isfunction(getattr(interp, name))),
    "Predictor",
    *(
        f"edits.{name}"
        for name in (
            "add",
            "patch",
            "ablate",
            "erase",
            "project_out",
            "random_like",
            "block_attention",
            "set_feature",
        )
    ),
    *(f"figures.{name}" for name in interp.figures.__all__),
    "geometry.area_weights",
    "geometry.grid_boxes",
    *(f"mazes.{name}" for name in ("generate", "graded", "draw", "examples", "pair", "score")),
    "mazes.read_mazes",
    "mazes.Maze.from_text",
    "Head.load",
    "EarlyExit.load",
]
METHODS = {
    "Cache": "add_labels at by attention keys shape_at batches example image read read_layer region_boxes region_shapes regions row_spec select split "
    "table token_boxes vectors",
    "Head": "predict direction draw save outputs score",
    "EarlyExit": "save evaluate",
    "Result": "save",
    "Predictor": "__call__",
}


def resolved(dotted):
    found = interp
    for name in dotted.split("."):
        found = getattr(found, name)
    return found


PUBLIC = {
    **{name: resolved(name) for name in FUNCTIONS},
    **{f"{c}.{m}": resolved(f"{c}.{m}") for c, names in METHODS.items() for m in names.split()},
    "Report.add": Report.add,
    "Sweep.top_heads": Sweep.top_heads,
    "maze_curves": analysis.maze_curves,
    "maze_analysis": analysis.maze_analysis,
    "run_behaviour": behaviour.run_behaviour,
    "run_study": exit_study.run_study,
    "run_navigator": navigator.run_navigator,
}


@pytest.fixture(scope="module")
def right(tiny):
    """A right value for each argument that has no default."""
    model = tiny("qwen2")
    example = interp.Example("a", "Hi")
    rows = [{"prompt": prompt, "odd": n % 2} for n, prompt in enumerate(MANY[:40])]
    cache = interp.capture(model, rows, layers=[1, "final"])
    probes = interp.fit_probes(cache, "odd", baselines=False)
    table = pd.DataFrame()
    return {
        "model": model,
        **dict.fromkeys(["example", "examples", "source", "into"], example),
        **dict.fromkeys(["cache", "other", "calibration", "run", "test"], cache),
        **dict.fromkeys(["layer", "toward", "region", "n_rows", "n_columns"], 1),
        **dict.fromkeys(["id", "site", "target", "label", "y", "legend", "reply", "text"], "odd"),
        **dict.fromkeys(["folder", "out", "path", "stem"], "never-written"),
        **dict.fromkeys(
            ["direction", "vector", "values", "regions", "token_boxes"], np.ones((1, 4))
        ),
        **dict.fromkeys(["curves", "curve", "table", "labels"], table),
        **dict.fromkeys(["answer", "targets", "title", "content"], "odd"),
        "n": 1,
        "variants": {"a": interp.edits.ablate(layer=1)},
        "heads": [(0, 0)],
        "away": 0,
        "on": "image",
        "column": "odd",
        "sae": SimpleNamespace(encode=abs, decode=abs),
        "feature": 0,
        "value": 1,
        "caches": {"a": cache, "b": cache},
        "explained": [0.5, 0.2],
        "vectors": {1: np.ones(64)},
        "x": "odd",
        "answers": ["A", "B"],
        "box": (0, 0, 1, 1),
        "edit": interp.edits.ablate(layer=1),
        "eraser": interp.fit_eraser(cache, "odd", layer=1),
        "figure": probes.figure,
        "head": probes.best,
        "image": interp.mazes.draw(interp.mazes.generate()),
        "maze": interp.mazes.generate(),
        "policy": interp.certify_gate(probes, probes.split.test),
        "probes": probes,
        "which": ["0"],
        "arrays": {0: TENSOR},
        "stacks": {"a": [pd.DataFrame()]},
    }


@pytest.mark.parametrize("name", PUBLIC)
def test_each_wrong_argument_is_named(name, right, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    function = PUBLIC[name]
    parameters = inspect.signature(function).parameters.values()
    parameters = [p for p in parameters if p.kind != p.VAR_KEYWORD]
    owner = [None] if parameters[0].name == "self" else []  # no method gets as far as using it
    parameters = parameters[len(owner) :]
    wrong = WRONG_ARGUMENTS if name == "read_examples" else WRONG
    if name == "load_model":
        right = {"model": "never-loaded"}
    if name == "figures.features":
        right = right | {"examples": right["table"]}
    named = [p for p in parameters if p.kind != p.VAR_POSITIONAL]
    required = {p.name: right.get(p.name) for p in named if p.default is p.empty}
    for parameter in parameters:
        for value in wrong[parameter.name]:
            args, kwargs = [], required | {parameter.name: value}
            if parameter.kind == parameter.VAR_POSITIONAL:
                args, kwargs = [value], {}
            with pytest.raises(interp.InputError, match=rf"\b{re.escape(parameter.name)}\b"):
                function(*owner, *args, **kwargs)


@pytest.mark.parametrize("answers", [["A"], ["A", "B", "C"], "AB"])
def test_a_difference_takes_two_answers(tiny, answers):
    with pytest.raises(interp.InputError, match="answers"):
        interp.logit_difference(tiny("qwen2"), ["Hi"], answers)


def test_a_pool_that_the_cache_cannot_give_is_refused(tiny):
    cache = interp.capture(tiny("qwen2"), MANY[:3], tokens="all", layers=1)
    for pool in ("typo", "parts"):
        with pytest.raises(interp.InputError, match="no pool"):
            cache.table(pool=pool)
        with pytest.raises(interp.InputError, match="no pool"):
            cache.read_layer(1, pool=pool)


def test_numpy_values_mean_what_pythons_do(tiny):
    caches = [
        interp.capture(tiny("qwen2"), MANY[:3], tokens=tokens, layers=layers)
        for tokens, layers in [([1, 2], [1]), (np.array([1, 2]), np.int64(1))]
    ]
    mask = np.arange(5) % 3 > 0
    for tokens in (np.where(mask[:3]), torch.tensor(mask[:3]).nonzero()):
        assert interp.capture(tiny("qwen2"), MANY[:3], tokens=tokens).settings["tokens"] == [1, 2]
    assert caches[0].select(range(1, 3)).example(np.int64(2)).id == "2"
    assert caches[0].settings == caches[1].settings
    assert caches[0].vectors(1).equal(caches[1].vectors(np.int64(1)))
