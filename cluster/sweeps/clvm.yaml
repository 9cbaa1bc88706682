# Put your data in the command, then: wandb sweep cluster/sweeps/clvm.yaml
method: bayes
run_cap: 30
metric: {name: best/loss, goal: minimize}
command: ["${env}", "${interpreter}", -m, lsm.fit, --config, clvm/cvae, --data.target, treated.csv, --data.background, controls.csv, "${args}"]
parameters:
  model.target_dim: {values: [2, 4, 8]}
  model.learning_rate: {distribution: log_uniform_values, min: 0.0005, max: 0.01}
  model.weight_decay: {values: [0, 0.1, 0.5]}
