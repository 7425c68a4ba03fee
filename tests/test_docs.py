"""The commands in the README and the manual run, in their order on the page, at small budgets."""

import re
import shlex
import sys

import pytest
from conftest import PRETRAINED, ROOT, run_here

import refine_rules
import tracker

SMALL = {
    "tracker.py": "--steps 5",
    "relations.py": "",
    "space_moc.py": "--sequences 32 --steps 40",
    "kmeans_classifier.py": "--num-frames 40 --clusters 8",
    "eval_detector.py": "--num-frames 20",
    "ppo_scobot.py": "--num-envs 2 --num-steps 32 --minibatch-size 64 --total-timesteps 64 --eval-episodes 0 "
    "--num-states 100 --workers 1",
    "eclaire.py": "",
    "rules.py": "",
    "refine_rules.py": "--total-timesteps 2000 --eval-episodes 0 --workers 1",
    "play.py": "--episodes 1 --gif-steps 5",
    "nsrl_blocks.py": "--total-timesteps 50 --num-steps 50 --episodes 2",
    "nsrl_montezuma.py": "--total-timesteps 50 --num-envs 1 --episodes 1",
}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands(page):
    blocks = "\n".join(re.findall(r"```bash\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    return [shlex.split(line, comments=True) for line in re.findall(r"python (\w+\.py.*)", blocks)]


@pytest.mark.parametrize("page", list(filter(commands, PAGES)), ids=lambda page: page.name)
def test_the_commands_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tracker, "MAX_FRAMES", 2000)
    for name, value in dict(EMULATORS=2, REPLAYS=1, FIRST_GAMES=1, SAMPLE=200, TRIAL_GAMES=1).items():
        monkeypatch.setattr(refine_rules, name, value)
    (tmp_path / "pretrained").symlink_to(PRETRAINED)
    for script, *flags in commands(page):
        if "--save-frames" in flags:
            flags += ["--save-frames", "2"]  # the last of two equal flags wins
        flags += SMALL[script].split()
        if script == "refine_rules.py":  # as a module, which has the few emulators
            monkeypatch.setattr(sys, "argv", [script, *flags])
            refine_rules.main(refine_rules.parse_args())
        else:
            run_here(script, *flags)
        last_line = capsys.readouterr().out.splitlines()[-1]
        prints_rules = script == "rules.py" and "--out" not in flags
        assert last_line.startswith(("IF ", "OTHERWISE ") if prints_rules else "Next: ")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("path", sorted(PRETRAINED.glob("*/rules.txt")), ids=lambda path: path.parent.name)
def test_the_gallery_shows_the_pretrained_rules(path):
    _, _, lists = path.read_text("utf-8").partition("\n\n")
    assert lists in (ROOT / "docs/gallery.md").read_text("utf-8")
