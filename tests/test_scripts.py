"""What every script promises: it runs alone, guards its folder, and shares its few helpers only by copying them."""

import ast
import json
import re
import shlex
import shutil
import tomllib
from functools import cache
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import FIXTURES, PRETRAINED, ROOT, TINY_PPO, results, run, run_here
from filelock import FileLock
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import relations
import rules

SCRIPTS = sorted(path.name for path in ROOT.glob("*.py"))
ARGUMENTS = {
    "eclaire.py": ["--network", "network.pt", "--states", "states.npy", "--activation", "relu"],
    "eval_detector.py": ["--detector", PRETRAINED / "Pong", "--num-frames", 30],
    "kmeans_classifier.py": ["--detector", "my detector", "--num-frames", 30],
    "nsrl_blocks.py": ["--load", PRETRAINED / "blocks/ON-attention.pt", "--start", "a,c,d/b,e"],
    "nsrl_montezuma.py": ["--load", PRETRAINED / "MontezumaRevenge/agent.pt", "--episodes", 1],
    "play.py": ["--policy", FIXTURES / "rules/refined_boxing.json", "--episodes", 1],
    "ppo_scobot.py": [*TINY_PPO, "--total-timesteps", 128, "--detector", PRETRAINED / "Pong"],
    "refine_rules.py": ["--game", "Asterix", "--total-timesteps", 2000, "--eval-episodes", 0, "--workers", 1],
    "relations.py": ["--game", "ALE/Boxing-v5", "--pruned"],
    "rules.py": ["--policy", FIXTURES / "rules/by_hand.json"],
    "space_moc.py": ["--sequences", 8, "--steps", 2],
    "tracker.py": ["--steps", 30],
}


@cache
def tree(script):
    return ast.parse((ROOT / script).read_text("utf-8"))


def siblings(script):
    sentence = re.search(r"Needs\s(.*?)\.(\s|$)", ast.get_docstring(tree(script)), re.DOTALL)[1]
    return re.findall(r"\w+\.py", sentence)


@pytest.fixture
def inputs(tmp_path):
    """A folder with the files that ARGUMENTS names."""
    (tmp_path / "my detector").mkdir()
    shutil.copy(PRETRAINED / "Pong/detector.onnx", tmp_path / "my detector")
    torch.manual_seed(0)
    torch.save(torch.nn.Sequential(torch.nn.Linear(2, 2)).state_dict(), tmp_path / "network.pt")
    np.save(tmp_path / "states.npy", np.random.default_rng(0).normal(size=(200, 2)))
    return tmp_path


# ---- Standing alone ----


@pytest.mark.parametrize("script", SCRIPTS)
def test_it_runs_alone(script, inputs):
    assert set(siblings(script)) <= {"tracker.py", "relations.py", "rules.py"}
    for name in script, *siblings(script):
        shutil.copy(ROOT / name, inputs)
    out = "my rules.txt" if script == "rules.py" else "my run"
    done = run(script, *ARGUMENTS[script], "--out", out, cwd=inputs, folder=inputs)
    assert done.returncode == 0, done.stderr

    last = done.stdout.splitlines()[-1]
    assert last.startswith("Next: ")
    assert not re.search(r"""(?<!['"])my (run|rules|detector)""", last), "a path with a space needs quotes"
    if script != "rules.py":
        assert {"args", "versions"} <= set(results(inputs / out))


def test_the_package_has_every_script_and_the_same_requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert [f"{module}.py" for module in project["tool"]["setuptools"]["py-modules"]] == SCRIPTS

    lines = (ROOT / "requirements.txt").read_text().splitlines()
    pinned_torch, *required = (Requirement(line.partition("#")[0]) for line in lines)
    torch_range, *declared = map(Requirement, project["project"]["dependencies"])
    assert declared == required
    (pin,) = pinned_torch.specifier
    assert pin.operator == "==" and pin.version in torch_range.specifier
    assert "2.10.0" in torch_range.specifier and "2.9.1" not in torch_range.specifier


def test_uv_installs_all_that_ocatari_needs():
    def named(lines):
        required = map(Requirement, lines)
        return {canonicalize_name(needed.name): needed.specifier for needed in required if not needed.marker}

    uv = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["uv"]
    (declared,) = uv["dependency-metadata"]
    expected = named(metadata.requires("ocatari"))
    expected["opencv-python-headless"] = expected.pop("opencv-python")
    assert declared["version"] == metadata.version("ocatari")
    assert named(declared["requires-dist"]) == expected


# ---- The copies ----


def definition(script, name):
    """The source of a top-level function or constant, without its comments and layout."""
    for node in tree(script).body:
        if isinstance(node, ast.FunctionDef) and node.name == name:
            return ast.unparse(node)
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return ast.unparse(node)


def test_the_copies_are_equal():
    for name in "claim_folder", "write_file", "save_results", "quote", "choose", "relative_path", "ALE_NAMES":
        copies = {script: definition(script, name) for script in SCRIPTS}
        first, *others = (script for script in SCRIPTS if copies[script])
        assert others, name
        for script in others:
            assert copies[script] == copies[first], f"{name} in {script} and {first}"


