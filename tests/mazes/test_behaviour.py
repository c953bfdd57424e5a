"""The behaviour command, with and without a model."""

import json

import pytest

import interp
from experiments import behaviour
from interp import mazes
from interp.inference import generation
from interp.mazes.behaviour import run_behaviour
from interp.mazes.behaviour.questions import EXPERIMENTS
from interp.mazes.behaviour.tables import PUBLISHED


@pytest.fixture(autouse=True)
def no_figure_files(monkeypatch):
    monkeypatch.setattr("interp.figures.save", lambda *_: None)


def test_the_dry_run_is_right_everywhere(tmp_path):
    result = run_behaviour(out=tmp_path)
    assert result.marks["correct"].all() and len(result.marks) == 48 + 24 + 96 + 10 + 72 + 48 + 48
    assert {name: table["condition"].tolist() for name, table in result.tables.items()} == {
        name: list(counts) for name, counts in PUBLISHED.items()
    }
    assert len(interp.read_examples(tmp_path / "questions.jsonl")) == result.marks["id"].nunique()


def test_all_experiments_run_on_qwen35_resume_and_can_be_scored_again(
    checkpoint, tmp_path, capsys, monkeypatch
):
    model = tmp_path / "Qwen3.5-4B"
    model.symlink_to(checkpoint("qwen3_5"))
    argv = ["--model", model, "--max-new-tokens", "3", "--out", tmp_path]
    behaviour.main(argv)
    printed = capsys.readouterr().out
    log = tmp_path / "replies.jsonl"
    assert "67/96" in printed and "spoken-and-probed" in printed
    whole = log.read_text().splitlines()
    scores = (tmp_path / "scores.jsonl").read_text()
    log.write_text("\n".join(whole[:-2]) + "\n" + whole[-2][:20])
    asked = []
    real_replies = generation.replies

    def recorded_replies(model, examples, **options):
        asked.extend(examples)
        return real_replies(model, examples, **options)

    monkeypatch.setattr(generation, "replies", recorded_replies)
    behaviour.main(argv)
    assert len(asked) == 2 and sorted(log.read_text().splitlines()) == sorted(whole)
    behaviour.main(["--replies", log, "--out", tmp_path / "again"])
    assert (tmp_path / "again/scores.jsonl").read_text() == scores
    with pytest.raises(SystemExit):
        behaviour.main([*argv, "--thinking"])
    assert "thinking (was False, now True)" in capsys.readouterr().err


def test_replies_made_elsewhere_are_scored_whole_or_refused(tmp_path):
    questions = list(EXPERIMENTS["size"](mazes.fixed_set()))
    path = tmp_path / "replies.csv"
    path.write_text("ID;Reply\n" + "".join(f"{q.id};13 by 13\n" for q in questions))
    table = run_behaviour(replies=path, out=tmp_path).tables["size"]
    assert table["total"].tolist() == ["1/5", "1/5", "2/10"]
    path.write_text("id,reply\nsize-axes-7,7x7\n")
    with pytest.raises(interp.InputError, match="no reply to 'size-axes-9'"):
        run_behaviour(replies=path, out=tmp_path)


def test_a_prompt_file_replaces_a_built_in_prompt(tmp_path):
    path = tmp_path / "lookup.txt"
    path.write_text("For $5, name $cells\n")
    run_behaviour(experiment="lookup", prompts=[path], out=tmp_path)
    first = json.loads((tmp_path / "questions.jsonl").read_text().split("\n")[0])
    assert first["prompt"].startswith("For $5, name (")
    path.write_text("Name them.")
    with pytest.raises(interp.InputError, match=r"\$cells"):
        run_behaviour(prompts=[path], out=tmp_path)


def test_the_questions_can_be_about_a_users_own_mazes(tmp_path):
    own = mazes.graded(2, size=9, move_start=True)
    (tmp_path / "own.txt").write_text("\n\n".join(maze.to_text() for maze in own))
    behaviour.main(["--mazes", tmp_path / "own.txt", "--dry-run", "--out", tmp_path])
    marks = [json.loads(line) for line in (tmp_path / "scores.jsonl").read_text().splitlines()]
    solved = [mark for mark in marks if mark["id"].startswith("solve")]
    assert len(solved) == 8 and all("own-" in mark["id"] for mark in solved)
    assert all(mark["correct"] for line in marks for mark in line["marks"])
