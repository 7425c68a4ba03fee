import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

os.environ["OMP_NUM_THREADS"] = "1"  # the tests run side by side, one to a core
ROOT = Path(__file__).parent.parent
PRETRAINED = ROOT / "pretrained"
TINY_PPO = ["--pruned", "--num-envs=2", "--num-steps=64", "--minibatch-size=64", "--eval-episodes=0", "--num-states=0"]


def quick_copy(script, folder):
    """Copy a script, with smaller values of the constants that no flag sets."""
    source = (ROOT / script).read_bytes().replace(b"SAVE_SECONDS = 10", b"SAVE_SECONDS = 0.1")
    (folder / script).write_bytes(source.replace(b"NUM_ENVS, NUM_STEPS = 64, 64", b"NUM_ENVS, NUM_STEPS = 4, 64"))
    return folder / script


def command(script, *args, folder=ROOT):
    return [sys.executable, str(folder / script), *map(str, args)]


def run(script, *args, cwd, folder=ROOT):
    """Run a script as a user would."""
    environment = os.environ | {"PYTHONPATH": ""}
    return subprocess.run(
        command(script, *args, folder=folder), cwd=cwd, env=environment, capture_output=True, text=True, timeout=240
    )


def run_here(script, *args):
    """Run a script's command line in this process, which saves importing torch again."""
    with mock.patch.object(sys, "argv", [str(script), *map(str, args)]):
        runpy.run_path(str(ROOT / script), run_name="__main__")


def results(folder):
    return json.loads((folder / "results.json").read_text())
