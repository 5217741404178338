"""A Franka Panda and three cubes in PyBullet, with a camera that renders on the CPU."""

import tempfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pybullet as bullet
import pybullet_data

from groot_thor_ros.core.types import Array, Size
from groot_thor_ros.demo.task import COLOURS, CUBE, LIFTED, Scene

JOINTS = (*(f"panda_joint{number}" for number in range(1, 8)), "panda_finger_joint1")
STEP = 5_000_000
"""Nanoseconds of one physics step."""
LAG = 0.025
"""Seconds by which a joint trails a moving target."""
TINTS = 0.1 + 0.85 * np.eye(len(COLOURS))
"""RGB of each cube."""

_MOTORS = [0, 1, 2, 3, 4, 5, 6, 9, 10]
_FORCES = [87, 87, 87, 87, 12, 12, 12, 20, 20]
_GAINS = [STEP / (STEP + LAG * 1e9)] * len(_MOTORS)
_VIEWS = {"front": ((1.2, 0, 0.68), (0.5, 0, 0.06), 34), "onlooker": ((1.4, -0.7, 0.75), (0.38, 0.05, 0.25), 38)}
"""Where each camera is, what it looks at, and its vertical field of view in degrees."""


class Panda:
    """The arm is drawn from its coarse collision meshes, which is several times as fast, unless `detailed`."""

    def __init__(self, detailed: bool = False) -> None:
        self._in = {"physicsClientId": bullet.connect(bullet.DIRECT)}
        bullet.setGravity(0, 0, -9.81, **self._in)
        bullet.setPhysicsEngineParameter(fixedTimeStep=STEP / 1e9, deterministicOverlappingPairs=1, **self._in)
        self._box((0.7, 0.7, 0.05), (0.55, 0.55, 0.55), mass=0, place=(0.3, 0, -0.05))
        self._arm = self._load_arm(detailed)
        # The second finger mimics the first, as in the real hand.
        gear = bullet.createConstraint(
            self._arm, 9, self._arm, 10, bullet.JOINT_GEAR, (1, 0, 0), (0, 0, 0), (0, 0, 0), **self._in
        )
        bullet.changeConstraint(gear, gearRatio=-1, erp=0.1, maxForce=50, **self._in)
        self._cubes = [self._box((CUBE / 2,) * 3, tint, mass=0.1) for tint in TINTS]

    def reset(self, scene: Scene) -> None:
        self.pose(scene.joints, [(x, y, CUBE / 2, 0, 0, np.sin(a / 2), np.cos(a / 2)) for x, y, a in scene.cubes])

    def pose(self, joints: Array, cubes: Array | list) -> None:
        """Put everything at rest where `positions` and `cubes` once found it."""
        for motor, position in zip(_MOTORS, [*joints, joints[-1]], strict=True):
            bullet.resetJointState(self._arm, motor, position, **self._in)
        for body, cube in zip(self._cubes, cubes, strict=True):
            bullet.resetBasePositionAndOrientation(body, cube[:3], cube[3:], **self._in)

    def positions(self) -> Array:
        """Of JOINTS."""
        return np.array([state[0] for state in bullet.getJointStates(self._arm, _MOTORS[:-1], **self._in)])

    def cubes(self) -> Array:
        """[colours, 7]: each position and quaternion."""
        return np.array([sum(bullet.getBasePositionAndOrientation(body, **self._in), ()) for body in self._cubes])

    def lifted(self) -> str | None:
        """The colour of the cube that has been picked up, if any."""
        heights = self.cubes()[:, 2]
        return COLOURS[heights.argmax()] if heights.max() > LIFTED else None

    def step(self, targets: Array) -> None:
        """Let STEP pass while the motors drive JOINTS toward `targets`."""
        motors = {"targetPositions": [*targets, targets[-1]], "forces": _FORCES, "positionGains": _GAINS}
        bullet.setJointMotorControlArray(self._arm, _MOTORS, bullet.POSITION_CONTROL, **motors, **self._in)
        bullet.stepSimulation(**self._in)

    def render(self, size: Size, camera: str = "front") -> Array:
        """RGB uint8 [height, width, 3]."""
        eye, centre, degrees = _VIEWS[camera]
        pixels = bullet.getCameraImage(
            *size,
            bullet.computeViewMatrix(eye, centre, (0, 0, 1)),
            bullet.computeProjectionMatrixFOV(degrees, size.width / size.height, 0.1, 4),
            lightDirection=(1, -0.5, 2),
            renderer=bullet.ER_TINY_RENDERER,
            flags=bullet.ER_NO_SEGMENTATION_MASK,
            **self._in,
        )[2]
        return np.ascontiguousarray(np.asarray(pixels, np.uint8).reshape(size.height, size.width, 4)[..., :3])

    def close(self) -> None:
        bullet.disconnect(**self._in)

    def _box(self, half: tuple, colour: Array | tuple, mass: float, place: tuple = (0, 0, 0)) -> int:
        solid = bullet.createCollisionShape(bullet.GEOM_BOX, halfExtents=half, **self._in)
        look = bullet.createVisualShape(bullet.GEOM_BOX, halfExtents=half, rgbaColor=(*colour, 1), **self._in)
        body = bullet.createMultiBody(mass, solid, look, place, **self._in)
        bullet.changeDynamics(body, -1, lateralFriction=0.8, **self._in)
        return body

    def _load_arm(self, detailed: bool) -> int:
        folder = Path(pybullet_data.getDataPath()) / "franka_panda"
        tree = ElementTree.parse(folder / "panda.urdf")
        for mesh in tree.iter("mesh"):
            name = mesh.attrib["filename"].removeprefix("package://")
            mesh.set("filename", str(folder / (name if detailed else name.replace("visual", "collision"))))
        with tempfile.NamedTemporaryFile(suffix=".urdf") as file:
            tree.write(file.name)
            return bullet.loadURDF(file.name, useFixedBase=True, **self._in)
