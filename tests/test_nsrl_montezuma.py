import copy
import errno
import inspect
import json
import re
import runpy
import shutil
import signal
import sys
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from conftest import FIXTURES, PRETRAINED, ROOT, results, run_here
from PIL import Image

import nsrl_blocks
import nsrl_montezuma as nsrl
from nsrl_montezuma import DOOR, KEY, NAMES, PREDICATES, STATES, Args, Move, Replay, Room, Transition

AGENT = PRETRAINED / "MontezumaRevenge/agent.pt"
OLD_AGENT = FIXTURES / "nsrl_montezuma/attention-ram.pt"
TINY = dict(num_envs=1, batch_size=4, buffer_size=1000, episodes=1)
LEFT, DOWN = 4, 5
AT_START, AT_KEY = 0, 11  # symbolic states


@pytest.fixture
def quick(monkeypatch):
    """Learn at once, give up on an option early, and leave out the controller's solo trials."""
    monkeypatch.setattr(nsrl, "LEARNING_STARTS", 10)
    monkeypatch.setattr(nsrl, "OPTION_STEPS", 5)
    monkeypatch.setattr(nsrl, "MAX_DECISIONS", 2)
    monkeypatch.setattr(nsrl, "NOOPS", range(3))
    monkeypatch.setattr(nsrl, "reach", lambda *_: {})


def same(agent, other):
    return all(map(torch.equal, agent.parameters(), other.parameters()))


def attending(head, hops, lengths):
    """A meta-controller with this attention in every state. The hops that are left out attend to AtSpot."""
    meta = nsrl.NSRL(head)
    on_predicates = torch.tensor([[*hops, *[[1.0, 0, 0, 0, 0]] * (4 - len(hops))]] * 12)
    meta.reasoner.forward = lambda _: nsrl.Attention(on_predicates, torch.tensor([lengths] * 12))
    return meta


def atoms(state):
    return {f"{PREDICATES[p]}({NAMES[a]},{NAMES[b]})" for p, a, b in STATES[state].nonzero().tolist()}


def carry_out(agent, room, goal):
    room.choose(goal)
    while not (option := room.step(agent.act([room], np.random.default_rng(0))[0])[1]):
        pass
    return option


# ---- The game ----


def test_predicates_follow_the_emulator():
    agent, room = nsrl.load(AGENT).best, Room(Args(), 0)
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
        move, option = room.step(LEFT)  # off the platform
    steps = room.steps - before
    assert steps > 3 and room.over and room.ale.lives() == 5 and (option.reward, option.discount) == (-1.5, 0)
    assert move.reward == pytest.approx([sum(-0.1 * 0.98**t for t in range(steps)) - 5 * 0.98 ** (steps - 1)] * 6)
    assert not any(move.discount) and room.ended


def test_an_option_lasts_500_steps():
    room = Room(Args(), 0)
    room.reset(noops=0)
    room.choose(KEY)
    options = [room.step(0)[1] for _ in range(500)]
    assert not any(options[:-1]) and options[-1].reward == -1.5 and room.over and not room.ended


@pytest.mark.parametrize("action, cut_off", [(0, True), (LEFT, False)])
def test_a_stall_is_cut_off_and_a_death_is_not(monkeypatch, action, cut_off):
    monkeypatch.setattr(nsrl, "OPTION_STEPS", 40)
    agent, room = nsrl.Agent(Args()), Room(Args(), 0)
    agent.meta.forward = lambda _: torch.eye(6)[[KEY] * 12]
    agent.act = lambda *_: [action]
    for _ in range(2):  # a room's second episode counts from 0 too
        before = room.steps
        evaluation = nsrl.evaluate(agent, [room], 0, nsrl.Split(0, noops=range(7, 8)))
        assert evaluation.figures() == {"returns": [0], "lengths": [room.steps - before], "cut_off": [cut_off]}
        assert (evaluation.lengths == [7 + 40]) == cut_off
    assert evaluation.summary() == f"return 0.0, {int(cut_off)} of 1 cut off"


