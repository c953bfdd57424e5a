"""From tables of scores, which have a line for each answer or token, to labels of examples."""

import numpy as np
import pandas as pd

TOKEN_SCORES = ("logprob", "entropy", "unedited_logprob", "kl")


def is_of_answers(table: pd.DataFrame) -> bool:
    return {"answer", "logprob", "share"} <= set(table.columns)


def is_of_tokens(table: pd.DataFrame) -> bool:
    return {"position", "token_id", "logprob"} <= set(table.columns)


def by_example(table: pd.DataFrame) -> pd.DataFrame:
    """A line for each example, from the table of `answer_logprobs` or of `token_logprobs`."""
    table = table.reset_index(drop=True)
    if is_of_tokens(table):
        means = table.groupby(["id", "group"], sort=False)[list(table.filter(TOKEN_SCORES))].mean()
        return means.add_prefix("mean_").reset_index()
    chosen = table.loc[table.groupby("id", sort=False)["logprob"].idxmax()]
    examples = pd.DataFrame(
        {
            "id": chosen["id"],
            "group": chosen["group"],
            "prediction": chosen["answer"],
            "prediction_logprob": chosen["logprob"],
            "confidence": chosen["share"],
        }
    )
    if "right" in table:
        right = table[table["right"]].drop_duplicates(["id", "answer"])
        logprobs = right.groupby("id")["logprob"].agg(np.logaddexp.reduce)
        examples["correct"] = chosen["right"]
        examples["right_logprob"] = chosen["id"].map(logprobs)
    return examples.reset_index(drop=True)
