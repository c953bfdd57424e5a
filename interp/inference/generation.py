"""Greedy or sampled replies, which `capture` can replay."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from tqdm.auto import tqdm

from caches import digest
from interp.arguments import COUNT, NUMBER, POSITIVE, Rule, checked
from interp.capturing.groups import group_of
from interp.edits import Edits, check_ids, edits_for
from interp.encoding.encoder import Encoder
from interp.encoding.selection import at_each_layer, check_edit
from interp.errors import OUT_OF_MEMORY, InputError, about
from interp.examples import Example, Reply
from interp.inputs import Inputs, read_examples
from interp.models.hardware import is_out_of_memory
from interp.models.model import Model
from interp.tracing.continuations import OpenPrompt, acts_on_new_tokens, open_prompts
from interp.tracing.decoding import ReplyRequest, decode_plain
from interp.tracing.requests import token_keys
from interp.tracing.run import Runner
from interp.tracing.sampling import Sampling
from interp.tracing.tree_decoding import decode_on_tree

_TURN_ENDS = ("<|im_end|>", "<end_of_turn>", "<|eot_id|>", "<end_of_utterance>")
_CPU_BATCH = 32
_GPU_BATCH = 64


@checked(
    temperature=Rule("a number from 0", lambda value: NUMBER.accepts(value) and value >= 0),
    top_p=Rule("above 0 and at most 1", lambda value: POSITIVE.accepts(value) and value <= 1),
    top_k=COUNT,
    n=COUNT,
)
def generate(
    model: Model,
    examples: Inputs,
    *,
    max_new_tokens: int = 2048,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    n: int = 1,
    seed: int = 0,
    edits: Edits = None,
    progress: bool = True,
) -> list[Example]:
    """The examples, in order, each with its `reply`.

    Decoding is greedy unless `temperature`, `top_p`, `top_k` or `n` asks for sampling, whose
    temperature is then 1 by default. The checkpoint's own generation settings never apply. With
    `n` above 1 each example gives `n` in a row, which have its group and the ids "ID#0", "ID#1"
    and so on. A sample's random stream follows from `seed`, the example's id and its number.

    Edits on the tokens "all" or "response" also act on every new token, and so on its choice.
    """
    given = read_examples(examples)
    as_they_end = replies(
        model,
        given,
        max_new_tokens=max_new_tokens,
        edits=edits,
        sampling=_sampling(temperature, top_p, top_k, n),
        n=n,
        seed=seed,
    )
    bar = tqdm(as_they_end, "Generating", n * len(given), disable=None if progress else True)
    by_id = {example.id: example for example in bar}
    return [by_id[_sample_id(example, sample, n)] for example in given for sample in range(n)]


def replies(
    model: Model,
    examples: Sequence[Example],
    *,
    max_new_tokens: int,
    edits: Edits = None,
    sampling: Sampling | None = None,
    n: int = 1,
    seed: int = 0,
) -> Iterator[Example]:
    """Each example with a reply, as soon as that has ended."""
    if max_new_tokens < 1:
        raise InputError(f"The token limit must be at least 1, not {max_new_tokens}.")
    model.check_vocabulary()
    check_ids(edits, {example.id for example in examples})
    encoder = Encoder(model)
    prompts = _unanswered_prompts(encoder, examples, edits)
    prompts.sort(key=lambda prompt: token_keys(model.architecture, prompt.request).tobytes())
    waiting = [
        ReplyRequest(
            prompt,
            _room(model, prompt, max_new_tokens),
            sample,
            seed=int(digest(seed, prompt.example.id, sample)[:15], 16),
        )
        for prompt in prompts
        for sample in range(n)
    ]
    runner = Runner(encoder)
    runner.check_sites({edit.site for e in examples for edit in edits_for(edits, e.id)})
    decode = decode_on_tree if runner.engine.on_tree else decode_plain
    stop_tokens = _stop_tokens(model)
    batch_size = _CPU_BATCH if model.device.type == "cpu" else _GPU_BATCH
    while waiting:
        batch = waiting[:batch_size]
        ended = set()
        try:
            for decoded in decode(runner, batch, stop_tokens, sampling):
                ended.add(decoded.index)
                ids = decoded.token_ids
                reply = Reply(encoder.decode(ids), tuple(ids), finished=ids[-1] in stop_tokens)
                yield _answered(batch[decoded.index], reply, n)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            if batch_size == 1:
                raise InputError(OUT_OF_MEMORY) from None
            batch_size //= 2
        waiting[: len(batch)] = [asked for index, asked in enumerate(batch) if index not in ended]


def _sampling(
    temperature: float | None, top_p: float | None, top_k: int | None, n: int
) -> Sampling | None:
    if temperature == 0 and n > 1:
        raise InputError(f"At temperature 0 all n={n} replies would be the same. Raise it.")
    if temperature == 0 or (temperature, top_p, top_k, n) == (None, None, None, 1):
        return None
    return Sampling(temperature or 1.0, top_k, top_p)


def _unanswered_prompts(
    encoder: Encoder, examples: Sequence[Example], edits: Edits
) -> list[OpenPrompt]:
    architecture = encoder.model.architecture
    for example in examples:
        with about(example.title):
            if example.turns[-1]["role"] == "assistant":
                raise InputError(
                    "It ends with the assistant's turn, so there is nothing to reply to. "
                    "To have the model continue that text, give it as prefill."
                )
            for edit in at_each_layer(architecture, edits_for(edits, example.id)):
                if edit.selection == "assistant":
                    raise InputError("In `generate`, edit the tokens 'response', not 'assistant'.")
                if acts_on_new_tokens(edit) and check_edit(architecture, edit) is not None:
                    raise InputError("An edit on new tokens takes one row, which serves for all.")
    unanswered = [replace(example, reply=None) for example in examples]
    prompts = list(open_prompts(encoder, unanswered, edits))
    for prompt in prompts:
        with about(prompt.example.title):
            encoder.check_length(len(prompt.request.prompt.ids) + 1)
    return prompts


def _room(model: Model, prompt: OpenPrompt, max_new_tokens: int) -> int:
    limit = model.architecture.max_tokens
    return min(max_new_tokens, limit - len(prompt.request.prompt.ids)) if limit else max_new_tokens


def _answered(asked: ReplyRequest, reply: Reply, n: int) -> Example:
    prompt = asked.prompt.request.prompt
    if n == 1:
        return replace(prompt.example, reply=reply)
    id = _sample_id(prompt.example, asked.sample, n)
    return replace(prompt.example, id=id, group=group_of(prompt), reply=reply)


def _sample_id(example: Example, sample: int, n: int) -> str:
    return example.id if n == 1 else f"{example.id}#{sample}"


def _stop_tokens(model: Model) -> set[int]:
    """Checkpoints name the end of a turn in different places, and some in none."""
    added = model.tokenizer.get_added_vocab()
    named = (
        model.loaded().generation_config.eos_token_id,
        model.architecture.eos_token_ids,
        model.tokenizer.eos_token_id,
        [added[token] for token in _TURN_ENDS if token in added],
    )
    return {int(id) for ids in named if ids is not None for id in np.atleast_1d(ids)}
