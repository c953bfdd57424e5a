"""Several processes give the values that one does."""

import os
import signal
import threading
from ipaddress import ip_address
from itertools import count

import psutil
import pytest

import interp
from experiments import cache as command
from tests.reference import INSTRUCTIONS, assert_same_cache, image_examples


def test_three_shards_in_any_order_make_one_cache(tiny, checkpoint, tmp_path, capsys):
    for part in (2, 0, 1):
        with pytest.raises(interp.CacheError):
            interp.open_cache(tmp_path)
        command.main(
            [
                "--model",
                checkpoint("qwen3_5"),
                "--n-mazes",
                "4",
                "--shard",
                f"{part}/3",
                "--out",
                tmp_path,
            ]
        )
    assert capsys.readouterr().out.count("is done") == 2
    whole = interp.capture(tiny("qwen3_5"), interp.mazes.examples(interp.mazes.graded(4)))
    assert_same_cache(interp.open_cache(tmp_path), whole)


def test_two_ray_workers_survive_a_kill_and_stay_on_loopback(checkpoint, tmp_path):
    model = interp.load_model(checkpoint("qwen3_5"), device="cpu")
    examples = image_examples() + [
        interp.Example(f"t{n}", f"{INSTRUCTIONS}{n * 7919} " * 3) for n in range(300)
    ]
    ended, killed, peers, programs = threading.Event(), [], set(), set()

    # Between fork and exec a child still holds our own connections, such as one to the hub.
    ours = {connection.laddr for connection in psutil.Process().net_connections()}

    def watch():
        for tick in count():
            if ended.wait(0.05):
                return
            for process in psutil.Process().children(recursive=True):
                try:
                    programs.add(" ".join(process.cmdline()[:3]))
                    connections = process.net_connections() if tick % 5 == 0 else []
                    own = (c for c in connections if c.laddr not in ours)
                    peers.update((c.raddr or c.laddr).ip for c in own)
                    working = "_Worker.fill" in " ".join(process.cmdline())
                    if working and not killed and any(tmp_path.glob("shards/rows-*")):
                        os.kill(process.pid, signal.SIGKILL)
                        killed.append(process.pid)
                except psutil.Error:
                    continue

    (watcher := threading.Thread(target=watch)).start()
    try:
        spread = interp.capture(model, examples, workers=2, out=tmp_path)
    finally:
        ended.set()
        watcher.join()
    assert killed and peers and not any("dashboard.py" in program for program in programs)
    assert all(ip_address(peer.removeprefix("::ffff:")).is_loopback for peer in peers), peers
    assert_same_cache(spread, interp.capture(model, examples))
