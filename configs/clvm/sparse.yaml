# Contrast on the few features that matter, with intervals
task: clvm
model:
  sparsity: horseshoe
