"""End-effector poses as checkpoints store them: a translation followed by a rotation."""

from enum import Enum

import numpy as np

from groot_thor_ros.core.types import Array

# Small products with these cost a tenth of numpy's `sum` and `cross`, and poses are decoded in every call.
_SUM = np.ones((3, 1))
_CROSS = np.cross(np.eye(3)[:, None], np.eye(3)).reshape(9, 3)


class PoseFormat(Enum):
    XYZ_ROT6D = 9
    """The first two rows of the rotation matrix."""
    XYZ_ROTVEC = 6
    """Axis times angle, in radians."""

    @property
    def width(self) -> int:
        return self.value

    def split(self, poses: Array) -> tuple[Array, Array]:
        """Poses [..., width] as positions [..., 3] and rotation matrices [..., 3, 3]."""
        to_matrix = rot6d_to_matrix if self is PoseFormat.XYZ_ROT6D else rotvec_to_matrix
        return poses[..., :3], to_matrix(poses[..., 3:])

    def join(self, positions: Array, rotations: Array) -> Array:
        from_matrix = matrix_to_rot6d if self is PoseFormat.XYZ_ROT6D else matrix_to_rotvec
        return np.concatenate([positions, from_matrix(rotations)], axis=-1)

    def absolute(self, poses: Array, reference: Array) -> Array:
        """Poses [n, width] given in the frame of `reference`, moved into the frame it is given in."""
        positions, rotations = self.split(np.concatenate([reference[None], poses]))
        return self.join(positions[0] + positions[1:] @ rotations[0].T, rotations[0] @ rotations[1:])

    def relative(self, poses: Array, reference: Array) -> Array:
        """The inverse of `absolute`."""
        positions, rotations = self.split(np.concatenate([reference[None], poses]))
        return self.join((positions[1:] - positions[0]) @ rotations[0], rotations[0].T @ rotations[1:])


def rot6d_to_matrix(rows: Array) -> Array:
    """Gram-Schmidt. Rows that span no plane give NaN, which callers report."""
    matrices = np.empty((*rows.shape[:-1], 3, 3))
    with np.errstate(invalid="ignore", divide="ignore"):
        matrices[..., 0, :] = first = _unit(rows[..., :3])
        matrices[..., 1, :] = second = _unit(rows[..., 3:] - (first * rows[..., 3:]) @ _SUM * first)
    matrices[..., 2, :] = (first[..., :, None] * second[..., None, :]).reshape(*first.shape[:-1], 9) @ _CROSS
    return matrices


def matrix_to_rot6d(matrices: Array) -> Array:
    return matrices[..., :2, :].reshape(*matrices.shape[:-2], 6)


def rotvec_to_matrix(vectors: Array) -> Array:
    angle = np.linalg.norm(vectors, axis=-1, keepdims=True)
    axis_sine = vectors * np.sinc(angle / (2 * np.pi)) / 2
    return quaternion_to_matrix(np.concatenate([axis_sine, np.cos(angle / 2)], axis=-1))


def matrix_to_rotvec(matrices: Array) -> Array:
    """The angle lies in [0, pi]."""
    quaternions = matrix_to_quaternion(matrices)
    angle = 2 * np.arctan2(np.linalg.norm(quaternions[..., :3], axis=-1, keepdims=True), quaternions[..., 3:])
    return quaternions[..., :3] * 2 / np.sinc(angle / (2 * np.pi))


def quaternion_to_matrix(quaternions: Array) -> Array:
    """Quaternions are (x, y, z, w), as in ROS; their length does not matter."""
    x, y, z, w = np.moveaxis(_unit(quaternions), -1, 0)
    rows = [
        *(1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)),
        *(2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)),
        *(2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)),
    ]
    return np.stack(rows, axis=-1).reshape(*quaternions.shape[:-1], 3, 3)


def matrix_to_quaternion(matrices: Array) -> Array:
    """Unit quaternions (x, y, z, w) with w >= 0."""
    # Build 4 q q^T, and read q off the row with the largest diagonal, which is never near zero.
    transposed = np.swapaxes(matrices, -1, -2)
    trace = np.trace(matrices, axis1=-2, axis2=-1)[..., None, None]
    outer = np.empty((*matrices.shape[:-2], 4, 4))
    outer[..., :3, :3] = matrices + transposed + (1 - trace) * np.eye(3)
    outer[..., :3, 3] = outer[..., 3, :3] = (matrices - transposed)[..., [2, 0, 1], [1, 2, 0]]
    outer[..., 3:, 3:] = 1 + trace
    best = np.diagonal(outer, axis1=-2, axis2=-1).argmax(-1)
    quaternions = _unit(np.take_along_axis(outer, best[..., None, None], axis=-2)[..., 0, :])
    return np.where(quaternions[..., 3:] < 0, -quaternions, quaternions)


def _unit(vectors: Array) -> Array:
    return vectors / np.sqrt((vectors * vectors).sum(-1, keepdims=True))
