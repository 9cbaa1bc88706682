# Example: handwritten threes at an angle never seen
task: gppvae
dataset: rotated_mnist
model:
  channels: [32, 64, 128]
  latent_dim: 64
  object_rank: 64
  weight_decay: 0.3
  epochs: 50
wandb:
  log_samples: true
