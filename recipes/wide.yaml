# A reference for `fastbev slim`: `wide`, on the simulator, started from the run of demo.yaml.
format: 1
model: wide
borrow: {model: ../runs/demo/model.safetensors, stages: [backbone, neck, project, splat, encoder]}
data: simulator
seconds: 65
batch: 8
seed: 1
optimiser: {name: muon, rate: 2e-3, weight_decay: 0.03}
machine: {compile: [simulator]}
