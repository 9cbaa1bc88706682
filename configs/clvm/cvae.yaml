# Non-linear contrast, for tables and images
task: clvm_vae
data:
  val_fraction: 0.1
