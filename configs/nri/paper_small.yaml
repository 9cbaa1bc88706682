# The published model, small enough to learn springs on a laptop
task: nri_paper
dataset: simulation
model:
  width: 64
  silent_first_type: true
  learning_rate: 0.002
  epochs: 16
  halving_epochs: 4
data:
  system: springs
  simulations: 30000
  val_fraction: 0.02
  test_fraction: 0.05
  batch_size: 32