def test_the_archive_restores_the_latest_state_of_a_cell():
    archive, room, other = nsrl.Archive(), Room(Args(), 0), Room(Args(), 1)
    room.reset(noops=0)
    archive.add(room)
    for _ in range(5):  # the man stays in his cell, and the skull moves
        room.press(0)
    room.spot = DOOR
    archive.add(room)
    assert archive.cells == [(77 // 4, 235 // 4, 0)]

    other.reset(noops=0)
    other.score, other.over = 100, True
    assert other.ram != room.ram
    archive.restart(other, np.random.default_rng(0))
    assert (other.ram, other.obs, other.spot, other.score, other.over) == (room.ram, room.obs, DOOR, 0, False)
    room.press(DOWN)
    other.press(DOWN)
    assert other.ram == room.ram
    room.ram[nsrl.X], room.ram[nsrl.Y], room.ram[nsrl.INVENTORY] = 77, 235, 2  # with the key, it is another cell
    archive.add(room)
    assert len(archive.cells) == 2


def test_the_archive_favours_rare_cells_and_counts_restarts_as_visits():
    archive, room, rng = nsrl.Archive(), Room(Args(), 0), np.random.default_rng(0)
    room.reset(noops=0)
    for _ in range(4):
        archive.add(room)
    for _ in range(3):
        room.press(DOWN)
    archive.add(room)
    top, below = archive.cells
    visits, lower = Counter(archive.visits), 0
    assert visits == {top: 4, below: 1}
    for _ in range(500):
        archive.visits = Counter(visits)
        archive.restart(room, rng)
        lower += room.obs.y < 235
        assert archive.visits - visits == {below if room.obs.y < 235 else top: 1}
    assert lower / 500 == pytest.approx(1 / (1 + 1 / 4), abs=0.05)


def test_small_frames_show_only_what_has_moved():
    room = Room(Args(controller="pixels"), 0)
    room.reset(noops=0)
    for _ in range(8):
        room.press(DOWN)
    before, after = nsrl.to_tensor(room.obs).view(2, 32, 40)
    row, column = (308 - room.ram[nsrl.Y] - 52) // 4, room.ram[nsrl.X] // 4
    assert after[row + 2, column + 1] > 0 and not torch.equal(before, after)  # the man, half-way down the ladder
    assert not after[:, :3].any() and not after[:, 28:].any()  # walls, the rope, the right door and ladder


def test_the_replay_stores_each_frame_once():
    room, replay = Room(Args(paper=True), 0), Replay(10)
    room.reset(noops=3)
    room.choose(KEY)
    for _ in range(10):
        replay.add(room.step(DOWN)[0])
    frames = {id(frame): len(frame) for step in replay.transitions.values() for frame in step.obs + step.next_obs}
    assert sum(frames.values()) == (4 + 10) * 84 * 84


# ---- The losses ----


def test_double_dqn_by_hand():
    online, target = torch.tensor([[1.0, 2], [5, 3], [0, 1]]), torch.tensor([[9.0, 4], [6, 8], [7, 7]])
    wanted = nsrl.double_dqn_target(torch.tensor([1.0, -1, 2]), torch.tensor([0.5, 0.9, 0]), online, target)
    assert wanted.tolist() == pytest.approx([1 + 0.5 * 4, -1 + 0.9 * 6, 2])


def test_the_meta_controllers_loss_by_hand():
    online, target = torch.tensor([[1.0, 2], [5, 3]]), torch.tensor([[9.0, 4], [6, 8]])
    batch = Transition(*map(torch.tensor, ([0, 1], [1, 0], [1.0, 2], [0.5, 0], [1, 0], [3.0, 1])))
    loss, errors = nsrl.meta_loss(lambda _: online, lambda _: target, batch)
    assert errors.tolist() == [2 - (1 + 0.5 * 6), 5 - 2] and loss == (3 * 2**2 + 3**2) / 2


def test_the_controllers_loss_by_hand():
    """Two states, two locations and two actions. A value is a share of the way from -5.1 to 9.9."""
    online = torch.tensor([[[0.3, 0.6], [0.99, 0.5]], [[0.7, 0.2], [0.5, 0.5]]]).logit()
    target = torch.tensor([[[0.5, 0.9], [0.5, 0.5]], [[0.8, 0.95], [0.5, 0.5]]]).logit()
    batch = Transition(*map(torch.tensor, ([0], [0], [[-0.1, -5.1]], [[0.98, 0]], [1], [[3.0, 0]])))
    loss, error = nsrl.controller_loss(online.__getitem__, target.__getitem__, batch, gap=0.5)
    wanted = (-0.1 + 0.98 * (-5.1 + 15 * 0.8) + 5.1) / 15 - 0.5 * (0.9 - 0.5)
    cross_entropy = -wanted * np.log(0.3) - (1 - wanted) * np.log(0.7)
    assert loss.item() == pytest.approx(3 * cross_entropy / 2)
    assert error.item() == pytest.approx(wanted - 0.3)  # the second location is further out, but has no weight


def test_replay_priorities_by_hand():
    replay, rng = Replay(3), np.random.default_rng(0)
    for i in range(3):
        replay.add(Transition(i, 0, 0.0, 0.0, 0))
    replay.update(np.arange(3), torch.tensor([0.999, -3.999, 24.999]))
    assert replay.priorities == pytest.approx([1, 2, 5])
    rows, batch = replay.sample(5000, beta=1.0, rng=rng)
    assert np.bincount(rows) / 5000 == pytest.approx([1 / 8, 2 / 8, 5 / 8], abs=0.02)
    assert batch.weight.numpy() == pytest.approx(np.array([1, 1 / 2, 1 / 5])[batch.obs])  # divided by the greatest
    replay.add(Transition(3, 0, 0.0, 0.0, 0))  # replaces the oldest, at the highest priority yet
    assert [step.obs for step in replay.transitions.values()] == [3, 1, 2]
    assert replay.priorities == pytest.approx([5, 2, 5])


def test_32_bit_integers_as_on_windows():
    def update(integer):
        torch.manual_seed(0)
        agent, room, rng = nsrl.Agent(Args()), Room(Args(), 0), np.random.default_rng(0)
        controller = nsrl.Learner(agent.controller, partial(nsrl.controller_loss, gap=0.7), 9, 4, 1e-3)
        meta = nsrl.Learner(agent.meta, nsrl.meta_loss, 9, 4, 1e-3)
        room.reset(noops=0)
        room.choose(nsrl.START)
        for learner, transition in zip((controller, meta), room.step(0), strict=True):
            fields = {name: np.array(getattr(transition, name), integer) for name in ("obs", "action", "next_obs")}
            learner.replay.add(transition._replace(weight=np.ones_like(transition.reward), **fields))
        room.choose(KEY)
        room.obs = tuple(map(integer, room.obs))
        return agent.act([room], rng), controller.update(0, 16, rng), meta.update(0, 16, rng)

    assert update(np.int32) == update(np.int64)


@pytest.mark.parametrize("given", [{}, dict(controller="pixels"), dict(paper=True)])
def test_the_controllers_loss_stays_on_its_device(given):
    """torch's `meta` device holds no numbers, but like a GPU it refuses to mix with tensors on the CPU."""
    args = Args(**given)
    network, room, replay = nsrl.Agent(args).controller.to("meta"), Room(args, 0), Replay(1)
    room.reset(noops=0)
    room.choose(KEY)
    replay.add(room.step(0)[0]._replace(weight=np.ones(6)))
    _, batch = replay.sample(2, 1, np.random.default_rng(0))
    loss, errors = nsrl.controller_loss(network, network, Transition(*(field.to("meta") for field in batch)), 0.7)
    assert loss.is_meta and errors.shape == (2,)


# ---- The reasoner ----


@pytest.mark.parametrize("embed", [True, False])
def test_the_reasoner_is_that_of_blocks_world(embed):
    ours, theirs = nsrl.Reasoner(5, 8, embed), nsrl_blocks.Reasoner(5, 8, embed)
    for transformer in [*ours.over_predicates, ours.over_paths]:  # or all attention would be uniform
        transformer.query_key_value.reset_parameters()
    theirs.load_state_dict(ours.state_dict())
    attention, other = ours(STATES), theirs(STATES)
    assert all(map(torch.equal, attention, other))
    assert torch.equal(attention.on_chain((1, 4)), other.on_chain((1, 4)))
    assert torch.equal(nsrl.multi_hop(STATES, attention), nsrl_blocks.multi_hop(STATES, other))


@pytest.mark.parametrize("name", ["Transformer", "Reasoner", "multi_hop"])
def test_the_copies_read_the_same(name):
    assert inspect.getsource(getattr(nsrl, name)) == inspect.getsource(getattr(nsrl_blocks, name))


def test_values_are_log_kappa_by_hand():
    meta = attending(False, [[0.2, 0, 0.8, 0, 0], [0, 0, 0, 0.5, 0.5]], [0.5, 0.5, 0, 0])
    meta.head.state_values.data[AT_START] = 0.3
    kappa = [0.5 * 0.2, 0.5 * (0.2 * 0.5 + 0.8 * 0.5), 0, 0.5 * 0.8 * 0.5, 0.5 * 0.2 * 0.5, 0.5 * 0.8]
    values = meta(STATES)[AT_START]
    assert (values - 30).exp().tolist() == pytest.approx([entry / 0.4 for entry in kappa], rel=1e-4)

    batch = Transition(*map(torch.tensor, ([AT_START], [KEY], [28.0], [0.0], [AT_KEY], [1.0])))
    proved = nsrl.multi_hop(STATES, meta.reasoner(STATES))[:, nsrl.MAN].sum(dim=1)
    loss, _ = nsrl.meta_loss(meta, meta, batch)
    assert loss.item() == pytest.approx(2**2 - 0.003 * proved.log().mean().item(), abs=1e-4)


@pytest.mark.parametrize(
    "first_hop, first, second",
    [([0.2, 0.8, 0, 0, 0], "WithObject", "AtSpot"), ([0.8, 0.2, 0, 0, 0], "AtSpot", "WithObject")],
)
def test_the_printed_rules_follow_the_attention(first_hop, first, second):
    meta = attending(False, [first_hop, [0, 0, 0, 0.25, 0.75]], [0.2, 0.8, 0, 0])
    moves = Counter({Move(AT_KEY, DOOR): 3, Move(AT_START, KEY): 1})
    assert nsrl.explain(meta, moves) == [
        "At key, with the key (75% of moves): Move(man,door)",
        f"   80% of κ = 0.6  Move(man,door) ← {first}(man,key) ∧ KeyToDoor(key,door)",  # κ = 0.8 * 0.75
        f"   20% of κ = 0.6  Move(man,door) ← {second}(man,key) ∧ KeyToDoor(key,door)",
        "At middle_ladder, without the key (25% of moves): Move(man,key)",  # which nothing proves
    ]
    assert nsrl.agreement(meta, moves) == 0.75


def test_a_rule_that_needs_another_to_win_does_not_agree():
    meta = attending(False, [[0.5, 0.5, 0, 0, 0], [0, 0, 0, 0.4, 0.6]], [0, 1.0, 0, 0])
    assert meta(STATES)[AT_KEY].argmax() == DOOR  # by 0.3 + 0.3 against the ladder's 0.4
    assert nsrl.agreement(meta, Counter([Move(AT_KEY, DOOR)])) == 0


def test_a_heads_move_gets_rules_only_if_kappa_agrees():
    meta = attending(True, [[0, 1.0, 0, 0, 0], [0, 0, 0, 0, 1.0]], [0.2, 0.8, 0, 0])
    assert len(nsrl.rules(meta, AT_KEY, DOOR)) > 0 and nsrl.rules(meta, AT_KEY, KEY) == []


def test_rules_add_up_to_kappa_and_have_no_idle_atoms():
    meta = nsrl.NSRL(head=False)
    kappa = nsrl.multi_hop(STATES, meta.reasoner(STATES))
    for state, goal in (AT_START, KEY), (AT_KEY, DOOR), (5, 4):
        found = nsrl.rules(meta, state, goal)
        assert sum(rule.confidence for rule in found) == pytest.approx(kappa[state, nsrl.MAN, goal].item(), rel=1e-4)
        for rule in found:
            targets = ["man", *re.findall(r",(\w+)\)", rule.body)]
            assert re.findall(r"\((\w+),", rule.body) == targets[:-1] and len(set(targets)) == len(targets)


# ---- Learning ----


@pytest.mark.parametrize("kind", ["attention", "mlp"])
def test_the_meta_controller_learns_the_order(kind):
    torch.manual_seed(0)
    meta, rng = nsrl.make_meta(Args(meta=kind)), np.random.default_rng(0)
    learner = nsrl.Learner(meta, nsrl.meta_loss, 100, 128, 2e-3)
    for state, goal in np.ndindex(12, 6):  # options that never fail, at a lower pay, which is sooner learned
        fetched, opened = goal == KEY and not state % 2, goal == DOOR and state % 2
        after = 2 * goal + (state % 2 or fetched)
        learner.replay.add(Transition(state, goal, -0.5 + 3 * fetched + 9 * opened, 0.9 * (not opened), int(after)))
    for step in range(150):
        learner.update(step / 200, 4, rng)
    assert meta(STATES).argmax(1).tolist() == [KEY, DOOR] * 6
    if kind == "attention":
        assert nsrl.rules(meta, AT_START, KEY)[0].body == "WithoutObject(man,key)"


@pytest.mark.parametrize("controller", ["ram", "pixels"])
def test_the_controller_learns_to_climb_back_up(controller):
    torch.manual_seed(0)
    args = Args(controller=controller)
    agent, room, rng = nsrl.Agent(args), Room(args, 0), np.random.default_rng(0)
    learner = nsrl.Learner(agent.controller, partial(nsrl.controller_loss, gap=0.7), 800, 32, args.learning_rate)
    room.reset(noops=0)
    room.choose(KEY)
    for _ in range(2):
        room.step(DOWN)
    archive = nsrl.Archive()
    archive.add(room)
    for step in range(800):
        if step % 8 == 0 or room.over:
            archive.restart(room, rng)
            room.choose(KEY)
        learner.replay.add(room.step(rng.integers(8))[0]._replace(weight=np.ones(6)))
    for step in range(200):
        learner.update(step / 200, 8, rng)
    archive.restart(room, rng)
    before = room.steps
    assert room.ram[nsrl.Y] <= 220 and carry_out(agent, room, NAMES.index("middle_ladder")).reward == -0.5
    assert room.steps - before <= 5


def test_the_reasoner_learns_at_a_third_of_the_rate():
    torch.manual_seed(0)
    learner = nsrl.Learner(nsrl.NSRL(head=False), nsrl.meta_loss, 1, 1, 0.012)
    learner.replay.add(Transition(AT_START, DOOR, 9.5, 0.0, AT_KEY))
    learner.update(0.5, 16, np.random.default_rng(0))  # Adam's first step is its rate, here halved
    for part, step in ("head", 6e-3), ("reasoner", 2e-3):
        pairs = zip(
            getattr(learner.network, part).parameters(), getattr(learner.target, part).parameters(), strict=True
        )
        assert max((new - old).abs().max().item() for new, old in pairs) == pytest.approx(step, rel=0.01)


def test_the_pretrained_agent_scores_400_and_needs_its_meta_controller(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(nsrl, "ZOOM", 1)  # a smaller film is sooner made
    nsrl.main(Args(load=str(AGENT), episodes=1, gif=True, out=str(tmp_path)))
    assert "400 in 1 of 1 episodes; 0 cut off" in capsys.readouterr().out
    runpy.run_path(str(ROOT / "benchmarks/nsrl_ablations.py"))["main"]([tmp_path])
    figures = results(tmp_path)
    assert figures["returns"] == [400] and figures["cut_off"] == [False] and figures["reached"]["key"] == 1
    assert 150 < figures["lengths"][0] < 300 and figures["untrained_meta_returns"] == [0] and figures["agreement"] == 1
    assert figures["late_start_returns"] == [400]
    assert Image.open(tmp_path / "play.gif").n_frames > 100
    assert (tmp_path / "rules.txt").read_text("utf-8") in (ROOT / "docs/nsrl_montezuma.md").read_text("utf-8")


def test_the_pretrained_pixel_agent_scores_400():
    path = AGENT.with_name("pixels.pt")
    room = Room(Args(load=path), 0)
    assert nsrl.evaluate(nsrl.load(path).best, [room], 0, nsrl.TEST).returns == [400] and room.pixels


# ---- Keeping the best agent, and resuming ----


def script_the_selection(monkeypatch, outcomes):
    """Give the selection's evaluations these scores and stalls, in turn. Returns copies of the agents that played."""
    evaluate, played, outcomes = nsrl.evaluate, [], iter(outcomes)

    def scripted(agent, rooms, seed, split):
        evaluation = evaluate(agent, rooms, seed, split)
        if split != nsrl.SELECTION:
            played.append(agent)
            return evaluation
        played.append(copy.deepcopy(agent))
        score, cut_off = next(outcomes)
        return evaluation._replace(returns=[score], cut_off=[cut_off])

    monkeypatch.setattr(nsrl, "evaluate", scripted)
    return played


@pytest.mark.parametrize(
    "outcomes, winner",
    [
        ([(100, False), (400, False), (100, False)], 1),
        ([(100, False), (100, True), (100, True)], 0),  # a stall loses a tie
        ([(100, True), (100, False), (100, False)], 2),  # and otherwise the later agent wins it
    ],
)
def test_the_best_agent_is_kept_and_scored(tmp_path, monkeypatch, quick, outcomes, winner):
    played = script_the_selection(monkeypatch, outcomes)
    nsrl.main(Args(total_timesteps=55, eval_frequency=20, out=tmp_path, **TINY))  # the third is the final agent's
    *candidates, scored = played
    run, figures = nsrl.load(tmp_path / "agent.pt"), results(tmp_path)
    assert [same(run.best, agent) for agent in candidates] == [i == winner for i in range(3)]
    assert same(scored, run.best) and same(run.last, candidates[2])
    assert figures["best_steps"] == figures["curve"][winner]["steps"]


def test_a_resumed_run_learns_on_from_the_last_agent_and_keeps_the_best(tmp_path, monkeypatch, quick):
    played = script_the_selection(monkeypatch, [(400, False), (0, False), (400, False), (100, False)])
    nsrl.main(Args(total_timesteps=40, eval_frequency=20, out=tmp_path, **TINY))
    best, last, _ = played
    train = nsrl.train

    def checked_train(run, args, out):
        assert same(run.last, last) and not same(run.last, best)
        assert not (out / "results.json").exists() and not (out / "rules.txt").exists()  # they would be stale
        train(run, args, out)

    monkeypatch.setattr(nsrl, "train", checked_train)
    nsrl.main(Args(resume=True, total_timesteps=60, out=tmp_path))
    run = nsrl.load(tmp_path / "agent.pt")
    assert same(run.best, best) and not same(run.last, last) and run.steps >= 60
    assert [point["returns"] for point in run.curve] == [[400], [0], [100]] and run.best_steps == run.curve[0]["steps"]


def test_every_step_that_learns_or_selects_is_counted(tmp_path, monkeypatch, quick, capsys):
    presses, press = [], Room.press
    monkeypatch.setattr(Room, "press", lambda room, action: presses.append(action) or press(room, action))
    nsrl.main(Args(total_timesteps=30, eval_frequency=25, out=tmp_path, **TINY))
    scoring = sum(results(tmp_path)["lengths"])
    nsrl.main(Args(resume=True, total_timesteps=50, out=tmp_path))
    figures = results(tmp_path)
    assert figures["total_steps"] == len(presses) - scoring - sum(figures["lengths"])
    assert 50 <= figures["steps"] == figures["total_steps"] - figures["selection_steps"] < figures["total_steps"]
    assert f"Steps: {figures['total_steps']}," in capsys.readouterr().out


def test_selection_and_the_final_score_share_no_episode(quick):
    def episodes(split):
        rooms = nsrl.make_rooms(Args(episodes=2), split)
        waits = set()
        for room in rooms:
            room.reset = lambda noops, reset=room.reset: (waits.add(noops), reset(noops))
        for seed in range(10):
            nsrl.evaluate(agent, rooms, seed, split)
        return {room.ale.getInt("random_seed") for room in rooms}, waits

    agent = nsrl.Agent(Args())
    for selected, scored in zip(episodes(nsrl.SELECTION), episodes(nsrl.TEST), strict=True):
        assert len(selected) > 1 and len(scored) > 1 and selected.isdisjoint(scored)


def test_the_papers_networks_train_and_resume(tmp_path, quick):
    args = Args(paper=True, total_timesteps=20, eval_frequency=0, device="cpu", out=tmp_path, **TINY)
    nsrl.main(args)
    before = nsrl.load(tmp_path / "agent.pt").last.controller[1].weight
    with pytest.raises(ValueError, match="agent.pt exists"):
        nsrl.main(args)
    nsrl.main(Args(resume=True, total_timesteps=50, out=tmp_path))
    run = nsrl.load(tmp_path / "agent.pt")
    assert results(tmp_path)["args"]["controller"] == "pixels" and run.steps >= 50 and run.selection_steps == 0
    assert 0 < (run.best.controller[1].weight - before).abs().max() < 0.004


def test_sigterm_saves_as_ctrl_c_does(tmp_path, monkeypatch):
    monkeypatch.setattr("tqdm.tqdm.update", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="Interrupted.*--resume"):
        run_here("nsrl_montezuma.py", "--num-envs", 1, "--out", tmp_path)
    assert nsrl.load(tmp_path / "agent.pt").steps > 0


def test_a_folder_in_use_is_refused_and_left_alone(tmp_path):
    shutil.copy(OLD_AGENT, tmp_path / "agent.pt")
    (tmp_path / "results.json").touch()
    with nsrl.claim_folder(tmp_path), pytest.raises(ValueError, match="another run is writing"):
        nsrl.main(Args(resume=True, out=tmp_path))
    assert (tmp_path / "results.json").exists()


def test_after_a_full_disk_the_same_command_works(tmp_path, monkeypatch, quick):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    args = Args(load=OLD_AGENT, episodes=1, out=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(nsrl, "save_results", full)
        nsrl.main(args)
    nsrl.main(args)
    assert results(tmp_path)["steps"] == 25021


# ---- Arguments and files ----


@pytest.mark.parametrize(
    "flags, given, steps",
    [
        ([], {}, 200_000),
        (["--paper"], dict(paper=True), 1_800_000),
        (["--controller", "pixels"], dict(controller="pixels"), 400_000),
        (["--load", str(OLD_AGENT)], dict(load=OLD_AGENT), 300_000),
    ],
)
def test_presets_are_seen_by_main_and_by_help(monkeypatch, capsys, flags, given, steps):
    assert Args(**given).total_timesteps == steps
    monkeypatch.setattr(sys, "argv", ["", *flags, "--batch-size", "7"])
    assert nsrl.parse_args() == Args(batch_size=7, **given)
    monkeypatch.setattr(sys, "argv", ["", *flags, "--help"])
    with pytest.raises(SystemExit):
        nsrl.parse_args()
    assert str(steps) in capsys.readouterr().out


@pytest.mark.parametrize(
    "given, message",
    [
        (dict(num_envs=10**9), "--num-envs must be between"),
        (dict(buffer_size=10**12), "--buffer-size must be between"),
        (dict(controller="pixels", buffer_size=5_000_000), "with pixels, --buffer-size"),
        (dict(batch_size=10**9), "--batch-size must be between"),
        (dict(gap=float("nan")), "--gap must be between"),
        (dict(meta="Attention"), "--meta must be"),
        (dict(device="gpu"), "no device 'gpu'"),
        (dict(device="cuda:99"), "no device 'cuda:99'"),
        (dict(load=OLD_AGENT, meta="mlp"), "trained with --meta attention"),
        (dict(load=OLD_AGENT, head=False), "trained with --head True"),
        (dict(load=OLD_AGENT, paper=True), "trained with --paper False"),
        (dict(load=OLD_AGENT, resume=True), "--resume needs"),
    ],
)
def test_bad_arguments_create_nothing(tmp_path, given, message):
    with pytest.raises(ValueError, match=message):
        nsrl.main(Args(out=tmp_path / "run", **given))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["attention-ram", "mlp-pixels", "attention-pixels"])  # formats 1, 1 and 2
def test_every_format_opens_whole(name):
    path = FIXTURES / f"nsrl_montezuma/{name}.pt"
    run, args = nsrl.load(path), Args(load=path)
    assert (f"{args.meta}-{args.controller}", args.sticky, args.seed) == (name, 0.25, 3)
    assert (run.steps, run.best_steps, run.selection_steps, run.train_seconds) == (25021, 25021, 0, 20.5)
    assert run.curve == [{"steps": 25021, "returns": [0, 100]}] and same(run.best, run.last)

    expected = json.loads((FIXTURES / "nsrl_montezuma/values.json").read_text())[name]
    room = Room(args, 0)
    room.reset(noops=3)
    logits = run.best.controller(torch.from_numpy(np.array([room.obs])))
    assert run.best.meta(STATES)[11].tolist() == pytest.approx(expected["meta"], abs=1e-3)
    assert logits[0, KEY].tolist() == pytest.approx(expected["controller"], abs=1e-3)


def test_format_1_resumes(tmp_path, quick):
    shutil.copy(OLD_AGENT, tmp_path / "agent.pt")
    nsrl.main(Args(resume=True, total_timesteps=25_050, out=tmp_path, **TINY))
    first, second = results(tmp_path)["curve"]
    assert first["steps"] == 25_021 and second["steps"] >= 25_050


def test_format_1_saved_again_has_the_same_values(tmp_path):
    run = nsrl.load(OLD_AGENT)
    nsrl.save(tmp_path / "agent.pt", run, Args(load=OLD_AGENT))
    assert torch.equal(nsrl.load(tmp_path / "agent.pt").best.meta(STATES), run.best.meta(STATES))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"format": 3}, "has format 3, and this release reads formats 1 and 2"),
        ({"format": "1"}, "has format '1', which is not a whole number"),
        ({"args": {"game": "Pong"}}, "is not a checkpoint of nsrl_montezuma.py"),
        ({"args": {"controller": "ram", "seed": "one"}}, "has the setting seed = 'one'"),
        ({"args": {"controller": "pixels"}}, "do not fit together"),
        ({"steps": None}, "do not fit together"),
    ],
)
def test_a_bad_checkpoint_is_refused_for_its_cause(tmp_path, change, message):
    torch.save(torch.load(OLD_AGENT) | change, tmp_path / "agent.pt")
    with pytest.raises(ValueError, match=message):
        nsrl.main(Args(load=tmp_path / "agent.pt", out=tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_a_damaged_file_is_told_from_one_of_another_kind(tmp_path):
    for data, message in (OLD_AGENT.read_bytes()[:1000], "is damaged"), (b"GIF89a", "is not a checkpoint"):
        (tmp_path / "agent.pt").write_bytes(data)
        with pytest.raises(ValueError, match=message):
            nsrl.load(tmp_path / "agent.pt")
