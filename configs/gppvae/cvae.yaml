# Published baseline: a VAE that is told the view
task: cvae
dataset: rotated_mnist
data:
  batch_size: 64
model:
  latent_dim: 16
  channels: [8, 8, 8]
  hidden: []
  noise_std: 0.7
  learning_rate: 0.001
  epochs: 200
trainer:
  check_val_every_n_epoch: 10
wandb:
  log_samples: true
