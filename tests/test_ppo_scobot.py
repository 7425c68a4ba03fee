import os
import signal
import subprocess
import time

import numpy as np
import psutil
import pytest
import torch
from conftest import ROOT, TINY_PPO, command, quick_copy, results

import play
import ppo_scobot as ppo
import relations


def tiny(out, **changes):
    settings = dict(pruned=True, num_envs=2, num_steps=64, minibatch_size=64, total_timesteps=256, workers=1)
    return ppo.Args(out=out, **settings | dict(eval_episodes=0, num_states=0) | changes)


def test_gae_by_hand():
    # Three games side by side. After the first step, one goes on, one is over, and one hits the time limit.
    rewards, values, next_values = np.array([[[1.0], [2]], [[1], [3]], [[3], [4]]]).repeat(3, axis=2)
    terminated, truncated = np.array([[[0, 1, 0], [0, 0, 0]], [[0, 0, 1], [0, 0, 0]]], bool)
    advantages = ppo.gae(rewards, values, next_values, terminated, truncated, gamma=0.5, gae_lambda=0.5)
    assert advantages.tolist() == [[1.5 + 0.25 * 1, 0, 1.5], [1, 1, 1]]


def test_clipped_loss_by_hand():
    ratio, advantages = torch.tensor([1.5, 0.5, 1.5, 0.5]), torch.tensor([2.0, 2, -2, -2])
    assert ppo.clipped_loss(ratio, advantages, 0.2).item() == pytest.approx(-(2.4 + 1 - 3 - 1.6) / 4)


def test_moments_equal_numpys():
    data, moments = np.random.default_rng(0).normal(100, 3, (500, 4)), ppo.Moments(4)
    for part in np.split(data, [7, 300]):
        moments.update(torch.from_numpy(part))
    np.testing.assert_allclose(moments(torch.from_numpy(data)), (data - data.mean(0)) / data.std(0), atol=1e-4)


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
            (error := (x @ weight.T - y).square().mean()).backward()
            optimizer.step()
        errors.append(error.item())
    assert errors[0] < errors[1] and errors[0] < 0.01 * y.var()


def test_it_learns_to_box(tmp_path):
    sizes = dict(num_envs=16, minibatch_size=256, total_timesteps=100_000, workers=None)
    ppo.main(tiny(tmp_path, game="Boxing", clip_reward=True, eval_episodes=4, **sizes))
    assert np.mean(results(tmp_path)["returns"]) > 15  # random play scores about 0


def test_seeds_repeat_and_play_reproduces_the_evaluation(tmp_path):
    ppo.main(tiny(tmp_path / "a", game="Boxing", hidden_layers=1, eval_episodes=2, num_states=100))
    ppo.main(tiny(tmp_path / "b", game="Boxing", hidden_layers=1, workers=2))
    ppo.main(tiny(tmp_path / "c", game="Boxing", hidden_layers=1, seed=2))
    a, b, c = (ppo.load(tmp_path / each / "agent.pt") for each in "abc")
    torch.testing.assert_close(a["actor"], b["actor"], rtol=0, atol=0)
    assert not torch.equal(a["actor"]["0.weight"], c["actor"]["0.weight"])

    states = np.load(tmp_path / "a/states.npz")["states"]
    agent = ppo.Agent(len(a["features"]), 18, tiny(None, hidden_layers=1))
    agent.load_state_dict(a["training"]["agent"])
    assert (
        len(states) == 100
        and (play.relations.load_policy(tmp_path / "a/agent.pt")[0](states) == agent.greedy(states)).all()
    )
    play.main(play.Args(policy=tmp_path / "a/agent.pt", episodes=2, out=tmp_path / "play"))
    assert results(tmp_path / "play")["returns"] == results(tmp_path / "a")["returns"]
    with pytest.raises(ValueError, match="choose another --out"):
        ppo.main(tiny(tmp_path / "a"))


def test_a_budget_under_one_batch_is_an_error(tmp_path):
    with pytest.raises(ValueError, match="at least one batch"):
        ppo.main(tiny(tmp_path, total_timesteps=127))


def test_paper_sets_defaults_that_flags_override(monkeypatch):
    monkeypatch.setattr("sys.argv", ["ppo_scobot.py", "--paper", "--num-envs", "3"])
    args, _ = ppo.parse_args()
    assert (args.num_envs, args.num_steps, args.soap, args.paper) == (3, 2048, False, True)


def test_loading_never_runs_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save({"format": 1, "training": Trap()}, tmp_path / "agent.pt")
    for load in ppo.load, play.relations.load_policy:
        with pytest.raises(ValueError, match="damaged"):
            load(tmp_path / "agent.pt")
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_leaves_no_worker_and_resumes(tmp_path, stop, monkeypatch):
    process = subprocess.Popen(
        command(quick_copy("ppo_scobot.py", tmp_path), *TINY_PPO, "--workers", 2, "--out", tmp_path),
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),  # background jobs ignore it
    )
    while not (tmp_path / "agent.pt").exists():
        assert process.poll() is None
        time.sleep(0.05)
    workers = psutil.Process(process.pid).children()
    process.send_signal(stop)
    assert process.wait(30) != 0 and workers
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(workers, timeout=3)[1])

    before = ppo.load(tmp_path / "agent.pt")["training"]
    total = before["steps"] + 256
    monkeypatch.setattr("sys.argv", ["", "--resume", "--out", str(tmp_path), "--total-timesteps", str(total)])
    ppo.main(*ppo.parse_args())
    after = ppo.load(tmp_path / "agent.pt")["training"]
    assert after["steps"] == results(tmp_path)["steps"] == total
    assert after["optimizer"]["state"][0]["t"] == before["optimizer"]["state"][0]["t"] + 2 * 2 * ppo.Args.update_epochs
    assert after["optimizer"]["param_groups"][0]["lr"] == pytest.approx(ppo.Args.learning_rate * 128 / total)
    assert ppo.load(tmp_path / "agent.pt")["features"] == relations.make_focus("Pong", pruned=True).features
