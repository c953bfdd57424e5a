"""From a user's table to labels for a cache's examples and rows, checked against the cache."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import pandas as pd

from interp.cache.records import Record
from interp.cache.score_labels import TOKEN_SCORES, by_example, is_of_answers, is_of_tokens
from interp.errors import InputError, listed
from interp.examples.values import as_labels
from interp.text import Json


@dataclass(frozen=True)
class NewLabels:
    """Each by example id."""

    labels: dict[str, dict[str, Json]]
    token_labels: dict[str, dict[str, list[Json]]]
    outdated: list[str]
    """Labels of earlier scores of this kind, which must not stay beside these."""
    source: str | None
    """The examples' own label that these were computed from, if any."""


def new_labels(
    given: pd.DataFrame | pd.Series,
    records: Mapping[str, Record],
    token_rows: Callable[[], pd.DataFrame] | None,
    prefix: str,
) -> NewLabels:
    """`records` are without added labels. `token_rows` gives the rows, if they are tokens."""
    table = _with_ids(given)
    table = table[table["id"].isin(records)]
    if table.empty:
        raise InputError(f"No id of these labels is in the cache, which has {listed(records, 5)}.")
    examples = by_example(table) if is_of_answers(table) or is_of_tokens(table) else table
    _check_same_examples(examples, records)
    values = examples.set_index("id").drop(columns="group", errors="ignore").add_prefix(prefix)
    values = values.astype(object).where(values.notna(), None)
    labels = {id: as_labels("labels", row) for id, row in values.to_dict("index").items()}
    by_token = _of_rows(table, token_rows(), prefix) if is_of_tokens(table) and token_rows else {}
    for id, added in labels.items():
        own = {*records[id].labels, *records[id].region_labels, *records[id].token_labels}
        if taken := own & {*added, *by_token.get(id, ())}:
            raise InputError(
                f"The cache's examples have a label {min(taken)!r} of their own. Give the new ones "
                "a prefix, such as 'model_'."
            )
    outdated = []
    if is_of_answers(table):
        outdated = ["correct", "right_logprob"]
    elif is_of_tokens(table):
        outdated = [f"{start}{name}" for start in ("", "mean_") for name in TOKEN_SCORES]
    return NewLabels(
        labels, by_token, [prefix + name for name in outdated], given.attrs.get("right")
    )


def _with_ids(given: pd.DataFrame | pd.Series) -> pd.DataFrame:
    if isinstance(given, pd.Series):
        if not given.name:
            raise InputError("A Series of labels needs a name, and the examples' ids as its index.")
        groups = given.attrs.get("groups")  # as from logit_difference
        given = given.rename_axis("id").reset_index()
        if groups:
            given["group"] = given["id"].map(groups)
    if "id" not in given.columns and "id" not in given.index.names:
        raise InputError(f"The labels need a column 'id'. They have {listed(given.columns)}.")
    table = given if "id" in given.columns else given.reset_index()
    return table.assign(id=table["id"].astype(str))


def _check_same_examples(examples: pd.DataFrame, records: Mapping[str, Record]) -> None:
    """Ids are often row numbers, which another file has too. Groups tell the examples apart."""
    repeated = examples.loc[examples["id"].duplicated(), "id"]
    if len(repeated):
        raise InputError(f"The labels have several lines for {repeated.iloc[0]!r}. Give one each.")
    for id, group in zip(examples["id"], examples.get("group", ()), strict=False):
        if str(group) != records[id].group:
            raise InputError(
                f"Example {id!r} is in another group than the cache's example of that id, so they "
                "seem to differ in text or image. If they are the same, drop the column 'group'."
            )


def _of_rows(
    scores: pd.DataFrame, rows: pd.DataFrame, prefix: str
) -> dict[str, dict[str, list[Json]]]:
    """A stored token that was not scored gets None."""
    columns = list(scores.filter(TOKEN_SCORES))
    stored = rows.loc[rows["id"].isin(scores["id"]), ["id", "position", "token_id"]]
    scored = scores[["id", "position", "token_id", *columns]]
    joined = stored.merge(scored, "left", ["id", "position"], suffixes=("", "_scored"))
    differs = joined["token_id_scored"].notna() & (joined["token_id"] != joined["token_id_scored"])
    if differs.any():
        id = joined.loc[differs, "id"].iloc[0]
        raise InputError(f"Example {id!r} was scored on other tokens than the cache has for it.")
    values = joined[columns].astype(object).where(joined[columns].notna(), None).add_prefix(prefix)
    return {str(id): of_id.to_dict("list") for id, of_id in values.groupby(joined["id"])}
