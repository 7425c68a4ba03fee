import csv
import errno
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from conftest import PRETRAINED, command, results, run_here
from PIL import Image

import play
import relations
import rules
import tracker

PONG = """game: Pong
# Meet the ball.
IF bounce_dy(Player,Ball) + 10 joy_x > 10 THEN DOWN
IF bounce_dy(Player,Ball) + 10 joy_x <= -10 THEN UP
"""
BOXING = """game: Boxing
[vertical]
IF dy(Player,Enemy) - 3 vy(Player) > 4 AND NOT joy_fire THEN DOWN
OTHERWISE UP
[button]
IF dx(Player,Enemy) < 30 THEN FIRE
"""
STILL = "game: Pong\nIF x(Ball) < -1 THEN UP\n"  # never moves, and so loses every point


@pytest.fixture
def played(tmp_path):
    """Play a rules.txt, and return the run's folder."""

    def run(text, out="run", **flags):
        (tmp_path / "rules.txt").write_text(text)
        play.main(play.Args(policy=tmp_path / "rules.txt", out=tmp_path / out, **{"episodes": 1} | flags))
        return tmp_path / out

    return run


@pytest.fixture
def short(monkeypatch):
    """Games of 150 steps."""
    monkeypatch.setattr(tracker, "MAX_FRAMES", 600)


def load(tmp_path, text):
    (tmp_path / "rules.txt").write_text(text)
    policy, focus, _ = play.load_policy(play.Args(policy=tmp_path / "rules.txt"))
    return policy, focus


