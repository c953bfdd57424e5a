"""What the commands share. It imports nothing heavy, so that --help is quick."""

import atexit
import gc
import logging
import os
import re
import shlex
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import tyro

from interp.defaults import SMALL_MODELS
from interp.errors import InputError, LoadError

Options = TypeVar("Options")
_ALLOCATIONS_BETWEEN_COLLECTIONS = 100_000


def run_command(
    name: str, kind: type[Options], run: Callable[[Options], None], argv: Sequence[str] | None
) -> None:
    """Parse the options and run. What the user can put right is a line or two, not a traceback."""
    if argv is None:
        _spare_garbage_collection()
    argv = _arguments(argv)
    config = (tyro.conf.FlagCreatePairsOff,)
    options = tyro.cli(kind, prog=f"python -m {name}", args=argv, config=config)
    from caches import CacheError
    from probes import ProbeError

    log = logging.getLogger("interp")
    handler = logging.StreamHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: log.warning("Warning: %s", message)
            run(options)
    except (InputError, CacheError, ProbeError, OSError) as error:
        hint = ""
        if isinstance(error, LoadError) and error.model in SMALL_MODELS:
            small = [*_without_model(argv), "--model", SMALL_MODELS[error.model]]
            hint = f"\nA small model runs on any laptop: {command_line(name, small)}"
        print(f"Error: {error}{hint}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        print(
            "Interrupted. The same command resumes a capture, scores or replies.", file=sys.stderr
        )
        raise SystemExit(130) from None
    finally:
        log.removeHandler(handler)


def _spare_garbage_collection() -> None:
    """Each full collection visits all of torch and transformers, and so does the one at exit."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def command_line(name: str, argv: Sequence[str] | None) -> str:
    """The command as it could be typed again."""
    return shlex.join(["python", "-m", name, *_arguments(argv)])


def words(values: Sequence[str] | None) -> list[str] | None:
    """Values given with spaces or with commas between them."""
    if values is None:
        return None
    return [word for value in values for word in value.split(",") if word]


def selection(tokens: str | None) -> str | list[int] | None:
    """Numbers with commas between them are positions."""
    if tokens and re.fullmatch(r"-?\d+(,-?\d+)*", tokens):
        return [int(number) for number in tokens.split(",")]
    return tokens


def _arguments(argv: Sequence[str] | None) -> list[str]:
    return sys.argv[1:] if argv is None else [os.fspath(word) for word in argv]


def _without_model(argv: Sequence[str]) -> list[str]:
    """Without --model NAME or --model=NAME."""
    pairs = zip(["", *argv], argv, strict=False)
    return [word for before, word in pairs if "--model" not in (before, word.partition("=")[0])]
