import pytest
from support.rig import ARM, write_robot


@pytest.fixture(scope="module")
def context():
    pytest.importorskip("rclpy")
    from support.dds_rig import ros_context

    with ros_context() as context:
        yield context


@pytest.fixture
def dds_rig(context, tmp_path):
    """Makes a DdsRig for ARM with `changes`. No trajectory of the test may be rejected."""
    from support.dds_rig import DdsRig

    rigs = []

    def make(changes=None, wiring=ARM, **options):
        rigs.append(DdsRig(context, write_robot(tmp_path, changes, wiring), **options))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()
        assert not [reason for controller in rig.controllers.values() for reason in controller.rejected]
