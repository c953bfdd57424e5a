"""python docs/build_api.py: write api.md from the public functions' signatures and docstrings."""

import ast
import inspect
import re
import textwrap
import typing
from functools import cached_property
from itertools import pairwise
from operator import attrgetter
from pathlib import Path

import interp
from interp.mazes import analysis, behaviour, exit_study, navigator
from interp.report import Report
from interp.results.terms import SECTION, entries_in

OPENING = """\
# API

This page is made from the docstrings, so `help(interp.capture)` and the like say the same. All that
a command does, a script can do. Bad input raises `interp.InputError`, which names the argument or
the row. A cache that is missing, unfinished, damaged or different raises `interp.CacheError`. Both
are `ValueError`s.
"""
MEANINGS = {
    "model": "What `load_model` returns.",
    "example": "One `Example`.",
    "examples": "Anything that `read_examples` takes: [files, tables, rows or prompts](inputs.md).",
    "cache": "What `capture` or `open_cache` returns.",
    "id": "An example's id.",
    "layer": 'k is the stream after k blocks, and `"final"` the last after the final norm. At a '
    "site inside a block, it is block k, from 0.",
    "layers": "One layer or several. `None` is all.",
    "site": '`"residual"`, `"vision"`, or one [inside the block](circuits.md#sites).',
    "tokens": '`"last"`, `"all"`, `"image"`, `"response"`, a span\'s name, positions or a '
    "slice: see [What is stored](your-data.md#what-is-stored).",
    "regions": 'Regions by number, by a label\'s value such as `"bus"`, or as `{"kind": "bus"}`.',
    "heads": "The numbers of attention heads in a layer.",
    "neurons": "The numbers of MLP neurons in a layer.",
    "pool": 'How an example\'s tokens become rows: `"mean"`, `"last"`, `"regions"` and '
    "[others](#cache). `None` leaves them as they are.",
    "label": "The name of a label of examples or of regions.",
    "target": "The name of the label to predict.",
    "toward": "A value of that label.",
    "away": "Another value of it.",
    "answers": 'A list for all examples, in which `"{name}"` is a label, or the name of a label '
    "that holds each one's own: see [Answers](answers.md#the-probability-of-answers).",
    "edit": "One [edit](#edits).",
    "edits": "An edit, a list of them, or a dict of those by example id.",
    "max_new_tokens": "The longest that a reply may be.",
    "controls": "Whether to measure the controls too, which takes longer.",
    "table": "The table of the analysis that the figure is for.",
    "legend": "The name of the values in a figure.",
    "title": "A heading.",
    "out": "A folder to write to.",
    "folder": "A folder.",
    "overwrite": "Whether stored rows that differ may be replaced.",
    "device": '`"cpu"`, `"cuda"` or `"cuda:N"`. `"auto"` is a GPU if there is one.',
    "seed": "Of whatever is drawn at random.",
    "progress": "Whether to show progress.",
}
TOPICS = {
    "Models and examples": "load_model Model Example read_examples few_shot with_answers inspect "
    "geometry.grid_boxes geometry.area_weights",
    "Caches": "capture PartDone open_cache Cache RowSpec concat cache_from_arrays",
    "Similarity": "similarity_analysis similarity_curves region_similarity class_matrix layer_cka "
    "alignment pca top_examples",
    "Probes": "fit_probes Head transfer_matrix monitor certify_gate EarlyExit Predictor",
    "Answers": "generate answer_logprobs token_logprobs logit_difference score",
    "Edits": "edits edits.add edits.patch edits.ablate edits.erase edits.project_out "
    "edits.set_feature edits.block_attention edits.random_like activations fit_eraser "
    "compare_edits compare_erasure",
    "Steering": "steering_vectors mean_difference sum_of_heads steering_sweep steering_study "
    "steer_by_head steer_by_means compare_steering",
    "Sweeps": "patching_sweep ablation_sweep knockout_sweep path_patching_sweep logit_attribution",
    "Attention, the lens and features": "attention rank_heads probes_by_head similarity_by_head "
    "logit_lens lens_analysis features",
    "Results and reports": "Result make_report",
    "Figures": " ".join(f"figures.{name}" for name in interp.figures.__all__),
    "Mazes": "mazes.Maze mazes.generate mazes.fixed_set mazes.graded mazes.read_mazes mazes.draw "
    "mazes.examples mazes.pair mazes.score mazes.analysis.maze_curves mazes.analysis.maze_analysis "
    "mazes.behaviour.run_behaviour mazes.exit_study.run_study mazes.navigator.run_navigator",
}
MEMBERS = {
    "Model": "module nnsight n_layers d_model why_plain",
    "Cache": "examples example read regions read_layer vectors table batches select by split at "
    "add_labels attention keys token_boxes region_boxes region_shapes image row_shape shape_at "
    "row_spec to_transformer_lens verify",
    "Head": "layer spec score outputs predict direction draw to_sklearn save load",
    "Maze": "from_text to_text",
}
"""The others show all their own public members."""
_STUDIES = (analysis, behaviour, exit_study, navigator)  # imported, so that names lead to them


