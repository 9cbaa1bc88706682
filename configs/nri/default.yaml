# Who acts on whom in your trajectories: --data.path
task: nri
