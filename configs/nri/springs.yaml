# Example: simulated springs
task: nri
dataset: simulation
model:
  symmetric: true
data:
  system: springs
  val_fraction: 0.025
