# As published, with the recurrent decoder
task: nri_paper
dataset: simulation
model:
  decoder: rnn
  epochs: 500
data:
  system: springs
  simulations: 70000
  val_fraction: 0.142857
  test_fraction: 0.142857
  batch_size: 128
  epoch_steps: 1
wandb:
  log_samples: true
