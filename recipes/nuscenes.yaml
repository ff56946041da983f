# `slim` on nuScenes, from mmdet3d's info files. The rig, classes and map classes come from the data.
# A starting point: it has been run on single frames, but never on the whole training set.
format: 1
model: slim
data: ../data/nuscenes/nuscenes_infos_train.pkl
validation: ../data/nuscenes/nuscenes_infos_val.pkl
validations: 6
steps: 84000 # 24 passes over 28,130 frames; divide it by the number of GPUs
batch: 8
optimiser: {name: adamw, rate: 4e-4, weight_decay: 0.05, average: 0.999}
balance: 0.5
augmentation:
  image: {zoom: [0.9, 1.2], shift: 0.04, rotation_deg: 5, flip: 0.5, brightness: 0.2}
  bev: {rotation_deg: 22.5, scale: [0.95, 1.05], mirror: 0.5, reverse: 0.5}
machine: {workers: 12, save_seconds: 300}
