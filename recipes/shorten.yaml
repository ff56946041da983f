# The demo's last step: one block less at each of the two coarsest image scales, whose small maps
# leave the tensor cores idle. What follows the views stays as `fastbev slim` made it.
format: 1
model:
  preset: tiny
  backbone: {blocks: [1, 1, 1, 1]}
  encoder: {out_width: 256}
  decoder: {activation: relu}
borrow:
  model: ../runs/slim/float.safetensors
  stages: [backbone, neck, project, splat, encoder, decoder, detection, segmentation]
freeze: [encoder, decoder, detection, segmentation]
data: simulator
seconds: 110
batch: 8
seed: 3
optimiser: {name: muon, rate: 1.5e-3, weight_decay: 0.03}
machine: {compile: [simulator], tune_convolutions: true}
