# Every parameter of version 1. Later releases must read this file as it stands: never edit it.
groot_policy:
  ros__parameters:
    robot: robot.yaml
    robot_description: ""
    backend: torch
    precision: bf16
    seed: 7
    dry_run: true
    rate_hz: 30
    speed: 0.5
    chunking: blend
    execution_horizon: 8
    rtc_ramp_steps: 2
    rtc_ramp_rate: 5.0
    blend_time: 0.1
    camera_timeout: 0.3
    state_timeout: 0.1
    frozen_timeout: 1.0
    inference_timeout: 2.0
    tracking_error: 0.2
    tracking_distance: 0.05
    tracking_timeout: 1.0
    state_margin: 1.0
