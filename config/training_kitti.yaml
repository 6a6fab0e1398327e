# Trains on one real lidar, so that the other data sets can measure cross-sensor domain shift.
# docs/figures.md uses it. Training takes about 30 minutes on one CPU core.
validation: [kitti_drive_0048, kitti_drive_0052]
held_out: [kitti_mixed, kitti_drive_0009, kitti_drive_0009_360]
sources:
  kitti:
    folders: [kitti_drive_0001, kitti_drive_0005, kitti_drive_0013, kitti_drive_0020, kitti_drive_0060]
    share: 0.85
    paste_from: [kitti]
    drop_beams: 0.3
  simulated:
    simulated: true
    share: 0.15
    paste_from: [kitti]
pasted: {car: 7, pedestrian: 0.4, cyclist: 0.7}
generated: {car: 3, pedestrian: 4, cyclist: 1.2, scenery: 8, truck: 0.2, bicycle: 0.4}
steps: 8000
width: 48
batch_size: 32
crops_per_scene: 32
provenance: Trained on KITTI (Geiger, Lenz, Stiller and Urtasun) and simulated scans.
licence: CC-BY-NC-SA-4.0
