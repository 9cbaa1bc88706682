# Example: simulated charged
task: nri
dataset: simulation
model:
  symmetric: true
data:
  system: charged
  val_fraction: 0.025
