"""Log-probabilities of answers and of tokens, and a steering sweep."""

import copy
import importlib.util
from functools import partial

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import interp
from benchmarks import peers
from benchmarks.timing import Result, timed
from benchmarks.workloads import shared, unrelated

_PEOPLE = ["A baker", "The old ferryman", "My neighbour", "A tired student", "The night porter"]
_THINGS = ["loaves", "tickets", "red apples", "notebooks", "small brass keys", "letters"]
_BATCH = 16


def _question(rng, letters):
    """Its text, and four answers of which the first is right."""
    thing = rng.choice(_THINGS)
    had, gave = rng.integers(20, 99), rng.integers(2, 19)
    aside = " Nobody else comes by that day." * rng.integers(2)
    text = (
        f"Question: {rng.choice(_PEOPLE)} has {had} {thing} and gives {gave} of them to a friend."
    )
    text += f"{aside} How many are left?\n"
    answers = [f"{had - gave + offset} {thing}" for offset in (0, 1, -1, 10)]
    if letters:
        text += "".join(f"{a}. {b}\n" for a, b in zip("ABCD", answers, strict=True))
    return f"{text}Answer:", list("ABCD") if letters else answers


@torch.no_grad()
def _branch_logprobs(module, runs, past=None):
    """For (context, answer) token ids: left-padded, so that only the last few logits are made.

    Answers that share all but their last token share a row. `past` is a prefix's KV cache.
    """
    rows = sorted({(*context, *answer[:-1]) for context, answer in runs}, key=len)
    n_kept = max(len(answer) for _, answer in runs)
    n_past = past.get_seq_length() if past else 0
    by_row = {row: [] for row in rows}
    for index, (context, answer) in enumerate(runs):
        by_row[*context, *answer[:-1]].append(index)
    scores = np.empty(len(runs))
    for start in range(0, len(rows), _BATCH):
        batch = rows[start : start + _BATCH]
        ids = [torch.tensor(row, device=module.device) for row in batch]
        pad = partial(pad_sequence, batch_first=True, padding_side="left")
        mask = torch.nn.functional.pad(pad([torch.ones_like(x) for x in ids]), (n_past, 0), value=1)
        cache = copy.deepcopy(past)
        if cache:
            cache.batch_repeat_interleave(len(batch))
        logprobs = module(
            pad(ids),
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0)[:, n_past:],
            past_key_values=cache,
            use_cache=cache is not None,
            logits_to_keep=n_kept,
        ).logits.log_softmax(-1)
        for row, values in zip(batch, logprobs, strict=True):
            for index in by_row[row]:
                answer = runs[index][1]
                scores[index] = values[-len(answer) :][range(len(answer)), answer].sum()
    return scores


def five_shot(model, options, *, letters=False):
    """Our answers are given with no space, as users give them, so we score both spellings."""
    rng = np.random.default_rng(0)
    shots = (_question(rng, letters) for _ in range(5))
    prefix = "".join(f"{text} {answers[0]}\n\n" for text, answers in shots)
    questions = [_question(rng, letters) for _ in range(round(48 * options.scale))]
    rows = [{"prompt": prefix + text, "chat": False, "own": own} for text, own in questions]
    pairs = [(row["prompt"], f" {answer}") for row in rows for answer in row["own"]]
    module = peers.own_copy(model, "hooks")
    encode = model.tokenizer.encode

    def batched():
        return _branch_logprobs(module, [(encode(text), encode(a)) for text, a in pairs])

    @torch.no_grad()
    def by_hand():
        common = encode(prefix.rstrip())
        past = module.base_model(torch.tensor([common], device=module.device)).past_key_values
        runs = [(encode(text)[len(common) :], encode(answer)) for text, answer in pairs]
        return _branch_logprobs(module, runs, past)

    def harness():
        from lm_eval.api.instance import Instance

        requests = [Instance("loglikelihood", {}, pair, n) for n, pair in enumerate(pairs)]
        return [logprob for logprob, _ in wrapped.loglikelihood(requests, disable_tqdm=True)]

    others = {"transformers": batched}
    if importlib.util.find_spec("lm_eval"):
        from lm_eval.models.huggingface import HFLM

        wrapped = HFLM(module, tokenizer=copy.deepcopy(model.tokenizer), batch_size=_BATCH)
        others["lm-evaluation-harness"] = harness
    interp.answer_logprobs(model, ["Hi"], ["a"])
    ours, table = timed(lambda: interp.answer_logprobs(model, rows, "own", progress=False))
    results = {name: timed(run) for name, run in {**others, "by hand": by_hand}.items()}
    gap = max(np.abs(table["logprob"] - scores).max() for _, scores in results.values())
    libraries = {name: results[name][0] for name in others}
    return Result(ours, libraries, [f"largest difference {gap:.0e}"], results["by hand"][0])


