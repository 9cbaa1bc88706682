# Contrast, finding how many factors there are
task: clvm
model:
  ard: true
  target_dim: 10
