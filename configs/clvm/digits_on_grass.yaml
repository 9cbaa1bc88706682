# Example: faint digits, freed from the grass that they lie on
task: clvm_vae
dataset: digits_on_grass
model:
  target_dim: 32
  weight_decay: 0.5
data:
  val_fraction: 0.05
wandb:
  log_samples: true
