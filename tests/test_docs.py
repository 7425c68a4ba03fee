"""The commands in the README and the manual run, in their order on the page, at small budgets."""

import re
import shlex

import pytest
from conftest import PRETRAINED, ROOT, quick_copy, run_here

import tracker

SMALL = {
    "tracker.py": "--steps 5",
    "relations.py": "",
    "space_moc.py": "--sequences 32 --steps 40",
    "kmeans_classifier.py": "--num-frames 40",
    "eval_detector.py": "--num-frames 20",
    "ppo_scobot.py": "--num-envs 2 --num-steps 32 --minibatch-size 64 --total-timesteps 64 --eval-episodes 0 "
    "--num-states 100 --workers 1",
    "eclaire.py": "",
    "refine_rules.py": "--total-timesteps 2048 --eval-episodes 0",
    "play.py": "--episodes 0 --gif-steps 5",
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
    (tmp_path / "pretrained").symlink_to(PRETRAINED)
    for rules in re.findall(r"```json\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        (tmp_path / "mine.json").write_text(rules)
    for script, *flags in commands(page):
        flags = ["2" if before == "--save-frames" else flag for before, flag in zip(["", *flags], flags, strict=False)]
        run_here(quick_copy(script, tmp_path), *flags, *SMALL[script].split())  # the last of two equal flags wins
        assert capsys.readouterr().out.splitlines()[-1].startswith("Next: ")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
