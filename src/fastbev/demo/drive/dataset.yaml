format: 1
classes: [car, truck, pedestrian, cyclist, cone]
simulated: true
map_classes: [drivable, crossing]
map_grid:
  x: [-50.0, 50.0]
  y: [-50.0, 50.0]
  cell: 0.6666666666666666
