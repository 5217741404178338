"""Rotations against SciPy's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from groot_thor_ros.core import poses
from groot_thor_ros.core.poses import PoseFormat

seeds = st.integers(0, 2**32 - 1)
angles = st.sampled_from([0, 1e-9, 1e-4, np.pi - 1e-7]) | st.floats(0, np.pi - 1e-7)


def rotvec(seed, angle):
    axis = np.random.default_rng(seed).normal(size=3)
    return axis / np.linalg.norm(axis) * angle


@given(seeds, angles)
def test_conversions(seed, angle):
    vector = rotvec(seed, angle)
    rotation = Rotation.from_rotvec(vector)
    matrix = rotation.as_matrix()
    np.testing.assert_allclose(poses.rotvec_to_matrix(vector), matrix, atol=1e-12)
    np.testing.assert_allclose(poses.matrix_to_rotvec(matrix), vector, atol=1e-9)
    np.testing.assert_allclose(poses.matrix_to_quaternion(matrix), rotation.as_quat(canonical=True), atol=1e-12)
    np.testing.assert_allclose(poses.quaternion_to_matrix(-3 * rotation.as_quat()), matrix, atol=1e-12)
    skewed = np.concatenate([2 * matrix[0], 0.5 * matrix[1] + 0.3 * matrix[0]])
    np.testing.assert_allclose(poses.rot6d_to_matrix(skewed), matrix, atol=1e-12)


@pytest.mark.parametrize("layout", PoseFormat)
@given(seed=seeds)
def test_a_relative_pose_is_in_the_frame_of_its_reference(layout, seed):
    random = np.random.default_rng(seed)
    positions, rotations = random.normal(size=(5, 3)), Rotation.from_quat(random.normal(size=(5, 4)))
    reference, *steps = layout.join(positions, rotations.as_matrix())
    absolute = layout.absolute(np.array(steps), reference)
    expected = layout.join(positions[0] + rotations[0].apply(positions[1:]), (rotations[0] * rotations[1:]).as_matrix())
    np.testing.assert_allclose(absolute, expected, atol=1e-9)
    np.testing.assert_allclose(layout.relative(absolute, reference), steps, atol=1e-9)
