import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from conftest import FIXTURES, PRETRAINED, ROOT, TINY_PPO, results, run, run_here

import ppo_scobot as ppo
import relations
import tracker

TINY = dict(pruned=True, num_envs=2, num_steps=32, minibatch_size=32, total_timesteps=64, workers=1)


def tiny(out, **changes):
    return ppo.Args(out=out, **TINY | dict(eval_episodes=0, num_states=0) | changes)


def resume(out, **changes):
    ppo.main(ppo.Args(resume=True, out=out, workers=1, **changes))


def rollout(rewards, terminated=False, truncated=False, life_lost=False):
    rewards = np.array(rewards, float)
    died = np.logical_or(terminated, life_lost)
    endings = (np.broadcast_to(np.array(flags, bool), rewards.shape) for flags in (terminated, truncated, died))
    return ppo.Rollout(None, None, rewards, *endings, None)


# ---- The mathematics ----


def test_gae_by_hand():
    # Three games side by side. After the first step, one goes on, one is over, and one hits the time limit.
    played = rollout([[1, 1, 1], [2, 2, 2]], terminated=[[0, 1, 0], [0, 0, 0]], truncated=[[0, 0, 1], [0, 0, 0]])
    values = np.array([[1.0] * 3, [3.0] * 3])
    next_values = np.array([[3.0] * 3, [4.0] * 3])
    advantages = ppo.gae(played, values, next_values, gamma=0.5, gae_lambda=0.5)
    assert advantages.tolist() == [[1.5 + 0.25 * 1, 0, 1.5], [1, 1, 1]]


def test_a_lost_life_ends_the_learners_episode_and_not_the_logged_game(tmp_path):
    played = rollout([[1], [2]], life_lost=[[1], [0]])
    advantages = ppo.gae(played, np.array([[1.0], [3.0]]), np.array([[3.0], [4.0]]), gamma=0.5, gae_lambda=0.5)
    assert advantages.tolist() == [[0], [1]]

    progress = ppo.Progress(tiny(tmp_path, num_envs=1), tmp_path, {})
    progress.log(played, {}, 0)
    progress.close()
    assert progress.returns.tolist() == [3] and progress.curve == []


def test_a_rollout_marks_a_lost_life():
    envs = relations.VectorEnv(relations.Focus("Breakout", ["x(Player)"], ["FIRE"]), 1)
    obs, _ = envs.reset(seed=0)
    played = next(ppo.rollouts(ppo.Agent(1, 1, ppo.Args()), envs, obs, 60, 0))
    assert played.died.any() and not played.terminated.any()


def test_clipped_loss_by_hand():
    ratio, advantages = torch.tensor([1.5, 0.5, 1.5, 0.5]), torch.tensor([2.0, 2, -2, -2])
    assert ppo.clipped_loss(ratio, advantages, 0.2).item() == pytest.approx(-(2.4 + 1 - 3 - 1.6) / 4)


def test_moments_equal_numpys():
    data, moments = np.random.default_rng(0).normal(100, 3, (500, 4)), ppo.Moments(4)
    for part in np.split(data, [7, 300]):
        moments.update(torch.from_numpy(part))
    np.testing.assert_allclose(moments(torch.from_numpy(data)), (data - data.mean(0)) / data.std(0), atol=1e-4)


def test_training_rewards_by_hand():
    played = rollout([[9], [-1], [9], [-1]], life_lost=[[0], [0], [1], [0]])  # roots 3 and -1: mean 1, deviation 2
    rewards = ppo.training_rewards(played, ppo.Moments(1), ppo.Args(gamma=0.6), steps=0)
    return_std = 2 / 0.8
    assert rewards[:, 0] == pytest.approx(np.array([3 - 1, -1 - 1, 3 - 1 / 0.4, -1 - 1]) / return_std)
    assert played.rewards[:, 0].tolist() == [9, -1, 9, -1]  # what is logged stays raw


@pytest.mark.parametrize("paper, steps, loss", [(True, 50, -4), (False, 0, -4), (False, 50, -12), (False, 100, -20)])
def test_a_loss_counts_for_more_as_training_goes_on(paper, steps, loss):
    args = ppo.Args(paper=paper, norm_reward=False, total_timesteps=100)
    rewards = ppo.training_rewards(rollout([[2, -4]]), ppo.Moments(1), args, steps)
    assert rewards.tolist() == [[2, loss]]


def test_centring_moves_the_returns_of_short_and_long_lives_alike():
    rng = np.random.default_rng(0)
    died = np.zeros((30, 1), bool)
    died[[1, 9, 29]] = True
    roots = rng.integers(4, size=died.shape)
    rewards = ppo.standardised(roots, died, ppo.Moments(1), gamma=0.9)
    scale = roots.std() / np.sqrt(1 - 0.9**2)
    for life in np.split(np.arange(30), [2, 10]):
        discounts = 0.9 ** np.arange(len(life))
        shift = discounts @ (roots - scale * rewards)[life, 0]
        assert shift == pytest.approx(roots.mean() / (1 - 0.9), rel=1e-5)


