"""What a target has and a background lacks: contrastive latent variable models."""
