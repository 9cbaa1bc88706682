# Example: simulated springs
task: nri
dataset: simulation
model:
  symmetric: true
  epochs: 9
  forecast_epochs: 2
data:
  system: springs
  val_fraction: 0.025
