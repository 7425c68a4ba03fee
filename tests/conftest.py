import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PRETRAINED = ROOT / "pretrained"
TINY_PPO = [
    "--pruned",
    "--num-envs",
    2,
    "--num-steps",
    64,
    "--minibatch-size",
    64,
    "--eval-episodes",
    0,
    "--num-states",
    0,
]


def command(script, *args, folder=ROOT):
    return [sys.executable, str(folder / script), *map(str, args)]


def run(script, *args, cwd, folder=ROOT):
    """Run a script as a user would."""
    environment = os.environ | {"PYTHONPATH": ""}
    return subprocess.run(
        command(script, *args, folder=folder), cwd=cwd, env=environment, capture_output=True, text=True, timeout=240
    )


def results(folder):
    return json.loads((folder / "results.json").read_text())