def token_scores(model, options):
    examples = unrelated(round(24 * options.scale)).examples
    module = peers.own_copy(model, "hooks")

    @torch.no_grad()
    def batched():
        rows = sorted(model.tokenizer(peers.texts_of(model, examples))["input_ids"], key=len)
        total = entropy = 0.0
        for start in range(0, len(rows), 4):
            batch = [torch.tensor(row, device=module.device) for row in rows[start : start + 4]]
            logits = module(pad_sequence(batch, batch_first=True), use_cache=False).logits
            for ids, own in zip(batch, logits, strict=True):
                logprobs = own[: len(ids) - 1].log_softmax(-1)
                total += float(logprobs.gather(1, ids[1:, None]).sum())
                entropy -= float((logprobs.exp() * logprobs).sum())
        return total, entropy

    interp.token_logprobs(model, ["Hi"])
    ours, table = timed(lambda: interp.token_logprobs(model, examples, progress=False))
    theirs, sums = timed(batched)
    assert np.allclose(table[["logprob", "entropy"]].sum(), sums, rtol=1e-4)
    return Result(ours, {"transformers": theirs}, [f"{len(table):,} tokens"])


def steering(model, options):
    """Each token is steered. Neither side runs random directions, which are only more vectors."""
    examples = shared(round(16 * options.scale)).examples
    generator = torch.Generator().manual_seed(0)
    layers = [round(share * model.n_layers) for share in (1 / 6, 2 / 6, 3 / 6, 4 / 6, 5 / 6)]
    vectors = {layer: torch.randn(model.d_model, generator=generator) for layer in layers}
    scales = [-2, -1, 0.5, 1, 2]
    answers = [model.tokenizer.encode(word)[0] for word in ("UP", "DOWN")]
    module = peers.own_copy(model, "hooks")

    @torch.no_grad()
    def hooks():
        texts = peers.texts_of(model, examples)
        batches = [
            model.tokenizer(
                texts[start : start + _BATCH],
                padding=True,
                padding_side="left",
                return_tensors="pt",
            ).to(module.device)
            for start in range(0, len(texts), _BATCH)
        ]

        def run():
            logits = [module(**x, use_cache=False, logits_to_keep=1).logits[:, 0] for x in batches]
            return torch.cat(logits).log_softmax(-1)

        before = run()
        lines = []
        for layer, vector in vectors.items():
            for scale in scales:
                step = scale * vector.to(module.device)
                block = module.model.layers[layer]
                with block.register_forward_pre_hook(lambda _, x, v=step: (x[0] + v, *x[1:])):
                    after = run()
                kl = (before.exp() * (before - after)).sum(1).mean()
                lines.append([float(after[:, answers].softmax(1)[:, 0].mean()), float(kl)])
        return lines

    sweep = partial(interp.steering_sweep, answers=answers, n_random=0, progress=False)
    sweep(model, ["Hi"], vectors)
    ours, result = timed(lambda: sweep(model, examples, vectors, scales=scales))
    theirs, expected = timed(hooks)
    gap = np.abs(
        result.table.query("scale != 0")[["probability", "kl"]].to_numpy() - expected
    ).max()
    return Result(
        ours, {"hooks": theirs}, [f"{len(examples)} prompts; largest difference {gap:.0e}"]
    )
