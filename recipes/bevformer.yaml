# A reference for `fastbev slim`: `bevformer`, on the simulator, started from the run of demo.yaml.
format: 1
model: bevformer
borrow: {model: ../runs/demo/model.safetensors, stages: [backbone]}
data: simulator
seconds: 70
batch: 8
seed: 2
optimiser: {name: muon, rate: 2e-3, weight_decay: 0.03}
machine: {compile: [simulator]}
