# The recipe of the shipped lidar model, and the definition of the data split.
# Training rejects drives in validation and held_out. docs/training.md explains each setting.
validation: [kitti_drive_0048, kitti_drive_0052]
held_out: [kitti_mixed, kitti_drive_0009, kitti_drive_0009_360]

# label_scale converts box sizes to KITTI's tight convention. Its values are the ratios of the size
# errors that a network trained without it makes on each source's training scans.
sources:
  kitti:
    folders: [kitti_drive_0001, kitti_drive_0005, kitti_drive_0013, kitti_drive_0020, kitti_drive_0060]
    share: 0.6
    paste_from: [kitti, kitti, kitti, astyx, argoverse]
    drop_beams: 0.15
  astyx:
    folders: [astyx]
    share: 0.17
    label_scale: [1.0, 0.95, 1.0]
    paste_from: [astyx]
  argoverse:
    folders: [argoverse]
    share: 0.11
    label_scale: [0.98, 0.91, 0.96]
    labelled_near: 7.0
    paste_from: [argoverse, kitti]
    drop_beams: 0.1
  simulated:
    simulated: true
    share: 0.12
    paste_from: [kitti]
pasted: {car: 7, pedestrian: 0.4, cyclist: 0.7}
generated: {car: 3, pedestrian: 4, cyclist: 1.2, scenery: 8, truck: 0.2, bicycle: 0.4}

steps: 7200
batch_size: 384
crops_per_scene: 128

provenance: >-
  Trained on KITTI (Geiger, Lenz, Stiller and Urtasun), Astyx HiRes2019 (Astyx GmbH),
  the Argoverse 1 sample (Argo AI) and simulated scans.
licence: CC-BY-NC-SA-4.0
