"""How often the likeliest answer is right, beside what guessing would give."""

import pandas as pd

from probes.intervals import share_interval


def accuracy_table(answers: pd.DataFrame) -> pd.DataFrame:
    """From the table of `answer_logprobs`: a line for each way of ranking the answers.

    A sum favours short answers, so where their lengths differ they are also ranked by the mean
    for each character. `constant` is the accuracy of the best place to pick every time.
    """
    by_example = answers.groupby("id", sort=False)
    n_characters = answers["answer"].str.strip().str.len().clip(lower=1)
    rankings = {"logprob": answers["logprob"]}
    if (n_characters.groupby(answers["id"]).nunique() > 1).any():
        rankings["logprob per character"] = answers["logprob"] / n_characters
    right_by_place = answers["right"].groupby(by_example.cumcount()).sum()
    lines = []
    for name, score in rankings.items():
        chosen = answers.loc[score.groupby(answers["id"], sort=False).idxmax()]
        accuracy = share_interval(chosen["right"].to_numpy(), chosen["group"])
        lines.append(
            {
                "ranked_by": name,
                "accuracy": accuracy.value,
                "low": accuracy.low,
                "high": accuracy.high,
                "chance": by_example["right"].mean().mean(),
                "constant": right_by_place.max() / len(chosen),
                "n_examples": len(chosen),
                "n_groups": chosen["group"].nunique(),
            }
        )
    return pd.DataFrame(lines)


def accuracy_note(accuracies: pd.DataFrame) -> str:
    line = accuracies.iloc[0]
    note = (
        f"Accuracy is {line.accuracy:.3f} ({line.low:.3f} to {line.high:.3f}) on "
        f"{line.n_examples:,} examples in {line.n_groups:,} groups. Chance is {line.chance:.3f}"
    )
    if line.constant == 1:  # the right answer was simply listed first
        return f"{note}."
    return f"{note}, and always picking the same one from the list gives {line.constant:.3f}."
