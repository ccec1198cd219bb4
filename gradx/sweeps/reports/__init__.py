"""A sweep's result as text, pictures and other libraries' objects. Each is a method of `SweepResult`."""
