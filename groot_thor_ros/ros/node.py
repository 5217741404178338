"""The lifecycle node: `python -m groot_thor_ros.ros.node --ros-args -p robot:=robot.yaml`."""

import gc
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from threading import Thread
from typing import Any

import rclpy
from rclpy.clock import Clock, ClockType
from rclpy.executors import SingleThreadedExecutor
from rclpy.lifecycle import LifecycleNode, LifecycleState, TransitionCallbackReturn
from rclpy.signals import SignalHandlerOptions
from std_srvs.srv import Trigger

from groot_thor_ros.control.outputs.drive import StandingCommand
from groot_thor_ros.control.parameters import NODE_NAME, RULES, Parameters
from groot_thor_ros.control.problems import Cause, Problem
from groot_thor_ros.core.errors import BackendError, InputError
from groot_thor_ros.load import load_policy
from groot_thor_ros.ros import transport
from groot_thor_ros.ros.client_watch import CHECK_PERIOD
from groot_thor_ros.ros.internals import ARGUMENT_ERRORS, destroy_state_machine, refuse_impossible_transitions
from groot_thor_ros.ros.launching import ACTIVE, AUTOSTART
from groot_thor_ros.ros.parameters import DeclaredParameters
from groot_thor_ros.ros.policy_host import Loader
from groot_thor_ros.ros.reports import Reports
from groot_thor_ros.ros.session import Session
from groot_thor_ros.ros.status import Status
from groot_thor_ros.ros.task_server import TaskServer

REPORTS_A_SECOND = round(1 / CHECK_PERIOD)
"""One timer serves the status and the action's feedback, since each turn of the executor delays an inference."""
_RESULT_WAIT = 0.5
"""Seconds for which a node that is ending stays, so that a client can fetch its result."""
_BACKLOG_TURNS = 400
"""Turns of the executor, each for one callback. They empty queues of ten for the action and for every service."""
_ENDING_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
SUCCESS = TransitionCallbackReturn.SUCCESS
FAILURE = TransitionCallbackReturn.FAILURE


class PolicyNode(LifecycleNode):
    """Spin it with a SingleThreadedExecutor, and call `close` at the end."""

    def __init__(self, load: Loader = load_policy, **options: Any) -> None:
        super().__init__(NODE_NAME, **options)
        self.interrupted_by = ""
        """The name of a signal that asks the node to end."""
        self.hung = False
        """A back end has not returned, and its thread is still there."""
        self._load = load
        self._session: Session | None = None
        self._failure: Problem | None = None
        self._standing: dict[str, StandingCommand] = {}
        """The joints' last commands, which outlive a cleanup."""
        self._reports = Reports(self)
        self._reported = 0
        self._declared = DeclaredParameters(self, self._check_new_parameters, self._apply_new_parameters)
        self._tasks = TaskServer(self)
        self.create_service(Trigger, "~/reset", self._on_reset)
        self.create_timer(1 / REPORTS_A_SECOND, self._on_report, clock=Clock(clock_type=ClockType.STEADY_TIME))
        refuse_impossible_transitions(self, self._on_impossible_transition)

    def on_configure(self, state: LifecycleState) -> TransitionCallbackReturn:
        session = Session(self, self._reports, lambda: bool(self.interrupted_by))

        def configure() -> None:
            session.open(self._declared.parameters(), self._load, self._standing)

        if not self._attempt(Cause.CONFIGURE_FAILED, configure):
            self._close(session)
            return FAILURE
        self._session = session
        self._tasks.attach(session)
        return super().on_configure(state)

    def on_activate(self, state: LifecycleState) -> TransitionCallbackReturn:
        assert self._session
        # A full collection of what torch has allocated would take several ticks.
        gc.freeze()
        return super().on_activate(state) if self._attempt(Cause.ACTIVATE_FAILED, self._session.activate) else FAILURE

    def on_deactivate(self, state: LifecycleState) -> TransitionCallbackReturn:
        assert self._session
        self._session.deactivate(Problem(Cause.DEACTIVATED, "the node was deactivated"))
        return super().on_deactivate(state)

    def on_cleanup(self, state: LifecycleState) -> TransitionCallbackReturn:
        self.close()
        gc.collect()  # The session refers to itself, and would keep the tokenizer until some later collection.
        return super().on_cleanup(state)

    def on_shutdown(self, state: LifecycleState) -> TransitionCallbackReturn:
        self.close()
        return super().on_shutdown(state)

    def on_error(self, state: LifecycleState) -> TransitionCallbackReturn:
        self.get_logger().error(f"a transition from {state.label} failed, so the node is cleaning up")
        self.close()
        return super().on_error(state)

    def bring_up(self, executor: SingleThreadedExecutor) -> bool:
        """Configure and activate. Whether both succeeded before any signal came."""
        if self.trigger_configure() != SUCCESS:
            return False
        # A goal that came while the policy loaded may be minutes old, so it is answered before the robot can move.
        for _ in range(_BACKLOG_TURNS):
            executor.spin_once(0)
        if self.interrupted_by or self._session is None:  # The backlog may also hold requests for transitions.
            return False
        return self._session.runner.active or self.trigger_activate() == SUCCESS

    def close(self) -> None:
        """Stop the robot if it is moving, then free the policy."""
        session = self._session
        self._session = None
        self._failure = None
        if session:
            try:
                why = f"the node got {self.interrupted_by}" if self.interrupted_by else "the node is shutting down"
                session.deactivate(Problem(Cause.SHUTDOWN, why))
                self._reports.flush()
            finally:
                self._close(session)
                self._tasks.detach()

    def deliver_results(self, executor: SingleThreadedExecutor) -> None:
        """Call it after `close`, where the executor would otherwise not spin again."""
        deadline = self._tasks.answered_at + _RESULT_WAIT
        while (seconds_left := deadline - time.monotonic()) > 0:
            executor.spin_once(seconds_left)

    def destroy_node(self) -> None:
        """Leaves nothing in the ROS graph: a client would take it for a live node, and its goal would be lost."""
        self._tasks.close()
        destroy_state_machine(self)
        super().destroy_node()

    def _close(self, session: Session) -> None:
        gc.unfreeze()
        try:
            if not session.close():
                self.hung = True
                self.get_logger().error("the back end has not returned, so its memory is not free: restart the node")
        except Exception:  # As a GPU may after a fault; rclpy would say nothing of it.
            self.get_logger().error(f"the policy failed to close: {traceback.format_exc()}")

    def _attempt(self, cause: Cause, work: Callable[[], None]) -> bool:
        """rclpy would swallow a transition's exception without a word."""
        self._failure = None
        try:
            work()
        except Exception as error:
            expected = isinstance(error, InputError | BackendError)
            self._failure = Problem(cause, str(error) if expected else traceback.format_exc())
            self._reports.forget()
            self._report(diagnose=True)
        return self._failure is None

    def _report(self, diagnose: bool) -> None:
        if self._session and not self._failure:
            self._session.report(diagnose)
            return
        status = Status(cause=str(self._failure.cause), message=self._failure.message) if self._failure else Status()
        self._reports.publish_status(status, self.get_clock().now().nanoseconds, diagnose, bool(self._failure))

    def _on_report(self) -> None:
        self._reported += 1
        if self._session:
            self._session.survey()
        self._tasks.check()
        self._report(diagnose=self._reported % REPORTS_A_SECOND == 1)

    def _on_reset(self, request: Trigger.Request, response: Trigger.Response) -> Trigger.Response:
        response.success = self._session is not None
        response.message = self._session.reset() if self._session else "the node is not configured"
        return response

    def _check_new_parameters(self, parameters: Parameters, changed: list[str]) -> None:
        if self._session:
            fixed = [name for name in changed if not RULES[name].live]
            if fixed:
                raise InputError(f"{fixed[0]} can be set only while the node is unconfigured: clean up first")
            self._session.check_parameters(parameters)

    def _apply_new_parameters(self, parameters: Parameters) -> None:
        if self._session:
            self._session.set_parameters(parameters)

    def _on_impossible_transition(self, transition: int) -> None:
        self.get_logger().warning(f"transition {transition} is not possible from this state")


