# Example: handwritten threes at an angle never seen
task: gppvae
dataset: rotated_mnist
model:
  channels: [32, 64, 128]
  object_rank: 32
  epochs: 50
wandb:
  log_samples: true
