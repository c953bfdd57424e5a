"""Getting replies to the questions: from a model, saved as they come, or from a file."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypedDict

from filelock import FileLock, Timeout
from tqdm.auto import tqdm

from caches import digest
from caches.manifest import differences
from interp.encoding.rendering import can_think
from interp.errors import InputError, about, listed
from interp.examples import Example
from interp.images import open_image
from interp.inference import generation
from interp.inputs.delimited import read_delimited
from interp.inputs.rows import Options
from interp.models.model import Model
from interp.results.files import write_json
from interp.text import plain_name, read_json_lines


class ReplyText(NamedTuple):
    text: str
    finished: bool
    """False if the token limit cut it off."""


Replies = dict[str, ReplyText]
"""By question id."""


class _LogEntry(TypedDict):
    """One line of replies.jsonl."""

    id: str
    reply: str
    finished: bool
    key: str
    """A hash of the question, which shows whether its prompt has since been replaced."""
    token_ids: Sequence[int]


def ask(
    model: Model,
    examples: Sequence[Example],
    wanted: Collection[str],
    out: Path,
    *,
    max_new_tokens: int,
    overwrite: bool,
) -> Replies:
    """Generate the wanted replies that replies.jsonl lacks, and return all that it then holds."""
    out.mkdir(parents=True, exist_ok=True)
    log = out / "replies.jsonl"
    thinking = examples[0].thinking
    settings = {**model.settings(), "max_new_tokens": max_new_tokens, "thinking": thinking}
    keys = {example.id: _key(example) for example in examples}
    with _locked(log):
        logged = _resume(log, settings, overwrite=overwrite)
        entries = {entry["id"]: entry for entry in logged if entry["key"] == keys.get(entry["id"])}
        to_ask = set(wanted) - entries.keys()
        missing = [example for example in examples if example.id in to_ask]
        with log.open("a") as file:
            for example in _generate(model, missing, max_new_tokens):
                entries[example.id] = _log_entry(model, example, keys[example.id])
                print(json.dumps(entries[example.id]), file=file, flush=True)
    return {id: ReplyText(entry["reply"], entry["finished"]) for id, entry in entries.items()}


def _key(example: Example) -> str:
    pixels = [open_image(image).tobytes() for image in example.images]
    return digest(example.prompt, example.system, *pixels)


@contextmanager
def _locked(log: Path) -> Iterator[None]:
    try:
        with FileLock(log.with_name(".replies.lock"), blocking=False):
            yield
    except Timeout:
        raise InputError(
            f"Another process is writing {log}. Wait, or choose another folder."
        ) from None


def _generate(model: Model, examples: Sequence[Example], max_new_tokens: int) -> Iterator[Example]:
    if examples:
        answered = generation.replies(model, examples, max_new_tokens=max_new_tokens)
        yield from tqdm(answered, "Generating", total=len(examples), disable=False)


def _log_entry(model: Model, example: Example, key: str) -> _LogEntry:
    reply = example.reply
    assert reply is not None
    text = reply.text
    # The prompt opens the thinking, so a reply that is cut off may be all thinking.
    if example.thinking and can_think(model) and not reply.finished:
        text = "<think>" + text
    return _LogEntry(
        id=example.id, reply=text, finished=reply.finished, key=key, token_ids=reply.token_ids
    )


def _resume(log: Path, settings: dict[str, object], *, overwrite: bool) -> list[_LogEntry]:
    """The log's entries, if it was made with these settings. Otherwise refuse, or empty it."""
    settings_path = log.with_name("settings.json")
    if log.exists() and log.stat().st_size:
        if settings_path.exists():
            changes = differences(json.loads(settings_path.read_bytes()), settings)
        else:
            changes = ["origin"]
        if changes and not overwrite:
            raise InputError(
                f"{log} holds replies with different {'; '.join(changes)}. "
                "Choose another folder, or overwrite this one."
            )
        with log.open("r+b") as file:  # a kill can leave half a line at the end
            n_bytes_kept = 0 if changes else file.read().rfind(b"\n") + 1
            file.truncate(n_bytes_kept)
    write_json(settings, settings_path)
    if not log.exists():
        return []
    return [entry for _, entry in read_json_lines(log)]


def read_replies(path: Path, known_ids: Collection[str]) -> Replies:
    """JSON Lines, CSV or TSV with `id`, `reply`, and optionally `finished`."""
    ids_by_lower_case = {id.lower(): id for id in known_ids}
    replies: Replies = {}
    for where, row in _read_rows(path):
        with about(where):
            fields = _plain_fields(row)
            text = fields.get("reply")
            if "id" not in fields or not isinstance(text, str):
                raise InputError("It needs an id, and a reply as text.")
            id = ids_by_lower_case.get(str(fields["id"]).strip().lower())
            if id is None:
                raise InputError(
                    f"No question has the id {fields['id']!r}. Ids are like {listed(known_ids, 2)}."
                )
            # Our own log keeps the reply to a prompt that has since been replaced.
            if id in replies and "key" not in fields:
                raise InputError(f"It is a second reply to {id!r}. Keep one.")
        finished = str(fields.get("finished")).lower() not in ("false", "0", "no")
        replies[id] = ReplyText(text, finished)
    return replies


def _read_rows(path: Path) -> Iterator[tuple[str, object]]:
    """Where each row stands in the file, and the row."""
    if path.suffix.lower() not in (".csv", ".tsv"):
        return read_json_lines(path)
    options = Options(
        columns={"prompt": "reply"},
        prompt=None,
        grid=None,
        base=path.parent,
        masks=False,
        chat=True,
    )
    return read_delimited(path, options)


def _plain_fields(row: object) -> dict[str, object]:
    if not isinstance(row, dict):
        return {}
    return {plain_name(name): value for name, value in row.items()}
