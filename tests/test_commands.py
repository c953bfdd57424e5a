"""The commands as a stranger meets them: from a wheel, and with bad input."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import interp
from analyses import probe, similarity
from experiments import cache

ROOT = Path(__file__).parents[1]


def test_the_wheel_runs_beside_a_users_own_folders(checkpoint, tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT], check=True
    )
    subprocess.run(
        [*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl")], check=True
    )
    for folder in ("experiments", "caches"):
        (work / folder).mkdir(parents=True)
    (work / "experiments/mine.py").write_text(
        "import caches, interp; print(caches.__file__, interp.__file__)"
    )

    def run(*argv):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output(
            [sys.executable, "-m", *argv], cwd=work, env=environment, text=True
        )

    assert all(path.startswith(str(site)) for path in run("experiments.mine").split())
    run("experiments.cache", "--model", checkpoint("qwen3_5"), "--n-mazes", "3")
    assert "separation" in run("analyses.similarity", "--no-controls")
    assert "runs/report.html" in run("analyses.report")


def test_help_imports_nothing_heavy():
    names = [
        f"{path.parent.name}.{path.stem}"
        for folder in ("experiments", "analyses")
        for path in ROOT.glob(f"{folder}/[a-z]*.py")
    ]
    script = (
        f"import sys, {', '.join(names)}; print({{'torch', 'pandas', 'numpy'}} & set(sys.modules))"
    )
    assert (
        len(names) == 9
        and subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
    )


def failure(command, argv, capsys):
    with pytest.raises(SystemExit) as stopped:
        command.main(argv)
    assert stopped.value.code == 1
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("inputs", "small"), [("mazes", "SmolVLM-256M"), ("actions", "SmolLM2-135M")]
)
def test_an_unreachable_default_model_gives_the_command_for_a_small_one(
    inputs, small, capsys, monkeypatch, tmp_path
):
    def unreachable(*_, **__):
        raise OSError("no connection\nand a long story")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("interp.models.loading.cached_file", unreachable)
    first, second = failure(cache, ["--inputs", inputs], capsys).splitlines()
    assert "Cannot load the model Qwen/" in first and not any(tmp_path.iterdir())
    assert second.endswith(
        f"python -m experiments.cache --inputs {inputs} --model HuggingFaceTB/{small}-Instruct"
    )


def test_bad_input_gets_one_line(checkpoint, maze_cache, tmp_path, capsys):
    text, sees = (["--model", checkpoint(name)] for name in ("qwen2", "qwen3_5"))
    out = tmp_path / "r"
    for command, argv, message in [
        (cache, [*text, "--out", out], "reads only text"),
        (cache, [*sees, "--layers", "99", "--out", out], "no layer 99"),
        (cache, [*sees, "--processor-options", '{"sise": 1}', "--out", out], "no option 'sise'"),
        (cache, [*sees, "--device", "gpu", "--out", out], "no device 'gpu'"),
        (cache, ["--model", tmp_path / "none", "--out", out], "not a folder with a config.json"),
        (similarity, [tmp_path], "not a cache"),
        (probe, [maze_cache.folder, "--target", "colour"], "no label 'colour'"),
    ]:
        (line,) = failure(command, argv, capsys).splitlines()
        assert message in line and not out.exists()


def test_inspect_shows_the_layout_without_a_cache(checkpoint, tmp_path, capsys):
    cache.main(["--model", checkpoint("qwen3_5"), "--inspect", "--out", tmp_path])
    printed = capsys.readouterr().out
    assert (
        "3 linear_attention, 1 full_attention" in printed
        and "17x17 tokens over (0, 0, 552, 552)" in printed
    )
    assert {path.name for path in tmp_path.iterdir()} == {"token-grid.png", "token-grid.pdf"}


def test_a_checkpoint_that_lacks_weights_or_is_an_encoder_decoder_is_refused(checkpoint, tmp_path):
    model = interp.load_model(checkpoint("qwen2"))
    model.tokenizer.save_pretrained(tmp_path)
    model.module.model.layers[1].mlp.up_proj = None
    model.module.save_pretrained(tmp_path)
    with pytest.raises(interp.InputError, match=r"no weights for .*up_proj"):
        interp.load_model(tmp_path)
    transformers.T5Config().save_pretrained(tmp_path)
    with pytest.raises(interp.InputError, match="type t5 are not traced"):
        interp.load_model(tmp_path)
