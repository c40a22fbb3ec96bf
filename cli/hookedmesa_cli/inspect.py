"""`hookedmesa inspect`."""

from typing import TYPE_CHECKING

from hookedmesa_cli.next_commands import Typed
from hookedmesa_cli.output import Printing
from hookedmesa_cli.policy_options import FileOptions, Policy
from hookedmesa_cli.trial_options import EnvOptions

if TYPE_CHECKING:
    from hookedmesa.reports.result import Result


def inspect(
    policy: Policy,
    *,
    where: EnvOptions,
    files: FileOptions,
    printing: Printing,
) -> None:
    """Show a policy's format, layers, hook points, normaliser and head.

    Example: hookedmesa inspect model_7999.pt --activation elu
    """

    def compute() -> "Result":
        import hookedmesa

        return hookedmesa.inspect(files.load_one(policy), **where.keywords())

    printing.present(compute, Typed([where], [policy], files))
