# Example: simulated charged particles
task: nri
dataset: simulation
model:
  symmetric: true
  forecast_steps: 3000
data:
  system: charged
  simulations: 8000
  val_fraction: 0.025
wandb:
  log_samples: true
