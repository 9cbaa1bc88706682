# What your target has and your background lacks: --data.target, --data.background
task: clvm
