import sys
from functools import partial

import numpy as np
import pytest
import torch
from conftest import PRETRAINED, results
from PIL import Image

import nsrl_blocks
import nsrl_montezuma as nsrl
from nsrl_montezuma import DOOR, KEY, NAMES, PREDICATES, STATES, Args, Replay, Room, Transition

AGENT = PRETRAINED / "MontezumaRevenge/agent.pt"


def atoms(state):
    return {f"{PREDICATES[p]}({NAMES[a]},{NAMES[b]})" for p, a, b in STATES[state].nonzero().tolist()}


def carry_out(agent, room, goal):
    room.choose(goal)
    while not (option := room.step(agent.act([room], np.random.default_rng(0), 0, 0)[0])[1]):
        pass
    return option


def test_predicates_follow_the_emulator():
    agent, room = nsrl.load(AGENT)[0], Room(Args(), 0)
    room.reset(noops=3)
    assert {"AtSpot(man,middle_ladder)", "WithoutObject(man,key)", "KeyToDoor(key,door)"} <= atoms(room.state)
    assert len(atoms(room.state)) == 3 + 10 and room.obs[:2] == (77, 235)

    option = carry_out(agent, room, DOOR)  # without the key, the door pays nothing
    assert "AtSpot(man,door)" in atoms(room.state) and (room.score, option.reward, room.over) == (0, -0.5, False)
    for name in "middle_ladder", "lower_right_ladder", "left_of_skull", "lower_left_ladder":
        carry_out(agent, room, NAMES.index(name))
        assert {f"AtSpot(man,{name})", "WithoutObject(man,key)"} <= atoms(room.state) and room.score == 0
    option = carry_out(agent, room, KEY)
    assert {"AtSpot(man,key)", "WithObject(man,key)"} <= atoms(room.state) and (room.score, option.reward) == (100, 9.5)
    assert "WithoutObject(man,key)" not in atoms(room.state)
    option = carry_out(agent, room, DOOR)
    assert (room.score, option.reward, option.discount, room.over) == (400, 29.5, 0, True)


def test_a_fall_is_one_transition_that_ends_the_episode():
    room = Room(Args(), 0)
    room.reset(noops=0)
    room.choose(KEY)
    option = None
    while not option:
        before = room.steps
        move, option = room.step(4)  # walk left, off the platform
    steps = room.steps - before
    assert steps > 3 and room.over and room.ale.lives() == 5 and (option.reward, option.discount) == (-1.5, 0)
    assert move.reward == pytest.approx([sum(-0.1 * 0.98**t for t in range(steps)) - 5 * 0.98 ** (steps - 1)] * 6)
    assert not move.discount.any()


def test_an_option_lasts_500_steps():
    room = Room(Args(), 0)
    room.reset(noops=0)
    room.choose(KEY)
    options = [room.step(0)[1] for _ in range(500)]
    assert not any(options[:-1]) and options[-1].reward == -1.5 and room.over


def test_double_dqn_by_hand():
    online, target = torch.tensor([[1.0, 2], [5, 3], [0, 1]]), torch.tensor([[9.0, 4], [6, 8], [7, 7]])
    wanted = nsrl.double_dqn_target(torch.tensor([1.0, -1, 2]), torch.tensor([0.5, 0.9, 0]), online, target)
    assert wanted.tolist() == pytest.approx([1 + 0.5 * 4, -1 + 0.9 * 6, 2])


def test_the_controllers_target_by_hand():
    def network(obs):  # one location and two actions, worth 0.5 and 0.8 of the way from -5.1 to 9.9
        return torch.tensor([[[0.5, 0.8]]]).logit()

    batch = Transition(*map(torch.tensor, ([0], [0], [[-0.1]], [[0.98]], [0], [[1.0]])))
    wanted = (-0.1 + 0.98 * (-5.1 + 15 * 0.8) + 5.1) / 15 - 0.5 * (0.8 - 0.5)
    loss, error = nsrl.controller_loss(network, network, batch, gap=0.5)
    assert error.item() == pytest.approx(wanted - 0.5, abs=1e-6) and loss.item() == pytest.approx(np.log(2))


def test_replay_priorities_by_hand():
    replay, rng = Replay(3), np.random.default_rng(0)
    for i in range(3):
        replay.add(Transition(i, 0, 0.0, 0.0, 0))
    replay.update(np.arange(3), torch.tensor([0.999, -3.999, 24.999]))
    assert replay.priorities == pytest.approx([1, 2, 5])
    rows, batch = replay.sample(20_000, beta=1.0, rng=rng)
    assert np.bincount(rows) / 20_000 == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.01)
    assert np.bincount(batch.obs, batch.weight) / 20_000 == pytest.approx([1 / 3] * 3, abs=0.015)  # the bias is undone
    replay.add(Transition(3, 0, 0.0, 0.0, 0))  # replaces the oldest, at the highest priority yet
    assert replay.columns[0].tolist() == [3, 1, 2] and replay.priorities == pytest.approx([5, 2, 5])


