# The same, unmoved by outliers, with a weight for each row
task: clvm
model:
  robust: true