def _wake_on_signals(executor: SingleThreadedExecutor) -> None:
    """Python runs a signal's handler only once the executor's wait has ended."""
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.detach())

    def wake() -> None:
        with receiver:
            while receiver.recv(1)[0] not in _ENDING_SIGNALS:
                pass
            executor.create_task(int)  # A mere wake-up would not end `spin_once`.

    Thread(target=wake, name="groot_signals", daemon=True).start()


def main(args: list[str] | None = None, load: Loader = load_policy) -> int:
    os.environ.update(transport.environment())
    # A thread that wants the interpreter otherwise waits up to 5 ms for it.
    sys.setswitchinterval(0.0005)
    # Once it has freed a block this large, glibc reuses the memory of frames instead of mapping it anew for each.
    bytes(31 << 20)
    # rclpy's own handlers would close the context, and with it the way to send a stop.
    try:
        rclpy.init(args=args, signal_handler_options=SignalHandlerOptions.NO)
    except ARGUMENT_ERRORS as error:
        print(f"{NODE_NAME}: ROS cannot start with these arguments: {error}", file=sys.stderr)
        return 2
    node = PolicyNode(load)
    for number in _ENDING_SIGNALS:
        signal.signal(number, lambda number, frame: setattr(node, "interrupted_by", signal.Signals(number).name))
    executor = SingleThreadedExecutor()
    executor.add_node(node)
    _wake_on_signals(executor)
    status = 0
    try:
        if AUTOSTART in (sys.argv if args is None else args):
            if node.bring_up(executor):
                print(ACTIVE, flush=True)
            elif not node.interrupted_by:
                status = 1
        while not (status or node.interrupted_by):
            executor.spin_once()
    finally:
        # Under `ros2 launch` a Ctrl-C comes twice, and Python drops its handlers while it ends.
        for number in _ENDING_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        node.close()
        node.deliver_results(executor)
        executor.shutdown()
        node.destroy_node()
        rclpy.shutdown()
    if node.hung:
        os._exit(1)  # The interpreter cannot end cleanly under a thread that is stuck in native code.
    return status


if __name__ == "__main__":
    sys.exit(main())
