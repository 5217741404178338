# For a Jetson Thor with JetPack 7.2. Linted, but not yet built: see docs/thor.md.
FROM ros:jazzy-ros-base
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
WORKDIR /ws

COPY package.xml src/groot_thor_ros/
# The ROS repository keeps only the newest version of a package, so a pin would soon break.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-dev python3-venv \
    && rosdep update --rosdistro jazzy \
    && rosdep install --from-paths src --ignore-src -y \
    && rm -rf /var/lib/apt/lists/*

# The wheels bring CUDA's libraries and headers, and the container runtime brings the driver.
ENV PATH=/opt/groot/bin:$PATH \
    CPATH=/opt/groot/lib/python3.12/site-packages/nvidia/cu13/include \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN python3 -m venv --system-site-packages /opt/groot \
    && pip install --no-cache-dir --index-url https://download.pytorch.org/whl/cu132 torch==2.13.0 triton==3.7.1 \
    && pip install --no-cache-dir --extra-index-url https://pypi.nvidia.com 'tensorrt-cu13>=10.16,<11'

COPY . src/groot_thor_ros
# hadolint ignore=SC1091
RUN pip install --no-cache-dir 'numpy<2' './src/groot_thor_ros[build,test]' \
    && . /opt/ros/jazzy/setup.bash \
    && colcon build --packages-select groot_thor_ros

ENTRYPOINT ["/bin/bash", "-c", "source /ws/install/setup.bash && exec \"$@\"", "--"]
CMD ["bash"]