def test_a_folder_is_claimed_by_one_run_at_a_time(tmp_path):
    out = tmp_path / "runs/first"
    with relations.claim_folder(out, "agent.pt"):
        with pytest.raises(ValueError, match="another run is writing"), relations.claim_folder(out):
            pass
        (out / "agent.pt").touch()
    with pytest.raises(ValueError, match="agent.pt exists"), relations.claim_folder(out, "results.json", "agent.pt"):
        pass
    with relations.claim_folder(out, "results.json"):  # neither refusal has left it locked
        pass


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError

    relations.write_file(tmp_path / "file", b"older")
    relations.write_file(tmp_path / "file", b"old")
    monkeypatch.setattr(Path, "replace", fail)
    with pytest.raises(OSError):
        relations.write_file(tmp_path / "file", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_results_hold_the_arguments_versions_and_figures(tmp_path):
    relations.save_results(tmp_path, relations.Args(focus=Path("mine.toml")), returns=[1.5])
    saved = json.loads((tmp_path / "results.json").read_bytes())
    assert saved["args"]["focus"] == "mine.toml" and saved["returns"] == [1.5]
    assert saved["versions"]["numpy"] == np.__version__


def test_paths_are_quoted_for_the_platforms_shell(monkeypatch):
    monkeypatch.setattr(rules, "sys", SimpleNamespace(platform="linux"))
    assert shlex.split(rules.quote(Path("Jo's $HOME"))) == ["Jo's $HOME"]
    monkeypatch.setattr(rules, "sys", SimpleNamespace(platform="win32"))
    assert rules.quote(Path("my run")) == '"my run"'
    for script in SCRIPTS:  # and no script has another way, whose single quotes cmd.exe would reject
        source = ast.unparse(tree(script)).replace(definition("rules.py", "quote"), "")
        assert not re.search(r"shlex\.(quote|join)|from shlex", source), script


def test_names_are_chosen_in_any_case_or_the_nearest_are_offered():
    assert rules.choose("bALL", ["Player", "Ball"], "object") == "Ball"
    with pytest.raises(ValueError, match="^unknown object 'Bal'; the nearest are Ball, Player$"):
        rules.choose("Bal", ["Player", "Ball"], "object")


def test_a_relative_path_starts_where_a_linked_folder_really_is(tmp_path):
    (tmp_path / "scratch/me").mkdir(parents=True)
    (tmp_path / "runs").symlink_to(tmp_path / "scratch/me")
    assert rules.relative_path(tmp_path / "eyes", tmp_path / "runs/first") == "../../../eyes"


# ---- Losing nothing ----


@pytest.mark.parametrize("script", [script for script in SCRIPTS if script != "rules.py"])  # which writes no folder
def test_a_second_run_is_refused(script, inputs, monkeypatch):
    monkeypatch.chdir(inputs)
    out = inputs / "run"
    out.mkdir()
    with FileLock(out / ".lock"), pytest.raises(SystemExit, match="^error: another run is writing"):
        run_here(script, *ARGUMENTS[script], "--out", out)
    assert {path.name for path in out.iterdir()} <= {".lock"}


@pytest.mark.parametrize("fault", ["missing", "truncated", "foreign", "gif", "newer"])
@pytest.mark.parametrize(
    "script, flag, good",
    [
        ("ppo_scobot.py", "--resume", "Pong/agent.pt"),
        ("play.py", "--policy", "Pong/agent.pt"),
        ("eclaire.py", "--network", "Pong/agent.pt"),
        ("refine_rules.py", "--policy", "Pong/agent.pt"),
        ("nsrl_blocks.py", "--load", "blocks/ON-attention.pt"),
        ("nsrl_blocks.py", "--resume", "blocks/ON-attention.pt"),
        ("nsrl_montezuma.py", "--load", "MontezumaRevenge/agent.pt"),
        ("nsrl_montezuma.py", "--resume", "MontezumaRevenge/agent.pt"),
    ],
)
def test_a_bad_checkpoint_is_named_and_left_alone(script, flag, good, fault, tmp_path):
    path = tmp_path / "agent.pt"
    if fault == "truncated":
        path.write_bytes((PRETRAINED / good).read_bytes()[:1000])
    elif fault == "foreign":
        shutil.copy(PRETRAINED / ("Pong/agent.pt" if "nsrl" in script else "blocks/ON-attention.pt"), path)
    elif fault == "gif":
        path.write_bytes(b"GIF89a" + bytes(100))
    elif fault == "newer":
        torch.save(torch.load(PRETRAINED / good) | {"format": 99}, path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    flags = [flag] if flag == "--resume" else [flag, path]
    with pytest.raises(SystemExit) as failure:
        run_here(script, *flags, "--out", tmp_path)
    cause = {"gif": "not a.*", "newer": "format 99.*"}.get(fault, "")
    assert re.fullmatch(r"error: .*agent\.pt.*" + cause, failure.value.code)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
