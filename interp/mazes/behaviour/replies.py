"""Getting replies to the questions: from a model, saved as they come, or from a file."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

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
from interp.results import files as results
from interp.text import plain_name, read_json_lines

Replies = dict[str, tuple[str, bool]]
"""By question: the reply, and whether it ended by itself."""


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
    path, thinking = out / "replies.jsonl", examples[0].thinking
    settings = {**model.settings(), "max_new_tokens": max_new_tokens, "thinking": thinking}
    keys = {
        e.id: digest(e.prompt, e.system, *(open_image(i).tobytes() for i in e.images))
        for e in examples
    }
    try:
        with FileLock(out / ".replies.lock", blocking=False):
            lines = _resume(path, settings, overwrite)
            saved = {line["id"]: line for line in lines if line["key"] == keys.get(line["id"])}
            left = [e for e in examples if e.id in wanted and e.id not in saved]
            new = generation.replies(model, left, max_new_tokens=max_new_tokens) if left else ()
            with path.open("a") as file:
                for example in tqdm(new, "Generating", len(left), disable=not left):
                    reply: Any = example.reply
                    # The prompt opens the thinking, so a reply that is cut off may be all thinking.
                    opened = "<think>" * (thinking and can_think(model) and not reply.finished)
                    line = {
                        "id": example.id,
                        "reply": opened + reply.text,
                        "finished": reply.finished,
                    }
                    saved[example.id] = line | {
                        "key": keys[example.id],
                        "token_ids": reply.token_ids,
                    }
                    print(json.dumps(saved[example.id]), file=file, flush=True)
    except Timeout:
        raise InputError(
            f"Another process is writing {path}. Wait, or choose another folder."
        ) from None
    return {id: (line["reply"], line["finished"]) for id, line in saved.items()}


def _resume(path: Path, settings: dict[str, Any], overwrite: bool) -> list[dict[str, Any]]:
    note = path.with_name("settings.json")
    if path.exists() and path.stat().st_size:
        changes = (
            differences(json.loads(note.read_bytes()), settings) if note.exists() else ["origin"]
        )
        if changes and not overwrite:
            raise InputError(
                f"{path} holds replies with different {'; '.join(changes)}. "
                "Choose another folder, or overwrite this one."
            )
        with path.open("r+b") as file:  # a kill can leave half a line at the end
            file.truncate(0 if changes else file.read().rfind(b"\n") + 1)
    results.write_json(settings, note)
    return [line for _, line in read_json_lines(path)] if path.exists() else []


def read_replies(path: Path, known_ids: Mapping[str, object]) -> Replies:
    """JSON Lines, CSV or TSV with `id`, `reply`, and optionally `finished`."""
    as_table = Options({"prompt": "reply"}, None, None, path.parent, False, True)
    is_table = path.suffix.lower() in (".csv", ".tsv")
    ids, found = {id.lower(): id for id in known_ids}, {}
    for where, row in read_delimited(path, as_table) if is_table else read_json_lines(path):
        with about(where):
            fields = {plain_name(k): v for k, v in row.items()} if isinstance(row, dict) else {}
            if "id" not in fields or not isinstance(fields.get("reply"), str):
                raise InputError("It needs an id, and a reply as text.")
            if (id := ids.get(str(fields["id"]).strip().lower())) is None:
                raise InputError(
                    f"No question has the id {fields['id']!r}. Ids are like {listed(known_ids, 2)}."
                )
            # Our own log keeps the reply to a prompt that has since been replaced.
            if id in found and "key" not in fields:
                raise InputError(f"It is a second reply to {id!r}. Keep one.")
        found[id] = fields["reply"], str(fields.get("finished")).lower() not in ("false", "0", "no")
    return found
