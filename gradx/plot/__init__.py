"""Pictures of optimizers at work. Drawing needs the `plot` extra."""

__all__: list[str] = []
