# For scripts/ablate.py. The budget is for all its runs together, which take their steps in unison.
format: 1
model: {preset: tiny, map_classes: [drivable, crossing]}
data: simulator
seconds: 90
batch: 8
optimiser: {name: muon, rate: 4e-3, weight_decay: 0.03}
machine: {compile: [simulator]}