def test_soap_solves_correlated_least_squares_sooner_than_adam():
    torch.manual_seed(0)
    x = torch.randn(256, 1) + 0.03 * torch.randn(256, 6)
    y, errors = 10 * (x[:, :3] - x[:, 3:]), []
    for make in ppo.Soap, torch.optim.Adam:
        weight = torch.zeros(3, 6, requires_grad=True)
        optimizer = make([weight])
        for step in range(300):
            optimizer.param_groups[0]["lr"] = 0.2 * (1 - step / 300)
            optimizer.zero_grad()
            error = (x @ weight.T - y).square().mean()
            error.backward()
            optimizer.step()
        errors.append(error.item())
    assert errors[0] < errors[1] and errors[0] < 0.01 * y.var()


def test_it_learns_to_box(tmp_path):
    sizes = dict(num_envs=16, num_steps=64, minibatch_size=256, total_timesteps=100_000, workers=None)
    ppo.main(tiny(tmp_path, game="Boxing", eval_episodes=4, loss_aversion=1, **sizes))
    assert np.mean(results(tmp_path)["returns"]) > 15  # random play scores about 0


# ---- Settings ----


def test_presets_set_defaults_that_given_values_override(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["", "--paper", "--game", "Boxing", "--num-envs", "3"])
    args = ppo.parse_args()
    assert args == ppo.Args(paper=True, game="Boxing", num_envs=3)
    assert (args.num_envs, args.num_steps, args.soap, args.norm_reward) == (3, 2048, False, False)
    assert vars(ppo.Args(game="Boxing")) == {"game": "Boxing"}  # no game has settings of its own
    with pytest.raises(AttributeError):
        ppo.Args(gama=0.5)
    for flags, shown in (["--paper"], "2048"), ([], "2000000"):
        monkeypatch.setattr("sys.argv", ["", *flags, "--help"])
        with pytest.raises(SystemExit):
            ppo.parse_args()
        assert shown in capsys.readouterr().out


@pytest.mark.parametrize(
    "changes, message",
    [
        (dict(total_timesteps=63), "at least one batch"),
        (dict(num_envs=10**9), "--num-envs must be between 1 and 4,096"),
        (dict(num_envs=4000, num_steps=90_000, total_timesteps=10**10), "--num-envs x --num-steps = 360,000,000"),
        (dict(minibatch_size=65), "--minibatch-size"),
        (dict(critic_width=10**6), "--critic-width"),
        (dict(eval_episodes=10**9), "--eval-episodes"),
        (dict(learning_rate=float("nan")), "--learning-rate"),
        (dict(gamma=1), "--gamma must be between 0 and 0.9999"),
        (dict(sticky=2), "sticky is a chance"),
    ],
)
def test_impossible_settings_are_refused_and_create_nothing(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        ppo.main(tiny(tmp_path / "run", **changes))
    assert not (tmp_path / "run").exists()


def test_a_misspelt_game_is_one_line_and_a_failure(tmp_path):
    done = run("ppo_scobot.py", "--game", "Pnog", cwd=tmp_path)
    assert done.returncode == 1 and done.stdout == ""
    assert done.stderr.startswith("error: unknown game 'pnog'; the nearest are Pong") and done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    "folder, flags, message",
    [
        (None, [], "--resume needs --out"),
        (FIXTURES, [], "No such file.*agent.pt"),
        (PRETRAINED / "Pong", [], "can play but not resume"),
        (FIXTURES / "ppo_scobot", ["--game", "Boxing"], "it plays Pong, not Boxing"),
        (FIXTURES / "ppo_scobot", ["--hidden-layers", 2], "hidden_layers = 1, which cannot change"),
        (FIXTURES / "ppo_scobot", ["--detector", PRETRAINED / "Pong"], "from RAM, which cannot change"),
    ],
)
def test_a_bad_resume_is_one_line(folder, flags, message, tmp_path, capsys):
    if folder and (folder / "agent.pt").exists():
        shutil.copy(folder / "agent.pt", tmp_path)
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        run_here("ppo_scobot.py", "--resume", *flags, *(["--out", tmp_path] if folder else []))
    assert capsys.readouterr() == ("", "")


# ---- What a run shows and saves ----


