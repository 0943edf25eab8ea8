from argparse import ArgumentTypeError
from pathlib import Path
from typing import Any

import nsyspipe_recipe


def time_in_ms(typed: str) -> float:
    from typer import BadParameter

    from nsyspipe.cli import units

    try:
        return units.ms(typed)
    except BadParameter as error:
        raise ArgumentTypeError(error.message) from error


class Attribute(nsyspipe_recipe.Recipe):
    def analyse(self, traces: list[Path], arguments: Any) -> nsyspipe_recipe.Outputs:
        from nsyspipe import attribute
        from nsyspipe.report.attribution import sections
        from nsyspipe.report.html import attribution_page

        result = attribute(traces, step_ms=arguments.step_ms, rules=arguments.rules, model=arguments.model)
        page = attribution_page(result.document, result.window)
        return result.to_dict(), sections(result.document), page

    @classmethod
    def get_argument_parser(cls) -> Any:
        parser = super().get_argument_parser()
        parser.add_recipe_argument(
            "--step-ms", metavar="MS", type=time_in_ms, help="The step as measured without tracing."
        )
        parser.add_recipe_argument(
            "--model", metavar="PATH", help="The model's config.json or folder: adds the floor."
        )
        return parser
