"""The action ~/run, and the services ~/finish and ~/judge. They outlive a cleanup, so that every goal is answered."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from rclpy.action import CancelResponse
from rclpy.action.server import ServerGoalHandle
from rclpy.node import Node
from std_srvs.srv import SetBool

from groot_thor_ros.control.loop import Phase
from groot_thor_ros.control.problems import Cause, Problem
from groot_thor_ros.control.tasks import Goal, Outcome, Task
from groot_thor_ros.core.errors import InputError
from groot_thor_ros.ros.client_watch import ClientWatch
from groot_thor_ros.ros.interfaces import RunPolicy
from groot_thor_ros.ros.internals import DeferredActionServer
from groot_thor_ros.ros.runner import STOP_WAIT
from groot_thor_ros.ros.session import Session

_AS_ASKED = Cause.TIMEOUT, Cause.SETTLED, Cause.FINISHED
"""A goal that ends in one of these ways succeeds, whatever its outcome."""
_NOT_ACTIVE = Problem(Cause.NOT_ACTIVE, "the node was not active when the goal came: send it again once it is")


@dataclass(eq=False)
class _OpenGoal:
    """One whose result has not been sent."""

    handle: ServerGoalHandle
    task: Task
    answer_by: float | None = None
    """On the steady clock, from when its task has ended: a stop or a disk that takes longer is not waited for."""


class TaskServer:
    """All but `_wake` runs in the executor, so that no tick waits for a client."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._session: Session | None = None
        self._goals: tuple[_OpenGoal, ...] = ()
        self._ended = node.create_guard_condition(self._answer_ended_goals)
        self.answered_at = -float("inf")
        """When the last result was queued, on the steady clock. The executor sends it."""
        node.create_service(SetBool, "~/finish", self._on_finish)
        node.create_service(SetBool, "~/judge", self._on_judge)
        if RunPolicy:
            action = node.resolve_service_name("~/run")
            self._clients = ClientWatch(node, RunPolicy, action)
            self._server = DeferredActionServer(node, RunPolicy, action, self._on_goal, self._on_cancel)

    def attach(self, session: Session) -> None:
        self._session = session
        session.runner.after_call.append(self._wake)

    def detach(self) -> None:
        """Call it once the session has ended its task, and closed."""
        for goal in self._goals:
            self._answer(goal)
        self._session = None

    def close(self) -> None:
        """A node does not destroy its action servers."""
        if RunPolicy:
            self._server.destroy()

    def check(self) -> None:
        """Call it every `client_watch.CHECK_PERIOD`."""
        for goal in self._goals:
            if goal.task.result:
                continue
            assert self._session
            if reason := self._clients.is_lost():
                self._session.cancel(goal.task, Problem(Cause.CLIENT_LOST, reason))
            else:
                self._send_feedback(goal)
        self._answer_ended_goals()

    def _wake(self, now: int) -> None:
        if any(goal.task.result for goal in self._goals):
            self._ended.trigger()

    def _on_goal(self, handle: ServerGoalHandle) -> None:
        """Every goal is accepted, since only a result can say why one cannot run."""
        handle.execute()
        request = handle.request
        wish = Goal(request.instruction.strip(), request.timeout, request.settle_time, request.go_to_start)
        if self._session and self._session.runner.active:
            task = self._session.run(wish)
        else:
            task = Task(wish, wished_at=0)
            task.end(_NOT_ACTIVE, 0)
        goal = _OpenGoal(handle, task)
        self._goals += (goal,)
        if task.result is None:
            self._clients.restart()
            self._send_feedback(goal)
        self._answer_ended_goals()

    def _on_cancel(self, handle: ServerGoalHandle) -> CancelResponse:
        for goal in self._goals:
            if goal.handle is handle and self._session:
                self._session.cancel(goal.task)
        return CancelResponse.ACCEPT

    def _on_finish(self, request: SetBool.Request, response: SetBool.Response) -> SetBool.Response:
        result = self._session.conclude(request.data) if self._session else None
        response.success = result is not None
        response.message = result.message if result else "there is no task"
        return response

    def _on_judge(self, request: SetBool.Request, response: SetBool.Response) -> SetBool.Response:
        outcome = Outcome.of(request.data)
        try:
            if not (self._session and self._session.recorder):
                raise InputError("the node is not recording")
            recording = self._session.recorder.judge(outcome)
            when = "is now" if recording.closed.is_set() else "is still being written, and will be"
            response.message = f"{recording.folder} {when} a {outcome}"
            response.success = True
        except InputError as error:
            response.message = str(error)
        return response

    def _send_feedback(self, goal: _OpenGoal) -> None:
        assert self._session
        runner = self._session.runner
        with runner.lock:
            if goal.task.result:
                return
            state = str(runner.loop.state)
            elapsed = goal.task.elapsed(runner.now())
        feedback = RunPolicy.Feedback(state=state, elapsed=elapsed, chunks=goal.task.chunks)
        self._clients.send(goal.handle.goal_id, feedback)

    def _answer_ended_goals(self) -> None:
        """A client may command the robot, or read the recording, as soon as it has the result."""
        for goal in self._goals:
            if goal.task.result is None:
                continue
            goal.answer_by = goal.answer_by or time.monotonic() + STOP_WAIT
            is_over = self._session is None or self._session.is_over(goal.task)
            if is_over or time.monotonic() > goal.answer_by:
                self._answer(goal)

    def _answer(self, goal: _OpenGoal) -> None:
        self._goals = tuple(each for each in self._goals if each is not goal)
        self._server.conclude(goal.handle, partial(_set_status, result=self._result(goal.task)))
        self.answered_at = time.monotonic()

    def _result(self, task: Task) -> Any:
        ending = task.result
        assert ending
        result = RunPolicy.Result(
            cause=str(ending.cause), message=ending.message, outcome=str(ending.outcome), duration=ending.duration
        )
        if self._session and self._session.loop.state is Phase.FAULT:
            result.message += f"; no task starts until you call {self._node.resolve_service_name('~/reset')}"
        recording = self._session.recording_of(task) if self._session else None
        if recording and recording.exists:
            result.recording = recording.folder
        if recording and recording.failure:
            result.message += f"; {recording.failure}"
        elif recording and not recording.closed.is_set():
            result.message += "; its recording is still being written"
        return result


def _set_status(handle: ServerGoalHandle, result: Any) -> Any:
    """Returns the result. ROS has no status for a pre-emption, and allows `canceled` only after a client's request."""
    if result.cause in _AS_ASKED:
        handle.succeed()
    elif result.cause == Cause.CANCELLED and handle.is_cancel_requested:
        handle.canceled()
    else:
        handle.abort()
    return result
