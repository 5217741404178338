"""What `act` takes, refuses and promises."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import edit

from groot_thor_ros import BackendError, InputError, Prefix, load_policy
from groot_thor_ros.checkpoint.spec import read_spec
from groot_thor_ros.core.types import Size

DROID = "oxe_droid_relative_eef_relative_joint"
SIZES = {"front": (64, 48), "wrist": (128, 96)}


@pytest.fixture(scope="module")
def policy(tiny_checkpoint):
    return load_policy(tiny_checkpoint, embodiment="new_embodiment", backend="torch")


@pytest.fixture(scope="module")
def droid(tiny_checkpoint):
    return load_policy(tiny_checkpoint, embodiment=DROID, backend="torch")


def test_seeds_repeat_and_calls_leave_nothing_behind(policy):
    observation = policy.example(SIZES)
    first = policy.act(observation, seed=1)
    assert {key: (x.shape, x.dtype) for key, x in first.items()} == {
        "single_arm": ((16, 5), np.float32),
        "gripper": ((16, 1), np.float32),
    }
    others = policy.act(observation, seed=2), policy.act(observation), policy.act(observation)
    assert len({actions["single_arm"].tobytes() for actions in (first, *others)}) == 4
    np.testing.assert_array_equal(policy.act(observation, seed=1)["single_arm"], first["single_arm"])


def test_arrays_in_any_layout(policy):
    observation = policy.example(SIZES)
    images = {key: np.asfortranarray(x[0, ::-1])[::-1] for key, x in observation.images.items()}
    loose = replace(observation, images=images, state={key: x[0].tolist() for key, x in observation.state.items()})
    np.testing.assert_array_equal(policy.act(loose, seed=0)["gripper"], policy.act(observation, seed=0)["gripper"])


def test_frames_go_by_time_and_then_by_camera(droid):
    def frames(*values):
        return [np.full((8, 8, 3), value, np.uint8) for value in values]

    images = {"wrist_image_left": frames(2, 4), "exterior_image_1_left": np.stack(frames(1, 3))}
    request = droid.encode(replace(droid.example(SIZES), images=images))
    assert [frame.max() for frame in request.frames] == [1, 2, 3, 4]


def test_scaling_by_hand(policy):
    """The training range is plus or minus 1, so its percentiles are 0.98; step i reaches 0.2 (i + 1) / 16."""
    observation = replace(policy.example(SIZES), state={"single_arm": [0.49, -0.98, 5, 0, 0], "gripper": 0.245})
    np.testing.assert_allclose(policy.encode(observation).state[:8], [0.5, -1, 1, 0, 0, 0.25, 0, 0], atol=1e-7)
    actions = policy.decode(np.tile(np.float32([0.5, -7, 0, 0, 0, 3] + [9] * 126), (40, 1)), observation)
    np.testing.assert_allclose(actions["single_arm"][7], [0.54, -1.08, 5, 0, 0], atol=1e-6)
    np.testing.assert_allclose(actions["gripper"], 0.98)


@given(seed=st.integers(0, 1000), overlap=st.integers(1, 30), data=st.data())
def test_frozen_steps_keep_their_absolute_targets(droid, seed, overlap, data):
    """The arm has moved on since the last chunk, and its steps have shifted."""
    random, frozen = np.random.default_rng(seed), data.draw(st.integers(0, overlap))
    before = droid.example(dict.fromkeys(droid.embodiment.cameras, (32, 32)))
    last = droid.decode(random.uniform(-0.02, 0.02, droid.noise_shape).astype(np.float32), before)
    now = replace(before, state={key: last[key][0] for key in before.state})
    targets = {key: x[1 : overlap + 1] for key, x in last.items()}
    request = droid.encode(now, seed=seed, prefix=Prefix(targets, frozen))
    assert (request.gain[:frozen] == 0).all() and (request.gain[overlap:] == 1).all()
    assert (np.diff(request.gain[max(frozen - 1, 0) : overlap + 1]) > 0).all()
    for key, values in droid.decode(request.start, now).items():
        np.testing.assert_allclose(values[:overlap], targets[key], atol=1e-5)


def test_the_sampler_leaves_frozen_steps_alone(policy):
    observation = policy.example(SIZES)
    last = policy.act(observation, seed=0)
    new = policy.act(observation, seed=1, prefix=Prefix({key: x[:8] for key, x in last.items()}, frozen=3))
    gap = np.abs(new["single_arm"] - last["single_arm"]).max(axis=1)
    assert gap[:3].max() < 1e-6 < gap[3:].min()


IMAGE = np.zeros((48, 64, 3), np.uint8)
STATE = {"single_arm": np.zeros(5), "gripper": np.zeros(1)}
BAD = {
    r"camera 'wrist' is missing: expected \['front', 'wrist'\]": {"images": {"front": IMAGE}},
    "expected RGB uint8 .* given float64": {"images": {"front": IMAGE / 255, "wrist": IMAGE}},
    r"given uint8 \[3, 48, 64\]": {"images": {"front": IMAGE.transpose(2, 0, 1), "wrist": IMAGE}},
    "expected 1 frames, oldest first, given 2": {"images": {"front": [IMAGE, IMAGE], "wrist": IMAGE}},
    "differ in aspect ratio": {"images": {"front": IMAGE[:, :48], "wrist": IMAGE}},
    "2 to 8192 pixels a side": {"images": {"front": IMAGE[:0], "wrist": IMAGE}},
    "tokens; the limit is 4096": {"images": dict.fromkeys(SIZES, np.zeros((2, 8000, 3), np.uint8))},
    "state 'gripper' is missing": {"state": {"single_arm": np.zeros(5)}},
    r"'single_arm': expected shape \[5\], given \[6\]": {"state": STATE | {"single_arm": np.zeros(6)}},
    "state 'gripper' is not finite": {"state": STATE | {"gripper": [np.inf]}},
    "must be an array of numbers": {"state": STATE | {"gripper": "open"}},
    "513 tokens; the limit is 512": {"instruction": " cube" * 513},
    "the limit is 8192": {"instruction": "?" * 10**7},
    "must be text": {"instruction": None},
    "not valid Unicode": {"instruction": "\udc80"},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_observations_are_named(message, policy):
    with pytest.raises(InputError, match=message):
        policy.act(replace(policy.example(SIZES), **BAD[message]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": np.zeros((16, 6))}, r"expected shape \[40, 132\]"),
        ({"noise": np.zeros((40, 132)), "seed": 1}, "not both"),
        ({"prefix": Prefix({"single_arm": np.zeros((4, 5))}, 1)}, "prefix action 'gripper' is missing"),
        ({"prefix": Prefix({"single_arm": np.zeros((4, 5)), "gripper": np.zeros((4, 1))}, 5)}, "cannot freeze 5"),
        ({"prefix": Prefix({"single_arm": np.zeros((17, 5))}, 1)}, "a chunk only 16"),
    ],
)
def test_bad_options_are_named(options, message, policy):
    with pytest.raises(InputError, match=message):
        policy.act(policy.example(SIZES), **options)


def test_an_infinite_output_is_not_clipped_into_an_action(policy):
    with pytest.raises(BackendError, match="non-finite"):
        policy.decode(np.full(policy.noise_shape, np.inf), policy.example(SIZES))


def test_a_state_that_is_no_rotation(droid):
    observation = droid.example(dict.fromkeys(droid.embodiment.cameras, (32, 32)))
    with pytest.raises(InputError, match="state 'eef_9d' is no rotation"):
        droid.act(replace(observation, state={**observation.state, "eef_9d": np.zeros(9)}))


def test_letterboxing_can_be_overridden_both_ways(checkpoint_copy):
    def seen(**options):
        return read_spec(checkpoint_copy, embodiment="new_embodiment", **options).images.model_size([Size(640, 360)])

    assert (seen(), seen(letterbox=True)) == ((128, 64), (64, 64))
    edit(checkpoint_copy / "processor_config.json", "processor_kwargs", letter_box_transform=True)
    assert (seen(), seen(letterbox=False)) == ((64, 64), (128, 64))


def test_warm_up_tells_the_time_of_the_call_alone(policy, monkeypatch):
    observation = policy.example(SIZES)
    spent = []
    monkeypatch.setattr("groot_thor_ros.core.timing.time", SimpleNamespace(perf_counter=lambda: sum(spent)))
    monkeypatch.setattr(policy, "example", lambda sizes: spent.append(1.0) or observation)
    monkeypatch.setattr(policy, "act", lambda observation: spent.append(0.25))
    assert policy.warm_up(SIZES) == 0.25
