# Example: simulated Kuramoto oscillators
task: nri
dataset: simulation
model:
  symmetric: true
data:
  system: kuramoto
  val_fraction: 0.025
wandb:
  log_samples: true
