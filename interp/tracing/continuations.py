"""A prompt that new tokens will follow, in a reply or an answer, and the edits on those tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from interp.changes import Cut
from interp.edits import Edit, Edits, edits_for
from interp.encoding.encoder import Encoder
from interp.encoding.selection import PlacedEdit, check_edit, edits_by_layer
from interp.errors import InputError
from interp.examples import Example
from interp.layers import Tokens, as_slice
from interp.tracing.requests import Request, make_requests


@dataclass(frozen=True, eq=False)
class OpenPrompt:
    request: Request
    """For its last token, with the edits on its own tokens."""
    steering: Sequence[Edit] = ()
    """The edits on every new token."""

    @property
    def example(self) -> Example:
        return self.request.prompt.example

    @property
    def is_edited(self) -> bool:
        return bool(self.request.edits)

    def unedited(self) -> "OpenPrompt":
        return OpenPrompt(replace(self.request, edits=()))

    def edits_until(self, n_tokens: int) -> list[PlacedEdit]:
        """All the edits, once new tokens have made it this long."""
        new_positions = np.arange(len(self.request.prompt.ids), n_tokens)
        return [*self.request.edits, *(PlacedEdit(edit, new_positions) for edit in self.steering)]

    def followed_by(self, token_ids: Sequence[int]) -> Request:
        """For the rows that predict each of these tokens, and the one after them."""
        if not token_ids:
            return self.request
        prompt = self.request.prompt
        ids = np.concatenate([prompt.ids, token_ids])
        positions = np.arange(len(prompt.ids) - 1, len(ids))
        return Request(replace(prompt, ids=ids), positions, self.edits_until(len(ids)))


def open_prompts(
    encoder: Encoder, examples: Sequence[Example], edits: Edits
) -> Iterator[OpenPrompt]:
    """An edit with a value for each token acts on the prompt alone."""
    architecture = encoder.model.architecture
    if architecture.is_encoder:
        encoder.model.check_vocabulary()
    on_prompt = {
        example.id: [_on_prompt(edit, example) for edit in edits_for(edits, example.id)]
        for example in examples
    }
    for request in make_requests(encoder, examples, tokens="last", edits=on_prompt):
        given = edits_by_layer(encoder, request.prompt, edits_for(edits, request.prompt.example.id))
        steering = [
            edit
            for edit in given
            if acts_on_new_tokens(edit) and check_edit(architecture, edit) is None
        ]
        yield OpenPrompt(request, steering)


def acts_on_new_tokens(edit: Edit) -> bool:
    """Whether it would when `capture` replays a reply."""
    return edit.regions is None and not edit.in_tower and _includes_new_tokens(edit.tokens)


def _includes_new_tokens(tokens: Tokens) -> bool:
    stretch = as_slice(tokens)
    if stretch is None:
        return isinstance(tokens, str) and tokens in ("all", "response", "assistant")
    if stretch.stop is not None or (stretch.start or 0) < 0:
        return False
    if stretch.step not in (None, 1):
        raise InputError("An edit cannot act on every few tokens of a reply or an answer.")
    return True


def _on_prompt(edit: Edit, example: Example) -> Edit:
    """A response that has not begun has its first token predicted from the prompt's last."""
    cut = edit.change
    if isinstance(cut, Cut) and cut.regions is None and _includes_new_tokens(cut.tokens):
        raise InputError(
            f"The blocked keys must lie in the prompt, but {cut.tokens!r} would take in the tokens "
            "of a reply or an answer. Name a span, or a slice with an end."
        )
    if edit.selection != "response" or example.reply or example.turns[-1]["role"] == "assistant":
        return edit
    return edit.on_last_token