def test_seeds_repeat_and_the_saved_policy_reproduces_the_evaluation(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tracker, "MAX_FRAMES", 600)
    settings = dict(game="Boxing", hidden_layers=1, total_timesteps=320, difficulty=1)
    ppo.main(tiny(str(tmp_path / "a"), eval_episodes=2, num_states=100, **settings))
    assert "2 of 2 games were cut off" in capsys.readouterr().out
    monkeypatch.undo()  # a spawned worker would not have the shorter games
    ppo.main(tiny(tmp_path / "b", **settings | dict(total_timesteps=64)))
    ppo.main(tiny(tmp_path / "c", **settings | dict(total_timesteps=64, workers=2)))
    ppo.main(tiny(tmp_path / "d", **settings | dict(total_timesteps=64, seed=2)))
    a, b, c, d = (ppo.load(tmp_path / name / "agent.pt") for name in "abcd")
    torch.testing.assert_close(b["actor"], c["actor"], rtol=0, atol=0)
    assert not torch.equal(b["actor"]["0.weight"], d["actor"]["0.weight"])

    policy, focus, seed = relations.load_policy(tmp_path / "a/agent.pt")
    assert focus.variant == tracker.Variant(difficulty=1)
    states = np.load(tmp_path / "a/states.npz")["states"]
    agent = ppo.Agent(len(focus.features), 18, tiny(None, hidden_layers=1))
    agent.load_state_dict(a["training"]["agent"])
    assert len(states) == 100
    logits = agent.actor(agent.normaliser(torch.from_numpy(states)))
    np.testing.assert_allclose(policy.logits(states), logits.detach(), atol=1e-5)

    monkeypatch.setattr(tracker, "MAX_FRAMES", 600)
    saved = results(tmp_path / "a")
    assert relations.score(focus, policy, 2, seed, workers=1) == saved["returns"]
    assert saved["lengths"] == [150, 150] and saved["cut_off"] == [True, True]
    assert [(point["steps"], len(point["returns"])) for point in saved["curve"]] == [(320, 2)]


def test_the_best_of_the_trials_is_kept_even_across_a_resume(tmp_path, monkeypatch):
    scores, tried = iter([1, 5, 3, 4]), []
    score = relations.score

    def trial(focus, network, games, seed, workers):
        if games != ppo.TRIAL_GAMES:
            return score(focus, network, games, seed, workers)
        assert seed != 1  # the final score's
        tried.append(network)
        return [next(scores)]

    monkeypatch.setattr(relations, "score", trial)
    ppo.main(tiny(tmp_path, eval_every=128, total_timesteps=384))
    resume(tmp_path, total_timesteps=512)
    kept, _, _ = relations.load_policy(tmp_path / "agent.pt")
    same = [np.array_equal(kept.weights[0], other.weights[0]) for other in tried]
    assert same == [False, True, False, False]
    assert np.array_equal(kept.mean, tried[1].mean)


def test_the_progress_bar_never_shows_a_stale_return(tmp_path):
    progress = ppo.Progress(tiny(tmp_path), tmp_path, {})
    progress.log(rollout([[1, 0], [2, 0]], terminated=[[0, 0], [1, 0]]), {}, 0)
    assert progress.bar.postfix == "return 3.0, 750.0 points in 1,000 steps"
    for _ in range(progress.RECENT):
        progress.log(rollout([[0, -1], [0, 0]]), {}, 0)
    assert progress.bar.postfix == "-250.0 points in 1,000 steps"
    assert progress.curve == [{"steps": 4, "returns": [3]}]
    progress.close()


def test_loading_never_runs_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save({"format": 1, "training": Trap()}, tmp_path / "agent.pt")
    for load in ppo.load, relations.load_policy:
        with pytest.raises(ValueError, match="more than tensors and plain data"):
            load(tmp_path / "agent.pt")
    assert not (tmp_path / "sprung").exists()


# ---- Stopping and resuming ----


@pytest.mark.parametrize("name", ["agent.pt", "reward_moments.pt"])
def test_a_format_1_checkpoint_resumes(tmp_path, name):
    shutil.copy(FIXTURES / "ppo_scobot" / name, tmp_path / "agent.pt")
    before = ppo.load(tmp_path / "agent.pt")
    resume(str(tmp_path), game="pong", num_states=0)  # it has reached its budget
    torch.testing.assert_close(ppo.load(tmp_path / "agent.pt")["actor"], before["actor"], rtol=0, atol=0)

    resume(tmp_path, total_timesteps=384, num_states=0)
    after = ppo.load(tmp_path / "agent.pt")
    assert after["features"] == before["features"] and results(tmp_path)["steps"] == 384
    optimizer = after["training"]["optimizer"]
    assert optimizer["state"][0]["t"] == 3 * 2 * 4  # batches, minibatches and epochs
    assert optimizer["param_groups"][0]["lr"] == pytest.approx(ppo.Args.learning_rate / 3)


