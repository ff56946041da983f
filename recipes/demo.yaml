# The demo model: `tiny`, on the simulator alone. No drive is seen twice, so nothing is augmented.
format: 1
model: {preset: tiny, map_classes: [drivable, crossing]}
data: simulator
validation: simulator
validations: 2
validation_frames: 200
seconds: 280
batch: 8
optimiser: {name: muon, rate: 3e-3, weight_decay: 0.03}
machine: {compile: [simulator], tune_convolutions: true, save_seconds: 30}
