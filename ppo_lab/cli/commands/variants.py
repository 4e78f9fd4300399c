"""List the variants and their options."""

import sys
from collections.abc import Sequence

from ppo_lab.cli.parser import Parser
from ppo_lab.errors import UsageError
from ppo_lab.variant.loading import builtin_folder, find_variants, variant_files


def command(argv: Sequence[str], prog: str) -> None:
    Parser(prog, __doc__).read(argv)
    from ppo_lab.cli.option_flags import option_flags

    for name, path in sorted(variant_files().items()):
        try:
            [found] = find_variants(name)
            options = option_flags([found])
        except UsageError as error:
            print(f"{name}: {error}")
            continue
        summary = (sys.modules[found.kind.__module__].__doc__ or "").strip().partition("\n")[0]
        where = "" if path.resolve().parent == builtin_folder() else f" ({path})"
        print(f"{name}{where}: {summary}")
        for flag in options.values():
            print(f"    {flag.flag} (default: {flag.default})  {flag.help}".rstrip())
