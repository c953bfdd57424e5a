"""Calling the model's tokenizer, without truncation, and without work whose result is not used."""

from __future__ import annotations

from collections.abc import Mapping
from os.path import commonprefix
from typing import TYPE_CHECKING

from interp.models.encoders import PADDED_ENCODERS
from interp.models.model import Model

if TYPE_CHECKING:
    from transformers import AddedToken, BatchEncoding


def tokenize(
    model: Model, text: str | list[str], *, special: bool, offsets: bool = False
) -> BatchEncoding:
    """`special` lets the tokenizer add its tokens, such as BOS."""
    architecture = model.architecture
    is_padded = architecture.model_type in PADDED_ENCODERS
    return model.tokenizer(
        text,
        padding="max_length" if is_padded else False,
        max_length=architecture.max_tokens if is_padded else None,
        truncation=False,
        add_special_tokens=special,
        return_offsets_mapping=offsets,
        return_attention_mask=False,
        verbose=False,
    )


def token_ids(model: Model, texts: list[str], *, special: bool) -> list[list[int]]:
    if len(texts) == 1 or not _only_calls_its_backend(model.tokenizer):
        return list(tokenize(model, texts, special=special)["input_ids"])
    # This also gives the backend its settings.
    first: list[int] = tokenize(model, texts[0], special=special)["input_ids"]
    backend = model.tokenizer.backend_tokenizer

    def ids_of(parts: list[str]) -> list[list[int]]:
        """Without finding each token's text and offsets."""
        return [part.ids for part in backend.encode_batch_fast(parts, add_special_tokens=special)]

    if cut := _end_of_common_opening(texts, backend.get_added_tokens_decoder(), first):
        opening, rest_of_first = ids_of([texts[0][:cut], texts[0][cut:]])
        if opening + rest_of_first == first:
            return [opening + rest for rest in ids_of([text[cut:] for text in texts])]
    return ids_of(texts)


def _end_of_common_opening(
    texts: list[str], added_tokens: Mapping[int, AddedToken], first_ids: list[int]
) -> int:
    """Where the last special token that all the texts have in common begins, or 0.

    A tokenizer first splits its text at these, and treats each piece on its own. So what comes
    before, such as a system prompt, has the same tokens in all of them.
    """
    # The character after a token may decide whether it is one.
    common = commonprefix(texts)[:-1]  # noqa: RUF071
    cut = 0
    for id in added_tokens.keys() & set(first_ids):
        token = added_tokens[id]
        n_containing = sum(token.content in other.content for other in added_tokens.values())
        if not token.normalized and n_containing == 1:
            cut = max(cut, common.rfind(token.content))
    return cut


def _only_calls_its_backend(tokenizer: object) -> bool:
    from transformers import TokenizersBackend

    return isinstance(tokenizer, TokenizersBackend) and all(
        getattr(type(tokenizer), name) is getattr(TokenizersBackend, name)
        for name in ("__call__", "_encode_plus")
    )
