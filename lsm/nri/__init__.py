"""Who acts on whom, from trajectories: neural relational inference."""
