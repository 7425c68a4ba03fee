"""Each script runs from an empty folder, with just the siblings that its header names."""

import ast
import importlib
import os
import re
import shutil

import numpy as np
import pytest
import torch
from conftest import PRETRAINED, ROOT, TINY_PPO, quick_copy, results, run, run_here

ARGUMENTS = {
    "tracker.py": ["--steps", 30],
    "relations.py": ["--game", "ALE/Boxing-v5", "--pruned"],
    "ppo_scobot.py": [*TINY_PPO, "--total-timesteps", 128, "--detector", PRETRAINED / "Pong"],
    "play.py": ["--policy", PRETRAINED / "Boxing/agent.pt", "--episodes", 1],
    "space_moc.py": ["--sequences", 8, "--steps", 2],
    "kmeans_classifier.py": ["--detector", "my detector", "--num-frames", 30],
    "eval_detector.py": ["--detector", PRETRAINED / "Pong", "--num-frames", 30],
    "eclaire.py": ["--network", "network.pt", "--states", "states.npy"],
    "refine_rules.py": ["--policy", PRETRAINED / "Boxing/agent.pt", "--total-timesteps=1024", "--eval-episodes=0"],
    "nsrl_montezuma.py": ["--load", PRETRAINED / "MontezumaRevenge/agent.pt", "--episodes", 1],
    "nsrl_blocks.py": ["--load", PRETRAINED / "blocks/ON-chains.pt", "--start", "a,c,d/b,e"],
}


@pytest.mark.parametrize("script", sorted(path.name for path in ROOT.glob("*.py")))
def test_it_runs_alone(script, tmp_path):
    header = ast.get_docstring(ast.parse((ROOT / script).read_text("utf-8")))
    siblings = re.findall(r"\w+\.py", re.search(r"Needs .*", header)[0])
    assert set(siblings) <= {"tracker.py", "relations.py"}
    for name in script, *siblings:
        quick_copy(name, tmp_path)
    (tmp_path / "my detector").mkdir()
    shutil.copy(PRETRAINED / "Pong/detector.onnx", tmp_path / "my detector")
    torch.save(torch.nn.Sequential(torch.nn.Linear(2, 2)).state_dict(), tmp_path / "network.pt")
    np.save(tmp_path / "states.npy", np.random.default_rng(0).normal(size=(200, 2)))

    done = run(script, *ARGUMENTS[script], "--out", "my run", cwd=tmp_path, folder=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1].startswith("Next: ")
    assert {"args", "versions"} <= set(results(tmp_path / "my run"))


@pytest.mark.parametrize("module", ["tracker", "space_moc", "eclaire", "nsrl_blocks", "nsrl_montezuma"])
def test_each_copy_of_new_run_refuses_a_used_or_read_only_folder(module, tmp_path, monkeypatch):
    new_run = importlib.import_module(module).new_run
    monkeypatch.chdir(tmp_path)
    out = new_run(None, "Pong__1")
    assert out.is_dir() and re.fullmatch(r"runs/Pong__1__\d+", out.as_posix())
    for file in "rules.json", "results.json":
        (out / file).touch()
        with pytest.raises(ValueError, match=f"{file} exists; choose another --out"):
            new_run(out, "", "rules.json")
        (out / file).unlink()
    monkeypatch.setattr(os, "access", lambda *_: False)  # permissions do not stop root, who may run the tests
    with pytest.raises(ValueError, match="is read-only"):
        new_run(out, "")


def test_an_error_is_one_line_and_a_failure(tmp_path):
    done = run("play.py", "--game", "Pnog", cwd=tmp_path)
    assert done.returncode == 1 and re.fullmatch(r"error: .*nearest are Pong.*\n", done.stderr)


@pytest.mark.parametrize("fault", ["missing", "truncated", "foreign", "newer"])
@pytest.mark.parametrize(
    "script, flag, good",
    [
        ("ppo_scobot.py", "--resume", "Pong/agent.pt"),
        ("play.py", "--policy", "Pong/agent.pt"),
        ("eclaire.py", "--network", "Pong/agent.pt"),
        ("refine_rules.py", "--policy", "Pong/agent.pt"),
        ("nsrl_blocks.py", "--load", "blocks/ON-chains.pt"),
        ("nsrl_montezuma.py", "--load", "MontezumaRevenge/agent.pt"),
        ("nsrl_montezuma.py", "--resume", "MontezumaRevenge/agent.pt"),
    ],
)
def test_a_bad_checkpoint_is_named_and_left_alone(script, flag, good, fault, tmp_path):
    path = tmp_path / "agent.pt"
    if fault == "truncated":
        path.write_bytes((PRETRAINED / good).read_bytes()[:1000])
    elif fault == "foreign":
        shutil.copy(PRETRAINED / ("Pong/agent.pt" if "nsrl" in script else "blocks/ON-chains.pt"), path)
    elif fault == "newer":
        torch.save(torch.load(PRETRAINED / good) | {"format": 2}, path)
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    with pytest.raises(SystemExit) as failure:
        run_here(script, flag, *[path] * (flag != "--resume"), "--out", tmp_path)
    assert re.fullmatch(r"error: .*agent\.pt.*" + "format 2.*" * (fault == "newer"), failure.value.code)
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == before
