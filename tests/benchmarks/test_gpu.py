"""`make gpu` on the CPU at cut size, so that it works the first time that a GPU is at hand."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import torch

import ckptwrap
from benchmarks import peers
from benchmarks.gpu import dry_run, long_context, races, workloads

ROOT = Path(__file__).parents[2]


def make_gpu(output, flags):
    command = ["make", "gpu", "BIN=missing", f"PYTHON={sys.executable}", f"GPU_FLAGS={flags} --output {output}"]
    return subprocess.run(command, cwd=ROOT, env={**os.environ, "OMP_NUM_THREADS": "1"}, capture_output=True, text=True)


def test_every_workload_races_every_peer(tmp_path):
    flags = "--device cpu --cut --rounds 1 --minutes 120"  # so that a busy machine skips no race
    run = make_gpu(tmp_path, f"{flags} --parts races tests --tests tests/engine/test_keep.py")
    assert run.returncode == 0, run.stdout + run.stderr
    rows = json.loads((tmp_path / "races.json").read_text())["rows"]
    assert all(row["peak_bytes"] > 0 and row["seconds"] > 0 for row in rows)
    peaks = {(row["workload"], row["race"], row["rival"]): row["peak_bytes"] for row in rows}
    for name in workloads.WORKLOADS:
        assert (name, races.OFFLOAD, "offload") in peaks
        assert (name, dry_run.RACE, "ckptwrap") in peaks
        for peer in peers.PEERS.keys() - {"unwrapped"}:
            assert peaks[name, peer, "fit"] <= peaks[name, peer, "torch"]
    lengths = [int(row["note"].split()[0].replace(",", "")) for row in rows if row["race"] == long_context.RACE]
    assert lengths[1] > lengths[0] > 0
    assert (tmp_path / "races.md").read_text().count("\n| `") == len(rows)
    assert "needs a GPU" in (tmp_path / "tests.xml").read_text() or torch.cuda.is_available()


def smollm2_rows(deadline=math.inf):
    original = workloads.build("smollm2", workloads.CUT, "cpu")
    return [row for rows in races.Races("smollm2", original, "cpu", 1).rows(deadline) for row in rows]


def test_races_that_would_pass_the_limit_are_listed_as_not_run():
    first, *others = smollm2_rows(deadline=0)
    assert first.seconds > 0
    assert [(row.race, row.note, row.has_failed) for row in others] == [
        (race, races.OUT_OF_TIME, True) for race in races.RACES
    ]


def test_races_go_on_after_a_peer_runs_out_of_memory_and_after_a_fault_of_ours(monkeypatch):
    def too_large(blocks):
        raise torch.OutOfMemoryError

    monkeypatch.setitem(peers.PEERS, "unwrapped", too_large)
    monkeypatch.setitem(peers.PEERS, "selective", too_large)
    monkeypatch.setattr(ckptwrap, "fit", lambda *_, **__: 1 / 0)
    rows = {(row.race, row.rival): row for row in smollm2_rows()}
    assert rows["unwrapped", "unwrapped"].note == rows["selective", "torch"].note == races.OUT_OF_MEMORY
    assert rows[peers.HALF, "torch"].note == races.EXTRAPOLATED
    assert {rival for (_, rival), row in rows.items() if row.has_failed} == {"fit"}
    assert rows["all blocks", "wrapper"].over_peer > 0
