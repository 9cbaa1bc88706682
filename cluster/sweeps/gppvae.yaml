# Put your data in the command, then: wandb sweep cluster/sweeps/gppvae.yaml
method: bayes
run_cap: 30
metric: {name: best/mse, goal: minimize}
command: ["${env}", "${interpreter}", -m, lsm.fit, --config, gppvae/default, --data.path, views.npz, "${args}"]
parameters:
  model.latent_dim: {values: [16, 32, 64]}
  model.object_rank: {values: [16, 32, 64]}
  model.noise_std: {distribution: log_uniform_values, min: 0.1, max: 0.7}
  model.weight_decay: {values: [0, 0.1, 0.3]}
