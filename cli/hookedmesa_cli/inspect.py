"""`hookedmesa inspect`."""

from typing import TYPE_CHECKING

from hookedmesa_cli import options as o
from hookedmesa_cli.output import present

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def inspect(
    policy: o.Policy,
    normalizer: o.Normalizer = None,
    activation: o.Activation = None,
    head: o.Head = None,
    json: o.Json = False,
) -> None:
    """Show a policy's format, layers, hook points, normaliser and head.

    Example: hookedmesa inspect model_7999.pt --activation elu
    """

    def compute() -> "Result":
        import hookedmesa
        from hookedmesa_cli import parsing

        return hookedmesa.inspect(parsing.policy(policy, normalizer, activation, head))

    present(compute, json)
