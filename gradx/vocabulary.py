"""What gradx says when asked for a name that Optax 0.2.9 has and gradx does not."""

NOT_OFFERED: dict[str, str] = {}


def missing(module: str, name: str) -> AttributeError:
    """The error for a name that `module` lacks."""
    return AttributeError(f"module {module!r} has no attribute {name!r}")
