"""Examples with given answers as their replies, for contrasting those answers' activations."""

from dataclasses import replace

from interp.arguments import ANSWERS, checked
from interp.encoding.encoder import Encoder
from interp.errors import InputError
from interp.examples import Example, Reply
from interp.inference.answers import answer_logprobs
from interp.inference.choices import Answers, labels_in
from interp.inputs import Inputs, read_examples
from interp.models.model import Model

_LABEL = "answer_index"


@checked(answers=ANSWERS)
def with_answers(
    model: Model, examples: Inputs, answers: Answers, *, progress: bool = True
) -> list[Example]:
    """Each example once for each of its answers, with that answer as its unfinished `reply`.

    The tokens are those that `answer_logprobs` scores, and `capture(tokens="response")` reads them.
    The copies share a group, have the ids "ID#0", "ID#1" and so on, and have that number as the
    label `answer_index`. So `steering_vectors(cache, "answer_index", 0, 1, method="pairs")` is
    contrastive activation addition.
    """
    given = {e.id: e for e in read_examples(examples, label_columns=labels_in(answers))}
    for example in given.values():
        if example.reply or _LABEL in example.labels:
            raise InputError(f"{example.title} has a reply or a label {_LABEL!r} already.")
    table = answer_logprobs(model, list(given.values()), answers, progress=progress)
    encoder = Encoder(model)
    answered = []
    for line, index in zip(table.itertuples(), table.groupby("id").cumcount(), strict=True):
        example = given[line.id]
        reply = Reply(encoder.decode(line.token_ids), tuple(line.token_ids), finished=False)
        labels = {**example.labels, _LABEL: index}
        answered.append(
            replace(example, id=f"{line.id}#{index}", group=line.group, labels=labels, reply=reply)
        )
    return answered
