"""The step of every optimizer and wrapper that is not a headline case, beside Optax."""

from benchmarks.cases import CASES, HEADLINE
from benchmarks.steps import table


def main():
    for tree in ("resnet-50", "mlp"):
        table(tree, [case for case in CASES if case not in HEADLINE], title="The other cases on ")


if __name__ == "__main__":
    main()