def resolved(dotted):
    return attrgetter(dotted)(interp)


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    shown = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    call = f"{name}{inspect.Signature(shown)}"
    return "```text\n" + textwrap.fill(call, 110, subsequent_indent="    ") + "\n```"


def prose(item):
    """Its docstring, with the sections of columns and terms as tables."""

    def table(match):
        lines = [f"| {match[1].removesuffix('s')} | Meaning |", "| --- | --- |"]
        for names, meaning in entries_in(match[2]).items():
            quoted = ", ".join(f"`{name}`" for name in names.split(", "))
            lines.append(f"| {quoted} | {meaning.replace('|', '&#124;')} |")
        return "\n".join(lines) + "\n"

    text = inspect.getdoc(item) or ""
    return SECTION.sub(table, text).strip()


def documented_fields(cls):
    """Those with a string under them."""
    (tree,) = ast.parse(inspect.getsource(cls)).body
    for field, following in pairwise(tree.body):
        is_field = isinstance(field, ast.AnnAssign) and not field.target.id.startswith("_")
        if is_field and isinstance(following, ast.Expr):
            yield field.target.id, " ".join(following.value.value.split())


def class_entry(name, cls):
    listed = MEMBERS.get(cls.__name__, "").split()
    public = [n for n in vars(cls) if not n.startswith("_") or n == "__call__"]
    attributes = {} if listed else dict(documented_fields(cls))
    methods = []
    for member_name in listed or public:
        member = inspect.getattr_static(cls, member_name, None)
        if isinstance(member, property | cached_property) and member.__doc__:
            attributes[member_name] = " ".join(member.__doc__.split())
        elif inspect.isfunction(member) or isinstance(member, classmethod):
            method = getattr(cls, member_name)
            if method.__doc__ or listed:
                methods += [signature(f"{cls.__name__}.{member_name}", method), prose(method)]
    parts = [f"### `{name}`"]
    if cls.__name__ in ("Example", "Predictor"):
        parts.append(signature(f"interp.{name}", cls).replace("<factory>", "{}"))
    parts.append(prose(cls))
    if attributes:
        lines = (f"| `{member}` | {meaning} |" for member, meaning in attributes.items())
        parts.append("\n".join(["| Attribute | Is |", "| --- | --- |", *lines]))
    return [*parts, *methods]


def returned_class(function):
    """A result or a report, which has no public name of its own."""
    written = inspect.signature(function).return_annotation
    cls = inspect.unwrap(function).__globals__.get(written) if isinstance(written, str) else written
    is_own = inspect.isclass(cls) and not typing.get_origin(cls)
    return cls if is_own and issubclass(cls, interp.Result | Report) else None


def entries(names, described):
    for name in names:
        item = resolved(name)
        if inspect.ismodule(item):
            yield prose(item)
        elif inspect.isclass(item):
            yield from class_entry(name, item)
        else:
            yield from [f"### `{name}`", signature(f"interp.{name}", item), prose(item)]
            if cls := returned_class(item):
                link = f"[`{cls.__name__}`](#{cls.__name__.lower()})"
                if cls in described:
                    yield f"It returns a {link}."
                else:
                    described.add(cls)
                    heading, *rest = class_entry(cls.__name__, cls)
                    yield from ["It returns this:", f"#{heading}", *rest]
        if item is interp.EarlyExit:
            yield from class_entry("GateEvaluation", returned_class(item.evaluate))


def page():
    contents = (
        f"[{topic}](#{re.sub('[^a-z ]', '', topic.lower()).replace(' ', '-')})" for topic in TOPICS
    )
    common = (f"| `{name}` | {meaning} |" for name, meaning in MEANINGS.items())
    parts = [
        OPENING,
        " · ".join(contents),
        "## Common arguments",
        "A name means the same in every function, unless that says otherwise.",
        "\n".join(["| Argument | Is |", "| --- | --- |", *common]),
    ]
    described = {interp.Result}
    for topic, names in TOPICS.items():
        parts += [f"## {topic}", *entries(names.split(), described)]
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page())
