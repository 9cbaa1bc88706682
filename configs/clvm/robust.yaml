# Contrast that outliers do not move, with a weight for each row
task: clvm
model:
  robust: true
