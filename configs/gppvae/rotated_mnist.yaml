# Example: handwritten threes at an angle never seen
task: gppvae
dataset: rotated_mnist
wandb:
  log_samples: true
