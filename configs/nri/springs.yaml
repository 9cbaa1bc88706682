# Example: simulated springs
task: nri
dataset: simulation
model:
  symmetric: true
  edge_steps: 1500
  forecast_steps: 400
data:
  system: springs
  val_fraction: 0.025
wandb:
  log_samples: true
