"""The classic methods as textbooks, PyTorch and Keras define them, each with its own arguments and defaults.

They differ in where ε goes and in whether the rate acts before or after the momentum, so a result tuned under
one convention need not carry over to another.
"""

from gradx.conventions import keras, pytorch, textbook

__all__ = ["keras", "pytorch", "textbook"]