def test_the_reasoner_is_that_of_blocks_world():
    ours, theirs = nsrl.Attention(), nsrl_blocks.Attention()
    theirs.load_state_dict(ours.state_dict(), strict=False)  # all but the head
    kappa = nsrl.multi_hop(STATES, *ours.attend(STATES))
    assert torch.equal(kappa, nsrl_blocks.multi_hop(STATES, *theirs.attend(STATES)))
    assert (kappa[:, KEY, nsrl.MAN] > 0).tolist() == [False, True] * 6  # it shows who holds the key


def test_rule_confidences_add_up_to_kappa():
    meta = nsrl.Attention()
    kappa = nsrl.multi_hop(STATES, *meta.attend(STATES))
    for state, goal in (0, KEY), (11, DOOR), (5, 4):
        total = sum(confidence for confidence, _ in nsrl.rules(meta, state, goal))
        assert total == pytest.approx(kappa[state, nsrl.MAN, goal].item(), rel=1e-4)


@pytest.mark.parametrize("kind", ["attention", "mlp"])
def test_the_meta_controller_learns_the_order(kind):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    learner, rng = nsrl.Learner(nsrl.make_meta(Args(kind)), nsrl.meta_loss, 100, 128, 1e-3), np.random.default_rng(0)
    for state, goal in np.ndindex(12, 6):  # options that never fail
        fetched, opened = goal == KEY and not state % 2, goal == DOOR and state % 2
        after = 2 * goal + (state % 2 or fetched)
        learner.replay.add(Transition(state, goal, -0.5 + 10 * fetched + 30 * opened, 0.9 * (not opened), int(after)))
    for step in range(500):
        learner.update(step / 1500, 16, rng)
    assert learner.network(STATES).argmax(1).tolist() == [KEY, DOOR] * 6


def test_the_controller_learns_to_climb_back_up():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    agent, room, rng = nsrl.Agent(Args()), Room(Args(), 0), np.random.default_rng(0)
    learner = nsrl.Learner(agent.controller, partial(nsrl.controller_loss, gap=0.7), 3000, 128, 2e-3)
    room.reset(noops=0)
    room.choose(KEY)
    for _ in range(2):
        room.step(5)  # down the ladder
    start = room.snapshot()
    for step in range(3000):
        if step % 15 == 0 or room.over:
            room.begin(*start)
            room.choose(KEY)
        learner.replay.add(room.step(rng.integers(8))[0]._replace(weight=np.ones(6)))
    for step in range(500):
        learner.update(step / 500, 16, rng)
    room.begin(*start)
    before = room.steps
    assert room.obs[1] <= 220 and carry_out(agent, room, NAMES.index("middle_ladder")).reward == -0.5
    assert room.steps - before <= 5


def test_the_pretrained_agent_scores_400_and_needs_its_meta_controller(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", "--load", str(AGENT), "--episodes", "4", "--gif", "--out", str(tmp_path)])
    nsrl.main(*nsrl.parse_args())
    assert results(tmp_path)["returns"] == [400] * 4 and np.mean(results(tmp_path)["untrained_meta_returns"]) < 200
    assert "Move(man,key) ← WithoutObject(man,key)" in (tmp_path / "rules.txt").read_text("utf-8")
    assert Image.open(tmp_path / "play.gif").n_frames > 100


def test_pixels_train_and_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(nsrl, "OPTION_STEPS", 10)
    settings = dict(controller="pixels", batch_size=2, num_envs=4, eval_frequency=0, episodes=1, out=tmp_path)
    nsrl.main(Args(total_timesteps=2100, **settings))
    before = nsrl.load(tmp_path / "agent.pt")[0].controller[1].weight
    with pytest.raises(ValueError, match="add --resume"):
        nsrl.main(Args(total_timesteps=2100, **settings))
    monkeypatch.setattr(sys, "argv", ["", "--resume", "--out", str(tmp_path), "--total-timesteps", "4500"])
    nsrl.main(*nsrl.parse_args())
    agent, args, figures = nsrl.load(tmp_path / "agent.pt")
    assert args.controller == "pixels" and figures["steps"] >= 4500
    assert 0 < (agent.controller[1].weight - before).abs().max() < 0.02
