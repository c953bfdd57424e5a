"""Both protocols, end to end on a tiny model."""

import json
from itertools import combinations

import pytest

import interp
from experiments import early_exit
from interp.encoding.encoder import Encoder
from interp.mazes import actions, navigator
from interp.mazes import replay as recounting
from interp.mazes.exit_study import run_study

STEPS = {"UP": (-1, 0), "RIGHT": (0, 1), "DOWN": (1, 0), "LEFT": (0, -1)}


def replay(folder):
    """Walk every recorded episode without the project's own maze code."""
    result = json.loads((folder / "result.json").read_text())
    for name, episodes in json.loads((folder / "episodes.json").read_text()).items():
        for episode in episodes:
            cell = episode["start"]
            for action, recorded in zip(episode["actions"], episode["cells"][1:], strict=True):
                assert cell != episode["goal"]
                down, right = STEPS[action]
                target = [cell[0] + down, cell[1] + right]
                if target not in episode["walls"] and 0 <= min(target) <= max(target) < 4:
                    cell = target
                assert cell == recorded
            assert cell == episode["goal"] or len(episode["actions"]) == 20
        counts = (result["policies"] | result["baselines"])[name]
        assert counts["goals"] == sum(e["cells"][-1] == e["goal"] for e in episodes)
        assert counts["actions"] == sum(len(e["actions"]) for e in episodes)
    return result


def check_that_tampering_is_caught(folder, result):
    states, episodes = (
        json.loads((folder / f"{n}.json").read_text()) for n in ("states", "episodes")
    )
    counts = result["policies"] | result["baselines"]
    details = result["details"]
    assert recounting.replay(states, episodes, counts, details) > 128 * len(counts)
    counts["chance"] = {**counts["chance"], "optimal": counts["chance"]["optimal"] + 1}
    with pytest.raises(RuntimeError, match="A replay of 'chance' counts"):
        recounting.replay(states, episodes, counts, details)


def test_the_study_runs_replays_and_is_never_overwritten_silently(checkpoint, tmp_path, capsys):
    argv = ["--model", checkpoint("qwen2"), "--out", tmp_path]
    early_exit.main(argv)
    result = replay(tmp_path)
    assert list(result["policies"]) == ["full", "early", "bfs"]
    assert result["layers"] == [1, 2, 3, "final"]
    bfs = result["policies"]["bfs"]
    assert bfs == {**bfs, "states": 128, "optimal": 128, "legal": 128, "episodes": 10, "goals": 10}
    assert result["live_equals_cached"]["full"] == 128
    assert result["fixed_depth"]["final"] == result["policies"]["full"]["optimal"]
    assert set(result["baselines"]) >= {"chance", "linear on the raw grid", "random weights"}
    check_that_tampering_is_caught(tmp_path, result)
    with pytest.raises(SystemExit):
        early_exit.main(argv)
    assert "finished result" in capsys.readouterr().err
    early_exit.main([*argv, "--overwrite", "--seed", "1"])
    assert replay(tmp_path / "earlier/early-exit") == result != replay(tmp_path)


def test_a_candidate_exits_live_where_the_cache_says_and_is_not_deployed_if_rejected(
    tiny, tmp_path, monkeypatch
):
    from interp.mazes import exit_study
    from probes import Gate

    def halfway(readouts, _):
        confidences = readouts.probabilities[0].amax(1).unique()
        return Gate(float(confidences[len(confidences) // 2 :][:2].mean()))

    monkeypatch.setattr(exit_study, "choose_gate", halfway)
    result = run_study(tiny("qwen2"), out=tmp_path).result
    exits = result["early"]["states"]["exits"]
    assert 20 < exits["1"] < 108 and result["live_equals_cached"] == {"full": 128, "early": 128}
    n_blocks = sum(int(layer) * count for layer, count in exits.items())
    assert result["early"]["states"]["skipped"] == pytest.approx(1 - n_blocks / (4 * 128))
    assert result["deployed"] == "full" and interp.EarlyExit.load(tmp_path / "gate").gate == Gate()


def test_the_protocol_is_written_before_the_model_runs(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("interp.mazes.exit_study.capture", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_study(tiny("qwen2"), out=tmp_path)
    assert len(json.loads((tmp_path / "protocol.json").read_text())["layouts"]) == 90


def test_the_navigator_runs_beside_its_baselines(tiny, tmp_path):
    n_states = {"train": 3, "tune": 2, "calibration": 2, "test": 1}
    navigator.run_navigator(tiny("qwen2"), out=tmp_path, n_states=n_states)
    result = replay(tmp_path)
    assert len(result["baselines"]) == 4 and result["policies"]["bfs"]["goals"] == 100
    assert result["certificate"]["n_groups"] == 150


def test_the_navigators_split_is_by_layout_and_holds_the_given_episodes():
    given = actions.states_of(actions.study_layouts(), "episodes")
    layouts = navigator.navigator_layouts(given)
    walls = {
        name: {s.walls for s in actions.states_of(layouts, name)} for name in navigator.N_LAYOUTS
    }
    assert [*map(len, walls.values())] == [188, 50, 150, 100]
    assert not any(a & b for a, b in combinations(walls.values(), 2))
    episodes = actions.states_of(layouts, "episodes")
    assert episodes[:10] == given and {e.walls for e in episodes} == walls["test"]


def test_each_read_cell_is_one_token_of_the_real_tokenizer(smollm):
    state = interp.mazes.Maze.from_text("S#..\n..#.\n.#E.\n....")
    encoder = Encoder(smollm)
    prompt = encoder.encode(navigator.cell_example(state))
    tokens = [
        encoder.decode(prompt.ids[p]) if len(p) else None for p in encoder.span(prompt, "cells")
    ]
    assert tokens[:6] == [None] * 6
    assert tokens[6:] == [" A", " #", " .", None, " .", " .", " .", " #", " #", " G", " .", " ."]


def test_layout_files_are_read_and_checked(tmp_path):
    layouts = actions.study_layouts(3)
    path = tmp_path / "layouts.json"
    fields = [
        {
            "split": layout.split,
            "walls": sorted(layout.states[0].walls),
            "goal": layout.states[0].goal,
            "starts": [state.start for state in layout.states],
        }
        for layout in layouts
    ]
    path.write_text(json.dumps({"size": 4, "layouts": fields}))
    assert actions.read_layouts(path) == layouts
    path.write_text(json.dumps({"size": 4, "layouts": [*fields, {**fields[0], "split": "test"}]}))
    with pytest.raises(interp.InputError, match="repeats the layout"):
        actions.read_layouts(path)