def trace(folder):
    with (folder / "trace.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def texts(rows):
    return [" ".join(" ".join(cell.text for cell in row.cells).split()) for row in rows]


def many_rules(count):
    """Rule n holds where x(Ball) is below n."""
    return "game: Pong\n" + "".join(f"IF x(Ball) < {n} THEN UP\n" for n in range(1, count + 1))


# ---- Scores ----


@pytest.mark.parametrize("game, least", [("Pong", 17), ("Boxing", 80)])
@pytest.mark.parametrize("pixels", [False, True])
def test_the_pretrained_agents_win(tmp_path, game, least, pixels):
    detector = PRETRAINED / game if pixels else None
    play.main(play.Args(policy=PRETRAINED / game / "agent.pt", detector=detector, episodes=1, out=tmp_path))
    assert results(tmp_path)["returns"][0] >= least and results(tmp_path)["cut_off"] == [False]


@pytest.mark.parametrize("path", sorted(PRETRAINED.glob("*/rules.txt")), ids=lambda path: path.parent.name)
def test_each_game_has_a_network_with_the_default_features(path):
    game = path.parent.name
    _, focus, _ = relations.load_policy(path.with_name("agent.pt"))
    assert focus == relations.make_focus(game, pruned=game == "Pong")


def test_random_play_loses_whether_or_not_it_is_filmed(tmp_path, monkeypatch):
    monkeypatch.setattr(tracker, "MAX_FRAMES", 1600)  # 400 steps
    play.main(play.Args(game="pong", episodes=1, out=tmp_path / "a"))
    play.main(play.Args(game="pong", episodes=1, gif=True, gif_steps=3, out=tmp_path / "b"))
    assert results(tmp_path / "a")["returns"][0] <= -5
    assert results(tmp_path / "a")["actions"] == results(tmp_path / "b")["actions"]


def test_two_rules_hold_their_own_until_the_ball_is_hidden(played, monkeypatch, capsys):
    monkeypatch.setattr(tracker, "MAX_FRAMES", 2000)  # 500 steps
    saved = results(played(PONG, hide_each=True))
    assert saved["returns"][0] >= 0
    assert saved["hide_each"]["Ball"]["returns"][0] <= -10
    assert {name for name, figures in saved["hide_each"].items() if figures["replayed"]} == {"Player", "Ball"}
    assert saved["hide_each"]["Enemy"]["returns"] == saved["returns"]
    printed = capsys.readouterr().out
    assert re.search(r"^Enemy .* \+0\.0  not replayed", printed, re.MULTILINE)
    assert "standard deviation" in printed and f"{saved['lengths'][0]:,} steps" in printed


def test_a_hidden_object_is_absent_for_a_network(tmp_path, short):
    flags = ["--hide", "ball", "--trace", "--gif", "--gif-steps", 3, "--episodes", 1, "--out", tmp_path]
    run_here("play.py", "--policy", PRETRAINED / "Pong/agent.pt", *flags)
    rows = trace(tmp_path)
    assert {row["vx(Ball)"] for row in rows} == {"0.0"} and "0.0" not in {row["y(Player)"] for row in rows}
    assert "rule" not in rows[0] and results(tmp_path)["hidden"] == ["ball"]


def test_a_stalled_game_is_reported_as_cut_off(played, monkeypatch, capsys):
    monkeypatch.setattr(relations, "stall_steps", lambda game: 20)  # the first point takes longer
    saved = results(played(STILL, hide_each=True))
    assert (saved["returns"], saved["lengths"], saved["cut_off"]) == ([0], [20], [True])
    printed = capsys.readouterr().out
    assert "1 of 1 games were cut off" in printed and re.search("Ball .*1 of 1 games cut off", printed)


def test_flags_override_the_game_that_the_policy_records(played, short):
    text = "difficulty: 3\nmodification: lazy_enemy\n" + PONG
    own = played(text, "own", trace=True)
    assert results(own)["variant"] == {"mode": None, "difficulty": 3, "sticky": 0.25, "modification": "lazy_enemy"}
    changed = played(text, "changed", trace=True, mode=1, difficulty=0, sticky=0.0, modification="none")
    assert results(changed)["variant"] == {"mode": 1, "difficulty": 0, "sticky": 0.0, "modification": "none"}
    recorded = played("mode: 1\nsticky: 0\n" + PONG, "recorded", trace=True)
    assert trace(changed) == trace(recorded) != trace(own)


# ---- The trace, the printed rules and the export ----


def test_the_trace_explains_every_step_of_every_game(played, monkeypatch):
    monkeypatch.setattr(relations, "stall_steps", lambda game: 100)  # short games, which end at different steps
    folder = played(PONG, trace=True, episodes=3, sticky=0.6)
    rows, saved = trace(folder), results(folder)
    assert list(rows[0]) == ["game", "step", "bounce_dy(Player,Ball)", "joy_x", "rule", "action", "reward"]
    assert len(set(saved["lengths"])) > 1 and any(saved["returns"])
    for game, length in enumerate(saved["lengths"]):
        own = [row for row in rows if row["game"] == str(game)]
        assert [int(row["step"]) for row in own] == list(range(length))
        assert sum(float(row["reward"]) for row in own) == saved["returns"][game]
    for row in rows:
        total = float(row["bounce_dy(Player,Ball)"]) + 10 * float(row["joy_x"])
        expected = ("1", "DOWN") if total > 10 else ("2", "UP") if total <= -10 else ("3", "NOOP")
        assert (row["rule"], row["action"]) == expected
    counts = Counter(row["action"] for row in rows)
    assert saved["actions"] == {name: counts[name] / len(rows) for name in ("UP", "DOWN", "NOOP")}


def test_the_printed_rules_read_back_and_print_the_same(played, short, capsys):
    rows = trace(played(BOXING, "first", trace=True, gif=True, gif_steps=30, difficulty=1, seed=0))
    text = capsys.readouterr().out.split("\nBoxing, difficulty 1\n")[0]
    share = np.mean([row["rule[vertical]"] == "2" for row in rows])
    assert 0 < share < 1 and re.search(rf"OTHERWISE UP +# rule 2: {share:.1%}\n", text)  # the GIF's steps do not count
    assert trace(played(text, "second", trace=True)) == rows
    assert capsys.readouterr().out.startswith(text)


def test_of_a_long_list_the_rules_that_decided_most_are_printed(tmp_path):
    policy, focus = load(tmp_path, many_rules(200))
    policy(np.float32([*range(100, 125), *range(100, 125), *range(50)])[:, None])
    text = play.listing(policy, focus, seed=1)
    (printed,) = rules.from_text(text).lists
    assert [rule.conditions[0].value for rule in printed.rules] == list(range(101, 126))
    assert "Only 25 of 201 rules" in text and "50.0% of the steps" in text and "# rule 101: 2.0%" in text


def test_json_and_the_export_take_the_same_actions_as_text(played, tmp_path, short):
    rows = trace(played(BOXING, trace=True, export=tmp_path / "new" / "policy.py"))
    assert "UPFIRE" in {row["action"] for row in rows}
    module = {}
    exec((tmp_path / "new" / "policy.py").read_text(), module)
    assert [module["policy"](row) for row in rows] == [row["action"] for row in rows]

    (tmp_path / "Rules.JSON").write_text(rules.to_json(rules.from_text(BOXING)))
    play.main(play.Args(policy=tmp_path / "Rules.JSON", episodes=1, trace=True, out=tmp_path / "json"))
    assert trace(tmp_path / "json") == rows


def test_the_export_presses_only_what_the_game_has(played, tmp_path):
    played("game: Freeway\n[a]\nOTHERWISE UP\n[b]\nOTHERWISE DOWN\n", episodes=0, export=tmp_path / "policy.py")
    module = {}
    exec((tmp_path / "policy.py").read_text(), module)
    assert module["policy"].__defaults__ == (("NOOP", "UP", "DOWN"),) and module["policy"]({}) == "UP"


# ---- The GIF ----


def test_the_gif_shows_the_traced_game_from_a_step_or_before_its_loss(played, tmp_path, short):
    text = PONG.replace("> 10", "< 10").replace("<= -10", "> 10")  # these flee from the ball
    rows = [row for row in trace(played(text, trace=True, episodes=2)) if row["game"] == "1"]
    policy, focus = load(tmp_path, text)
    env = relations.Env(focus)
    moments = play.choose_moments(policy, env, 1, play.Args(gif_game=1, gif_start=100, gif_steps=40))
    assert [moment.step for moment in moments] == list(range(100, 140))
    assert [str(moment.features[0] + np.float32(0)) for moment in moments] == [
        row["bounce_dy(Player,Ball)"] for row in rows[100:140]
    ]
    assert moments[0].score == sum(float(row["reward"]) for row in rows[:100]) != 0

    loss = next(int(row["step"]) for row in rows if float(row["reward"]) < 0)
    moments = play.choose_moments(policy, env, 1, play.Args(gif_game=1, gif_start="loss", gif_steps=20))
    assert [moment.step for moment in moments] == list(range(loss - 10, loss + 10))


def test_a_lost_life_is_a_loss(tmp_path):
    policy, focus = load(tmp_path, "game: Breakout\nOTHERWISE FIRE\n")  # which has no negative reward
    env = relations.Env(focus)
    moments = play.choose_moments(policy, env, 1, play.Args(gif_start="loss", gif_steps=4))
    assert [moment.loses for moment in moments] == [False, False, True, False]
    assert env.batch.games.emulators[0].lives() == 4


def test_the_search_for_a_loss_goes_on_to_later_games(monkeypatch):
    def replay(policy, env, seed, game):
        return (play.Moment(game, step, 0, None, None, None, 0, (game, step) == (2, 70)) for step in range(80))

    monkeypatch.setattr(play, "replay", replay)
    first, *_, last = play.choose_moments(None, None, 1, play.Args(gif_start="loss", episodes=3))
    assert (first.game, first.step, last.step) == (2, 10, 79)
    with pytest.raises(ValueError, match="no negative reward or lost life in 2 game"):
        play.choose_moments(None, None, 1, play.Args(gif_start="loss", episodes=2))
    with pytest.raises(ValueError, match="last step of game 0 is 79"):
        play.choose_moments(None, None, 1, play.Args(gif_start=80))


def test_the_panel_gives_each_value_and_lights_each_list(tmp_path):
    policy, focus = load(tmp_path, BOXING)
    values = {"dy(Player,Enemy)": 13, "vy(Player)": 2, "joy_fire": 1, "dx(Player,Enemy)": 29.5}
    rows = play.RulePanel(policy)(np.float32([values[name] for name in focus.features]))
    assert texts(rows) == [
        "[vertical]",
        "IF dy(Player,Enemy) - 3 vy(Player) 7 > 4 ✓",
        "AND NOT joy_fire yes ✗",
        "THEN DOWN",
        "OTHERWISE UP",
        "[button]",
        "IF dx(Player,Enemy) 29.5 < 30 ✓",
        "THEN FIRE",
        "OTHERWISE NOOP",
    ]
    assert [index for index, row in enumerate(rows) if row.lit] == [4, 6, 7]


def test_the_panel_of_a_long_list_ends_with_the_deciding_rule(tmp_path):
    policy, _ = load(tmp_path, many_rules(2000))
    rows = play.RulePanel(policy)(np.float32([1500]))
    assert len(rows) == 1 + play.PART_ROWS and [row.lit for row in rows[-2:]] == [False, True]
    assert texts(rows)[0] == "Rule 1,501 of 2,001 decides"
    assert texts(rows)[-2:] == ["IF x(Ball) 1500 < 1500 ✗ THEN UP", "IF x(Ball) 1500 < 1501 ✓ THEN UP"]


def test_the_gif_is_small_and_the_frames_have_their_objects(played):
    folder = played(PONG, episodes=0, gif_start=50, gif_steps=30, save_frames=2)
    gif = Image.open(folder / "play.gif")
    assert gif.n_frames == 30 and (folder / "play.gif").stat().st_size < 30 * 5000
    assert {play.YELLOW, play.RED} <= {colour for _, colour in gif.convert("RGB").getcolors()}
    frames = np.load(folder / "frames.npz")
    assert frames["frames"].shape == (2, 4, 210, 160, 3) and "Ball" in frames["classes"]


def test_a_share_of_the_saved_frames_is_of_random_play(played):
    saved = np.load(played(STILL, episodes=0, save_frames=4, random_share=0.5) / "frames.npz")
    heights = saved["boxes"][:, :, 0, 1]  # of the player
    assert np.ptp(heights[1]) == 0 and np.ptp(heights[2:]) > 0


# ---- Bad input, and runs that are stopped ----


@pytest.mark.parametrize(
    "flags, message",
    [
        ({"hide": ("Enemey",)}, "nearest are Enemy"),
        ({"difficulty": 9}, r"choices are \[0, 1, 2, 3\]"),
        ({"modification": "lazy"}, "choices are lazy_enemy"),
        ({"episodes": 10**9}, "--episodes"),
        ({"gif_start": -1}, "--gif-start"),
        ({"gif_game": 10**9}, "--gif-game"),
        ({"seed": -1}, "--seed"),
        ({"export": Path(__file__)}, "exists; choose another --export"),
    ],
)
def test_bad_input_creates_nothing(played, tmp_path, flags, message):
    with pytest.raises(ValueError, match=message):
        played(PONG, **flags)
    assert not (tmp_path / "run").exists()


def test_a_folder_in_use_is_refused(played, tmp_path):
    with play.claim_folder(tmp_path / "run"), pytest.raises(ValueError, match="another run is writing"):
        played(PONG, episodes=0)
    (tmp_path / "run" / "trace.csv").write_text("mine")
    with pytest.raises(ValueError, match="trace.csv exists"):
        played(PONG, episodes=0, trace=True)
    assert (tmp_path / "run" / "trace.csv").read_text() == "mine"


def test_the_same_command_works_after_a_full_disk(played, tmp_path, monkeypatch):
    def fail(*args, **figures):
        raise OSError(errno.ENOSPC, "No space left on device")

    flags = {"episodes": 0, "trace": True, "gif": True, "gif_steps": 2, "save_frames": 1, "export": tmp_path / "a.py"}
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(play, "save_results", fail)
        played(PONG, **flags)
    assert results(played(PONG, **flags))["returns"] == []


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_sigterm_ends_a_streaming_trace_in_one_line(tmp_path):
    (tmp_path / "rules.txt").write_text(PONG)
    flags = ["--policy", tmp_path / "rules.txt", "--episodes", 1, "--trace", "--out", tmp_path / "run"]
    draft = tmp_path / "run" / "trace.csv.tmp"
    with subprocess.Popen(command("play.py", *flags), stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not (draft.exists() and draft.stat().st_size):
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
        errors = process.stderr.read()
    assert process.returncode == 1 and errors.endswith("Interrupted.\n") and "Traceback" not in errors
    assert not list((tmp_path / "run").glob("[!.]*"))


def test_the_detector_is_recorded_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(PRETRAINED)
    play.main(play.Args(policy=PRETRAINED / "Pong/rules.txt", detector=PRETRAINED / "Pong", episodes=0, out=tmp_path))
    assert results(tmp_path)["detector"] == "Pong"