def test_a_detector_is_found_through_a_linked_runs_folder_and_after_a_move(tmp_path, monkeypatch):
    (tmp_path / "scratch/me").mkdir(parents=True)
    shutil.copytree(PRETRAINED / "Pong", tmp_path / "home/eyes")
    monkeypatch.chdir(tmp_path / "home")
    Path("runs").symlink_to(tmp_path / "scratch/me")
    ppo.main(tiny("runs/a", detector="eyes"))
    assert relations.load_policy("runs/a/agent.pt")[1].detector.samefile("eyes")
    resume("runs/a", total_timesteps=128)
    assert Path(results(Path("runs/a"))["args"]["detector"]).samefile("eyes")

    Path("eyes").rename("moved")
    with pytest.raises(ValueError, match="say where it is with --detector"):
        resume("runs/a")
    resume("runs/a", detector="moved")
    assert relations.load_policy("runs/a/agent.pt")[1].detector.samefile("moved")

    classifier = Path("moved/classifier.json")
    classifier.write_text(classifier.read_text().replace('"Enemy"', '"Rival"'))
    with pytest.raises(ValueError, match="not the one that runs.a was trained with"):
        resume("runs/a")


def test_an_interrupted_resume_leaves_no_earlier_results(tmp_path, monkeypatch):
    ppo.main(tiny(tmp_path, num_states=1))

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(ppo, "update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        resume(tmp_path, total_timesteps=128)
    assert not (tmp_path / "results.json").exists() and not (tmp_path / "states.npz").exists()
    assert ppo.load(tmp_path / "agent.pt")["training"]["steps"] == 64


def test_a_full_disk_loses_nothing_and_a_retry_works(tmp_path, monkeypatch):
    def write_half(path, data):
        with path.open("wb") as file:
            file.write(data[: len(data) // 2])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for attempt in lambda: ppo.main(tiny(tmp_path)), lambda: resume(tmp_path, total_timesteps=128):
        before = {path: path.read_bytes() for path in tmp_path.glob("agent*")}
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(Path, "write_bytes", write_half)
            attempt()
        assert {path: path.read_bytes() for path in tmp_path.glob("agent*")} == before
        attempt()
    assert results(tmp_path)["steps"] == 128


# Runs the script with a clock that jumps, so that a save is due after every batch.
HURRIED = """
import itertools, runpy, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
time.perf_counter = itertools.count(step=100.0).__next__
runpy.run_path("ppo_scobot.py", run_name="__main__")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="process groups are POSIX's")
@pytest.mark.parametrize("stop, send", [("SIGTERM", "killpg"), ("SIGKILL", "kill")])
def test_a_stopped_run_leaves_no_worker_or_lock_and_resumes(tmp_path, stop, send):
    command = [sys.executable, "-c", HURRIED, *TINY_PPO, "--workers=2", f"--out={tmp_path}"]
    process = subprocess.Popen(command, cwd=ROOT, start_new_session=True, stderr=subprocess.PIPE, text=True)
    try:
        while not (tmp_path / "agent.pt").exists():
            assert process.poll() is None
            time.sleep(0.05)
        with pytest.raises(ValueError, match="another run is writing"):
            ppo.main(tiny(tmp_path))
        with pytest.raises(ValueError, match="another run is writing"):
            resume(tmp_path)
        workers = psutil.Process(process.pid).children()
        getattr(os, send)(process.pid, getattr(signal, stop))  # Slurm signals the whole group
        _, errors = process.communicate(timeout=60)  # the workers hold the pipe too
    finally:
        process.kill()
    assert process.returncode != 0 and workers and "Traceback" not in errors
    if stop == "SIGTERM":
        assert errors.splitlines()[-1].startswith("Interrupted.")
    for worker in psutil.wait_procs(workers, timeout=1)[1]:
        assert worker.status() == psutil.STATUS_ZOMBIE

    total = ppo.load(tmp_path / "agent.pt")["training"]["steps"] + 128
    run_here("ppo_scobot.py", "--resume", "--out", tmp_path, "--total-timesteps", total, "--workers", 1)
    assert results(tmp_path)["steps"] == total and results(tmp_path)["args"]["num_envs"] == 2


def test_ctrl_c_saves_the_batches_since_the_last_save(tmp_path, monkeypatch):
    log = ppo.Progress.log

    def log_and_stop(progress, *figures):
        log(progress, *figures)
        if progress.steps == 128:
            raise KeyboardInterrupt

    monkeypatch.setattr(ppo.Progress, "log", log_and_stop)
    monkeypatch.setattr(ppo, "SAVE_SECONDS", np.inf)
    with pytest.raises(KeyboardInterrupt):
        ppo.main(tiny(tmp_path, total_timesteps=640))
    assert ppo.load(tmp_path / "agent.pt")["training"]["steps"] == 128
