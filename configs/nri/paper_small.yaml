# The published model, small enough to learn springs on a laptop
task: nri_paper
dataset: simulation
model:
  symmetric: true
  width: 48
  encoder_width: 192
  learning_rate: 0.001
  epochs: 30
  halving_epochs: 8
data:
  system: springs
  simulations: 50000
  val_fraction: 0.01
  test_fraction: 0.03
  batch_size: 64
wandb:
  log_samples: true
