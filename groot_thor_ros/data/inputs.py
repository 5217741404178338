"""What of a bag a robot's node would have listened to."""

from collections.abc import Collection, Iterator

from groot_thor_ros.control.problems import SECOND
from groot_thor_ros.control.robot import MESSAGE_TYPES, Robot
from groot_thor_ros.control.tuning import NODE_NAME
from groot_thor_ros.core.errors import InputError
from groot_thor_ros.data.bag import Bag
from groot_thor_ros.data.clock import Message

STRING = "std_msgs/msg/String"
LONGEST_SILENCE = 15 * SECOND
"""Longer than any time-out. Nothing happens in the rest of a gap, so it can be skipped."""


def node_topic(bag: Bag, name: str, kind: str) -> str | None:
    """The node's topic `~/name`, in whatever namespace it was recorded."""
    found = [topic for topic, held in bag.types.items() if held == kind and topic.endswith(f"/{name}")]
    found = [topic for topic in found if topic.endswith(f"/{NODE_NAME}/{name}")] or found
    if len(found) > 1:
        raise InputError(f"{bag.path} has several topics that could be ~/{name}: {', '.join(found)}")
    return found[0] if found else None


def recorded_urdf(bag: Bag) -> str:
    """Empty if the bag has none."""
    topics = [topic for topic, kind in bag.types.items() if kind == STRING and topic.endswith("/robot_description")]
    return next((message.value.data for message in bag.messages(topics)), "") if topics else ""


def require_inputs(bag: Bag, inputs: dict[str, str]) -> None:
    """Check that the bag has these of a robot's `inputs`, and take up their clock."""
    bag.require({topic: MESSAGE_TYPES[kind] for topic, kind in inputs.items()})
    bag.follow_clock_of(inputs)


class Inputs:
    """`instruction` is the one in force. If one is given, it takes the place of those recorded."""

    def __init__(self, bag: Bag, robot: Robot, instruction: str | None = None) -> None:
        self.topics = robot.inputs
        require_inputs(bag, self.topics)
        self.bag, self._given = bag, instruction
        self._instruction_topic = None if instruction else node_topic(bag, "instruction", STRING)
        if not instruction and not self._instruction_topic:
            raise InputError(f"{bag.path} has no /{NODE_NAME}/instruction topic: give --instruction TEXT")
        self.instruction = instruction or ""

    def messages(self, more: Collection[str] = ()) -> Iterator[Message]:
        """From the start: those of the inputs and of `more` topics, and instructions once they are in force."""
        self.instruction = self._given or ""
        for message in self.bag.messages([*self.topics, *more, *filter(None, [self._instruction_topic])]):
            if message.topic == self._instruction_topic:
                self.instruction = message.value.data.strip()
            yield message
