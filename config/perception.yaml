# The settings that are tuned most often, at their defaults. docs/parameters.md lists them all.
# The /**/ prefix keeps each section working in any namespace.

/**/lidar_detector:
  ros__parameters:
    score_threshold: 0.3
    runtime: auto

/**/camera_detector:
  ros__parameters:
    score_threshold: 0.3
    runtime: auto

/**/calibrator:
  ros__parameters:
    score_threshold: 0.0
    interval_level: 0.9

/**/corner_case_monitor:
  ros__parameters:
    budget: 0.05
    min_severity: 0.0
    entropy:
      threshold: 0.95
    point_loss:
      threshold: 0.7

/**/recorder:
  ros__parameters:
    directory: ~/.ros/calib_perception/clips
    seconds_before: 3.0
    seconds_after: 2.0
    quota: 50000.0
    topics: [lidar/points, lidar/objects, lidar/detections, /tf, /tf_static]
