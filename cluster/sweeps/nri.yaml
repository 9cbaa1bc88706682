# Put your data in the command, then: wandb sweep cluster/sweeps/nri.yaml
method: bayes
run_cap: 30
metric: {name: best/loss, goal: minimize}
command: ["${env}", "${interpreter}", -m, lsm.fit, --config, nri/default, --data.path, tracks.csv, "${args}"]
parameters:
  model.edge_types: {values: [2, 3, 4]}
  model.width: {values: [32, 48, 96]}
  model.learning_rate: {distribution: log_uniform_values, min: 0.003, max: 0.02}
